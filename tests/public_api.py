"""Describe the public Python API, and find what breaks a pinned description of it.

An entry's key is the path by which a user reaches it, such as `validate.compare.candidates.checks`.
Each step after the exported name is an attribute of the class that the annotations give for the
step before. No key holds a module path or the name of an internal class, so both may change.

An entry may hold:
    parameters: `[name, kind, position, default]` for each. A keyword-only parameter has no
        position, and a required one has no default. A class's constructor is described only if the
        class is exported.
    attributes: The public fields, properties and methods of the class that the path leads to.
    members: An enum's names and values.
"""

import ast
import enum
import functools
import importlib
import inspect
import json
import sys
import textwrap
import typing
from collections import deque
from dataclasses import dataclass
from pathlib import PurePath

PACKAGES = ("core", "convert", "validate", "serve", "deploy")
# Python calls these itself, so they are pinned without their parameters.
SPECIAL_METHODS = {"__enter__", "__exit__", "__getitem__", "__iter__", "__len__"}
NOT_PLAIN = "<object>"
POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
VARIADIC = ("VAR_POSITIONAL", "VAR_KEYWORD")


@dataclass(frozen=True)
class Node:
    """One step of a path: what can be called there, and the classes of the value that it gives."""

    function: object = None
    classes: tuple[type, ...] = ()
    is_method: bool = False


def exported():
    """Return every public object, by a name such as `convert.trace`."""
    objects = {}
    for package in PACKAGES:
        module = importlib.import_module(f"triton_parity.{package}")
        objects |= {f"{package}.{name}": getattr(module, name) for name in module.__all__}
    return objects


def describe(objects):
    """Return an entry for each of `objects`, and for everything that can be reached from them."""
    entries, expanded = {}, set()
    queue = deque((path, _exported_node(value)) for path, value in objects.items())
    while queue:
        path, node = queue.popleft()
        entry = _entry(node)
        if entry:
            entries[path] = entry
        # Many paths lead to the same class. Its methods are described under the shortest one.
        if not expanded.issuperset(node.classes):
            expanded.update(node.classes)
            names = [name for name in entry["attributes"] if name not in SPECIAL_METHODS]
            queue.extend((f"{path}.{name}", _step(node, name)) for name in names)
    return dict(sorted(entries.items()))


def to_json(entries):
    """Return JSON with one line for each entry."""
    lines = [f"  {json.dumps(path)}: {json.dumps(entry)}" for path, entry in entries.items()]
    return "{\n" + ",\n".join(lines) + "\n}"


def breaks(pinned, objects):
    """Return a line for each way in which code written for `pinned` could fail on `objects`."""
    problems = []
    for path, expected in pinned.items():
        node = _resolve(path, objects)
        changes = _entry_breaks(expected, _entry(node)) if node else ["is gone"]
        problems += [f"{path}: {change}" for change in changes]
    return problems


def parameters(function, is_method=False):
    """Return `[name, kind, position, default]` for each parameter that a caller passes."""
    listed = list(inspect.signature(function).parameters.values())
    if is_method:
        listed = listed[1:]
    return [
        [
            each.name,
            each.kind.name,
            position if each.kind in POSITIONAL else None,
            None if each.default is each.empty else _default_text(each.default),
        ]
        for position, each in enumerate(listed)
    ]


def has_constructor(cls):
    """Say whether users call the class with arguments that this project defines."""
    if issubclass(cls, enum.Enum) or typing.Protocol in cls.__bases__:
        return False
    try:
        inspect.signature(cls)
    except ValueError:
        return False
    return True


def _entry_breaks(expected, actual):
    for name in expected.get("attributes", ()):
        if name not in actual.get("attributes", ()):
            yield f"attribute '{name}' is gone"
    for name, value in expected.get("members", {}).items():
        if actual.get("members", {}).get(name) != value:
            yield f"member {name} = {value} is gone"
    if "parameters" in expected and "parameters" not in actual:
        yield "can no longer be called"
    elif "parameters" in expected:
        yield from _parameter_breaks(expected["parameters"], actual["parameters"])


def _parameter_breaks(expected, actual):
    remaining = {name: rest for name, *rest in actual}
    for name, kind, position, default in expected:
        if name not in remaining:
            yield f"parameter '{name}' is gone"
            continue
        new_kind, new_position, new_default = remaining.pop(name)
        if new_kind != kind:
            yield f"parameter '{name}' was {kind}, and is {new_kind}"
        elif new_position != position:
            yield f"parameter '{name}' moved from position {position} to {new_position}"
        if default is not None and new_default != default:
            yield f"the default of '{name}' was {default}, and is {new_default or 'gone'}"
    for name, (kind, _, default) in remaining.items():
        if default is None and kind not in VARIADIC:
            yield f"new parameter '{name}' has no default"


