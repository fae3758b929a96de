"""Defaults from `[tool.triton-parity]` in the user's pyproject.toml."""

import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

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
# Each of these excludes the others, so one on the command line overrides them all.
_PLACES = ("url", "start-server", "local")


def _read() -> tuple[Path, dict[str, Any]]:
    for folder in (Path.cwd(), *Path.cwd().parents):
        if (path := folder / "pyproject.toml").is_file():
            text = files.read_text(path, "project file", 4 * files.MIB)
            try:
                found = tomllib.loads(text)["tool"][TABLE] if TABLE in text else {}
            except (KeyError, TypeError):
                found = {}
            except (tomllib.TOMLDecodeError, RecursionError) as error:
                raise InputError(f"{path} is not valid TOML: {error}.") from None
            if not isinstance(found, dict):
                raise InputError(f"In {path}, tool.{TABLE} is not a table.")
            return path, found
    return Path(), {}


def _commands(node: Any) -> Iterator[Any]:
    for child in getattr(node, "commands", {}).values():
        yield from _commands(child) if hasattr(child, "commands") else [child]


def _options(command: Any) -> dict[str, Any]:
    return {
        flag[2:]: each for each in command.params for flag in each.opts if flag.startswith("--")
    }


def default_map(root: Any, everything: Any, arguments: list[str]) -> dict[str, Any]:
    """A key holds for every command that has that option, and a sub-table for one command."""
    path, table = _read()
    table = {key.replace("_", "-"): value for key, value in table.items()}
    known = {command.name: _options(command) for command in _commands(everything)}
    shared = {key: v for key, v in table.items() if not (key in known and isinstance(v, dict))}
    own = {
        name: {k.replace("_", "-"): v for k, v in table[name].items()}
        for name in table.keys() - shared.keys()
    }
    every = sorted({flag for options in known.values() for flag in options})
    for keys, allowed in ((shared, every), *((own[name], sorted(known[name])) for name in own)):
        for key in keys.keys() - set(allowed):
            raise InputError(
                f"In {path}, tool.{TABLE} sets '{key}', which is no option.", suggest(key, allowed)
            )
    typed = {word[2:].partition("=")[0] for word in arguments if word.startswith("--")}

    def build(node: Any) -> dict[str, Any]:
        if hasattr(node, "commands"):
            return {name: build(child) for name, child in node.commands.items()}
        options, values = _options(node), shared | own.get(node.name, {})
        return {
            options[key].name: _value(key, value, options[key], path.parent)
            for key, value in values.items()
            if key in options and not (key in _PLACES and typed & set(_PLACES))
        }

    return build(root)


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
        return str(base / Path(text(value)).expanduser())
    return value if isinstance(value, bool) else text(value)
