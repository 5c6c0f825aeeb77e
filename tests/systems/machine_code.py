"""Find a race in a kernel's machine code for Hopper: a write to a register that is being read.

A tensor-core instruction, HGMMA, can take its left operand from four registers. It reads them in
the background. One marked `gsb0` ends a group, and `WARPGROUP.DEPBAR.LE gsb0, N` waits until at
most N groups are unfinished.
"""

import re
import subprocess
import tempfile

import triton

WIDTHS = {r"\.128|M88\.4": 4, r"\.64|WIDE|M88\.2": 2, "": 1}  # the registers that one writes


def disassemble(kernel):
    with tempfile.NamedTemporaryFile() as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.nvdisasm.path, "-c", file.name]
        text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return [re.sub(r"/\*.*?\*/|@!?U?P\d", "", line).strip() for line in text.splitlines()]


def with_loops_twice(lines):
    labels = {}
    for at, line in enumerate(lines):
        yield line
        if line.endswith(":"):
            labels[line[:-1]] = at
        elif (jump := re.match(r"BRA.*\((.*)\)", line)) and jump[1] in labels:
            yield from lines[labels[jump[1]] : at]


def early_writes(lines):
    """The instructions that overwrite an operand of an unfinished product."""
    groups, newest, found = [], set(), []
    for line in with_loops_twice(lines):
        if line.startswith("HGMMA"):
            if operand := re.match(r"\S+ R\d+, R(\d+)", line):
                newest |= set(range(int(operand[1]), int(operand[1]) + 4))
            if "gsb0" in line:
                groups, newest = [*groups, newest], set()
        elif wait := re.match(r"WARPGROUP.DEPBAR.LE gsb0, (\w+)", line):
            groups = groups[max(0, len(groups) - int(wait[1], 16)) :]
        elif write := re.match(r"(\S+) (?:P[T\d], )?R(\d+)", line):
            width = next(n for name, n in WIDTHS.items() if re.search(name, write[1]))
            if newest.union(*groups) & set(range(int(write[2]), int(write[2]) + width)):
                found.append(line)
    return found
