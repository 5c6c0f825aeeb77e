"""The commands that examine files of tensors."""

import json
from argparse import Namespace
from collections import Counter
from dataclasses import asdict

from helpers.checkpoints.audit import audit as examine
from helpers.checkpoints.differences import differences
from helpers.checkpoints.dumps import Dump
from helpers.numerics.comparison import Comparison
from helpers.numerics.divergence.command import compare_if_traces
from helpers.numerics.report import jsonable
from helpers.runtime.errors import InputError
from helpers.runtime.text import one_line


def audit(options: Namespace) -> int:
    result = examine(options.folder)
    findings = [finding._asdict() for finding in result.findings]
    report = vars(result) | {"findings": findings, "ok": result.ok}
    print(json.dumps(report, indent=2) if options.json else result)
    if not result.ok and not findings:
        raise InputError(
            f"{options.folder}: holds no module in a known format, so none was checked"
        )
    return 1 if findings else 0


def compare(options: Namespace) -> int:
    if (status := compare_if_traces(options)) is not None:
        return status
    a, b = Dump(options.a), Dump(options.b)
    results = list(differences(a, b, options.tolerance))
    others = list(dict.fromkeys(a.others + b.others))
    first = next((result.key for result in results if not result.ok), None)
    if first is None and not any(one.total for *_, one in results if one is not None):
        raise InputError(f"{options.a}: its tensors are all empty, so nothing was compared")
    if options.json:
        keys = {
            key: {"status": status, "detail": detail} | _figures(numbers)
            for key, status, detail, numbers in results
        }
        report = {"first_difference": first, "keys": keys, "not_compared": others}
        print(json.dumps(jsonable(report), indent=2))
    else:
        if first is not None and results[0].ok:  # otherwise it is on top already
            print(one_line(f"first difference: {first}"))
        for key, status, detail, _ in results:
            print(one_line(f"{status:8} {key or '(no name)'}: {detail}"))
        if others:
            print(one_line(f"not numbers, so not compared: {', '.join(others)}"))
        counts = Counter(result.status for result in results)
        print(", ".join(f"{status}: {count}" for status, count in counts.items()))
    return 0 if all(result.ok for result in results) else 1


def _figures(numbers: Comparison | None) -> dict[str, object]:
    fields = {} if numbers is None else asdict(numbers)
    return {
        name: value
        for name, value in fields.items()
        if name not in ("parts", "skipped", "versions")
    }
