"""What a kernel should give for one case, and how far from that rounding can take it."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import cache, cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from helpers.checks.kernels.calls import (
    AFTER,
    GRADIENT,
    Context,
    Function,
    Result,
    call,
    describe_error,
    unguarded,
)
from helpers.checks.kernels.case import Case, grad_output_name, make_grad_output
from helpers.numerics.comparison import Comparison, compare
from helpers.numerics.distances import Distance, as_rows, distance
from helpers.numerics.float64 import WIDER, InFloat64, TensorCores
from helpers.numerics.modes import EagerDispatchMode
from helpers.numerics.nested import tensors_in
from helpers.numerics.noise import perturb
from helpers.numerics.nonfinite import nonfinite_kind
from helpers.numerics.report import noting_failure
from helpers.numerics.tensors import coarsest, dtype_name, is_fp8, is_inexact, nans_in, same_layout
from helpers.numerics.tolerance import BLIND, NOISE_FACTOR, Noise, Tolerance, allowance

TIE_RUNS = 12  # each flips a tie half the time
TIE_ULPS = 8  # of float32, by which those runs perturb the inputs
CANCELLED = 1e-12  # a part this much smaller than its inputs has cancelled to zero
RESIDUE = 1e-3  # and a kernel may leave this much of them, or else one ULP


class ReferenceFailed(ValueError):
    """The reference raised the error that caused this one."""

    @property
    def reason(self) -> str:
        return describe_error(self.__cause__ or self)


class Mismatch(NamedTuple):
    """A part that is further off than rounding explains."""

    part: str
    text: str
    difference: Comparison | None = None


class Expectation:
    """The reference's results in float64, with tolerances measured from its other runs.

    The noise comes from the native run, which is in the case's own dtypes, and from one that
    rounds as tensor cores do.

    Attributes:
        case: The case, with a `grad_output` for each output that the reference can differentiate.
        parts: Each tensor that a kernel's result is compared with.
        outputs: The names of the reference's outputs.
        overwritten: The tensors that the reference itself changes.
        holds_weights: Whether it has trainable tensors that are not among its arguments.
        dtypes: Those of its outputs, in the native run.
        native_error: Why there is no native run, if there is none.

    Raises:
        ReferenceFailed: The reference runs in no dtype.
    """

    def __init__(
        self, reference: Function, case: Case, dtype: torch.dtype | None, notes: list[str]
    ) -> None:
        self._reference, self._declared_dtype, self._notes = reference, dtype, notes
        self.native_error: str | None = None
        self._can_upcast = False
        self.case = case
        if case.trained and not case.grad_outputs:
            self.case = replace(case, grad_outputs=self._grad_outputs())
        native, exact = self._native_and_exact()
        self._native = native.parts if native else {}
        self.dtypes = native.dtypes if native else {}
        self.outputs, self.overwritten = exact.outputs, set(exact.overwritten)
        self.holds_weights = (native or exact).holds_weights
        unchanged = {name + AFTER for name in case.inputs if name not in self.overwritten}
        self.parts = {part: x for part, x in exact.parts.items() if part not in unchanged}
        if self.case.grad_outputs:
            for name in case.trained:
                self.parts.setdefault(GRADIENT + name, torch.zeros_like(case.inputs[name]))
        self.tolerance = cache(self._measure_tolerance)
        self._on_tensor_cores = cache(self._run_on_tensor_cores)
        self._perturbed = cache(self._run_perturbed)
        self._is_zero = cache(self._cancels)

    def mismatches(self, result: Result, baseline: Result | None = None) -> list[Mismatch]:
        """Return the parts that are wrong, but for those in which `baseline` is wrong alike."""
        mismatches = []
        for part, expected in self.parts.items():
            mismatch = self._mismatch(part, result, expected)
            if mismatch and baseline and self._mismatch(part, baseline, expected):
                if part not in result.parts:
                    continue
                other = baseline.parts.get(part, torch.zeros_like(expected))
                mismatch = self._mismatch(part, result, other)
            if mismatch:
                mismatches.append(mismatch)
        return mismatches

    def limits(self, result: Result) -> dict[str, float]:
        """Return the relative error allowed in each part in which a wrong value would show."""
        limits = {}
        for part, expected in self.parts.items():
            if part not in result.parts or nans_in(expected) == expected.numel():
                continue
            stored = result.parts[part].dtype
            if self._is_zero(part) or not is_inexact(expected.dtype):
                limits[part] = 0.0
            else:
                limits[part] = self.tolerance(part, stored).limit(stored, expected.dtype)
        return {part: limit for part, limit in limits.items() if limit < BLIND}

    def _mismatch(self, part: str, result: Result, expected: Tensor) -> Mismatch | None:
        if part not in result.parts:
            missing = Mismatch(part, f"{part} is missing, where the reference gives one")
            return missing if expected.any() else None
        actual = result.parts[part].to(expected.device)
        if actual.shape != expected.shape or actual.is_complex() != expected.is_complex():
            ours, theirs = (f"{dtype_name(x.dtype)}{list(x.shape)}" for x in (actual, expected))
            return Mismatch(part, f"{part} is {ours} where the reference has {theirs}")
        difference = compare(actual, expected)
        text = None if difference.equal else self._judge(part, actual, expected)
        return Mismatch(part, f"{part} {text}", difference) if text else None

    def _judge(self, part: str, actual: Tensor, expected: Tensor) -> str | None:
        """Return what is wrong with a tensor, in words, or None if rounding explains it."""
        if actual.shape != self.parts[part].shape:  # two calls have one wrong shape, and no noise
            tolerance = Tolerance(self._working_dtype(part, actual.dtype))
            verdict = tolerance.judge(as_rows(actual), as_rows(expected))
            return f"has {verdict.text}" if verdict.wrong else None
        if not is_inexact(expected.dtype):
            wrong = self._count_wrong_integers(part, actual, expected)
            return f"is wrong in {wrong:,} of {expected.numel():,} integers" if wrong else None
        if part.endswith(AFTER) and (error := self._error_of_update(part, actual, expected)):
            return f"is off by {error:.2g} times the change that it should have had"
        tolerance = self.tolerance(part, actual.dtype)
        if self._is_zero(part):
            residue = compare(actual, expected).max_abs
            limit = max(RESIDUE, allowance(tolerance.dtype, 1)) * self._input_size(part)
            return f"is off by {residue:.2g}, where it should be zero" if residue > limit else None
        errors = _distance(actual, expected, tolerance.dtype)
        if errors.whole == math.inf and expected.any():
            return "is not finite" if expected.isfinite().all() else "has other NaNs or infinities"
        verdict = tolerance.judge_distance(errors, actual.dtype, self.parts[part].dtype)
        return f"has {verdict.text}" if verdict.wrong else None

    def _count_wrong_integers(self, part: str, actual: Tensor, expected: Tensor) -> int:
        """Count the values that no run of the reference gives, even with its ties flipped."""
        wrong = (actual != expected) & (actual != self._native.get(part, expected))
        if self._can_upcast:
            with noting_failure(self._notes, "rule out a tie by perturbing the reference's inputs"):
                for seed in range(TIE_RUNS):
                    if wrong.any():
                        wrong &= actual != self._perturbed(seed)[part]
        return int(wrong.sum())

    def _error_of_update(self, part: str, actual: Tensor, expected: Tensor) -> float | None:
        """Return an in-place update's error over its own size, if that is more than half.

        Even a missing update can be a tiny error of the whole tensor.
        """
        before = self.case.inputs[part.removesuffix(AFTER)]
        if before.shape != expected.shape:  # it was resized
            return None
        native = self._native.get(part, expected.to(actual.dtype))
        error, update, noise = (compare(x, expected).rel_l2 for x in (actual, before, native))
        wrong = 0 < update < BLIND and math.inf > error > max(update / 2, NOISE_FACTOR * noise)
        return error / update if wrong else None

    def _measure_tolerance(self, part: str, stored: torch.dtype) -> Tolerance:
        """Return the tolerance of a part that the kernel returns in the dtype `stored`."""
        expected, dtype = self.parts[part], self._working_dtype(part, stored)
        runs = [self._native.get(part), self._on_tensor_cores(dtype).get(part)]
        samples = [
            _distance(x, expected, dtype)
            for x in runs
            if x is not None and x.shape == expected.shape
        ]
        small = [sample for sample in samples if NOISE_FACTOR * sample.whole < BLIND]
        if len(small) < len(samples) and self._overflows:  # that is no measure of rounding
            samples = small
        noise = Noise.of(samples).pooled()
        # A noisy row gets a multiple of its noise alone, so cancel the ULP that the formula adds.
        one_ulp = Tolerance(dtype).limit(stored, expected.dtype)
        rows = (noise.rows - one_ulp / NOISE_FACTOR).clamp(min=noise.whole)
        # The scale is one signed number, which two samples cannot bound. So it gets no limit.
        return Tolerance(dtype, noise=Noise(noise.whole, rows, scale=math.inf))

    def _working_dtype(self, part: str, stored: torch.dtype) -> torch.dtype:
        """Return the inputs' or the reference's dtype, or the kernel's where those say nothing."""
        dtypes = [x.dtype for x in self.case.inputs.values() if is_inexact(x.dtype)]
        if not dtypes or any(map(is_fp8, dtypes)):
            dtypes.append(stored)
        names = [part, *self.outputs] if part.startswith(GRADIENT) else [part]
        dtypes += [self._native[name].dtype for name in names if name in self._native]
        return coarsest([self._declared_dtype, *(dtype for dtype in dtypes if not is_fp8(dtype))])

    def _cancels(self, part: str) -> bool:
        """Return whether a part is zero but for float64's noise, and so has no relative error."""
        expected = self.parts[part]
        if not (is_inexact(expected.dtype) and expected.numel()) or is_fp8(expected.dtype):
            return False
        return float(expected.abs().max()) <= CANCELLED * self._input_size(part)

    def _input_size(self, part: str) -> float:
        """Return the largest median magnitude of the tensors that went into a part."""
        inputs = self.case.tensors if part.startswith(GRADIENT) else self.case.inputs
        floats = [x for x in inputs.values() if x.is_floating_point() and x.numel()]
        return max((float(x.float().abs().nan_to_num(0, 0).median()) for x in floats), default=0.0)

    def _run(self, case: Case, context: Context = unguarded) -> Result:
        try:
            return call(self._reference, case, context=context)
        except Exception as error:
            raise ReferenceFailed(
                f"the reference fails on {self.case}; {describe_error(error)}"
            ) from error

    def _grad_outputs(self) -> dict[str, Tensor]:
        try:
            result = self._run(self.case)
        except ReferenceFailed:  # this raises it again, unless float64 works
            _, result = self._native_and_exact()
        return {
            grad_output_name(name): make_grad_output(result.parts[name], seed)
            for seed, name in enumerate(result.differentiable)
        }

    def _native_and_exact(self) -> tuple[Result | None, Result]:
        """Return the native run if it works, and the float64 run, or else the native one again."""
        try:
            native = self._run(self.case)
        except ReferenceFailed as failure:
            self.native_error = failure.reason
            if exact := self._run_in_float64(None):
                return None, exact
            raise
        return native, self._run_in_float64(native) or native

    def _run_in_float64(self, native: Result | None) -> Result | None:
        """Return a run in which everything is float64, or else at least the inputs, or None."""
        reasons = []
        for context in (_all_in_float64, unguarded):
            try:
                exact = self._run(_upcast(self.case), context)
            except ReferenceFailed as failure:
                reasons.append(failure.reason)
                continue
            self._can_upcast |= context is _all_in_float64
            if native and _shapes(exact) != _shapes(native):
                reasons.append("its results have other shapes")
                continue
            if reasons:
                self._notes.append(f"only the reference's inputs are in float64: {reasons[0]}")
            return exact
        self._notes.append(
            f"the reference does not run in float64, so no tolerance was measured: {reasons[0]}"
        )
        return None

    def _run_on_tensor_cores(self, dtype: torch.dtype) -> Mapping[str, Tensor]:
        """Return the parts of a float64 run in which matmuls of `dtype`'s tensors round to it."""
        narrow = [
            name
            for name, values in self.case.tensors.items()
            if is_inexact(values.dtype) and coarsest([values.dtype, self._declared_dtype]) == dtype
        ]

        def context(placed: Mapping[str, Tensor]) -> TensorCores:
            return TensorCores(dtype, [placed[name] for name in narrow])

        if self._can_upcast:
            with noting_failure(self._notes, "allow for the rounding of tensor cores"):
                return call(self._reference, _upcast(self.case), context=context).parts
        return {}

    def _run_perturbed(self, seed: int) -> Mapping[str, Tensor]:
        """Return the parts of a float64 run whose inputs move just far enough to flip a tie."""
        case = _upcast(self.case)
        floats = {name: x for name, x in case.inputs.items() if x.dtype == torch.float64}
        perturbed = {
            name: perturb(x, torch.float32, seed * len(floats) + index, TIE_ULPS, evenly=False)
            for index, (name, x) in enumerate(floats.items())
        }
        return call(self._reference, case.with_tensors(perturbed), context=_all_in_float64).parts

    @cached_property
    def _overflows(self) -> bool:
        """Whether the native run overflows in float16."""
        detector = _OverflowDetector()
        if not self.native_error:
            with noting_failure(self._notes, "look for an overflow in the reference"):
                call(self._reference, self.case, context=lambda placed: detector)
        return detector.overflowed


