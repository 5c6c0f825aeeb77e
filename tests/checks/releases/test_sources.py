"""Indexes that are down, pip's settings, and the ways in which versions are spelled."""

import socket
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from helpers.checks.releases import pip_client
from helpers.checks.releases.installing import install
from helpers.checks.releases.pip_client import NotInstallable, user_settings
from helpers.runtime.process import run_captured

CHECK = "import toy; assert toy.OK"
pytestmark = pytest.mark.usefixtures("own_cache")


class Handler(SimpleHTTPRequestHandler):
    """Serves a folder. /503/... answers 503, and so on. /s3/ forbids all but its front page."""

    def do_GET(self):
        first, _, rest = self.path[1:].partition("/")
        if self.server.is_down:
            self.send_error(503)
        elif first.isdigit():
            self.send_error(int(first))
        elif first == "s3" and rest:
            self.send_error(403)
        else:
            super().do_GET()

    def log_message(self, *_):
        pass


@pytest.fixture
def index(tmp_path, monkeypatch):
    (folder := tmp_path / "index").mkdir()
    (folder / "s3").mkdir()
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=folder)) as server:
        server.is_down, server.folder = False, folder
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.delenv("PIP_NO_INDEX")
        monkeypatch.delenv("PIP_FIND_LINKS")
        monkeypatch.setenv("PIP_INDEX_URL", server.url)
        monkeypatch.setenv("PIP_RETRIES", "0")
        monkeypatch.setenv("PIP_NO_CACHE_DIR", "1")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield server
        server.shutdown()


@pytest.fixture
def wheels(tmp_path, monkeypatch):
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path / "wheels"))
    return tmp_path / "wheels"


def test_each_source_that_is_down_is_named_and_one_that_lacks_the_package_is_not(index, tmp_path):
    (index.folder / "links.txt").write_text("under maintenance")
    with socket.socket() as closed, socket.create_server(("127.0.0.1", 0)) as silent:
        closed.bind(("127.0.0.1", 0))
        dead = [f"http://127.0.0.1:{one.getsockname()[1]}" for one in (closed, silent)]
        indexes = [*dead, *(f"{index.url}/{code}" for code in (401, 403, 500, 503))]
        indexes.append((tmp_path / "unmounted").as_uri())
        links = [f"{index.url}/404/", f"{index.url}/links.txt", str(tmp_path / "gone")]
        lacking = [f"{index.url}/404", f"{index.url}/s3", tmp_path.as_uri(), str(tmp_path)]
        extra = " ".join([*indexes, *lacking]).replace("http://", "http://me:hunter2@")
        settings = {"extra-index-url": extra, "find-links": " ".join(links), "timeout": "1"}
        down = pip_client.list_releases("toy", user_settings() | settings).outages
    assert {line.partition(" (")[0] for line in down} == {*indexes, *links}
    assert "hunter2" not in str(down)


def test_a_partial_list_is_neither_searched_nor_remembered(casebook, shelf, index, wheels):
    for version in ("1.0", "1.1", "1.2"):
        shelf.write_wheel(index.folder / "toy", "toy", version, f"OK = {version == '1.0'}")
    for version in ("1.0", "1.2"):
        shelf.write_wheel(wheels, "toy", version, f"OK = {version == '1.0'}")
    index.is_down = True
    done = casebook("toy 1.0 1.2", code=CHECK)
    assert done.status == 2 and f"could not read {index.url} (" in done.err and "503" in done.err
    for index.is_down in (False, True, True):
        done = casebook("toy 1.0 1.2", code=CHECK)
        assert done.status == 0 and "changes at toy 1.1." in done.out
        assert ("last list was used" in done.out) == index.is_down
    shelf.write_wheel(wheels, "toy", "1.4", "OK = False")  # newer than the last list
    assert casebook("toy 1.0 1.4", code=CHECK).status == 2


def test_dependencies_that_were_chosen_during_an_outage_do_not_last(shelf, index, wheels):
    shelf.write_wheel(wheels, "toy", "1.0", "", ["toy-dep"])
    shelf.write_wheel(wheels, "toy-dep", "1.0", "")
    shelf.write_wheel(index.folder / "toy-dep", "toy-dep", "2.0", "")
    index.is_down = True
    assert install("toy", "1.0").brought == {"toy-dep": "1.0"}
    with pytest.raises(NotInstallable, match="could not read"):
        install("toy", "1.0", strict=True)
    index.is_down = False
    assert install("toy", "1.0").brought == {"toy-dep": "2.0"}


def test_releases_that_cannot_be_tried_are_not_passed_over_in_silence(
    casebook, shelf, index, monkeypatch
):
    project = index.folder / "toy"
    for version in ("1.0", "1.3", "1.4"):
        shelf.write_wheel(project, "toy", version, f"OK = {version == '1.0'}")
    shelf.write_wheel(project, "toy", "1.1", "", tag="cp27-cp27m-win32")
    (project / "toy-1.2.tar.gz").touch()
    links = [
        f'<a href="{file.name}" {"data-yanked=oops" * ("1.3" in file.name)}>toy</a>'
        for file in project.iterdir()
    ]
    (project / "index.html").write_text("\n".join(links))
    monkeypatch.setenv("PIP_ONLY_BINARY", ":all:")
    done = casebook("toy 1.0 1.4", code=CHECK)
    assert done.status == 1 and "one of toy 1.1, 1.2 or 1.4." in done.out
    assert "may already be in 1.3, yanked" in done.out
    assert "1.2 or 1.3." in casebook("toy 1.0 1.3", code=CHECK).out


