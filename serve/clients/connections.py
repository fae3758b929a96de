"""urllib3 connections that a request pool can abort from another thread."""

import socket
from contextlib import suppress
from typing import Any

import urllib3
from urllib3.connection import HTTPConnection, HTTPSConnection

from triton_parity.serve.clients import request_pool


def make_abortable(manager: urllib3.PoolManager) -> None:
    """Have the manager open only connections of the classes below."""
    manager.pool_classes_by_scheme = {"http": _Pool, "https": _SecurePool}


class _Connection(HTTPConnection):
    def send(self, data: Any) -> None:
        if self.sock is None:
            self.connect()
        opened = self.sock
        request_pool.abort_with(lambda: _shut_down(opened))
        super().send(data)


class _SecureConnection(_Connection, HTTPSConnection):
    pass


class _Pool(urllib3.HTTPConnectionPool):
    ConnectionCls = _Connection


class _SecurePool(urllib3.HTTPSConnectionPool):
    ConnectionCls = _SecureConnection


def _shut_down(opened: socket.socket) -> None:
    """Unlike closing the socket, this wakes a thread that waits on it."""
    with suppress(OSError):
        # The plain socket's method: that of TLS drops state which the other thread is using.
        socket.socket.shutdown(opened, socket.SHUT_RDWR)
