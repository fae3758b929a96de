"""Warning of weights that were never trained, if an output that is served depends on them."""

import logging
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch

from triton_parity.core.errors import listing
from triton_parity.core.signature import Array

log = logging.getLogger(__name__)


def warn(names: Sequence[str] = ()) -> None:
    """Say that every answer is nonsense. `names` are the random weights, if some are trained."""
    log.warning(
        "THE MODEL HAS RANDOM WEIGHTS: nothing loaded trained ones into %s. A faithful "
        "conversion of it will pass every comparison, and answer nonsense. Pass --weights FILE.",
        listing(names, 4) or "it",
    )


def warn_if_used(
    tensors: Mapping[str, torch.Tensor], run: Callable[[], list[Array]], outputs: Sequence[str]
) -> None:
    """Find the outputs that these weights reach, by running the model with NaN in their place."""
    floats = {name: each for name, each in tensors.items() if each.is_floating_point()}
    if not floats:
        return
    before = run()
    originals = [(each, each.data) for each in floats.values()]
    try:
        for tensor, data in originals:
            tensor.data = torch.full_like(data, torch.nan)
        after = run()
    except Exception:  # The user's code can raise anything, and it did not before.
        return warn(list(floats))
    finally:
        for tensor, data in originals:
            tensor.data = data
    rows = zip(outputs, before, after, strict=False)
    sound = [name for name, old, new in rows if np.array_equal(old, new, equal_nan=True)]
    if not sound:
        warn(list(floats))
    elif len(sound) < len(outputs):
        log.warning(
            "Do not use %s: the source has no trained %s. To serve only the others, pass: %s",
            listing(f"the output '{name}'" for name in outputs if name not in sound),
            listing(floats, 3),
            " ".join(f"--output {name}" for name in sound),
        )
