"""The chapter that works through each kind of finding. The tools themselves know no chapter."""

CHAPTER_FOR = {
    "non-finite": "mamba2-padding",
    "nondeterministic": "mamba2-padding",
    "stale-state": "cuda-graph-decode",
    "leak": "packed-documents",
    "nan-spread": "mamba2-padding",
    "future-leak": "eagle3-attention",
    "rounding": "mamba2-padding",
    "layout": "packed-documents",
    "inaccurate": "rope-bf16",
}
