"""Shapes and lists of numbers, as people type them."""

import math
import re

from triton_parity.core.errors import InputError, suggest
from triton_parity.core.signature import NUMPY_TYPES, TensorSpec

MAX_SAMPLE_ELEMENTS = 1 << 28
FORM = "Write [NAME=]SHAPE[:TYPE[:LOW..HIGH]], as in 3,32,32 or tokens=1..128:int64:0..999."
_BATCH_WORDS = {"n", "b", "bs", "batch", "batch_size", "none", "?", "*", "-1"}
_TYPES = {
    **{name.lower(): name for name in NUMPY_TYPES if name != "BYTES"},
    **{dtype.name: name for name, dtype in NUMPY_TYPES.items() if name != "BYTES"},
    **{"float": "FP32", "half": "FP16", "double": "FP64", "long": "INT64", "int": "INT32"},
}


def _words(text: str) -> list[str]:
    inner = text.strip().removeprefix("torch.Size").strip("()[] \t")
    return [word for word in re.split(r"\s*[,;xX\u00d7]\s*|\s+", inner) if word]


def _range(word: str, text: str) -> tuple[int, int]:
    match = re.fullmatch(r"(-?[0-9]{1,18})(?:\.\.(-?[0-9]{1,18}))?", word)
    if not match or int(match[1]) > int(match[2] or match[1]):
        raise InputError(f"In '{text}', '{word}' is neither a size nor a range.", FORM)
    return int(match[1]), int(match[2] or match[1])


def marks_batch(text: str) -> bool:
    """Whether a shape begins with a word for the batch, such as N, so that none is in doubt."""
    words = _words(text.rpartition("=")[2].split(":")[0])
    return bool(words) and words[0].lower() in _BATCH_WORDS


def parse_input(text: str) -> TensorSpec:
    """Read `[NAME=]SHAPE[:TYPE[:LOW..HIGH]]`. The name is empty if none is given."""
    name, _, rest = text.rpartition("=")
    shape_text, *extras = (part.strip() for part in rest.split(":"))
    words = _words(shape_text)
    if len(extras) > 2 or not (words or shape_text in ("()", "[]")):
        raise InputError(f"Cannot read the input shape '{text}'.", FORM)
    words = words[marks_batch(text) :]
    if "-1" in words:
        raise InputError(
            f"In '{text}', a variable size has no bounds.", "Write a range, such as 1..128, for -1."
        )
    ranges = [_range(word, text) for word in words]
    if any(low < 1 for low, _ in ranges):
        raise InputError(f"In '{text}', a size is below 1.", FORM)
    if math.prod(high for _, high in ranges) > MAX_SAMPLE_ELEMENTS:
        raise InputError(f"'{text}' has more than {MAX_SAMPLE_ELEMENTS:,} elements a sample.")
    type_word = extras[0].lower().removeprefix("torch.").removeprefix("type_") if extras else "fp32"
    if type_word not in _TYPES:
        raise InputError(f"In '{text}', '{extras[0]}' is no data type.", suggest(type_word, _TYPES))
    return TensorSpec(
        name.strip(),
        _TYPES[type_word],
        tuple(low if low == high else -1 for low, high in ranges),
        tuple((low, high) for low, high in ranges if low != high),
        _range(extras[1], text) if len(extras) == 2 else None,
    )


def parse_numbers(text: str, option: str) -> tuple[float, ...]:
    try:
        numbers = tuple(float(word) for word in _words(text))
    except ValueError:
        numbers = ()
    if not numbers or not all(map(math.isfinite, numbers)):
        raise InputError(f"Cannot read {option} '{text}'.", "Write numbers with commas between.")
    return numbers


def parse_sizes(text: str, option: str) -> tuple[int, ...]:
    numbers = parse_numbers(text, option)
    if any(number < 1 or not number.is_integer() for number in numbers):
        raise InputError(f"{option} takes whole numbers from 1 up, not '{text}'.")
    return tuple(map(int, numbers))
