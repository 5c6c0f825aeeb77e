"""The built book, in Chromium. `make test` builds it first."""

import io
import re
import shutil
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread
from urllib.parse import unquote, urlencode, urlsplit

import nbformat
import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from helpers import shrink
from helpers.publish.project import Project

pytestmark = pytest.mark.site
ROOT = Path(__file__).parents[2]
SITE = ROOT / "_build/html"
CHAPTERS = [f"chapters/{case}.html" for case in Project(ROOT, ROOT).cases()]
PAGES = [
    *CHAPTERS,
    "status.html",
    *(
        f"{p.relative_to(ROOT / 'book').with_suffix('.html')}"
        for p in sorted(ROOT.glob("book/**/*.md"))
    ),
]
INDEX = (ROOT / "book/primer/symptoms.md").read_text()
MESSAGES = re.findall(r"```text\n([^\n]*)\n```.*?<\.\./(.*?)>", INDEX, re.DOTALL)
UNFOLD = "document.querySelectorAll('article details').forEach(one => one.open = true)"
# For each block of code: its text, how many lines it takes, and how far it scrolls sideways.
BLOCKS = """blocks => blocks.map(pre => {
    const range = document.createRange();
    range.selectNodeContents(pre);
    const line = parseFloat(getComputedStyle(pre).lineHeight);
    const tall = range.getBoundingClientRect().height / line;
    return [pre.textContent, Math.round(tall), pre.scrollWidth - pre.clientWidth];
})"""
PHONE = {"width": 375, "height": 740}
expect.set_options(timeout=30_000)  # a pass takes no longer, and a slow machine is no failure


@pytest.fixture(scope="module")
def browser():
    assert (SITE / "index.html").exists(), "build the site first: make book"
    programs = filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"]))
    program = next(programs, None)
    assert program, "these tests need Chromium: sudo apt-get install chromium"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture(scope="module", params=["file", "sub-path"])
def base(request):
    if request.param == "file":
        yield f"{SITE.as_uri()}/"
        return
    handler = partial(SimpleHTTPRequestHandler, directory=SITE.parent)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/html/"
        server.shutdown()


@pytest.fixture
def visit(browser, base):
    """Open a page on a phone. Any console error or outside request fails the test."""
    page, problems = browser.new_page(viewport=PHONE), []
    page.on("pageerror", lambda error: problems.append(str(error)))
    page.on("console", lambda line: line.type == "error" and problems.append(line.text))

    def keep_inside(route):
        if route.request.url.startswith(base):
            route.continue_()
        else:
            problems.append(f"outside request: {route.request.url}")
            route.abort()

    page.route("**/*", keep_inside)

    def visit(name, color_scheme="light"):
        page.emulate_media(color_scheme=color_scheme)
        # On a busy machine the network falls idle before the deferred scripts have run.
        page.goto(base + name, wait_until="load")
        page.wait_for_load_state("networkidle")
        return page

    yield visit
    page.close()
    assert not problems


@pytest.mark.parametrize("name", PAGES)
def test_a_page_fits_a_phone_and_is_whole(visit, base, name):
    page = visit(name)
    expect(page.locator("article .math:not(:has(svg))")).to_have_count(0)
    assert page.locator("mjx-merror, [data-mjx-error]").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]
    assert page.locator("article img:not([alt]), article img[alt='']").count() == 0
    for link in set(page.eval_on_selector_all("a[href]", "links => links.map(a => a.href)")):
        if link.startswith(base):
            target = urlsplit(link.removeprefix(base))
            assert (SITE / unquote(target.path)).is_file(), link
            if target.fragment:
                assert f'id="{unquote(target.fragment)}"' in (SITE / target.path).read_text(), link


