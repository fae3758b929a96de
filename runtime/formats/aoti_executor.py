"""Running an AOTInductor package under a config, with the checks on its inputs that it lacks."""

import threading
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from triton_parity.core.errors import InputError, ModelError, UnavailableError, first_line
from triton_parity.core.signature import fits
from triton_parity.core.triton import config as configs
from triton_parity.core.triton.config import Config
from triton_parity.runtime.executor import ConfigMismatchError, ForwardError
from triton_parity.runtime.formats import aoti_package, aoti_rules, archives
from triton_parity.runtime.formats.aoti_package import Compiled, Package
from triton_parity.runtime.jit import script_io
from triton_parity.runtime.torch_executor import TorchExecutor

_TYPE_NAMES = script_io.TYPE_NAMES | {torch.bfloat16: "BF16"}


class AotiExecutor(TorchExecutor):
    """It runs on the kind of device that the package was compiled for, whichever is asked for."""

    def __init__(self, config: Config, path: Path, device: str = "cpu") -> None:
        if errors := list(aoti_rules.config_problems(config)):
            raise ConfigMismatchError(errors)
        package = aoti_package.read(path)
        super().__init__(config, _device_for(path, package, device))
        self._compiled = package.compiled
        self._loader = _load(path, self.device)
        inputs, outputs = _paths(self._loader)
        if errors := list(aoti_rules.binding_problems(config, inputs, outputs)):
            raise ConfigMismatchError(errors)
        self._inputs = sorted(config.input, key=lambda t: _position("input", t, inputs))
        self._output_positions = [_position("output", t, outputs) for t in config.output]
        self._lock = threading.Lock()  # Triton runs one call at a time on each instance.

    def forward(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        tensors = [inputs[tensor.name] for tensor in self._inputs]
        if problem := next(self._input_problems(tensors), None):
            raise ModelError(f"PyTorch execute failure: {problem}.")
        try:
            with self._lock, torch.no_grad():
                # The package reads its inputs with the strides that it was compiled for.
                returned = self._loader.run([each.contiguous() for each in tensors])
        except RuntimeError as error:
            raise ForwardError(f"PyTorch execute failure: {first_line(error)}") from None
        outputs = {}
        for tensor, position in zip(self.config.output, self._output_positions, strict=True):
            outputs[tensor.name] = returned[position]
            declared, actual = configs.type_name(tensor), _type_name(returned[position])
            if actual != declared:
                raise ModelError(
                    f"configuration expects datatype TYPE_{declared} for output '{tensor.name}', "
                    f"model provides TYPE_{actual}."
                )
        return outputs

    def _input_problems(self, tensors: Sequence[Tensor]) -> Iterator[str]:
        limit = self.config.max_batch_size
        for declared, tensor in zip(self._inputs, tensors, strict=True):
            dtype, dims = configs.type_name(declared), configs.model_dims(declared)
            shape = (len(tensors[0]), *dims) if limit else dims
            if _type_name(tensor) != dtype or not fits(tensor.shape, shape):
                yield f"'{declared.name}' is {_describe(tensor)}, and not {dtype} {list(shape)}"
        if limit and not 1 <= len(tensors[0]) <= limit:
            yield f"the batch must have 1 to {limit} rows, not {len(tensors[0])}"
        if self._compiled:
            yield from _not_as_compiled(tensors, self._compiled)


def _not_as_compiled(tensors: Sequence[Tensor], compiled: Compiled) -> Iterator[str]:
    """The config may have been edited, and cannot say which sizes must be equal."""
    specs, limit = compiled.signature.inputs, compiled.signature.batch_limit
    for spec, tensor in zip(specs, tensors, strict=True):
        rows, *sample = tensor.shape if spec.batch_axis and tensor.dim() else (1, *tensor.shape)
        if _type_name(tensor) != spec.dtype or not spec.admits(sample) or not 1 <= rows <= limit:
            batches = f" in batches of up to {limit}" if spec.batch_axis else ""
            yield f"the package was compiled for {spec}{batches}, and not for {_describe(tensor)}"
    for group in compiled.equal_sizes:
        if len({tensors[number].shape[axis] for number, axis in group}) > 1:
            sizes = (
                f"dimension {axis} of '{specs[number].name}' is {tensors[number].shape[axis]}"
                for number, axis in group
            )
            yield f"the package needs these sizes to be equal: {', '.join(sizes)}"


def _type_name(tensor: Tensor) -> str:
    return _TYPE_NAMES.get(tensor.dtype, str(tensor.dtype))


def _describe(tensor: Tensor) -> str:
    return f"{_type_name(tensor)} {list(tensor.shape)}"


def _position(side: str, tensor: Any, paths: Sequence[str]) -> int:
    position = aoti_rules.position(side, tensor.name, paths)
    assert position is not None
    return position


def _device_for(path: Path, package: Package, asked: str) -> str:
    hint = "Compile it on the machine that serves it: convert aoti"
    if reason := aoti_package.why_not_here(package):
        raise UnavailableError(f"{path} cannot run here: {reason}.", hint)
    if package.device != "cuda":
        return "cpu"
    if not torch.cuda.is_available():
        raise UnavailableError(f"{path} was compiled for a GPU, and torch sees none.", hint)
    return "cuda" if asked == "cpu" else asked


def _load(path: Path, device: str) -> Any:
    """Use torch's loader directly: `aoti_load_package` probes the CPU with a C++ compiler."""
    if any(b"torchvision::" in text for _, text in archives.members(path, ".json")):
        import torchvision  # noqa: F401
    index = int(device.partition(":")[2] or -1)
    loader: Any = torch._C._aoti.AOTIModelPackageLoader
    try:
        return loader(str(path), aoti_package.MODEL_NAME, False, 1, index)
    except RuntimeError as error:
        raise InputError(
            f"torch {torch.__version__} cannot load {path}: {first_line(error)}",
            "If another torch or a custom operator made it, compile it again with this one.",
        ) from None


def _paths(loader: Any) -> tuple[list[str], list[str]]:
    """Return Triton's name for each of the package's flat inputs and outputs."""
    trees = []
    for text in loader.get_call_spec():
        spec = pytree.treespec_loads(text)
        trees.append(pytree.tree_unflatten([0] * spec.num_leaves, spec))
    (args, kwargs), result = trees
    return _leaves("ARGS", args) + _leaves("KWARGS", kwargs), _leaves("RESULT", result)


def _leaves(root: str, tree: Any) -> list[str]:
    if isinstance(tree, Mapping):
        return [path for key, item in tree.items() for path in _leaves(f"{root}[{key}]", item)]
    if isinstance(tree, list | tuple):
        return [path for key, item in enumerate(tree) for path in _leaves(f"{root}[{key}]", item)]
    return [root]
