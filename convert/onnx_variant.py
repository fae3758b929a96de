"""`convert onnx`: publishing a model as an ONNX file, in FP32 or FP16."""

from collections.abc import Sequence
from pathlib import Path

from triton_parity.convert import variants
from triton_parity.core.precision import FP32, Precision
from triton_parity.core.repository.store import Artifact
from triton_parity.runtime.onnx import library

OPSET = 20


def write_onnx(
    parent: Artifact, file: Path, precision: Precision = FP32, keep: Sequence[str] = ()
) -> list[Path]:
    """Write the model as ONNX, unchecked, and return any files of external data beside it."""
    library.load("onnxscript")

    from triton_parity.convert.exporting import onnx_cleanup, to_onnx
    from triton_parity.runtime.jit import script_io

    signature = variants.call_signature(parent)
    with script_io.quiet():
        model = to_onnx.from_program(parent, signature, precision, keep, OPSET)
        onnx_cleanup.clean(model, signature)
    return onnx_cleanup.save(model, file)
