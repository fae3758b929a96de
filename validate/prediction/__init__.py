"""`validate predict`: one sample in, and out what fits the task: classes, tags, boxes or values."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from triton_parity.core import files
from triton_parity.core.errors import InputError
from triton_parity.validate import runners
from triton_parity.validate.checks.policy import Policy
from triton_parity.validate.model_data import DataOptions, data_spec_for
from triton_parity.validate.prediction import answers, one_sample
from triton_parity.validate.prediction.result import Box, Guess, Prediction, Tag
from triton_parity.validate.runners import Location, Model

__all__ = ["Box", "Guess", "Prediction", "Tag", "predict"]


def predict(
    model: Model,
    image: files.StrPath | None = None,
    *,
    text: str | Sequence[str] | None = None,
    row: str | Mapping[str, float] | Sequence[float] | None = None,
    top: int = 10,
    multi_label: bool = False,
    output_kinds: Mapping[str, str] | None = None,
    data_options: DataOptions | None = None,
    location: Location | None = None,
) -> Prediction:
    """Run a model on one sample, which is `image`, `text` or `row`.

    Args:
        model: `NAME[:VERSION][@local|@URL]`, or a Runner.
        image: An image, a clip, or any data file that holds one sample. `FILE:LINE` picks a row of
            a larger file, and `FILE[INDEX]` a sample of an array.
        text: A text, or a pair of texts.
        row: Numbers, in order or by heading. As a string, `41, 5.2` or `age=41, income=5.2`.
        top: How many classes or boxes to return.
        multi_label: Whether to apply a sigmoid to each class's logit, in place of a softmax.
        output_kinds: What an output holds, by its name, as for `compare`.
        data_options: Preprocessing, class names, columns and a tokenizer, in place of the model's.
        location: The repository, and where a named model runs.
    """
    request = one_sample.Request.of(image, text, row)
    if top < 1:
        raise InputError(f"--top must be at least 1, not {top}.")
    kinds = Policy(output_kinds=output_kinds or {}).output_kinds
    location = location or Location()
    runners.require_one_server(location)
    with runners.open_models([model], location) as (runner,):
        data_spec = replace(data_spec_for([runner], data_options or DataOptions()), labelled=False)
        sample = one_sample.read(request, data_spec)
        answer = runner.run(sample.inputs)
    reading = answers.Reading(runner, data_spec, sample, answer, top, multi_label, kinds)
    prediction = answers.decode(reading)
    return replace(prediction, notes=(*sample.notes, *prediction.notes))
