"""Tracing through `torch.autograd.Function`, which gradient checkpointing uses too.

The tracer records such a call as a Python operator, which no file can hold. It also records the
operations inside the function's forward(), whose results can replace the operator's.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from triton_parity.runtime.jit.graphs import Node, Value

_PYTHON_OPERATOR = "prim::PythonOp"
_bindings: Any = torch._C


def _function_classes(base: type = torch.autograd.Function) -> set[type]:
    children: set[type] = set(base.__subclasses__())
    return children.union(*map(_function_classes, children))


class Inliner:
    """Inlines custom functions in one trace. Run the model in `recording`, then call `finish`."""

    def __init__(self) -> None:
        # Each Python operator, with the traced values that its forward() returned.
        self._calls: list[tuple[Node, list[Value | None]]] = []

    @contextmanager
    def recording(self) -> Iterator[None]:
        from torch.onnx._internal.torchscript_exporter._globals import GLOBALS

        with ExitStack() as stack:
            # With this on, the tracer fails on a function that uses a tensor from outside it.
            stack.callback(setattr, GLOBALS, "autograd_inlining", GLOBALS.autograd_inlining)
            GLOBALS.autograd_inlining = False
            # Wrap forward(), not `apply`: many models bind `apply` when they are imported.
            for kind in _function_classes():
                if "forward" in vars(kind):
                    stack.callback(setattr, kind, "forward", vars(kind)["forward"])
                    kind.forward = staticmethod(self._wrap(kind.forward))  # type: ignore[attr-defined]
            yield

    def _wrap(self, forward: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(forward)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            state = _bindings._get_tracing_state()
            operators = state.graph().findAllNodes(_PYTHON_OPERATOR) if state else []
            if len(operators) == len(self._calls):  # A direct call, not one through `apply`.
                return forward(*args, **kwargs)
            values: list[Value | None] = []
            self._calls.append((operators[-1], values))
            result = forward(*args, **kwargs)
            for item in result if isinstance(result, tuple) else (result,):
                values.append(_bindings._get_value_trace(item) if torch.is_tensor(item) else None)
            return result

        return wrapper

    def finish(self, outputs: list[Tensor]) -> None:
        """Replace the Python operators in the graph being traced with their inner results."""
        if not self._calls:
            return
        replacements: dict[int, Value] = {}
        obsolete = []
        for operator, values in reversed(self._calls):
            producer = operator
            if operator.output().type().kind() == "TupleType":
                producer = operator.output().uses()[0].user  # The node that unpacks the tuple.
                obsolete.append(producer)
            obsolete.append(operator)
            for outer, inner in zip(producer.outputs(), values, strict=True):
                if inner is not None:
                    replacements[outer.unique()] = inner

        def resolved(value: Value) -> Value:
            while value.unique() in replacements:
                value = replacements[value.unique()]
            return value

        for tensor in outputs:
            _bindings._set_value_trace(tensor, resolved(_bindings._get_value_trace(tensor)))
        for node in obsolete:
            for value in node.outputs():
                if value.unique() in replacements:
                    value.replaceAllUsesWith(resolved(value))
        for node in obsolete:
            node.destroy()
