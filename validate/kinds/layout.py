"""Working out, from the reference's first answers, what each output is and how to compare it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from triton_parity.core.datasets.batches import Batch
from triton_parity.core.errors import InputError
from triton_parity.core.signature import Array, Arrays, Signature, TensorSpec
from triton_parity.validate.kinds import (
    boxes,
    class_map,
    padding,
    queries,
    ranking,
    sequences,
    sigmoid,
    values,
)
from triton_parity.validate.kinds.boxes import Detected, DetectionLayout
from triton_parity.validate.kinds.padding import Padding
from triton_parity.validate.kinds.values import ValueLayout
from triton_parity.validate.measure import output_kinds
from triton_parity.validate.measure.output_kinds import (
    CLASS_MAP,
    CLASSES,
    DETECTIONS,
    DISCRETE,
    EMBEDDING,
    LOGITS,
    RANKING,
    SIGMOID,
    VALUES,
)


@dataclass(frozen=True)
class Layout:
    kinds: dict[str, str]
    values: dict[str, ValueLayout]  # For the outputs that are compared as numbers.
    paddings: dict[str, Padding | None]
    detections: DetectionLayout | None
    rows_vary: frozenset[str]  # The outputs whose shape depends on the input's values.
    deciding: str | None  # The output to compare with the labels.

    def rows_may_differ(self, name: str) -> bool:
        """Return whether two sound models can give this output different shapes."""
        return name in self.rows_vary or self.kinds[name] == DETECTIONS


def recognise(
    signature: Signature,
    batches: Sequence[Batch],
    answers: Sequence[Arrays],
    class_count: int,
    given: Mapping[str, str],
) -> Layout:
    """Raises InputError if an output cannot be of the kind that the user has `given`."""
    answers = [{spec.name: each[spec.name] for spec in signature.outputs} for each in answers]
    rows_vary = frozenset(name for name in answers[0] if _rows_vary(name, batches, answers))
    ranks_agree = all(len({each[name].ndim for each in answers}) == 1 for name in answers[0])
    detections = boxes.recognise(answers, rows_vary, given) if ranks_agree else None
    if detections is None and (by_query := queries.recognise(answers, class_count, given)):
        detections = queries.with_stand_ins(by_query, answers)
    guessed = output_kinds.kinds_of(signature, answers[0], class_count, given)
    answered = [(batch.inputs, answer) for batch, answer in zip(batches, answers, strict=True)]

    kinds, paddings, layouts = {}, {}, {}
    for spec in signature.outputs:
        name, arrays = spec.name, [answer[spec.name] for answer in answers]
        if detections and name in detections.outputs:
            kinds[name] = DETECTIONS
            continue
        if name in given:
            kind = _given_kind(spec, given[name], guessed[name], arrays[0])
        else:
            kind = _refined_kind(name, guessed[name], arrays)
        is_pooled = kind == EMBEDDING or (kind in CLASSES and arrays[0].shape[1] == class_count)
        can_be_padded = not is_pooled and all(each.ndim == len(spec.shape) + 1 for each in arrays)
        paddings[name] = padding.recognise(signature, spec, answered) if can_be_padded else None
        kinds[name] = VALUES if name in rows_vary and kind in (*CLASSES, EMBEDDING) else kind
        if kind not in (CLASS_MAP, RANKING):
            layouts[name] = _value_layout(signature, spec, kinds[name], paddings[name], answered)
    deciding = _deciding_output(answers, kinds, guessed)
    return Layout(kinds, layouts, paddings, detections, rows_vary, deciding)


def detected(
    signature: Signature, answer: Arrays, class_count: int, given: Mapping[str, str]
) -> tuple[DetectionLayout, list[Detected]] | None:
    """Return where an answer has detections, and each sample's, best first. None if it has none."""
    rows_vary = frozenset(spec.name for spec in signature.outputs if spec.shape[:1] == (-1,))
    found = boxes.recognise([answer], rows_vary, given)
    found = found or queries.recognise([answer], class_count, given)
    if found is None:
        return None
    samples = range(len(answer[found.boxes.output]))
    return found, [found.read(answer, row).best_first() for row in samples]


