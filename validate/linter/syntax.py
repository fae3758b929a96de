"""A config's text: syntax errors with their place, and fields that the schema does not have."""

import difflib
import functools
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from google.protobuf.text_format import ParseError

from triton_parity.core.triton import config as configs
from triton_parity.core.triton.config import Config
from triton_parity.core.triton.findings import Finding, error, warning
from triton_parity.validate.linter import ensemble_keys

_TOKEN = re.compile(r"""#[^\n]*|"(?:[^"\\\n]|\\.)*"|'(?:[^'\\\n]|\\.)*'|[\w.+-]+|\S""")
_TEMPLATE = re.compile(r"\$\{|\{\{|\{%|<[A-Za-z_ ]+>")
_CLOSERS = {"{": "}", "<": ">", "[": "]"}


def _place(finding: Finding, line: int, column: int) -> Finding:
    return replace(
        finding,
        message=f"line {line}, column {column}: {finding.message}",
        line=line,
        column=column,
    )


def _at(finding: Finding, text: str, offset: int) -> Finding:
    return _place(finding, text.count("\n", 0, offset) + 1, offset - text.rfind("\n", 0, offset))


def parse(text: str) -> tuple[Config | None, list[Finding]]:
    if text.startswith(("\ufeff", "\ufffd\ufffd")):
        problem = "the file begins with a byte order mark, which Triton cannot parse"
        return None, [_place(error("syntax", problem, "Save it as UTF-8 without a BOM."), 1, 1)]
    tokens = [match for match in _TOKEN.finditer(text) if not match[0].startswith("#")]
    if odd := next((t for t in tokens if not t[0].isascii() and t[0][0] not in "\"'"), None):
        problem = f"{odd[0]!r} is not plain ASCII"
        return None, [
            _at(error("syntax", problem, "Type it again, with straight quotes."), text, odd.start())
        ]
    findings, letters = [], list(text)
    for finding, start, stop in _walk(tokens):
        findings.append(_at(finding, text, start))
        letters[start:stop] = re.sub(r"[^\n]", " ", text[start:stop])
    known = "".join(letters)
    try:
        config = configs.parse(known)
        if config.ensemble_scheduling.step:
            findings += ensemble_keys.check(known)
        return config, findings[:50]
    except ParseError as failure:
        line, column = failure.GetLine() or 1, failure.GetColumn() or 1
        source = text.split("\n")[min(line - 1, text.count("\n"))].strip()[:200]
        cause = re.sub(r"^\d+:\d+ : ('.*': )?", "", str(failure))[:300].rstrip(".")
        fix = (
            "Fill in the template first."
            if _TEMPLATE.search(source)
            else "Correct that line, or the one before."
        )
        return None, [
            *findings[:50],
            _place(error("syntax", f"{cause}, in `{source}`", fix), line, column),
        ]


@functools.cache
def _homes() -> dict[str, str]:
    """Every field of the schema, and the message that it belongs in."""
    homes: dict[str, str] = {}
    waiting = [("the top level", configs.new().DESCRIPTOR)]
    for place, message in waiting:
        for field in message.fields:
            homes.setdefault(field.name, place)
            if field.message_type and all(field.message_type is not seen for _, seen in waiting):
                waiting.append((field.name, field.message_type))
    return homes


def _unknown(name: str, message: Any) -> Finding:
    near = difflib.get_close_matches(name.lower()[:100], message.fields_by_name, n=1, cutoff=0.8)
    if near:
        return error("unknown-field", f"there is no field '{name}'", f"Write '{near[0]}'.")
    if name in _homes():
        return error(
            "unknown-field", f"'{name}' does not belong here", f"Move it into {_homes()[name]}."
        )
    return warning(
        "unknown-field",
        f"'{name}' is not in the schema that this tool has, and may be newer",
        "A Triton that does not know it refuses the whole config.",
    )


def _walk(tokens: list[re.Match[str]]) -> Iterator[tuple[Finding, int, int]]:
    """Unknown and repeated fields, with the span of each. The parser judges the rest."""
    words = [token[0] for token in tokens] + [""]
    stack: list[tuple[Any, set[str]]] = [(configs.new().DESCRIPTOR, set())]
    at, inner = 0, None
    while at < len(tokens):
        word, (message, seen) = words[at], stack[-1]
        field = message.fields_by_name.get(word) if message else None
        names_field = message and word.isidentifier() and words[at + 1] in (":", *_CLOSERS)
        if names_field and (field is None or (word in seen and not _repeats(field))):
            stop = _end_of_value(words, at + 1)
            if stop is None:
                return
            twice = error("syntax", f"'{word}' is given twice", "Keep one.")
            yield (
                twice if field else _unknown(word, message),
                tokens[at].start(),
                tokens[stop].end(),
            )
            at = stop
        elif names_field and field is not None:
            seen.add(word)
            inner = field.message_type
        elif word in ("{", "<"):
            stack.append((inner, set()))
        elif word in ("}", ">") and len(stack) > 1:
            inner = stack.pop()[0]
        at += 1


def _repeats(field: Any) -> bool:
    return bool(
        field.is_repeated if hasattr(field, "is_repeated") else field.label == field.LABEL_REPEATED
    )


def _end_of_value(words: list[str], at: int) -> int | None:
    at += words[at] == ":"
    depth = 0
    while words[at]:
        depth += (words[at] in _CLOSERS) - (words[at] in _CLOSERS.values())
        if depth <= 0:
            return None if depth else at + (words[at + 1] in (",", ";"))
        at += 1
    return None
