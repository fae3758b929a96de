"""Building a model from SOURCE: Python code, a model file, a hub's name, or a module."""

import functools
import hashlib
import importlib
import importlib.util
import inspect
import sys
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, redirect_stdout
from dataclasses import dataclass, field, replace
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import nn

from triton_parity.core import files
from triton_parity.core.errors import InputError, ParityError, first_line, suggest
from triton_parity.runtime.formats import detect
from triton_parity.runtime.jit import graphs, script_io
from triton_parity.runtime.sources import (
    hubs,
    parts,
    pt2,
    random_weights,
    restore_model,
    torchvision_detectors,
    weights,
)
from triton_parity.runtime.sources.hubs import LoadedModel
from triton_parity.runtime.sources.hugging_face.load import from_hugging_face

_HUBS = {"torchvision": hubs.from_torchvision, "timm": hubs.from_timm, "hf": from_hugging_face}
_FORMS = (
    "SOURCE is file.py:name, package.module:name, torchvision:name, timm:name, hf:id, "
    "or a TorchScript or .pt2 file."
)


@dataclass(frozen=True)
class Source:
    """Where a model and its weights come from. See `convert.trace` for the fields."""

    name: str | nn.Module
    weights: Path | None = None
    weights_key: str | None = None
    arguments: Mapping[str, Any] = field(default_factory=dict)
    pretrained: bool = True
    trusted: bool = False
    ignore_weights: tuple[str, ...] = ()
    submodule: str | None = None

    @property
    def from_hub(self) -> bool:
        return isinstance(self.name, str) and self.name.partition(":")[0] in _HUBS

    @property
    def title(self) -> str:
        return self.name if isinstance(self.name, str) else f"<{type(self.name).__name__}>"

    def describe(self) -> dict[str, Any]:
        """Return the record of this source that a manifest stores."""
        return {
            "name": self.title,
            "weights": str(self.weights) if self.weights else None,
            "weights_sha256": files.sha256(self.weights) if self.weights else None,
            "weights_key": self.weights_key,
            "ignore_weights": list(self.ignore_weights),
            "arguments": {key: repr(value) for key, value in self.arguments.items()},
            "pretrained": self.pretrained,
            **({"submodule": self.submodule} if self.submodule else {}),
        }


def user_line(error: BaseException) -> str:
    """Return the user's line that raised an error, as " at file.py:12", or else ""."""
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if not graphs.is_library_file(frame.filename)]
    return f" at {own[-1].filename}:{own[-1].lineno}" if own else ""


@contextmanager
def open_model(source: Source) -> Iterator[LoadedModel]:
    """Yield the model: unwrapped, on the CPU, in eval mode, and with its weights loaded.

    The source's folder stays importable inside the block, since forward() may import from it.
    Afterwards the model is restored.
    """
    if source.weights:
        files.require_file(source.weights, "weights file")
    # The fast path branches on the mask's values, and has no TensorRT converter.
    with importing(), attention_fast_path(enabled=False), ExitStack() as stack:
        loaded = _build(source)
        model = loaded.model
        if isinstance(model, torch.jit.ScriptModule):
            model = script_io.reload(model)  # Use a copy: the conversion edits its graphs.
        elif not source.from_hub:
            stack.enter_context(restore_model.borrowed(model))
        yield _prepare(replace(loaded, model=unwrap(model)), source)


@contextmanager
def attention_fast_path(*, enabled: bool) -> Iterator[None]:
    """Turn the fused inference path of nn.Transformer layers on or off inside the block."""
    was_enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(enabled)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(was_enabled)


@contextmanager
def importing() -> Iterator[None]:
    """Send what the user's code prints to stderr, and undo its local imports afterwards."""
    path, modules = list(sys.path), set(sys.modules)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        added = tuple(each for each in sys.path if each not in path)
        sys.path[:] = path
        # Otherwise a later source that imports `utils` would get this source's `utils.py`.
        for name in set(sys.modules) - modules:
            if _was_imported_from(name, added):
                del sys.modules[name]


