"""Watching an eager model run, to name the line behind a refusal."""

import inspect
import linecache
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from triton_parity.runtime import jitgraph

# Each hands a tensor's values to Python, where a trace cannot follow.
_ESCAPES = {"__bool__", "__int__", "__float__", "__index__", "item", "tolist", "numpy", "__array__"}
_ESCAPES |= {"equal", "allclose", "is_nonzero", "__contains__"}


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
        while frame and jitgraph.is_library_file(frame.f_code.co_filename):
            frame = frame.f_back if frame.f_code is not watch.__code__ else None
        if frame:
            tensor = isinstance(result, torch.Tensor) and result.layout == torch.strided
            filled = tensor and result.dim() and result.numel() and "empty" not in func.__name__
            self.steps.append(
                Step(
                    describe_line(frame.f_code.co_filename, frame.f_lineno),
                    escapes=func.__name__ in _ESCAPES,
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
