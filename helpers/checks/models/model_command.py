"""`casebook check`."""

import json
import sys
from argparse import Namespace
from contextlib import redirect_stdout
from dataclasses import asdict

import torch

from helpers.checks.models.catalogue import DEFAULT
from helpers.checks.models.consistency import check_model
from helpers.runtime.errors import InputError
from helpers.runtime.text import one_line
from helpers.values import plain


def check(options: Namespace) -> int:
    if options.script and (options.script.is_dir() or not options.script.parent.is_dir()):
        raise InputError(f"{options.script}: is no place for a file")
    with redirect_stdout(sys.stderr):  # a model may print, and the report must stand alone
        result = check_model(
            options.model,
            tiny=options.tiny,
            paths=options.paths.split(",") if options.paths else DEFAULT,
            attention=options.attention.split(",") if options.attention else None,
            dtype=getattr(torch, options.dtype) if options.dtype else None,
            device=options.device,
            longest=options.longest,
            seed=options.seed,
        )
    if options.json:
        report = {
            "ok": result.ok,
            "findings": {name: asdict(found) for name, found in result.evidence.items()},
            "skipped": dict(result.reasons),
            "passed": result.passed,
            "safe": result.safe,
            "untried": result.untried,
            "covered": result.covered,
            "notes": result.notes,
        }
        print(json.dumps(plain(report), indent=2))
    else:
        print(*map(one_line, str(result).split("\n")), sep="\n")
    if options.script and result.script:
        options.script.write_text(result.script, encoding="utf-8")
    return 0 if result.ok else 1
