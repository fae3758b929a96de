"""What an ONNX file says of itself: its tensors, opset, precision and data files."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError

from triton_parity.core.errors import InputError
from triton_parity.core.repository import model_files
from triton_parity.core.triton.onnx_rules import GraphTensor, Interface
from triton_parity.runtime.onnx import library

# ONNX's element types that Triton spells differently.
_TRITON_TYPES = {
    "FLOAT": "FP32",
    "FLOAT16": "FP16",
    "DOUBLE": "FP64",
    "BFLOAT16": "BF16",
    "STRING": "BYTES",
}
_INT8_OPERATORS = ("Quantize", "Dequantize", "QLinear", "Integer", "QGemm", "QAttention")
_TYPE_ATTRIBUTES = ("to", "output_dtype")


@dataclass(frozen=True)
class Graph:
    """An ONNX file's description.

    Attributes:
        interface: The tensors as they are declared. Triton goes by ONNX Runtime's inferred shapes,
            which `sessions.interface` gives.
        opset: The version of the standard operators, or None if the file imports none.
        ir_version: The version of the file format.
        precision: The coarsest number type in it: int4, fp4, fp8, int8, bf16, fp16 or fp32.
        producer: The program that wrote it, and its version.
        operators: The types of its nodes, such as `Conv`.
    """

    interface: Interface
    opset: int | None
    ir_version: int
    precision: str
    producer: str
    operators: frozenset[str] = frozenset()


def read(path: Path) -> Graph:
    """Describe an ONNX file without reading its external data, or raise InputError."""
    model = load(path)
    weights = {each.name for each in model.graph.initializer}
    weights |= {each.values.name for each in model.graph.sparse_initializer}
    interface = Interface(
        tuple(_tensor(each) for each in model.graph.input if each.name not in weights),
        tuple(_tensor(each) for each in model.graph.output),
        tuple(_tensor(each) for each in model.graph.input if each.name in weights),
    )
    opsets = (each.version for each in model.opset_import if each.domain in ("", "ai.onnx"))
    producer = f"{model.producer_name} {model.producer_version}".strip()
    operators = frozenset(node.op_type for node in nodes(model))
    precision = precision_of(model)
    return Graph(interface, next(opsets, None), model.ir_version, precision, producer, operators)


def load(path: Path, *, with_data: bool = False) -> Any:
    """Return a file's ModelProto, or raise InputError. External data are read only if asked for."""
    onnx = library.load("onnx")
    if with_data:
        model_files.data_files(path)
    try:
        return onnx.load(path, format="protobuf", load_external_data=with_data)
    except (DecodeError, ValueError, onnx.checker.ValidationError) as error:
        raise InputError(f"{path} is damaged: {error}", "Copy or export it again.") from None


def type_name(element: str) -> str:
    """Return Triton's name for one of ONNX's element types, such as FP32 for `float`."""
    return _TRITON_TYPES.get(element.upper(), element.upper())


def nodes(model: Any) -> Iterator[Any]:
    """Yield every node of a model: also those in its functions, branches and loops."""
    for graph in _graphs(model):
        yield from graph.node


def precision_of(model: Any) -> str:
    """Return the coarsest number type that a ModelProto computes in, or stores weights in."""
    operators = {node.op_type for node in nodes(model)}
    types = {_element_name(number) for number in _element_types(model)}
    bits = {
        a.i for n in nodes(model) if "NBits" in n.op_type for a in n.attribute if a.name == "bits"
    }
    if types & {"INT4", "UINT4", "INT2", "UINT2"} or bits - {8}:
        return "int4"
    for prefix, name in (("FLOAT4", "fp4"), ("FLOAT8", "fp8")):
        if any(each.startswith(prefix) for each in types):
            return name
    if bits or any(word in operator for operator in operators for word in _INT8_OPERATORS):
        return "int8"
    if "BFLOAT16" in types:
        return "bf16"
    return "fp16" if "FLOAT16" in types else "fp32"


def _graphs(model: Any) -> Iterator[Any]:
    pending = [model.graph, *model.functions]
    while pending:
        graph = pending.pop()
        yield graph
        for attribute in (each for node in graph.node for each in node.attribute):
            pending += [attribute.g] if attribute.HasField("g") else attribute.graphs


def _element_types(model: Any) -> Iterator[int]:
    """Yield the types of the outputs, weights, constants and casts."""
    yield from (each.type.tensor_type.elem_type for each in model.graph.output)
    for graph in _graphs(model):
        yield from (each.data_type for each in getattr(graph, "initializer", ()))
        for attribute in (each for node in graph.node for each in node.attribute):
            if attribute.HasField("t"):
                yield attribute.t.data_type
            elif attribute.name in _TYPE_ATTRIBUTES:
                yield attribute.i


def _element_name(number: int) -> str:
    known = library.load("onnx").TensorProto.DataType
    return str(known.Name(number)) if number in known.values() else f"TYPE {number}"


def _tensor(value: Any) -> GraphTensor:
    kind = value.type.WhichOneof("value") or "unknown"
    if kind != "tensor_type":
        return GraphTensor(value.name, f"{kind.removesuffix('_type')}(...)", ())
    tensor = value.type.tensor_type
    shape = [
        max(dim.dim_value, -1) if dim.HasField("dim_value") else -1 for dim in tensor.shape.dim
    ]
    return GraphTensor(value.name, type_name(_element_name(tensor.elem_type)), tuple(shape))
