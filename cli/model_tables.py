"""Reading `[tool.triton-parity.models.NAME]` in pyproject.toml.

A model's keys are the flags of the commands that `check` stands for, and those commands' own
parsers read the values. Paths are left as written, so they are relative to the file's folder.
"""

import dataclasses
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import typer

from triton_parity.cli import defaults, options
from triton_parity.cli.convert import parse_arguments
from triton_parity.cli.defaults import TABLE, Settings
from triton_parity.cli.options import DataFlags, PreprocessingFlags, ServingFlags
from triton_parity.convert import EngineOptions, ModelSpec, VariantSpec
from triton_parity.convert.capture import input_shapes
from triton_parity.convert.ci.spec import VARIANT_KINDS, require_distinct_names
from triton_parity.core import InputError
from triton_parity.core.errors import suggest
from triton_parity.validate import Policy

T = TypeVar("T")


def _keys_of(flags: Any) -> set[str]:
    return {field.name.replace("_", "-") for field in dataclasses.fields(flags)}


_SERVING = _keys_of(ServingFlags)
_POLICY = {"precision", "tolerance", "output-kind", "min-top1", "require-data"}
# The manifest states these, so the comparison need not be told.
_IN_MANIFEST = _keys_of(PreprocessingFlags) | {"labels", "tokenizer"}
_TRACE = {
    "weights", "input-shape", "max-batch-size", "embed-preprocessing", "arg", "weights-key",
    "ignore-weights", "pretrained", "trust-pickle", "edited-config", "export", "submodule",
    "output",
}  # fmt: skip
# The options that a model's table may set, for each command.
_KEYS = {
    "trace": _TRACE | _IN_MANIFEST | _SERVING,
    "compare": _POLICY | _keys_of(DataFlags) | {"eager", "trust-pickle"},
    "fp16": _SERVING | {"keep-fp32"},
    "trt": _SERVING | _keys_of(EngineOptions) | {"timing-cache"},
    "freeze": _SERVING,
    "onnx": _SERVING | {"keep-fp32", "precision"},
    "int8": _SERVING | {"keep-fp32", "target", "data"},
    "aoti": _SERVING | {"keep-fp32", "precision"},
}
_OWN_KEYS = ("source", "variants", "depends-on")
_EXAMPLE = f"""For example:
  [tool.{TABLE}.models.resnet]
  source = "model.py:Net"
  weights = "weights.pt"
  input-shape = [3, 224, 224]
  data = "validation/"
  variants = ["fp16"]"""


def read(root: Any) -> tuple[Path, list[ModelSpec]]:
    """Return the nearest pyproject.toml and its models. `root` is the command that holds all."""
    path, settings = defaults.read()
    reader = _Reader(root, path, settings)
    tables = settings.get("models")
    if not tables or not isinstance(tables, dict):
        problem = f"{path} has no table" if path.name else "No pyproject.toml here or above has a"
        raise InputError(f"{problem} [tool.{TABLE}.models.NAME].", _EXAMPLE)
    models = [reader.model(name, table) for name, table in tables.items()]
    require_distinct_names(models)
    return path, models


