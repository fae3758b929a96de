"""Why models did not load, from Triton's log. Faults of a config appear nowhere else."""

import json
import re
from collections.abc import Iterator

# A model's name, and its version or "" where the fault is the whole model's.
Key = tuple[str, str]

_ERROR_LINE = re.compile(r"(?:E\d{4} \S+ +\d+|\[libprotobuf ERROR) \S+\] (.*)")
# Triton logs these just before the line that names the model, which alone says little.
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
    """The latest reason that the log gives for each model or version."""
    found = {}
    detail = ""
    for message in _errors(log):
        if match := _DETAIL.match(message):
            detail = match["syntax"] or match["version"]
            continue
        for pattern in _FAILURES:
            if match := pattern.match(message):
                key = match["name"], match.groupdict().get("version", "")
                found[key] = f"{match['reason']}: {detail}" if detail else match["reason"]
        detail = ""
    return found


def _errors(log: str) -> Iterator[str]:
    """Each error's message. Recent releases write them as JSON strings."""
    for match in _ERROR_LINE.finditer(log):
        try:
            yield str(json.loads(match[1]))
        except ValueError:
            yield match[1]
