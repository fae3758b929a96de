"""Parsing the shapes and lists of numbers that options such as `--input-shape` take."""

import math
import re

from triton_parity.core.errors import InputError, suggest
from triton_parity.core.signature import NUMPY_TYPES, TensorSpec

MAX_SAMPLE_ELEMENTS = 1 << 28
SYNTAX_HINT = (
    "Write [NAME=]SHAPE[:TYPE[:LOW..HIGH]], as in 3,32,32 or 3,32..128/8,32..128/8 or "
    "tokens=1..128:int64:0..999."
)
_BATCH_NAMES = {"n", "b", "bs", "batch", "batch_size"}
# The extra words here mean the batch only as the first dimension. Elsewhere they mean any size.
_LEADING_BATCH_WORDS = {*_BATCH_NAMES, "none", "?", "*", "-1"}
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
    if match:
        low, high = int(match[1]), int(match[2] or match[1])
        if low <= high:
            return low, high
    raise InputError(f"In '{text}', '{word}' is neither a size nor a range.", SYNTAX_HINT)


def _sizes(word: str, text: str) -> range:
    """Return the sizes that `32`, `32..128` or `32..128/8` allows."""
    bounds, slash, step = word.partition("/")
    low, high = _range(bounds, text)
    if low < 1:
        raise InputError(f"In '{text}', a size is below 1.", SYNTAX_HINT)
    if slash and not re.fullmatch(r"[1-9][0-9]{0,8}", step):
        raise InputError(f"In '{text}', the step '{step}' is not a positive integer.", SYNTAX_HINT)
    allowed = range(low, high + 1, int(step or 1))
    if allowed[-1] != high:
        raise InputError(
            f"In '{text}', steps of {step} from {low} do not reach {high}.",
            f"Sizes are counted from the lower bound. End at {allowed[-1]} or "
            f"{allowed[-1] + allowed.step}, or begin at another size.",
        )
    return allowed


def take_batch(text: str) -> tuple[str, int | None]:
    """Remove the batch's word, such as N, from a shape. Return the rest, and the word's index."""
    name, equals, rest = text.rpartition("=")
    shape, colon, extras = rest.partition(":")
    words = _words(shape)
    for index, word in enumerate(words):
        if word.lower() in (_LEADING_BATCH_WORDS if index == 0 else _BATCH_NAMES):
            others = ",".join(words[:index] + words[index + 1 :])
            return f"{name}{equals}{others or '()'}{colon}{extras}", index
    return text, None


def parse_input(text: str) -> TensorSpec:
    """Parse `[NAME=]SHAPE[:TYPE[:LOW..HIGH]]`. The name is empty if none is given."""
    name, _, rest = text.rpartition("=")
    shape_text, *extras = (part.strip() for part in rest.split(":"))
    is_scalar = shape_text in ("()", "[]")
    if len(extras) > 2 or not (_words(shape_text) or is_scalar):
        raise InputError(f"Cannot read the input shape '{text}'.", SYNTAX_HINT)
    sizes = _dimensions(_words(shape_text), text)
    variable = [allowed for allowed in sizes if len(allowed) > 1]
    steps = tuple(allowed.step for allowed in variable)
    return TensorSpec(
        name=name.strip(),
        dtype=_data_type(extras[0], text) if extras else "FP32",
        shape=tuple(-1 if len(allowed) > 1 else allowed[0] for allowed in sizes),
        bounds=tuple((allowed[0], allowed[-1]) for allowed in variable),
        values=_range(extras[1], text) if len(extras) == 2 else None,
        steps=steps if max(steps, default=1) > 1 else (),
    )


def _dimensions(words: list[str], text: str) -> list[range]:
    """Return the allowed sizes of each dimension, leaving out a leading batch dimension."""
    if words and words[0].lower() in _LEADING_BATCH_WORDS:
        words = words[1:]
    if "-1" in words:
        message = f"In '{text}', a variable size has no bounds."
        raise InputError(message, "Write a range, such as 1..128, for -1.")
    sizes = [_sizes(word, text) for word in words]
    if math.prod(allowed[-1] for allowed in sizes) > MAX_SAMPLE_ELEMENTS:
        raise InputError(f"'{text}' has more than {MAX_SAMPLE_ELEMENTS:,} elements a sample.")
    return sizes


def _data_type(word: str, text: str) -> str:
    key = word.lower().removeprefix("torch.").removeprefix("type_")
    if key not in _TYPES:
        raise InputError(f"In '{text}', '{word}' is not a data type.", suggest(key, _TYPES))
    return _TYPES[key]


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
