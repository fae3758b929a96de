"""Samples' names. That of a text or a row is its place and its content: `a.csv:12 "Superb."`."""

import re

_WITH_CONTENT = re.compile(r"""(.*?(?::[0-9]+|\[[0-9]+\])) (["'].*|[^=]+=.*)""", re.DOTALL)


def split(name: str) -> tuple[str, str]:
    """Return the place and the content, which is empty for an image, a clip or an array."""
    match = _WITH_CONTENT.fullmatch(name)
    return (match[1], match[2]) if match else (name, "")


def place(name: str) -> str:
    return split(name)[0]
