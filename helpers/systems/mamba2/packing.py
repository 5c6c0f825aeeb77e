"""Pack requests into one row of fixed shape for Mamba-2, with padding that is safe."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import torch
from jaxtyping import Float, Int32
from torch import Tensor


class PackedRow:
    """Buffers for up to `slots` requests with `capacity` tokens between them.

    The buffers never move or change shape, so a CUDA graph can be captured on them. The padding
    is made safe twice over: it is zeroed, and its `seq_idx` is -1, which causal-conv1d 1.7 skips.
    Unused slots are requests of no tokens. Nothing here keeps one request's NaN from another.
    """

    def __init__(
        self, capacity: int, slots: int, d_model: int, dtype: torch.dtype, device: str
    ) -> None:
        self.u: Float[Tensor, "1 capacity model"]
        self.seq_idx: Int32[Tensor, "1 capacity"]
        self.cu_seqlens: Int32[Tensor, " slots+1"]
        self.u = torch.empty(1, capacity, d_model, dtype=dtype, device=device)
        self.seq_idx = torch.empty(1, capacity, dtype=torch.int32, device=device)
        self.cu_seqlens = torch.empty(slots + 1, dtype=torch.int32, device=device)
        self.fill([self.u.new_zeros(1, d_model)])  # a valid row to warm up and capture on

    def fill(self, requests: Sequence[Float[Tensor, "tokens model"]]) -> None:
        """Write the requests in place. A batch that does not fit leaves the row as it was."""
        self._check(requests)
        self.bounds = [0, *accumulate(map(len, requests))]
        used, unused_slots = self.bounds[-1], len(self.cu_seqlens) - len(self.bounds)
        owners = [i for i, request in enumerate(requests) for _ in range(len(request))]

        self.u[0, :used] = torch.cat(list(requests)).detach()
        self.u[0, used:] = 0
        self.seq_idx[0, :used] = torch.tensor(owners)
        self.seq_idx[0, used:] = -1
        self.cu_seqlens[:] = torch.tensor(self.bounds + [used] * unused_slots)

    def unpack(self, out: Float[Tensor, "1 capacity width"]) -> list[Tensor]:
        """Return each request's rows as copies, because the next replay overwrites `out`."""
        return [out[0, start:end].clone() for start, end in pairwise(self.bounds)]

    def _check(self, requests: Sequence[Tensor]) -> None:
        (_, capacity, d_model), slots = self.u.shape, len(self.cu_seqlens) - 1
        if not 1 <= len(requests) <= slots:
            raise ValueError(f"the row takes 1 to {slots} requests, not {len(requests)}")
        for i, request in enumerate(requests):
            if request.shape[1:] != (d_model,) or len(request) == 0:
                raise ValueError(
                    f"request {i} is {list(request.shape)}, not [1 or more, {d_model}]"
                )
        if (tokens := sum(map(len, requests))) > capacity:
            raise ValueError(f"the row holds {capacity} tokens, not {tokens}")
