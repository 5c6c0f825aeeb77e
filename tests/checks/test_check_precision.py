import copy
import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from transformers import AutoModel, AutoModelForSequenceClassification

from helpers import check_precision, tiny_model
from helpers.checkpoints.pretrained import pretrained
from helpers.checkpoints.shards import Entry
from helpers.checks.precision import losses, matching
from helpers.runtime.errors import InputError

BF16, FP16 = torch.bfloat16, torch.float16
ROPE = {"model.rotary_emb.inv_freq", "model.rotary_emb.original_inv_freq"}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Sharded checkpoints in bfloat16, but for the routers' biases."""
    folders = {}
    for kind in ("minimax_m2", "glm4_moe", "gemma2"):
        model, folders[kind] = tiny_model(kind, dtype=BF16), tmp_path_factory.mktemp(kind)
        for module in model.modules():
            if (bias := module._buffers.get("e_score_correction_bias")) is not None:
                module.e_score_correction_bias = torch.linspace(6.82, 7.06, len(bias))
        model.save_pretrained(folders[kind], max_shard_size="100KB")
    return folders


@pytest.fixture
def check(tmp_path):
    """Check a module that holds some tensors against a file that holds others."""

    def run(stored, held, **options):
        stored, held = (t if isinstance(t, dict) else {"w": t} for t in (stored, held))
        save_file(stored, tmp_path / "w.safetensors")
        module = nn.Module()
        for name, tensor in held.items():
            module.register_buffer(name, tensor)
        return check_precision(module, tmp_path / "w.safetensors", **options)

    return run


