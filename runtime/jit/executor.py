"""Runs a TorchScript file under a config, as NVIDIA's libtorch backend does.

Values are tensors, or lists of str for TYPE_STRING, in the shapes that the model sees: Triton's
core has applied the config's `reshape` before, and applies it again after.
"""

import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import torch

from triton_parity.core.errors import InputError, ModelError, last_line
from triton_parity.core.triton import config as configs
from triton_parity.core.triton import libtorch_rules
from triton_parity.core.triton.config import Config
from triton_parity.runtime.jit import script_io
from triton_parity.runtime.jit.script_io import Script

Value = torch.Tensor | list[str]


class Executor:
    def __init__(
        self, config: Config, model: Path | Script, device: str = "cpu", *, optimize: bool = True
    ) -> None:
        """Raises InputError where the backend fails the load."""
        self.config, self.device = config, device
        self.module = script_io.load(model, device) if isinstance(model, Path) else model
        self.arguments = script_io.arguments(self.module)
        problems = (
            libtorch_rules.config_problems(config),
            libtorch_rules.argument_problems(config, self.arguments),
        )
        for problem in (*problems[0], *problems[1]):
            raise InputError(f"{problem.cause}.", problem.fix)
        self._unbound = next(libtorch_rules.binding_problems(config, self.arguments), None)
        self._inputs = libtorch_rules.input_positions(config, self.arguments)
        self._outputs = libtorch_rules.output_positions(config)
        self._inference_mode = libtorch_rules.flag(config, "INFERENCE_MODE", True)
        self._optimize = optimize and not libtorch_rules.flag(
            config, "DISABLE_OPTIMIZED_EXECUTION", False
        )
        self._clean = (
            libtorch_rules.flag(config, "ENABLE_CACHE_CLEANING", False) and device != "cpu"
        )
        # Triton never enters one instance twice at a time.
        self._lock = threading.Lock()

    def apply_process_settings(self) -> None:
        """The parameters that outlive a call. Only a server's own process takes them."""
        config, given = self.config, configs.parameters(self.config)
        if (threads := libtorch_rules.integer(config, "INTRA_OP_THREAD_COUNT") or 0) > 0:
            torch.set_num_threads(threads)
        if (threads := libtorch_rules.integer(config, "INTER_OP_THREAD_COUNT") or 0) > 0:
            with suppress(RuntimeError):
                torch.set_num_interop_threads(threads)
        torch.backends.cudnn.enabled = not libtorch_rules.flag(config, "DISABLE_CUDNN", False)
        for key, setter in (
            ("ENABLE_JIT_PROFILING", torch._C._jit_set_profiling_mode),
            ("ENABLE_JIT_EXECUTOR", torch._C._jit_set_profiling_executor),
            ("ENABLE_TENSOR_FUSER", torch._C._jit_set_texpr_fuser_enabled),
        ):
            if key in given:
                setter(libtorch_rules.flag(config, key, True))

    def forward(self, inputs: Mapping[str, Value]) -> dict[str, Value]:
        """One forward pass. Every declared output is checked, asked for or not."""
        if self._unbound:
            raise ModelError(f"{self._unbound.cause}.", self._unbound.fix)
        values = [inputs[tensor.name] for tensor in self.config.input]
        arguments: list[object] = [v for _, v in sorted(zip(self._inputs, values, strict=True))]
        if libtorch_rules.takes_dict(self.arguments):
            arguments = [dict(inputs)]
        try:
            with (
                self._lock,
                torch.inference_mode(self._inference_mode),
                torch.no_grad(),
                script_io.optimizing(self._optimize),
            ):
                returned = self.module.forward(*arguments)
        except Exception as error:  # Scripted `raise` statements arrive as other types.
            raise ModelError(f"PyTorch execute failure: {last_line(error)}") from None
        finally:
            if self._clean:
                torch.cuda.empty_cache()
        return self._name_outputs(list(returned) if isinstance(returned, tuple) else [returned])

    def _name_outputs(self, returned: list[Value]) -> dict[str, Value]:
        for value in returned:
            strings = isinstance(value, list) and all(isinstance(item, str) for item in value)
            if not strings and not isinstance(value, torch.Tensor):
                raise ModelError(
                    "forward() must return a Tensor, a List[str] or a flat tuple of them, "
                    f"and it holds a {type(value).__name__}.",
                    "Run `convert trace` on the model: it flattens what forward() returns.",
                )
        outputs = {}
        for tensor, position in zip(self.config.output, self._outputs, strict=True):
            if position >= len(returned):
                raise ModelError(
                    f"output '{tensor.name}' has index {position}, and forward() returns "
                    f"{len(returned)} value(s).",
                    "Number the outputs from 0, and declare only those that exist.",
                )
            value = outputs[tensor.name] = returned[position]
            if isinstance(value, list):
                continue
            found = script_io.TYPE_NAMES.get(value.dtype, str(value.dtype))
            if found != configs.type_name(tensor):
                raise ModelError(
                    f"configuration expects datatype TYPE_{configs.type_name(tensor)} for output "
                    f"'{tensor.name}', model provides TYPE_{found}.",
                    "Declare the type that the model returns: nothing is cast.",
                )
            if value.dim() == 0:
                raise ModelError(
                    f"output '{tensor.name}' is a scalar, which is not supported.",
                    "Return it with at least one dimension.",
                )
        return outputs

    def execute(
        self, requests: Sequence[Mapping[str, Value]]
    ) -> list[dict[str, Value] | ModelError]:
        """A dynamic batch as one forward pass, with each output sliced back out by rows."""
        if not self.config.max_batch_size:
            return [self._try(request) for request in requests]
        merged = requests[0] if len(requests) == 1 else _merge(requests)
        outputs = self._try(merged)
        if isinstance(outputs, ModelError):
            return [outputs] * len(requests)
        replies: list[dict[str, Value] | ModelError] = []
        start = 0
        for request in requests:
            stop = start + len(next(iter(request.values())))
            short = [(name, len(value)) for name, value in outputs.items() if len(value) < stop]
            if short:
                message = "output '{}' has {} rows, too few to share out over the batch."
                hint = "Return one row for each sample, or set max_batch_size to 0."
                replies.append(ModelError(message.format(*short[0]), hint))
            else:
                replies.append({name: value[start:stop] for name, value in outputs.items()})
            start = stop
        return replies

    def _try(self, inputs: Mapping[str, Value]) -> dict[str, Value] | ModelError:
        try:
            return self.forward(inputs)
        except ModelError as error:
            return error


def _merge(requests: Sequence[Mapping[str, Value]]) -> dict[str, Value]:
    merged: dict[str, Value] = {}
    for name in requests[0]:
        values = [request[name] for request in requests]
        tensors = [value for value in values if isinstance(value, torch.Tensor)]
        strings = [item for value in values if isinstance(value, list) for item in value]
        merged[name] = torch.cat(tensors) if tensors else strings
    return merged
