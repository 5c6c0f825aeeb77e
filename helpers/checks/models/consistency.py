"""Hold a transformers causal language model against itself."""

import inspect
import re
from collections.abc import Collection
from typing import Any

import torch
from torch import nn
from transformers import GenerationConfig, PreTrainedModel

from helpers.checks.models import paths as ways
from helpers.checks.models.catalogue import ATTENTION, DEFAULT, NAMES, PATHS
from helpers.checks.models.examination import Examination, reason_for
from helpers.checks.models.lengths import Plan, Sample, ordinary_tokens, plan_for
from helpers.checks.models.model_report import ModelCheck
from helpers.checks.models.obtaining import Source, obtain
from helpers.checks.models.paths import Ids, Logits
from helpers.checks.models.routes import Candidate, attention_of
from helpers.checks.models.untouched import borrowed
from helpers.numerics.snapshot import Snapshot
from helpers.numerics.tensors import coarsest
from helpers.numerics.working_dtype import working_dtype
from helpers.runtime.errors import InputError

LONGEST = 4200  # tokens, which crosses a window of 4,096
MOST_LOGITS = 300_000_000  # of one sequence, unless `longest` is given
SHORTEST = 8
NO_SETTING = r"_.*|.*_token_id|transformers_version|use_cache"  # every generation_config has these
NEVER_TRIED = "beam search, assisted decoding, generate's own torch.compile, and gradients"


def check_model(
    model: Source,
    *,
    tiny: bool = False,
    paths: Collection[str] = DEFAULT,
    attention: Collection[str] | None = None,
    dtype: torch.dtype | None = None,
    device: torch.device | str | None = None,
    longest: int | None = None,
    seed: int = 0,
    locate: bool = True,
) -> ModelCheck:
    """Reach the same logits by every path that the model offers, and see whether they agree.

    Args:
        model: A causal language model, which may be wrapped; or a folder or a hub id to load.
        tiny: Check a tiny, seeded model of the same architecture instead. `model` may then be a
            configuration, or the name of an architecture.
        paths: Which paths to try. By default, all of them.
        attention: The implementations to hold against eager. By default, those that the model
            supports and that run on its device without compiling.
        dtype: For a model that is loaded or shrunk here, the dtype to run in; by default float32.
            For your own, the precision to judge by, if it is not that of its matrix products.
        device: Where to put a model that is loaded or shrunk here. Your own stays where it is.
        longest: The most tokens in a sequence. A window beyond it is reported as skipped.
        seed: For the tokens, and for a tiny model's weights.
        locate: Shrink each finding and name its first bad module. False is faster, and gives the
            same findings.

    Raises:
        ValueError: If this is no causal language model, or if nothing could be compared.
    """
    names = _checked(paths, dtype, longest)
    yours = isinstance(model, nn.Module) and not tiny
    model, inner, build, left_out = obtain(model, tiny, seed, dtype, device)
    with borrowed(model) as snapshot:
        candidate, plan, found_dtype, notes = _prepare(model, inner, snapshot, longest, seed)
        own = attention_of(inner)
        exam = Examination(
            candidate, plan.samples, dtype or found_dtype, build, locate=locate, keep_weights=yours
        )
        exam.full_passes()
        for name in filter(PATHS.__contains__, names):
            exam.path(name)
        others = _other_attentions(inner, own, attention) if ATTENTION in names else []
        for other in others:
            if ATTENTION not in exam.evidence:
                exam.attention("eager", other)
    if ATTENTION in names and not others:
        exam.reasons[ATTENTION] = "it has no attention implementation but eager that runs here"
    reasons = exam.reasons | plan.missed
    if not (exam.passed or exam.evidence):
        why = "; ".join(f"{name}: {reason}" for name, reason in reasons.items())
        raise InputError(f"nothing could be compared. {why}")
    lengths = ", ".join(f"{n:,}" for n in dict.fromkeys(len(s.ids) for s in exam.samples))
    covered = f"{type(inner).__name__} in {exam.referee.dtype} with {own} attention"
    covered += f", at {lengths} tokens" * bool(lengths)
    if plan.crossed and len(exam.samples) == len(plan.samples):
        covered += f", across its {' and '.join(plan.crossed)}"
    agreed = [f"{n} ({', '.join(exam.attentions)})" if n == ATTENTION else n for n in exam.passed]
    covered += f"; these agree: {', '.join(agreed)}" * bool(agreed)
    notes = [*([] if dtype else notes), *exam.referee.notes]
    untried = (*left_out, *_untried(names, inner, plan))
    return ModelCheck(exam.evidence, reasons, covered, tuple(notes), tuple(exam.passed), untried)