def noise(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize("dtype", [BF16, torch.float32])
@pytest.mark.parametrize("kind", ["glm4_moe", "gemma2"])
def test_a_sound_loading_is_covered_whole_with_stacked_experts_and_tied_weights(saved, kind, dtype):
    model = pretrained(saved[kind], dtype=dtype)
    report = check_precision(model)
    report.assert_ok(require="narrowed")
    assert set(report.intact) == {
        name for name, _ in [*model.named_parameters(), *model.named_buffers()]
    }
    assert not report.unused and not report.notes


def test_a_loader_that_rounds_a_renamed_buffer_is_caught(saved):
    model = pretrained(saved["minimax_m2"], dtype=BF16)
    biases = {n: b for n, b in model.named_buffers() if "e_score" in n}
    for name in biases:  # so that the bug stays planted in a release that fixes the loader
        model.get_submodule(name.rpartition(".")[0]).bfloat16()
    report = check_precision(model)
    assert report.findings == {"narrowed"} and set(report.losses) == set(biases)
    for name, loss in report.losses.items():
        assert loss.distinct == (8, len(model.get_buffer(name).unique()))
    assert not report.uncompared and not report.unused and not report.notes


def test_a_cast_is_caught_in_buffers_that_no_checkpoint_holds_and_so_is_casting_back(saved):
    model = pretrained(saved["gemma2"], dtype=BF16).bfloat16()
    report = check_precision(model, tolerance=0.5)
    assert report.findings == {"narrowed"} and set(report.losses) == ROPE
    model.model.rotary_emb.float()
    assert {
        (loss.kind, loss.route, loss.computed) for loss in check_precision(model).losses.values()
    } == {("widened", "float32 -> bfloat16 -> float32", True)}


def test_a_buffer_that_cannot_be_built_again_is_not_passed(saved, monkeypatch):
    model = pretrained(saved["gemma2"], dtype=BF16)
    monkeypatch.setattr(type(model.model), "_init_weights", lambda *_: None)
    assert set(check_precision(model).uncompared) >= ROPE
    assert set(check_precision(model.bfloat16()).losses) == ROPE


def test_an_initialiser_or_a_constructor_that_raises_is_quoted(saved, monkeypatch):
    def broken(*_):
        raise KeyError("rope_theta")

    model = pretrained(saved["gemma2"], dtype=BF16)
    monkeypatch.setattr(type(model.model), "_init_weights", broken)
    report = check_precision(model)
    assert report.notes == ("could not run the model's initialiser: KeyError: 'rope_theta'",)
    assert set(report.uncompared) >= ROPE and "narrowed" in report.incomplete
    monkeypatch.setattr(type(model), "__init__", broken)
    assert "could not build the model again from its config: KeyError" in str(
        check_precision(model)
    )


def test_one_expert_in_a_stack_is_seen_and_experts_are_read_one_at_a_time(saved, monkeypatch):
    model = pretrained(saved["minimax_m2"], dtype=torch.float32)
    stack = model.model.layers[1].mlp.experts.gate_up_proj
    stack.data[-1, -1, -1] += 1
    sizes, pieces = [], matching.in_pieces
    monkeypatch.setattr(matching, "in_pieces", lambda a, b: sizes.append(len(a)) or pieces(a, b))
    (loss,) = check_precision(model).losses.values()
    assert (loss.name, loss.kind) == ("model.layers.1.mlp.experts.gate_up_proj", "different")
    assert loss.changed == 1 and set(sizes) == {1}


def test_a_tensor_that_the_loader_splits_is_followed(tmp_path):
    from transformers.core_model_loading import Chunk, WeightConverter

    model = tiny_model("llama", num_hidden_layers=1)
    state, mlp = model.state_dict(), "model.layers.0.mlp."
    state[mlp + "both.weight"] = torch.cat(
        [state.pop(f"{mlp}{n}_proj.weight") for n in ("gate", "up")]
    )
    save_file({name: t.clone() for name, t in state.items()}, tmp_path / "model.safetensors")
    halves = ["gate_proj.weight", "up_proj.weight"]
    model._weight_conversions = [WeightConverter("both.weight", halves, [Chunk(dim=0)])]
    check_precision(model, tmp_path).assert_ok(require="narrowed")
    model.model.layers[0].mlp.up_proj.half()
    assert list(check_precision(model, tmp_path).losses) == [mlp + "up_proj.weight"]


def test_an_fp8_checkpoints_unpacked_weights_are_not_passed_and_the_rest_are_compared(tmp_path):
    model = tiny_model("minimax_m2", dtype=BF16, num_hidden_layers=1)
    model.model.norm.weight.data = 1 + noise(64) / 10
    model.save_pretrained(tmp_path)
    state = load_file(tmp_path / "model.safetensors")
    for name in [name for name in state if "_proj." in name or ".experts." in name]:
        state[f"{name}_scale_inv"] = torch.full([n // 16 for n in state[name].shape], 1 / 37)
        state[name] = (37 * state[name]).to(torch.float8_e4m3fn)
    save_file(state, tmp_path / "model.safetensors")
    settings = {"quant_method": "fp8", "weight_block_size": [16, 16], "dequantize": True}
    model.config.quantization_config = settings
    model.config.save_pretrained(tmp_path)
    loaded = pretrained(tmp_path, dtype=BF16).bfloat16()
    report = check_precision(loaded, ignore="*inv_freq")
    assert list(report.losses) == ["model.norm.weight"] and report.skipped == {"packed"}
    assert set(report.uncompared) == {name for name in loaded.state_dict() if "_proj" in name}


@pytest.mark.parametrize("kind", ["gptj", "falcon_h1"])
def test_tables_that_other_architectures_compute_are_made_again(kind, tmp_path):
    tiny_model(kind, dtype=BF16).save_pretrained(tmp_path)
    check_precision(pretrained(tmp_path, dtype=BF16)).assert_ok(require="narrowed")


def test_a_cast_on_purpose_gives_a_short_report_worst_first(tmp_path):
    model = tiny_model("llama")
    model.model.norm.weight.data += 7
    model.save_pretrained(tmp_path)
    loaded = pretrained(tmp_path, dtype=BF16)
    report = check_precision(loaded)
    assert set(report.losses) == dict(loaded.named_parameters()).keys()
    assert ".losses also has 16 float32 -> bfloat16" in str(report)
    assert len(str(report).splitlines()) < 10 and "model.norm.weight" in str(report).splitlines()[2]
    allowed = check_precision(loaded, tolerance=0.05)
    assert [loss.name for loss in allowed.evidence["narrowed"]] == ["model.norm.weight"]
    rest = check_precision(loaded, tolerance=0.05, ignore="*.norm.*")
    assert rest.ok and rest.findings == {"rounding"} and "1 tensor ignored" in str(rest)


def test_wrappers_adapters_and_a_model_without_its_head(saved):
    from peft import LoraConfig, get_peft_model

    model = pretrained(saved["gemma2"], dtype=BF16)
    model.model.layers[0].self_attn.q_proj.to(torch.float8_e4m3fn).bfloat16()
    adapted = get_peft_model(model, LoraConfig(target_modules=["q_proj"]))
    report = check_precision(nn.DataParallel(torch.compile(adapted, backend="eager")))
    assert list(report.losses) == ["model.layers.0.self_attn.q_proj.weight"]
    assert report.uncompared and all("lora_" in name for name in report.uncompared)
    assert not report.unverified
    headless = check_precision(AutoModel.from_pretrained(saved["glm4_moe"], dtype=BF16))
    assert headless.ok and not headless.uncompared and headless.unused == ("lm_head.weight",)


def test_a_model_inside_a_wrapper_with_tensors_of_its_own(saved):
    wrapper = nn.ModuleDict({"policy": pretrained(saved["gemma2"], dtype=BF16)})
    wrapper["value_head"] = nn.Linear(2, 1, bias=False)
    report = check_precision(wrapper)
    assert report.ok and list(report.uncompared) == ["value_head.weight"]
    wrapper["policy"].model.layers[0].mlp = Holder(torch.ones(4, 4, dtype=torch.int8), "buffer")
    assert check_precision(wrapper).losses["model.layers.0.mlp.up_proj.weight"].kind == "quantised"


def test_offloaded_tensors_are_read_and_stay_offloaded(saved, tmp_path):
    places = dict.fromkeys(
        ["model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"], "cpu"
    )
    options = {"device_map": places | {"model.layers": "disk"}, "offload_folder": tmp_path}
    model = pretrained(saved["glm4_moe"], dtype=BF16, **options)
    check_precision(model).assert_ok(require="narrowed")
    assert model.model.layers[0].self_attn.q_proj.weight.is_meta
    model.model.layers[0].self_attn.q_proj.to(torch.float8_e5m2)
    assert list(check_precision(model).losses) == ["model.layers.0.self_attn.q_proj.weight"]


def test_checking_changes_nothing(saved):
    model = pretrained(saved["minimax_m2"], dtype=BF16)
    before, state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    check_precision(model)
    assert torch.equal(state, torch.get_rng_state()) and torch.get_default_dtype() == torch.float32
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.fixture
def revision(tmp_path, monkeypatch):
    """Lay a revision of me/toy out as the hub client does, in the default cache or another."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "usual"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)

    def add(ref, seed, cache="usual", subfolder="", **options):
        repo, commit = tmp_path / cache / "models--me--toy", str(seed) * 40
        folder = repo / "snapshots" / commit / subfolder
        tiny_model("llama", seed).save_pretrained(folder, **options)
        (repo / "refs").mkdir(exist_ok=True)
        (repo / "refs" / ref).write_text(commit)
        return folder

    return add


@pytest.mark.parametrize("ref", ["v1", "main"])
def test_a_hub_id_is_read_at_the_revision_that_was_loaded(revision, ref):
    revision("v1", 1), revision("main", 2)
    model = pretrained("me/toy", revision=ref)
    for checkpoint in (None, "me/toy"):
        check_precision(model, checkpoint).assert_ok(require="narrowed")
    model.model.norm.half()
    assert list(check_precision(model).losses) == ["model.norm.weight"]


def test_a_revision_in_another_cache_is_not_compared_with_main(revision, tmp_path):
    folder = revision("v1", 1, cache="own")
    revision("main", 2)
    model = pretrained("me/toy", revision="v1", cache_dir=tmp_path / "own")
    with pytest.raises(InputError, match=r"cache_dir|the hub did not give it"):
        check_precision(model)
    assert check_precision(model, folder).ok


@pytest.mark.parametrize("on_the_hub", [False, True])
@pytest.mark.parametrize("shard_size", ["1GB", "100KB"])
def test_a_subfolder_or_variant_is_found(revision, on_the_hub, shard_size):
    folder = revision("main", 1)
    tiny_model("llama", 2).save_pretrained(folder / "step-2", max_shard_size=shard_size)
    tiny_model("llama", 3).save_pretrained(folder, variant="ema", max_shard_size=shard_size)
    for options in ({}, {"subfolder": "step-2"}, {"variant": "ema"}):
        model = pretrained("me/toy" if on_the_hub else folder, **options)
        check_precision(model).assert_ok(require="narrowed")
        model.model.norm.half()
        assert list(check_precision(model).losses) == ["model.norm.weight"]


def test_a_variant_that_a_cast_would_also_give_is_not_guessed(tmp_path):
    tiny_model("llama").save_pretrained(tmp_path)
    tiny_model("llama").half().save_pretrained(tmp_path, variant="fp16")
    model = pretrained(tmp_path, dtype=torch.float32)
    assert check_precision(model).ok
    model.model.norm.weight.data += 1
    assert check_precision(model).evidence["different"][0].name == "model.norm.weight"
    cast = pretrained(tmp_path, dtype=FP16)
    with pytest.raises(InputError, match=r"any of .*model\.fp16\.safetensors"):
        check_precision(cast)
    assert check_precision(cast, tmp_path).findings == {"narrowed"}


class Holder(nn.Module):
    """A layer that keeps a weight in another form."""

    def __init__(self, values, how):
        super().__init__()
        if how == "attribute":
            self.codes = values
        else:
            self.register_buffer("codes", values, persistent=how == "buffer")


@pytest.mark.parametrize(
    ("dtype", "how", "findings"),
    [
        (torch.int8, "buffer", {"quantised"}),
        (torch.int32, "buffer", {"quantised"}),
        (torch.float8_e4m3fn, "buffer", {"quantised"}),
        (torch.int8, "unsaved buffer", {"quantised"}),
        (torch.int8, "attribute", set()),
        (FP16, "buffer", set()),
    ],
)
@pytest.mark.parametrize("path", ["mlp.up_proj", "mlp"])
def test_a_layer_that_was_quantised_by_hand_does_not_pass(saved, dtype, how, findings, path):
    model, name = pretrained(saved["gemma2"], dtype=BF16), f"model.layers.0.{path}"
    codes = (100 * model.model.layers[0].mlp.up_proj.weight.data).to(dtype)
    model.set_submodule(name, Holder(codes, how))
    report = check_precision(model)
    assert not report and report.findings == findings
    assert "model.layers.0.mlp.up_proj.weight" in (*report.losses, *report.unverified)
    assert check_precision(model, ignore=f"{name}.*").ok


def test_a_tied_head_that_was_quantised_by_hand_does_not_pass(saved):
    model = pretrained(saved["gemma2"], dtype=BF16)
    model.lm_head = Holder(model.lm_head.weight.data.to(torch.int8), "buffer")
    assert check_precision(model).unverified == ("lm_head.codes",)


def test_a_new_head_and_fewer_layers_are_no_alarm(saved):
    model = AutoModelForSequenceClassification.from_pretrained(saved["gemma2"], dtype=BF16)
    del model.model.layers[-1]
    report = check_precision(model)
    assert report.ok and list(report.uncompared) == ["score.weight"]


@pytest.mark.parametrize(
    ("stored", "route", "kind"),
    [
        (torch.float32, [BF16], "narrowed"),
        (torch.float32, [FP16, torch.float32], "widened"),
        (torch.float32, [FP16, BF16, torch.float32], "widened"),
        (torch.float32, [FP16, BF16], "narrowed"),
        (FP16, [BF16], "narrowed"),
        (torch.float64, [torch.float32], "narrowed"),
        (BF16, [torch.float8_e4m3fn], "narrowed"),
    ],
)
def test_the_dtypes_that_a_tensor_went_through_are_named(check, stored, route, kind):
    held = source = (noise(4096).double() / 3).to(stored)
    for dtype in route:
        held = held.to(dtype)
    loss = check(source, held).losses["w"]
    assert (loss.kind, loss.route) == (kind, " -> ".join(map(losses.dtype_name, [stored, *route])))


@pytest.mark.parametrize("factor", [1, 1.005, 1.03])
def test_no_tolerance_excuses_a_scale_bug_in_a_bfloat16_weight(check, factor):
    source = noise(64, 64)
    report = check(source, (source * factor).bfloat16(), tolerance=0.5)
    assert report.findings == {"rounding" if factor == 1 else "different"}
    assert report.ok == (factor == 1) and not report.incomplete


def test_the_tolerance_is_a_share_of_the_spread(check):
    source = noise(4096)
    error = check(source, source.bfloat16()).losses["w"].error
    assert check(source, source.bfloat16(), tolerance=1.01 * error).ok
    assert not check(source, source.bfloat16(), tolerance=0.99 * error).ok


def test_float16_loses_range_where_bfloat16_loses_digits(check):
    source = torch.tensor([1.0, 1e-9, 1e5, -torch.inf, torch.nan]).bfloat16()
    loss = check(source, source.half(), tolerance=100).losses["w"]
    assert (loss.kind, loss.overflowed, loss.flushed, loss.changed) == ("overflowed", 1, 1, 2)
    assert check(source, source.float()).ok


def test_a_narrower_dtype_that_lost_nothing_is_a_note(check):
    report = check(noise(99).bfloat16().float(), noise(99).bfloat16())
    assert report.ok and "1 tensor in a narrower dtype that lost nothing" in str(report)


def test_pieces_give_the_figures_of_the_whole_and_bound_each_read(check, monkeypatch):
    source = (noise(1000) + torch.arange(1000) / 100).bfloat16().float()
    source[-3:] += 1e-3
    sizes, raw = [], Entry.raw
    monkeypatch.setattr(matching, "PIECE", 64)
    monkeypatch.setattr(Entry, "raw", lambda e, at, size: sizes.append(size) or raw(e, at, size))
    loss = check(source, source.bfloat16()).losses["w"]
    error = (source.bfloat16().float() - source).square().mean().sqrt() / source.std(correction=0)
    assert loss.changed == 3 and loss.error == pytest.approx(float(error)) and max(sizes) == 256


def test_scalars_empty_tensors_integers_and_other_layouts(check):
    odd = {
        "a": torch.tensor(0.1),
        "b": torch.empty(0, 3),
        "c": torch.tensor([2**40]),
        "d": noise(3, 5),
    }
    odd["e"] = torch.tensor([True, False])
    check(odd, odd | {"d": odd["d"].T.contiguous().T}).assert_ok(require="narrowed")
    cast = odd | {"a": odd["a"].half(), "c": odd["c"].int()}
    assert set(check(odd, cast).losses) == {"a", "c"}


def test_names_are_matched_by_their_ends_by_values_or_as_told(check):
    a, b = noise(8), noise(8, seed=1)
    assert list(check({"x.a": a, "x.b": b}, {"a": a, "b": b.half()}).losses) == ["b"]
    guessed = check({"p": a, "q": b}, {"a": a, "b": b.bfloat16()})
    assert list(guessed.losses) == ["b"] and "b is q" in str(guessed)
    assert check({"A": a}, {"a": b}, rename=str.lower).findings == {"different"}
    with pytest.raises(InputError, match="the same name"):
        check({"A": a, "a": b}, {"a": a}, rename=str.lower)


def test_quantised_tensors(check):
    w = noise(4, 8)
    codes = (w * 100).to(torch.float8_e4m3fn)
    assert check(codes, codes).ok
    assert check(w, codes).findings == check(w, w.to(torch.int8)).findings == {"quantised"}
    assert check({"w": codes, "b": w}, {"w": codes.float() / 100, "b": w}).skipped == {"packed"}


def test_what_was_not_compared_is_said_and_can_be_required(check):
    stored = {name: noise(8, seed=seed) for seed, name in enumerate("abcd")}
    held = {"a": stored["a"], "b": stored["b"].to("meta"), "c": noise(4), "new": noise(8, seed=9)}
    report = check(stored, held)
    assert report.skipped == {"no-values", "not-comparable", "not-in-checkpoint", "replaced"}
    assert report.intact == ("a",) and report.unused == ("d",)
    assert not report and report.unverified == ("b", "c", "d")
    assert str(report).startswith("INCONCLUSIVE: no findings (4 tensors not compared)")
    assert check(stored, held, ignore=["b", "c", "new"]).ok
    added = check({"a": stored["a"]}, {"a": stored["a"], "new": held["new"]})
    assert str(added).startswith("ok: no findings (1 tensor not compared)")
    with pytest.raises(AssertionError, match="could not look for narrowed"):
        added.assert_ok(require="narrowed")
    with pytest.raises(InputError, match="no tensor could be compared"):
        check(stored, {"b": held["b"]})


def test_a_plain_modules_computed_buffer_needs_a_fresh_one(tmp_path):
    fresh = nn.Linear(2, 2).bfloat16()
    fresh.register_buffer("table", noise(8), persistent=False)
    stale = {"table": noise(8).bfloat16()}  # which load_state_dict would not load
    save_file(fresh.state_dict() | stale, tmp_path / "model.safetensors")
    cast = copy.deepcopy(fresh).bfloat16()
    assert "table (it is bfloat16 and in no checkpoint" in str(check_precision(cast, tmp_path))
    assert list(check_precision(cast, tmp_path, fresh=fresh).losses) == ["table"]


def test_bad_input(saved, tmp_path, check):
    with pytest.raises(TypeError, match="got a dict"):
        check_precision({}, tmp_path)
    with pytest.raises(InputError, match="pass its checkpoint"):
        check_precision(nn.Linear(2, 2))
    with pytest.raises(InputError, match="matches none"):
        check(noise(2), noise(2), ignore="typo")
    with pytest.raises(InputError, match="tolerance"):
        check(noise(2), noise(2), tolerance=float("nan"))
    folder = shutil.copytree(saved["gemma2"], tmp_path / "copy")
    shard = max(
        json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"].values()
    )
    (folder / shard).unlink()
    with pytest.raises(InputError, match=shard):
        check_precision(pretrained(saved["gemma2"]), folder)
