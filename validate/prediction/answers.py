"""Reading a model's outputs as what they mean. Each `_as_` function returns None if they do not."""

import json
import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from triton_parity.core import tasks
from triton_parity.core.datasets import preprocessing
from triton_parity.core.datasets.batches import DataSpec
from triton_parity.core.datasets.text import encoding
from triton_parity.core.errors import ModelError, suggest
from triton_parity.core.signature import Array, Arrays
from triton_parity.runtime.runner import Runner
from triton_parity.validate import model_data
from triton_parity.validate.kinds import layout, sigmoid
from triton_parity.validate.measure import output_kinds
from triton_parity.validate.measure.output_kinds import CLASSES, LOGITS, SIGMOID
from triton_parity.validate.prediction import box_pixels, heads, word_tags
from triton_parity.validate.prediction.one_sample import Sample
from triton_parity.validate.prediction.result import Box, Guess, Prediction, Tag

log = logging.getLogger(__name__)

_MAX_ANSWER_TOKENS = 30


@dataclass(frozen=True)
class Reading:
    """An answer to one sample, and all that helps to read it."""

    runner: Runner
    data_spec: DataSpec
    sample: Sample
    answer: Arrays
    top: int
    multi_label: bool
    given_kinds: Mapping[str, str]

    @cached_property
    def kinds(self) -> dict[str, str]:
        """The outputs' kinds, as the user or else the manifest states them."""
        for name in sorted(self.given_kinds.keys() - self.answer.keys()):
            hint = suggest(name, self.answer)
            log.warning("--output-kind names '%s', which is no output. %s", name, hint)
        stated = model_data.stated_output_kinds([self.runner]) | dict(self.given_kinds)
        return {name: kind for name, kind in stated.items() if name in self.answer}

    @property
    def takes_image(self) -> bool:
        shapes = (spec.shape for spec in self.runner.signature.inputs)
        return any(preprocessing.layout(shape) in ("CHW", "HWC") for shape in shapes)

    def prediction(self, guesses: tuple[Guess, ...] = (), **fields: Any) -> Prediction:
        manifest = self.runner.identity.manifest
        description = manifest.description if manifest else None
        return Prediction(str(self.runner.identity), description, guesses, **fields)

    def require_finite(self, is_finite: object) -> None:
        if not np.all(np.asarray(is_finite)):
            message = f"{self.runner.identity} answered with NaN or infinity."
            raise ModelError(message, "Run: validate diagnose")


def decode(reading: Reading) -> Prediction:
    readers = (_as_ensemble, _as_transcript, _as_words, _as_boxes, _as_classes, _as_one_logit)
    return next(filter(None, (each(reading) for each in readers)), None) or _as_values(reading)


def _as_ensemble(reading: Reading) -> Prediction | None:
    """A model from `deploy ensemble` has decoded its own answer."""
    answer = dict(reading.answer)
    is_ours = reading.runner.signature.inputs[0].name == "text" and "truncated" in answer
    was_cut = is_ours and answer.pop("truncated").any()
    notes = ("The text was cut to the most tokens that the model takes.",) if was_cut else ()
    if {"labels", "scores"} <= answer.keys() and answer["labels"].dtype.hasobject:
        names = [name.decode(errors="replace") for name in answer["labels"][0, : reading.top]]
        ranked = zip(names, answer["scores"][0], strict=False)
        guesses = tuple(Guess(None, name, float(score)) for name, score in ranked)
        return reading.prediction(guesses, notes=notes)
    if is_ours and "tags" in answer and answer["tags"].dtype.hasobject:
        tags = tuple(Tag(**each) for each in json.loads(answer["tags"].item()))
        return reading.prediction(tags=tags, notes=notes)
    return replace(_as_values(replace(reading, answer=answer)), notes=notes) if is_ours else None


