"""Getting a published model as an ONNX file, to look inside it."""

import io
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path

from triton_parity.core import thread_warnings
from triton_parity.core.errors import InputError
from triton_parity.core.precision import FP32
from triton_parity.core.repository import model_files
from triton_parity.core.repository.store import Artifact
from triton_parity.core.signature import Arrays, Signature
from triton_parity.core.triton import config as configs
from triton_parity.core.triton import libtorch_rules
from triton_parity.runtime import formats
from triton_parity.runtime.formats import detect
from triton_parity.runtime.formats.onnx import ONNX
from triton_parity.runtime.onnx import editing, feeds, library

_OPSET = 20


def of(artifact: Artifact, inputs: Arrays, folder: Path, besides: Path | None = None) -> Artifact:
    """Return an ONNX model as it is, and export a TorchScript one into `folder`.

    `inputs` are an example. If the export fails, a variant from `convert onnx` stands in, other
    than the one in the folder `besides`. Raises InputError if there is none.
    """
    if formats.is_onnx(artifact):
        return artifact
    detect.require_torchscript(artifact.path)
    exported = replace(artifact, folder=folder, config=config_for(artifact), manifest=None)
    try:
        with editing.reporting_failures(f"Cannot read {artifact} as an ONNX graph"):
            _export(artifact, inputs, exported.path)
    except InputError as error:
        for variant in artifact.repo.variants_of(artifact.name):
            if _is_plain_export(variant, artifact) and variant.folder != besides:
                return variant
        hint = f"Run `convert onnx --from {artifact.name}` first, which has another exporter."
        raise InputError(error.message, hint) from None
    return exported


def config_for(artifact: Artifact) -> configs.Config:
    """Return a config that runs an ONNX file with this model's tensors."""
    own = artifact.config
    return configs.new(
        platform=ONNX.platform,
        max_batch_size=own.max_batch_size,
        input=own.input,
        output=own.output,
    )


def _is_plain_export(variant: Artifact, original: Artifact) -> bool:
    manifest = variant.manifest
    if manifest is None or manifest.parent is None or manifest.kind != "onnx":
        return False
    is_current = manifest.parent.version == original.version and manifest.precision == FP32.name
    return is_current and manifest.sha256 == model_files.sha256(variant.path)


def in_call_order(artifact: Artifact) -> Signature:
    """Return a TorchScript model's signature, with the inputs in the order of its arguments."""
    from triton_parity.runtime.jit import script_io

    arguments = script_io.arguments(script_io.load(artifact.path))
    positions = libtorch_rules.input_positions(artifact.config, arguments)
    inputs = artifact.signature.inputs
    ordered = tuple(inputs[positions.index(index)] for index in range(len(inputs)))
    return replace(artifact.signature, inputs=ordered)


def _export(artifact: Artifact, inputs: Arrays, file: Path) -> None:
    from triton_parity.runtime.jit import onnx_export, script_io

    ir, config = library.load("onnx_ir"), artifact.config
    signature, feed = in_call_order(artifact), feeds.of(artifact, inputs)
    examples = [script_io.to_torch(feed[spec.name]) for spec in signature.inputs]
    with thread_warnings.ignored(), redirect_stdout(io.StringIO()):
        model = onnx_export.translate(artifact.path, signature, examples, _OPSET, fold=False)
    for value, spec in zip(model.graph.inputs, signature.inputs, strict=True):
        value.name = spec.name
    results = [
        model.graph.outputs[position] for position in libtorch_rules.output_positions(config)
    ]
    model.graph.outputs.clear()
    model.graph.outputs.extend(results)
    batch = [-1] if config.max_batch_size else []
    for value, tensor in zip(results, config.output, strict=True):
        sizes = [*batch, *configs.model_dims(tensor)]
        value.name, value.shape = tensor.name, ir.Shape([None if n < 0 else n for n in sizes])
    editing.fix_names(model)
    editing.save(model, file)
