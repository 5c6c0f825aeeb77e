"""Watch the operators of one experimental run, and steer its choices.

A watched run is never the one that a tool judges first, since compiled code runs eagerly in it.
"""

import sys
from collections import Counter
from contextlib import ExitStack
from typing import Any, Self

import torch
from torch import Tensor
from torch._ops import HigherOrderOperator
from torch.utils._python_dispatch import TorchDispatchMode

from helpers.numerics.nested import tensors_in
from helpers.numerics.rounding.choices import Choice, Steer

CHOOSERS = {"topk", "argmax", "argmin", "max", "min", "sort", "argsort"}
PRODUCTS = {"mm", "addmm", "bmm", "baddbmm", "mv", "linear", "matmul", "_grouped_mm", "convolution"}


class Experiment(TorchDispatchMode):
    """A context that sees each operator, and leaves no trace in compiled code or CUDA graphs."""

    supports_higher_order_operators = True  # such as FlexAttention, which then runs unseen

    def __enter__(self) -> Self:
        self._eager = ExitStack()
        if "torch._dynamo" in sys.modules:  # if not, nothing has been compiled
            self._eager.enter_context(torch.compiler.set_stance("force_eager"))
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        self._eager.close()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if capturing() or isinstance(func, HigherOrderOperator):
            return func(*args, **kwargs or {})
        return self.operate(func.overloadpacket.__name__, func, args, kwargs or {})

    def operate(self, name: str, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError


def capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


class Watch(Experiment):
    """Keeps what a run did. `steer` may change each of its choices.

    Attributes:
        shapes: Each operator's name, and the shapes of its results.
        choices: Each discrete choice, as it was finally made.
        products: How many matrix products gave each dtype.
    """

    def __init__(self, steer: Steer | None = None) -> None:
        super().__init__()
        self.steer = steer
        self.shapes: list[tuple[Any, ...]] = []
        self.choices: list[Choice] = []
        self.products: Counter[torch.dtype] = Counter()

    def operate(self, name: str, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        result = func(*args, **kwargs)
        made = [values for _, values in tensors_in(result) if not values.is_nested]
        self.shapes.append((name, *(values.shape for values in made)))
        if name in PRODUCTS and made:
            self.products[made[0].dtype] += 1
        if name in CHOOSERS and made and made[-1].dtype == torch.int64:
            names = [argument.name for argument in func._schema.arguments]
            dim = (dict(zip(names, args, strict=False)) | kwargs).get("dim")
            whole = dim is None and name in ("argmax", "argmin")
            scores = args[0].flatten() if whole else args[0]
            if scores.is_floating_point() and scores.ndim and made[-1].numel():
                picked = made[-1].view(1) if whole else made[-1]
                self._choose(scores, -1 if dim is None else dim, picked, made[:-1])
        return result

    def _choose(self, scores: Tensor, dim: int, indices: Tensor, values: list[Tensor]) -> None:
        """Note a choice, and write the steered one over the operator's results."""

        def last(tensor: Tensor) -> Tensor:
            return (tensor if tensor.ndim == scores.ndim else tensor.unsqueeze(dim)).movedim(
                dim, -1
            )

        options, picks = last(scores), last(indices)
        rows = (x.detach().reshape(-1, x.shape[-1]).to("cpu", copy=True) for x in (options, picks))
        choice = Choice(*rows)
        if self.steer:
            choice = choice._replace(picked=self.steer(len(self.choices), choice))
            picks.copy_(choice.picked.reshape(picks.shape))
            for chosen in values:
                last(chosen).copy_(options.gather(-1, picks))
        self.choices.append(choice)
