"""`validate predict`: one image in, class names with probabilities out."""

from dataclasses import dataclass, replace

import numpy as np

from triton_parity.core import files
from triton_parity.core.datasets.readers import open_data, require_data
from triton_parity.core.errors import InputError, ModelError, listing
from triton_parity.validate import runners
from triton_parity.validate.measure import output_kinds
from triton_parity.validate.runners import DataOptions, Location, Model


@dataclass(frozen=True)
class Guess:
    """An ensemble that returns labels gives no `index`."""

    index: int | None
    label: str
    probability: float


@dataclass(frozen=True)
class Prediction:
    """`model` is the name and version that answered. `guesses` begin with the likeliest."""

    model: str
    description: str | None
    guesses: tuple[Guess, ...]


def predict(
    model: Model,
    image: files.StrPath,
    *,
    top: int = 10,
    data_options: DataOptions | None = None,
    location: Location | None = None,
) -> Prediction:
    require_data(image)
    if top < 1:
        raise InputError(f"--top must be at least 1, not {top}.")
    with runners.open_models([model], location or Location()) as (runner,):
        wanted = replace(runners.wanted_by([runner], data_options or DataOptions()), labelled=False)
        dataset = open_data(image, wanted)
        if dataset.size != 1:
            raise InputError(f"{image} holds {dataset.size} samples, and predict takes one.")
        answer = runner.run(next(dataset.read()).inputs)
    if {"labels", "scores"} <= answer.keys() and answer["labels"].dtype.hasobject:
        ranked = zip(answer["labels"][0, :top], answer["scores"][0], strict=False)
        named = (
            Guess(None, label.decode(errors="replace"), float(score)) for label, score in ranked
        )
        return Prediction(str(runner.identity), None, tuple(named))
    kinds = output_kinds.kinds_of(runner.signature, answer, len(wanted.classes), {})
    name = next((name for name, kind in kinds.items() if kind in output_kinds.CLASSES), None)
    if name is None:
        raise InputError(
            f"{runner.identity} is no classifier: it returns {listing(runner.signature.outputs)}."
        )
    if not np.isfinite(answer[name]).all():
        raise ModelError(
            f"{runner.identity} answered with NaN or infinity.", "Run: validate diagnose"
        )
    chances = output_kinds.probabilities(answer[name], kinds[name])[0]
    names = wanted.classes if len(wanted.classes) == len(chances) else ()
    guesses = (
        Guess(int(at), names[at] if names else f"class {at}", float(chances[at]))
        for at in np.argsort(-chances, kind="stable")[:top]
    )
    manifest = runner.identity.manifest
    return Prediction(
        str(runner.identity), manifest.description if manifest else None, tuple(guesses)
    )
