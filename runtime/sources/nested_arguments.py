"""Tuple, list and dict arguments of forward(), whose items are served as inputs of their own.

An input named `state.0` is item 0 of the argument `state`.
"""

import dataclasses
import inspect
import keyword
import re
import typing
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from triton_parity.core.errors import InputError, listing
from triton_parity.core.triton import libtorch_rules


def served_name(name: str) -> str:
    """Return the name as an identifier: the backend matches inputs to arguments by name."""
    return name.replace(".", "_")


def argument_of(name: str) -> str:
    return name.partition(".")[0]


def check_names(names: Sequence[str]) -> None:
    """Raise InputError unless the names are valid, distinct, and form complete arguments."""
    served = [served_name(name) for name in names]
    in_order = libtorch_rules.indexes(served) in (None, [*range(len(names))])
    if len(set(served)) < len(names) or not in_order:
        problem = "are repeated, or their __N endings are out of order"
        raise InputError(f"The input names {listing(names)} {problem}.")
    for name in names:
        well_formed = re.fullmatch(r"[A-Za-z_]\w*(\.\w+)*", name, re.ASCII)
        if not well_formed or keyword.iskeyword(name) or name == "self":
            hint = "Use a Python identifier, or NAME.0 for an item of a tuple or list."
            raise InputError(f"{name!r} cannot name an input.", hint)
        if any(other.startswith(f"{name}.") for other in names):
            raise InputError(f"'{name}' is given both as a tensor and by its items.", "Keep one.")
    assemble(dict.fromkeys(names), {}, tuple)  # Raises if numbered items have a gap.


def annotations(model: Any) -> dict[str, Any]:
    """Return the declared types of forward()'s arguments, or {} if they cannot be read."""
    with suppress(Exception):  # An annotation can be any expression.
        if inspect.ismethod(model.forward):
            return typing.get_type_hints(model.forward)
    return {}


def assemble(values: Mapping[str, Any], types: Mapping[str, Any], sequence: type) -> dict[str, Any]:
    """Group dotted inputs into arguments: a declared record class, a `sequence`, or a dict."""
    tree: dict[str, Any] = {}
    for name, value in values.items():
        *parents, last = name.split(".")
        branch = tree
        for key in parents:
            branch = branch.setdefault(key, {})
        branch[last] = value
    return {name: _pack(name, items, types.get(name), sequence) for name, items in tree.items()}


def _pack(name: str, items: Any, declared: Any, sequence: type) -> Any:
    if not isinstance(items, dict):
        return items
    packed = {key: _pack(f"{name}.{key}", item, None, sequence) for key, item in items.items()}
    record = _record_class(declared)
    if not any(key.isdecimal() for key in packed):
        return record(**packed) if record else packed
    numbers = [str(index) for index in range(len(packed))]
    if set(packed) != set(numbers):
        hint = f"Number them from 0, without gaps: {name}.0, {name}.1 and so on."
        raise InputError(f"The items of '{name}' are {listing(packed)}.", hint)
    ordered = [packed[number] for number in numbers]
    return record(*ordered) if record else sequence(ordered)


def _record_class(declared: Any) -> Any:
    """Return the dataclass or named tuple `A` for the type `A` or `A | None`, and else None."""
    members = typing.get_args(declared)
    for kind in members if type(None) in members else [declared]:
        if isinstance(kind, type) and (dataclasses.is_dataclass(kind) or hasattr(kind, "_fields")):
            return kind
    return None
