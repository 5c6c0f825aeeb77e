import copy
import math

import pytest
import torch
import transformers

from helpers import check_model, tiny_model
from helpers.checks.models.catalogue import DEFAULT
from tests.checks import model_faults as faults
from tests.numerics.small_models import Small

SHORT = {"longest": 24}
MLP, ATTENTION = "model.layers.1.mlp", "model.layers.1.self_attn"


@pytest.fixture
def llama():
    return tiny_model("llama")


def fails(script, **names):
    try:
        exec(script, names)
    except AssertionError:
        return True
    return False


@pytest.mark.parametrize(
    ("architecture", "dtype"),
    [
        *((name, torch.float32) for name in ("Llama", "GPT2", "Gemma2", "Mixtral")),
        ("Llama", torch.bfloat16),
        ("Mixtral", torch.float16),
    ],
)
def test_a_correct_model_passes_every_path(architecture, dtype):
    report = check_model(Small(architecture, dtype, 0).model, **SHORT)
    assert (report.findings, report.skipped) == (set(), set()), report
    assert report.passed == DEFAULT and str(dtype) in report.covered
    report.assert_ok(require=DEFAULT)


@pytest.mark.parametrize(
    ("plant", "found", "spared", "module"),
    [
        (faults.looks_ahead, "causality", "batch", MLP),
        (faults.mixes_the_batch, "batch", "causality", MLP),
        (faults.mixes_the_batch, "right-padding", "cache", MLP),
        (faults.keeps_state, "repeat", "batch", MLP),
        (faults.ignores_the_mask, "left-padding", "right-padding", ATTENTION),
        (faults.ignores_the_mask, "packing", "pieces", ATTENTION),
        (faults.ignores_the_mask, "batched-generate", "generate", ATTENTION),
        (faults.decodes_wrongly, "cache", "left-padding", ATTENTION),
        (faults.decodes_wrongly, "static-cache", "packing", ATTENTION),
        (faults.forgets_between_pieces, "pieces", "cache", ATTENTION),
        (faults.forgets_between_pieces, "prefix", "generate", ATTENTION),
        (faults.forgets_between_pieces, "chunked-prefill", "batch", ATTENTION),
        (faults.scales_in_sdpa, "attention", "cache", ATTENTION),
        (faults.generates_from_the_wrong_position, "generate", "cache", "model.rotary_emb"),
    ],
)
def test_a_planted_fault_is_found_placed_and_shown(llama, plant, found, spared, module):
    clean = copy.deepcopy(llama)
    plant(llama)
    report = check_model(llama, paths=[found, spared], **SHORT)
    assert report.findings == {found} and report.passed == (spared,), report
    assert report.evidence[found].module.startswith(module), report
    assert report.evidence[found].length <= 6
    assert fails(report.script, model=llama) and not fails(report.script, model=clean)
    with pytest.raises(AssertionError, match=f"NOT OK: {found}"):
        report.assert_ok()


@pytest.mark.parametrize(
    ("plant", "path"), [(faults.mixes_the_batch, "batch"), (faults.looks_ahead, "causality")]
)
def test_a_leak_below_the_rounding_of_bfloat16_is_found(plant, path):
    model = tiny_model("llama", dtype=torch.bfloat16)
    plant(model, 0.004)
    found = check_model(model, paths=path, **SHORT).evidence[path]
    assert "every shape the same" in found.seen and found.module == MLP
    assert fails(found.script, model=model)


def test_lengths_cross_the_window_or_say_that_they_did_not():
    model = tiny_model("mistral", sliding_window=150)
    faults.decodes_wrongly(model, past=148)
    assert check_model(model, paths="cache").evidence["cache"].token == 149
    short = check_model(model, paths="cache", longest=100)
    assert short.ok and short.skipped == {"sliding_window"} and "across" not in short.covered


def test_a_refusal_is_skipped_with_its_reason(llama):
    faults.forgets_between_pieces(llama, NotImplementedError("one token at a time"))
    report = check_model(llama, paths=["pieces", "cache"], **SHORT)
    assert report.ok and report.skipped == {"pieces"} and "one token at a time" in str(report)
    for name in ("pieces", "packing"):  # refused, and not asked for
        with pytest.raises(AssertionError, match=f"could not look for {name}"):
            report.assert_ok(require=[name])
    with pytest.raises(ValueError, match=r"nothing could be compared.*one token at a time"):
        check_model(llama, paths="pieces", **SHORT)


def test_a_crash_at_some_lengths_only_is_a_finding(llama):
    faults.forgets_between_pieces(llama, IndexError("past the end"), longer_than=5)
    found = check_model(llama, paths="pieces", **SHORT).evidence["pieces"]
    assert "past the end" in found.seen and found.module.startswith("model.layers.1")
    with pytest.raises(IndexError):
        exec(found.script, {"model": llama})


