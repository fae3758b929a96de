"""Working out a signature from the data, for when every model is a module or a function.

The data do not say whether an item is a sample or a batch, or whether pixels are to be normalised.
Each reading of them is therefore tried on the reference, until one gives an answer for each sample.
"""

import os
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from triton_parity.core.datasets import npz, to_inputs
from triton_parity.core.datasets.batches import Batch, DataSpec
from triton_parity.core.datasets.preprocessing import Preprocessing
from triton_parity.core.datasets.readers import Data, open_data
from triton_parity.core.errors import InputError, ModelError, first_line
from triton_parity.core.signature import Arrays, Signature, TensorSpec, triton_type
from triton_parity.runtime.python_model import Caller, PythonModel
from triton_parity.runtime.sources.flatten_io import Parameters
from triton_parity.validate import python_clips, python_tables, python_text
from triton_parity.validate.measure.send_batches import USUAL_BATCH_SIZE
from triton_parity.validate.model_data import DataOptions, given_tokenizer

Inputs = tuple[TensorSpec, ...]
_IMAGES: list[Inputs] = [
    (TensorSpec("input__0", "FP32", (channels, -1, -1)),) for channels in (3, 1)
]
_MOST_SHAPES_TRIED = 4


@dataclass(frozen=True)
class _Value:
    """The type and the shape of one array in the data, with or without a batch dimension."""

    dtype: str
    shape: tuple[int, ...]


def infer(
    model: PythonModel, first_items: Sequence[Any] | Path | str, options: DataOptions
) -> tuple[Signature, Arrays]:
    """Return the signature, and an example of its inputs. `first_items` may be the data's path."""
    failures: dict[str, None] = {}
    tokenizer = given_tokenizer(options)
    if tokenizer is None:
        readings = _readings(model.parameters, first_items, options)
    else:
        readings = [python_text.inputs_for(model.parameters, tokenizer)]
    for max_batch_size, counts in ((USUAL_BATCH_SIZE, (2, 3)), (0, (1,))):
        for inputs in readings:
            try:
                if tokenizer is None:
                    batches = _read(inputs, first_items, options)
                    inputs = _narrowed(inputs, batches)
                else:
                    batches = python_text.examples(inputs, tokenizer)
                caller = Caller(model, inputs)
                outputs = _outputs(caller, batches, counts)
            except (InputError, ModelError) as error:
                tried = ", ".join(map(str, inputs))
                failures[f"As {tried}: {' '.join(str(error).split())}"] = None
            else:
                example = batches[0].cycled(counts[0]).inputs
                return Signature(inputs, outputs, max_batch_size), example
    raise InputError(
        f"{model.name} cannot be run on the data, however they are read.",
        "\n".join(list(failures)[: len(readings)]),
    )


def _read(inputs: Inputs, data: Data, options: DataOptions) -> list[Batch]:
    """Return the first batch of each shape, as `compare` would read it for these inputs."""
    steps = options.preprocessing or Preprocessing()
    spec = DataSpec(Signature(inputs, ()), steps, (), None, options.preprocessed, labelled=False)
    spec = replace(spec, columns=tuple(options.columns), label_column=options.label_column)
    is_file = isinstance(data, str | os.PathLike)
    batches = islice(open_data(data, spec, allow_non_finite=True).read(), 16 if is_file else None)
    by_form: dict[object, Batch] = {}
    for batch in batches:
        if len(batch):
            by_form.setdefault(batch.form, batch.take(range(min(len(batch), 3))))
    if not by_form:
        raise InputError("The data hold no samples.")
    return list(by_form.values())


def _common_shape(shapes: Sequence[tuple[int, ...]]) -> tuple[int, ...]:
    """Return the shape with -1 wherever the sizes differ."""
    if len(set(map(len, shapes))) > 1:
        raise InputError("The number of dimensions changes from one sample to the next.")
    return tuple(sizes[0] if len(set(sizes)) == 1 else -1 for sizes in zip(*shapes, strict=True))


def _narrowed(inputs: Inputs, batches: Sequence[Batch]) -> Inputs:
    return tuple(
        replace(spec, shape=_common_shape([each.inputs[spec.name].shape[1:] for each in batches]))
        for spec in inputs
    )


def _outputs(caller: Caller, batches: Sequence[Batch], counts: Sequence[int]) -> Inputs:
    """Return the outputs, or raise ModelError unless each has a row for each sample."""
    answers = []
    for batch in batches[:_MOST_SHAPES_TRIED]:
        for count in counts:
            answer = caller.run(batch.cycled(count).inputs)
            for name, array in answer.items():
                if np.atleast_1d(array).shape[0] != count:
                    raise ModelError(f"for {count} sample(s), '{name}' is {list(array.shape)}.")
            answers.append(answer)
    if any(answer.keys() != answers[0].keys() for answer in answers):
        raise ModelError("its outputs are not the same ones for every batch.")
    return tuple(
        TensorSpec(
            name,
            "FP32" if array.dtype.kind == "f" else triton_type(array.dtype),
            _common_shape([answer[name].shape[1:] for answer in answers]),
        )
        for name, array in answers[0].items()
    )


