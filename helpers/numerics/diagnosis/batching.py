"""Experiments that change the batch's size, order or lengths, or ask an oracle.

Other shapes may take other kernels, so these allow for rounding. They may also crash `run`.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from helpers.numerics.diagnosis.batched_function import (
    Batch,
    BatchedFunction,
    CallFailed,
    Run,
    Size,
    copy_output,
    doubled,
)
from helpers.numerics.diagnosis.isolation import has_a_row_per_token, prefixes
from helpers.numerics.diagnosis.report import DiagnosisBuilder, DiagnosisFinding, first_change
from helpers.numerics.judge import ID_ULPS, Judge, Reference
from helpers.numerics.report import Skip
from helpers.numerics.tensors import coarsest, first_bad_row, is_fp8
from helpers.runtime.text import counted, in_short, some_of

Oracle = Callable[[Any], Any]
LONGER = "made each request twice as long"


class Batching:
    """The experiments for `rounding`, `layout` and `inaccurate`.

    Args:
        dtype: The precision that `run` computes in.
        accuracy: The precision to which it must match the oracle.
    """

    def __init__(
        self,
        fn: BatchedFunction,
        builder: DiagnosisBuilder,
        oracle: Oracle | None,
        dtype: torch.dtype,
        accuracy: torch.dtype,
    ) -> None:
        self.fn, self.builder, self.oracle = fn, builder, oracle
        self._dtypes = {"layout": dtype, "inaccurate": accuracy}
        self._for_oracle: tuple[Run, Batch] = fn.attempt, fn.baseline

    def alone(self) -> DiagnosisFinding | None:
        """Compare each request's output in the batch with its output alone."""
        fn, description = self.fn, "ran each request alone and in the batch"
        if len(fn.requests) < 2:
            raise Skip("there is only one request")
        alone = fn.one_by_one(fn.requests)
        rounding = first_change("rounding", description, fn.baseline, alone)
        if rounding is None:
            return None
        references = self._per_request("layout", fn.one_by_one, fn.requests, alone)
        rerun = partial(fn.attempt, fn.requests)
        layout = self._judge("layout", description, fn.baseline, rerun, references)
        if layout:  # the oracle would find the same bug again in the batch's outputs
            self._for_oracle = fn.one_by_one, alone
        return layout or rounding

    def against_oracle(self) -> DiagnosisFinding | None:
        """Compare the outputs with the oracle's.

        The noise is measured on the oracle, since an unstable formula would excuse itself.
        """
        requests, (run, outputs) = self.fn.requests, self._for_oracle
        expected = self._ask_oracle(requests)
        for index, (output, answer) in enumerate(zip(outputs, expected, strict=True)):
            if output.shape != answer.shape:
                raise ValueError(
                    f"for request {index}, run gives shape {tuple(output.shape)} "
                    f"and the oracle gives {tuple(answer.shape)}"
                )
        references = self._per_request("inaccurate", self._ask_oracle, requests, expected)
        rerun = partial(run, requests)
        return self._judge("inaccurate", "compared with the oracle", outputs, rerun, references)

    def reordered(self) -> DiagnosisFinding | None:
        """Serve the requests in other orders, and each of them twice in one batch."""
        requests, count = self.fn.requests, len(self.fn.requests)

        def serve(order: list[int]) -> Batch:
            return self.fn.attempt([requests[index] for index in order])

        def unshuffled(order: list[int], outputs: Batch, start: int) -> Batch:
            by_request = dict(zip(order[start : start + count], outputs[start:], strict=False))
            return [by_request[index] for index in range(count)]

        def rerun(order: list[int], start: int) -> Batch:
            return unshuffled(order, serve(order), start)

        for description, order in _orders(requests):
            with self.builder.trial(description, "layout"):
                outputs = serve(order)
                for start in range(0, len(order), count):
                    actual, again = unshuffled(order, outputs, start), partial(rerun, order, start)
                    if found := self._judge("layout", description, actual, again, self._baseline()):
                        return found
        return None

    def lengthened(self) -> DiagnosisFinding | None:
        """Serve the requests at twice their length, which may cross a block or a window."""
        fn, builder, batch = self.fn, self.builder, doubled(self.fn.requests)
        outputs, rerun = fn.attempt(batch), partial(fn.attempt, batch)
        if found := first_nonfinite_output(LONGER, outputs):
            return found
        if "layout" in builder.completed:
            description = f"{LONGER}, and ran it alone and in the batch"
            references = self._per_request("layout", fn.one_by_one, batch, fn.one_by_one(batch))
            if found := self._judge("layout", description, outputs, rerun, references):
                return found
        if self.oracle is not None:
            with builder.trial(LONGER, "inaccurate"):
                return self._longer_against_oracle(batch, outputs)
        elif "future-leak" in builder.completed:
            with builder.trial(LONGER, "layout"):
                return self._first_halves(batch, outputs)
        return None

    def _longer_against_oracle(self, batch: Batch, outputs: Batch) -> DiagnosisFinding | None:
        try:
            expected = self._ask_oracle(batch)
        except Exception as error:  # the oracle may have a context length of its own
            raise Skip(f"the oracle raised {in_short(error)}") from error
        references = self._per_request("inaccurate", self._ask_oracle, batch, expected)
        description = f"{LONGER}, and compared with the oracle"
        rerun = partial(self.fn.attempt, batch)
        return self._judge("inaccurate", description, outputs, rerun, references)

    def _first_halves(self, batch: Batch, outputs: Batch) -> DiagnosisFinding | None:
        """Check that a token's output does not depend on how many follow it, as is causal."""
        if not has_a_row_per_token(outputs, batch):
            raise Skip("the outputs do not have one row for each token")
        lengths = [len(request) for request in self.fn.requests]

        def rerun() -> Batch:
            return prefixes(self.fn.attempt(batch), lengths)

        description = f"{LONGER}, and compared the first half's outputs"
        actual = prefixes(outputs, lengths)
        return self._judge("layout", description, actual, rerun, self._baseline())

    def _ask_oracle(self, batch: Batch) -> Batch:
        if self.oracle is None:
            raise Skip("no oracle was given")
        return [copy_output(self.oracle(self.fn.as_input(request))) for request in batch]

    def _baseline(self) -> list[Reference]:
        return [self._reference("layout", self.fn.attempt, self.fn.requests, self.fn.baseline)]

    def _per_request(self, name: str, run: Run, batch: Batch, outputs: Batch) -> list[Reference]:
        """Return a reference for each request, so that only those in doubt are run again."""
        pairs = zip(batch, outputs, strict=True)
        return [self._reference(name, run, [request], [output]) for request, output in pairs]

    def _reference(self, name: str, run: Run, batch: Batch, outputs: Batch) -> Reference:
        dtype = self._dtypes[name]
        return Reference(outputs, lambda seed: run(self.fn.perturbed(batch, dtype, seed)))

    def _judge(
        self,
        name: str,
        description: str,
        actual: Batch,
        rerun: Callable[[], Batch],
        references: list[Reference],
    ) -> DiagnosisFinding | None:
        """Return a finding at the first token whose error rounding does not explain."""
        builder = self.builder
        judge = Judge(actual, rerun, self._dtypes[name], 1 if self.fn.floats else ID_ULPS[name])
        excess = judge.first_excess(references)
        builder.notes += [f"{description}: {note}" for note in judge.notes]
        builder.loosest = max(builder.loosest, judge.loosest)
        if excess is None:
            if judge.inconclusive:
                builder.inconclusive(name, judge.inconclusive)
            return None
        expected = [output for reference in references for output in reference.outputs]
        found = first_change(name, f"{description}: {excess.text}", actual, expected, [excess.part])
        return found and replace(found, token=excess.row)


