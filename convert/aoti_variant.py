"""`convert aoti`: compiling a model into an AOTInductor package, for Triton's `torch_aoti`."""

import logging
import os
import shutil
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from triton_parity.convert import publishing, variant_options, variants, verification
from triton_parity.convert.publishing import EditedConfig, Target
from triton_parity.core import files
from triton_parity.core.datasets.readers import Data, require_data
from triton_parity.core.errors import InputError, UnavailableError
from triton_parity.core.precision import BF16, FP16, FP32
from triton_parity.core.repository import store
from triton_parity.core.repository.store import Artifact
from triton_parity.core.signature import Signature
from triton_parity.core.triton.serving_options import ServingOptions
from triton_parity.runtime.formats import aoti_rules
from triton_parity.runtime.formats.aoti import AOTI
from triton_parity.validate import DataOptions

log = logging.getLogger(__name__)

PRECISIONS = (FP32, FP16, BF16)


def aoti(
    parent: str = "pt",
    *,
    name: str = "aoti",
    precision: str = "fp32",
    keep_fp32: Sequence[str] = (),
    data: Data | None = None,
    data_options: DataOptions | None = None,
    serving: ServingOptions | None = None,
    edited_config: EditedConfig = "refuse",
    repo: files.StrPath = store.DEFAULT,
) -> Artifact:
    """Compile a model with AOTInductor, check it against its parent, and publish it.

    The package is native code for this machine: for its GPU if it has one, unless the device in
    `serving` or in the config is the CPU. Its tensors are called INPUT__n and OUTPUT__n.

    Args:
        parent: The model to convert, as NAME or NAME:VERSION.
        name: The name to publish under.
        precision: "fp32", "fp16" or "bf16", inside the model. Inputs and outputs keep their types.
        keep_fp32: With "fp16" or "bf16", the modules whose operators stay in FP32.
        data: Samples for the check against the parent. By default, random inputs.
        data_options: How to read the data.
        serving: Changes to the config.
        edited_config: What to do if the existing config was edited by hand.
        repo: The model repository.

    Raises:
        RefusedError: The model cannot be compiled, or the package's answers are not its parent's.
        UnavailableError: There is no C++ compiler.
    """
    chosen = variant_options.checked_precision(precision, PRECISIONS, keep_fp32)
    require_data(data)
    target = Target.checked(repo, name, serving, edited_config)
    original = variants.checked_parent(target, parent)
    signature = variants.call_signature(original)
    _require_bounds(original, signature)
    _require_compiler()
    device = _device(target, original)

    from triton_parity.convert.exporting import programs, to_aoti

    log.info("Compiling %s for the %s.", original, "CPU" if device == "cpu" else "GPU")
    make_program = partial(programs.program_of, original, signature, chosen, keep_fp32)
    served = _with_numbered_names(signature)
    with publishing.workspace() as folder:
        file = folder / AOTI.filename
        program = to_aoti.write(make_program, served, device, file)
        manifest = variants.derive_manifest(
            original,
            "aoti",
            served,
            precision=chosen.name,
            file=file.name,
            keep_fp32=tuple(keep_fp32),
            options={"flags": variant_options.flags(chosen), "route": programs.route_of(program)},
            gpu=_gpu_name(device),
        )
        verification.verify(original, file, manifest, data, data_options)
        return publishing.publish(target, file, manifest, original)


def _with_numbered_names(signature: Signature) -> Signature:
    inputs, outputs = (
        tuple(replace(spec, name=aoti_rules.numbered_name(side, n)) for n, spec in enumerate(specs))
        for side, specs in (("input", signature.inputs), ("output", signature.outputs))
    )
    return replace(signature, inputs=inputs, outputs=outputs)


def _require_bounds(parent: Artifact, signature: Signature) -> None:
    if unbounded := [spec for spec in signature.inputs if -1 in spec.shape and not spec.bounds]:
        raise InputError(
            f"A package needs bounds for the variable sizes of {unbounded[0]}.",
            f"Give them: convert trace {parent.path} --input-shape 3,32..512,32..512",
        )


def _require_compiler() -> None:
    compiler = os.environ.get("CXX", "g++")  # As in torch.
    if shutil.which(compiler) is None:
        raise UnavailableError(
            f"AOTInductor needs a C++ compiler, and '{compiler}' was not found.",
            "Install g++ (on Debian or Ubuntu: apt-get install g++), or name another in CXX.",
        )


def _device(target: Target, parent: Artifact) -> str:
    import torch

    from triton_parity.runtime import local

    asked = "gpu" if target.serving.gpus else target.serving.device
    if asked == "gpu" and not torch.cuda.is_available():
        raise UnavailableError(
            "A package for a GPU is compiled on that GPU, and torch sees none.",
            "Run this on the machine that will serve it.",
        )
    if asked in ("cpu", "gpu"):
        return "cpu" if asked == "cpu" else "cuda"
    return local.device_for(target.base_config()[0] or parent.config)


def _gpu_name(device: str) -> str | None:
    import torch

    return None if device == "cpu" else torch.cuda.get_device_name()
