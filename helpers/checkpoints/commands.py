"""The command that examines a checkpoint."""

import json
from argparse import Namespace

from helpers.checkpoints.audit import audit as examine


def audit(options: Namespace) -> int:
    result = examine(options.folder)
    findings = [finding._asdict() for finding in result.findings]
    report = {"modules": result.modules, "findings": findings}
    print(json.dumps(report, indent=2) if options.json else result)
    return 1 if findings else 0
