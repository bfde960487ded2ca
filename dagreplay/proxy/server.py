"""`record`: a pass-through proxy that writes each model call to a journal."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import count
from pathlib import Path
from urllib.parse import unquote

import aiohttp
from aiohttp import web
from multidict import CIMultiDict
from yarl import URL

from dagreplay.journal.events import Details
from dagreplay.journal.snapshot import Snapshot, SnapshotError
from dagreplay.journal.store import Store
from dagreplay.proxy.attempts import Attempts, Observation
from dagreplay.support.basics import PathLike, log
from dagreplay.support.service import MAX_BODY_BYTES, Service, error_response
from graphcore.errors import RunError
from live.address import PATHS, Address
from live.connections import Connections
from live.credentials import Redactor
from live.headers import DYNAMO_SESSION, PARENT_SESSION, SESSION
from live.network import NETWORK_ERRORS, describe_network_error, fault_text
from live.sockets import chosen_socket

_HOP_HEADERS = {"connection", "keep-alive", "transfer-encoding", "te", "trailer", "upgrade", "expect", "host"}
_HOP_HEADERS |= {"proxy-authorization", "proxy-connection"}
_STANDBY_S = 120
_RETRY_COUNT = "x-stainless-retry-count"


def record(
    upstream: str, journal: PathLike, *, host: str = "127.0.0.1", port: int = 0, insecure: bool = False
) -> Service:
    """Start a proxy to `upstream` that appends chat and completions calls to `journal`. Point agents at its `url`."""
    address = Address.parse(upstream, "--upstream")
    store = Store(Path(journal))
    return Service(lambda: _Proxy(address, store, insecure).app(), host, port, auto_decompress=False)


class _Proxy:
    def __init__(self, upstream: Address, store: Store, insecure: bool) -> None:
        self._upstream, self._store, self._insecure = upstream, store, insecure
        self._writer = ThreadPoolExecutor(1, "dagreplay-journal")  # A slow disk must not hold up other streams.
        self._attempts = Attempts()
        self._branches = map(f"{secrets.token_hex(3)}-{{}}".format, count())
        self._unix_offset_ns = time.time_ns() - time.perf_counter_ns()

    def app(self) -> web.Application:
        app = web.Application(client_max_size=MAX_BODY_BYTES)
        app.router.add_route("*", "/{path:.*}", self._handle)
        app.cleanup_ctx.append(self._lifetime)
        return app

    async def _lifetime(self, _: web.Application) -> AsyncIterator[None]:
        async with Connections(
            self._upstream.base,
            insecure=self._insecure,
            standby_s=_STANDBY_S,
            auto_decompress=False,
            skip_auto_headers=("accept", "accept-encoding", "content-type", "user-agent"),
        ) as self._connections:
            await self._connections.learn()
            yield
        self._writer.shutdown()
        self._store.close()

    async def _handle(self, request: web.Request) -> web.StreamResponse:
        if request.method != "POST" or not request.path.rstrip("/").endswith(PATHS["completions"]):
            return await self._forward(request, request.content if request.body_exists else None, None)
        body, branch = await request.read(), next(self._branches)
        try:
            commit = partial(self._commit, branch, body, request.headers)
            retry_of = await asyncio.get_running_loop().run_in_executor(self._writer, commit)
        except SnapshotError as error:
            log.warning(f"A call to {request.path} passed unrecorded: its body {error}.")
            return await self._forward(request, body, None)
        except RunError as error:
            log.warning(str(error))
            return error_response(500, f"dagreplay record did not forward this call. {error}")
        observation = Observation(retry_of, self._now_ns)
        try:
            return await self._forward(request, body, observation)
        finally:
            self._writer.submit(self._conclude, branch, observation.details())

    def _now_ns(self) -> int:
        return time.perf_counter_ns() + self._unix_offset_ns

    def _commit(self, branch: str, body: bytes, headers: Mapping[str, str]) -> str | None:
        """Returns the call that this one retries, if any."""
        snapshot = Snapshot.split(body)
        session = _decoded(headers.get(DYNAMO_SESSION) or headers.get(SESSION))
        parent = _decoded(headers.get(PARENT_SESSION)) if session else None
        details = Details(started_ns=self._now_ns(), proxied=True)
        digest = self._store.append("commit", branch, session, parent, snapshot, details)
        count = headers.get(_RETRY_COUNT, "")[:9]
        return self._attempts.begin(branch, (session, digest), int(count) if count.isdecimal() else None)

    def _conclude(self, branch: str, details: Details) -> None:
        self._attempts.end(branch, failed=details.output is None)
        if details.failure:
            log.warning(f"Call {branch} failed and will not be replayed: {details.failure}.")
        try:
            self._store.append("outcome", branch, details=details)
        except RunError as error:
            log.warning(str(error))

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
                    observation.begin_reply(reply.status, reply.content_type, reply.headers.get("content-encoding"))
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


def _decoded(header: str | None) -> str | None:
    return unquote(header.encode(errors="surrogateescape")) if header else None
