"""SHA-256 pins, and a memory of the files already hashed."""

import hashlib
import os
import re
import time
from contextlib import suppress
from pathlib import Path

from tqdm import tqdm

from helpers.checkpoints.files import open_file
from helpers.runtime.errors import InputError

CHECKPOINT_SHA256 = "47c2766f6aad89d73beafbeaecb334aab902d7370906d081764a90bb7a8bbbcb"
TOKENIZER_SHA256 = "5862e2f71caf762bc9845662be5fec2867deb58d874568235a02a36c5111cd09"
DIGEST = re.compile("[0-9a-f]{64}")
SETTLED = 2 * 10**9  # ns. A file written less long ago could change again within one timestamp.


def verify(path: Path, pin: str) -> str:
    """The file's digest, which must be `pin`."""
    pin = pin.strip().lower()
    if not DIGEST.fullmatch(pin):
        raise InputError(f"{path}: its pin must be 64 hexadecimal digits, not {pin[:80]!r}")
    if (found := sha256_of(path)) != pin:
        advice = "It is damaged, or it is another file and needs its own digest"
        raise InputError(f"{path}: its SHA-256 is {found}, not {pin}. {advice}")
    return found


def sha256_of(path: Path) -> str:
    """Hash a file, with a progress bar, unless it is unchanged since it was last hashed."""
    with open_file(path) as file:
        before = os.fstat(file.fileno())
        note = _note_for(path, before)
        with suppress(OSError, ValueError):
            if DIGEST.fullmatch(known := note.read_text()):
                return known
        digest = hashlib.sha256()
        with tqdm(total=before.st_size, desc=path.name, unit="B", unit_scale=True, delay=1) as bar:
            while piece := file.read(1 << 24):
                digest.update(piece)
                bar.update(len(piece))
    if _note_for(path, path.stat()) != note:
        raise InputError(f"{path}: it changed while it was being read")
    if time.time_ns() - before.st_ctime_ns > SETTLED:
        with suppress(OSError):  # a read-only cache costs only time
            note.parent.mkdir(parents=True, exist_ok=True)
            note.write_text(digest.hexdigest())
    return digest.hexdigest()


def _note_for(path: Path, stat: os.stat_result) -> Path:
    """The change time is part of the name because, unlike the modification time, nobody sets it."""
    identity = path.resolve(), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return (
        cache / "kernel-casebook" / "sha256" / hashlib.sha256(ascii(identity).encode()).hexdigest()
    )