def _was_imported_from(name: str, folders: Sequence[str]) -> bool:
    """Return whether a module, or its top-level package, lies directly in one of the folders."""
    # Libraries put all sorts of objects into sys.modules, some of which import on any access.
    spec = inspect.getattr_static(sys.modules[name], "__spec__", None)
    if not isinstance(spec, ModuleSpec):
        return False
    top = name.partition(".")[0]
    homes = [Path(folder, top).absolute() for folder in folders]
    if spec.has_location and spec.origin:
        file = Path(spec.origin).absolute()
        return any(home in (*file.parents, file.parent / file.stem) for home in homes)
    is_namespace_package = spec.submodule_search_locations is not None
    return is_namespace_package and any(home.is_dir() for home in homes)


def _prepare(loaded: LoadedModel, source: Source) -> LoadedModel:
    model = loaded.model if loaded.whole is None else loaded.whole
    if source.weights:
        key, ignore = source.weights_key, source.ignore_weights
        weights.load_into(model, source.weights, key=key, trusted=source.trusted, ignore=ignore)
    elif loaded.random_weights or (not source.from_hub and _looks_untrained(model)):
        random_weights.warn()
        loaded = replace(loaded, random_tensors={})
    # An exported program replaces train() and eval() with functions that raise.
    if not (isinstance(model, torch.fx.GraphModule) and "train" in vars(model)):
        model.eval()
    loaded = replace(loaded, model=loaded.model.cpu(), whole=model)
    if source.submodule:
        loaded = parts.take(loaded, parts.find(model, source.submodule))
    if torchvision_detectors.is_detector(loaded.model):
        return torchvision_detectors.adapt(loaded)
    return loaded


def running_means(model: nn.Module) -> list[torch.Tensor]:
    return [buffer for name, buffer in model.named_buffers() if name.endswith("running_mean")]


def _looks_untrained(model: nn.Module) -> bool:
    """Return whether the model has BatchNorm layers, and none of them has seen any data."""
    means = running_means(model)
    return bool(means) and not any(nn.parameter.is_lazy(mean) or mean.any() for mean in means)


def _build(source: Source) -> LoadedModel:
    if not isinstance(source.name, str):
        if not isinstance(source.name, nn.Module):
            kind = type(source.name).__name__
            raise InputError(f"The source is a {kind}, not an nn.Module.", _FORMS)
        return LoadedModel(_unwrap_top(source.name))
    where, _, name = source.name.rpartition(":")
    hub, _, identifier = source.name.partition(":")
    if hub in _HUBS and identifier:
        pretrained = source.pretrained and not source.weights
        if hub == "hf":
            return from_hugging_face(identifier, source.arguments, pretrained, source.submodule)
        return _HUBS[hub](identifier, source.arguments, pretrained)
    if not where or "/" in name or "\\" in name:
        return _from_file(Path(source.name).expanduser(), source.trusted)
    definition = find(where, name)
    with _user_errors(source.name):
        return _instantiate(definition, source)


def find(where: str, name: str) -> Any:
    """Import the file or module `where`, and return its `name`. Call this inside `importing`."""
    with _user_errors(f"{where}:{name}"):
        module = _import(where)
        try:
            return functools.reduce(getattr, name.split("."), module)
        except AttributeError:
            names = [key for key, item in vars(module).items() if callable(item) and key[0] != "_"]
            raise InputError(f"{where} has no '{name}'.", suggest(name, names)) from None


@contextmanager
def _user_errors(source: str) -> Iterator[None]:
    """Turn any error from the user's code into an InputError that names the line."""
    try:
        yield
    except ParityError:
        raise
    except (Exception, SystemExit) as error:  # The user's code can raise anything.
        problem = f"{type(error).__name__}: {first_line(error)}"
        message = f"Building {source} failed{user_line(error)}: {problem}"
        raise InputError(message, _build_hint(error)) from error


def _build_hint(error: BaseException) -> str:
    if isinstance(error, TypeError) and "argument" in str(error):
        return "Pass its arguments with --arg NAME=VALUE."
    return "--debug shows the traceback."


