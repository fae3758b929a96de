"""What the linter reports."""

from dataclasses import dataclass
from typing import Literal

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Finding:
    """One problem that the linter found in a model.

    Attributes:
        model: The model's name.
        severity: `error` if Triton would fail to load, fail requests or answer wrongly.
        rule: The name of the lint rule.
        message: What is wrong.
        fix: How to correct it.
        line: The line in `config.pbtxt`, if it is known.
        column: The column in that line, if it is known.
    """

    model: str
    severity: Literal["error", "warning"]
    rule: str
    message: str
    fix: str
    line: int | None = None
    column: int | None = None


def error(rule: str, message: str, fix: str) -> Finding:
    return Finding(model="", severity="error", rule=rule, message=message, fix=fix)


def warning(rule: str, message: str, fix: str) -> Finding:
    return Finding(model="", severity="warning", rule=rule, message=message, fix=fix)
