"""Building a model from SOURCE, as its owner has it."""

import functools
import hashlib
import importlib
import importlib.util
import inspect
import logging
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
from triton_parity.runtime.sources import hubs, pt2, restore_model, weights
from triton_parity.runtime.sources.hubs import Loaded

log = logging.getLogger(__name__)

_HUBS = {"torchvision": hubs.from_torchvision, "timm": hubs.from_timm, "hf": hubs.from_hugging_face}
_FORMS = (
    "SOURCE is file.py:name, package.module:name, torchvision:name, timm:name, hf:id, "
    "or a TorchScript or .pt2 file."
)


@dataclass(frozen=True)
class Source:
    name: str | nn.Module
    weights: Path | None = None
    weights_key: str | None = None
    arguments: Mapping[str, Any] = field(default_factory=dict)
    pretrained: bool = True
    trusted: bool = False
    ignore_weights: tuple[str, ...] = ()

    @property
    def from_hub(self) -> bool:
        return isinstance(self.name, str) and self.name.partition(":")[0] in _HUBS

    def describe(self) -> dict[str, Any]:
        """For the manifest."""
        return {
            "name": self.name if isinstance(self.name, str) else f"<{type(self.name).__name__}>",
            "weights": self.weights and str(self.weights),
            "weights_sha256": self.weights and files.sha256(self.weights),
            "weights_key": self.weights_key,
            "ignore_weights": list(self.ignore_weights),
            "arguments": {key: repr(value) for key, value in self.arguments.items()},
            "pretrained": self.pretrained,
        }


def user_line(error: BaseException) -> str:
    """Where in the user's code an error came from, as ` at file.py:12`."""
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if not graphs.is_library_file(frame.filename)]
    return f" at {own[-1].filename}:{own[-1].lineno}" if own else ""


@contextmanager
def opened(source: Source) -> Iterator[Loaded]:
    """The model as its owner built it: unwrapped, on the CPU, in eval mode, with its weights.

    The source's folder stays importable for the length of the block, as forward() may import.
    Afterwards the model is put back as it was.
    """
    if source.weights:
        files.require_file(source.weights, "weights file")
    with ExitStack() as stack:
        stack.enter_context(importing())
        stack.enter_context(_without_fused_attention())
        loaded = _build(source)
        model = loaded.model
        if isinstance(model, torch.jit.ScriptModule):
            model = script_io.reload(model)  # The conversion edits its graphs.
        elif not source.from_hub:
            stack.enter_context(restore_model.borrowed(model))
        yield _finish(replace(loaded, model=unwrap(model)), source)


@contextmanager
def _without_fused_attention() -> Iterator[None]:
    """Make nn.Transformer layers compute as they do in training.

    Their fused path decides on the mask's values, and has no TensorRT converter.
    """
    enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(enabled)


@contextmanager
def importing() -> Iterator[None]:
    """For running the user's code: what it prints is no result, and its imports are undone."""
    path, modules = list(sys.path), set(sys.modules)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        added = tuple(each for each in sys.path if each not in path)
        sys.path[:] = path
        # Or a later source's `utils.py` would be taken for this one's.
        for name in set(sys.modules) - modules:
            if _was_imported_from(name, added):
                del sys.modules[name]


def _was_imported_from(name: str, folders: Sequence[str]) -> bool:
    """Whether the module lies directly in one of the folders, or in a package that does."""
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


def _finish(loaded: Loaded, source: Source) -> Loaded:
    model = loaded.model
    if source.weights:
        weights.load_into(
            model,
            source.weights,
            key=source.weights_key,
            trusted=source.trusted,
            ignore=source.ignore_weights,
        )
    elif loaded.random_weights or _untrained(model):
        log.warning(
            "THE MODEL HAS RANDOM WEIGHTS: nothing loaded trained ones into it. A faithful "
            "conversion of it will pass every comparison, and answer nonsense. Pass --weights FILE."
        )
    if not isinstance(model, torch.fx.GraphModule) or "train" not in vars(model):
        model.eval()
    return replace(loaded, model=model.cpu())


def _untrained(model: nn.Module) -> bool:
    means = [b for name, b in model.named_buffers() if name.endswith("running_mean")]
    return bool(means) and not any(nn.parameter.is_lazy(mean) or mean.any() for mean in means)


