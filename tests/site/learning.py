"""What a learner does on a chapter's page: predict, answer, slide, look up and download."""

import re

import nbformat
from playwright.sync_api import expect

UNFOLD = "document.querySelectorAll('article .side-path').forEach(one => one.open = true)"
TYPED = {  # for a chapter's nth form, the verdict on each answer
    "offset-overflow": {0: {"209,920": "Right", "209716": "Hint: Divide", "<b>": "not a number"}},
    "primer": {1: {"32": "Right", "100": "must divide", "": "Give an answer"}},
    "nvfp4-o-projection": {
        0: {"[1.5, −3]": "Right", "-3, 1.5": "Not yet", "1.5": "2 numbers"},
        1: {"0.20": "Right", "0.02": "Not yet"},
    },
    "rope-bf16": {1: {"model.layers.17.self_attn": "Right", "model.layers.17": "Not yet"}},
}
CHOSEN = {"primer": {"by_moments": "Raise the precision", "by_deviations": "Right"}}  # last form


def check_it_opens_with_its_fix(page, case):
    if case != "primer":
        fix = page.locator("article p", has=page.locator("strong", has_text="Fix.")).first
        expect(fix).to_be_in_viewport(ratio=1)
    terms = page.locator("article a:has(.std-term)").evaluate_all("all => all.map(a => a.hash)")
    assert len(terms) == len(set(terms)) >= 5


def check_it_answers_back(page, case, notebook):
    answers_are_checked(page, case)
    page.evaluate(UNFOLD)
    choices_answer_back(page)
    solutions_stay_folded(page)
    sliders_move(page, notebook)
    there_is_one_plain_download(page, notebook)


def answers_are_checked(page, case):
    for number, answers in TYPED.get(case, {}).items():
        form = page.locator("form.quiz").nth(number)
        for answer, verdict in answers.items():
            form.get_by_role("textbox").fill(answer)
            form.get_by_role("button").click()
            expect(form.locator("output")).to_contain_text(verdict)
    form = page.locator("form.quiz").last
    for answer, verdict in CHOSEN.get(case, {}).items():
        form.get_by_label(answer).check()
        form.get_by_role("button").click()
        expect(form.locator("output")).to_contain_text(verdict)


def choices_answer_back(page):
    expect(page.locator("details.choice > p:visible")).to_have_count(0)
    for kind, word in [("is-wrong", "No."), ("is-right", "Right.")]:
        choice = page.locator(f"details.{kind}").first
        choice.locator("summary").click()
        expect(choice.get_by_text(word, exact=True)).to_be_visible()


def solutions_stay_folded(page):
    assert page.locator("form.quiz, .quiz-note").count() == page.locator(".tag_solution").count()
    expect(page.locator(":is(.tag_solution, .tag_checker) pre:visible")).to_have_count(0)
    solution = page.locator(".tag_solution").last
    solution.locator("summary").first.click()
    expect(solution.locator("pre")).to_be_visible()
    expect(solution.locator("pre")).to_contain_text(re.compile("^# (The|One) answer"))


def sliders_move(page, notebook):
    widgets = page.locator(".widget-vbox")
    expect(widgets).to_have_count(sum("\nslider(" in cell.source for cell in notebook.cells))
    for widget in widgets.all():
        image, handle = widget.locator("img"), widget.locator(".noUi-handle")
        at_the_end = handle.get_attribute("aria-valuenow") == handle.get_attribute("aria-valuemax")
        before, value = image.get_attribute("alt"), widget.locator(".widget-readout").inner_text()
        handle.press("ArrowLeft" if at_the_end else "ArrowRight")
        expect(image).not_to_have_attribute("alt", before)
        expect(widget.locator(".widget-readout")).not_to_have_text(value)
        expect(handle).to_have_attribute(
            "aria-valuetext", widget.locator(".widget-readout").inner_text()
        )
        expect(handle).to_have_accessible_name(
            widget.locator(".widget-slider .widget-label").inner_text()
        )
        assert min(handle.bounding_box()[side] for side in ("width", "height")) >= 44


def there_is_one_plain_download(page, notebook):
    assert page.locator("a[href$='.ipynb'], a[download$='.ipynb']").count() == 1
    with page.expect_download() as download:
        page.get_by_role("link", name="Download the notebook").click()
    saved = nbformat.read(download.value.path(), 4).cells
    assert [c for c in saved if c.cell_type == "code"] == [
        c for c in notebook.cells if c.cell_type == "code"
    ]
    prose = "".join(cell.source for cell in saved if cell.cell_type == "markdown")
    assert not re.search(r"\{\{|\{doc\}|:::|\]\((?!https://)", prose)
