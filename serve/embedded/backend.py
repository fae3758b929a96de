"""The embedded server's backend, for any format. It runs inside Triton's Python stub.

Triton may import it twice for each model, so torch is imported only once an instance starts.
"""

import gc
import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import triton_python_backend_utils as pb_utils

if TYPE_CHECKING:
    from triton_parity.runtime.executor import TensorValue


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        # Scanning torch's objects for garbage takes a third of its import time.
        gc.disable()
        try:
            self._load(args)
        finally:
            gc.freeze()
            gc.enable()

    def _load(self, args: dict[str, str]) -> None:
        from google.protobuf import json_format

        from triton_parity.core.errors import ParityError
        from triton_parity.core.triton import config as configs
        from triton_parity.core.triton import libtorch_rules
        from triton_parity.runtime import formats
        from triton_parity.runtime.local import load_executor
        from triton_parity.serve.embedded import instance_device
        from triton_parity.serve.embedded.cpu_share import CoreShare

        fields = json.loads(args["model_config"])
        config = json_format.ParseDict(fields, configs.new(), ignore_unknown_fields=True)
        file_format = formats.for_config(config, configs.backend(config))
        default_name = file_format.filename if file_format else "model.pt"
        path = Path(pb_utils.get_model_dir(), config.default_model_filename or default_name)
        try:
            if config.batch_input or config.HasField("sequence_batching"):
                raise ParityError(
                    "The embedded backend has no batch inputs and no sequence batching.",
                    "Use: triton-parity serve --engine compose",
                )
            device = instance_device.select(
                args["model_instance_kind"], int(args["model_instance_device_id"])
            )
            self.executor = load_executor(config, path, device)
        except ParityError as error:
            raise pb_utils.TritonModelException(f"{error.message} {error.hint}") from None
        self.executor.apply_process_settings()
        self.string_inputs = {t.name for t in config.input if configs.type_name(t) == "BYTES"}
        has_thread_count = (libtorch_rules.integer(config, "INTRA_OP_THREAD_COUNT") or 0) > 0
        self.cores = CoreShare(enabled=device == "cpu" and not has_thread_count)

    def execute(self, requests: list[Any]) -> list[Any]:
        batch = [{t.name(): self._to_value(t) for t in request.inputs()} for request in requests]
        with self.cores.share():
            replies = self.executor.execute(batch)
        return [_to_response(reply) for reply in replies]

    def _to_value(self, tensor: Any) -> "TensorValue":
        import torch

        if tensor.name() in self.string_inputs:
            _require_numpy_1()
            return [item.decode(errors="replace") for item in tensor.as_numpy().flat]
        # Use DLPack, because the stub's as_numpy() silently returns wrong values under numpy 2.
        return torch.utils.dlpack.from_dlpack(tensor).to(self.executor.device)


def _to_response(reply: Any) -> Any:
    if not isinstance(reply, dict):
        return pb_utils.InferenceResponse(error=pb_utils.TritonError(reply.message))
    return pb_utils.InferenceResponse([_to_tensor(name, value) for name, value in reply.items()])


def _to_tensor(name: str, value: "TensorValue") -> Any:
    if isinstance(value, list):
        _require_numpy_1()
        return pb_utils.Tensor(name, np.array([item.encode() for item in value], dtype=object))
    import torch

    # The stub requires contiguous strides, even on dimensions of size 1.
    contiguous = torch.empty(value.shape, dtype=value.dtype).copy_(value.detach())
    return pb_utils.Tensor.from_dlpack(name, contiguous)


def _require_numpy_1() -> None:
    if not np.__version__.startswith("1."):
        raise pb_utils.TritonModelException("Strings need Python 3.12 or older on this server.")
