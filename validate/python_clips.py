"""The inputs that a module or a function may have, if its data are clips."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from triton_parity.core.datasets.audio import python_data, reader
from triton_parity.core.datasets.batches import DataSpec
from triton_parity.core.datasets.preprocessing import Preprocessing
from triton_parity.core.signature import Signature, TensorSpec
from triton_parity.runtime.sources.flatten_io import Parameters
from triton_parity.validate.model_data import DataOptions

_WAVEFORMS = ((-1,), (1, -1))


def readings(
    parameters: Parameters, data: Sequence[Any] | Path | str, options: DataOptions
) -> list[tuple[TensorSpec, ...]]:
    """Return a waveform in each usual shape, with any mask or length. Other data give none."""
    first, *rest = parameters.required if len(parameters.required) > 1 else ["input__0"]
    others = [TensorSpec(name, "INT64", (-1,) if "mask" in name else ()) for name in rest]
    found = [(TensorSpec(first, "FP32", shape), *others) for shape in _WAVEFORMS]
    data_spec = DataSpec(Signature(found[0], ()), options.preprocessing or Preprocessing())
    if isinstance(data, Path | str):
        is_audio = Path(data).exists() and reader.matches(Path(data), b"", data_spec)
    else:
        is_audio = bool(data) and python_data.is_audio(data[0], data_spec)
    return found if is_audio else []
