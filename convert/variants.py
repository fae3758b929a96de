"""The steps that all variants share: checking the parent, deriving a manifest, measuring change."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from triton_parity.convert.publishing import Target
from triton_parity.core import output_diff
from triton_parity.core.datasets import synthetic
from triton_parity.core.errors import InputError, ModelError, RefusedError
from triton_parity.core.repository import model_files
from triton_parity.core.repository.manifest import Manifest, Parent
from triton_parity.core.repository.store import Artifact
from triton_parity.core.signature import Signature
from triton_parity.core.triton import libtorch_rules
from triton_parity.runtime import formats
from triton_parity.runtime.formats import archives, detect


def checked_parent(
    target: Target, reference: str, *, allow_cpu_only: bool = False, allow_onnx: bool = False
) -> Artifact:
    """Return the model named `reference`, after checking that a variant can be made from it.

    It must be TorchScript. With `allow_onnx` it may also be an ONNX file, of any origin.
    """
    parent = target.repo.get(reference)
    if parent.name == target.name:
        raise InputError(
            f"A variant of '{parent.name}' cannot take that same name.", "Pass another --name."
        )
    if not (allow_onnx and is_onnx(parent)):
        _require_torchscript_parent(parent)
    if parent.manifest and parent.manifest.sha256 != model_files.sha256(parent.path):
        again = f"convert trace {parent.path} --name {parent.name}"
        raise RefusedError(
            f"{parent.path} has changed since it was published, so its manifest is out of date.",
            "Publish it again: "
            + (parent.manifest.rebuild_command(parent.name) if is_onnx(parent) else again),
        )
    if is_cpu_only(parent) and not allow_cpu_only:
        raise RefusedError(
            f"{parent} has operators that PyTorch runs on the CPU only, such as quantized ones, "
            "so it cannot be converted to another precision or format.",
            "Run `convert trace` on the model as it was before quantization, and convert that.",
        )
    return parent


def is_onnx(artifact: Artifact) -> bool:
    return artifact.path.is_file() and detect.kind_of(artifact.path) == "onnx"


def _require_torchscript_parent(parent: Artifact) -> None:
    manifest = parent.manifest
    if manifest and manifest.parent and manifest.kind != "frozen":
        raise InputError(
            f"{parent} is itself a variant: {manifest.description}.",
            f"Pass --from {_first_parent(parent)}.",
        )
    if is_onnx(parent):
        raise InputError(
            f"{parent} is an ONNX file, and this command starts from a PyTorch model.",
            "Publish that model with `convert trace`, and pass it as --from. From an ONNX file, "
            "`convert int8`, `convert trt` and `convert add` make variants.",
        )
    detect.require_torchscript(parent.path)


def _first_parent(variant: Artifact) -> str:
    """Return the name of the model at the start of a chain of variants, such as pt, onnx, int8."""
    names = [variant.name]
    link: Artifact | None = variant
    while link and link.manifest and (parent := link.manifest.parent) and parent.name not in names:
        names.append(parent.name)
        link = variant.repo.find(parent.name)
    return names[-1]


def is_cpu_only(artifact: Artifact) -> bool:
    """Return whether a model has CPU-only operators, from its manifest or else from its code."""
    recorded = artifact.manifest.options.get("cpu_only") if artifact.manifest else None
    if recorded is None:
        return archives.is_zip(artifact.path) and archives.code_mentions(
            artifact.path, "ops.quantized."
        )
    return bool(recorded)


def parent_sha256(parent: Artifact) -> str:
    """Return the file's hash. `checked_parent` has verified the one in the manifest."""
    return parent.manifest.sha256 if parent.manifest else model_files.sha256(parent.path)


def call_signature(parent: Artifact) -> Signature:
    """Return the parent's signature with its inputs in the order of forward()'s arguments."""
    signature = parent.signature
    if parent.manifest:
        return signature
    if is_onnx(parent):  # It takes its inputs by name, and completes a config that lacks tensors.
        from triton_parity.runtime.local import open_runner

        return open_runner(parent, "cpu", optimize=False).signature

    from triton_parity.runtime.jit import script_io

    arguments = script_io.arguments(script_io.load(parent.path))
    problems = [
        *libtorch_rules.config_problems(parent.config),
        *libtorch_rules.argument_problems(parent.config, arguments),
        *libtorch_rules.binding_problems(parent.config, arguments),
    ]
    if problems:
        raise InputError(f"{parent} cannot be served: {problems[0].message}.", problems[0].fix)
    positions = libtorch_rules.input_positions(parent.config, arguments)
    ordered = sorted(zip(positions, signature.inputs, strict=True), key=lambda pair: pair[0])
    return replace(signature, inputs=tuple(spec for _, spec in ordered))


def derive_manifest(parent: Artifact, kind: str, signature: Signature, **fields: Any) -> Manifest:
    """Return a variant's manifest: `fields`, and what it inherits from its parent."""
    from triton_parity.validate.measure import match_tensors

    inherited = parent.manifest
    kinds = inherited.output_kinds if inherited else {}
    # An AOTI package or an added file has its own names for the outputs.
    outputs = match_tensors.pair(parent.signature.outputs, signature.outputs) if kinds else []
    return Manifest(
        kind,
        signature,
        weights_sha256=inherited.weights_sha256 if inherited else _weights_digest(parent.path),
        parent=Parent(parent.name, parent.version, parent_sha256(parent)),
        preprocessing=inherited.preprocessing if inherited else None,
        labels=parent.labels,
        task=inherited.task if inherited else None,
        output_kinds={own.name: kinds[spec.name] for spec, own in outputs if spec.name in kinds},
        **fields,
    )


def _weights_digest(file: Path) -> str:
    file_format = formats.named(detect.kind_of(file))
    return file_format.weights_digest(file) if file_format and file_format.weights_digest else ""


def stale_variants(reference: Artifact) -> list[Artifact]:
    """Return a model's variants that were made from other weights than it has now.

    Args:
        reference: The parent model, in the version to check its variants against.
    """
    weights = reference.manifest.weights_sha256 if reference.manifest else None
    return [
        each
        for each in reference.repo.variants_of(reference.name)
        if weights and each.manifest and each.manifest.weights_sha256 != weights
    ]


def largest_change(parent: Artifact, file: Path, signature: Signature) -> float:
    """Run a variant's file on the smallest and the largest batch, and return its worst RMS error,
    as a fraction of the parent's output. A NaN that the parent lacks makes it infinite."""
    from triton_parity.runtime.local import open_runner

    original = open_runner(parent, "cpu", optimize=False)
    variant = open_runner(parent, "cpu", instead=file, optimize=False)
    worst = 0.0
    for size in {1, signature.batch_limit}:
        inputs = synthetic.random_inputs(signature.inputs, size, seed=size, fractions=(0.1,))
        expected = original.run(inputs)
        try:
            actual = variant.run(inputs)
        except ModelError as error:
            raise RefusedError(f"The variant fails on a batch of {size}: {error.message}") from None
        for name, array in expected.items():
            difference = output_diff.difference(array, actual[name])
            if difference.same_shape and array.dtype.kind == "f":
                worst = max(worst, difference.relative_rms)
    return worst
