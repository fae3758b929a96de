"""`convert onnx`: publishing a model as an ONNX file, in FP32 or FP16."""

import logging
from collections.abc import Sequence
from pathlib import Path

from triton_parity.convert import publishing, variant_options, variants, verification
from triton_parity.convert.exporting import unsupported
from triton_parity.convert.exporting.unsupported import UnsupportedError
from triton_parity.convert.publishing import EditedConfig, Target
from triton_parity.core import files
from triton_parity.core.datasets.readers import Data, require_data
from triton_parity.core.errors import InputError, RefusedError
from triton_parity.core.precision import FP16, FP32, Precision
from triton_parity.core.repository import manifest as manifests
from triton_parity.core.repository import store
from triton_parity.core.repository.store import Artifact
from triton_parity.core.signature import Signature
from triton_parity.core.triton.serving_options import ServingOptions
from triton_parity.runtime.formats.onnx import ONNX
from triton_parity.runtime.onnx import editing, library
from triton_parity.validate import DataOptions

log = logging.getLogger(__name__)

PRECISIONS = (FP32, FP16)
# These are lowered for an image that needs it. Newer ones would gain nothing, and load in fewer.
_OPSET, _IR_VERSION = 20, 10


def onnx(
    parent: str = "pt",
    *,
    name: str = "onnx",
    precision: str = "fp32",
    keep_fp32: Sequence[str] = (),
    data: Data | None = None,
    data_options: DataOptions | None = None,
    serving: ServingOptions | None = None,
    edited_config: EditedConfig = "refuse",
    repo: files.StrPath = store.DEFAULT,
) -> Artifact:
    """Export a model as ONNX, check it against its parent, and publish it.

    Args:
        parent: The model to convert, as NAME or NAME:VERSION.
        name: The name to publish under.
        precision: "fp32" or "fp16", inside the graph. Inputs and outputs keep their types.
        keep_fp32: With "fp16", the modules whose operators stay in FP32.
        data: Samples for the check against the parent. By default, random inputs.
        data_options: How to read the data.
        serving: Changes to the config.
        edited_config: What to do if the existing config was edited by hand.
        repo: The model repository.

    Raises:
        RefusedError: The model cannot be exported, or the file's answers are not its parent's.
    """
    chosen = variant_options.checked_precision(precision, PRECISIONS, keep_fp32)
    require_data(data)
    target = Target.checked(repo, name, serving, edited_config)
    original = variants.checked_parent(target, parent)
    library.load("onnxruntime")
    with publishing.workspace() as folder:
        file = folder / ONNX.filename
        _, route = _write(original, file, chosen, keep_fp32)
        manifest = variants.derive_manifest(
            original,
            "onnx",
            variants.call_signature(original),
            precision=chosen.name,
            file=ONNX.filename,
            keep_fp32=tuple(keep_fp32),
            options={"flags": variant_options.flags(chosen), "route": route},
            libraries=manifests.library_versions("onnx", "onnxscript", "onnxruntime"),
        )
        # On a CPU, ONNX Runtime computes most of an FP16 graph in FP32, which hides an overflow.
        is_fp16 = chosen is FP16
        verification.verify(original, file, manifest, data, data_options, simulate_fp16=is_fp16)
        return publishing.publish(target, file, manifest, original)


def write_onnx(
    parent: Artifact, file: Path, precision: Precision = FP32, keep: Sequence[str] = ()
) -> list[Path]:
    """Write the model as ONNX, unchecked, and return any files of external data beside it."""
    return _write(parent, file, precision, keep)[0]


def _write(
    parent: Artifact, file: Path, precision: Precision, keep: Sequence[str]
) -> tuple[list[Path], str]:
    """Return the files of external data, and the route that the graph took."""
    library.load("onnxscript")

    from triton_parity.convert.exporting import onnx_cleanup, to_onnx

    signature = variants.call_signature(parent)
    _require_distinct_names(parent, signature)
    release = variant_options.target_release()
    opset = release.onnx_opset(_OPSET)
    log.info("Exporting %s as ONNX.", parent)
    with to_onnx.quiet():
        try:
            model, route = to_onnx.from_program(parent, signature, precision, keep, opset)
        except UnsupportedError as first:
            try:
                model, route = to_onnx.from_torchscript(parent, signature, opset), "torchscript"
            except UnsupportedError as second:
                raise _no_exporter(parent, first, second) from None
            if precision is not FP32:
                raise _only_fp32(parent, first) from None
        onnx_cleanup.clean(model, signature)
        model.ir_version = min(_IR_VERSION, release.onnx_limits[0].ir_version)
        return editing.save(model, file), route


def _require_distinct_names(parent: Artifact, signature: Signature) -> None:
    shared = {spec.name for spec in signature.inputs} & {spec.name for spec in signature.outputs}
    if shared:
        raise InputError(
            f"{parent} has an input and an output called '{min(shared)}', and ONNX allows one.",
            "Trace it again with another --input-name or --output-name.",
        )


def _no_exporter(
    parent: Artifact, first: UnsupportedError, second: UnsupportedError
) -> RefusedError:
    return RefusedError(
        f"{parent} cannot be exported as ONNX. By way of torch.export:"
        f"{unsupported.lines(first.operators)}\n"
        f"From its TorchScript:{unsupported.lines(second.operators)}",
        "The model can still be served as it is, or after `convert freeze`.",
    )


def _only_fp32(parent: Artifact, error: UnsupportedError) -> RefusedError:
    return RefusedError(
        f"{parent} cannot be exported in FP16. That needs torch.export, which fails at:"
        f"{unsupported.lines(error.operators)}",
        "In FP32, torch's TorchScript exporter takes it: drop --precision.",
    )
