"""Choosing the shapes of the requests that the linter sends to a model."""

import math
import re
from pathlib import Path

from triton_parity.core.errors import InputError
from triton_parity.core.repository import manifest as manifests
from triton_parity.core.repository import model_files
from triton_parity.core.signature import fill
from triton_parity.core.triton import config as configs
from triton_parity.core.triton.config import Config

# By input name: a size for each variable dimension, and the whole shape in a request.
Sizes = dict[str, list[int]]
Shapes = dict[str, tuple[int, ...]]

_COMMON_SIZES = (32, 8, 224, 4, 3, 2, 1, 16, 64, 128)
_SIZE_INCREASE = 32
_MAX_ELEMENTS = 1 << 25


def has_variable_dims(config: Config) -> bool:
    return any(-1 in tensor.dims for tensor in config.input)


def declared(config: Config, file: Path) -> list[Sizes]:
    """Return the smallest sizes that the file's manifest allows, and slightly larger ones.

    The list is empty unless the manifest matches the file and bounds every variable dimension.
    """
    try:
        manifest = manifests.Manifest.read(file.with_name(manifests.FILE))
    except InputError:
        return []
    specs = {spec.name: spec for spec in manifest.signature.inputs}
    smallest, larger = {}, {}
    for tensor in config.input:
        spec = specs.get(tensor.name)
        if spec is None or len(spec.bounds) != configs.model_dims(tensor).count(-1):
            return []
        variable = [each for size, each in zip(spec.shape, spec.sizes, strict=True) if size == -1]
        smallest[tensor.name] = [allowed[0] for allowed in variable]
        larger[tensor.name] = [_slightly_larger(allowed) for allowed in variable]
    if manifest.sha256 != model_files.sha256(file):
        return []
    return [smallest] if larger == smallest else [smallest, larger]


def guessed(config: Config) -> list[Sizes]:
    """Return sizes to try when none are declared. Fixed shapes need only one attempt."""
    sizes = _COMMON_SIZES if has_variable_dims(config) else (1,)
    return [_uniform(config, size) for size in sizes]


def named_in_error(config: Config, message: str) -> list[Sizes]:
    """Return a guess for each number in PyTorch's error, which often names the expected size."""
    numbers = {int(word) for word in re.findall(r"[1-9][0-9]{0,4}", message)}
    return [_uniform(config, size) for size in sorted(numbers)]


def shapes(config: Config, batch: int, sizes: Sizes) -> Shapes | None:
    """Return the input shapes of one request, or None if the request is too large to send."""
    batch_dim = (batch,) if config.max_batch_size else ()
    result = {t.name: batch_dim + fill(configs.model_dims(t), sizes[t.name]) for t in config.input}
    return result if sum(map(math.prod, result.values())) <= _MAX_ELEMENTS else None


def _slightly_larger(allowed: range) -> int:
    """Return an allowed size about _SIZE_INCREASE, and at least one step, above the smallest."""
    steps = max(_SIZE_INCREASE // allowed.step, 1)
    return allowed[min(steps, len(allowed) - 1)]


def _uniform(config: Config, size: int) -> Sizes:
    return {tensor.name: [size] * configs.model_dims(tensor).count(-1) for tensor in config.input}
