"""The commands that examine files of tensors."""

import json
import sys
from argparse import Namespace
from collections import Counter
from dataclasses import asdict

from helpers.checkpoints.audit import audit as examine
from helpers.checkpoints.differences import differences
from helpers.checkpoints.dumps import Dump
from helpers.numerics.comparison import Comparison
from helpers.numerics.divergence.outcome import Divergence
from helpers.numerics.divergence.trace_file import is_trace, read_trace
from helpers.numerics.divergence.two_traces import compare_traces
from helpers.runtime.errors import InputError
from helpers.runtime.text import one_line
from helpers.values import plain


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
    traces = [path for path in (options.a, options.b) if is_trace(path)]
    if len(traces) == 2:
        return _compare_traces(options)
    if traces:
        other = options.b if traces[0] == options.a else options.a
        raise InputError(
            f"{other}: is not a trace, and {traces[0]} is; give two traces or two dumps"
        )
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
        print(json.dumps(plain(report), indent=2))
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


def _compare_traces(options: Namespace) -> int:
    a, b, tolerance = read_trace(options.a), read_trace(options.b), options.tolerance
    try:
        found, coverage = compare_traces(a, b, exact=tolerance == 0, tolerance=tolerance)
    except InputError as error:
        reason, *rest = str(error).splitlines()
        print(*map(one_line, rest), sep="\n", file=sys.stderr)
        raise InputError(reason) from error
    if options.json:
        facts = asdict(coverage)
        report = {
            "first_difference": found and found.module,
            "divergence": found and _described(found),
            "not_compared": facts.pop("skipped"),
            **{key: facts.pop(key) for key in ("environment", "weights", "inputs")},
            "coverage": facts,
        }
        print(json.dumps(plain(report), indent=2))
    else:
        partly = " in what was compared" * bool(coverage.skipped or coverage.inputs)
        text = str(found or f"no divergence{partly}\n{coverage}")
        print(*map(one_line, text.split("\n")), sep="\n")
    return 1 if found else 0


def _described(found: Divergence) -> dict[str, object]:
    fields = ("module", "module_b", "call", "output", "backward", "maker", "from_inputs", "notes")
    layers = [{k: v for k, v in x._asdict().items() if k != "own_error"} for x in found.layers]
    named = {name: getattr(found, name) for name in fields}
    return named | _figures(found.difference) | {"layers": layers}


def _figures(numbers: Comparison | None) -> dict[str, object]:
    fields = {} if numbers is None else asdict(numbers)
    return {
        name: value
        for name, value in fields.items()
        if name not in ("parts", "skipped", "versions")
    }