def _readings(
    parameters: Parameters, data: Sequence[Any] | Path | str, options: DataOptions
) -> list[Inputs]:
    """Return the inputs that the data might hold, the likeliest first."""
    if of_clips := python_clips.readings(parameters, data, options):
        return of_clips
    of_table = python_tables.readings(parameters, data, options)
    if isinstance(data, Path | str):
        stored = _stored_values(Path(data))
        if stored is None:
            return [*of_table, *_IMAGES]
        values, is_sample = _by_key(stored, parameters), False
    elif of_table:
        return of_table
    elif not data:
        raise InputError("The data hold no samples.")
    else:
        given, label = _split(data[0], parameters)
        if isinstance(next(iter(given.values()), None), Image.Image | os.PathLike):
            return _IMAGES
        values = {name: _value(each) for name, each in given.items()}
        has_one_label = label is not None and not _value(label).shape
        is_sample = has_one_label or all(len(each.shape) < 2 for each in values.values())
    if not values:
        raise InputError("The data hold labels, and no input.")
    readings = _readings_of(values, options, is_sample=is_sample)
    if len(values) > 1 and len(parameters.required) <= 1:
        # One of the arrays may be the input, and the rest such things as the samples' names.
        one_input = DataSpec(Signature(_IMAGES[0], ()))
        with suppress(InputError):
            (key,) = to_inputs.choose_keys(values, one_input, "").values()
            readings += _readings_of({key: values[key]}, options, is_sample=is_sample)
    return readings


def _readings_of(
    values: Mapping[str, _Value], options: DataOptions, *, is_sample: bool
) -> list[Inputs]:
    """Read the values as batches, as single samples, and as pixels if they could be."""

    def specs(skipped: int) -> Inputs:
        return tuple(
            TensorSpec(name, each.dtype, _open_shape(each.shape[skipped:]))
            for name, each in values.items()
        )

    readings = [specs(0), specs(1)] if is_sample else [specs(1), specs(0)]
    if not all(each.shape for each in values.values()):
        readings = [specs(0)]
    name, first = next(iter(values.items()))
    if len(values) > 1 or not (len(first.shape) > 1 or first.dtype == "BYTES"):
        return list(dict.fromkeys(readings))
    images = [(replace(spec, name=name),) for (spec,) in _IMAGES]
    is_pixels = first.dtype in ("UINT8", "BYTES") or first.shape[-1] in (1, 3)
    if options.preprocessing and is_pixels:
        return [*images, *readings]
    return [*readings, *images[:1]] if is_pixels else readings


def _open_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Leave every size open, except that of an image's channels, by which readers know it."""
    is_image = len(shape) == 3
    return tuple(size if is_image and size in (1, 3) else -1 for size in shape)


def _value(value: Any) -> _Value:
    if hasattr(value, "detach"):
        tensor = value.detach().cpu()
        value = tensor.float() if tensor.is_floating_point() else tensor
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise InputError(f"An item of the data is not an array: {first_line(error)}") from None
    return _Value(_type_of(array.dtype), array.shape)


def _type_of(dtype: np.dtype[Any]) -> str:
    return "FP32" if dtype.kind == "f" else triton_type(dtype.newbyteorder("="))


def _split(item: Any, parameters: Parameters) -> tuple[dict[str, Any], Any]:
    """Return an item's inputs by name, and its label or None."""
    if isinstance(item, Mapping):
        inputs = _by_key(item, parameters)
        key = to_inputs.label_key(list(item), list(inputs))
        return inputs, item[key] if key else None
    parts = list(item) if isinstance(item, tuple | list) else [item]
    if len(parts) == 2 and isinstance(parts[0], Mapping):
        return _by_key(parts[0], parameters), parts[1]
    label = None
    if len(parts) == 2 and isinstance(parts[0], tuple):
        parts, label = list(parts[0]), parts[1]
    elif len(parts) > max(len(parameters.required), 1):
        last = _value(parts[-1])
        is_class = last.dtype != "FP32" and len(last.shape) < 2
        if is_class or len(parts) > len(parameters.names) > 0:
            label = parts.pop()
    has_names = 1 < len(parts) <= len(parameters.names)
    names = parameters.names if has_names else [f"input__{index}" for index in range(len(parts))]
    return dict(zip(names, parts, strict=False)), label


def _by_key(values: Mapping[str, Any], parameters: Parameters) -> dict[str, Any]:
    """Return the items that feed the model: those that it names, or else all but the labels."""
    not_inputs = (*to_inputs.LABEL_KEYS, *to_inputs.CLASS_KEYS)
    rest = {
        key: value
        for key, value in values.items()
        if key in parameters.required or str(key).lower() not in not_inputs
    }
    named = {key: value for key, value in rest.items() if key in parameters.names}
    return named if named and set(parameters.required) <= set(named) else rest


def _stored_values(path: Path) -> dict[str, _Value] | None:
    """Return what an .npy or .npz file holds, without reading its arrays. Other data give None."""
    if not path.is_file():
        return None
    try:
        with path.open("rb") as file:
            head = file.peek(16)
            if not npz.is_array_file(path, head):
                return None
            if not head.startswith(b"PK"):
                stored = npz.StoredArray(file, path.stat().st_size, str(path))
                return {"input__0": _Value(_type_of(stored.dtype), stored.shape)}
            with zipfile.ZipFile(file) as archive:
                return dict(_members(archive, path))
    except npz.READ_ERRORS as error:
        raise InputError(f"Cannot read {path}: {first_line(error)}.", "Save it again.") from None


def _members(archive: zipfile.ZipFile, path: Path) -> Iterator[tuple[str, _Value]]:
    for member in archive.infolist():
        key = member.filename.removesuffix(".npy")
        if key != member.filename and key not in to_inputs.CLASS_KEYS:
            with archive.open(member) as file:
                stored = npz.StoredArray(file, member.file_size, f"'{key}' in {path}")
            yield key, _Value(_type_of(stored.dtype), stored.shape)
