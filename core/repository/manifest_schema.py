"""The keys of a manifest's `source` and `options`, and the defaults for missing ones.

Both are plain dicts in a Manifest. Keys that are not listed here are kept as they are.
"""

import json
from dataclasses import asdict
from typing import Any, NotRequired, Required, TypedDict

from triton_parity.core import stored_json
from triton_parity.core.signature import Signature, TensorSpec
from triton_parity.core.stored_json import DamageError


class _Source(TypedDict, total=False):
    name: str
    weights: str | None
    weights_sha256: str | None
    weights_key: str | None
    ignore_weights: list[str]
    arguments: dict[str, str]
    pretrained: bool
    submodule: str


class _Layer(TypedDict):
    kind: str
    precision: str
    module: str
    planned: NotRequired[str | None]


class _Unsupported(TypedDict):
    operator: str
    module: str
    reason: NotRequired[str]
    stage: NotRequired[str]


class _Network(TypedDict, total=False):
    batch: Required[tuple[int, int, int]]
    layers: list[_Layer]
    unsupported: list[_Unsupported]
    inputs: list[dict[str, Any]]
    outputs: list[dict[str, Any]]
    engines: int
    libraries: dict[str, str]


class _Calibration(TypedDict, total=False):
    count: int
    data: str | None
    samples: list[str]  # Their hashes.


class _Options(TypedDict, total=False):
    # Written by `convert trace`.
    inputs: list[TensorSpec]
    embed_preprocessing: bool
    probes: int
    batch_dims: dict[str, int]
    output_batch_dims: list[int]
    lists: bool
    outputs: list[str]  # Those that --output picked, by the names that the model gives them.
    tokenizer: str  # What --tokenizer named.
    cpu_only: bool
    export_sha256: str
    # Written for several kinds of variant.
    flags: list[str]  # The words that the command to rebuild it ends with.
    route: str  # What the graph was made from: "export", "converter" or "torchscript".
    # Written by `convert trt`.
    tf32: bool
    network: _Network
    ngc_tag: str | None
    environment: dict[str, Any] | None
    # Written by `convert int8`.
    target: str
    calibration: _Calibration
    # Written by `convert add`.
    added_from: str  # The file's own name.
    # Written by `convert freeze`.
    method: str
    device: str
    samples_per_second: dict[str, float]


def checked_source(source: dict[str, Any]) -> dict[str, Any]:
    """Return `source` with a default for each key that is needed to load the model again."""
    stored_json.convert(source, _Source, "$.source")
    if "name" not in source:
        return source
    if source.get("weights_sha256") and not source.get("weights"):
        raise DamageError("`$.source` has the hash of a weights file, but not its path")
    return {"weights": None, "weights_key": None, "arguments": {}, "pretrained": True} | source


def checked_options(
    options: dict[str, Any], signature: Signature, *, is_engine: bool, has_source: bool
) -> dict[str, Any]:
    """Return `options` with a default for each key that commands read from such a manifest."""
    typed = stored_json.convert(options, _Options, "$.options")
    completed = dict(options)
    if any(dim < 0 for dim in typed.get("batch_dims", {}).values()):
        raise DamageError("`$.options.batch_dims` has a negative dimension")
    if any(dim < 0 for dim in typed.get("output_batch_dims", [])):
        raise DamageError("`$.options.output_batch_dims` has a negative dimension")
    if has_source or "inputs" in typed:
        completed.setdefault("embed_preprocessing", False)
        if completed["embed_preprocessing"] and not typed.get("inputs"):
            raise DamageError("`$.options` has embed_preprocessing, but not the model's inputs")
        inputs = typed.get("inputs") or list(signature.inputs)
        for spec in inputs:
            stored_json.check_tensor(spec)
        # The trip through JSON turns tuples into lists, as they are in a stored manifest.
        completed["inputs"] = json.loads(json.dumps([asdict(spec) for spec in inputs]))
    if "network" in completed:
        defaults = {"layers": [], "unsupported": [], "inputs": [], "outputs": [], "engines": 0}
        completed["network"] = {**defaults, "libraries": {}, **completed["network"]}
    if is_engine:
        completed.setdefault("flags", [])
        completed.setdefault("environment", None)
        if "network" not in completed:
            completed["environment"] = None  # This makes `convert trt` build the engine again.
    return completed
