"""Recognise passwords and access tokens, in text and in a record's data."""

import base64
import html
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any
from urllib.parse import quote, quote_plus, unquote

MASK = "[hidden]"
SHORTEST = 6  # a shorter text turns up by chance, and masking it would mangle results

# These match the name of an environment variable or a parameter, in snake case.
PASSWORD_NAME = re.compile(r"passw(or)?d|passphrase|secret|(^|_)pass(_|$)|_pwd?(_|$)")
TOKEN_NAME = re.compile(r"(token|keys?|credentials?|auth|authorization|cookie|_pat)(_|$)")
OTHER_NAME = re.compile(
    r"_(path|file|dir|sock|name|d?type|mode|method|backend|layout|format|model|user|ids?)$"
    r"|(^|_)(pad|eos|bos|unk|sep|cls|mask|stop|start|end|special|next)_token$"
    r"|(^|_)(sort|cache|weight|tensor|text|column|public)_keys?$"
    r"|(^|_)(forward|backward|first|second|compiler)_pass$"
)
# `key` and `token` are everyday names for a notebook's own data, so there the list is narrower.
FIELD_NAME = re.compile(
    r"(.*_)?(passw(or)?d|passphrase|(api|secret|access|private)_?key"
    r"|(api|access|auth|hf|hub)_?tokens?|client_secret|authorization)"
)
SHAPES = re.compile(
    r"""
      [a-z][a-z0-9]://[\w.%+@-]*:(?P<password>[^\s/"'<>]+)@
    | [a-z][a-z0-9]://(?P<user>[\w-]{20,})@
    | (?:[?&]|&amp;)(?i:(?:access_|api_?)?(?:token|key)|password|secret|sig|(?:x-amz-)?signature)
      =(?P<query>[\w%.~+/-]{8,})
    | Bearer\ (?P<bearer>[\w.~+/-]{16,})
    | (?P<token>
        hf_[A-Za-z0-9]{30,} | gh[pousr]_[A-Za-z0-9]{30,} | github_pat_\w{30,}
        | \bsk-(?=[\w-]*\d)[\w-]{16,} | \bAKIA[A-Z0-9]{16}\b
        | -----BEGIN[A-Z\ ]*PRIVATE\ KEY-----[^-]*
      )
    """,
    re.VERBOSE | re.ASCII,
)


def is_credential(name: str, value: str) -> bool:
    """Return whether an environment variable or a parameter is a credential, going by its name."""
    name = _snake_case(name)
    if not value or OTHER_NAME.search(name):
        return False
    is_setting = re.fullmatch(r"[\d.]{1,11}|true|false|none", value, re.IGNORECASE)
    is_token = TOKEN_NAME.search(name) and not is_setting
    return bool(is_token or PASSWORD_NAME.search(name) or FIELD_NAME.fullmatch(name))


def credentials_in(settings: Mapping[str, str]) -> set[str]:
    """Return the credentials among environment variables or parameters, and in their URLs."""
    found = {value.strip() for name, value in settings.items() if is_credential(name, value)}
    for match in (match for value in settings.values() for match in SHAPES.finditer(value)):
        found |= {
            part for group in filter(None, match.groups()) for part in (group, unquote(group))
        }
    return found


class Credentials:
    """Some known credentials, and any text in the shape of one."""

    def __init__(self, known: Iterable[str]) -> None:
        known = [value for value in known if len(value) >= SHORTEST]
        spellings = {spelling for value in known for spelling in _spellings(value)}
        self._patterns = [
            re.compile(rf"(?<![\d.]){text}(?!\d)" if text.isdigit() else re.escape(text))
            for text in sorted(spellings, key=len, reverse=True)
        ]
        self._wide = [wide for value in known for wide in _as_array_elements(value)]

    def masked(self, value: Any) -> Any:
        """Return a JSON value with each credential replaced, in its keys too."""
        if isinstance(value, list | tuple):
            return [self.masked(item) for item in value]
        if isinstance(value, dict):
            return {
                self.masked(key): item if str(key).startswith("image/") else self.masked(item)
                for key, item in value.items()
            }
        if not isinstance(value, str):
            return value
        for pattern in self._patterns:
            value = pattern.sub(MASK, value)
        return SHAPES.sub(_without_credential, value)

    def are_in_bytes(self, content: bytes) -> bool:
        """Return whether bytes, or the elements of an array, spell a credential."""
        if any(wide in content for wide in self._wide):
            return True
        text = content.replace(b"\0", b"").decode(errors="replace")
        return self.masked(text) != text

    def are_in_variable(self, name: Any, stored: Any) -> bool:
        """Return whether a variable, as `record_data.encode` gave it, holds a credential."""
        is_text = isinstance(stored, str) or (isinstance(stored, dict) and [*stored] == ["bytes"])
        if stored and is_text and isinstance(name, str) and FIELD_NAME.fullmatch(_snake_case(name)):
            return True
        return self._are_in(stored)

    def _are_in(self, stored: Any) -> bool:
        match stored:
            case str():
                return bool(self.masked(stored) != stored)
            case {"bytes": text}:
                return self.are_in_bytes(base64.urlsafe_b64decode(text))
            case {"dict": pairs} | {"fields": pairs}:
                return any(self._are_in(k) or self.are_in_variable(k, item) for k, item in pairs)
            case dict():
                return any(map(self._are_in, stored.values()))
            case list() if all(type(item) is int and 0 <= item < 256 for item in stored):
                return self.are_in_bytes(bytes(stored))
            case list():
                return any(map(self._are_in, stored))
        return False


def _snake_case(name: str) -> str:
    words = re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)
    return "_".join(words).lower()


def _spellings(value: str) -> set[str]:
    """Return the ways in which Python, a page or a request would write a text."""
    content = value.encode(errors="replace")
    escaped = {repr(value)[1:-1], repr(content)[2:-1], json.dumps(value)[1:-1], html.escape(value)}
    encoded = {quote(content, safe=""), quote_plus(content), content.hex()}
    return {value, *escaped, *encoded, base64.b64encode(content).decode().rstrip("=")}


def _as_array_elements(value: str) -> Iterator[bytes]:
    """Yield a text as an array of NumPy's string type holds it, and as UTF-16."""
    for encoding in ("utf-16-le", "utf-32-le"):
        yield value.encode(encoding, errors="replace").rstrip(b"\0")


def _without_credential(match: re.Match[str]) -> str:
    start, end = match.span(match.lastgroup or 0)
    return match.string[match.start() : start] + MASK + match.string[end : match.end()]
