"""The model's SentencePiece tokenizer, and a digest that proves two runs saw the same tokens."""

import codecs
import hashlib
import os
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from sentencepiece import SentencePieceProcessor

from helpers.checkpoints.files import open_file
from helpers.runtime.errors import InputError
from helpers.systems.mamba2.megatron.pins import TOKENIZER_SHA256, verify

FILE = "mt_nlg_plus_multilingual_ja_zh_the_stack_frac_015_256k.model"


class Tokenizer:
    """From the model file or the download's folder. It never adds a BOS or an EOS."""

    def __init__(self, path: str | os.PathLike[str], sha256: str = TOKENIZER_SHA256) -> None:
        path = Path(path).expanduser()
        path = path / FILE if path.is_dir() else path
        self.sha256 = verify(path, sha256)
        try:
            self.pieces = SentencePieceProcessor(model_proto=path.read_bytes())
        except RuntimeError as error:
            raise InputError(f"{path}: not a SentencePiece model") from error
        self.special = {self.pieces.bos_id(), self.pieces.eos_id(), self.pieces.pad_id()} - {-1}

    def __len__(self) -> int:
        return len(self.pieces)

    def encode(self, text: str) -> list[int]:
        """Return the token ids of a text."""
        return list(self.pieces.encode(text, add_bos=False, add_eos=False))

    def decode(self, ids: Iterable[int], skip_special: bool = False) -> str:
        """Return the text, with BOS, EOS and padding spelled out unless `skip_special`."""
        ids = [int(token) for token in ids]
        if bad := [token for token in ids if not 0 <= token < len(self)]:
            raise InputError(f"token {bad[0]} is outside the vocabulary of {len(self)}")
        text, start = "", 0
        for end, token in enumerate(ids):
            if token in self.special and not skip_special:
                text += self.pieces.decode(ids[start:end]) + self.pieces.id_to_piece(token)
                start = end + 1
        return text + self.pieces.decode(
            [token for token in ids[start:] if token not in self.special]
        )


def token_digest(ids: Iterable[int]) -> str:
    """Return the SHA-256 of the ids as little-endian int64."""
    return hashlib.sha256(np.array([int(token) for token in ids], "<i8").tobytes()).hexdigest()


def read_text(path: str | os.PathLike[str]) -> str:
    """Read UTF-8, or UTF-16 with a byte-order mark, and normalise the line endings."""
    with open_file(Path(path).expanduser()) as file:
        data = file.read()
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: byte {error.start} is not UTF-8; save it as UTF-8") from error
    if "\0" in text:
        raise InputError(f"{path}: holds zero bytes, so it is not UTF-8 text; save it as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")