def _as_transcript(reading: Reading) -> Prediction | None:
    processor, logits = reading.data_spec.processor, reading.answer.get("logits")
    is_ctc = reading.data_spec.task == tasks.SPEECH_RECOGNITION and logits is not None
    if not (is_ctc and processor and processor.has_tokenizer) or "logits" in reading.given_kinds:
        return None
    assert logits is not None
    reading.require_finite(np.isfinite(logits))
    return reading.prediction(text=processor.tokenizer.decode(logits[0].argmax(-1).tolist()))


def _as_words(reading: Reading) -> Prediction | None:
    """Return a tagger's words, or the words that answer a question."""
    data_spec, texts, answer = reading.data_spec, reading.sample.texts, reading.answer
    tagged = heads.for_each_token(data_spec.signature, data_spec.task, len(data_spec.classes))
    names = [tagged.name] if tagged else ["start_logits", "end_logits"]
    is_meant = all(name in answer and name not in reading.given_kinds for name in names)
    if not (is_meant and len(texts) >= len(names) and encoding.has_tokenizer(data_spec)):
        return None
    encoder = encoding.Encoder(data_spec)
    limit = encoder.max_length
    encoded = encoder.tokenizer(*texts, truncation=limit is not None, max_length=limit)
    if not encoded.encodings:
        note = "This tokenizer does not say where its tokens lie, so no words can be shown."
        return replace(_as_values(reading), notes=(note,))
    (tokens,) = encoded.encodings
    real = slice(-len(tokens), None) if encoder.padding.left else slice(len(tokens))
    scores = np.array([answer[name][0, real] for name in names])
    if scores.shape[1] != len(tokens):
        return None
    reading.require_finite(np.isfinite(scores))
    if not tagged:
        return reading.prediction(tags=_answer_span(texts[1], tokens, scores))
    labels = heads.class_names(data_spec.classes, scores.shape[2])
    found = word_tags.tags_of(texts[0], word_tags.spans_of(tokens), scores[0], labels)
    return reading.prediction(tags=tuple(Tag(**each) for each in found))


def _answer_span(context: str, tokens: Any, logits: Array) -> tuple[Tag, ...]:
    """Return the likeliest span of the second text, or none if the first token is likelier."""
    allowed = np.array([text == 1 for text in tokens.sequence_ids])
    allowed[0] = True  # A model points there to say that the text holds no answer.
    starts, ends = output_kinds.softmax(np.where(allowed, logits, -np.inf))
    spans = np.tril(np.triu(np.outer(starts, ends)), _MAX_ANSWER_TOKENS - 1)
    spans[0, 1:] = 0
    first, last = np.unravel_index(spans.argmax(), spans.shape)
    if not first:
        return ()
    start, end = tokens.offsets[first][0], tokens.offsets[last][1]
    return (Tag(context[start:end], "answer", float(spans[first, last]), start, end),)


def _as_boxes(reading: Reading) -> Prediction | None:
    classes, answer = reading.data_spec.classes, reading.answer
    if not reading.takes_image:
        return None
    found = layout.detected(reading.runner.signature, answer, len(classes), reading.kinds)
    if found is None:
        return None
    where, (detected,) = found
    reading.require_finite(detected.is_finite)
    corners = box_pixels.in_image(detected.corners, reading.sample, reading.data_spec)
    boxes = []
    for number, score, each in zip(detected.labels, detected.scores, corners, strict=True):
        index = int(number) if where.labels else None
        label = "object" if index is None else f"class {index}"
        if index is not None and 0 <= index < len(classes):
            label = classes[index]
        boxes.append(Box(index, label, float(score), tuple(each.tolist())))
    shown = boxes[: reading.top]
    notes = [f"These are the best {len(shown)} of {len(boxes)} boxes; --top shows more."]
    others = {name: values for name, values in answer.items() if name not in where.outputs}
    classified = _as_classes(replace(reading, answer=others, given_kinds={}))
    return reading.prediction(
        classified.guesses if classified else (),
        boxes=tuple(shown),
        notes=tuple(notes) if len(shown) < len(boxes) else (),
    )


