"""Tensors in the two forms that gRPC messages allow: typed contents, and raw bytes."""

from typing import Any

from triton_parity.core.signature import Array, Arrays, triton_type
from triton_parity.core.triton import wire

# The field of InferTensorContents for each data type. FP16 and BF16 have none.
_FIELDS = {
    "BOOL": "bool_contents",
    **dict.fromkeys(("INT8", "INT16", "INT32"), "int_contents"),
    "INT64": "int64_contents",
    **dict.fromkeys(("UINT8", "UINT16", "UINT32"), "uint_contents"),
    "UINT64": "uint64_contents",
    "FP32": "fp32_contents",
    "FP64": "fp64_contents",
    "BYTES": "bytes_contents",
}


def add_inputs(request: Any, inputs: Arrays) -> None:
    """Add the inputs as typed contents. If one has no such form, the protocol wants all raw."""
    all_typed = all(triton_type(array.dtype) in _FIELDS for array in inputs.values())
    for name, array in inputs.items():
        dtype = triton_type(array.dtype)
        tensor = request.inputs.add(name=name, datatype=dtype, shape=array.shape)
        if not all_typed:
            request.raw_input_contents.append(wire.encode_tensor(array))
            continue
        values = array.ravel().tolist()
        if dtype == "BYTES":
            values = [each if isinstance(each, bytes) else str(each).encode() for each in values]
        getattr(tensor.contents, _FIELDS[dtype]).extend(values)


def outputs_of(reply: Any) -> dict[str, Array]:
    """Return a reply's outputs, in whichever form it has them. Raises ValueError."""
    if reply.raw_output_contents:
        return {
            out.name: wire.decode_tensor(out.name, out.datatype, list(out.shape), raw)
            for out, raw in zip(reply.outputs, reply.raw_output_contents, strict=True)
        }
    return {out.name: _typed(out) for out in reply.outputs}


def _typed(output: Any) -> Array:
    # A server that sends FP16 as typed contents has to widen it, or to pack it into bytes.
    name, dtype, shape, contents = output.name, output.datatype, list(output.shape), output.contents
    if dtype not in _FIELDS and contents.bytes_contents:
        return wire.decode_tensor(name, dtype, shape, b"".join(contents.bytes_contents))
    values = list(getattr(contents, _FIELDS.get(dtype, "fp32_contents")))
    try:
        return wire.from_values(name, dtype, shape, values)
    except OverflowError:
        raise wire.MalformedError(f"'{name}' holds a value that is not {dtype}") from None
