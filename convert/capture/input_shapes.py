"""Reading the inputs that the user declares with --input-shape."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from triton_parity.core import shape_syntax
from triton_parity.core.errors import InputError
from triton_parity.core.signature import TensorSpec
from triton_parity.core.triton import libtorch_rules

Shape = str | Sequence[int] | TensorSpec
DEFAULT_SHAPE = "3,32,32"


@dataclass(frozen=True)
class DeclaredInput:
    """An input as the user gave it. `batch_dim` is None if the shape does not mark the batch."""

    spec: TensorSpec
    batch_dim: int | None


def parse(
    given: Shape | Sequence[Shape], batch_dims: Mapping[str, int] | None = None
) -> list[DeclaredInput]:
    """Read one input or several. `batch_dims` has the batch dimension of TensorSpecs, by name."""
    is_one = isinstance(given, str | TensorSpec) or all(isinstance(item, int) for item in given)
    shapes: Any = [given] if is_one else given
    parsed = []
    for shape in shapes:
        if isinstance(shape, TensorSpec):
            parsed.append(DeclaredInput(shape, (batch_dims or {}).get(shape.name, 0)))
            continue
        text = shape if isinstance(shape, str) else ",".join(map(str, shape))
        without_batch, batch_dim = shape_syntax.take_batch(text)
        spec = shape_syntax.parse_input(without_batch if batch_dim else text)
        parsed.append(DeclaredInput(spec, batch_dim))
    for each in parsed:
        if each.spec.dtype not in libtorch_rules.TYPES - {"BYTES"}:
            raise InputError(f"A traced model cannot take {each.spec.dtype}.", "Use int64 or fp32.")
    return parsed


def with_defaults(inputs: list[DeclaredInput], known: Sequence[TensorSpec]) -> list[DeclaredInput]:
    """Fill in names, types and value ranges from the inputs that the source knows of."""
    by_name = {spec.name: spec for spec in known}
    if len(inputs) == 1 and len(by_name) > 1 and not inputs[0].spec.name:
        # One unnamed shape applies to every input, as to tokens and their mask.
        inputs = [replace(inputs[0], spec=replace(inputs[0].spec, name=name)) for name in by_name]
    merged = []
    for index, each in enumerate(inputs):
        spec, default = each.spec, by_name.get(each.spec.name)
        if default is None and not spec.name and index < len(by_name):
            default = known[index]
        if default is not None:
            dtype = default.dtype if spec.dtype == "FP32" else spec.dtype
            values = spec.values or default.values
            spec = replace(spec, name=default.name, dtype=dtype, values=values)
        merged.append(replace(each, spec=spec))
    return merged
