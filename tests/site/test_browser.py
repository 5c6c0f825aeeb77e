"""The built book, in Chromium. `make test` builds it first."""

import shutil
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread
from urllib.parse import unquote, urlsplit

import pytest
from playwright.sync_api import expect, sync_playwright

pytestmark = pytest.mark.site
ROOT = Path(__file__).parents[2]
SITE = ROOT / "_build/html"
CHAPTERS = [f"chapters/{path.stem}.html" for path in sorted(ROOT.glob("notebooks/*.ipynb"))]
PAGES = [
    *CHAPTERS,
    "status.html",
    *(
        f"{p.relative_to(ROOT / 'book').with_suffix('.html')}"
        for p in sorted(ROOT.glob("book/**/*.md"))
    ),
]
PHONE = {"width": 375, "height": 740}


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

    def visit(name):
        page.goto(base + name, wait_until="networkidle")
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


def test_the_phone_menu_opens(visit):
    page = visit("index.html")
    page.locator("button.primary-toggle:visible").click()
    expect(page.locator(".bd-sidebar-primary a", has_text="Installation")).to_be_in_viewport()


def test_search_finds_an_error_message(visit):
    page = visit("search.html?q=seq_idx+must+have+shape")
    expect(page.locator("#search-results a", has_text="Mamba-2").first).to_be_visible()
