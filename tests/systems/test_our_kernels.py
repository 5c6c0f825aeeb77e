import pytest

from helpers import check_kernel
from tests.systems.our_kernels import OURS, assert_passes


@pytest.mark.parametrize("make", OURS)
def test_each_kernel_of_ours_passes_the_kernel_check(make):
    report = check_kernel(*make("cpu"), repeats=2)
    assert_passes(make, report, require=["reads-out-of-bounds", "first-call"])