def _untried(names: list[str], model: Any, plan: Plan) -> list[str]:
    untried = [name for name in NAMES if name not in names]
    values = {
        name: getattr(model.generation_config, name, None) for name in vars(GenerationConfig())
    }
    settings = [
        name
        for name, value in values.items()
        if value is not None and value is not False and not re.fullmatch(NO_SETTING, name)
    ]
    if settings:
        untried.append(f"its generation_config's {', '.join(settings)}")
    return [*untried, f"more than {len(plan.samples[-1].ids):,} tokens", NEVER_TRIED]


def _checked(paths: Collection[str], dtype: torch.dtype | None, longest: int | None) -> list[str]:
    names = {paths} if isinstance(paths, str) else set(paths)
    if (unknown := sorted(names - set(NAMES))) or not names:
        wrong = f"no path is called {unknown[0]!r}" if unknown else "no path was given"
        raise InputError(f"{wrong}; choose from {', '.join(NAMES)}")
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise InputError(f"dtype must be a floating-point torch.dtype, not {dtype!r}")
    if longest is not None and longest < SHORTEST:
        raise InputError(f"longest must be {SHORTEST} tokens or more, not {longest}")
    return [name for name in NAMES if name in names]


def _prepare(
    model: nn.Module, inner: Any, snapshot: Snapshot, longest: int | None, seed: int
) -> tuple[Candidate, Plan, torch.dtype, list[str]]:
    """A first pass shows that the model runs, and in which precision."""
    config = inner.config.get_text_config(decoder=True)
    embeddings = inner.get_input_embeddings()
    vocabulary = min(config.vocab_size, getattr(embeddings, "num_embeddings", config.vocab_size))
    ordinary = ordinary_tokens(vocabulary, inner.config, config)
    longest = longest or min(LONGEST, MOST_LOGITS // vocabulary)
    plan = plan_for(config, ordinary.to(inner.device), longest, seed)
    ids, logits = _first_pass(model, snapshot, plan.samples)
    if logits.ndim != 2 or len(logits) != len(ids):
        raise InputError(f"for {len(ids)} tokens, its logits have the shape {list(logits.shape)}")
    if (logits == logits[0]).all():
        raise InputError("nothing could be compared: its logits are the same for every token")
    dtype, note = working_dtype([logits], lambda: ways.alone(model, ids))
    dtype = coarsest([dtype, torch.float32])  # transformers takes norms and angles in float32
    if dtype == torch.float32 and logits.is_cuda and torch.backends.cuda.matmul.allow_tf32:
        dtype, note = torch.float16, "judged as torch.float16, whose precision TF32 products have"
    pad = getattr(config, "pad_token_id", None)
    pad = pad if isinstance(pad, int) and 0 <= pad < vocabulary else 0
    candidate = Candidate(model, inner, snapshot, pad, _takes_positions(inner))
    return candidate, plan, dtype, [note] if note else []


def _first_pass(model: nn.Module, snapshot: Snapshot, samples: list[Sample]) -> tuple[Ids, Logits]:
    """Return the shortest sequence on which a plain pass runs, and its logits."""
    errors = []
    for sample in samples:
        try:
            with snapshot.copying_on_write():
                return sample.ids, ways.alone(model, sample.ids)
        except Exception as error:
            errors.append(error)
    why = f"on a plain pass, {reason_for(errors[0])}"
    raise InputError(f"nothing could be compared: {why}") from errors[0]


def _takes_positions(model: PreTrainedModel) -> bool:
    """A subclass may pass its arguments on without naming them."""
    forwards = (vars(kind)["forward"] for kind in type(model).__mro__ if "forward" in vars(kind))
    return any("position_ids" in inspect.signature(forward).parameters for forward in forwards)


def _other_attentions(model: Any, own: str, asked: Collection[str] | None) -> list[str]:
    if asked is not None:
        asked = [asked] if isinstance(asked, str) else asked
        return [name for name in asked if name != "eager"]
    found = [own] + ["sdpa"] * bool(model._supports_sdpa)
    half = model.dtype in (torch.float16, torch.bfloat16)
    if model.device.type == "cuda" and half and getattr(model, "_supports_flash_attn", False):
        found.append("flash_attention_2")
    return [name for name in dict.fromkeys(found) if name != "eager"]
