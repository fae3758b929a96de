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
from triton_parity.core.repository import store as repository
from triton_parity.core.repository.store import Repository
from triton_parity.core.signature import TensorSpec, triton_type
from triton_parity.core.triton import libtorch_rules
from triton_parity.deploy.python_backend import generate
from triton_parity.deploy.python_backend.generate import Generated
from triton_parity.runtime.formats import archives, detect, tensorrt_engine


def python_model(
    model: str | None = None,
    *,
    name: str | None = None,
    max_batch_size: int | None = None,
    repo: files.StrPath = repository.DEFAULT,
) -> Generated:
    """Wrap a TorchScript model of the repository; by default the one that `select` chose."""
    store = Repository(repo)
    artifact = generate.resolve(store, model)
    detect.require_torchscript(artifact.path)
    signature = variants.call_signature(artifact)
    if max_batch_size is not None:
        if not 0 <= max_batch_size <= signature.max_batch_size:
            raise InputError(
                f"{artifact} was checked for a max_batch_size of up to {signature.max_batch_size}."
            )
        signature = replace(signature, max_batch_size=max_batch_size)
    if any(spec.dtype == "BYTES" for spec in (*signature.inputs, *signature.outputs)):
        raise InputError(
            f"{artifact} takes or returns strings.", "Wrap it in a function of your own."
        )
    unbatched = not signature.max_batch_size
    code = generate.render(
        "torchscript",
        max_batch_size=signature.max_batch_size,
        inputs=generate.declared(signature.inputs),
        outputs=generate.declared(signature.outputs),
        add_batch=[unbatched and spec.batch_axis for spec in signature.inputs],
        drop_batch=[unbatched and spec.batch_axis for spec in signature.outputs],
        scalars=[not spec.shape for spec in signature.inputs],
        positions=libtorch_rules.output_positions(artifact.config),
        engine=bool(tensorrt_engine.engines_in(artifact.path)),
        torchvision=archives.uses_torchvision(artifact.path),
        cpu_only=bool(artifact.manifest and artifact.manifest.options.get("cpu_only")),
    )
    # Under its usual name, Triton would take the folder for a libtorch model.
    return generate.publish(
        store, name or f"{artifact.name}_python", code, {"module.pt": artifact.path}
    )


def python_function(
    source: str,
    inputs: Sequence[str | TensorSpec],
    outputs: Sequence[str | TensorSpec] = (),
    *,
    name: str | None = None,
    max_batch_size: int = 0,
    repo: files.StrPath = repository.DEFAULT,
) -> Generated:
    """Wrap `file.py:function`, which takes numpy arrays and returns one, a tuple or a dict.

    Tensors are written as for `--input-shape`. Without `outputs`, the function is run to find them.
    The file is copied, with the modules beside it that it imports.
    """
    where, _, function_name = source.rpartition(":")
    if not where.endswith(".py") or not function_name.isidentifier():
        raise InputError(f"Cannot read '{source}'.", "Write file.py:function.")
    if not inputs or max_batch_size < 0:
        raise InputError(
            "A function needs an input, and a batch limit of 0 or more.", "Pass --input INPUT0=4."
        )
    path = files.require_file(where, "source file").resolve()
    given = _specs(inputs, "INPUT")
    from triton_parity.runtime.sources import load

    with load.importing():
        function = load.find(where, function_name)
        if not callable(function):
            raise InputError(f"{source} is not a function.")
        by_keyword = {spec.name for spec in given} <= inspect.signature(function).parameters.keys()
        returned = _specs(outputs, "OUTPUT") or _discover(
            function, given, max_batch_size, by_keyword
        )
    code = generate.render(
        "function",
        max_batch_size=max_batch_size,
        inputs=generate.declared(given),
        outputs=generate.declared(returned),
        file=path.name,
        function=function_name,
        by_keyword=by_keyword,
    )
    content = {
        f"user/{file.relative_to(path.parent).as_posix()}": file for file in _local_modules(path)
    }
    return generate.publish(Repository(repo), name or function_name, code, content)


def _specs(given: Sequence[str | TensorSpec], prefix: str) -> list[TensorSpec]:
    parsed = (shape_syntax.parse_input(each) if isinstance(each, str) else each for each in given)
    specs = [
        replace(spec, name=spec.name or f"{prefix}{at}", shape=spec.shape or (1,))
        for at, spec in enumerate(parsed)
    ]
    if len({spec.name for spec in specs}) < len(specs):
        raise InputError(f"The names {listing(spec.name for spec in specs)} are not all different.")
    return specs


def _discover(
    function: Any, inputs: Sequence[TensorSpec], limit: int, by_keyword: bool
) -> list[TensorSpec]:
    runs = []
    for count, at in ((1, 0), (min(max(limit, 1), 3), 1)):
        arrays = synthetic.random_inputs(inputs, count, at=(at,))
        named = {key: array if limit else array[0] for key, array in arrays.items()}
        try:
            returned = function(**named) if by_keyword else function(*named.values())
        except Exception as error:  # The user's code can raise anything.
            raise InputError(
                f"The function fails on random {listing(inputs)}: {type(error).__name__}: "
                f"{first_line(error)}",
                "Correct --input, or declare its results with --output so that it need not be run.",
            ) from error
        if not isinstance(returned, dict):
            returned = {
                f"OUTPUT{i}": v
                for i, v in enumerate(returned if isinstance(returned, tuple) else [returned])
            }
        runs.append({str(key): np.asarray(value) for key, value in returned.items()})
        if limit and any(array.shape[:1] != (count,) for array in runs[-1].values()):
            raise InputError(
                f"For a batch of {count}, the function returns "
                f"{listing(list(a.shape) for a in runs[-1].values())}.",
                "Return one row for each sample, or pass --max-batch-size 0.",
            )
    specs = []
    for key, array in runs[0].items():
        pairs = list(zip(array.shape, runs[1][key].shape, strict=True))[bool(limit) :]
        specs.append(
            TensorSpec(key, triton_type(array.dtype), tuple(a if a == b else -1 for a, b in pairs))
        )
    return specs


def _local_modules(path: Path) -> list[Path]:
    found = [path]
    for file in found:
        for node in ast.walk(ast.parse(file.read_bytes())):
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
            names += [node.module] if isinstance(node, ast.ImportFrom) and node.module else []
            for top in (name.partition(".")[0] for name in names):
                near = [path.with_name(f"{top}.py"), *sorted((path.parent / top).rglob("*.py"))]
                found += [each for each in near if each.is_file() and each not in found]
    return found