def _default_text(value):
    if isinstance(value, enum.Enum):
        return _default_text(value.value)
    if isinstance(value, PurePath):
        return f"Path({value.as_posix()!r})"
    return repr(value) if _is_plain(value) else NOT_PLAIN


def _is_plain(value):
    if isinstance(value, tuple):
        return all(map(_is_plain, value))
    return value is None or isinstance(value, int | float | str | bytes)


def _entry(node):
    entry = {}
    if node.function:
        entry["parameters"] = parameters(node.function, node.is_method)
    if node.classes:
        entry["attributes"] = sorted({name for cls in node.classes for name in _attributes(cls)})
    for cls in node.classes:
        if issubclass(cls, enum.Enum):
            entry["members"] = {name: repr(each.value) for name, each in cls.__members__.items()}
    return entry


def _resolve(path, objects):
    package, name, *steps = path.split(".")
    if f"{package}.{name}" not in objects:
        return None
    node = _exported_node(objects[f"{package}.{name}"])
    for step in steps:
        if not any(step in _attributes(cls) for cls in node.classes):
            return None
        node = _step(node, step)
    return node


def _exported_node(value):
    if inspect.isclass(value):
        return Node(function=value if has_constructor(value) else None, classes=(value,))
    return Node(function=value, classes=_returned_classes(value))


def _step(node, name):
    """Return the node for the attribute `name` of the value that `node` gives."""
    cls = next(each for each in node.classes if name in _attributes(each))
    member = inspect.getattr_static(cls, name, None)
    if isinstance(member, property):
        return Node(classes=_returned_classes(member.fget))
    if isinstance(member, functools.cached_property):
        return Node(classes=_returned_classes(member.func))
    for base in _own_bases(cls):
        if annotation := inspect.get_annotations(base).get(name):
            return Node(classes=_classes_in(annotation, base.__module__))
    if isinstance(member, staticmethod | classmethod) or inspect.isfunction(member):
        function = getattr(cls, name)
        return Node(function, _returned_classes(function), is_method=inspect.isfunction(member))
    return Node()


@functools.cache
def _attributes(cls):
    names = set()
    for base in _own_bases(cls):
        names |= {*vars(base), *inspect.get_annotations(base), *_assigned_to_self(base)}
    special = {"__call__", *SPECIAL_METHODS}
    return {name for name in names if not name.startswith("_") or name in special}


def _assigned_to_self(cls):
    for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(cls)))):
        match node:
            case ast.Attribute(value=ast.Name("self"), ctx=ast.Store()):
                yield node.attr


def _own_bases(cls):
    """Return the class and its bases, without those of other projects."""
    project = _project(cls.__module__)
    return [base for base in cls.__mro__ if _project(base.__module__) == project]


def _project(module_name):
    return module_name.partition(".")[0]


def _returned_classes(function):
    function = inspect.unwrap(function)
    return _classes_in(inspect.get_annotations(function).get("return"), function.__module__)


def _classes_in(annotation, module_name):
    """Return this project's classes in an annotation, such as `Check` in `list[Check] | None`."""
    if isinstance(annotation, typing.ForwardRef):
        annotation = annotation.__forward_arg__
    if isinstance(annotation, str):
        parts = _names_in(annotation, module_name)
    elif typing.get_origin(annotation) is typing.Literal:
        parts = ()
    elif typing.get_origin(annotation):
        parts = typing.get_args(annotation)
    elif inspect.isclass(annotation) and _project(annotation.__module__) == _project(module_name):
        return (annotation,)
    else:
        parts = ()
    return tuple(dict.fromkeys(cls for part in parts for cls in _classes_in(part, module_name)))


def _names_in(text, module_name):
    """Yield the value of each name in a quoted annotation, without importing other projects."""
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.Name | ast.Attribute):
            try:
                yield eval(ast.unparse(node), _namespace(module_name))
            except (NameError, AttributeError):
                continue


@functools.cache
def _namespace(module_name):
    """Return a module's names, with those of this project that it imports only for type checks."""
    module = sys.modules[module_name]
    names = dict(vars(module))
    for block in ast.parse(inspect.getsource(module)).body:
        if isinstance(block, ast.If) and ast.unparse(block.test).endswith("TYPE_CHECKING"):
            for line in block.body:
                if ast.unparse(line).startswith(f"from {_project(module_name)}"):
                    exec(ast.unparse(line), names)
    return names
