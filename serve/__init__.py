"""Running Triton, and talking to it."""

from triton_parity.serve.client import ServedModel, connect
from triton_parity.serve.embedded import EmbeddedServer
from triton_parity.serve.endpoint import Endpoint

__all__ = ["EmbeddedServer", "Endpoint", "ServedModel", "connect"]
