"""Defaults from `[tool.triton-parity]` in the user's pyproject.toml."""

import difflib
import os
import re
import tomllib
from collections.abc import Collection, Iterator, Sequence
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
# The paths that `check` writes to. It runs from the file's folder, so these are relative to it too.
_CHECK_OUTPUTS = {"json", "junit", "markdown", "html", "save-worst-in"}
# These describe the project's models, and only `check` reads them.
_MODEL_KEYS = ("models", "variants")
# Here `force` only repeats a build. Anywhere else it overrides a verdict, so it has to be typed.
_MAY_SET_FORCE = "trt"


def is_from_file(context: typer.Context, parameter: str) -> bool:
    source = context.get_parameter_source(parameter)
    return source is not None and source.name == "DEFAULT_MAP"


def is_given(context: typer.Context, parameter: str) -> bool:
    """Return whether the command line, a variable or the file sets a parameter."""
    source = context.get_parameter_source(parameter)
    return source is not None and source.name != "DEFAULT"


def read() -> tuple[Path, Settings]:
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
            merge(settings, table, path)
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


def merge(settings: Settings, table: Settings, path: Path, name: str = TABLE) -> None:
    """Add a table to `settings`, reading `_` as `-`. Raise if a key gets two values."""
    for written, value in table.items():
        key = written.replace("_", "-")
        earlier = settings.setdefault(key, value)
        if _can_join(earlier, value):
            settings[key] = earlier | value
        elif earlier != value:
            raise InputError(
                f"In {path}, tool.{name} sets '{key}' twice: to {earlier!r} and to {value!r}.",
                "Keep one. '-' and '_' mean the same in these names.",
            )


def _can_join(first: Any, second: Any) -> bool:
    """Return whether both values are tables that agree on the keys that they share."""
    if not (isinstance(first, dict) and isinstance(second, dict)):
        return False
    return all(first[key] == second[key] for key in first.keys() & second.keys())


def leaf_commands(node: Any) -> Iterator[Any]:
    for child in getattr(node, "commands", {}).values():
        yield from leaf_commands(child) if hasattr(child, "commands") else [child]


def options_of(command: Any) -> dict[str, Any]:
    """Return a command's options by their long flags, without the dashes."""
    return {
        flag[2:]: each for each in command.params for flag in each.opts if flag.startswith("--")
    }


def default_map(root: Any, all_commands: Any, arguments: Sequence[str]) -> dict[str, Any]:
    """Return the defaults of each command under `root`, for a run with these `arguments`.

    A plain key applies to every command that has that option, and a sub-table to one command.
    """
    path, table = read()
    shared, by_command = split_by_command(table, all_commands, path)
    typed_flags = {word[2:].partition("=")[0] for word in arguments if word.startswith("--")}

    def build(node: Any) -> dict[str, Any]:
        if hasattr(node, "commands"):
            return {name: build(child) for name, child in node.commands.items()}
        options, specific = options_of(node), by_command.get(node.name, {})
        sets_location = any(specific.get(key) for key in _LOCATIONS)
        values = (_without_location(shared) if sets_location else shared) | specific
        if typed_flags & _LOCATIONS:
            values = _without_location(values)
        if node.name != _MAY_SET_FORCE:
            values.pop("force", None)
        if node.name == "trace" and "output" not in specific:
            values.pop("output", None)  # For every other command, that is a file to write.
        # A tokenizer that is no folder is a hub model's id.
        if "tokenizer" in values and (path.parent / str(values["tokenizer"])).is_dir():
            values["tokenizer"] = os.path.relpath(path.parent / str(values["tokenizer"]))
        paths = _PATHS | _CHECK_OUTPUTS if node.name == "check" else _PATHS
        folders = dict.fromkeys(paths, path.parent)
        return {
            options[key].name: as_argument(value, key, options[key], folders.get(key))
            for key, value in values.items()
            if key in options
        }

    return build(root)


def split_by_command(
    table: Settings, root: Any, path: Path
) -> tuple[Settings, dict[str, Settings]]:
    """Return the settings that all commands share, and each command's own. Check their keys."""
    known = {command.name: options_of(command) for command in leaf_commands(root)}
    shared: Settings = {}
    by_command: dict[str, Settings] = {}
    for key, value in table.items():
        if key in known and isinstance(value, dict):
            merge(by_command.setdefault(key, {}), value, path)
        elif key not in _MODEL_KEYS:
            shared[key] = value
    flags = {flag for options in known.values() for flag in options}
    check_keys(shared, [*flags, *_MODEL_KEYS], path)
    for name, settings in by_command.items():
        if "force" in settings and name != _MAY_SET_FORCE:
            raise InputError(
                f"In {path}, tool.{TABLE}.{name} sets 'force', which cannot be a default.",
                "Remove the line. To override a verdict, type --force each time.",
            )
        check_keys(settings, known[name], path, f"{TABLE}.{name}")
    return shared, by_command


def _without_location(settings: Settings) -> Settings:
    return {key: value for key, value in settings.items() if key not in _LOCATIONS}


def check_keys(
    settings: Settings, allowed: Collection[str], path: Path, table: str = TABLE
) -> None:
    for key, value in settings.items():
        if key not in allowed:
            raise InputError(
                f"In {path}, tool.{table} sets '{key}', which is not an option.",
                suggest(key, sorted(allowed)),
            )
        if key in _PATHS and not str(value).strip():
            raise InputError(
                f"In {path}, tool.{table} sets '{key}' to an empty path.",
                "Give the path, or remove the line.",
            )


def as_argument(value: Any, key: str, option: Any, folder: Path | None = None) -> Any:
    """Convert a TOML value to its command-line form. With `folder`, it is a path from there."""
    if isinstance(value, dict):
        form = {"header": "{}: {}", "arg": "{}={!r}"}.get(key, "{}={}")
        value = [form.format(name, item) for name, item in value.items()]
    if option.multiple:
        # A list of numbers, such as a shape, is one value of a repeatable option.
        is_single = not isinstance(value, list) or all(isinstance(n, int | float) for n in value)
        return [_as_text(value)] if is_single and value != [] else list(map(_as_text, value))
    is_path = value != "cifar10" and not re.match(r"[A-Za-z][\w+.-]*://", _as_text(value))
    if folder and folder != Path.cwd() and is_path:
        return str(folder / files.as_path(_as_text(value), key))
    return value if isinstance(value, bool) else _as_text(value)


def _as_text(value: Any) -> str:
    return ",".join(map(str, value)) if isinstance(value, list) else str(value)
