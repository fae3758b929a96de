"""The options that `convert onnx`, `aoti` and `add` share: checking them, and noting them."""

from collections.abc import Sequence

from triton_parity.core.errors import InputError, listing
from triton_parity.core.precision import FP32, Precision
from triton_parity.core.triton import releases
from triton_parity.core.triton.releases import Release
from triton_parity.serve import compose


def checked_precision(
    name: str, allowed: Sequence[Precision], keep_fp32: Sequence[str] = ()
) -> Precision:
    """Return the precision of this name, or raise InputError if it or `keep_fp32` does not fit."""
    known = {each.name: each for each in allowed}
    if name not in known:
        hint = "For INT8, run: convert int8 --data DATA" if name == "int8" else ""
        raise InputError(f"--precision must be one of {listing(known)}, not '{name}'.", hint)
    if keep_fp32 and known[name] is FP32:
        raise InputError("--keep-fp32 does nothing in FP32.", "Pass --precision fp16, or drop it.")
    return known[name]


def flags(precision: Precision) -> list[str]:
    """Return the words that a rebuild command needs for this precision."""
    return [] if precision is FP32 else ["--precision", precision.name]


def target_release() -> Release:
    """Return the image that NGC_TAG names. A tag such as `latest` counts as the default."""
    try:
        return Release.parse(compose.tag())
    except InputError:
        return Release(releases.DEFAULT)