def test_each_kind_of_version_is_installed_as_itself(casebook, shelf, wheels):
    row = ["1.1", "1.1+cpu", "1.1+cu130", "1.1.post1", "2024.1.5", "2025.0", "1!0.1"]
    spellings = {"2024.1.5": "2024.01.05", "2025.0": "2025.0.0", "1.1.post1": "1.1-1"}
    for version in row:
        shelf.write_wheel(
            wheels, "toy", version, f"IS = {version!r}", spelled=spellings.get(version)
        )
    assert install("toy", "1.1.0").version == "1.1"
    done = casebook("toy 1.1 1!0.1 --output --all", code="import toy; print(toy.IS)")
    assert done.status == 0
    for version in row:
        assert f"{version}: exit 0, printed {version}\n" in done.err


@pytest.mark.parametrize(
    "file, version",
    [
        ("toy_dep-1%211.0%2Bcpu-2-py3-none-any.whl#sha256=0", "1!1.0+cpu"),
        ("Toy.Dep-1.0-RC1.tar.gz", "1.0rc1"),
        ("toy-dep-extra-1.0.zip", "None"),
    ],
)
def test_the_version_is_read_from_an_archives_name(file, version):
    assert str(pip_client.version_in(f"file:///wheels/{file}", "toy-dep")) == version


def test_a_local_version_stands_in_only_where_the_index_has_no_other(casebook, shelf, wheels):
    shelf.write_wheel(wheels, "toy", "1.0+cpu", "OK = True")
    shelf.write_wheel(wheels, "toy", "1.1+cpu", "OK = False")
    assert install("toy", "1.1").version == "1.1+cpu"
    assert "changes at toy 1.1+cpu." in casebook("toy 1.0 1.1", code=CHECK).out
    shelf.write_wheel(wheels, "toy", "1.1", "OK = True")
    assert "1.1      exit 0" in casebook("toy 1.0 1.1+cpu", code=CHECK).out


@pytest.mark.parametrize("place", ["variables", "global", "install"])
def test_settings_choose_the_source_and_change_nothing_else(casebook, shelf, monkeypatch, place):
    on = "json quiet pre user dry-run no-deps only-deps require-virtualenv ignore-installed"
    on += " upgrade force-reinstall isolated debug no-clean"
    settings = dict.fromkeys(on.split(), "1")
    settings |= dict.fromkeys(["target", "prefix", "root", "log", "report"], "wrong")
    settings |= dict.fromkeys(["python", "requirement", "editable"], "absent")
    settings |= {"verbose": "3", "only-final": ":all:", "platform": "win32", "python-version": "2"}
    settings |= {"use-deprecated": "legacy-resolver", "find-links": shelf.wheels.as_uri()}
    monkeypatch.delenv("PIP_FIND_LINKS")
    monkeypatch.setenv("FORCE_COLOR", "1")
    if place == "variables":
        for name, value in settings.items():
            monkeypatch.setenv(f"PIP_{name.upper().replace('-', '_')}", value)
    else:
        lines = [f"[{place}]", *(f"{name} = {value}" for name, value in settings.items())]
        Path("pip.conf").write_text("\n".join(lines))
        monkeypatch.setenv("PIP_CONFIG_FILE", str(Path("pip.conf").absolute()))
    done = casebook("toy 1.0 1.2", code="import toy; assert toy.add(2, 1) == 3")
    assert done.status == 0 and "changes at toy 1.2.\n  1.1  exit 0" in done.out
    assert install("toy", "1.0").brought == {"toy-dep": "1.0"} and not Path("wrong").exists()


def test_files_and_variables_take_precedence_as_in_pip(tmp_path, monkeypatch):
    monkeypatch.setattr(pip_client, "run_captured", run_captured)
    texts = {
        "XDG_CONFIG_DIRS": "[global]\ncert = site\nproxy = site\n[install]\nclient_cert = site",
        "XDG_CONFIG_HOME": "[global]\ncert = user\nclient-cert = user\nonly-binary = a\ntimeout=1",
    }
    for variable, text in texts.items():
        (tmp_path / variable / "pip").mkdir(parents=True)
        (tmp_path / variable / "pip/pip.conf").write_text(text)
        monkeypatch.setenv(variable, str(tmp_path / variable))
    monkeypatch.delenv("PIP_CONFIG_FILE")
    monkeypatch.setenv("PIP_ONLY_BINARY", "b")
    monkeypatch.setenv("PIP_DEFAULT_TIMEOUT", "2")
    expected = {"cert": "user", "proxy": "site", "client-cert": "site", "only-binary": "a,b"}
    assert user_settings().items() >= (expected | {"timeout": "2"}).items()
