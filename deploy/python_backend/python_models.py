"""A self-contained `model.py` for an artifact, or for a user's function."""

import ast
import inspect
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from triton_parity.convert import variants
from triton_parity.core import files, shape_syntax
from triton_parity.core.datasets import synthetic
from triton_parity.core.errors import InputError, first_line, listing
from triton_parity.core.repository import model_files
from triton_parity.core.repository.store import DEFAULT, WRAPPED_GRAPH, Artifact, Repository
from triton_parity.core.signature import Array, TensorSpec, triton_type
from triton_parity.core.triton import libtorch_rules, onnx_rules
from triton_parity.deploy.python_backend import generate
from triton_parity.deploy.python_backend.generate import Generated
from triton_parity.runtime import local
from triton_parity.runtime.formats import archives, detect, tensorrt_engine

# The values for a template, and the files that its model.py loads.
_Parts = tuple[dict[str, Any], dict[str, Path]]


def python_model(
    model: str | None = None,
    *,
    name: str | None = None,
    max_batch_size: int | None = None,
    repo: files.StrPath = DEFAULT,
) -> Generated:
    """Publish a TorchScript or ONNX model as a Python-backend model that needs no config.pbtxt.

    Args:
        model: The model to wrap. By default the selected model, or `pt`.
        name: The new model's name. By default `MODEL_python`.
        max_batch_size: A batch limit no higher than the model's own.
        repo: The model repository.
    """
    store = Repository(repo)
    artifact = generate.deployable(store, model)
    kind = _wrappable_kind(artifact)
    signature = variants.call_signature(artifact)
    if max_batch_size is not None:
        limit = signature.max_batch_size
        if not 0 <= max_batch_size <= limit:
            raise InputError(f"{artifact} was checked for a max_batch_size of up to {limit}.")
        signature = replace(signature, max_batch_size=max_batch_size)
    if any(spec.dtype == "BYTES" for spec in (*signature.inputs, *signature.outputs)):
        raise InputError(f"{artifact} takes or returns strings.", "Wrap it in your own function.")
    unbatched = not signature.max_batch_size
    values, content = _PARTS[kind](artifact)
    code = generate.render(
        kind,
        max_batch_size=signature.max_batch_size,
        inputs=generate.declarations(signature.inputs),
        outputs=generate.declarations(signature.outputs),
        add_batch=[unbatched and spec.batch_axis for spec in signature.inputs],
        drop_batch=[unbatched and spec.batch_axis for spec in signature.outputs],
        scalars=[not spec.shape for spec in signature.inputs],
        **values,
    )
    return generate.publish(store, name or f"{artifact.name}_python", code, content)


def _torchscript_parts(artifact: Artifact) -> _Parts:
    values = {
        "positions": libtorch_rules.output_positions(artifact.config),
        "engine": bool(tensorrt_engine.engines_in(artifact.path)),
        "torchvision": archives.uses_torchvision(artifact.path),
        "cpu_only": bool(artifact.manifest and artifact.manifest.options.get("cpu_only")),
    }
    return values, {"module.pt": artifact.path}  # For model.pt, Triton would choose libtorch.


def _onnx_parts(artifact: Artifact) -> _Parts:
    """The files go into a folder: for a model.onnx beside model.py, Triton would choose ONNX."""
    local.open_runner(artifact, "cpu")  # Raises if the file does not load under its config.
    graph = {model_files.ONNX_FILE: artifact.path, **model_files.data_files(artifact.path)}
    values = {"optimization": onnx_rules.optimization_level(artifact.config)}
    return values, {f"{WRAPPED_GRAPH}/{name}": path for name, path in graph.items()}


# For each format that has a template of its name.
_PARTS = {"torchscript": _torchscript_parts, "onnx": _onnx_parts}


def _wrappable_kind(artifact: Artifact) -> str:
    refusal = f"`deploy python` handles only TorchScript and ONNX, so it cannot wrap {artifact}"
    hint = "Name the model that it was made from, or serve it as it is."
    if not artifact.path.is_file():
        raise InputError(f"{refusal}: it has no {artifact.path.name}.", hint)
    kind = detect.kind_of(artifact.path)
    if kind not in _PARTS:
        raise InputError(f"{refusal}: it is {detect.description(kind)}.", hint)
    return kind


