"""What the linter reports."""

from dataclasses import dataclass
from typing import Literal

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Finding:
    """An error means that Triton would fail to load, fail requests or answer wrongly."""

    model: str
    severity: Literal["error", "warning"]
    rule: str
    message: str
    fix: str
    line: int | None = None
    column: int | None = None


def error(rule: str, message: str, fix: str) -> Finding:
    return Finding("", "error", rule, message, fix)


def warning(rule: str, message: str, fix: str) -> Finding:
    return Finding("", "warning", rule, message, fix)
