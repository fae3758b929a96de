"""`validate predict`: one image in, class names with probabilities out."""

from dataclasses import dataclass, replace

import numpy as np

from triton_parity.core import files
from triton_parity.core.datasets.readers import open_data, require_data
from triton_parity.core.errors import InputError, ModelError, listing
from triton_parity.core.signature import Arrays
from triton_parity.runtime.runner import Runner
from triton_parity.validate import runners
from triton_parity.validate.measure import output_kinds
from triton_parity.validate.model_data import DataOptions, data_spec_for
from triton_parity.validate.runners import Location, Model


@dataclass(frozen=True)
class Guess:
    """One class and its probability. `index` is None if the model returns only class names."""

    index: int | None
    label: str
    probability: float


@dataclass(frozen=True)
class Prediction:
    """The `NAME:VERSION` that answered, what it is, and its guesses from the likeliest down."""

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
    """Classify one image.

    Args:
        model: `NAME[:VERSION][@local|@URL]`, or a Runner.
        image: An image file, or any data file that holds one sample.
        top: How many classes to return.
        data_options: Preprocessing and class names to use in place of the manifest's.
        location: The repository, and where a named model runs.
    """
    require_data(image)
    if top < 1:
        raise InputError(f"--top must be at least 1, not {top}.")
    location = location or Location()
    runners.require_one_server(location)
    with runners.open_models([model], location) as (runner,):
        data_spec = replace(data_spec_for([runner], data_options or DataOptions()), labelled=False)
        dataset = open_data(image, data_spec)
        if dataset.size != 1:
            raise InputError(f"{image} holds {dataset.size} samples, and predict takes one.")
        answer = runner.run(next(dataset.read()).inputs)
    if {"labels", "scores"} <= answer.keys() and answer["labels"].dtype.hasobject:
        # A model from `deploy ensemble` returns names and scores that are already ranked.
        names = [name.decode(errors="replace") for name in answer["labels"][0, :top]]
        ranked = zip(names, answer["scores"][0], strict=False)
        guesses = tuple(Guess(None, name, float(score)) for name, score in ranked)
        return Prediction(str(runner.identity), None, guesses)
    manifest = runner.identity.manifest
    guesses = _guesses_from_scores(runner, answer, data_spec.classes, top)
    return Prediction(str(runner.identity), manifest.description if manifest else None, guesses)


def _guesses_from_scores(
    runner: Runner, answer: Arrays, classes: tuple[str, ...], top: int
) -> tuple[Guess, ...]:
    kinds = output_kinds.kinds_of(runner.signature, answer, len(classes), given={})
    output = next((name for name, kind in kinds.items() if kind in output_kinds.CLASSES), None)
    if output is None:
        outputs = listing(runner.signature.outputs)
        raise InputError(f"{runner.identity} is not a classifier: it returns {outputs}.")
    if not np.isfinite(answer[output]).all():
        raise ModelError(
            f"{runner.identity} answered with NaN or infinity.", "Run: validate diagnose"
        )
    probabilities = output_kinds.probabilities(answer[output], kinds[output])[0]
    if len(classes) != len(probabilities):
        classes = tuple(f"class {index}" for index in range(len(probabilities)))
    ranked = np.argsort(-probabilities, kind="stable")[:top]
    return tuple(Guess(int(index), classes[index], float(probabilities[index])) for index in ranked)
