"""Parsing a config's text, and reporting syntax errors and unknown fields by line and column."""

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
_MAX_FINDINGS = 50
_MAX_SOURCE_CHARS = 200
_MAX_CAUSE_CHARS = 300


def _at_line(finding: Finding, line: int, column: int) -> Finding:
    message = f"line {line}, column {column}: {finding.message}"
    return replace(finding, message=message, line=line, column=column)


def _at_offset(finding: Finding, text: str, offset: int) -> Finding:
    return _at_line(finding, text.count("\n", 0, offset) + 1, offset - text.rfind("\n", 0, offset))


def parse(text: str) -> tuple[Config | None, list[Finding]]:
    """Return the config, or None if it does not parse, and the findings on its text."""
    # A UTF-16 byte order mark was decoded as two replacement characters.
    if text.startswith(("\ufeff", "\ufffd\ufffd")):
        problem = "the file begins with a byte order mark, which Triton cannot parse"
        return None, [_at_line(error("syntax", problem, "Save it as UTF-8 without a BOM."), 1, 1)]
    tokens = [match for match in _TOKEN.finditer(text) if not match[0].startswith("#")]
    for token in tokens:
        if not token[0].isascii() and not token[0].startswith(('"', "'")):
            fix = "Type it again, with straight quotes."
            finding = error("syntax", f"{token[0]!r} is not plain ASCII", fix)
            return None, [_at_offset(finding, text, token.start())]
    # Blank out the bad fields, so that the rest can be parsed with its positions unchanged.
    findings, letters = [], list(text)
    for finding, start, stop in _bad_fields(tokens):
        findings.append(_at_offset(finding, text, start))
        letters[start:stop] = re.sub(r"[^\n]", " ", text[start:stop])
    cleaned = "".join(letters)
    try:
        config = configs.parse(cleaned)
        if config.ensemble_scheduling.step:
            findings += ensemble_keys.check(cleaned)
    except ParseError as failure:
        return None, [*findings[:_MAX_FINDINGS], _parse_failure(failure, text)]
    return config, findings[:_MAX_FINDINGS]


def _parse_failure(failure: ParseError, text: str) -> Finding:
    line, column = failure.GetLine() or 1, failure.GetColumn() or 1
    source = text.split("\n")[min(line - 1, text.count("\n"))].strip()[:_MAX_SOURCE_CHARS]
    cause = re.sub(r"^\d+:\d+ : ('.*': )?", "", str(failure))[:_MAX_CAUSE_CHARS].rstrip(".")
    is_template = _TEMPLATE.search(source)
    fix = "Fill in the template first." if is_template else "Correct that line, or the one before."
    return _at_line(error("syntax", f"{cause}, in `{source}`", fix), line, column)


@functools.cache
def _parent_blocks() -> dict[str, str]:
    """Map each field of the schema to the name of the block that it belongs in."""
    parents: dict[str, str] = {}
    waiting = [("the top level", configs.new().DESCRIPTOR)]
    for place, message in waiting:
        for field in message.fields:
            parents.setdefault(field.name, place)
            if field.message_type and all(field.message_type is not seen for _, seen in waiting):
                waiting.append((field.name, field.message_type))
    return parents


def _unknown_field(name: str, message: Any) -> Finding:
    near = difflib.get_close_matches(name.lower()[:100], message.fields_by_name, n=1, cutoff=0.8)
    if near:
        return error("unknown-field", f"there is no field '{name}'", f"Write '{near[0]}'.")
    if name in _parent_blocks():
        fix = f"Move it into {_parent_blocks()[name]}."
        return error("unknown-field", f"'{name}' does not belong here", fix)
    return warning(
        "unknown-field",
        f"'{name}' is not in this tool's config schema; it may come from a newer Triton",
        "A Triton that does not know it refuses the whole config.",
    )


def _bad_fields(tokens: list[re.Match[str]]) -> Iterator[tuple[Finding, int, int]]:
    """Yield a finding, and its start and end in the text, for each unknown or duplicate field."""
    words = [token[0] for token in tokens] + [""]
    # For each open block: its message type, and the fields seen in it so far.
    stack: list[tuple[Any, set[str]]] = [(configs.new().DESCRIPTOR, set())]
    next_block = None
    index = 0
    while index < len(tokens):
        word = words[index]
        message, seen = stack[-1]
        if message and word.isidentifier() and words[index + 1] in (":", *_CLOSERS):
            finding = _check_field(word, message, seen)
            if finding:
                last = _end_of_value(words, index + 1)
                if last is None:
                    return
                yield finding, tokens[index].start(), tokens[last].end()
                index = last
            else:
                seen.add(word)
                next_block = message.fields_by_name[word].message_type
        elif word in ("{", "<"):
            stack.append((next_block, set()))
        elif word in ("}", ">") and len(stack) > 1:
            next_block = stack.pop()[0]  # In a list, another block of the same type may follow.
        index += 1


def _check_field(name: str, message: Any, seen: set[str]) -> Finding | None:
    field = message.fields_by_name.get(name)
    if field is None:
        return _unknown_field(name, message)
    if name in seen and not _is_repeated(field):
        return error("syntax", f"'{name}' is given twice", "Keep one.")
    return None


def _is_repeated(field: Any) -> bool:
    if hasattr(field, "is_repeated"):  # Older protobuf releases have only `label`.
        return bool(field.is_repeated)
    return bool(field.label == field.LABEL_REPEATED)


def _end_of_value(words: list[str], start: int) -> int | None:
    """Return the index of a value's last word or separator, or None for unbalanced brackets."""
    if words[start] == ":":
        start += 1
    depth = 0
    for index in range(start, len(words) - 1):
        if words[index] in _CLOSERS:
            depth += 1
        elif words[index] in _CLOSERS.values():
            depth -= 1
        if depth < 0:
            return None
        if depth == 0:
            return index + 1 if words[index + 1] in (",", ";") else index
    return None
