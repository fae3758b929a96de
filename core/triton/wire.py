"""The inference protocol's HTTP body: all JSON, or a JSON header and then the tensors in binary.

tritonclient's own parser trusts every size, so a short reply would surface as a numpy error.
"""

import json
import math
import struct
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
import numpy as np

from triton_parity.core.errors import InputError
from triton_parity.core.precision import BF16
from triton_parity.core.signature import NUMPY_TYPES, Array, Arrays, triton_type

# Each item of a BYTES tensor is preceded by its length.
_LENGTH = struct.Struct("<I")
# What reading a header of the wrong structure can raise.
_HEADER_ERRORS = (ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError)
# JSON has no NaN or infinity. Servers write null, or one of these words, in their place.
_NOT_FINITE = {None: math.nan, "NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}


class MalformedError(ValueError):
    """A body is truncated, or contradicts its own header."""


def encode_tensor(array: Array) -> bytes:
    if triton_type(array.dtype) != "BYTES":
        return array.tobytes()
    items = (item if isinstance(item, bytes) else str(item).encode() for item in array.flat)
    return b"".join(_LENGTH.pack(len(item)) + item for item in items)


def as_buffer(array: Array) -> bytes | memoryview:
    """Return a tensor's bytes, without a copy if the array is contiguous and numeric."""
    plain = array.size and array.flags.c_contiguous and array.dtype.kind in "fiub"
    return array.reshape(-1).view(np.uint8).data if plain else encode_tensor(array)


def encode_request(
    inputs: Arrays,
    outputs: Sequence[str] = (),
    parameters: Mapping[str, object] | None = None,
    class_counts: Mapping[str, int] | None = None,
) -> tuple[bytes, int]:
    """Return a request's body and its header's size. With no `outputs`, it asks for all of them.

    `class_counts` asks for outputs as classifications, each with that many of its top classes.
    """
    blobs = [as_buffer(array) for array in inputs.values()]
    header: dict[str, Any] = {
        "parameters": {"binary_data_output": True, **(parameters or {})},
        "inputs": [
            {
                "name": name,
                "datatype": triton_type(array.dtype),
                "shape": array.shape,
                "parameters": {"binary_data_size": len(blob)},
            }
            for (name, array), blob in zip(inputs.items(), blobs, strict=True)
        ],
    }
    asked: dict[str, dict[str, object]] = {name: {"binary_data": True} for name in outputs}
    for name, count in (class_counts or {}).items():
        asked[name] = {"binary_data": True, "classification": count}
    if asked:
        header["outputs"] = [{"name": name, "parameters": each} for name, each in asked.items()]
    text = json.dumps(header).encode()
    return b"".join([text, *blobs]), len(text)


def encode_json_request(inputs: Arrays) -> bytes:
    """Return a request that needs no extension: each tensor is a flat JSON list."""
    entries = [
        {
            "name": name,
            "datatype": triton_type(array.dtype),
            "shape": array.shape,
            "data": _to_json(name, array),
        }
        for name, array in inputs.items()
    ]
    return msgspec.json.encode({"inputs": entries})


def _to_json(name: str, array: Array) -> object:
    values = array.ravel().tolist()
    if triton_type(array.dtype) == "BYTES":
        try:
            return [item.decode() if isinstance(item, bytes) else str(item) for item in values]
        except UnicodeDecodeError:
            message = f"'{name}' holds bytes that are not text, which JSON cannot carry."
            raise InputError(message, "Use the server's gRPC port.") from None
    if not np.isfinite(array).all():  # msgspec would write null for NaN and infinity alike.
        return msgspec.Raw(json.dumps(values))
    return values


def decode_json_reply(body: bytes) -> tuple[str, dict[str, Array]]:
    """Return the version that an all-JSON reply names, or "", and its flat or nested tensors."""
    try:
        reply = json.loads(body)
        if reply.get("error"):
            raise MalformedError(f"it is an error from the server: {reply['error']}")
        tensors = {}
        for entry in reply["outputs"]:
            name, dtype = entry["name"], entry["datatype"]
            if not isinstance(name, str) or name in tensors:
                raise MalformedError(f"the tensor name {name!r} is repeated or is not a string")
            values = _as_numbers(dtype, np.array(entry["data"], dtype=object).ravel().tolist())
            tensors[name] = from_values(name, dtype, entry["shape"], values)
    except MalformedError:
        raise
    except _HEADER_ERRORS as error:
        raise MalformedError(f"it is cut or malformed ({error!r})") from None
    version = reply.get("model_version")
    return "" if version is None else str(version), tensors


def _as_numbers(dtype: str, values: list[Any]) -> list[Any]:
    """Undo what servers do to numbers in JSON: null for NaN, and 3.0 for the integer 3."""
    if dtype.startswith(("FP", "BF")):
        return [each if type(each) is float else _NOT_FINITE.get(each, each) for each in values]
    return [int(each) if type(each) is float and each.is_integer() else each for each in values]


def decode(body: bytes, header_size: int | None = None) -> tuple[dict[str, Any], dict[str, Array]]:
    """Return the header and tensors of a request or a reply. `header_size` may be unknown."""
    try:
        return _decode(body, header_size)
    except MalformedError:
        raise
    except _HEADER_ERRORS as error:
        raise MalformedError(f"its header is cut or malformed ({error!r})") from None


def _decode(body: bytes, header_size: int | None) -> tuple[dict[str, Any], dict[str, Array]]:
    offset = _end_of_json(body) if header_size is None else header_size
    if not 0 < offset <= len(body):
        raise MalformedError(f"its header should have {offset} bytes, and the body has {len(body)}")
    header = json.loads(body[:offset].decode("utf-8", "surrogateescape"))
    if "error" in header:
        raise MalformedError(f"it is an error from the server: {header['error']}")
    entries = header["inputs"] if "inputs" in header else header["outputs"]
    sizes = [_binary_size(entry) for entry in entries]
    promised = sum(size or 0 for size in sizes)
    if header_size is None and not promised:  # A body that is all JSON may end in white space.
        offset = len(body) - len(body[offset:].lstrip())
    rest = len(body) - offset
    if rest != promised:
        raise MalformedError(f"its header promises {promised} bytes of tensors, and {rest} follow")
    tensors = {}
    for entry, size in zip(entries, sizes, strict=True):
        name, dtype, shape = entry["name"], entry["datatype"], entry["shape"]
        if not isinstance(name, str) or name in tensors:
            raise MalformedError(f"the tensor name {name!r} is repeated or is not a string")
        if size is None:
            tensors[name] = from_values(name, dtype, shape, entry["data"])
        else:
            tensors[name] = decode_tensor(name, dtype, shape, body[offset : offset + size])
            offset += size
    return header, tensors


def _end_of_json(body: bytes) -> int:
    start = len(body) - len(body.lstrip())
    # Latin-1 has one character for each byte, so the offset in the text is also that in the body.
    return json.JSONDecoder().raw_decode(body.decode("latin-1"), start)[1]


def _binary_size(entry: Mapping[str, Any]) -> int | None:
    """Return how many bytes a tensor has after the header, or None if its values are in JSON."""
    size: int | None = entry.get("parameters", {}).get("binary_data_size")
    if size is not None and (type(size) is not int or size < 0):
        raise MalformedError("a binary_data_size is not a size")
    return size


def _element_count(name: str, dtype: str, shape: Sequence[int]) -> int:
    if dtype not in NUMPY_TYPES and dtype != "BF16":
        raise MalformedError(f"'{name}' has the unknown data type {dtype!r}")
    if any(type(size) is not int or size < 0 for size in shape):
        raise MalformedError(f"'{name}' has the shape {shape}")
    return math.prod(shape)


def decode_tensor(name: str, dtype: str, shape: Sequence[int], raw: bytes) -> Array:
    """Decode one binary tensor. BF16, which numpy lacks, is widened to FP32."""
    count = _element_count(name, dtype, shape)
    if dtype == "BYTES":
        items, offset = [], 0
        while offset + _LENGTH.size <= len(raw):
            start = offset + _LENGTH.size
            offset = start + _LENGTH.unpack_from(raw, offset)[0]
            items.append(raw[start:offset])
        if offset != len(raw) or len(items) != count:
            raise MalformedError(f"'{name}' does not hold the {count} strings of its shape")
        return np.array(items, dtype=object).reshape(shape)
    stored = BF16.dtype if dtype == "BF16" else NUMPY_TYPES[dtype]
    size = count * stored.itemsize
    if len(raw) != size:
        raise MalformedError(f"'{name}' has {len(raw)} bytes; {dtype} {list(shape)} needs {size}")
    array = np.frombuffer(raw, stored).reshape(shape)
    return array.astype(np.float32) if dtype == "BF16" else array


def from_values(name: str, dtype: str, shape: Sequence[int], data: Any) -> Array:
    """Build a tensor from a flat or nested list, as JSON and gRPC's typed contents give it."""
    count = _element_count(name, dtype, shape)
    flat = np.array(data, dtype=object).ravel()
    if flat.size != count:
        raise MalformedError(f"'{name}' has {flat.size} values, and {list(shape)} needs {count}")
    if dtype == "BYTES":
        items = [
            item if isinstance(item, bytes) else item.encode("utf-8", "surrogateescape")
            for item in flat
        ]
        return np.array(items, dtype=object).reshape(shape)
    allowed = (int, float) if dtype.startswith(("FP", "BF")) else (int, bool)
    if any(type(item) not in allowed for item in flat):
        raise MalformedError(f"'{name}' holds a value that is not {dtype}")
    return flat.astype(NUMPY_TYPES.get(dtype, "f4")).reshape(shape)
