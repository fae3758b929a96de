"""An `nn.Module` or a function as either side of `compare`."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, cast

from triton_parity.core.datasets.readers import Data
from triton_parity.runtime.runner import Runner
from triton_parity.validate import runners
from triton_parity.validate.runners import Location, Model

ModelOrCallable = Model | Callable[..., Any]


@contextmanager
def open_models(
    models: Sequence[ModelOrCallable], location: Location, data: Data | None, *, will_simulate: bool
) -> Iterator[list[Runner]]:
    named = cast(Sequence[Model], models)
    with runners.open_models(named, location, will_simulate=will_simulate) as opened:
        yield opened
