"""Decoding one audio file, at a model's rate and no further than the model takes."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from triton_parity.core import files
from triton_parity.core.datasets.preprocessing import SAMPLE_RATES
from triton_parity.core.errors import InputError, UnavailableError, first_line, missing_extra
from triton_parity.core.signature import Array

# All but the first three are listed so that they are reported as unreadable, not skipped silently.
SUFFIXES = (
    ".wav", ".wave", ".flac", ".mp3", ".m4a", ".aac", ".ogg", ".oga", ".opus", ".wma", ".aif",
    ".aiff", ".amr",
)  # fmt: skip
# libsndfile's names. The TIMIT corpus calls its NIST files .WAV.
_FORMATS = ("WAV", "WAVEX", "RF64", "W64", "FLAC", "NIST")
_BLOCK_VALUES = 1 << 18
# A program that writes to a pipe cannot go back to fill in the length, and states about 2 or 4 GiB.
_UNKNOWN_BYTES = 0x7FFF0000
_UNKNOWN_FRAMES = 1 << 62
# Some programs count the header, or a byte of padding, as sound.
_HEADER_BYTES = 128
_CONVERT = "Convert to WAV or FLAC, for example with: ffmpeg -i IN OUT.wav"


class UnreadableClipError(InputError):
    """An audio file is damaged, empty, or in a format that is not read."""


@dataclass(frozen=True)
class Clip:
    """Sound as float32 [samples, channels], in which full scale is 1."""

    sound: Array
    was_cut: bool
    was_resampled: bool


def read_clip(path: Path, rate: int, longest: int, channels: int = 1) -> Clip:
    """Return at most `longest` samples at `rate`. Any other number of channels is averaged."""
    with _opened(path) as file:
        parts, count = [], 0
        for part in _resampled(_blocks(file, path, channels), file.samplerate, rate, channels):
            parts.append(part)
            count += len(part)
            if count > longest:
                break
        if not count:
            cause = "it holds no sound"
            if not file.frames and path.stat().st_size > 8 * _HEADER_BYTES:
                cause = "its header says that it holds no sound, as that of an unfinished recording"
            raise _unreadable(path, cause)
        return Clip(np.concatenate(parts)[:longest], count > longest, file.samplerate != rate)


def from_array(
    sound: Any, own_rate: Any, name: str, rate: int, longest: int, channels: int
) -> Clip:
    """Return decoded sound of one channel as `read_clip` would."""
    sound = np.asarray(sound)
    if sound.ndim != 1 or not sound.size or sound.dtype.kind != "f" or own_rate not in SAMPLE_RATES:
        raise InputError(
            f"{name} has {sound.dtype} {list(sound.shape)} at the rate {own_rate!r}.",
            "Give 'array' the floats of one channel, and 'sampling_rate' their rate in Hz.",
        )
    block = np.repeat(sound.astype(np.float32)[:, None], channels, 1)
    whole = np.concatenate(list(_resampled(iter([block]), int(own_rate), rate, channels)))
    return Clip(whole[:longest], len(whole) > longest, own_rate != rate)


def _unreadable(path: Path, cause: str, hint: str = "") -> UnreadableClipError:
    return UnreadableClipError(f"Cannot read the clip {path}: {cause}.", hint)


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        import soundfile
    except ImportError:
        raise missing_extra("soundfile", "audio") from None
    except OSError as error:  # Its wheels for some platforms come without the C library.
        message = f"soundfile cannot be loaded: {first_line(error)}"
        raise UnavailableError(message, "Install libsndfile.") from None

    class Forwards(soundfile.SoundFile):  # type: ignore[misc]
        def seekable(self) -> bool:
            return False  # Else each read ends with a seek, which fails in a FLAC of no length.

    try:
        files.refuse_lfs_pointer(path, "clip")
        if not path.stat().st_size:
            raise _unreadable(path, "the file is empty")
        # soundfile cannot open by name a file whose name is not valid text.
        with path.open("rb", buffering=0) as raw:
            descriptor = os.dup(raw.fileno())
        with Forwards(descriptor) as file:
            _check_header(file, path)
            yield file
    except soundfile.LibsndfileError as error:
        if error.code == 1:  # SF_ERR_UNRECOGNISED_FORMAT
            raise _unreadable(path, "it is neither WAV nor FLAC", _CONVERT) from None
        cause = error.error_string.removeprefix("Error : ").rstrip(".")
        raise _unreadable(path, f"it is damaged or truncated ({cause})") from None
    except OSError as error:
        raise _unreadable(path, error.strerror or first_line(error)) from None


def _check_header(file: Any, path: Path) -> None:
    if file.format not in _FORMATS:
        raise _unreadable(path, f"it is {file.format}, and neither WAV nor FLAC", _CONVERT)
    if file.samplerate not in SAMPLE_RATES:
        allowed = f"{SAMPLE_RATES[0]:,} to {SAMPLE_RATES[-1]:,}"
        raise _unreadable(path, f"its rate is {file.samplerate:,} Hz, and not {allowed}")
    # libsndfile reads a truncated WAV as a shorter one, and only its log tells.
    if sizes := re.search(r"^data : (\d+) \(should be (\d+)\)", file.extra_info, re.MULTILINE):
        stated, found = map(int, sizes.groups())
        if found + _HEADER_BYTES < stated < _UNKNOWN_BYTES:
            raise _unreadable(path, f"it is truncated, at {found:,} of {stated:,} bytes of sound")
    if counts := re.search(r"frame count (\d+) does not match .* of (\d+)", file.extra_info):
        found, stated = map(int, counts.groups())  # RF64 states its length in samples.
        if found < stated < _UNKNOWN_FRAMES:
            raise _unreadable(path, f"it is truncated, at {found:,} of {stated:,} samples")


def _blocks(file: Any, path: Path, channels: int) -> Iterator[Array]:
    count = 0
    while len(block := file.read(_BLOCK_VALUES // file.channels, "float32", always_2d=True)):
        if not np.isfinite(block).all():
            message = f"The clip {path} has samples that are NaN or infinite."
            raise InputError(message, "Fill them in, or remove the clip.")
        count += len(block)
        if file.channels != channels:
            block = np.repeat(block.mean(1, keepdims=True), channels, 1)
        yield block
    if count < file.frames < _UNKNOWN_FRAMES:
        raise _unreadable(path, f"it is truncated, at {count:,} of {file.frames:,} samples")


def _resampled(blocks: Iterator[Array], own_rate: int, rate: int, channels: int) -> Iterator[Array]:
    if own_rate == rate:
        yield from blocks
        return
    try:
        import soxr
    except ImportError:
        raise missing_extra("soxr", "audio") from None
    stream = soxr.ResampleStream(own_rate, rate, channels, "float32")
    for block in blocks:
        yield stream.resample_chunk(block)
    yield stream.resample_chunk(np.empty((0, channels), np.float32), last=True)