def test_nan_on_every_path_is_no_agreement(llama):
    llama.model.layers[1].mlp.up_proj.weight.data[3, 3] = math.nan
    report = check_model(llama, **SHORT)
    assert report.findings == {"non-finite"} and not report.passed
    assert report.evidence["non-finite"].module.startswith(MLP)
    assert fails(report.script, model=llama)


def test_logits_that_ignore_the_tokens_are_no_agreement(llama):
    llama.lm_head.weight.data.zero_()
    with pytest.raises(ValueError, match="the same for every token"):
        check_model(llama, **SHORT)


@pytest.mark.parametrize("architecture", ["llama", "rwkv"])
def test_the_model_is_left_as_it_was(architecture):
    model = tiny_model(architecture, rescale_every=1).train()
    model.get_input_embeddings().eval()

    def state():
        modules = [(m.training, set(vars(m)), len(m._forward_hooks)) for m in model.modules()]
        settings = model.config.to_dict(), model.generation_config.to_dict()
        random = torch.get_rng_state().tolist()
        return modules, settings, model.config._attn_implementation, random

    before, weights = state(), copy.deepcopy(model.state_dict())
    check_model(model, longest=8)
    assert state() == before
    assert all(torch.equal(values, weights[name]) for name, values in model.state_dict().items())


def test_generation_settings_raise_no_alarm(llama):
    settings = dict(do_sample=True, top_k=3, repetition_penalty=2.0, num_return_sequences=2)
    settings |= dict(eos_token_id=list(range(3, 200)), no_repeat_ngram_size=1, min_new_tokens=50)
    llama.generation_config.update(**settings, cache_implementation="static", max_time=1e-9)
    names = ["generate", "batched-generate", "prefix"]
    check_model(llama, paths=names, **SHORT).assert_ok(require=names)


def test_it_sees_through_an_adapter(llama):
    peft = pytest.importorskip("peft")
    lora = peft.LoraConfig(task_type="CAUSAL_LM", lora_dropout=0.5, init_lora_weights=False)
    wrapped = peft.get_peft_model(llama, lora).train()
    check_model(wrapped, longest=8).assert_ok(require=DEFAULT)
    faults.decodes_wrongly(llama)
    assert check_model(wrapped, paths="cache", longest=8).findings == {"cache"}


def test_autocast_is_judged_in_its_own_precision(llama):
    with torch.autocast("cpu", torch.bfloat16):
        report = check_model(llama, paths=["cache", "attention"], longest=14)
    assert report.ok and "bfloat16" in report.covered


@pytest.mark.parametrize("source", ["name", "config", "model", "folder"])
def test_a_script_builds_its_own_model(source, tmp_path):
    """BERT that is not told that it is a decoder looks ahead, and BioGPT cannot pack."""
    if source in ("name", "config"):
        config = transformers.BioGptConfig(hidden_act="relu")
        report = check_model(config if source == "config" else "biogpt", tiny=True, paths="packing")
    else:
        model = tiny_model("bert", is_decoder=False)
        model.save_pretrained(tmp_path / "it's here")
        model = tmp_path / "it's here" if source == "folder" else model
        report = check_model(model, paths="causality")
    assert fails(report.script)


def test_what_is_no_causal_model_is_refused(llama):
    t5 = transformers.T5Config(d_model=8, d_ff=8, d_kv=4, num_layers=1, vocab_size=16)
    for model, message in [
        (torch.nn.Linear(2, 2), "no transformers model"),
        (llama.model, "no head"),
        (transformers.T5ForConditionalGeneration(t5), "has an encoder"),
        (llama.config, "tiny=True"),
        (copy.deepcopy(llama).to("meta"), "meta device"),
        (lambda ids: ids, "not function"),
    ]:
        with pytest.raises(ValueError, match=message):
            check_model(model)
    for options, message in [
        ({"paths": ["cach"]}, "no path is called 'cach'"),
        ({"paths": []}, "no path was given"),
        ({"longest": 0}, "8 tokens or more"),
        ({"dtype": "bfloat16"}, "floating-point"),
    ]:
        with pytest.raises(ValueError, match=message):
            check_model(llama, **options)


def test_a_cache_is_handed_back_under_its_newest_name(llama):
    """The output still answers to the old name, which the model takes and ignores."""
    inner = llama.forward

    def forward(input_ids, cache=None, past_key_values=None, **kwargs):
        result = inner(input_ids=input_ids, past_key_values=cache, **kwargs)
        result["cache"] = result.past_key_values
        return result

    llama.forward = forward
    check_model(llama, paths=["cache", "pieces"], **SHORT).assert_ok(require=["cache", "pieces"])