def required_accuracy(fn: BatchedFunction, working: torch.dtype) -> torch.dtype:
    """Return the precision to which `run` must match the oracle, unless the user names one.

    From float32 requests to float32 outputs, half precision on the way is a loss of accuracy.
    """
    dtypes = [values.dtype for values in (*fn.requests, *fn.baseline)]
    return coarsest(dtypes) if fn.floats and not any(map(is_fp8, dtypes)) else working


def first_nonfinite_output(description: str, outputs: Batch) -> DiagnosisFinding | None:
    """Return a finding at the first token whose output holds NaN or infinity."""
    for index, output in enumerate(outputs):
        if (row := first_bad_row(output)) is not None:
            return DiagnosisFinding("non-finite", description, index, row)
    return None


def _orders(requests: Batch) -> Iterator[tuple[str, list[int]]]:
    original = list(range(len(requests)))
    by_length = sorted(original, key=lambda index: len(requests[index]))
    seen = [original]
    for description, order in [
        ("reversed the order of the requests", original[::-1]),
        ("put the shortest request first", by_length),
        ("put the longest request first", by_length[::-1]),
        ("put each request in the batch twice", original * 2),
    ]:
        if order not in seen:
            seen.append(order)
            yield description, order


def try_block_edges(fn: BatchedFunction, builder: DiagnosisBuilder) -> None:
    """Run one request at each power of two and one token past it, where blocks begin and end."""
    source = max(doubled(fn.requests), key=len)
    longest = min(len(source), max(fn.served_lengths))
    edges = {2**power + past for power in range(longest.bit_length()) for past in (0, 1)}
    for length in sorted(edge for edge in edges if edge < longest):
        with builder.trial("ran one request at other lengths", "crash"):
            fn.attempt([source[:length]])


def try_past_failures(fn: BatchedFunction, failures: list[CallFailed]) -> None:
    """Go one token and one request past each failure that may be a limit. A limit fails again."""
    in_doubt = {
        Size.of(failure.batch): failure.batch
        for failure in failures
        if _is_unexplained(fn, failure) and not fn.has_served(failure.batch)
    }
    for batch in in_doubt.values():
        longer = [torch.cat([request, request[:1]]) for request in batch]
        for larger in (longer, [*batch, batch[0]]):
            with suppress(CallFailed):  # the report already has the smaller failure
                fn.attempt(larger)


def first_crash(fn: BatchedFunction, failures: list[CallFailed]) -> DiagnosisFinding | None:
    """Return the first failed call that is no refusal, and cannot be put down to a limit.

    A correct function may have a context length or a batch limit, and raise anything beyond it. So
    a failed call is a crash only if `run` has served a batch that is at least as large.
    """
    for failure in failures:
        lengths = [len(request) for request in failure.batch]
        if len(fn.served_lengths) == 1 and set(lengths) != fn.served_lengths:
            continue  # it is built for one fixed length
        if fn.has_served(failure.batch) and _is_unexplained(fn, failure):
            call = f"{counted(len(lengths), 'request')} of length {some_of(lengths, 6)}"
            line = f"{failure.site.file}:{failure.site.line}"
            first = next((i for i, r in enumerate(fn.requests) if r is failure.batch[0]), 0)
            return DiagnosisFinding("crash", f"passed {call}, and {failure}, at {line}", first)
    return None


def _is_unexplained(fn: BatchedFunction, failure: CallFailed) -> bool:
    """Return whether it is no refusal, on valid input. NaN and noise may be out of its domain."""
    return not failure.refused and fn.is_in_domain(failure.batch)
