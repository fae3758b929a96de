"""Loading an ONNX graph to edit it, and saving it again. Graphs are `onnx_ir` objects."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from triton_parity.core import files
from triton_parity.core.errors import InputError, ParityError, first_line
from triton_parity.core.repository import model_files
from triton_parity.runtime.onnx import graph, library

Model = Any  # onnx_ir.Model
Node = Any  # onnx_ir.Node
Value = Any  # onnx_ir.Value

# A protobuf holds 2 GiB at most. The margin is for the graph, and for what later tools add to it.
EXTERNAL_DATA_ABOVE = 1536 * files.MIB
# The first opset that has BF16, and a scale for each channel in INT8, and its IR version.
_FIRST_OPSET, _FIRST_IR_VERSION = 13, 7
_READS_ONLY_SIZES = ("Shape", "Size")


def load(path: Path) -> Model:
    """Load a file as one sorted graph, in which every constant is an initializer."""
    ir, passes = library.load("onnx_ir"), library.load("onnx_ir.passes.common")
    model_files.data_files(path)
    with reporting_failures(f"Cannot read the graph of {path}"):
        proto = graph.load(path)
        proto.ir_version = max(proto.ir_version, _FIRST_IR_VERSION)
        opsets = [each.version for each in proto.opset_import if each.domain in ("", "ai.onnx")]
        if opsets and opsets[0] < _FIRST_OPSET:
            proto = library.load("onnx.version_converter").convert_version(proto, _FIRST_OPSET)
        model = ir.from_proto(proto)
        ir.external_data.set_base_dir(model.graph, path.parent)
        passes.InlinePass()(model)
        passes.RemoveInitializersFromInputsPass()(model)
        passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
        passes.TopologicalSortPass()(model)
    return model


def load_fp32(path: Path) -> Model:
    """Like `load`, but raise InputError for a graph that has a lower precision already."""
    precision = graph.read(path).precision
    if precision != "fp32":
        raise InputError(f"{path} is {precision.upper()}, not FP32.")
    return load(path)


def save(model: Model, file: Path) -> list[Path]:
    """Write the model, and return the files of external data that were written beside it."""
    ir = library.load("onnx_ir")
    size = sum(value.const_value.nbytes for value in model.graph.initializers.values())
    if size <= EXTERNAL_DATA_ABOVE:
        ir.save(ir.external_data.load_to_model(model), file, format="protobuf")
        return []
    data = file.with_name(f"{file.name}.data")
    ir.save(model, file, format="protobuf", external_data=data.name)
    return [data]


@contextmanager
def reporting_failures(what: str) -> Iterator[None]:
    """Raise InputError for a graph that the ONNX libraries cannot deal with."""
    try:
        yield
    except (ParityError, OSError, MemoryError):
        raise
    except Exception as error:  # They raise many types, each around the one before.
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        raise InputError(f"{what}: {first_line(cause)}") from error


def insert(
    before: Node,
    operator: str,
    inputs: Sequence[Value],
    attributes: Mapping[str, Any] | None = None,
) -> Value:
    """Insert a node with one output, and return that. Call `fix_names` after the last."""
    node = library.load("onnx_ir").node(operator, inputs, attributes)
    before.prepend(node)
    return node.outputs[0]


def put_after(value: Value, nodes: Sequence[Node]) -> None:
    """Insert nodes that read `value`. All else reads their result instead, under the same name."""
    result = nodes[-1].outputs[0]
    own_uses = [use for use in value.uses() if use.node in nodes]
    result.type, result.shape = value.type, value.shape
    result.name, value.name = value.name, f"{value.name}_unrounded"
    value.producer().append(nodes)
    value.replace_all_uses_with(result, replace_graph_outputs=True)
    for use in own_uses:
        use.node.replace_input_with(use.idx, value)


def infer_types(model: Model) -> None:
    """Give each value its type and shape, as far as ONNX can infer them."""
    library.load("onnx_ir.passes.common").ShapeInferencePass(strict_mode=False)(model)


def fix_names(model: Model) -> None:
    """Give every node and value a name of its own. Inputs and outputs keep theirs."""
    library.load("onnx_ir.passes.common").NameFixPass()(model)


def is_fp32(value: Value | None) -> bool:
    return value is not None and value.dtype == library.load("onnx_ir").DataType.FLOAT


def reads(node: Node) -> Iterator[Value]:
    """Yield a node's inputs, and the values that the nodes in its branches or its loop read."""
    yield from (value for value in node.inputs if value is not None)
    for body in bodies(node):
        for inner in body:
            yield from reads(inner)


def bodies(node: Node) -> list[Any]:
    """Return the graphs of an If, a Loop or a Scan."""
    kind = library.load("onnx_ir").AttributeType.GRAPH
    return [each.value for each in node.attributes.values() if each.type == kind]


def activations(model: Model) -> set[Value]:
    """Return the values that depend on the inputs' numbers: not weights, sizes or positions."""
    found = {value for each in model.graphs() for value in each.inputs}
    for node in model.graph.all_nodes():
        if node.op_type not in _READS_ONLY_SIZES and not found.isdisjoint(reads(node)):
            found.update(node.outputs)
    return found
