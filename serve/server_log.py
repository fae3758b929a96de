"""Reading Triton's log, which is the only place where it reports an error in a config."""

import json
import re
from collections.abc import Iterator

# A model's name, and its version or "" if the whole model failed.
Key = tuple[str, str]

_ERROR_LINE = re.compile(r"(?:E\d{4} \S+ +\d+|\[libprotobuf ERROR) \S+\] (.*)")
# Triton logs the detail of these errors on the line before the one that names the model.
_DETAIL = re.compile(
    r"Error parsing text-format \S+ (?P<syntax>.*)"
    r"|(?P<version>version \d+ is specified for model .*)"
)
_FAILURES = (
    re.compile(r"Poll failed for model directory '(?P<name>.*?)': (?P<reason>.*)", re.DOTALL),
    re.compile(r"failed to load model '(?P<name>.*?)': (?P<reason>.*)", re.DOTALL),
    re.compile(
        r"failed to load '(?P<name>.*?)' version (?P<version>\d+): (?P<reason>.*)", re.DOTALL
    ),
    re.compile(r"Invalid argument: (?P<reason>ensemble (?P<name>\S+) contains .*)"),
    re.compile(r"Invalid argument: (?P<reason>in ensemble (?P<name>[^\s,]+), .*)"),
    re.compile(r"Invalid argument: (?P<reason>circular dependency .*?: (?P<name>\S+) .*)"),
)


def failures(log: str) -> dict[Key, str]:
    """Return the latest reason that the log gives for each model or version that failed to load."""
    reasons = {}
    detail = ""
    for message in _errors(log):
        if match := _DETAIL.match(message):
            detail = match["syntax"] or match["version"]
            continue
        for pattern in _FAILURES:
            if match := pattern.match(message):
                key = match["name"], match.groupdict().get("version", "")
                reasons[key] = f"{match['reason']}: {detail}" if detail else match["reason"]
        detail = ""
    return reasons


def tail(log: str, lines: int = 8) -> str:
    return "\n".join(log.splitlines()[-lines:])


def reports_failed_service(log: str) -> bool:
    return "failed to start" in log


def reports_busy_port(log: str) -> bool:
    return "already in use" in tail(log)


def _errors(log: str) -> Iterator[str]:
    """Yield each error's message. Recent releases write them as JSON strings."""
    for match in _ERROR_LINE.finditer(log):
        try:
            yield str(json.loads(match[1]))
        except ValueError:
            yield match[1]
