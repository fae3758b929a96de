"""Turning a failure of AWS, or of the model behind an endpoint, into one message with its cause."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from triton_parity.core import errors
from triton_parity.core.errors import ModelError, UnavailableError, missing_extra
from triton_parity.serve.clients.request_errors import Cause, cause_of

_CHECK_ACCESS = "Check the name, region and credentials."
_SEE_LOG = "The endpoint's log in CloudWatch has the whole message."
_THROTTLED = "AWS kept limiting the requests. Raise AWS_MAX_ATTEMPTS, or add instances."


@contextmanager
def reporting(action: str) -> Iterator[None]:
    """Turn botocore's errors in the block into a ParityError that begins with `action`."""
    try:
        from botocore.exceptions import BotoCoreError, ClientError
    except ImportError:
        raise missing_extra("boto3", "sagemaker") from None
    try:
        yield
    except (BotoCoreError, ClientError) as error:
        response = error.response if isinstance(error, ClientError) else {}
        code = response.get("Error", {}).get("Code")
        if code == "ModelError":
            raise from_container(action, response.get("OriginalMessage") or str(error)) from None
        hint = _THROTTLED if code == "ThrottlingException" else _CHECK_ACCESS
        raise UnavailableError(f"{action} failed: {_shorten(str(error))}", hint) from None


def from_container(action: str, reply: str) -> UnavailableError:
    """Return the error for what an endpoint's container answered in place of a result."""
    reason = _tritons_message(reply)
    error_type = ModelError if cause_of(reason) is Cause.MODEL_FAULT else UnavailableError
    return error_type(f"{action} failed: {_shorten(reason)}", _SEE_LOG)


def _tritons_message(reply: str) -> str:
    """Return the text of Triton's `{"error": ...}`, which SageMaker may quote in a sentence."""
    with suppress(ValueError, RecursionError):
        document, _ = json.JSONDecoder(strict=False).raw_decode(reply, reply.index('{"error"'))
        return str(document["error"])
    return reply


def _shorten(message: str) -> str:
    """Return the beginning and the end of a message. A TorchScript traceback has its cause last."""
    if not message.strip():
        return "it gave no reason."
    first, last = errors.first_line(message), errors.last_line(message)
    return errors.shortened(message, 800) if first == last else f"{first} [...] {last}"
