"""urllib3 connections that a request pool can abort from another thread."""

import socket
from contextlib import suppress
from typing import Any

import urllib3
from urllib3.connection import HTTPConnection, HTTPSConnection

from triton_parity.serve.clients import request_pool


def make_abortable(manager: urllib3.PoolManager) -> None:
    """Make the manager's connections register with the request pool before they send."""
    manager.pool_classes_by_scheme = {"http": _Pool, "https": _SecurePool}


class _Connection(HTTPConnection):
    def send(self, data: Any) -> None:
        if self.sock is None:
            self.connect()
        sock = self.sock
        request_pool.abort_with(lambda: _shut_down(sock))
        super().send(data)


class _SecureConnection(_Connection, HTTPSConnection):
    pass


class _Pool(urllib3.HTTPConnectionPool):
    ConnectionCls = _Connection


class _SecurePool(urllib3.HTTPSConnectionPool):
    ConnectionCls = _SecureConnection


def _shut_down(sock: socket.socket) -> None:
    """Shut a socket down, which wakes a thread that is reading it. Closing it would not."""
    with suppress(OSError):
        # Bypass SSLSocket.shutdown, which drops TLS state that the other thread is using.
        socket.socket.shutdown(sock, socket.SHUT_RDWR)
