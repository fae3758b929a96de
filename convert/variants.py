"""What all variants share, and the one that any machine can make: the FP16 twin."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from triton_parity.convert import publishing
from triton_parity.convert.publishing import EditedConfig, Target
from triton_parity.core import files, output_diff
from triton_parity.core.datasets import synthetic
from triton_parity.core.errors import InputError, ModelError, RefusedError
from triton_parity.core.repository import store
from triton_parity.core.repository.manifest import Manifest, Parent
from triton_parity.core.repository.store import Artifact
from triton_parity.core.signature import Signature
from triton_parity.core.triton import libtorch_rules
from triton_parity.core.triton.serving_options import ServingOptions
from triton_parity.runtime.formats import archives, detect
from triton_parity.runtime.formats.torchscript import weights_digest

log = logging.getLogger(__name__)


def parent_of(target: Target, reference: str, *, allow_cpu_only: bool = False) -> Artifact:
    """The model that a variant is made from. One with CPU-only operators has no FP16 or GPU form,
    and is refused unless `allow_cpu_only`."""
    parent = target.repo.get(reference)
    if parent.name == target.name:
        raise InputError(
            f"A variant of '{parent.name}' cannot take that same name.", "Pass another --name."
        )
    if parent.manifest and parent.manifest.kind in ("twin", "tensorrt"):
        origin = parent.manifest.parent.name if parent.manifest.parent else "pt"
        raise InputError(
            f"{parent} is itself a variant: {parent.manifest.description}.",
            f"Pass --from {origin}.",
        )
    detect.require_torchscript(parent.path)
    if parent.manifest and parent.manifest.sha256 != files.sha256(parent.path):
        raise RefusedError(
            f"{parent.path} has changed since it was published, "
            "so its manifest does not describe it.",
            f"Publish it anew: convert trace {parent.path} --name {parent.name}",
        )
    if is_cpu_only(parent) and not allow_cpu_only:
        raise RefusedError(
            f"{parent} has operators that PyTorch runs on the CPU only, such as quantized ones, "
            "so it has no FP16 twin and no TensorRT engine.",
            "Run `convert trace` on the model as it was before quantization, and convert that.",
        )
    return parent


def is_cpu_only(artifact: Artifact) -> bool:
    """By the manifest, or by the file's code where no manifest says."""
    recorded = artifact.manifest.options.get("cpu_only") if artifact.manifest else None
    if recorded is None:
        return archives.code_mentions(artifact.path, "ops.quantized.")
    return bool(recorded)


def digest(parent: Artifact) -> str:
    """The hash of a file that `parent_of` has held against its manifest."""
    return parent.manifest.sha256 if parent.manifest else files.sha256(parent.path)


def call_signature(parent: Artifact) -> Signature:
    """The parent's signature with its inputs in the order of forward()'s arguments."""
    from triton_parity.runtime.jit import script_io

    signature = parent.signature
    if parent.manifest:
        return signature
    arguments = script_io.arguments(script_io.load(parent.path))
    for problem in (
        *libtorch_rules.config_problems(parent.config),
        *libtorch_rules.argument_problems(parent.config, arguments),
        *libtorch_rules.binding_problems(parent.config, arguments),
    ):
        raise InputError(f"{parent} cannot be served: {problem.cause}.", problem.fix)
    order = libtorch_rules.input_positions(parent.config, arguments)
    inputs = [
        spec for _, spec in sorted(zip(order, signature.inputs, strict=True), key=lambda p: p[0])
    ]
    return replace(signature, inputs=tuple(inputs))


def derived(parent: Artifact, kind: str, signature: Signature, **fields: Any) -> Manifest:
    """A variant's manifest: its own fields, over what it inherits."""
    above = parent.manifest
    return Manifest(
        kind,
        signature,
        weights_sha256=above.weights_sha256 if above else weights_digest(parent.path),
        parent=Parent(parent.name, parent.version, digest(parent)),
        preprocessing=above.preprocessing if above else None,
        labels=parent.labels,
        **fields,
    )


def stale_variants(reference: Artifact) -> list[Artifact]:
    """The variants of this model that were made from other weights than it has now."""
    weights = reference.manifest.weights_sha256 if reference.manifest else None
    repo = reference.repo
    return [
        each
        for each in repo.variants_of(reference.name)
        if weights and each.manifest and each.manifest.weights_sha256 != weights
    ]


def largest_change(parent: Artifact, file: Path, signature: Signature) -> float:
    """Reload a variant's file, run the smallest and the largest batch, and return its greatest
    rms error as a share of the parent's output. It is infinite for a NaN."""
    from triton_parity.runtime.local import open_runner

    original = open_runner(parent, "cpu", optimize=False)
    variant = open_runner(parent, "cpu", instead=file, optimize=False)
    worst = 0.0
    for count in {1, signature.batch_limit}:
        inputs = synthetic.random_inputs(signature.inputs, count, seed=count, at=(0.1,))
        expected = original.run(inputs)
        try:
            found = variant.run(inputs)
        except ModelError as error:
            raise RefusedError(
                f"The variant fails on a batch of {count}: {error.message}"
            ) from None
        for name, one in expected.items():
            difference = output_diff.difference(one, found[name])
            if difference.same_shape and one.dtype.kind == "f":
                worst = max(worst, difference.relative_rms)
    return worst


def fp16(
    parent: str = "pt",
    *,
    name: str = "fp16",
    keep_fp32: Sequence[str] = (),
    serving: ServingOptions | None = None,
    edited_config: EditedConfig = "refuse",
    repo: files.StrPath = store.DEFAULT,
) -> Artifact:
    """Publish the FP16 twin: TensorRT's cast plan, run as rounding around FP32 kernels.

    It shows what FP16 does to the numbers. It is no engine, and says nothing of an engine's speed.
    """
    target = Target.checked(repo, name, serving, edited_config)
    original = parent_of(target, parent)

    from triton_parity.runtime.jit import script_io
    from triton_parity.runtime.simulation import simulate

    signature = call_signature(original)
    with publishing.workspace() as folder:
        file = folder / "model.pt"
        script_io.save(simulate.build(original.path, keep_fp32), file)
        change = largest_change(original, file, signature)
        if change > 0.01:
            log.warning(
                "On random inputs FP16 %s. To find the layer, run: validate diagnose %s",
                f"changes this model's outputs by {change:.0%}"
                if change < np.inf
                else "gives NaN or infinity",
                original.name,
            )
        manifest = derived(
            original, "twin", signature, precision="fp16", keep_fp32=tuple(keep_fp32)
        )
        return publishing.publish(target, file, manifest, original)
