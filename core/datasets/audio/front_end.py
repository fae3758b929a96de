"""Turning sound into a model's inputs: through its feature extractor, or as a plain waveform."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from triton_parity.core.datasets import synthetic
from triton_parity.core.datasets.batches import DataSpec
from triton_parity.core.datasets.padding import Padding
from triton_parity.core.errors import InputError, first_line, listing
from triton_parity.core.signature import Array, TensorSpec, fits

# Where a clip is cut for a model that states no longest length.
MAX_SECONDS = 600
_MAX_CHANNELS = 16
_USE_ARRAYS = "Prepare the inputs yourself, and give --data an .npz file with an array for each."


@dataclass(frozen=True)
class FrontEnd:
    """What sound a model takes, and how that becomes its inputs.

    Attributes:
        rate: Samples a second.
        lengths: The numbers of samples that the model takes.
        to_inputs: From [samples, channels], no longer than `lengths` allow, to a sample's inputs.
        padding: How inputs are padded.
        marks_padding: Whether a mask or a length tells the model what is padding.
        channels: How many channels the model takes.
    """

    rate: int
    lengths: range
    to_inputs: Callable[[Array], dict[str, Array]]
    padding: Padding
    marks_padding: bool
    channels: int = 1


def takes_audio(data_spec: DataSpec) -> bool:
    """Return whether a model states a sample rate, itself or through its feature extractor."""
    return bool(data_spec.preprocessing.sample_rate or _extractor_rate(data_spec))


def _extractor_rate(data_spec: DataSpec) -> Any:
    stored = data_spec.processor
    return stored.settings("feature_extractor").get("sampling_rate") if stored else None


def for_model(data_spec: DataSpec, where: object) -> FrontEnd:
    """Raises InputError if the clips in `where` cannot feed the model, or its rate is unknown."""
    inputs, given = data_spec.signature.inputs, data_spec.preprocessing.sample_rate
    if data_spec.processor and (own := _extractor_rate(data_spec)):
        check_rate(given, own)
        return _of_extractor(data_spec.processor.feature_extractor, inputs, where)
    if given is None:
        check_waveform(inputs, f"{where} holds audio")
        raise InputError(
            f"{where} holds audio, and the model does not state its sample rate.",
            "Pass --sample-rate with the rate that it was trained on, such as 16000. "
            "`convert trace --sample-rate` stores it with the model.",
        )
    return _of_waveform(given, inputs, where)


def check_rate(given: int | None, own: int) -> None:
    if given not in (None, own):
        raise InputError(
            f"--sample-rate is {given}, and the model's feature extractor takes {own} Hz.",
            "Drop --sample-rate. Clips of any rate are resampled for the model.",
        )


def _is_length(spec: TensorSpec) -> bool:
    return "len" in spec.name.lower() and spec.shape in ((), (1,)) and not spec.is_float


def _time_axis(spec: TensorSpec) -> int | None:
    """Return the axis of time in [T], [channels, T] or [T, channels], or None for another shape."""
    long = [axis for axis, size in enumerate(spec.shape) if not 0 < size <= _MAX_CHANNELS]
    is_sound = spec.is_float or spec.dtype == "INT16"
    return long[0] if is_sound and len(long) == 1 and len(spec.shape) <= 2 else None


def find_waveform(inputs: Sequence[TensorSpec]) -> tuple[TensorSpec, int] | None:
    """Return the input that can take a waveform, and its axis of time, if a clip can fill all."""
    rest = [spec for spec in inputs if not (synthetic.is_mask(spec) or _is_length(spec))]
    axis = _time_axis(rest[0]) if len(rest) == 1 else None
    return None if axis is None else (rest[0], axis)


def check_waveform(inputs: Sequence[TensorSpec], reason: str) -> tuple[TensorSpec, int]:
    found = find_waveform(inputs)
    if found is None:
        raise InputError(
            f"{reason}, and the model takes {listing(inputs)}. Without a feature extractor, it "
            "must take one waveform, and may also take its mask or its length.",
            "Check the model and the data. For a model of spectrograms, give --data an .npz file.",
        )
    return found


def _lengths(spec: TensorSpec, axis: int, rate: int) -> range:
    is_unbounded = spec.shape[axis] == -1 and not spec.bounds
    return range(1, MAX_SECONDS * rate + 1) if is_unbounded else spec.sizes[axis]


def _mask_fill(spec: TensorSpec) -> int:
    return int(synthetic.marks_padding(spec))


def _of_waveform(rate: int, inputs: Sequence[TensorSpec], where: object) -> FrontEnd:
    wave, axis = check_waveform(inputs, f"{where} holds audio")
    others = [spec for spec in inputs if spec is not wave]

    def to_inputs(sound: Array) -> dict[str, Array]:
        if wave.dtype == "INT16":
            sound = np.rint(sound * 32768).clip(-32768, 32767)
        laid_out = sound[:, 0] if len(wave.shape) == 1 else np.moveaxis(sound, 0, axis)
        made = {wave.name: np.ascontiguousarray(laid_out, wave.numpy_type)}
        for spec in others:
            if _is_length(spec):
                made[spec.name] = np.full(spec.shape, len(sound), spec.numpy_type)
            else:
                made[spec.name] = np.full(len(sound), 1 - _mask_fill(spec), spec.numpy_type)
        return made

    padding = Padding({spec.name: _mask_fill(spec) for spec in inputs})
    channels = wave.shape[1 - axis] if len(wave.shape) == 2 else 1
    return FrontEnd(rate, _lengths(wave, axis, rate), to_inputs, padding, bool(others), channels)


def _of_extractor(extractor: Any, inputs: Sequence[TensorSpec], where: object) -> FrontEnd:
    rate = extractor.sampling_rate
    masks = [spec for spec in inputs if synthetic.is_mask(spec)]
    options = {"return_attention_mask": True} if masks else {}

    def extract(wave: Array) -> dict[str, Array]:
        try:
            made = extractor(wave, sampling_rate=rate, return_tensors="np", **options)
        except Exception as error:  # Each extractor has errors of its own.
            message = f"The model's feature extractor failed on {where}: {first_line(error)}"
            raise InputError(message, _USE_ARRAYS) from None
        return {key: np.asarray(value)[0] for key, value in made.items()}

    noise = np.random.default_rng(0).normal(0, 0.1, 2 * rate).astype(np.float32)
    one_second, two_seconds = extract(noise[:rate]), extract(noise)
    keys = _keys(inputs, one_second, two_seconds, where)
    main = next(spec for spec in inputs if spec not in masks)
    lengths = _extractor_lengths(
        extractor, main, one_second[keys[main.name]], two_seconds[keys[main.name]]
    )
    is_waveform = one_second[keys[main.name]].size == rate

    def to_inputs(sound: Array) -> dict[str, Array]:
        # As the extractor's own padding does, this adds silence before it normalises, unless a
        # mask leaves the padding out. A spectrogram needs some frames in either case.
        short = 0 if masks and is_waveform else fitting_length(len(sound), lengths) - len(sound)
        made = extract(np.pad(sound[:, 0], (0, short)))
        return {spec.name: _cut(made[keys[spec.name]], spec) for spec in inputs}

    fill = getattr(extractor, "padding_value", 0.0)
    fills = {spec.name: 0 if spec in masks else fill for spec in inputs}
    padding = Padding(fills, left=getattr(extractor, "padding_side", "right") == "left")
    return FrontEnd(rate, lengths, to_inputs, padding, bool(masks))


def fitting_length(length: int, lengths: range) -> int:
    """Return the least of `lengths` that holds `length`, which must not exceed them."""
    return max(lengths[0], length + (lengths[0] - length) % lengths.step)


def _keys(
    inputs: Sequence[TensorSpec], short: dict[str, Array], long: dict[str, Array], where: object
) -> dict[str, str]:
    """Return the key of the extractor's result that feeds each input: by name, or else by role."""
    keys = {}
    for spec in inputs:
        alike = [key for key in short if ("mask" in key) == synthetic.is_mask(spec)]
        key = spec.name if spec.name in short else next(iter(alike), None)
        if key is not None:
            sizes = zip(short[key].shape, long[key].shape, strict=True)
            pattern = [low if low == high else -1 for low, high in sizes]
            shape = [
                own if size == -1 else size for size, own in zip(spec.shape, pattern, strict=False)
            ]
            if len(spec.shape) == len(pattern) and fits(shape, pattern):
                keys[spec.name] = key
    if len(set(keys.values())) < len(inputs):
        made = listing(f"{key} {list(array.shape)}" for key, array in short.items())
        raise InputError(
            f"{where} holds audio. Of one second, the model's feature extractor makes {made}, "
            f"and the model takes {listing(inputs)}.",
            _USE_ARRAYS,
        )
    return keys


