"""Open a Megatron checkpoint without running anything that it names."""

import argparse
import pickle
import zipfile
from pathlib import Path
from typing import Any

from helpers.checkpoints.files import Refused, load_allowing
from helpers.runtime.errors import InputError
from helpers.runtime.text import in_short


class Inert:
    """Stands in for an object that the loader has no use for. It keeps nothing and does nothing."""

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


# What a file may name besides tensors and plain containers. Only Namespace is the real thing.
PASSIVE = {
    "argparse.Namespace": argparse.Namespace,
    "megatron.core.enums.ModelType": Inert,
    "builtins.getattr": Inert,  # early releases of Python 3.11 store an enum's member with it
    "numpy.core.multiarray._reconstruct": Inert,
    "numpy._core.multiarray._reconstruct": Inert,
    "numpy.ndarray": Inert,
    "numpy.dtype": Inert,
    "numpy.dtypes.UInt32DType": Inert,
    "_io.BytesIO": Inert,
}


def restricted_load(path: Path) -> Any:
    """Return the file's contents, with its tensors memory-mapped."""
    if not zipfile.is_zipfile(path):
        raise InputError(f"{path}: truncated, or not a zip archive as torch.save writes them")
    try:
        return load_allowing(path, [(kind, name) for name, kind in PASSIVE.items()])
    except Refused as refusal:
        raise InputError(f"{path}: refused, because it names {refusal.names}") from None
    except Exception as error:  # a damaged pickle can raise anything
        # torch wraps its unpickler's error in advice to load the file unsafely.
        cause = error.__context__ if isinstance(error, pickle.UnpicklingError) else None
        raise InputError(f"{path}: cannot be read safely: {in_short(cause or error)}") from error
