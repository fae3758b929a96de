"""`convert aoti`: compiling a model into an AOTInductor package, for Triton's `torch_aoti`."""

import logging
import os
import shutil
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from triton_parity.convert import publishing, variant_options, variants, verification
from triton_parity.convert.publishing import EditedConfig, Target
from triton_parity.core import files
from triton_parity.core.datasets.readers import Data, require_data
from triton_parity.core.errors import InputError, RefusedError, UnavailableError, first_line
from triton_parity.core.precision import BF16, FP16, FP32
from triton_parity.core.repository import store
from triton_parity.core.repository.store import Artifact
from triton_parity.core.signature import Signature
from triton_parity.core.triton.serving_options import ServingOptions
from triton_parity.runtime.formats import aoti_package, aoti_rules
from triton_parity.runtime.formats.aoti import AOTI
from triton_parity.runtime.formats.aoti_package import Compiled, Place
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

    from triton_parity.convert.exporting import programs

    log.info("Compiling %s for the %s.", original, "CPU" if device == "cpu" else "GPU")
    program = programs.program_of(original, signature, chosen, keep_fp32)
    manifest = variants.derive_manifest(
        original,
        "aoti",
        _with_numbered_names(signature),
        precision=chosen.name,
        file=AOTI.filename,
        keep_fp32=tuple(keep_fp32),
        options={"flags": variant_options.flags(chosen), "route": programs.route_of(program)},
        gpu=_gpu_name(device),
    )
    with publishing.workspace() as folder:
        file = folder / manifest.file
        _compile(program, manifest.signature, device, file)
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


def _compile(program: Any, signature: Signature, device: str, file: Path) -> None:
    import torch
    from torch._inductor import aoti_compile_and_package
    from torch.export.passes import move_to_device_pass

    from triton_parity.convert.exporting import casting

    compiled = Compiled(signature, str(torch.__version__), _equal_sizes(program))
    settings = {
        "freezing": True,  # Treat the weights as constants, to fold and pack them.
        "cpp.dynamic_threads": True,  # Use the server's threads, and not this machine's number.
        "aot_inductor.metadata": {aoti_package.METADATA_KEY: compiled.to_text()},
    }
    try:
        with (
            casting.silenced(),
            casting.as_exported(program),
            torch.no_grad(),
        ):
            moved = program if device == "cpu" else move_to_device_pass(program, device)
            aoti_compile_and_package(moved, package_path=str(file), inductor_configs=settings)
    except (OSError, MemoryError):
        raise
    except Exception as error:  # The compiler raises many types.
        raise _failure(error) from None


def _equal_sizes(program: Any) -> tuple[tuple[Place, ...], ...]:
    """Return the sizes that the program takes for one, such as those of tokens and their mask."""
    nodes = {node.name: node for node in program.graph.find_nodes(op="placeholder")}
    places: dict[str, list[Place]] = defaultdict(list)
    for number, name in enumerate(program.graph_signature.user_inputs):
        for axis, size in enumerate(nodes[name].meta["val"].shape):
            if not isinstance(size, int):
                places[str(size.node.expr)].append((number, axis))
    return tuple(tuple(group) for group in places.values() if len(group) > 1)


def _failure(error: Exception) -> RefusedError | UnavailableError:
    from torch._inductor import exc

    cause = getattr(error, "inner_exception", error)
    if isinstance(cause, exc.InvalidCxxCompiler):
        return UnavailableError(first_line(cause), "Install g++, or name another compiler in CXX.")
    if isinstance(cause, exc.CppCompileError):
        lines = [line for line in cause.output.splitlines() if "error" in line]
        return UnavailableError(
            f"The C++ compiler failed: {first_line(lines[0] if lines else cause.output)}",
            "AOTInductor needs a recent g++ with OpenMP, and Python's headers. CXX names another.",
        )
    return RefusedError(
        f"AOTInductor cannot compile this model: {first_line(cause)}",
        "It can still be served as it is, after `convert freeze`, or perhaps `convert onnx`.",
    )
