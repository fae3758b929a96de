"""What a verdict covers besides the model file: the version's other files, labels and config."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path

from triton_parity.core.repository import manifest as manifests
from triton_parity.core.repository import stand_ins, store
from triton_parity.core.repository.store import Artifact
from triton_parity.core.triton import config as configs
from triton_parity.core.triton import libtorch_rules, onnx_rules, serving_options
from triton_parity.core.triton.config import Config

# A hash for each part, by the name that messages give it.
Coverage = Mapping[str, str]

CONFIG = "config"
# One hash of the parts that decide which samples a model gets, and what it answers. It leaves out
# the batch limit, and what the manifest says of how the file was made.
BEHAVIOUR = "behaviour"
# These decide where, when and how fast a model runs, and not what it answers.
_SCHEDULING_FIELDS = (
    "name",
    "version_policy",
    "instance_group",
    "dynamic_batching",
    "model_warmup",
    "response_cache",
    "metric_tags",
)
_SCHEDULING_PARAMETERS = (
    configs.HASH_KEY,
    serving_options.VERSIONS_KEY,
    *libtorch_rules.INTEGER_PARAMETERS,  # The thread counts.
    *onnx_rules.INTEGER_PARAMETERS,
    *onnx_rules.BOOLEAN_PARAMETERS,
)


def of(artifact: Artifact) -> dict[str, str]:
    """Return hashes that are the same for a version and for its promoted copy."""
    hashes = {CONFIG: _text_hash(configs.render(_without_scheduling(artifact.config)))}
    hashed_already = {artifact.path}
    for output in artifact.config.output:
        if output.label_filename:
            path = artifact.folder.parent / output.label_filename
            hashes[f"labels of {output.name}"] = stand_ins.sha256(path) if path.is_file() else ""
            hashed_already.add(path)
    for name, path in artifact.content.items():
        if name == manifests.FILE:
            hashes[name] = _manifest_hash(path)
        elif path not in hashed_already:
            hashes[name] = stand_ins.sha256(path)
    return hashes | {BEHAVIOUR: _behaviour_hash(artifact, hashes)}


def _behaviour_hash(artifact: Artifact, hashes: Coverage) -> str:
    config = _without_scheduling(artifact.config)
    config.max_batch_size = min(config.max_batch_size, 1)  # 0 gives the tensors other shapes.
    parts = {**hashes, CONFIG: configs.render(config), manifests.FILE: None}
    if artifact.manifest:
        steps = artifact.manifest.to_json()["preprocessing"]
        if steps and steps["sample_rate"] is None:  # Stored failures have hashes without this key.
            del steps["sample_rate"]
        parts[manifests.FILE] = steps
    return _text_hash(json.dumps(parts, sort_keys=True))


def differences(before: Coverage, after: Coverage) -> list[str]:
    parts = {*before, *after} - {BEHAVIOUR}
    return sorted(name for name in parts if before.get(name) != after.get(name))


def is_served_as_written(written: Config, served: Config) -> bool:
    """Return whether a server's config has the file's tensors, batch limit and parameters.

    Nothing else is compared, since Triton fills in defaults, and completes a config that lacks
    its tensors.
    """
    if not (written.input and written.output):
        return True
    own, other = _without_scheduling(written), _without_scheduling(served)
    return all(
        getattr(own, field) == getattr(other, field)
        for field in ("input", "output", "max_batch_size", "parameters")
    )


def _without_scheduling(config: Config) -> Config:
    kept = configs.copy(config)
    for field in _SCHEDULING_FIELDS:
        kept.ClearField(field)
    for key in _SCHEDULING_PARAMETERS:
        kept.parameters.pop(key, None)
    for output in kept.output:  # The path has the version's number, which a promotion can change.
        output.label_filename = store.LABELS if output.label_filename else ""
    return kept


def _manifest_hash(path: Path) -> str:
    """Leave out the time, so that publishing a failed model again does not make it another one."""
    document = json.loads(path.read_bytes())
    document.pop("created", None)
    return _text_hash(json.dumps(document, sort_keys=True))


def _text_hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
