"""Defaults from `[tool.triton-parity]` in the user's pyproject.toml."""

import difflib
import re
import tomllib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import typer

from triton_parity.core import InputError, files
from triton_parity.core.errors import suggest

Settings = dict[str, Any]
TABLE = "triton-parity"
_TLS_FILES = {"ca-cert", "client-cert", "client-key"}
_PATHS = {"repo", "data", "labels", "weights", "timing-cache", *_TLS_FILES}
# These options exclude each other, so setting one drops all three from a more general table.
_LOCATIONS = {"url", "start-server", "local"}


def is_from_file(context: typer.Context, parameter: str) -> bool:
    source = context.get_parameter_source(parameter)
    return source is not None and source.name == "DEFAULT_MAP"


def _read() -> tuple[Path, Settings]:
    """Return the nearest pyproject.toml, and this tool's settings in it."""
    for folder in (Path.cwd(), *Path.cwd().parents):
        if (path := folder / "pyproject.toml").is_file():
            text = files.read_text(path, "project file", 4 * files.MIB)
            try:
                document = tomllib.loads(text)
            except (tomllib.TOMLDecodeError, RecursionError) as error:
                if re.search("triton.?parity", text, re.IGNORECASE):
                    raise InputError(f"{path} is not valid TOML: {error}.") from None
                return path, {}  # The syntax error is in another tool's settings.
            return path, _own_settings(document, path)
    return Path(), {}


def _own_settings(document: dict[str, Any], path: Path) -> Settings:
    """Merge this tool's tables, in any spelling. Raise for a misspelt or misplaced table."""
    settings: Settings = {}
    for keys, table in _outer_tables(document):
        name = re.sub(r"[-_. ]+", "-", keys[-1].lower())
        if keys[:-1] == ("tool",) and name == TABLE:
            if not isinstance(table, dict):
                raise InputError(f"In {path}, tool.{keys[-1]} is not a table.")
            _merge(settings, table, path)
        elif isinstance(table, dict) and difflib.get_close_matches(name, [TABLE], cutoff=0.9):
            raise InputError(
                f"{path} has the table [{'.'.join(keys)}], whose settings would be ignored.",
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


def _merge(settings: Settings, table: Settings, path: Path) -> None:
    """Add a table to `settings`, reading `_` as `-`. Raise if a key gets two values."""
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


def _can_join(first: Any, second: Any) -> bool:
    """Return whether both values are tables that agree on the keys that they share."""
    if not (isinstance(first, dict) and isinstance(second, dict)):
        return False
    return all(first[key] == second[key] for key in first.keys() & second.keys())


def _leaf_commands(node: Any) -> Iterator[Any]:
    for child in getattr(node, "commands", {}).values():
        yield from _leaf_commands(child) if hasattr(child, "commands") else [child]


def _options(command: Any) -> dict[str, Any]:
    """Return a command's options by their long flags, without the dashes."""
    return {
        flag[2:]: each for each in command.params for flag in each.opts if flag.startswith("--")
    }


def default_map(root: Any, all_commands: Any, arguments: Sequence[str]) -> dict[str, Any]:
    """Return the defaults of each command under `root`, for a run with these `arguments`.

    A plain key applies to every command that has that option, and a sub-table to one command.
    """
    path, table = _read()
    shared, by_command = _split_by_command(table, all_commands, path)
    typed_flags = {word[2:].partition("=")[0] for word in arguments if word.startswith("--")}

    def build(node: Any) -> dict[str, Any]:
        if hasattr(node, "commands"):
            return {name: build(child) for name, child in node.commands.items()}
        options, specific = _options(node), by_command.get(node.name, {})
        sets_location = any(specific.get(key) for key in _LOCATIONS)
        values = (_without_location(shared) if sets_location else shared) | specific
        if typed_flags & _LOCATIONS:
            values = _without_location(values)
        return {
            options[key].name: _as_argument(key, value, options[key], path.parent)
            for key, value in values.items()
            if key in options
        }

    return build(root)


def _split_by_command(
    table: Settings, root: Any, path: Path
) -> tuple[Settings, dict[str, Settings]]:
    """Return the settings that all commands share, and each command's own. Check their keys."""
    known = {command.name: _options(command) for command in _leaf_commands(root)}
    shared: Settings = {}
    by_command: dict[str, Settings] = {}
    for key, value in table.items():
        if key in known and isinstance(value, dict):
            _merge(by_command.setdefault(key, {}), value, path)
        else:
            shared[key] = value
    _check_keys(shared, sorted({flag for options in known.values() for flag in options}), path)
    for name, settings in by_command.items():
        _check_keys(settings, sorted(known[name]), path)
    return shared, by_command


def _without_location(settings: Settings) -> Settings:
    return {key: value for key, value in settings.items() if key not in _LOCATIONS}


def _check_keys(settings: Settings, allowed: list[str], path: Path) -> None:
    for key, value in settings.items():
        if key not in allowed:
            raise InputError(
                f"In {path}, tool.{TABLE} sets '{key}', which is not an option.",
                suggest(key, allowed),
            )
        if key in _PATHS and not str(value).strip():
            raise InputError(
                f"In {path}, tool.{TABLE} sets '{key}' to an empty path.",
                "Give the path, or remove the line.",
            )


def _as_argument(key: str, value: Any, option: Any, project: Path) -> Any:
    """Convert a TOML value to its command-line form. Paths are relative to `project`."""
    if isinstance(value, dict):
        form = {"header": "{}: {}", "arg": "{}={!r}"}.get(key, "{}={}")
        value = [form.format(name, item) for name, item in value.items()]
    if option.multiple:
        # A list of numbers, such as a shape, is one value of a repeatable option.
        is_single = not isinstance(value, list) or all(isinstance(n, int | float) for n in value)
        return [_as_text(value)] if is_single and value != [] else list(map(_as_text, value))
    if key in _PATHS and value != "cifar10" and project != Path.cwd():
        return str(project / files.as_path(_as_text(value), key))
    return value if isinstance(value, bool) else _as_text(value)


def _as_text(value: Any) -> str:
    return ",".join(map(str, value)) if isinstance(value, list) else str(value)
