"""The tools as a whole: every kind of fault and every control, in models drawn at random."""

import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from tests.numerics.planted_faults import CONTROLS, FAULTS, router_bias
from tests.numerics.small_models import ARCHITECTURES, DTYPES, Small


def holds_in_drawn_models(trial, name, architectures=tuple(ARCHITECTURES), dtypes=DTYPES):
    @seed(name)
    @settings(max_examples=3, deadline=None, database=None, derandomize=False)
    @given(st.sampled_from(architectures), st.sampled_from(dtypes), st.integers(0, 10_000))
    def holds(architecture, dtype, number):
        assert trial(Small(architecture, dtype, number))

    holds()


@pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: fault.__name__)
def test_a_planted_fault_is_found_and_named(fault):
    architectures = ("Glm4Moe",) if fault is router_bias else tuple(ARCHITECTURES)
    holds_in_drawn_models(fault, fault.__name__, architectures, DTYPES[::-1])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_a_correct_model_raises_no_alarm(architecture, dtype):
    small = Small(architecture, dtype, seed=0)
    assert [name for name, control in CONTROLS.items() if not control(small)] == []