class _Reader:
    def __init__(self, root: Any, path: Path, settings: Settings) -> None:
        self._path = path
        self._commands = {each.name: each for each in defaults.leaf_commands(root)}
        self._shared, self._by_command = defaults.split_by_command(settings, root, path)
        self._shared_variants = settings.get("variants", [])

    def model(self, name: str, written: object) -> ModelSpec:
        where = f"{TABLE}.models.{name}"
        own = self._table(written, where, {*_OWN_KEYS, *_KEYS}.union(*_KEYS.values()))
        for command in own.keys() & _KEYS.keys():
            own[command] = self._table(own[command], f"{where}.{command}", _KEYS[command])
        tracing = self._settings("trace", own, {"output"})  # A shared `output` is a file to write.
        comparing = self._settings("compare", own)
        for key in _IN_MANIFEST & tracing.keys():
            if comparing.get(key) == tracing[key]:
                del comparing[key]
        listed = self._variant_tables(own.get("variants", self._shared_variants), where)
        variants = [self._variant(each, own, f"{where}.variants") for each in listed]

        with self._naming(where):
            for kind in own.keys() & set(VARIANT_KINDS) - {each.kind for each in variants}:
                message = f"It has settings for '{kind}', and no such variant."
                raise InputError(message, f'Add: variants = ["{kind}"]')
            source = own.get("source")
            if not isinstance(source, str) or not source.strip():
                raise InputError("It needs a 'source', as text.", 'Add: source = "model.py:Net"')
            trace, compare = self._parse("trace", tracing), self._parse("compare", comparing)
            if trace["input_shape"]:
                input_shapes.parse(trace["input_shape"])  # Fail now, before any model's work.
            labels = tracing.get("labels")
            return ModelSpec(
                name=name,
                source=source,
                variants=variants,
                data=compare["data"],
                data_options=_build(DataFlags, compare).options(),
                policy=_policy(compare),
                eager=compare["eager"],
                weights=trace["weights"],
                input_shape=trace["input_shape"] or None,
                max_batch_size=trace["max_batch_size"],
                labels=list(map(str, labels)) if isinstance(labels, list) else trace["labels"],
                preprocessing=_build(PreprocessingFlags, trace).preprocessing(),
                embed_preprocessing=trace["embed_preprocessing"],
                arguments=parse_arguments(trace["arg"]),
                weights_key=trace["weights_key"],
                ignore_weights=tuple(trace["ignore_weights"] or ()),
                pretrained=trace["pretrained"],
                trust_pickle=trace["trust_pickle"] or compare["trust_pickle"],
                serving=_build(ServingFlags, trace).options(),
                edited_config=trace["edited_config"],
                export=trace["export"],
                depends_on=_paths(own.get("depends-on", [])),
                submodule=trace["submodule"],
                outputs=tuple(trace["output"] or ()),
                tokenizer=trace["tokenizer"],
            )

    def _variant_tables(self, written: object, where: str) -> list[Any]:
        """Return a table for each variant, from one kind, a list, or a table of them by name."""
        if isinstance(written, dict) and not isinstance(written.get("kind"), str):
            for name, table in written.items():
                self._require_table(table, f"{where}.variants.{name}")
            return [{"name": name} | table for name, table in written.items()]
        listed = written if isinstance(written, list) else [written]
        return [each if isinstance(each, dict) else {"kind": each} for each in listed]

    def _variant(self, written: Settings, model: Settings, where: str) -> VariantSpec:
        every_key = {"kind", "name"}.union(_POLICY, *(_KEYS[kind] for kind in VARIANT_KINDS))
        own = self._table(written, where, every_key)
        kind, name = own.get("kind", own.get("name")), own.get("name")
        with self._naming(where):
            if kind not in VARIANT_KINDS:
                problem = (
                    f"{kind!r} is no kind of variant." if "kind" in own else "It needs a 'kind'."
                )
                raise InputError(problem, suggest(str(kind), VARIANT_KINDS))
            if unused := own.keys() - {"kind", "name"} - _KEYS[kind] - _POLICY:
                raise InputError(f"A variant of the kind '{kind}' takes no '{min(unused)}'.")
            # Its config starts from the model's, and the model's `precision` is the comparison's.
            inherited = {key: model[key] for key in model.keys() - _SERVING - {"precision"}}
            overridden = _SERVING & {*model, *model.get("trace", ())}
            given = {key: own[key] for key in own.keys() & _KEYS[kind]}
            values = self._parse(kind, self._settings(kind, inherited, overridden) | given)
            own_policy = {key: own[key] for key in own.keys() & _POLICY - given.keys()}
            compare = self._parse("compare", self._settings("compare", model) | own_policy)
            engine = values | {"keep_fp32": ()} if kind == "trt" else {}
            return VariantSpec(
                kind=kind,
                name=None if name is None else str(name),
                keep_fp32=tuple(values.get("keep_fp32") or ()),
                engine_options=_build(EngineOptions, engine),
                timing_cache=values.get("timing_cache"),
                serving=_build(ServingFlags, values).options(),
                policy=_policy(compare),
                precision=values["precision"] if kind in ("onnx", "aoti") else "fp32",
                target=values.get("target", "cpu"),
                calibration=values["data"] if kind == "int8" else None,
            )

    def _require_table(self, written: object, where: str) -> Settings:
        if not isinstance(written, dict):
            raise InputError(f"In {self._path}, tool.{where} is not a table.", _EXAMPLE)
        return written

    def _table(self, written: object, where: str, allowed: set[str]) -> Settings:
        """Return a table with `-` in its keys, after checking them."""
        table: Settings = {}
        defaults.merge(table, self._require_table(written, where), self._path, where)
        with self._naming(where):
            for key in table.keys() - allowed:
                self._explain_misplaced(key)
                if isinstance(table[key], dict) and "source" in table[key]:
                    hint = f'A name with a dot needs quotes: [tool.{TABLE}.models."NAME.{key}"]'
                    raise InputError(f"'{key}' is not an option.", hint)
        defaults.check_keys(table, allowed, self._path, where)
        return table

    def _explain_misplaced(self, key: str) -> None:
        """Raise for a key that is spelt right, but cannot be set for one model."""
        if key in defaults.options_of(self._commands["check"]):
            message = f"'{key}' is a setting of the whole run."
            raise InputError(message, f"Move it to [tool.{TABLE}.check].")
        if key == "name":
            raise InputError("A model takes its name from its table.", "Remove 'name'.")
        if key in ("retrained", "max-drop"):
            raise InputError(
                f"`check` asks whether conversions are the same model, so it takes no '{key}'.",
                "Judge a retrain with: validate compare MODEL:1 MODEL:2 --retrained",
            )

    def _settings(self, command: str, model: Settings, skip: Collection[str] = ()) -> Settings:
        """Return a command's settings for a model. `skip` has shared keys that do not apply."""
        shared = {key: value for key, value in self._shared.items() if key not in skip}
        merged = shared | self._by_command.get(command, {}) | model | model.get(command, {})
        return {key: value for key, value in merged.items() if key in _KEYS[command]}

    def _parse(self, command_name: str, settings: Settings) -> dict[str, Any]:
        """Return the values that a command would get, were these settings its flags."""
        command = self._commands[command_name]
        known, given = defaults.options_of(command), {}
        for key, value in settings.items():
            if isinstance(value, bool) and not known[key].is_flag:
                raise InputError(f"'{key}' takes a value, not true or false.")
            given[known[key].name] = defaults.as_argument(value, key, known[key])
        arguments = ["SOURCE"] if command_name == "trace" else []
        try:
            return dict(command.make_context(command_name, arguments, default_map=given).params)
        except typer.BadParameter as error:
            raise InputError(error.format_message().replace("'--", "'", 1)) from None

    @contextmanager
    def _naming(self, where: str) -> Iterator[None]:
        """Add the file and the table to an error from the block."""
        try:
            yield
        except InputError as error:
            raise InputError(
                f"In {self._path}, tool.{where}: {error.message}", error.hint
            ) from None


def _build(kind: type[T], values: Mapping[str, Any]) -> T:
    """Make a dataclass from those of the values that are its fields."""
    names = (key.replace("-", "_") for key in _keys_of(kind))
    return kind(**{name: values[name] for name in names if name in values})


def _policy(values: Mapping[str, Any]) -> Policy:
    tolerances = {}
    for check, text in options.parse_pairs(values["tolerance"], "'tolerance'").items():
        try:
            tolerances[check] = float(text)
        except ValueError:
            hint = "Write one number, such as 0.05."
            raise InputError(f"Cannot read the tolerance '{text}'.", hint) from None
    return Policy(
        precision=values["precision"],
        tolerances=tolerances,
        output_kinds=options.parse_pairs(values["output_kind"], "'output-kind'"),
        min_top1=values["min_top1"],
        require_data=values["require_data"],
    )


def _paths(written: object) -> list[str]:
    paths: list[Any] = written if isinstance(written, list) else [written]
    if not all(isinstance(path, str) and path.strip() for path in paths):
        raise InputError("'depends-on' takes a path, or a list of paths.")
    return paths
