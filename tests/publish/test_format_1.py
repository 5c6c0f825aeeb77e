"""A notebook with no present cells and its record, both exactly as release 6c808ff had them."""

import shutil
from pathlib import Path

import pytest

from helpers.publish.records.runs import Run

FIXTURE = Path(__file__).with_name("format_1")
CASE = "offset-overflow"
# The one module that the record rests on, with the code that it had then.
MODULE, AS_RECORDED = "helpers/systems/mamba2/long_scan.py", "format_1_long_scan.txt"


@pytest.fixture
def released(casebook):
    (casebook.root / "notebooks").mkdir()
    shutil.copy(FIXTURE / "notebook.ipynb", casebook.root / f"notebooks/{CASE}.ipynb")
    shutil.copy(FIXTURE.with_name(AS_RECORDED), casebook.root / MODULE)
    casebook.case("mamba2-padding", gpu=False)  # which it links to
    assert casebook("record", FIXTURE / "record.ipynb").returncode == 0
    return casebook


def test_it_opens_whole_is_current_and_makes_its_page(released):
    record = Run.read(released.records / f"{CASE}.ipynb")
    assert record.facts.format == 1 and record.claims["exact-token"]["value"][0] == 115712
    assert released("status").returncode == released("build").returncode == 0
    page = (released.root / f"_build/html/chapters/{CASE}.html").read_text()
    assert record.gpu in page and page.count(": held") == 7 and "data:image/png" in page


def test_it_goes_stale_through_a_module_that_has_moved(released):
    module = released.root / MODULE
    module.write_text(module.read_text() + "\nLIMIT = 1\n")
    result = released("status")
    assert result.returncode == 1 and "helpers.kernels.long_scan has changed" in result.stdout