def _extractor_lengths(extractor: Any, spec: TensorSpec, short: Array, long: Array) -> range:
    """Return the numbers of samples that fit, from the features of one second and of two."""
    rate: int = extractor.sampling_rate
    for axis, (low, high) in enumerate(zip(short.shape, long.shape, strict=True)):
        if low == rate:
            return _lengths(spec, axis, rate)
        if low != high:
            longest = rate + (_lengths(spec, axis, rate)[-1] - low) * rate // (high - low)
            longest = min(longest, MAX_SECONDS * rate)
            return range(min(rate // 10, longest), longest + 1)
    # The extractor pads or cuts to a fixed size itself, as those of Whisper, CLAP and AST do.
    window = getattr(extractor, "n_samples", None) or getattr(extractor, "nb_max_samples", None)
    frames = getattr(extractor, "max_length", 0)
    if not window and frames in short.shape:
        window = (15 + 10 * frames) * rate // 1000  # Kaldi's frames: 25 ms long, and 10 ms apart.
    return range(rate // 10, (window or MAX_SECONDS * rate) + 1)


def _cut(array: Array, spec: TensorSpec) -> Array:
    """Return features in the input's type, without a last frame that it has no room for."""
    if spec.bounds or -1 not in spec.shape:
        array = array[*(slice(high) for _, high in spec.ranges)]
    return array.astype(spec.numpy_type, copy=False)
