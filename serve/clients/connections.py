"""urllib3 connections that a request pool can abort from another thread."""

import socket
from contextlib import suppress
from http import HTTPStatus
from typing import Any

import urllib3
from urllib3.connection import HTTPConnection, HTTPSConnection

from triton_parity.serve.clients import request_pool


def make_abortable(manager: urllib3.PoolManager) -> None:
    """Make the manager's connections register with the request pool before they send."""
    manager.pool_classes_by_scheme = {"http": _Pool, "https": _SecurePool}


class _Connection(HTTPConnection):
    _reusable = True

    def getresponse(self) -> Any:
        reply = super().getresponse()
        # After an error in a model, uvicorn closes the connection, with no header to say so.
        self._reusable = reply.status != HTTPStatus.INTERNAL_SERVER_ERROR
        return reply

    @property
    def is_connected(self) -> bool:
        return self._reusable and super().is_connected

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
