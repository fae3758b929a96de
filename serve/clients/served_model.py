"""Connecting to a server, and opening one of its models as a Runner."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import cached_property

from triton_parity.core import files
from triton_parity.core.errors import InputError, UnavailableError
from triton_parity.core.repository.store import DEFAULT, Repository, check_name
from triton_parity.core.signature import Signature
from triton_parity.serve.clients import model_states, request_errors, standard_model
from triton_parity.serve.clients.endpoint import Address, Endpoint, Transport
from triton_parity.serve.clients.find_version import VersionSearch
from triton_parity.serve.clients.grpc import GrpcTransport
from triton_parity.serve.clients.http import HttpTransport
from triton_parity.serve.clients.request_errors import DeniedError, RequestError, retrying
from triton_parity.serve.clients.triton_model import ServedModel

__all__ = ["ServedModel", "Server", "connect", "open_server", "open_transport", "split_served"]

_TRITON_EXTENSIONS = {"model_configuration", "binary_tensor_data"}


def split_served(reference: str) -> tuple[str, str | None]:
    """Split `NAME` or `NAME:VERSION`. Unlike a repository's, a server's version can be any text."""
    name, colon, version = reference.partition(":")
    if colon and (version in ("", ".", "..") or not version.isprintable()):
        raise InputError(f"In {reference!r}, the version cannot be read.", "Write NAME:VERSION.")
    return check_name(name), version or None


class Server:
    """A connection to Triton or another inference server. It never loads or unloads a model."""

    def __init__(self, transport: Transport, wait: float, server_log: Callable[[], str]) -> None:
        self.transport, self._wait, self._read_log = transport, wait, server_log

    def states(self) -> list[model_states.ModelState]:
        return model_states.on_server(self.transport, self._read_log)

    @cached_property
    def lacks_extensions(self) -> bool:
        """Whether the server's own metadata say that it lacks Triton's extensions."""
        try:
            return not _TRITON_EXTENSIONS.issubset(self.transport.extensions())
        except (RequestError, DeniedError):  # A gateway may pass on only the requests for models.
            return False

    def gives_config(self, name: str) -> bool:
        """Return False if the server, or a gateway in front of it, has no route for configs."""
        if self.lacks_extensions:
            return False
        try:
            self.transport.config(name, "")
        except RequestError as error:
            return not error.is_not_found or "unknown model" in error.message
        except DeniedError:
            pass  # The search for the version reports it.
        return True

    def model(
        self, reference: str, repo: files.StrPath = DEFAULT, like: Signature | None = None
    ) -> ServedModel:
        """Return `NAME:VERSION`, or `NAME` once Triton has loaded the repository's version.

        `like` is the signature to assume if neither the server nor the repository has one.
        """
        name, requested = split_served(reference)
        if not self.gives_config(name):
            return standard_model.open_model(
                self.transport, name, requested, Repository(repo), like=like, wait=self._wait
            )
        search = VersionSearch(self.transport, self._read_log, reference, Repository(repo))
        served = search.wait(self._wait)
        version = str(served.version)
        return ServedModel(self.transport, served.name, version, served.config, served.local)


def open_transport(endpoint: Endpoint) -> Transport:
    """Connect to a server. If the URL has no scheme, try HTTP first and then gRPC."""
    address = Address.of(endpoint)
    if address.scheme.startswith("grpc"):
        return _pinged(GrpcTransport(endpoint, address))
    try:
        return _pinged(HttpTransport(endpoint, address))
    except (request_errors.WrongProtocolError, request_errors.BrokenConnectionError):
        # A gRPC port answers an HTTP request in either of these ways.
        if not address.scheme:
            with suppress(UnavailableError):
                return _pinged(GrpcTransport(endpoint, address))
        raise


def _pinged(transport: Transport) -> Transport:
    """Return the transport if the server answers on it. Otherwise close it, and raise."""
    try:
        transport.ping()
    except BaseException:
        transport.close()
        raise
    return transport


@contextmanager
def open_server(
    endpoint: Endpoint | str, server_log: Callable[[], str] = lambda: ""
) -> Iterator[Server]:
    """Yield a connection. `server_log` reads the log of a server that this process started."""
    target = Endpoint(endpoint) if isinstance(endpoint, str) else endpoint
    with closing(retrying(lambda: open_transport(target))) as transport:
        yield Server(transport, target.wait, server_log)


@contextmanager
def connect(
    model: str, url: Endpoint | str | None = None, *, repo: files.StrPath = DEFAULT
) -> Iterator[ServedModel]:
    """Connect to a server for a `with` block, and yield one of its models as a Runner.

    The server is Triton, or any other that speaks the Open Inference Protocol.

    Args:
        model: `NAME:VERSION`, or `NAME` for the repository's version, once Triton has it. Another
            server's versions can be any text, and it chooses the version for `NAME` itself.
        url: The server. By default TRITON_URL, or localhost:8000.
        repo: The local repository. Its manifest is used if the served config has the same hash,
            and for what a server without configs does not state.
    """
    with open_server(url or Endpoint()) as server:
        yield server.model(model, repo)
