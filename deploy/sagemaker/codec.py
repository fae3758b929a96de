"""SageMaker's wire format for Triton: the binary protocol, with the header's size in the type."""

import re
from collections.abc import Sequence

from triton_parity.core.errors import InputError
from triton_parity.core.signature import Array, Arrays
from triton_parity.core.triton import wire

CONTENT_TYPE = "application/vnd.sagemaker-triton.binary+json"


def encode(inputs: Arrays, outputs: Sequence[str] = ()) -> tuple[bytes, str]:
    """Return the body and the Content-Type of a request.

    Args:
        inputs: Arrays by name, in the shapes that the model's config gives.
        outputs: The names of the outputs to request. By default all of them.
    """
    body, size = wire.encode_request(inputs, outputs)
    # The server accepts no spaces and no upper case in this value.
    return body, f"{CONTENT_TYPE};json-header-size={size}"


def decode(body: bytes, content_type: str | None = None) -> dict[str, Array]:
    """Return the tensors of a reply or a request by name. Raise InputError if it is malformed.

    Args:
        body: The bytes of the reply or request.
        content_type: Its Content-Type. If that has no header size, the size is found from `body`.
    """
    size = re.search(r'json-header-size\s*=\s*"?([0-9]{1,18})', content_type or "", re.IGNORECASE)
    try:
        return wire.decode(body, int(size[1]) if size else None)[1]
    except wire.MalformedError as error:
        raise InputError(
            f"The body cannot be decoded: {error}.", "If it was cut short, fetch it again."
        ) from None
