"""Warning of weights that were never trained, if an output that is served depends on them."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch

from triton_parity.core.errors import listing
from triton_parity.core.signature import Array, Arrays
from triton_parity.runtime.jit import script_io
from triton_parity.runtime.sources.flatten_io import Call
from triton_parity.runtime.sources.hubs import LoadedModel

log = logging.getLogger(__name__)


def warn(names: Sequence[str] = ()) -> None:
    """Say that every answer is nonsense. `names` are the random weights, if some are trained."""
    log.warning(
        "THE MODEL HAS RANDOM WEIGHTS: nothing loaded trained ones into %s. A faithful "
        "conversion of it will pass every comparison, and answer nonsense. Pass --weights FILE.",
        listing(names, 4) or "it",
    )


def warn_if_used(loaded: LoadedModel, call: Call, batches: Sequence[Arrays]) -> None:
    """Find the outputs that `random_tensors` reach, by running the model with NaN in them."""
    random = {key: each for key, each in loaded.random_tensors.items() if each.is_floating_point()}
    if not random:
        return

    def run(inputs: Arrays) -> dict[str, Array]:
        with torch.no_grad(), script_io.quiet():
            returned = call.invoke(loaded.model, [*map(script_io.to_torch, inputs.values())])
        return {key: script_io.to_numpy(each) for key, each in call.named_outputs(returned).items()}

    changed: dict[str, bool] = {}
    try:
        for inputs in batches:
            before = run(inputs)
            with _as_nan(list(random.values())):
                after = run(inputs)
            for name, old in before.items():
                changed[name] = changed.get(name) or not np.array_equal(old, after[name], True)
            if all(each.dtype.kind == "f" for each in before.values()):
                break  # Only an index can stay as it was by chance.
    except Exception:  # The user's code can raise anything. The audit reports a fault of its own.
        changed = {}
    names = call.picked if len(call.picked) == len(changed) else list(changed)
    outputs = dict(zip(names, changed.values(), strict=True))
    if all(outputs.values()):
        warn(list(random))
    elif any(outputs.values()):
        log.warning(
            "Do not use %s: the source has no trained %s. To serve only the others, pass: %s",
            listing(f"the output '{name}'" for name, is_random in outputs.items() if is_random),
            listing(random, 3),
            " ".join(f"--output {name}" for name, is_random in outputs.items() if not is_random),
        )


@contextmanager
def _as_nan(tensors: Sequence[torch.Tensor]) -> Iterator[None]:
    originals = [(each, each.data) for each in tensors]
    try:
        for tensor, data in originals:
            tensor.data = torch.full_like(data, torch.nan)
        yield
    finally:
        for tensor, data in originals:
            tensor.data = data