class _OverflowDetector(EagerDispatchMode):
    """Notices an overflow even if it never reaches the result, as after `rsqrt` of infinity."""

    overflowed = False

    def on_op(self, name: str, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        inputs = [values for _, values in tensors_in(args)]
        fills_a_mask = any(isinstance(one, float) and math.isinf(one) for one in args)
        finite = bool(inputs) and not fills_a_mask and not any(map(nonfinite_kind, inputs))
        result = func(*args, **kwargs)
        if finite and "empty" not in name:
            halves = (x for _, x in tensors_in(result) if x.dtype == torch.float16)
            self.overflowed |= any(map(nonfinite_kind, halves))
        return result


def _all_in_float64(placed: Mapping[str, Tensor]) -> InFloat64:
    return InFloat64()


def _upcast(case: Case) -> Case:
    storages: dict[Any, Tensor] = {}
    return case.with_tensors(
        {n: same_layout(x, WIDER.get(x.dtype), storages=storages) for n, x in case.tensors.items()}
    )


def _shapes(result: Result) -> dict[str, torch.Size]:
    return {part: values.shape for part, values in result.parts.items()}


def _distance(actual: Tensor, expected: Tensor, dtype: torch.dtype) -> Distance:
    """Return the errors. A value that is too large for `actual`'s dtype is rightly infinite."""
    if actual.is_floating_point() and expected.is_floating_point() and not is_fp8(actual.dtype):
        expected = expected.double()
        overflows = ~(expected.to(actual.dtype).isfinite() | actual.isfinite())
        expected = torch.where(overflows, expected * math.inf, expected)
    return distance(as_rows(actual), as_rows(expected), dtype)
