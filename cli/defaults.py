"""Defaults from `[tool.triton-parity]` in the user's pyproject.toml."""

import difflib
import re
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import typer

from triton_parity.cli import options as shared_options
from triton_parity.core import InputError, files
from triton_parity.core.errors import suggest

TABLE = "triton-parity"
_PATHS = {
    "repo",
    "data",
    "labels",
    "weights",
    "ca-cert",
    "client-cert",
    "client-key",
    "timing-cache",
}
# Each of these excludes the others, so a more specific one overrides them all.
_PLACES = {"url", "start-server", "local"}


def is_from_file(context: typer.Context, parameter: str) -> bool:
    """Whether a command's parameter has its value from pyproject.toml."""
    source = context.get_parameter_source(parameter)
    return source is not None and source.name == "DEFAULT_MAP"


def _read() -> tuple[Path, dict[str, Any]]:
    """Return the nearest pyproject.toml, and this tool's settings in it."""
    for folder in (Path.cwd(), *Path.cwd().parents):
        if (path := folder / "pyproject.toml").is_file():
            text = files.read_text(path, "project file", 4 * files.MIB)
            try:
                document = tomllib.loads(text)
            except (tomllib.TOMLDecodeError, RecursionError) as error:
                if re.search("triton.?parity", text, re.IGNORECASE):
                    raise InputError(f"{path} is not valid TOML: {error}.") from None
                return path, {}  # A fault in other tools' settings does not stop this one.
            return path, _own_settings(document, path)
    return Path(), {}


def _own_settings(document: dict[str, Any], path: Path) -> dict[str, Any]:
    """Join the tables that have this tool's name, and refuse one that was meant to have it."""
    settings: dict[str, Any] = {}
    for place, table in _outer_tables(document):
        name = re.sub(r"[-_. ]+", "-", place[-1].lower())
        if place[:-1] == ("tool",) and name == TABLE:
            if not isinstance(table, dict):
                raise InputError(f"In {path}, tool.{place[-1]} is not a table.")
            _merge(settings, table, path)
        elif isinstance(table, dict) and difflib.get_close_matches(name, [TABLE], cutoff=0.9):
            raise InputError(
                f"{path} has the table [{'.'.join(place)}], whose settings would be ignored.",
                f"Name it [tool.{TABLE}].",
            )
    return settings


def _outer_tables(document: dict[str, Any]) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Yield the top-level entries, and those under `tool` or a misspelling of it."""
    for key, value in document.items():
        yield (key,), value
        if key.lower() in ("tool", "tools") and isinstance(value, dict):
            for name, table in value.items():
                yield (key, name), table


def _merge(settings: dict[str, Any], table: dict[str, Any], path: Path) -> None:
    """Add a table's keys, with `-` for `_`. A key that is already there must agree."""
    for written, value in table.items():
        key = written.replace("_", "-")
        earlier = settings.setdefault(key, value)
        if _can_join(earlier, value):
            settings[key] = earlier | value
        elif earlier != value:
            raise InputError(
                f"In {path}, tool.{TABLE} sets '{key}' twice: to {earlier!r} and to {value!r}.",
                "Keep one. '-' and '_' mean the same in these names.",
            )


def _can_join(one: Any, other: Any) -> bool:
    """Whether both are tables, and agree on the keys that they share."""
    if not (isinstance(one, dict) and isinstance(other, dict)):
        return False
    return all(one[key] == other[key] for key in one.keys() & other.keys())


def _commands(node: Any) -> Iterator[Any]:
    for child in getattr(node, "commands", {}).values():
        yield from _commands(child) if hasattr(child, "commands") else [child]


def _options(command: Any) -> dict[str, Any]:
    return {
        flag[2:]: each for each in command.params for flag in each.opts if flag.startswith("--")
    }


def default_map(root: Any, everything: Any, arguments: list[str]) -> dict[str, Any]:
    """Return the defaults of each command under `root`, for a run with these `arguments`.

    A key holds for every command that has that option, and a sub-table for one command.
    """
    shared_options.refuse_empty(arguments)
    path, table = _read()
    known = {command.name: _options(command) for command in _commands(everything)}
    shared: dict[str, Any] = {}
    own: dict[str, dict[str, Any]] = {}
    for key, value in table.items():
        if key in known and isinstance(value, dict):
            _merge(own.setdefault(key, {}), value, path)
        else:
            shared[key] = value
    _check(shared, sorted({flag for options in known.values() for flag in options}), path)
    for name, settings in own.items():
        _check(settings, sorted(known[name]), path)
    typed = {word[2:].partition("=")[0] for word in arguments if word.startswith("--")}

    def build(node: Any) -> dict[str, Any]:
        if hasattr(node, "commands"):
            return {name: build(child) for name, child in node.commands.items()}
        options, specific = _options(node), own.get(node.name, {})
        values = shared
        if any(specific.get(key) for key in _PLACES):
            values = _without_places(values)
        values = values | specific
        if typed & _PLACES:
            values = _without_places(values)
        return {
            options[key].name: _value(key, value, options[key], path.parent)
            for key, value in values.items()
            if key in options
        }

    return build(root)


def _without_places(settings: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if key not in _PLACES}


def _check(settings: dict[str, Any], allowed: list[str], path: Path) -> None:
    for key, value in settings.items():
        if key not in allowed:
            raise InputError(
                f"In {path}, tool.{TABLE} sets '{key}', which is no option.", suggest(key, allowed)
            )
        if key in _PATHS and not str(value).strip():
            raise InputError(
                f"In {path}, tool.{TABLE} sets '{key}' to an empty path.",
                "Give the path, or remove the line.",
            )


def _value(key: str, value: Any, option: Any, base: Path) -> Any:
    def text(item: Any) -> str:
        return ",".join(map(str, item)) if isinstance(item, list) else str(item)

    if isinstance(value, dict):
        between = ": " if key == "header" else "="
        value = [
            f"{name}{between}{item!r}" if key == "arg" else f"{name}{between}{item}"
            for name, item in value.items()
        ]
    if option.multiple:
        one = not isinstance(value, list) or all(isinstance(item, int | float) for item in value)
        return [text(value)] if one and value != [] else list(map(text, value))
    if key in _PATHS and value != "cifar10" and base != Path.cwd():
        return str(base / files.as_path(text(value), key))
    return value if isinstance(value, bool) else text(value)
