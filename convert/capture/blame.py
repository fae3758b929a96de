"""Watching an eager model run, to name the line behind a refusal."""

import inspect
import linecache
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from triton_parity.runtime.jit import graphs

# Each hands a tensor's values to Python, where a trace cannot follow.
ESCAPES = {"__bool__", "__int__", "__float__", "__index__", "item", "tolist", "numpy", "__array__"}
ESCAPES |= {"equal", "allclose", "is_nonzero", "__contains__", "__complex__", "__format__"}


@dataclass(frozen=True)
class Step:
    line: str
    escapes: bool
    random: bool
    shape: tuple[int, ...] | None
    first_row: float


def describe_line(file: str, number: int) -> str:
    return f"{file}:{number}: {linecache.getline(file, number).strip()}"


class _Spy(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.steps: list[Step] = []

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        before = torch.get_rng_state()
        result = func(*args, **(kwargs or {}))
        frame = inspect.currentframe()
        while frame and graphs.is_library_file(frame.f_code.co_filename):
            frame = frame.f_back if frame.f_code is not watch.__code__ else None
        if frame:
            name = getattr(func, "__name__", "")
            tensor = isinstance(result, torch.Tensor) and result.layout == torch.strided
            filled = tensor and result.dim() and result.numel() and "empty" not in name
            self.steps.append(
                Step(
                    describe_line(frame.f_code.co_filename, frame.f_lineno),
                    escapes=name in ESCAPES,
                    random=not torch.equal(before, torch.get_rng_state()),
                    shape=tuple(result.shape) if tensor else None,
                    first_row=float(result[0].abs().nan_to_num().sum())
                    if filled and result.is_floating_point()
                    else 0,
                )
            )
        return result


def watch(run: Callable[[], object]) -> list[Step]:
    """The tensor operations that the user's own lines call during `run`."""
    with _Spy() as spy:
        run()
    return list(spy.steps)


def first_difference(
    one: Sequence[Step], other: Sequence[Step], differ: Callable[[Step, Step], bool]
) -> str:
    pairs = zip(one, other, strict=False)
    return next((a.line for a, b in pairs if a.line != b.line or differ(a, b)), "")


class OperatorLog(TorchDispatchMode):
    """Notes each operator that runs, in TorchScript too, with the types of its results."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.calls: list[tuple[Any, list[torch.dtype]]] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Skipping it means importing it, which takes seconds.

    def __torch_dispatch__(
        self,
        func: Any,
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        tensors = filter(torch.is_tensor, pytree.tree_leaves(result))
        self.calls.append((func, [tensor.dtype for tensor in tensors if tensor.dim()]))
        return result
