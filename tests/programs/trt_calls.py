"""Checks each call that needs a GPU against the installed Torch-TensorRT's real signatures."""

import inspect
import sys
from pathlib import Path
from unittest import mock

import torch

from triton_parity.convert import EngineOptions
from triton_parity.convert.exporting import casting, programs
from triton_parity.convert.tensorrt import build, library, network
from triton_parity.core.precision import FP16
from triton_parity.core.repository.store import Repository

torch_tensorrt = library.import_library()
artifact, folder = Repository(sys.argv[1]).get("pt"), Path(sys.argv[2])
signature, calls = artifact.signature, {}
TO_PLAN = "convert_exported_program_to_serialized_trt_engine"


def recorded(owner, name, result=None):
    real = inspect.signature(getattr(owner, name))

    def record(*args, **kwargs):
        # Each takes **kwargs, which would swallow a misspelt argument.
        assert set(kwargs) <= set(real.parameters), set(kwargs) - set(real.parameters)
        calls[name] = real.bind(*args, **kwargs).arguments
        return result

    return mock.patch.object(owner, name, record)


program = programs.program_of(artifact, signature, FP16)
with (
    recorded(torch_tensorrt.dynamo, "compile", torch.nn.Module()),
    recorded(torch_tensorrt.dynamo, TO_PLAN, b"plan"),
    recorded(torch_tensorrt, "save"),
    recorded(torch_tensorrt.runtime, "TorchTensorRTModule"),
    mock.patch.object(build, "DEVICE", "meta"),
):
    options = EngineOptions(opt_batch=4, workspace_mib=2, hardware_compatible=True)
    build.build(program, signature, options, folder / "model.pt", folder / "timing")
    build.build(
        program, signature, EngineOptions(format="plan"), folder / "model.plan", folder / "timing"
    )
    build.load(folder / "model.plan", signature, EngineOptions(format="plan"))
    moved = build.on_gpu(programs.program_of(artifact, signature, FP16, opt_batch=4))

given = calls["compile"]
assert [given["arg_inputs"][0].shape[f"{k}_shape"][0] for k in ("min", "opt", "max")] == [1, 4, 16]
assert given["workspace_size"] == 2 << 20
assert given["disable_tf32"] is True
assert given["require_full_compilation"] is True
assert calls["save"]["output_format"] == "torchscript"
assert calls["save"]["arg_inputs"][0].is_meta
assert calls["TorchTensorRTModule"]["serialized_engine"] == b"plan"
with casting.as_exported(moved):
    assert moved.module()(torch.empty(2, 3, 32, 32, device="meta")).is_meta

# The plan function runs for real, up to TensorRT's build.
from torch_tensorrt.dynamo.conversion._TRTInterpreter import TRTInterpreter  # noqa: E402

with (
    network.recording() as recorder,
    mock.patch.object(TRTInterpreter, "_populate_trt_builder_config", side_effect=SystemExit),
):
    try:
        build.build(
            program,
            signature,
            EngineOptions(format="plan"),
            folder / "model.plan",
            folder / "timing",
        )
    except SystemExit:
        print(
            [each["name"] for each in (*recorder.inputs, *recorder.outputs)],
            recorder.network((1, 8, 16), []).math_layers,
        )