def _rows_vary(name: str, batches: Sequence[Batch], answers: Sequence[Arrays]) -> bool:
    pairs = zip(batches, answers, strict=True)
    shapes = {(batch.form, answer[name].shape[1:]) for batch, answer in pairs}
    return len(shapes) > len({batch.form for batch in batches})


def _refined_kind(name: str, guessed: str, arrays: Sequence[Array]) -> str:
    if class_map.are_pixels(arrays):
        return VALUES
    if guessed == DISCRETE:
        return RANKING if ranking.looks_like(name, arrays) else CLASS_MAP
    if class_map.floats_look_like(arrays):
        return CLASS_MAP
    if guessed in (LOGITS, VALUES) and "logit" not in name.lower() and sigmoid.looks_like(arrays):
        return SIGMOID
    return guessed


def _given_kind(spec: TensorSpec, kind: str, guessed: str, array: Array) -> str:
    if kind == DETECTIONS:
        raise InputError(
            f"The output {spec} cannot be read as detections.",
            "They need boxes of [N, 4] with scores of [N] or of [N, classes] beside them, or rows "
            "that hold both.",
        )
    if kind == RANKING and (array.ndim < 2 or array.dtype.hasobject):
        raise InputError(f"The output {spec} is no list of indexes, so it cannot be a ranking.")
    if array.dtype.hasobject:
        return CLASS_MAP
    if kind in (CLASS_MAP, RANKING) and array.dtype.kind == "f":
        finite = array[np.isfinite(array)]
        if (finite != finite.round()).any():
            raise InputError(
                f"The output {spec} holds fractions, and a {kind} holds whole numbers.",
                "For scores and other amounts, the kind is `values`.",
            )
    if kind in (*CLASSES, EMBEDDING) and kind != guessed:
        # These need one vector of floats for each sample.
        return CLASS_MAP if guessed == DISCRETE else VALUES
    return kind


def _value_layout(
    signature: Signature,
    spec: TensorSpec,
    kind: str,
    padded: Padding | None,
    answered: Sequence[tuple[Arrays, Arrays]],
) -> ValueLayout:
    aligned = []
    for inputs, answer in answered:
        array = answer[spec.name]
        real = padded.real_positions(inputs, array.shape) if padded else None
        aligned.append(values.align(array, array, real))
    # Configs often write -1 for a fixed size. With fixed inputs, one size in all answers shows it.
    inputs_vary = any(-1 in each.shape for each in signature.inputs)
    shapes = [each.expected.shape for each in aligned]
    fixed_axes = [
        axis
        for axis, declared in enumerate(spec.shape, 1)
        if (declared != -1 or not inputs_vary) and _has_one_size(shapes, axis)
    ]
    input_sizes = [values.input_sizes(inputs) for inputs, _ in answered]
    return ValueLayout(
        kind,
        padded,
        *values.channels(aligned, fixed_axes),
        usual_size=values.usual_size([each.sizes for each in aligned]),
        usual_input_sizes={
            name: values.usual_size([each[name] for each in input_sizes]) for name in input_sizes[0]
        },
        vectors=sequences.recognise(spec.name, [answer for _, answer in answered]),
    )


def _has_one_size(shapes: Sequence[tuple[int, ...]], axis: int) -> bool:
    sizes = {shape[axis] if axis < len(shape) else 0 for shape in shapes}
    return len(sizes) == 1 and min(sizes) > 1


def _deciding_output(
    answers: Sequence[Arrays], kinds: Mapping[str, str], guessed: Mapping[str, str]
) -> str | None:
    """Return the first output of class scores, or else a class index or a single sigmoid."""
    for name, kind in kinds.items():
        if kind in CLASSES or (kind in (SIGMOID, CLASS_MAP) and guessed[name] in CLASSES):
            return name
    for name, kind in kinds.items():
        is_index = kind == CLASS_MAP and answers[0][name].dtype.kind in "iu"
        is_single = all(answer[name].shape[1:] in ((), (1,)) for answer in answers)
        if (is_index or kind == SIGMOID) and is_single:
            return name
    return None
