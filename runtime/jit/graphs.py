"""Reading and editing TorchScript graphs. This uses torch's private IR bindings."""

import copy
import functools
import os
import re
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from triton_parity.runtime.jit.script_io import Script

Graph = Any
Node = Any
Value = Any

_OWN_FOLDERS = tuple(Path(__file__).parents[2] / name for name in ("runtime", "convert"))
_LIBRARY_FOLDERS = tuple(f"{folder}{os.sep}" for folder in (*torch.__path__, *_OWN_FOLDERS))
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
TENSOR = torch._C.TensorType.get()
TENSOR_LIST = torch._C.ListType.ofTensors()
CONTROL_FLOW = ("prim::If", "prim::Loop")
WRAPPED = "wrapped_model"
_PATH = "module_path"
_ENTER_MODULE = "+"
_LEAVE_MODULE = "-"
# These operators only copy or select values, though their schemas do not say so.
_MOVES = {"clone", "dropout", "dropout_", "type_as", "index", "index_select", "gather", "repeat"}


def walk(block: Any) -> Iterator[Node]:
    """Yield every node in the order of execution. The caller may edit the graph meanwhile."""
    for node in list(block.nodes()):
        inner = list(node.blocks())
        yield node
        for each in inner:
            yield from walk(each)


def operator(node: Node) -> str:
    """Return `conv2d` for `aten::conv2d`, or "" for a node that is not a tensor operator."""
    namespace, _, name = node.kind().partition("::")
    return "" if namespace == "prim" else str(name)


def is_tensor(value: Value) -> bool:
    return bool(value.type().kind() == "TensorType")


def is_in_place(node: Node) -> bool:
    return "!" in node.schema()  # As in `Tensor(a!) self`.


def writes_first_input(node: Node) -> bool:
    return "!" in node.schema().partition(",")[0]


def computes(node: Node) -> bool:
    """Return whether an operator computes new tensor values, as opposed to a view or a copy."""
    name = operator(node)
    if not name or name in _MOVES or not any(map(is_tensor, node.outputs())):
        return False
    # A result of `Tensor(a!)` is written in place, and one of `Tensor(a)` or `Tensor(*)` is a view.
    returns = node.schema().rpartition("->")[2]
    return "!" in returns or not re.search(r"\((\*|[a-z])\)", returns)


@contextmanager
def after(graph: Graph, node: Node) -> Iterator[None]:
    """Insert the nodes that the `with` block creates directly after `node`."""
    placeholder = graph.create("prim::Print", [], 0).insertAfter(node)
    with graph.insert_point_guard(placeholder):
        yield
    placeholder.destroy()


def insert(graph: Graph, kind: str, inputs: list[Value], result_type: Any = TENSOR) -> Value:
    """Add a node at the graph's insertion point, and return its output."""
    return graph.insertNode(graph.create(kind, inputs)).output().setType(result_type)


@functools.cache
def compiled(source: str) -> Any:
    return torch.jit.CompilationUnit(source)


@functools.cache
def compiled_inline(source: str, function: str) -> Graph:
    """Return the graph of one function in `source`, with its calls to the others inlined."""
    return getattr(compiled(source), function).inlined_graph


def destroy(node: Node) -> None:
    """Remove a node, and the constants that only it used, which frees their memory."""
    producers = dict.fromkeys(value.node() for value in node.inputs())
    node.destroy()
    for producer in producers:
        _destroy_if_unused_constant(producer)


def replace_input(node: Node, index: int, value: Value) -> None:
    """Replace a node's input, and free the old one if it is a constant with no other use."""
    producer = node.inputsAt(index).node()
    node.replaceInput(index, value)
    _destroy_if_unused_constant(producer)


def _destroy_if_unused_constant(node: Node) -> None:
    if node.kind() == "prim::Constant" and not node.hasUses():
        node.destroy()


def list_items(graph: Graph, value: Value) -> list[Value] | None:
    """Return the items of a list, or None if they are known only when the graph runs."""
    if isinstance(known := constant(value), list):
        return [graph.insertConstant(item) for item in known]
    return list(value.node().inputs()) if value.node().kind() == "prim::ListConstruct" else None


def constant(value: Value) -> Any:
    return value.toIValue() if value.node().kind() == "prim::Constant" else None


def named_inputs(node: Node) -> dict[str, Value]:
    if node.schema() == "(no schema)":
        return {}
    names = (argument.name for argument in torch._C.parse_schema(node.schema()).arguments)
    return dict(zip(names, node.inputs(), strict=False))


def source_line(node: Node) -> str:
    """Return `file.py:12` for the node's innermost frame in the user's code, or ""."""
    text = node.sourceRange()
    frames = re.findall(r"^(\S.*?)\((\d+)\): ", text, re.MULTILINE)
    frames += re.findall(r'File "(.*?)", line (\d+)', text)
    return next((f"{file}:{line}" for file, line in frames if not is_library_file(file)), "")


def is_library_file(file: str) -> bool:
    # An installed package may hold the model, and site-packages can lie in the standard library.
    is_standard = file.startswith(_STANDARD_LIBRARY) and "site-packages" not in file
    return is_standard or file.startswith(("<", "code/", *_LIBRARY_FOLDERS))


