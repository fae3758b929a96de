"""Compiling a program into an AOTInductor package, which records what it was compiled for."""

import logging
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch._inductor import aoti_compile_and_package, exc
from torch.export.passes import move_to_device_pass

from triton_parity.convert.exporting import casting, pooling
from triton_parity.core.errors import RefusedError, UnavailableError, first_line
from triton_parity.core.signature import Signature
from triton_parity.runtime.formats import aoti_package
from triton_parity.runtime.formats.aoti_package import Compiled, Place

log = logging.getLogger(__name__)

_ALTERNATIVES = "It can still be served as it is, after `convert freeze`, or perhaps as ONNX."


def write(make_program: Callable[[], Any], signature: Signature, device: str, file: Path) -> Any:
    """Compile and return a program from `programs.program_of`. A second attempt needs a new one.

    Freezing treats the weights as constants, to fold and pack them. It fails on an upscaled output
    of variable size, and fixes a size whose example happens to equal a layer's width.
    """
    program = make_program()
    try:
        _compile(program, signature, device, file, freeze=True)
    except RefusedError as error:
        log.debug("Compiling again without freezing. %s", error.message)
        program = make_program()
        _compile(program, signature, device, file, freeze=False)
    return program


def _compile(program: Any, signature: Signature, device: str, file: Path, *, freeze: bool) -> None:
    _drop_writes_to_inputs(program)
    sizes = _variable_sizes(program)
    compiled = Compiled(signature, str(torch.__version__), _equal_sizes(sizes))
    settings = {
        "freezing": freeze,
        "cpp.dynamic_threads": True,  # Use the server's threads, and not this machine's number.
        "aot_inductor.metadata": {aoti_package.METADATA_KEY: compiled.to_text()},
    }
    try:
        with casting.silenced(), casting.as_exported(program), torch.no_grad():
            prepared = pooling.for_any_size(program)
            if device != "cpu":
                prepared = move_to_device_pass(prepared, device)
            aoti_compile_and_package(prepared, package_path=str(file), inductor_configs=settings)
    except (OSError, MemoryError):
        raise
    except Exception as error:  # The compiler raises many types.
        raise _failure(error) from None
    # The compiler fixes or ties a size with no error. Such a package reads beyond its inputs.
    after = _variable_sizes(program)
    if tied := [place for place, size in sizes.items() if after.get(place) != size]:
        number, axis = tied[0]
        raise RefusedError(
            f"AOTInductor cannot keep dimension {axis} of input {number} variable.",
            f"Trace the model with one size there. {_ALTERNATIVES}",
        )


def _drop_writes_to_inputs(program: Any) -> None:
    """`x *= 2` leaves a last copy into x. It would change the client's shared memory."""
    inputs = program.graph_signature.user_inputs
    for node in program.graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default):
        if node.args[0].name in inputs and not node.users:
            program.graph.erase_node(node)
    program.graph_module.recompile()


def _variable_sizes(program: Any) -> dict[Place, Any]:
    """Return the expression, such as `s21`, that each variable size has now."""
    nodes = {node.name: node for node in program.graph.find_nodes(op="placeholder")}
    return {
        (number, axis): size.node.expr
        for number, name in enumerate(program.graph_signature.user_inputs)
        for axis, size in enumerate(nodes[name].meta["val"].shape)
        if isinstance(size, torch.SymInt) and not size.node.expr.is_number
    }


def _equal_sizes(variable: dict[Place, Any]) -> tuple[tuple[Place, ...], ...]:
    """Return the sizes that the program takes for one, such as those of tokens and their mask."""
    places: dict[Any, list[Place]] = defaultdict(list)
    for place, size in variable.items():
        places[size].append(place)
    return tuple(tuple(group) for group in places.values() if len(group) > 1)


def _failure(error: Exception) -> RefusedError | UnavailableError:
    cause = getattr(error, "inner_exception", error)
    if isinstance(cause, exc.InvalidCxxCompiler):
        return UnavailableError(first_line(cause), "Install g++, or name another compiler in CXX.")
    if isinstance(cause, exc.CppCompileError):
        lines = [line for line in cause.output.splitlines() if "error" in line]
        return UnavailableError(
            f"The C++ compiler failed: {first_line(lines[0] if lines else cause.output)}",
            "AOTInductor needs a recent g++ with OpenMP, and Python's headers. CXX names another.",
        )
    reason = first_line(cause)
    return RefusedError(f"AOTInductor cannot compile this model: {reason}", _ALTERNATIVES)
