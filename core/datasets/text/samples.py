"""Turning a stream of texts into samples of a model's inputs, and counting what was cut."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from triton_parity.core.datasets.batches import Batch, DataSpec
from triton_parity.core.datasets.rows.row_file import shorten
from triton_parity.core.datasets.text import encoding
from triton_parity.core.datasets.text.encoding import Encoder, Texts
from triton_parity.core.errors import InputError

# A tokenizer takes about a hundred times a text's size, whatever it then cuts off.
MAX_CHARACTERS = 1_000_000
_CHUNK_SAMPLES = 64
_CHUNK_CHARACTERS = 100_000
_NAME_CHARACTERS = 200


@dataclass(frozen=True)
class TextSample:
    place: str  # Such as `reviews.csv:12`.
    texts: Texts
    label: int

    @property
    def name(self) -> str:
        most = _NAME_CHARACTERS // len(self.texts)
        return f"{self.place} " + ", ".join(f'"{shorten(text, most)}"' for text in self.texts)


def batches(
    samples: Iterable[TextSample], data_spec: DataSpec, notes: dict[str, str]
) -> Iterator[Batch]:
    """Yield each sample alone, at its own length. `notes` tell of those yielded so far."""
    if encoding.takes_raw_text(data_spec.signature):
        for sample in map(_checked, samples):
            encoded = encoding.as_bytes(sample.texts, data_spec.signature, sample.place)
            inputs = {name: array[None] for name, array in encoded.inputs.items()}
            yield Batch(inputs, (sample.name,), np.array([sample.label]))
        return
    encoder = Encoder(data_spec)
    tally = _Tally(notes, encoder.max_length)
    for chunk in _chunks(map(_checked, samples)):
        results = encoder.encode([each.texts for each in chunk], [each.place for each in chunk])
        for sample, encoded in zip(chunk, results, strict=True):
            is_left_out = encoder.is_empty(encoded)
            tally.add(sample, was_cut=encoded.was_cut, is_left_out=is_left_out)
            if not is_left_out:
                yield data_spec.sample(encoded.inputs, sample.name, sample.label, encoder.padding)


def _checked(sample: TextSample) -> TextSample:
    for text in sample.texts:
        if len(text) > MAX_CHARACTERS:
            raise InputError(
                f"{sample.place} has a text of {len(text):,} characters; the limit is "
                f"{MAX_CHARACTERS:,}.",
                "Split it into shorter texts.",
            )
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(
                f"{sample.place} has half of a character, {text[error.start]!a}.",
                "That is left where a text was cut in the middle of an emoji. Remove it.",
            ) from None
    return sample


def _chunks(samples: Iterable[TextSample]) -> Iterator[list[TextSample]]:
    """Group the samples for the tokenizer, which takes either single texts or pairs."""
    chunk: list[TextSample] = []
    characters = 0
    for sample in samples:
        is_full = len(chunk) == _CHUNK_SAMPLES or characters > _CHUNK_CHARACTERS
        if chunk and (is_full or len(sample.texts) != len(chunk[0].texts)):
            yield chunk
            chunk, characters = [], 0
        chunk.append(sample)
        characters += sum(map(len, sample.texts))
    if chunk:
        yield chunk


class _Tally:
    """Keeps the notes up to date, since a reading may stop at any sample."""

    def __init__(self, notes: dict[str, str], max_length: int | None) -> None:
        self._notes = notes
        self._outcomes = {
            "cut": f"cut to {max_length} tokens",
            "empty": "empty, and sent all the same",
            "left out": "left out, for having no tokens",
        }
        self._total = 0
        self._counts: Counter[str] = Counter()
        self._first: dict[str, str] = {}

    def add(self, sample: TextSample, *, was_cut: bool, is_left_out: bool) -> None:
        self._total += 1
        is_empty = not is_left_out and not any(text.strip() for text in sample.texts)
        for topic, applies in (("cut", was_cut), ("empty", is_empty), ("left out", is_left_out)):
            if applies:
                self._counts[topic] += 1
                self._first.setdefault(topic, sample.place)
        noun = ("pair" if len(sample.texts) == 2 else "text") + ("s" if self._total > 1 else "")
        for topic, count in self._counts.items():
            verb, which = ("was", "It") if count == 1 else ("were", "The first")
            self._notes[topic] = (
                f"{count:,} of {self._total:,} {noun} {verb} {self._outcomes[topic]}. "
                f"{which} is {self._first[topic]}."
            )
