"""Serve the same requests in another order, twice over, and twice as long."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from helpers.numerics.diagnosis.arithmetic import as_reference, asking, beyond, each_by_itself
from helpers.numerics.diagnosis.batched_function import Batch, Subject, doubled
from helpers.numerics.diagnosis.failed_calls import CannotRun
from helpers.numerics.diagnosis.finding import DiagnosisFinding
from helpers.numerics.tensors import first_bad_row

LONGER = "made each request twice as long"


def rearranged(subject: Subject, dtype: torch.dtype) -> DiagnosisFinding | None:
    """Look for `layout`: a request's place in the batch, or the batch's size, must not matter."""
    count = len(subject.requests)
    usual = [as_reference(subject, subject.attempt, subject.requests, subject.baseline, dtype)]

    def served(order: list[int], copy: int) -> Batch:
        return in_place(order, subject.attempt([subject.requests[i] for i in order]), copy)

    def in_place(order: list[int], outputs: Batch, copy: int) -> Batch:
        by_request = dict(list(zip(order, outputs, strict=True))[copy * count :][:count])
        return [by_request[index] for index in range(count)]

    for experiment, order in _orders(subject.requests):
        with subject.trying(experiment, "layout"):
            outputs = subject.attempt([subject.requests[index] for index in order])
            for copy in range(len(order) // count):
                actual, again = in_place(order, outputs, copy), partial(served, order, copy)
                if found := beyond("layout", experiment, subject, actual, again, usual, dtype):
                    return found
    return None


def _orders(requests: Batch) -> Iterator[tuple[str, list[int]]]:
    given = list(range(len(requests)))
    by_length = sorted(given, key=lambda index: len(requests[index]))
    seen = [given]
    for experiment, order in [
        ("reversed the order of the requests", given[::-1]),
        ("put the shortest request first", by_length),
        ("put the longest request first", by_length[::-1]),
        ("put each request in the batch twice", given * 2),
    ]:
        if order not in seen:
            seen.append(order)
            yield experiment, order


class Longer:
    """The requests at twice their length, which may cross a block or a window that they did not."""

    def __init__(self, subject: Subject) -> None:
        self.subject, self.batch = subject, doubled(subject.requests)
        self.again = partial(subject.attempt, self.batch)
        self.outputs = self.again()

    def non_finite(self) -> DiagnosisFinding | None:
        for index, output in enumerate(self.outputs):
            if (row := first_bad_row(output)) is not None:
                return DiagnosisFinding("non-finite", LONGER, index, row, None)
        return None

    def batching(self, dtype: torch.dtype) -> DiagnosisFinding | None:
        subject, experiment = self.subject, f"{LONGER}, and ran it alone and in the batch"
        alone = subject.one_by_one(self.batch)
        references = each_by_itself(subject, subject.one_by_one, self.batch, alone, dtype)
        return beyond("layout", experiment, subject, self.outputs, self.again, references, dtype)

    def first_halves(self, dtype: torch.dtype) -> DiagnosisFinding | None:
        """In a causal function, what a token gives does not depend on how many follow it."""
        subject, experiment = self.subject, f"{LONGER}, and compared the first half's outputs"

        def halves(outputs: Batch) -> Batch:
            return [rows[: len(r)] for rows, r in zip(outputs, subject.requests, strict=True)]

        if any(len(out) != len(r) for out, r in zip(self.outputs, self.batch, strict=True)):
            raise CannotRun("the outputs do not have one row for each token")
        usual = [as_reference(subject, subject.attempt, subject.requests, subject.baseline, dtype)]
        actual, again = halves(self.outputs), lambda: halves(self.again())
        return beyond("layout", experiment, subject, actual, again, usual, dtype)

    def against_oracle(
        self, oracle: Callable[[Any], Any], dtype: torch.dtype
    ) -> DiagnosisFinding | None:
        subject, experiment = self.subject, f"{LONGER}, and compared with the oracle"
        ask = asking(subject, oracle)
        try:
            right = ask(self.batch)
        except Exception as error:
            raise CannotRun(f"the oracle raised {type(error).__name__}: {error}") from error
        references = each_by_itself(subject, ask, self.batch, right, dtype)
        return beyond(
            "inaccurate", experiment, subject, self.outputs, self.again, references, dtype
        )