def python_function(
    source: str,
    inputs: Sequence[str | TensorSpec],
    outputs: Sequence[str | TensorSpec] = (),
    *,
    name: str | None = None,
    max_batch_size: int = 0,
    repo: files.StrPath = DEFAULT,
) -> Generated:
    """Publish a function as a Python-backend model, with the local modules that it imports.

    Args:
        source: `file.py:function`. It takes numpy arrays, and returns one, a tuple or a dict.
        inputs: The input tensors, written as for `--input-shape`.
        outputs: The output tensors. By default the function is run to find them.
        name: The model's name. By default the function's.
        max_batch_size: The batch limit, or 0 if the arrays have no batch dimension.
        repo: The model repository.
    """
    filename, _, function_name = source.rpartition(":")
    if not filename.endswith(".py") or not function_name.isidentifier():
        raise InputError(f"Cannot read '{source}'.", "Write file.py:function.")
    if not inputs or max_batch_size < 0:
        raise InputError(
            "A function needs an input, and a batch limit of 0 or more.", "Pass --input INPUT0=4."
        )
    path = files.require_file(filename, "source file").resolve()
    input_specs = _specs(inputs, "INPUT")
    from triton_parity.runtime.sources import load

    with load.importing():
        function = load.find(filename, function_name)
        if not callable(function):
            raise InputError(f"{source} is not a function.")
        parameters = inspect.signature(function).parameters
        by_keyword = all(spec.name in parameters for spec in input_specs)
        output_specs = _specs(outputs, "OUTPUT")
        if not output_specs:
            output_specs = _infer_outputs(function, input_specs, max_batch_size, by_keyword)
    code = generate.render(
        "function",
        max_batch_size=max_batch_size,
        inputs=generate.declarations(input_specs),
        outputs=generate.declarations(output_specs),
        file=path.name,
        function=function_name,
        by_keyword=by_keyword,
    )
    return generate.publish(Repository(repo), name or function_name, code, _files_to_copy(path))


def _specs(given: Sequence[str | TensorSpec], prefix: str) -> list[TensorSpec]:
    parsed = (shape_syntax.parse_input(each) if isinstance(each, str) else each for each in given)
    specs = [
        replace(spec, name=spec.name or f"{prefix}{index}", shape=spec.shape or (1,))
        for index, spec in enumerate(parsed)
    ]
    if len({spec.name for spec in specs}) < len(specs):
        raise InputError(f"The names {listing(spec.name for spec in specs)} are not all different.")
    return specs


def _infer_outputs(
    function: Any, inputs: Sequence[TensorSpec], max_batch_size: int, by_keyword: bool
) -> list[TensorSpec]:
    """Run the function on its smallest and its largest inputs. A size that differs becomes -1."""
    runs = []
    for count, size_fraction in ((1, 0), (min(max(max_batch_size, 1), 3), 1)):
        arrays = synthetic.random_inputs(inputs, count, fractions=(size_fraction,))
        if not max_batch_size:
            arrays = {name: array[0] for name, array in arrays.items()}
        try:
            returned = function(**arrays) if by_keyword else function(*arrays.values())
        except Exception as error:  # The user's code can raise anything.
            raise InputError(
                f"The function fails on random {listing(inputs)}: {type(error).__name__}: "
                f"{first_line(error)}",
                "Correct --input, or declare its results with --output so that it need not be run.",
            ) from error
        outputs = _by_name(returned)
        if max_batch_size and any(array.shape[:1] != (count,) for array in outputs.values()):
            raise InputError(
                f"For a batch of {count}, the function returns "
                f"{listing(list(array.shape) for array in outputs.values())}.",
                "Return one row for each sample, or pass --max-batch-size 0.",
            )
        runs.append(outputs)
    smallest, largest = runs
    specs = []
    for name, array in smallest.items():
        sizes = zip(array.shape, largest[name].shape, strict=True)
        shape = tuple(small if small == large else -1 for small, large in sizes)
        sample_shape = shape[1:] if max_batch_size else shape
        specs.append(TensorSpec(name, triton_type(array.dtype), sample_shape))
    return specs


def _by_name(returned: Any) -> dict[str, Array]:
    if isinstance(returned, dict):
        return {str(name): np.asarray(value) for name, value in returned.items()}
    values = returned if isinstance(returned, tuple) else (returned,)
    return {f"OUTPUT{index}": np.asarray(value) for index, value in enumerate(values)}


def _files_to_copy(path: Path) -> dict[str, Path]:
    """Return `path`, and the modules and packages beside it that it imports, directly or not."""
    modules = [path]
    for file in modules:  # The list grows during the loop.
        for node in ast.walk(ast.parse(file.read_bytes())):
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
            if isinstance(node, ast.ImportFrom) and node.module:
                names = [node.module]
            for top in (name.partition(".")[0] for name in names):
                local = [path.with_name(f"{top}.py"), *sorted((path.parent / top).rglob("*.py"))]
                modules += [each for each in local if each.is_file() and each not in modules]
    return {f"user/{file.relative_to(path.parent).as_posix()}": file for file in modules}
