"""Each path's name, what it does, and where to look when it is wrong."""

from collections.abc import Callable
from typing import NamedTuple

from helpers.checks.models import paths


class Path(NamedTuple):
    """One way to reach a sequence's logits.

    Attributes:
        sealed: The values in `other` must not change a bit of the result.
        stepwise: It makes one call for each token of `rest`.
        by_default: False for a path that mostly tests `generate`, and so fails for all or none.
    """

    run: Callable[..., paths.Logits]
    does: str
    try_next: str
    sealed: bool = False
    stepwise: bool = False
    by_default: bool = True


PATHS = {
    "repeat": Path(
        paths.after_another_call,
        "the same call again, after another",
        "look for dropout that ignores eval(), and for state kept on a module between calls",
    ),
    "causality": Path(
        paths.followed,
        "more tokens after the sequence",
        "check the causal mask, a convolution's padding, and anything that depends on the "
        "length; an encoder's architecture needs is_decoder=True",
        sealed=True,
    ),
    "batch": Path(
        paths.in_a_batch,
        "the sequence in a batch, with no padding",
        "look for a reshape or a reduction that takes in the batch's axis, or experts that fill up",
        sealed=True,
    ),
    "right-padding": Path(
        paths.right_padded,
        "the sequence padded on the right, in a batch",
        "check how the padding mask is joined with the causal one, and statistics over tokens",
        sealed=True,
    ),
    "left-padding": Path(
        paths.left_padded,
        "the sequence padded on the left, in a batch",
        "check that positions skip the padding, and that each convolution and recurrence masks it",
        sealed=True,
    ),
    "packing": Path(
        paths.packed,
        "the sequence packed after another, with no cache",
        "check that the mask is given position_ids, and that each recurrence restarts; "
        "until then, pad",
        sealed=True,
    ),
    "cache": Path(
        paths.token_by_token,
        "a prompt, and then one token at a time from the cache",
        "compare the one-token branch with the full one: positions, windows and stored state",
        stepwise=True,
    ),
    "pieces": Path(
        paths.in_pieces,
        "a prompt fed in pieces, with a cache",
        "check that positions go on from the cache's length; then look for a branch that takes "
        "several tokens to mean an empty cache, or a causal mask that starts at the wrong corner",
    ),
    "generate": Path(
        paths.generated,
        "generate, made to choose the sequence's tokens",
        "if `cache` passes, look at what prepare_inputs_for_generation hands to the model",
        stepwise=True,
    ),
    "batched-generate": Path(
        paths.generated_in_a_batch,
        "generate, on a batch that is padded on the left",
        "if `left-padding` passes, check the mask and the positions of the later steps",
        sealed=True,
        stepwise=True,
    ),
    "chunked-prefill": Path(
        paths.prefilled_in_chunks,
        "generate, with prefill_chunk_size",
        "if `pieces` passes, look at the mask and the positions that each chunk is given",
    ),
    "prefix": Path(
        paths.after_a_prefix,
        "generate, twice, from copies of a prefix's cache",
        "if `pieces` passes, check the cache's get_seq_length, and state kept outside the cache",
    ),
    "static-cache": Path(
        paths.with_a_static_cache,
        "generate, with a static cache",
        "check that the cache's empty slots are masked, and how a window wraps",
        stepwise=True,
        by_default=False,
    ),
    "chunks-after-prefix": Path(
        paths.in_chunks_after_a_prefix,
        "generate, with prefill_chunk_size and a prefix's cache together",
        "count the tokens in the cache afterwards: the prefix may have been fed twice",
        by_default=False,
    ),
}

# Each of these paths is run under two attention implementations, and held against itself.
ATTENTION = "attention"
UNDER_EACH_ATTENTION = (paths.alone, paths.left_padded, paths.in_pieces)
NON_FINITE = "non-finite"
TRY_NEXT = {name: path.try_next for name, path in PATHS.items()} | {
    ATTENTION: "look for an argument that only one implementation uses, such as a soft cap, a "
    "sink or a bias, and for code that takes a missing mask to mean no masking",
    NON_FINITE: "try float32; then look for a row whose keys are all masked, or a bad weight",
}
NAMES = (*PATHS, ATTENTION)
DEFAULT = (*(name for name, path in PATHS.items() if path.by_default), ATTENTION)
