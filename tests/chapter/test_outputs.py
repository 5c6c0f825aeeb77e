import textwrap

import pytest
import torch

from helpers.chapter import claim, contains, edited_copy, excerpt, figure, show, start, table

MARKUP = '"><script>alert(1)</script>'


def test_text_stays_text(shown):
    claim("x", MARKUP, MARKUP, contains(MARKUP), unit=MARKUP)
    table([{MARKUP: MARKUP}])
    show(figure()[0], MARKUP)
    assert len(shown) == 3 and not any("<script" in data["text/html"] for data, _ in shown)


def test_an_excerpt_gives_true_line_numbers(shown):
    excerpt(textwrap, "def dedent(")
    title, line = shown[0][0]["text/plain"].splitlines()
    assert title == f"textwrap.py, line {textwrap.dedent.__code__.co_firstlineno}"
    assert line.startswith("def dedent(")


def test_an_edited_copy_leaves_the_original_alone():
    copy = edited_copy(textwrap, "def wrap(text, width=70", "def wrap(text, width=1")
    assert (copy.wrap("a b"), textwrap.wrap("a b")) == (["a", "b"], ["a b"])
    with pytest.raises(ValueError, match="has no 'no such line'"):
        edited_copy(textwrap, "no such line", "")


def test_a_gpu_without_its_packages_is_not_used_quietly(shown, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert start("auto", gpu_needs=["no-such-package"]) == "cpu"
    assert "needs no-such-package" in shown[0][0]["text/plain"]
    with pytest.raises(RuntimeError, match="needs no-such-package"):
        start("cuda", gpu_needs=["no-such-package"])
    with pytest.raises(ValueError, match="auto, cpu or cuda"):
        start("gpu")
