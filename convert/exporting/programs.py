"""Getting a published model as a `torch.export` program, in the precision of a variant."""

from collections.abc import Sequence
from typing import Any

from triton_parity.convert.tensorrt import export
from triton_parity.convert.tensorrt.job import EngineOptions
from triton_parity.core.precision import FP32, Precision
from triton_parity.core.repository.store import Artifact
from triton_parity.core.signature import Signature


def program_of(
    parent: Artifact, signature: Signature, precision: Precision = FP32, keep: Sequence[str] = ()
) -> Any:
    """Return an ExportedProgram on the CPU that holds the cast plan's casts.

    It takes the signature's inputs in order, and returns its outputs in order, in their own types.
    """
    options = EngineOptions(precision=precision.name, keep_fp32=tuple(keep))
    return export.export(parent.path, signature, options)