def _build(source: Source) -> Loaded:
    if not isinstance(source.name, str):
        if not isinstance(source.name, nn.Module):
            raise InputError(
                f"The source is a {type(source.name).__name__}, not an nn.Module.", _FORMS
            )
        return Loaded(_outermost(source.name))
    where, _, name = source.name.rpartition(":")
    hub, _, identifier = source.name.partition(":")
    if hub in _HUBS and identifier:
        return _HUBS[hub](identifier, source.arguments, source.pretrained and not source.weights)
    if not where or "/" in name or "\\" in name:
        return _from_file(Path(source.name).expanduser(), source.trusted)
    found = find(where, name)
    with _blaming(source.name):
        return _instantiate(found, source)


def find(where: str, name: str) -> Any:
    """`name` in a file or a module. Call it inside `importing`."""
    with _blaming(f"{where}:{name}"):
        return _find(_import(where), name, where)


@contextmanager
def _blaming(source: str) -> Iterator[None]:
    try:
        yield
    except ParityError:
        raise
    except (Exception, SystemExit) as error:  # The user's code can raise anything.
        arguments = isinstance(error, TypeError) and "argument" in str(error)
        raise InputError(
            f"Building {source} failed{user_line(error)}: "
            f"{type(error).__name__}: {first_line(error)}",
            "Pass its arguments with --arg NAME=VALUE."
            if arguments
            else "--debug shows the traceback.",
        ) from error


def _from_file(path: Path, trusted: bool) -> Loaded:
    if path.suffix == ".py" or not path.is_file():
        problem = "needs the name of the model in it" if path.is_file() else "does not exist"
        raise InputError(f"The source {path} {problem}.", _FORMS)
    kind = detect.kind_of(path)
    if kind == "torchscript":
        return Loaded(script_io.load(path))
    if kind == "export":
        return pt2.load(path, trusted=trusted)
    if kind == "checkpoint":
        sys.path[:0] = [str(path.parent.resolve()), str(Path.cwd())]
        if isinstance(found := weights.read(path, trusted=trusted), nn.Module):
            return Loaded(_outermost(found))
    hint = f"Name the network too: convert trace file.py:Model --weights {path}"
    raise InputError(
        f"{path} is no model by itself: it is {detect.description(kind)}.",
        hint if kind in ("checkpoint", "safetensors") else _FORMS,
    )


def _import(where: str) -> ModuleType:
    if not where.endswith(".py"):
        sys.path.insert(0, str(Path.cwd()))
        return importlib.import_module(where)
    path = files.require_file(where, "source file").resolve()
    packages = [path.stem]
    while (path.parents[len(packages) - 1] / "__init__.py").exists():
        packages.insert(0, path.parents[len(packages) - 1].name)
    sys.path[:0] = [str(path.parent), str(path.parents[len(packages) - 1]), str(Path.cwd())]
    importlib.invalidate_caches()
    if len(packages) > 1 and not any("." in name for name in packages):
        return importlib.import_module(".".join(packages))
    name = path.stem
    if not name.isidentifier() or name in sys.modules:
        name = f"source_{hashlib.sha256(bytes(path)).hexdigest()[:8]}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _find(module: ModuleType, name: str, where: str) -> Any:
    try:
        return functools.reduce(getattr, name.split("."), module)
    except AttributeError:
        names = [key for key, value in vars(module).items() if callable(value) and key[0] != "_"]
        raise InputError(f"{where} has no '{name}'.", suggest(name, names)) from None


def _instantiate(found: Any, source: Source) -> Loaded:
    if isinstance(found, nn.Module):
        return Loaded(_outermost(found))

    def make(seed: int) -> Any:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            return found(**source.arguments) if callable(found) else found

    # The spare comes first, so that what a factory keeps in globals points at the real model.
    spare = None if source.weights else make(1)
    model = make(0)
    if not isinstance(model, nn.Module):
        raise InputError(f"{source.name} gives a {type(model).__name__}, not an nn.Module.", _FORMS)
    # Weights that depend on the seed were never loaded.
    pairs = () if spare is None else zip(model.parameters(), spare.parameters(), strict=False)
    random = any(nn.parameter.is_lazy(a) or not torch.equal(a, b) for a, b in pairs)
    return Loaded(_outermost(model), random_weights=random)


def _outermost(model: nn.Module) -> nn.Module:
    while True:
        if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
            model = model.module
        elif "_orig_mod" in (children := dict(model.named_children())):
            model = children["_orig_mod"]
        else:
            return model


def unwrap(model: nn.Module) -> nn.Module:
    """Take DataParallel and torch.compile off, at every depth."""
    if isinstance(model, torch.jit.ScriptModule):
        return model
    model = _outermost(model)
    vars(model).pop("_compiled_call_impl", None)
    if original := getattr(vars(model).get("forward"), "_torchdynamo_orig_callable", None):
        model.forward = original
    for name, child in model._modules.items():
        model._modules[name] = child if child is None else unwrap(child)
    return model
