"""What Triton's `torch_aoti` platform asks of a config, and what it fails to ask."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from triton_parity.core.signature import Signature, TensorSpec, fits
from triton_parity.core.triton import config as configs
from triton_parity.core.triton.config import Config
from triton_parity.core.triton.findings import Finding, error, warning
from triton_parity.core.triton.releases import Release

_NUMBERED = {"input": re.compile(r"INPUT__([0-9]+)"), "output": re.compile(r"OUTPUT__([0-9]+)")}
_BY_PATH = {
    "input": re.compile(r"(ARGS|KWARGS)(\[[^\[\]]+\])+"),
    "output": re.compile(r"RESULT(\[[^\[\]]+\])*"),
}
_PATHS_SINCE = Release("26.05")
_BATCHES_SINCE = Release("26.06")


def numbered_name(side: str, position: int) -> str:
    return f"{side.upper()}__{position}"


def position(side: str, name: str, paths: Sequence[str]) -> int | None:
    """Return which tensor a name stands for. `paths` has each one's other name, as in `ARGS[0]`."""
    if numbered := _NUMBERED[side].fullmatch(name):
        return int(numbered[1]) if int(numbered[1]) < len(paths) else None
    return paths.index(name) if name in paths else None


def _tensors(config: Config) -> Iterator[tuple[str, Any]]:
    yield from (("input", tensor) for tensor in config.input)
    yield from (("output", tensor) for tensor in config.output)


def config_problems(config: Config) -> Iterator[Finding]:
    """Yield the problems that stop the model loading, whatever the package holds."""
    for side, tensor in _tensors(config):
        if not (_NUMBERED[side].fullmatch(tensor.name) or _BY_PATH[side].fullmatch(tensor.name)):
            others = "ARGS[n] or KWARGS[key]" if side == "input" else "RESULT or RESULT[key]"
            yield error(
                "aoti-name",
                f"torch_aoti has no {side} '{tensor.name}'",
                f"Name it {side.upper()}__n, in capitals, or from 26.05 {others}.",
            )
        if configs.type_name(tensor) == "BYTES":
            cause = f"{side} '{tensor.name}' is a string, and a package has only tensors"
            yield error("aoti-data-type", cause, "Handle the text in a Python model before it.")


def release_problems(config: Config, release: Release) -> Iterator[Finding]:
    by_path = [t.name for side, t in _tensors(config) if _BY_PATH[side].fullmatch(t.name)]
    if by_path and release < _PATHS_SINCE:
        cause = f"Triton {release} does not know the name '{by_path[0]}'"
        yield error("release", cause, f"Use INPUT__n and OUTPUT__n, or {_PATHS_SINCE} or later.")
    if config.max_batch_size > 1 and release < _BATCHES_SINCE:
        cause = f"Triton {release} does not support batches above 1 for torch_aoti"
        yield warning("release", cause, f"Serve it with {_BATCHES_SINCE} or later.")


def binding_problems(
    config: Config, inputs: Sequence[str], outputs: Sequence[str]
) -> Iterator[Finding]:
    """Hold the config's names against the paths of the package's inputs and outputs."""
    paths = {"input": inputs, "output": outputs}
    for side, tensor in _tensors(config):
        if position(side, tensor.name, paths[side]) is None:
            cause = f"the package has no {side} '{tensor.name}'; it has {', '.join(paths[side])}"
            yield error("aoti-name", cause, f"Its {side}s are numbered from 0, in that order.")
    bound = [position("input", tensor.name, inputs) for tensor in config.input]
    for number, path in enumerate(inputs):
        if bound.count(number) != 1:
            cause = f"the config declares the package's input {path} {bound.count(number)} times"
            yield error(
                "aoti-name", cause, f"Declare it once, as {numbered_name('input', number)}."
            )


def paths_of(signature: Signature) -> tuple[list[str], list[str]]:
    """Return the paths in a package from `convert aoti`, which takes and returns plain tensors."""
    inputs = [f"ARGS[{number}]" for number in range(len(signature.inputs))]
    outputs = [f"RESULT[{number}]" for number in range(len(signature.outputs))]
    return inputs, outputs if len(outputs) > 1 else ["RESULT"]


def signature_problems(config: Config, compiled: Signature) -> Iterator[Finding]:
    """Yield where a config lets through what the package was not compiled for.

    Triton loads such a model, and returns wrong numbers with no error.
    """
    if config.max_batch_size > compiled.batch_limit:
        yield error(
            "aoti-signature",
            f"max_batch_size is {config.max_batch_size}, and the package was compiled for "
            f"{compiled.batch_limit} at most",
            "Lower it, or trace the model with a higher --max-batch-size and compile it again.",
        )
    paths = dict(zip(("input", "output"), paths_of(compiled), strict=True))
    specs = {"input": compiled.inputs, "output": compiled.outputs}
    for side, tensor in _tensors(config):
        number = position(side, tensor.name, paths[side])
        if number is not None and not _agrees(config, side, tensor, specs[side][number]):
            yield error(
                "aoti-signature",
                f"{side} '{tensor.name}' is {configs.type_name(tensor)} {list(tensor.dims)} in the "
                f"config, and the package was compiled for {specs[side][number]}",
                "Declare what it was compiled for: neither Triton nor the package checks this.",
            )


def _agrees(config: Config, side: str, tensor: Any, spec: TensorSpec) -> bool:
    dims = configs.model_dims(tensor)
    if spec.batch_axis and not config.max_batch_size:  # Then the config's shape holds the batch.
        dims = dims[1:] if dims else (0,)
    # An input may be narrower than the package's, and an output wider.
    shapes_fit = fits(dims, spec.shape) or (side == "output" and fits(spec.shape, dims))
    return configs.type_name(tensor) == spec.dtype and shapes_fit
