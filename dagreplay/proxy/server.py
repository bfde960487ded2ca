"""`record`: a pass-through proxy that writes each model call to a journal."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator, Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, TypeVar

import aiohttp
from aiohttp import web
from multidict import CIMultiDict
from yarl import URL

from dagreplay.journal.snapshot import SnapshotError
from dagreplay.journal.store import Store
from dagreplay.proxy.compression import DecompressionError
from dagreplay.proxy.observation import Observation
from dagreplay.proxy.recorder import OpenCall, Recorder
from dagreplay.proxy.tally import RecordingCounts, Tally
from dagreplay.support.basics import PathLike, log
from dagreplay.support.service import HEADER_LIMITS, MAX_BODY_BYTES, Service, error_response
from graphcore.errors import RunError
from live.address import PATHS, Address
from live.connections import Connections
from live.credentials import Redactor, credentials_among
from live.network import NETWORK_ERRORS, describe_network_error, fault_text
from live.protocols import protocol_at
from live.protocols.base import WireProtocol
from live.sockets import chosen_socket

_HOP_HEADERS = {"connection", "keep-alive", "transfer-encoding", "te", "trailer", "upgrade", "expect", "host"}
_HOP_HEADERS |= {"proxy-authorization", "proxy-connection"}
_STANDBY_S = 120
_Result = TypeVar("_Result")


class RecordingProxy(Service):
    """A running proxy at `url`. Its `counts` are complete once it is closed."""

    def __init__(self, upstream: Address, store: Store, host: str, port: int, *, insecure: bool) -> None:
        self._tally, self._journal = Tally(), store.path
        self.counts: RecordingCounts = self._tally.counts
        super().__init__(
            lambda: _Proxy(upstream, store, self._tally, insecure).app(), host, port, auto_decompress=False
        )
        log.info(f"Recording calls to {upstream} in {store.path}.")

    def summarise(self) -> None:
        self._tally.sum_up(str(self._journal))


def record(
    upstream: str, journal: PathLike, *, host: str = "127.0.0.1", port: int = 0, insecure: bool = False
) -> RecordingProxy:
    """Start a proxy to `upstream` that appends each model call to `journal`. Point agents at its `url`.

    It records chat, completions, Anthropic Messages and OpenAI Responses.
    """
    return RecordingProxy(Address.parse(upstream, "--upstream"), Store(Path(journal)), host, port, insecure=insecure)


class _Proxy:
    def __init__(self, upstream: Address, store: Store, tally: Tally, insecure: bool) -> None:
        self._upstream, self._store, self._tally, self._insecure = upstream, store, tally, insecure
        self._recorder = Recorder(store, tally)
        self._writer = ThreadPoolExecutor(1, "dagreplay-journal")  # A slow disk must not hold up other streams.
        self._last_write: Future[Any] = self._writer.submit(int)
        self._open_requests = 0
        self._is_stopping = False
        self._branches = map(f"{secrets.token_hex(3)}-{{}}".format, count())
        self._unix_offset_ns = time.time_ns() - time.perf_counter_ns()

    def app(self) -> web.Application:
        app = web.Application(client_max_size=MAX_BODY_BYTES)
        app.router.add_route("*", "/{path:.*}", self._handle)
        app.cleanup_ctx.append(self._lifetime)
        app.on_shutdown.append(self._begin_stopping)
        return app

    async def _begin_stopping(self, _: web.Application) -> None:
        self._is_stopping = True

    async def _lifetime(self, _: web.Application) -> AsyncIterator[None]:
        async with Connections(
            self._upstream.base,
            insecure=self._insecure,
            standby_s=_STANDBY_S,
            auto_decompress=False,
            skip_auto_headers=("accept", "accept-encoding", "content-type", "user-agent"),
            **HEADER_LIMITS,
        ) as self._connections:
            await self._connections.learn()
            yield
        self._writer.shutdown()
        self._store.close()

    async def _handle(self, request: web.Request) -> web.StreamResponse:
        self._open_requests += 1
        try:
            return await self._route(request)
        finally:
            self._open_requests -= 1

    async def _route(self, request: web.Request) -> web.StreamResponse:
        if request.headers.get("upgrade", "").lower() == "websocket":
            self._tally.refused_websocket(request.path)
            # Only this status makes Codex fall back to HTTP at once.
            return error_response(426, "dagreplay record takes no WebSocket. Use HTTP.")
        if request.method == "POST":
            if protocol := protocol_at(request.path):
                return await self._record(request, protocol)
            self._tally.passed(request.path, "only chat, completions, Messages and Responses are recorded")
        return await self._forward(request, request.content if request.body_exists else None, None)

    async def _record(self, request: web.Request, protocol: WireProtocol) -> web.StreamResponse:
        body, observation = await request.read(), Observation(protocol, self._now_ns)
        try:
            call = await self._commit(request, protocol, body, observation)
        except (SnapshotError, DecompressionError) as error:
            self._tally.passed(request.path, f"its body {error}")
            return await self._forward(request, body, None)
        except RunError as error:
            log.warning(str(error))
            return error_response(500, f"dagreplay record did not forward this call. {error}")
        # Before the client sees the reply's end, since its next call may name the reply by its id.
        observation.on_finish = partial(self._remember, call, observation, request)
        try:
            return await self._forward(request, body, observation)
        finally:
            if self._is_stopping and not observation.reply.finished:
                observation.fail("the proxy was stopped during the call")
            observation.close()
            self._write(partial(self._conclude, call, observation, request))

    async def _commit(
        self, request: web.Request, protocol: WireProtocol, body: bytes, observation: Observation
    ) -> OpenCall:
        commit = partial(self._recorder.commit, next(self._branches), protocol, body, request.headers, self._now_ns())
        if (
            self._open_requests == 1 and self._last_write.done()
        ):  # With no stream to hold up, spare two thread switches.
            return commit()
        committing = self._write(commit)
        try:
            return await asyncio.shield(asyncio.wrap_future(committing))
        except asyncio.CancelledError:  # The client has left, but the commit goes ahead and needs its outcome.
            self._write(lambda: self._conclude(committing.result(), observation, request))
            raise

    def _write(self, work: Callable[[], _Result]) -> Future[_Result]:
        self._last_write = writing = self._writer.submit(work)
        return writing

    def _remember(self, call: OpenCall, observation: Observation, request: web.Request) -> None:
        if state := observation.reply.server_state():
            self._write(partial(self._recorder.remember, call, state, self._secrets(request)))

    def _conclude(self, call: OpenCall, observation: Observation, request: web.Request) -> None:
        self._recorder.conclude(call, *observation.outcome(call.details), self._secrets(request))

    def _secrets(self, request: web.Request) -> list[str]:
        # Azure's version is a date, which a reply may well hold by chance.
        own = [secret for secret in self._upstream.secrets if secret != self._upstream.base.query.get("api-version")]
        return [*credentials_among([*request.headers.items(), *request.query.items()]), *own]

    def _now_ns(self) -> int:
        return time.perf_counter_ns() + self._unix_offset_ns

    async def _forward(
        self, request: web.Request, body: bytes | aiohttp.StreamReader | None, observation: Observation | None
    ) -> web.StreamResponse:
        headers, url = _end_to_end(request.headers), self._upstream_url(request)
        if self._upstream.login:
            headers.setdefault("authorization", self._upstream.login)
        if observation:
            headers["accept-encoding"] = "identity"  # So that the reply can be read on its way.
        answer = reply_type = None
        socket = self._connections.take_ready()
        try:
            chosen_socket.set(socket := socket or await self._connections.connect())
            if observation:
                observation.dispatch()
            async with self._connections.session.request(
                request.method, url, data=body, headers=headers, allow_redirects=False
            ) as reply:
                self._connections.answered(socket)
                answer = web.StreamResponse(
                    status=reply.status, reason=reply.reason, headers=_end_to_end(reply.headers)
                )
                if observation:
                    observation.begin_reply(reply.status, reply.headers.get("content-encoding"))
                await answer.prepare(request)
                while data := await reply.content.readany():
                    if observation:
                        observation.feed(data, at_eof=reply.content.at_eof())
                    await answer.write(data)
                reply_type = reply.content_type if reply.status == 200 else None
                if observation:
                    observation.feed(b"", at_eof=True)
                await answer.write_eof()
        except NETWORK_ERRORS as error:
            fault = describe_network_error(error)
            client_is_there = request.transport is not None and not request.transport.is_closing()
            if observation and client_is_there:
                observation.fail(fault[0])
            if answer is None:
                cause = fault_text(fault, Redactor(self._upstream.secrets))
                return error_response(502, f"dagreplay record cannot reach {self._upstream}: {cause}")
            if request.transport:
                request.transport.close()  # A cut stream must reach the client as cut.
        finally:
            if socket:
                self._connections.give_back(socket, reply_type)
        return answer

    def _upstream_url(self, request: web.Request) -> URL:
        """The proxy's /v1 stands for the upstream's API root, and other paths lie beside that."""
        base, path = self._upstream.base, request.rel_url.raw_path
        root = base.raw_path.rstrip("/")
        if path.startswith("/v1/") or path.rstrip("/") in (*PATHS.values(), "/models"):
            path = root + path.removeprefix("/v1")
        elif not path.startswith(f"{root}/"):
            path = root.removesuffix("/v1") + path
        query = "&".join(filter(None, (base.raw_query_string, request.rel_url.raw_query_string)))
        return URL.build(scheme=base.scheme, authority=base.raw_authority, path=path, query_string=query, encoded=True)


def _end_to_end(headers: Mapping[str, str]) -> CIMultiDict[str]:
    return CIMultiDict((name, value) for name, value in headers.items() if name.lower() not in _HOP_HEADERS)
