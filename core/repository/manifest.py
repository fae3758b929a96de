"""`manifest.json`: the record of how a published model file was made."""

import importlib.metadata
import json
import re
import shlex
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from triton_parity.core import files, stored_json
from triton_parity.core.datasets.preprocessing import Preprocessing
from triton_parity.core.errors import InputError, listing
from triton_parity.core.precision import STORED_PRECISIONS
from triton_parity.core.repository import manifest_schema
from triton_parity.core.signature import Signature
from triton_parity.core.stored_json import DamageError

FILE = "manifest.json"
FORMAT_VERSION = 1
MAX_BYTES = 256 * files.MIB
_LIBRARIES = ("triton-parity", "torch", "torch-tensorrt", "tensorrt", "numpy", "tritonclient")


@dataclass(frozen=True)
class Kind:
    """How a model file was made. `command` is the `convert` subcommand that makes a variant."""

    description: str
    command: str | None = None


# Keyed by the `kind` that a manifest stores.
KINDS = {
    "traced": Kind("traced TorchScript"),
    "scripted": Kind("scripted TorchScript"),
    "imported": Kind("imported TorchScript"),
    "twin": Kind("simulated FP16, not a TensorRT engine", command="fp16"),
    "tensorrt": Kind("TensorRT engine", command="trt"),
    "frozen": Kind("frozen TorchScript", command="freeze"),
    "onnx": Kind("ONNX", command="onnx"),
    "int8": Kind("INT8 ONNX", command="int8"),
    "aoti": Kind("AOTInductor package", command="aoti"),
    "added": Kind("a file that was made elsewhere", command="add"),
}


def library_versions(*others: str) -> dict[str, str]:
    """Return the installed versions of the libraries that every manifest records, and `others`."""
    versions = {}
    for name in (*_LIBRARIES, *others):
        with suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return versions


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


@dataclass(frozen=True)
class Parent:
    name: str
    version: int
    sha256: str = ""


@dataclass(frozen=True)
class Manifest:
    """What a model file is and how it was made. See manifest_schema for `source` and `options`."""

    kind: str  # A key of KINDS.
    signature: Signature
    precision: str = "fp32"
    file: str = "model.pt"  # The model file's name in the version's folder.
    sha256: str = ""  # The hash of that file.
    weights_sha256: str = ""  # The hash of the FP32 weights. A variant has its parent's.
    parent: Parent | None = None  # The version that a variant was made from.
    source: dict[str, Any] = field(default_factory=dict)  # Where the model and weights came from.
    preprocessing: Preprocessing | None = None
    labels: tuple[str, ...] = ()  # The class names, by class index.
    keep_fp32: tuple[str, ...] = ()  # The modules that a lower-precision variant keeps in FP32.
    options: dict[str, Any] = field(default_factory=dict)  # The conversion's options and report.
    libraries: dict[str, str] = field(default_factory=library_versions)
    gpu: str | None = None  # The GPU that the file was built on, where that matters.
    created: str = field(default_factory=now)
    task: str | None = None  # What the source says that the model is for: see core.tasks.
    output_kinds: dict[str, str] = field(default_factory=dict)  # Those that the task settles.

    @property
    def description(self) -> str:
        return KINDS[self.kind].description

    @property
    def is_engine(self) -> bool:
        """Whether the file holds a TensorRT engine: one that was built here, or an added plan."""
        return self.kind == "tensorrt" or (self.kind == "added" and self.file.endswith(".plan"))

    @property
    def trace_flags(self) -> list[str]:
        """The words with which `convert trace` was given a part, its outputs and a tokenizer."""
        pairs = [("--submodule", self.source.get("submodule"))]
        pairs += [("--output", name) for name in self.options.get("outputs", ())]
        pairs += [("--tokenizer", self.options.get("tokenizer"))]
        return [word for flag, value in pairs if value for word in (flag, value)]

    def rebuild_command(self, name: str, parent: str | None = None) -> str:
        """Return the command that makes this model again as `name`, from `parent` if given."""
        command = KINDS[self.kind].command
        if self.parent is None or command is None:
            source = self.source.get("name", "SOURCE")
            return shlex.join(["convert", "trace", source, "--name", name, *self.trace_flags])
        # The old file has the old weights, so whoever made it has to make a new one.
        file = ["NEW_FILE"] if self.kind == "added" else []
        words = ["convert", command, *file, "--from", parent or self.parent.name, "--name", name]
        for module in self.keep_fp32:
            words += ["--keep-fp32", module]
        return shlex.join([*words, *self.options.get("flags", [])])

    def to_json(self) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION, **asdict(self)}

    @classmethod
    def from_bytes(cls, raw: bytes, where: object) -> "Manifest":
        """Parse a manifest, or raise InputError naming `where`. Most keys may be missing."""
        document = files.parse_versioned(raw, where, FORMAT_VERSION)
        # Without these, the dataclass would fill in the current libraries and time.
        document = {"libraries": {}, "created": ""} | document
        if document.get("kind") == "twin":
            document.setdefault("precision", "fp16")
        with stored_json.reading(where, "Restore it, or remove that version and convert it again."):
            manifest = stored_json.convert(document, cls)
            manifest.check_values(where)
            source = manifest_schema.checked_source(manifest.source)
            options = manifest_schema.checked_options(
                manifest.options,
                manifest.signature,
                is_engine=manifest.kind == "tensorrt",
                has_source="name" in source,
            )
        return replace(manifest, source=source, options=options)

    def check_values(self, where: object) -> None:
        """Raise InputError for an unknown kind or precision, and DamageError for a bad value."""
        for name, value, known in (
            ("kind", self.kind, list(KINDS)),
            ("precision", self.precision, [each.name for each in STORED_PRECISIONS]),
        ):
            if value not in known:
                raise InputError(
                    f"{where} has the {name} '{value}'; this release knows {listing(known)}.",
                    "Upgrade triton-parity if a later release wrote it. Otherwise restore it.",
                )
        if self.parent is not None and KINDS[self.kind].command is None:
            raise DamageError(f"a {self.kind} model has no parent")
        if not re.fullmatch(r"\w[\w.+-]*", self.file):
            raise DamageError(f"{self.file!r} is not the name of a file")
        stored_json.check_signature(self.signature)
        stored_json.check_preprocessing(self.preprocessing)

    @classmethod
    def read(cls, path: Path) -> "Manifest":
        return cls.from_bytes(files.read_bytes(path, "manifest", MAX_BYTES), path)

    def render(self) -> str:
        return json.dumps(self.to_json(), indent=2) + "\n"
