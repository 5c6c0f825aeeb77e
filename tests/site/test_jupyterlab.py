"""The primer in a real JupyterLab, as a learner meets it on a machine with no GPU."""

import json
import os
import re
import secrets
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
from playwright.sync_api import expect

pytestmark = pytest.mark.site
ROOT = Path(__file__).parents[2]
SLOWEST = 180_000  # ms


@pytest.fixture
def lab(tmp_path):
    """The address of a server on this machine, around a copy of the notebooks and records."""
    for folder in ("notebooks", "book"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    settings = tmp_path / "settings/@jupyterlab/notebook-extension/tracker.jupyterlab-settings"
    settings.parent.mkdir(parents=True)
    settings.write_text('{"windowingMode": "none"}')  # so that every cell is in the page
    folders = {"JUPYTER_RUNTIME_DIR": "runtime", "JUPYTERLAB_SETTINGS_DIR": "settings"}
    folders |= {"JUPYTERLAB_WORKSPACES_DIR": "workspaces", "JUPYTER_DATA_DIR": "data"}
    env = os.environ | {name: str(tmp_path / folder) for name, folder in folders.items()}
    env |= {
        "JUPYTER_TOKEN": secrets.token_hex(),
        "CUDA_VISIBLE_DEVICES": "",
        "PYTHONPATH": str(ROOT),
    }
    command = [sys.executable, "-m", "jupyterlab", "--no-browser", "--allow-root", "--ip=127.0.0.1"]
    command += ["--LabApp.news_url=", "--LabApp.extension_manager=readonly"]
    command += ["--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"]
    with subprocess.Popen(command, cwd=tmp_path, env=env, stderr=subprocess.DEVNULL) as server:
        while not (started := list(tmp_path.glob("runtime/jpserver-*-open.html"))):
            assert server.poll() is None
            time.sleep(0.2)
        facts = json.loads(Path(str(started[0]).replace("-open.html", ".json")).read_text())
        yield f"{facts['url']}lab/tree/notebooks/primer.ipynb?token={facts['token']}"
        server.terminate()


def test_a_learner_reads_predicts_runs_and_answers(browser, lab):
    page = browser.new_page(viewport={"width": 1280, "height": 900})
    page.goto(lab)
    notebook = page.locator(".jp-Notebook")
    choice = notebook.locator("details", has_text="258 and 258")
    choice.locator("summary").click(timeout=SLOWEST)
    expect(choice.locator("p")).to_be_visible()
    expect(notebook.locator("details p", has_text="There is no 257, so")).to_be_hidden()

    expect(page.get_by_text(re.compile(r"Python 3.*\| Idle"))).to_be_visible(timeout=SLOWEST)
    page.get_by_role("menuitem", name="Run", exact=True).click()
    page.locator(".lm-Menu-item[data-command='runmenu:run-all']").click()
    expect(notebook.get_by_text("peak host memory")).to_be_attached(timeout=SLOWEST)
    text = notebook.inner_text()
    assert not re.search(r"\{\{|\{doc\}|:::|Traceback", text)
    assert "The solution to exercise 3" in text and "The answer is" not in text
    assert "passes the check" not in text and "hint=" not in text
    assert re.search(r"recorded on NVIDIA .*not measured here\s+clock\s+ms\s+implied", text)
    expect(notebook.locator(".widget-slider")).to_have_count(1)

    answer = notebook.locator(".jp-CodeCell", has_text="overflow.check(")
    for given, verdict in [(255, "not yet"), (256, "passes the check")]:
        answer.locator(".cm-content").fill(f"overflow.check({given})")
        page.keyboard.press("Control+Enter")
        expect(answer.locator(".casebook-card")).to_contain_text(verdict, timeout=SLOWEST)
    page.close()
