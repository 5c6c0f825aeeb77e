"""Look for calls that `run` should serve, and on which it crashes.

A correct function may have a context length or a batch limit, and raise anything beyond it. So a
failed call counts as a crash only if `run` has served a batch that is at least as large.
"""

from contextlib import suppress

import torch

from helpers.numerics.diagnosis.batched_function import Subject
from helpers.numerics.diagnosis.failed_calls import CallFailed, CannotRun, Size
from helpers.numerics.diagnosis.finding import DiagnosisFinding
from helpers.runtime.text import counted, some_of


def try_other_lengths(subject: Subject) -> None:
    """Run one request at each power of two and one token past it, where blocks begin and end."""
    source = max(subject.requests, key=len)
    source = torch.cat([source, source])
    longest = min(len(source), max(subject.served_lengths))
    edges = {2**power + past for power in range(longest.bit_length()) for past in (0, 1)}
    for length in sorted(edge for edge in edges if edge < longest):
        with subject.trying("ran one request at other lengths", "crash"):
            subject.attempt([source[:length]])


def try_past_failures(subject: Subject) -> None:
    """Go one token and one request past each failure that may be a limit. A limit fails again."""
    suspects = {
        Size.of(failure.batch): failure.batch
        for failure in subject.failures
        if _is_unexplained(subject, failure) and not subject.has_served(failure.batch)
    }
    for batch in suspects.values():
        longer = [torch.cat([request, request[:1]]) for request in batch]
        for larger in (longer, [*batch, batch[0]]):
            with suppress(CannotRun):
                subject.attempt(larger)


def first_crash(subject: Subject) -> DiagnosisFinding | None:
    """Return the first failed call that is no refusal and cannot be put down to a limit."""
    for failure in subject.failures:
        lengths = [len(request) for request in failure.batch]
        if len(subject.served_lengths) == 1 and set(lengths) != subject.served_lengths:
            continue  # it is built for one fixed length
        if subject.has_served(failure.batch) and _is_unexplained(subject, failure):
            call = f"{counted(len(lengths), 'request')} of length {some_of(lengths, 6)}"
            experiment = f"passed {call}, and {failure}, at {failure.line}"
            given = (i for i, request in enumerate(subject.requests) if request is failure.batch[0])
            return DiagnosisFinding("crash", experiment, next(given, 0), 0, None)
    return None


def _is_unexplained(subject: Subject, failure: CallFailed) -> bool:
    """Return whether it is no refusal, on valid input. NaN and noise may be out of its domain."""
    return not failure.refused and subject.has_only_given_values(failure.batch)
