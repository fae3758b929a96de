"""SageMaker's wire format for Triton: the binary protocol, with the header's size in the type."""

import re
from collections.abc import Sequence

from triton_parity.core.errors import InputError
from triton_parity.core.signature import Array, Arrays
from triton_parity.core.triton import wire

CONTENT_TYPE = "application/vnd.sagemaker-triton.binary+json"


def encode(inputs: Arrays, outputs: Sequence[str] = ()) -> tuple[bytes, str]:
    """A request's body and its Content-Type. With no `outputs` it asks for all of them."""
    body, size = wire.encode_request(inputs, outputs)
    # The server takes neither a space nor upper case here.
    return body, f"{CONTENT_TYPE};json-header-size={size}"


def decode(body: bytes, content_type: str | None = None) -> dict[str, Array]:
    """The tensors of a reply or a request, with every size checked.

    The header's size comes from `content_type` where that has it, and otherwise from the body.
    """
    told = re.search(r'json-header-size\s*=\s*"?([0-9]{1,18})', content_type or "", re.IGNORECASE)
    try:
        return wire.decode(body, int(told[1]) if told else None)[1]
    except wire.MalformedError as error:
        raise InputError(
            f"The body cannot be decoded: {error}.", "If it was cut short, fetch it again."
        ) from None
