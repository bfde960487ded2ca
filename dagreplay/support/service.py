"""An HTTP server on a thread of its own, so that a script or a notebook can go on beside it."""

import asyncio
import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Self

from aiohttp import web
from aiohttp.http import HttpProcessingError

from dagreplay.support.basics import log
from dagreplay.support.interrupts import deferred_signals
from graphcore.errors import InputError
from live.runtime import raise_open_file_limit, run_on_this_thread

MAX_BODY_BYTES = 256 * 2**20
HEADER_LIMITS: dict[str, Any] = {"max_line_size": 2**20, "max_field_size": 2**20}
"""aiohttp's own are 8 KB, which agents' metadata headers exceed."""
_BACKLOG = 8192
_SHUTDOWN_S = 0.5
_POLL_S = 0.1


def _is_safe_to_log(record: logging.LogRecord) -> bool:
    """aiohttp quotes the line that it could not parse, which may hold a key."""
    error = record.exc_info and record.exc_info[1]
    if isinstance(error, HttpProcessingError):
        log.warning("Refused a request that is not valid HTTP. Look for a stray line end in its key or other headers.")
    return not isinstance(error, HttpProcessingError | web.RequestPayloadError)


_server_log = logging.getLogger("aiohttp.server.dagreplay")
_server_log.addFilter(_is_safe_to_log)


def error_response(status: int, message: str) -> web.Response:
    """In OpenAI's shape, which clients know how to show."""
    return web.json_response({"error": {"message": message, "code": status}}, status=status)


class Service:
    """A running server at `url`. Close it, or use it in a `with` block."""

    def __init__(self, make_app: Callable[[], web.Application], host: str, port: int, **runner_options: Any) -> None:
        raise_open_file_limit()
        bound: Future[int] = Future()

        async def main() -> None:
            self._loop, self._closing = asyncio.get_running_loop(), asyncio.Event()
            options = {"handler_cancellation": True, "shutdown_timeout": _SHUTDOWN_S, **HEADER_LIMITS, **runner_options}
            runner = web.AppRunner(make_app(), access_log=None, logger=_server_log, **options)
            await runner.setup()
            try:
                await web.TCPSite(runner, host, port, backlog=_BACKLOG).start()
                bound.set_result(runner.addresses[0][1])
                await self._closing.wait()
            finally:
                await runner.cleanup()

        def run() -> None:
            try:
                run_on_this_thread(main())
            except Exception as error:
                if bound.done():
                    raise
                bound.set_exception(error)

        self._thread = threading.Thread(target=run, name="dagreplay-service", daemon=True)
        self._thread.start()
        try:
            self.url = f"http://{f'[{host}]' if ':' in host else host}:{bound.result()}"
        except (OSError, OverflowError) as error:
            raise InputError(f"Cannot listen on {host}, port {port}: {error}. Try --port 0.") from None

    def wait(self, on_ready: Callable[[str], None] = lambda url: None) -> None:
        """Serve until Ctrl-C, SIGTERM or SIGHUP, then close. `on_ready` gets the URL once those are safe to send."""
        with deferred_signals() as stop, self:
            on_ready(self.url)
            while not stop.signalled and self._thread.is_alive():
                time.sleep(_POLL_S)

    def close(self) -> None:
        if self._thread.is_alive():
            self._loop.call_soon_threadsafe(self._closing.set)
            self._thread.join()
            self.summarise()

    def summarise(self) -> None:
        """Called once, when the server has stopped."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Service at {self.url}>"
