"""SHA-256 pins, and a cache of the digests already computed."""

import hashlib
import os
import re
import time
from contextlib import suppress
from pathlib import Path

from platformdirs.unix import Unix
from tqdm import tqdm

from helpers.checkpoints.files import open_file
from helpers.runtime.errors import InputError
from helpers.runtime.files import atomic_file

CHECKPOINT_SHA256 = "47c2766f6aad89d73beafbeaecb334aab902d7370906d081764a90bb7a8bbbcb"
TOKENIZER_SHA256 = "5862e2f71caf762bc9845662be5fec2867deb58d874568235a02a36c5111cd09"
DIGEST = re.compile("[0-9a-f]{64}")
SETTLED = 2 * 10**9  # ns. A file written less long ago could change again within one timestamp.


def verify(path: Path, pin: str) -> str:
    """Return the file's digest, and raise an InputError unless it is `pin`."""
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
        entry = _cache_entry(path, before)
        with suppress(OSError, ValueError):
            if DIGEST.fullmatch(known := entry.read_text()):
                return known
        digest = hashlib.sha256()
        with tqdm(total=before.st_size, desc=path.name, unit="B", unit_scale=True, delay=1) as bar:
            while chunk := file.read(1 << 24):
                digest.update(chunk)
                bar.update(len(chunk))
    if _cache_entry(path, path.stat()) != entry:
        raise InputError(f"{path}: it changed while it was being read")
    if time.time_ns() - before.st_ctime_ns > SETTLED:
        with suppress(OSError):  # a read-only cache costs only time
            entry.parent.mkdir(parents=True, exist_ok=True)
            with atomic_file(entry) as file:
                file.write(digest.hexdigest().encode())
    return digest.hexdigest()


def _cache_entry(path: Path, stat: os.stat_result) -> Path:
    """Return where a digest is cached. The key has the ctime, which no program can set."""
    identity = path.resolve(), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
    cache = Unix("kernel-casebook").user_cache_path  # ~/.cache on macOS too
    return cache / "sha256" / hashlib.sha256(ascii(identity).encode()).hexdigest()
