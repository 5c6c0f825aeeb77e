"""Put a user's text in Markdown so that every viewer shows it as it is."""

import re

from helpers.runtime.text import one_line

# MathJax reads the rendered page, where an escaped dollar sign is a dollar sign again.
VERBATIM = 'class="verbatim tex2jax_ignore mathjax_ignore"'

PUNCTUATION = re.compile(
    r"""
    (?P<harmless>  # so that numbers and names stay readable in a notebook's source
        , | (?<=\d)\.(?=\d) | (?<![-+])[-+](?=\d) | (?<=[^\W_])[-_](?=[^\W_])
    )
    | [!-/:-@\[-`{-~]
    """,
    re.VERBOSE,
)


def literal(text: object) -> str:
    """Return one line that stays text in Markdown, MyST and HTML."""
    line = one_line(" ".join(str(text).split()))
    return PUNCTUATION.sub(lambda mark: mark["harmless"] or f"&#{ord(mark[0])};", line)
