"""Running Triton, and talking to it."""

from triton_parity.serve.clients.endpoint import Endpoint
from triton_parity.serve.clients.served_model import ServedModel, connect
from triton_parity.serve.embedded.server import EmbeddedServer

__all__ = ["EmbeddedServer", "Endpoint", "ServedModel", "connect"]