def path_of(node: Node) -> str | None:
    return str(node.s(_PATH)) if node.hasAttribute(_PATH) else None


def set_path(node: Node, path: str) -> None:
    node.s_(_PATH, path)


def user_path(path: str) -> str:
    """Return a module's name in the user's model, without the wrapper that scripting may need."""
    return "" if path == WRAPPED else path.removeprefix(WRAPPED + ".")


def is_inside(path: str, module: str) -> bool:
    return not module or path == module or path.startswith(module + ".")


def _attribute_chain(value: Value) -> list[str] | None:
    names = []
    while value.node().kind() == "prim::GetAttr":
        names.append(value.node().s("name"))
        value = value.node().input()
    return names[::-1] if value.node().kind() == "prim::Param" else None


def inline_with_paths(module: Script) -> None:
    """Flatten forward() in place, and mark each node with the module that it came from.

    torch's own inliner drops the names of ModuleLists from its scopes. So methods are inlined
    here, between marker nodes, and torch inlines only the plain functions.
    """
    graph = module.forward.graph
    while _inline_method_calls(module):
        pass
    torch._C._jit_pass_inline(graph)
    stack = [""]
    for node in walk(graph):
        marker = path_of(node) if node.kind() == "prim::Print" else None
        if marker == _LEAVE_MODULE:
            stack.pop()
            node.destroy()
        elif marker is not None:
            stack.append(marker.removeprefix(_ENTER_MODULE))
            node.destroy()
        elif operator(node) or node.kind() in CONTROL_FLOW:
            set_path(node, stack[-1])


def _inline_method_calls(module: Script) -> bool:
    """Inline one level of forward()'s calls to submodules. Return whether there were any."""
    graph = module.forward.graph

    def insert_marker(text: str) -> None:
        set_path(graph.insertNode(graph.create("prim::Print", [], 0)), text)

    modules = dict(module.named_modules(remove_duplicate=False))
    inlined = False
    for call in [node for node in walk(graph) if node.kind() == "prim::CallMethod"]:
        chain = _attribute_chain(call.inputsAt(0))
        # Python cannot read an attribute of another class, unless this process scripted that class.
        if chain is None or ".".join(chain) not in modules:
            continue
        callee = modules[".".join(chain)]._c
        with graph.insert_point_guard(call):
            insert_marker(_ENTER_MODULE + user_path(".".join(chain)))
            method = callee._get_method(call.s("name"))
            (result,) = graph.insertGraph(method.graph, list(call.inputs()))
            insert_marker(_LEAVE_MODULE)
        call.output().replaceAllUsesWith(result)
        call.destroy()
        inlined = True
    return inlined


def methods(module: Script) -> Iterator[tuple[Script, Graph]]:
    """Yield the graph of each method, with the module or submodule that it belongs to."""
    for owner in module.modules():
        for name in owner._c._method_names():
            yield owner, owner._c._get_method(name).graph


def follow_input_device(module: Script) -> None:
    """Replace each constant device by the device of a tensor argument.

    A method with no tensor argument uses a weight or a constant, which `map_location` moves.
    """
    for owner, graph in methods(module):
        constants = [node for node in walk(graph) if node.kind() == "prim::Constant"]
        devices = [node for node in constants if node.output().type().kind() == "DeviceObjType"]
        if not devices:
            continue
        with graph.insert_point_guard(next(graph.nodes())):
            tensor = _tensor_on_model_device(graph, owner, is_root=owner is module)
            device = insert(graph, "prim::device", [tensor], torch._C.DeviceObjType.get())
        for node in devices:
            node.output().replaceAllUsesWith(device)
            node.destroy()


def _tensor_on_model_device(graph: Graph, owner: Script, *, is_root: bool) -> Value:
    this, *arguments = graph.inputs()
    for argument in filter(is_tensor, arguments):
        # Tracing passes sizes between modules as tensors too, and those stay on the CPU.
        if is_root or argument.type().dim():
            return argument
    for name, _ in (*owner.named_parameters(), *owner.named_buffers()):
        if "." not in name:
            node = graph.insertNode(graph.create("prim::GetAttr", [this]).s_("name", name))
            return node.output().setType(TENSOR)
    return graph.insertConstant(torch.zeros(1))


def freeze(module: Script) -> Script:
    """Turn the weights into constants, without any other optimisation."""
    frozen = torch.jit._recursive.wrap_cpp_module(torch._C._freeze_module(module.eval()._c))
    follow_input_device(frozen)  # Constant folding can make a device constant again.
    return frozen


def copy_frozen(module: Script) -> Script:
    """Return a module with its own graph and state. Its constants share the original's memory."""
    return torch.jit._recursive.wrap_cpp_module(torch._C._freeze_module(copy.deepcopy(module._c)))


def has_state(frozen_graph: Graph) -> bool:
    """Return whether freezing left attributes, as it does those that forward() changes."""
    return bool(next(frozen_graph.inputs()).uses())


def optimize_frozen(graph: Graph) -> None:
    """Fold BatchNorm, sums and products into the convolutions and linear layers before them."""
    torch._C._jit_pass_optimize_frozen_graph(graph, True)


def remove_dead_code(graph: Graph) -> None:
    torch._C._jit_pass_dce(graph)
