"""An `nn.Module` or a function as either side of `compare`.

torch is imported only if there is one, since comparing served models needs none.
"""

import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import Any, cast

from triton_parity.core.datasets import synthetic
from triton_parity.core.datasets.readers import Data
from triton_parity.core.errors import InputError
from triton_parity.core.repository.manifest import Manifest
from triton_parity.runtime.runner import Runner
from triton_parity.validate import runners
from triton_parity.validate.model_data import DataOptions
from triton_parity.validate.runners import Location, Model

ModelOrCallable = Model | Callable[..., Any]

# A size that is the same in this many items of the data is taken to be fixed.
_ITEMS_SEEN = 16


class _Previewed:
    """A stream whose first items have been looked at, and are still part of it."""

    def __init__(self, data: Iterable[Any]) -> None:
        self._rest = iter(data)
        self.first_items = list(islice(self._rest, _ITEMS_SEEN))

    def __iter__(self) -> Iterator[Any]:
        return chain(self.first_items, self._rest)


def _is_python(model: object) -> bool:
    is_runner = all(hasattr(model, name) for name in ("signature", "identity", "run"))
    return callable(model) and not is_runner


def previewable(data: Data | None, models: Sequence[ModelOrCallable]) -> Data | None:
    """Return the data in a form in which `open_models` can look at it without using any up."""
    if data is None or isinstance(data, str | os.PathLike | Mapping | Sequence):
        return data
    if not all(map(_is_python, models)):
        return data
    # Reports describe an iterable by the name of its class.
    return cast(Data, type(type(data).__name__, (_Previewed,), {})(data))


@contextmanager
def open_models(
    models: Sequence[ModelOrCallable],
    location: Location,
    data: Data | None,
    *,
    will_simulate: bool,
    data_options: DataOptions | None = None,
) -> Iterator[list[Runner]]:
    """Yield a Runner for each model, in order. `data` is what `previewable` returned."""
    for model in models:
        if not (isinstance(model, str | os.PathLike) or callable(model) or hasattr(model, "run")):
            raise InputError(
                f"A {type(model).__name__} cannot be compared.",
                "Give a model's name, a golden file, a Runner, an nn.Module or a function.",
            )
    targets = [cast(Callable[..., Any], model) for model in models if _is_python(model)]
    others = [cast(Model, model) for model in models if not _is_python(model)]
    is_reference = _is_python(models[0])
    with ExitStack() as stack:
        opened: list[Runner] = []
        own: list[Runner] = []
        if others:
            simulate = will_simulate and not is_reference
            opened = stack.enter_context(
                runners.open_models(others, location, will_simulate=simulate)
            )
        if targets:
            options = data_options or DataOptions()
            simulate = will_simulate and is_reference
            own = stack.enter_context(
                _open_python(targets, opened, data, options, simulate=simulate)
            )
        in_python, elsewhere = iter(own), iter(opened)
        yield [next(in_python if _is_python(model) else elsewhere) for model in models]


@contextmanager
def _open_python(
    targets: Sequence[Callable[..., Any]],
    others: Sequence[Runner],
    data: Data | None,
    options: DataOptions,
    *,
    simulate: bool,
) -> Iterator[list[Runner]]:
    """Yield a Runner for each target. With `simulate`, the first can be simulated if it traces."""
    from triton_parity.runtime.python_model import Caller, PythonModel
    from triton_parity.validate import python_runner, python_signature, python_simulation

    models = list(map(PythonModel, targets))
    with ExitStack() as stack:
        for model in models:
            stack.enter_context(model.evaluating())
        traced = _traced_manifest(others[0]) if others else None
        if others:
            signature = others[0].signature
            example = synthetic.random_inputs(signature.inputs, min(signature.batch_limit, 2))
        else:
            signature, inputs = python_signature.infer(models[0], _first_items(data), options)
            example = dict(inputs)

        opened = []
        for index, model in enumerate(models):
            namesakes = sum(each.name == model.name for each in models[:index])
            name = f"{model.name} #{namesakes + 1}" if namesakes else model.name
            caller = Caller(model, signature.inputs, traced)
            opened.append(python_runner.PythonRunner(caller, signature, example, name))
        if simulate:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            simulations = python_simulation.prepare(opened[0], example, folder)
            opened[0].identity = replace(opened[0].identity, simulations=simulations)
        yield list(opened)


def _first_items(data: Data | None) -> Sequence[Any] | Path | str:
    if data is None:
        raise InputError(
            "Every model is a module or a function, so only the data can tell their inputs.",
            "Pass data, such as data=[torch.randn(64, 16)].",
        )
    if isinstance(data, str | os.PathLike):
        return os.fspath(data)
    if isinstance(data, _Previewed):
        return data.first_items
    if isinstance(data, Iterator):
        raise InputError("Looking at an iterator would use up its samples.", "Pass a list.")
    return [data] if isinstance(data, Mapping) else list(islice(data, _ITEMS_SEEN))


def _traced_manifest(other: Runner) -> Manifest | None:
    """Return the manifest that records how the other side, or its parent, called its source."""
    artifact = other.identity.artifact
    if artifact and artifact.manifest and (parent := artifact.manifest.parent):
        artifact = artifact.repo.find(f"{parent.name}:{parent.version}")
    manifest = artifact.manifest if artifact else None
    if manifest is None or "inputs" not in manifest.options:
        return None
    names = [[spec.name for spec in each.inputs] for each in (manifest.signature, other.signature)]
    return manifest if names[0] == names[1] else None
