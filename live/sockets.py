"""Single sockets under aiohttp, so that our pool, and not aiohttp's, decides which one carries a request."""

import asyncio
import select
import sys
from contextvars import ContextVar
from time import perf_counter_ns
from typing import Any

import aiohttp
from aiohttp.client_proto import ResponseHandler
from aiohttp.connector import Connection
from yarl import URL

NO_TIMEOUT = aiohttp.ClientTimeout(total=None, sock_connect=None)


class Socket:
    __slots__ = ("_descriptor", "_poller", "idle_since_ns", "protocol")

    def __init__(self, protocol: ResponseHandler) -> None:
        self.protocol = protocol
        self.idle_since_ns = perf_counter_ns()
        raw = protocol.transport and protocol.transport.get_extra_info("socket")
        self._descriptor = max(0, raw.fileno()) if raw else 0
        if sys.platform != "win32":
            self._poller = select.poll()
            self._poller.register(self._descriptor, select.POLLIN)

    def is_open(self) -> bool:
        """Asks the kernel too, since a busy event loop may not have read the server's close yet."""
        if not self.protocol.is_connected() or self.protocol.should_close:
            return False
        if sys.platform == "win32":
            return not select.select([self._descriptor], [], [], 0)[0]
        return not self._poller.poll(0)


chosen_socket: ContextVar[Socket] = ContextVar("chosen_socket")
"""The socket for the current task's next request."""


class Connector(aiohttp.TCPConnector):
    """Opens sockets on demand and keeps none. It overrides private methods, hence the cap on aiohttp's version."""

    def __init__(self, url: URL, *, insecure: bool) -> None:
        super().__init__(limit=0, ssl=not insecure)
        self._template = aiohttp.ClientRequest("POST", url.origin(), loop=asyncio.get_running_loop())

    async def open(self) -> Socket:
        return Socket(await self._create_connection(self._template, [], NO_TIMEOUT))

    async def connect(self, req: aiohttp.ClientRequest, traces: Any, timeout: Any) -> Connection:
        protocol = chosen_socket.get().protocol
        if not protocol.is_connected():
            raise aiohttp.ServerDisconnectedError
        return Connection(self, self._template.connection_key, protocol, self._loop)

    def _release(self, key: Any, protocol: ResponseHandler, *, should_close: bool = False) -> None:
        if should_close or protocol.should_close:
            protocol.close()
