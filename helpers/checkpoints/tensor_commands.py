"""The commands `casebook audit` and `casebook compare`."""

import json
from argparse import Namespace
from collections import Counter

from helpers.checkpoints.audit import audit as audit_checkpoint
from helpers.checkpoints.dumps import Difference, Dump, differences
from helpers.numerics.report import jsonable
from helpers.runtime.errors import InputError
from helpers.runtime.text import one_line


def audit(options: Namespace) -> int:
    """Print a checkpoint's audit, and return the exit status."""
    report = audit_checkpoint(options.folder)
    print(report.to_json() if options.json else report)
    if not report.ok and not report.findings:
        raise InputError(
            f"{options.folder}: holds no module in a known format, so none was checked"
        )
    return 0 if report.ok else 1


def compare(options: Namespace) -> int:
    """Print how two dumps or two traces differ, and return the exit status."""
    from helpers.numerics.divergence.command import compare_if_traces  # `audit` starts without it

    if (status := compare_if_traces(options)) is not None:
        return status
    a, b = Dump(options.a), Dump(options.b)
    results = list(differences(a, b, options.tolerance))
    others = list(dict.fromkeys(a.others + b.others))
    first = next((result.key for result in results if not result.ok), None)
    if first is None and not any(one.total for *_, one in results if one is not None):
        raise InputError(f"{options.a}: its tensors are all empty, so nothing was compared")
    if options.json:
        keys = {result.key: _as_json(result) for result in results}
        report = {"first_difference": first, "keys": keys, "not_compared": others}
        print(json.dumps(report, indent=2))
    else:
        if first is not None and results[0].ok:  # otherwise it is on top already
            print(one_line(f"first difference: {first}"))
        for key, outcome, detail, _ in results:
            print(one_line(f"{outcome:8} {key or '(no name)'}: {detail}"))
        if others:
            print(one_line(f"not numbers, so not compared: {', '.join(others)}"))
        counts = Counter(result.status for result in results)
        print(", ".join(f"{outcome}: {count}" for outcome, count in counts.items()))
    return 0 if first is None else 1


def _as_json(result: Difference) -> dict[str, object]:
    """Return one key's status and distances. A single tensor has no `parts`, and skips none."""
    fields = {"status": result.status, "detail": result.detail} | (jsonable(result.numbers) or {})
    return {name: value for name, value in fields.items() if name not in ("parts", "skipped")}