def _as_classes(reading: Reading) -> Prediction | None:
    classes, answer, stated = reading.data_spec.classes, reading.answer, reading.kinds
    guessed = output_kinds.kinds_of(reading.runner.signature, answer, len(classes), stated)
    kinds = guessed | stated
    names = [
        name
        for name, values in answer.items()
        if values.dtype.kind == "f" and values.ndim == 2 and values.shape[1] > 1
        if kinds[name] in (*CLASSES, SIGMOID)
    ]
    if not names:
        return None
    name = min(names, key=lambda name: name not in stated)
    values, kind, notes = answer[name][0], kinds[name], []
    reading.require_finite(np.isfinite(values))
    may_be_sigmoid = kind == LOGITS and name not in stated and "logit" not in name.lower()
    if kind == SIGMOID or (may_be_sigmoid and sigmoid.looks_like([values])):
        probabilities = values if _are_fractions(values) else _sigmoid(values)
    elif reading.multi_label:
        probabilities = _sigmoid(values)
    else:
        probabilities = output_kinds.probabilities(values, kind)
        applied = f"A softmax was applied to '{name}'."
        if may_be_sigmoid and not (classes or reading.takes_image):
            notes.append(f"{applied} If it holds no class scores: --output-kind {name}=values")
        elif may_be_sigmoid and _are_fractions(values):
            notes.append(f"{applied} If it holds probabilities: --output-kind {name}=sigmoid")
    return reading.prediction(_ranked(probabilities, reading), notes=tuple(notes))


def _as_one_logit(reading: Reading) -> Prediction | None:
    """One number decides a class only if there are class names, or the user says so."""
    classes, stated = reading.data_spec.classes, reading.kinds
    has_classes = len(classes) in (1, 2) or reading.multi_label
    for name, values in reading.answer.items():
        is_meant = stated[name] in (*CLASSES, SIGMOID) if name in stated else has_classes
        if values.dtype.kind != "f" or values.size != 1 or not is_meant:
            continue
        reading.require_finite(np.isfinite(values))
        is_logit = stated.get(name) == LOGITS or reading.multi_label or "logit" in name.lower()
        notes: tuple[str, ...] = ()
        if is_logit or not _are_fractions(values):
            values = _sigmoid(values)
        elif name not in stated and not re.search("prob|sigmoid", name, re.IGNORECASE):
            notes = (f"'{name}' was taken as a probability. If not: --output-kind {name}=logits",)
        yes = float(values.item())
        probabilities = np.array([yes] if len(classes) == 1 else [1 - yes, yes])
        return reading.prediction(_ranked(probabilities, reading), notes=notes)
    return None


def _as_values(reading: Reading) -> Prediction:
    classes, values, text = reading.data_spec.classes, {}, None
    wanted = heads.of_task(reading.runner.signature, reading.kinds)
    for name in dict.fromkeys([*reading.given_kinds, *(spec.name for spec in wanted)]):
        if name not in reading.answer:
            continue
        array = reading.answer[name][0, ...]
        if array.dtype.kind == "f":  # Minus infinity is a mask.
            reading.require_finite(np.isfinite(array) | np.isneginf(array))
        elif array.dtype.hasobject:
            array = np.vectorize(_as_text, otypes=[object])(array)
        elif array.size == 1 and 0 <= array.item() < len(classes):
            text = text or classes[array.item()]
        values[name] = array
    return reading.prediction(text=text, values=values)


def _as_text(value: object) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


def _are_fractions(values: Array) -> bool:
    return bool(values.min() >= 0 and values.max() <= 1)


def _sigmoid(logits: Array) -> Array:
    return np.asarray(np.exp(-np.logaddexp(0, -logits.astype("f8"))))


def _ranked(probabilities: Array, reading: Reading) -> tuple[Guess, ...]:
    names = heads.class_names(reading.data_spec.classes, len(probabilities))
    ranked = np.argsort(-probabilities, kind="stable")[: reading.top]
    return tuple(Guess(int(index), names[index], float(probabilities[index])) for index in ranked)
