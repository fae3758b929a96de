"""The import path of the embedded server's backend.

It is written into users' caches, and a running server imports it at each load. Do not move it.
"""

from triton_parity.serve.embedded.backend import TritonPythonModel

__all__ = ["TritonPythonModel"]
