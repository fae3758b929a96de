"""The errors that a request to a server can end in, and which of them are retried."""

import logging
import re
from collections.abc import Callable
from enum import Enum, auto
from typing import TypeVar

from triton_parity.core.errors import RequestTooLargeError, UnavailableError, is_out_of_memory
from triton_parity.serve.clients import request_pool

log = logging.getLogger(__name__)
T = TypeVar("T")

RETRY_PAUSES = (0.2, 0.8, 2.0)
# Triton passes on a backend's error as plain text. Our own executors use these words too.
_MODEL_FAULT = re.compile(
    r"PyTorch execute failure|configuration expects datatype|too few to share out|is a scalar"
    r"|(has|have) index \d|forward\(\) (must )?return|model expected the shape|batch-size must be"
    r"|onnx runtime error"
)


class Cause(Enum):
    """Why a server refused or failed an inference."""

    OUT_OF_MEMORY = auto()
    MODEL_FAULT = auto()
    NOT_LOADED = auto()
    UNKNOWN = auto()


def cause_of(reason: str) -> Cause:
    """Classify an error that Triton sent. Its status codes do not tell these causes apart."""
    if is_out_of_memory(reason):
        return Cause.OUT_OF_MEMORY
    if _MODEL_FAULT.search(reason):
        return Cause.MODEL_FAULT
    if re.search("unknown model|not found|not at ready state|no available", reason):
        return Cause.NOT_LOADED
    return Cause.UNKNOWN


class RequestError(UnavailableError):
    """A request failed. `cause` is known only if the server gave a reason.

    `status` is the reply's HTTP status or the name of its gRPC status, and None with no reply.
    """

    def __init__(
        self,
        message: str,
        hint: str = "",
        cause: Cause = Cause.UNKNOWN,
        status: int | str | None = None,
    ) -> None:
        super().__init__(message, hint)
        self.cause, self.status = cause, status

    @property
    def is_not_found(self) -> bool:
        """Whether the server has no such model, or takes no such request at all."""
        return self.status in (404, 405, 501, "NOT_FOUND", "UNIMPLEMENTED")


class DeniedError(UnavailableError):
    """The server wants credentials, or other ones."""


class RejectedError(RequestError):
    """The server refused the request, and would refuse it again."""


class TransientError(RequestError):
    """The request may succeed if it is sent again."""


class WrongProtocolError(TransientError):
    """The port is open, but uses another protocol."""


class BrokenConnectionError(TransientError):
    """The connection closed before the reply was complete."""


def retrying(call: Callable[[], T]) -> T:
    """Return `call()`, repeating it after a transient error that is not the model's fault."""
    for seconds in RETRY_PAUSES:
        try:
            return call()
        except TransientError as error:
            if error.cause is Cause.MODEL_FAULT:
                raise
            log.debug("Trying again: %s", error.message)
            request_pool.pause(seconds)
    return call()


def timed_out(url: str, seconds: float) -> UnavailableError:
    return UnavailableError(
        f"The server at {url} did not answer within {seconds:g} s.",
        "See whether it hangs or is overloaded. For a slow model, raise --timeout.",
    )


def denied(url: str, status: object, reason: str = "") -> UnavailableError:
    """Return the error for denied access. For a restricted API, Triton's reason names a header."""
    header = re.search(r"restricted, expecting header '([\w.-]+)'", reason)
    example = f"{header[1]}: ..." if header else "Authorization: Bearer ..."
    return DeniedError(
        f"The server at {url} denied access ({status}).",
        f"Pass its credentials: --header '{example}'",
    )


def too_large(url: str, reason: str, hint: str) -> RequestTooLargeError:
    return RequestTooLargeError(f"The server at {url} refused a request's size: {reason}", hint)


def damaged_reply(url: str, model: str, error: ValueError) -> TransientError:
    return TransientError(f"The reply of '{model}' at {url} is damaged: {error}.")
