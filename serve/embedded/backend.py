"""The embedded server's backend, for any format. It runs inside Triton's Python stub.

Triton may import it twice for each model, so libraries are imported only where they are needed.
"""

import gc
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import triton_python_backend_utils as pb_utils
from google.protobuf import json_format

from triton_parity.core.errors import ParityError
from triton_parity.core.repository import model_files
from triton_parity.core.triton import config as configs
from triton_parity.core.triton.config import Config
from triton_parity.runtime import formats
from triton_parity.runtime.local import load_executor
from triton_parity.serve.embedded.cpu_share import CoreShare

if TYPE_CHECKING:
    from triton_parity.runtime.executor import Executor, Value


class TritonPythonModel:
    @staticmethod
    def auto_complete_config(model_config: Any) -> Any:
        """Add the tensors to a config that lacks them, if NVIDIA's backend for it would."""
        fields = model_config.as_dict()
        config = _parse(fields)
        if formats.for_file(config, None).completes_config and not (config.input and config.output):
            with _failing_the_load():
                completed = load_executor(config, _model_file(config), "cpu").config
            fields["max_batch_size"] = completed.max_batch_size
            for side in ("input", "output"):
                fields[side] = fields.get(side) or list(map(_as_json, getattr(completed, side)))
            if completed.HasField("dynamic_batching"):
                fields.setdefault("dynamic_batching", {})
        return model_config

    def initialize(self, args: dict[str, str]) -> None:
        config = _parse(json.loads(args["model_config"]))
        # Scanning torch's objects for garbage takes a third of its import time.
        gc.disable()
        try:
            with _failing_the_load():
                index = int(args["model_instance_device_id"])
                self.executor = _load(config, args["model_instance_kind"], index)
        finally:
            gc.freeze()
            gc.enable()
        self.executor.apply_process_settings()
        self.string_inputs = {t.name for t in config.input if configs.type_name(t) == "BYTES"}
        self.cores = CoreShare(self.executor)

    def execute(self, requests: list[Any]) -> list[Any]:
        batch = [{t.name(): self._to_value(t) for t in request.inputs()} for request in requests]
        with self.cores.share():
            replies = self.executor.execute(batch)
        return [self._to_response(reply) for reply in replies]

    def _to_value(self, tensor: Any) -> "Value":
        if tensor.name() in self.string_inputs:
            _require_numpy_1()
            return self.executor.to_value(tensor.as_numpy())
        # Use DLPack, because the stub's as_numpy() silently returns wrong values under numpy 2.
        return self.executor.from_dlpack(tensor)

    def _to_response(self, reply: Any) -> Any:
        if not isinstance(reply, dict):
            return pb_utils.InferenceResponse(error=pb_utils.TritonError(reply.message))
        return pb_utils.InferenceResponse([self._to_tensor(*each) for each in reply.items()])

    def _to_tensor(self, name: str, value: "Value") -> Any:
        if self.executor.is_text(value):
            _require_numpy_1()
            return pb_utils.Tensor(name, self.executor.to_array(value))
        return pb_utils.Tensor.from_dlpack(name, self.executor.to_dlpack(value))


def _load(config: Config, kind: str, index: int) -> "Executor":
    if config.batch_input or config.HasField("sequence_batching"):
        raise ParityError(
            "The embedded backend has no batch inputs and no sequence batching.",
            "Use: triton-parity serve --engine compose",
        )
    path = _model_file(config)
    file_format = formats.for_file(config, path)
    if file_format.needs_torch:
        from triton_parity.serve.embedded import instance_device

        return load_executor(config, path, instance_device.select(kind, index))
    executor = load_executor(config, path, f"cuda:{index}" if kind == "GPU" else "cpu")
    if kind == "GPU" and executor.device == "cpu":
        raise ParityError(
            f"Triton chose GPU {index}, and the {file_format.backend} library here cannot use it.",
            "Install its build for CUDA, or set the model's instances to KIND_CPU.",
        )
    return executor


def _parse(fields: dict[str, Any]) -> Config:
    served = json_format.ParseDict(fields, configs.new(), ignore_unknown_fields=True)
    return configs.as_published(served)


def _model_file(config: Config) -> Path:
    name = config.default_model_filename or formats.for_file(config, None).filename
    return model_files.main_file(Path(pb_utils.get_model_dir(), name))


def _as_json(tensor: Any) -> dict[str, Any]:
    data_type = configs.config_type(configs.type_name(tensor))
    fields = {"name": tensor.name, "data_type": data_type, "dims": list(tensor.dims)}
    if tensor.HasField("reshape"):
        fields["reshape"] = {"shape": list(tensor.reshape.shape)}
    return fields


@contextmanager
def _failing_the_load() -> Iterator[None]:
    try:
        yield
    except ParityError as error:
        raise pb_utils.TritonModelException(f"{error.message} {error.hint}") from None


def _require_numpy_1() -> None:
    if not np.__version__.startswith("1."):
        raise pb_utils.TritonModelException("Strings need Python 3.12 or older on this server.")
