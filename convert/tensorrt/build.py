"""The calls that need a GPU: building an engine, saving it, and loading it again.

docs/tensorrt.md lists them as not yet run. A test checks each against the library's signatures.
"""

from pathlib import Path
from typing import Any

import torch
from torch.export.passes import move_to_device_pass

from triton_parity.convert.exporting import shape_profile
from triton_parity.convert.tensorrt import fallback, library, network
from triton_parity.convert.tensorrt.job import EngineOptions, Environment
from triton_parity.core.signature import Signature
from triton_parity.runtime.jit import script_io

DEVICE = "cuda:0"


def environment() -> Environment:
    """Return the GPU and the library versions, which an engine is tied to."""
    major, minor = torch.cuda.get_device_capability()
    gpu = f"{torch.cuda.get_device_name()} (compute capability {major}.{minor})"
    return {"gpu": gpu, "libraries": network.libraries()}


def on_gpu(program: Any) -> Any:
    """Move an export from the CPU: its weights, and each operator that creates a tensor."""
    return move_to_device_pass(program, DEVICE)


def build(
    program: Any, signature: Signature, options: EngineOptions, file: Path, timing_cache: Path
) -> None:
    import torch_tensorrt

    settings = network.compiler_settings(signature, options) | {
        "timing_cache_path": str(timing_cache),
        "require_full_compilation": not options.allow_fallback,
    }
    if options.format == "plan":
        with library.compiling(program), library.named_bindings(signature):
            plan = torch_tensorrt.dynamo.convert_exported_program_to_serialized_trt_engine(
                program, **settings
            )
        file.write_bytes(plan)
        return
    with library.compiling(program):
        module = torch_tensorrt.dynamo.compile(program, **settings)
    fallback.script_parts(module, DEVICE)
    # Saving traces the module, so it takes real tensors on the GPU.
    inputs = list(shape_profile.examples(signature, options.opt_batch, DEVICE))
    torch_tensorrt.save(module, str(file), output_format="torchscript", arg_inputs=inputs)


def load(file: Path, signature: Signature, options: EngineOptions) -> Any:
    if options.format == "torchscript":
        return script_io.load(file, DEVICE)
    import torch_tensorrt

    return torch_tensorrt.runtime.TorchTensorRTModule(
        serialized_engine=file.read_bytes(),
        input_binding_names=[spec.name for spec in signature.inputs],
        output_binding_names=[spec.name for spec in signature.outputs],
    )