@pytest.mark.parametrize("name", CHAPTERS)
def test_each_slider_changes_its_figure_without_a_kernel(visit, name):
    page = visit(name)
    page.evaluate(UNFOLD)
    count = (ROOT / "notebooks" / f"{Path(name).stem}.ipynb").read_text().count('"slider(')
    widgets = page.locator(".widget-vbox")
    expect(widgets).to_have_count(count)
    for widget in widgets.all():
        image, handle = widget.locator("img"), widget.locator(".noUi-handle")
        handle.press("Home")
        page.wait_for_timeout(300)
        before = image.get_attribute("alt")
        handle.press("ArrowRight")
        expect(image).not_to_have_attribute("alt", before)
        expect(image).to_be_visible()


@pytest.mark.parametrize("base", ["file"], indirect=True)
@pytest.mark.parametrize("name", CHAPTERS)
def test_on_a_desktop_no_code_wraps_and_only_experiments_are_unfolded(visit, name):
    page = visit(name)
    page.set_viewport_size({"width": 1280, "height": 800})
    assert page.locator(".tag_present .cell_input").count() > 5
    assert page.locator(".tag_present .cell_input:visible, .side-path .cell:visible").count() == 0
    assert page.locator(".side-path :is(h2, h3)").count() == 0
    page.evaluate(UNFOLD)
    for text, lines, scroll in page.eval_on_selector_all(".cell_input pre, .casebook pre", BLOCKS):
        assert lines <= len(text.splitlines()), text
        assert scroll == 0 or max(map(len, text.splitlines())) > 100, text  # a library's own line


def test_the_phone_menu_opens(visit):
    page = visit("index.html")
    page.locator("button.primary-toggle:visible").click()
    expect(page.locator(".bd-sidebar-primary a", has_text="Glossary")).to_be_in_viewport()


@pytest.mark.parametrize(("message", "chapter"), MESSAGES, ids=lambda text: text[:20])
def test_search_finds_an_error_message(visit, message, chapter):
    page = visit(f"search.html?{urlencode({'q': message})}")
    for target in ("primer/symptoms", chapter):
        expect(page.locator(f"#search-results a[href*='{target}.html']").first).to_be_visible()


@pytest.mark.parametrize("name", CHAPTERS)
def test_a_chapters_notebook_downloads_and_its_solutions_unfold(visit, name):
    page = visit(name)
    with page.expect_download() as download:
        page.get_by_role("link", name="Download the notebook").click()
    source = ROOT / "notebooks" / f"{Path(name).stem}.ipynb"
    assert nbformat.read(download.value.path(), 4).cells == nbformat.read(source, 4).cells
    solution = page.locator(".tag_solution").last
    expect(solution.locator(".casebook-card")).to_be_hidden()
    solution.locator("summary").click()
    expect(solution.locator(".casebook-card")).to_contain_text("The solution passes")


@pytest.mark.parametrize("name", CHAPTERS)
def test_outputs_are_legible_in_dark_mode(visit, name):
    page = visit(name, color_scheme="dark")
    expect(page.locator("html")).to_have_attribute("data-theme", "dark")
    for kind in (".casebook-card", ".casebook table", ".casebook img", ".widget-label"):
        for element in page.locator(f"article {kind}:visible").all()[:2]:
            assert contrast(element.screenshot()) >= 4.5, kind
    for image in page.locator("article .casebook img:visible").all():
        assert image.bounding_box()["width"] >= 0.75 * PHONE["width"]


def contrast(png):
    """The accessibility guidelines' ratio, of the commonest shade to the one furthest from it."""
    rgb = np.asarray(Image.open(io.BytesIO(png)).convert("RGB"))[2:-2, 6:-2] / 255
    shades, counts = np.unique(rgb**2.2 @ [0.2126, 0.7152, 0.0722] + 0.05, return_counts=True)
    ground = shades[counts.argmax()]
    return max(ground / shades.min(), shades.max() / ground)


def test_the_landing_pages_cases_fit_one_screen(visit):
    page = visit("index.html")
    page.set_viewport_size({"width": 1366, "height": 768})
    expect(page.locator(".cases tbody tr").nth(7)).to_be_in_viewport(ratio=1)


def test_the_reference_shows_docstrings(visit):
    expect(visit("manual/api.html").locator("article")).to_contain_text(
        shrink.__doc__.split("\n")[0][:30]
    )
