"""Running an ONNX file under a config, as NVIDIA's onnxruntime backend does."""

from collections.abc import Mapping
from pathlib import Path

from triton_parity.core.errors import UnavailableError
from triton_parity.core.signature import Array
from triton_parity.core.triton import config as configs
from triton_parity.core.triton import onnx_rules
from triton_parity.core.triton.config import Config
from triton_parity.runtime.executor import ConfigMismatchError, Executor, ForwardError
from triton_parity.runtime.onnx import graph as graphs
from triton_parity.runtime.onnx import library, sessions


class OnnxExecutor(Executor):
    """`config` may lack its tensors. The executor's own is completed from the graph."""

    def __init__(self, config: Config, path: Path, device: str = "cpu") -> None:
        if errors := list(onnx_rules.config_problems(config)):
            raise ConfigMismatchError(errors)
        if config.model_operations.op_library_filename:
            raise UnavailableError(
                "The model needs a library of custom operators, which is not loaded here.",
                "Use: triton-parity serve --engine compose",
            )
        self._described = graphs.read(path)
        risks = list(onnx_rules.precision_problems(config, self._described.precision))
        if errors := [each for each in risks if each.severity == "error"]:
            raise ConfigMismatchError(errors)
        # With a mere warning, production runs the graph in TensorRT, and not in the optimiser.
        self.session = sessions.open_session(path, config, device, optimize=not risks)
        graph = sessions.interface(self.session)
        if errors := list(onnx_rules.graph_problems(config, graph)):
            raise ConfigMismatchError(errors)
        runs_on = device if sessions.is_on_gpu(self.session) else "cpu"
        super().__init__(onnx_rules.completed(config, graph), runs_on)
        tensors = (*self.config.input, *self.config.output)
        if bf16 := [each.name for each in tensors if configs.type_name(each) == "BF16"]:
            raise UnavailableError(
                f"'{bf16[0]}' is BF16, which ONNX Runtime cannot exchange with Python.",
                "Cast it inside the graph, and declare FP32.",
            )
        self._scalar_inputs = {t.name for t in (*graph.inputs, *graph.overridable) if not t.shape}
        self._output_dims = {t.name: configs.model_dims(t) for t in self.config.output}
        self._run_options = library.load("onnxruntime").RunOptions()
        self._run_options.log_severity_level = self.session.get_session_options().log_severity_level

    @property
    def fix_for_mixed_rows(self) -> str:
        if "DynamicQuantizeLinear" not in self._described.operators:
            return super().fix_for_mixed_rows
        return (
            "Dynamic quantisation takes its scales from the whole batch. Quantise the model with "
            "`convert int8`, or set max_batch_size to 1."
        )

    def forward(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        feed = dict(inputs)
        for name in self._scalar_inputs.intersection(feed):
            feed[name] = feed[name].reshape(-1)[:1].reshape(())
        try:
            arrays = self.session.run(list(self._output_dims), feed, self._run_options)
        except Exception as error:  # Its errors share no base class.
            raise ForwardError(f"onnx runtime error: {sessions.cause_of(error)}") from None
        # Triton has no scalars: the backend gives one the config's shape.
        return {
            name: array if array.ndim else array.reshape([1] * max(len(dims), 1))
            for (name, dims), array in zip(self._output_dims.items(), arrays, strict=True)
        }
