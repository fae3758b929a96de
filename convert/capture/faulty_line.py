"""Recording what an eager model does, so that a refusal can name the line that caused it."""

import inspect
import linecache
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from triton_parity.runtime.jit import graphs

# These pass a tensor's values to Python, where a trace cannot follow them.
PYTHON_READS = {"__bool__", "__int__", "__float__", "__complex__", "__index__", "__format__"}
PYTHON_READS |= {"item", "tolist", "numpy", "__array__"}
PYTHON_READS |= {"equal", "allclose", "is_nonzero", "__contains__"}


@dataclass(frozen=True)
class Step:
    """A tensor operation in the user's code. `checksum` sums the first row of its result."""

    line: str
    reads_values: bool
    is_random: bool
    shape: tuple[int, ...]
    checksum: float


def describe_line(file: str, number: int) -> str:
    return f"{file}:{number}: {linecache.getline(file, number).strip()}"


class _StepRecorder(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.steps: list[Step] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        rng_before = torch.get_rng_state()
        result = func(*args, **(kwargs or {}))
        # Find the user's innermost line, but do not look above the recording.
        frame = inspect.currentframe()
        while frame and graphs.is_library_file(frame.f_code.co_filename):
            frame = frame.f_back if frame.f_code is not record_steps.__code__ else None
        if frame:
            name = getattr(func, "__name__", "")
            is_dense = isinstance(result, torch.Tensor) and result.layout == torch.strided
            has_rows = is_dense and result.dim() and result.numel() and "empty" not in name
            has_floats = has_rows and result.is_floating_point()
            step = Step(
                line=describe_line(frame.f_code.co_filename, frame.f_lineno),
                reads_values=name in PYTHON_READS,
                is_random=not torch.equal(rng_before, torch.get_rng_state()),
                shape=tuple(result.shape) if is_dense else (),
                checksum=float(result[0].double().abs().nan_to_num().sum()) if has_floats else 0,
            )
            self.steps.append(step)
        return result


def record_steps(run: Callable[[], object]) -> list[Step]:
    """Return the tensor operations that the user's own lines call during `run`."""
    with _StepRecorder() as recorder:
        run()
    return list(recorder.steps)


def first_difference(first: list[Step], second: list[Step], differ: Callable[..., bool]) -> str:
    """Return the first line at which two runs take different paths or `differ`, or else ""."""
    pairs = zip(first, second, strict=False)
    return next((a.line for a, b in pairs if a.line != b.line or differ(a, b)), "")


class OperatorLog(TorchDispatchMode):
    """Records each operator that runs, in TorchScript too, with the types of its results."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.calls: list[tuple[Any, list[torch.dtype]]] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # True would import dynamo, which takes seconds.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        tensors = filter(torch.is_tensor, pytree.tree_leaves(result))
        self.calls.append((func, [tensor.dtype for tensor in tensors if tensor.dim()]))
        return result
