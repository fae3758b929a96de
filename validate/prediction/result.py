"""What `predict` returns."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from triton_parity.core.signature import Array
from triton_parity.validate.reports.report import plain

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Guess:
    """One class and its probability. `index` is None if the model returns only class names."""

    index: int | None
    label: str
    probability: float


@dataclass(frozen=True)
class Tag:
    """A word or a phrase with its tag. It is `[start:end]` of the text that was given."""

    text: str
    label: str
    probability: float
    start: int
    end: int


@dataclass(frozen=True)
class Box:
    """A detection. `corners` are left, top, right and bottom, in the given image's pixels."""

    index: int | None
    label: str
    score: float
    corners: tuple[float, ...]


@dataclass(frozen=True)
class Prediction:
    """A model's answer to one sample, in the fields that fit its task.

    Attributes:
        model: The `NAME:VERSION` that answered.
        description: What that model is.
        guesses: A classifier's classes, from the likeliest down.
        tags: A tagger's words, or the answer to a question. None for any other model.
        boxes: A detector's boxes, from the best down. None for any other model.
        text: A speech model's transcript, or the name of a class that came as a number.
        values: The outputs by name, without a batch dimension, if none of the above fits them.
        notes: What the reader should know, such as that the sample was cut.
    """

    model: str
    description: str | None
    guesses: tuple[Guess, ...]
    tags: tuple[Tag, ...] | None = None
    boxes: tuple[Box, ...] | None = None
    text: str | None = None
    values: Mapping[str, Array] = field(default_factory=dict, compare=False)
    notes: tuple[str, ...] = ()

    def to_json(self) -> dict[str, Any]:
        """Return the prediction as `--json` writes it."""
        values = {name: array.tolist() for name, array in self.values.items()}
        fields = plain(replace(self, values={})) | {"values": plain(values)}
        return {"format_version": FORMAT_VERSION, **fields}
