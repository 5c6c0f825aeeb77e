import importlib
import inspect

import pytest
import transformers
from transformers.models.auto.configuration_auto import model_type_to_module_name

from helpers import check_model
from helpers.checks.models.catalogue import NAMES
from helpers.checks.models.configurations import ARCHITECTURES
from helpers.systems.architectures.causes import CAUSES, cause_of, is_inherited

surveyed = pytest.mark.skipif(
    not transformers.__version__.startswith("5.17."), reason="the causes are those of 5.17"
)


def source_of(architecture):
    name = model_type_to_module_name(architecture)
    file = architecture.replace("-", "_") if name == "data2vec" else name
    return inspect.getsource(importlib.import_module(f"transformers.models.{name}.modeling_{file}"))


@surveyed
@pytest.mark.parametrize("cause", CAUSES, ids=lambda cause: cause.name)
def test_a_cause_names_real_paths_architectures_and_lines(cause):
    assert set(cause.paths.split()) <= set(NAMES)
    for architecture in cause.architectures.split():
        assert architecture in ARCHITECTURES
        assert not cause.line or cause.line in source_of(architecture), architecture


@surveyed
@pytest.mark.parametrize(
    ("architecture", "path"),
    [
        ("marian", "left-padding"),
        ("llama4", "left-padding"),
        ("xlm", "causality"),
        ("gpt_neo", "static-cache"),
    ],
)
def test_a_finding_goes_when_its_cause_is_switched_off(architecture, path):
    options = {"paths": [path], "longest": 16}
    assert check_model(architecture, tiny=True, **options).findings == {path}
    model = cause_of(architecture, path).switched_off(architecture)
    check_model(model, **options).assert_ok(require=[path])


def test_a_finding_that_nobody_has_looked_into_has_no_cause():
    assert cause_of("llama", "cache") is None
    assert cause_of("mamba", "causality") is None
    assert cause_of("mamba2", "pieces") is None


def test_a_named_cause_comes_before_the_rule_for_packing():
    assert cause_of("doge", "packing-no-cache").verdict == "fault"
    assert cause_of("opt", "packing-no-cache").verdict == "documented limit"


def test_the_cache_is_blamed_for_packing_only_where_the_uncached_call_is_right():
    assert cause_of("llama", "packing").verdict == "shared fault"
    assert not is_inherited("packing", ["packing", "cache"])
    assert is_inherited("packing", ["packing", "packing-no-cache"])