def _from_file(path: Path, trusted: bool) -> LoadedModel:
    if path.suffix == ".py" or not path.is_file():
        problem = "needs the name of the model in it" if path.is_file() else "does not exist"
        raise InputError(f"The source {path} {problem}.", _FORMS)
    kind = detect.kind_of(path)
    if kind == "torchscript":
        return LoadedModel(script_io.load(path))
    if kind == "export":
        return pt2.load(path, trusted=trusted)
    if kind == "checkpoint":
        sys.path[:0] = [str(path.parent.resolve()), str(Path.cwd())]
        content = weights.read(path, trusted=trusted)
        if isinstance(content, nn.Module):
            return LoadedModel(_unwrap_top(content))
    hint = _FORMS
    if kind in ("checkpoint", "safetensors"):
        hint = f"Name the network too: convert trace file.py:Model --weights {path}"
    if kind == "onnx":
        hint = (
            f"To judge it against a traced model, run: convert add {path} --name NAME\n"
            "To use it with no PyTorch model, copy it to NAME/1/model.onnx in the repository."
        )
    raise InputError(f"{path} is no model by itself: it is {detect.description(kind)}.", hint)


def _import(where: str) -> ModuleType:
    if not where.endswith(".py"):
        sys.path.insert(0, str(Path.cwd()))
        return importlib.import_module(where)
    path = files.require_file(where, "source file").resolve()
    # A file inside a package is imported by its full name, so that its relative imports work.
    root, parts = path.parent, [path.stem]
    while root != root.parent and (root / "__init__.py").exists():
        parts.insert(0, root.name)
        root = root.parent
    sys.path[:0] = [str(path.parent), str(root), str(Path.cwd())]
    importlib.invalidate_caches()
    if len(parts) > 1 and not any("." in part for part in parts):
        return importlib.import_module(".".join(parts))
    name = path.stem
    if not name.isidentifier() or name in sys.modules:
        name = f"source_{hashlib.sha256(bytes(path)).hexdigest()[:8]}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _instantiate(definition: Any, source: Source) -> LoadedModel:
    if isinstance(definition, nn.Module):
        return LoadedModel(_unwrap_top(definition))

    def make(seed: int) -> Any:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            return definition(**source.arguments) if callable(definition) else definition

    # A second model, from another seed, shows whether the weights are random. It is built first,
    # so that any globals that the factory sets point at the real model.
    spare = None if source.weights else make(seed=1)
    model = make(seed=0)
    if not isinstance(model, nn.Module):
        raise InputError(f"{source.name} gives a {type(model).__name__}, not an nn.Module.", _FORMS)
    pairs = zip(model.named_parameters(), () if spare is None else spare.parameters(), strict=False)
    is_lazy = nn.parameter.is_lazy
    random = {name: a for (name, a), b in pairs if is_lazy(a) or not torch.equal(a, b)}
    matrices = [name for name, each in model.named_parameters() if is_lazy(each) or each.dim() > 1]
    # If some weights are trained, the others matter only where an output depends on them.
    is_random = bool(random) and (
        random.keys() >= set(matrices)
        or any(map(is_lazy, random.values()))
        or isinstance(model, torch.jit.ScriptModule)
    )
    return LoadedModel(_unwrap_top(model), random_weights=is_random, random_tensors=random)


def _unwrap_top(model: nn.Module) -> nn.Module:
    """Remove DataParallel and torch.compile from around a model, but not from its children."""
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return _unwrap_top(model.module)
    children = dict(model.named_children())
    return _unwrap_top(children["_orig_mod"]) if "_orig_mod" in children else model


def unwrap(model: nn.Module) -> nn.Module:
    """Remove DataParallel and torch.compile at every depth."""
    if isinstance(model, torch.jit.ScriptModule):
        return model
    model = _unwrap_top(model)
    vars(model).pop("_compiled_call_impl", None)
    if original := getattr(vars(model).get("forward"), "_torchdynamo_orig_callable", None):
        model.forward = original
    for name, child in model._modules.items():
        model._modules[name] = child if child is None else unwrap(child)
    return model
