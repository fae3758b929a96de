"""Running a TorchScript file under a config, as NVIDIA's libtorch backend does."""

import threading
from collections.abc import Iterator, Mapping
from contextlib import suppress

import torch

from triton_parity.core.errors import ModelError, last_line
from triton_parity.core.triton import config as configs
from triton_parity.core.triton import libtorch_rules, parameter_values
from triton_parity.core.triton.config import Config
from triton_parity.core.triton.findings import Finding, warning
from triton_parity.runtime.executor import ConfigMismatchError, ForwardError
from triton_parity.runtime.jit import script_io
from triton_parity.runtime.jit.script_io import Script
from triton_parity.runtime.torch_executor import TensorValue, TorchExecutor


class TorchScriptExecutor(TorchExecutor):
    def __init__(self, config: Config, module: Script, device: str = "cpu") -> None:
        super().__init__(config, device)
        self.module = module
        self.arguments = script_io.arguments(module)
        errors = list(libtorch_rules.config_problems(config))
        errors += libtorch_rules.argument_problems(config, self.arguments)
        if errors:
            raise ConfigMismatchError(errors)
        self._binding_errors = list(libtorch_rules.binding_problems(config, self.arguments))
        self._input_positions = libtorch_rules.input_positions(config, self.arguments)
        self._output_positions = libtorch_rules.output_positions(config)
        self._inference_mode = parameter_values.flag(config, "INFERENCE_MODE", True)
        self._may_optimize = not parameter_values.flag(config, "DISABLE_OPTIMIZED_EXECUTION", False)
        cleans_cache = parameter_values.flag(config, "ENABLE_CACHE_CLEANING", False)
        self._empty_gpu_cache = cleans_cache and device != "cpu"
        # Triton runs one call at a time on each instance.
        self._lock = threading.Lock()

    def apply_process_settings(self) -> None:
        config, given = self.config, configs.parameters(self.config)
        if (threads := parameter_values.integer(config, "INTRA_OP_THREAD_COUNT") or 0) > 0:
            torch.set_num_threads(threads)
        if (threads := parameter_values.integer(config, "INTER_OP_THREAD_COUNT") or 0) > 0:
            with suppress(RuntimeError):
                torch.set_num_interop_threads(threads)
        torch.backends.cudnn.enabled = not parameter_values.flag(config, "DISABLE_CUDNN", False)
        for key, setter in (
            ("ENABLE_JIT_PROFILING", torch._C._jit_set_profiling_mode),
            ("ENABLE_JIT_EXECUTOR", torch._C._jit_set_profiling_executor),
            ("ENABLE_TENSOR_FUSER", torch._C._jit_set_texpr_fuser_enabled),
        ):
            if key in given:
                setter(parameter_values.flag(config, key, True))

    @property
    def adjustable_threads(self) -> int | None:
        is_fixed = (parameter_values.integer(self.config, "INTRA_OP_THREAD_COUNT") or 0) > 0
        return None if is_fixed else super().adjustable_threads

    def findings(self) -> Iterator[Finding]:
        yield from self._binding_errors
        names = [argument.name for argument in self.arguments]
        has_hidden_inputs = self.config.batch_input or self.config.HasField("sequence_batching")
        if self._binding_errors or len(names) < 2 or has_hidden_inputs:
            return
        for tensor, position in zip(self.config.input, self._input_positions, strict=True):
            intended = tensor.name.partition("__")[0]
            if intended in names and names[position] != intended:
                yield warning(
                    "input-order",
                    f"input '{tensor.name}' is passed as forward()'s `{names[position]}`",
                    "Inputs are bound by name only if every name is an argument's. Otherwise the "
                    "__N ending decides, or else the order.",
                )

    @property
    def in_training_mode(self) -> bool:
        is_training = getattr(self.module, "training", False)
        return is_training and "training" in str(self.module.inlined_graph)

    def forward(self, inputs: Mapping[str, TensorValue]) -> dict[str, TensorValue]:
        """Run one batch, and check every declared output, whether or not it was requested."""
        if self._binding_errors:
            raise ModelError(f"{self._binding_errors[0].message}.", self._binding_errors[0].fix)
        values = [inputs[tensor.name] for tensor in self.config.input]
        by_position = sorted(zip(self._input_positions, values, strict=True))
        arguments: list[object] = [value for _, value in by_position]
        if libtorch_rules.takes_dict(self.arguments):
            arguments = [dict(inputs)]
        try:
            with (
                self._lock,
                torch.inference_mode(self._inference_mode),
                torch.no_grad(),
                script_io.optimizing(self.optimize and self._may_optimize),
            ):
                returned = self.module.forward(*arguments)
        except Exception as failure:  # Scripted `raise` statements arrive as other types.
            raise ForwardError(f"PyTorch execute failure: {last_line(failure)}") from None
        finally:
            if self._empty_gpu_cache:
                torch.cuda.empty_cache()
        return self._name_outputs(list(returned) if isinstance(returned, tuple) else [returned])

    def _name_outputs(self, returned: list[TensorValue]) -> dict[str, TensorValue]:
        for value in returned:
            strings = isinstance(value, list) and all(isinstance(item, str) for item in value)
            if not strings and not isinstance(value, torch.Tensor):
                raise ModelError(
                    "forward() must return a Tensor, a List[str] or a flat tuple of them, "
                    f"and it holds a {type(value).__name__}.",
                    "Run `convert trace` on the model: it flattens what forward() returns.",
                )
        outputs = {}
        for tensor, position in zip(self.config.output, self._output_positions, strict=True):
            if position >= len(returned):
                raise ModelError(
                    f"output '{tensor.name}' has index {position}, and forward() returns "
                    f"{len(returned)} value(s).",
                    "Number the outputs from 0, and declare only those that exist.",
                )
            value = outputs[tensor.name] = returned[position]
            if isinstance(value, list):
                continue
            actual = script_io.TYPE_NAMES.get(value.dtype, str(value.dtype))
            if actual != configs.type_name(tensor):
                raise ModelError(
                    f"configuration expects datatype TYPE_{configs.type_name(tensor)} for output "
                    f"'{tensor.name}', model provides TYPE_{actual}.",
                    "Declare the type that the model returns: nothing is cast.",
                )
            if value.dim() == 0:
                message = f"output '{tensor.name}' is a scalar, which is not supported."
                raise ModelError(message, "Return it with at least one dimension.")
        return outputs
