"""Each path's name, what it does, and where to look when it is wrong."""

from collections.abc import Callable
from typing import NamedTuple

from helpers.checks.models import paths


class Path(NamedTuple):
    """One way to reach a sequence's logits.

    Attributes:
        sealed: The values in `other` must not change a bit of the result.
        stepwise: It makes one call for each token of `rest`.
        variants: Paths that do the same job with another call, and may be right where this is not.
    """

    run: Callable[..., paths.Logits]
    does: str
    try_next: str
    sealed: bool = False
    stepwise: bool = False
    variants: tuple[str, ...] = ()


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
        "the sequence padded on the left, with position_ids if the model takes them",
        "check that positions skip the padding, and that each convolution and recurrence masks it",
        sealed=True,
        variants=("left-padding-no-cache", "right-padding"),
    ),
    "left-padding-no-cache": Path(
        paths.left_padded_no_cache,
        "the left-padded batch with use_cache=False",
        "if `left-padding` passes, look for a branch that runs only without a cache",
        sealed=True,
        variants=("left-padding", "right-padding"),
    ),
    "left-padding-mask-only": Path(
        paths.left_padded_mask_only,
        "the sequence padded on the left, with an attention_mask and no position_ids",
        "if `left-padding` passes, positions count the padding: pass position_ids",
        sealed=True,
        variants=("left-padding", "right-padding"),
    ),
    "packing": Path(
        paths.packed,
        "the sequence packed after another by DataCollatorWithFlattening, then model(**row)",
        "pass use_cache=False and no attention_mask: with a cache, which is the default, "
        "transformers does not look for the documents' boundaries",
        sealed=True,
        variants=("packing-no-cache", "packing-boundaries", "right-padding"),
    ),
    "packing-no-cache": Path(
        paths.packed_without_cache,
        "the packed row with use_cache=False",
        "check that the mask is given position_ids, and that each recurrence restarts; "
        "until then, pad",
        sealed=True,
        variants=("packing-boundaries", "right-padding"),
    ),
    "packing-boundaries": Path(
        paths.packed_with_boundaries,
        "the packed row with use_cache=False, and the collator's return_seq_idx=True and "
        "return_flash_attn_kwargs=True",
        "check that attention reads cu_seq_lens_q or position_ids, and that each convolution "
        "and recurrence reads seq_idx; until then, pad",
        sealed=True,
        variants=("packing-no-cache", "right-padding"),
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
        variants=("generate",),
    ),
    "chunks-after-prefix": Path(
        paths.in_chunks_after_a_prefix,
        "generate, with prefill_chunk_size and a prefix's cache together",
        "count the tokens in the cache afterwards: the prefix may have been fed twice",
        variants=("prefix", "chunked-prefill"),
    ),
}

# Each of these paths is run under two attention implementations, and held against itself.
ATTENTION = "attention"
UNDER_EACH_ATTENTION = (paths.alone, paths.left_padded, paths.in_pieces)
# These two are findings of the plain pass itself.
NON_FINITE, CRASH = "non-finite", "crash"
TRY_NEXT = {name: path.try_next for name, path in PATHS.items()} | {
    ATTENTION: "look for an argument that only one implementation uses, such as a soft cap, a "
    "sink or a bias, and for code that takes a missing mask to mean no masking",
    NON_FINITE: "try float32; then look for a row whose keys are all masked, or a bad weight",
    CRASH: "look for a table, a buffer or a block size that fits only some lengths",
}
NAMES = (*PATHS, ATTENTION)
DEFAULT = NAMES
