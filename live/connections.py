"""The connections to one server. It has a socket ready before a request is due, so set-up is no part of TTFT."""

import asyncio
from collections import defaultdict, deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from statistics import median_low
from time import perf_counter_ns
from typing import Any, Self

import aiohttp
import attrs
from yarl import URL

from graphcore.units import NS_PER_MS, NS_PER_S
from live.idle_sockets import IdleSockets
from live.network import NETWORK_ERRORS
from live.sockets import NO_TIMEOUT, Connector, Socket, chosen_socket

_PAGE_BYTES = 16 * 2**20
_TICK_NS = 20 * NS_PER_MS
_PROOF_NS = 150 * NS_PER_MS
_SPARES_FROM_SETUP_NS = NS_PER_MS  # On plain loopback a spare socket saves next to nothing.
_STANDBY_SOCKETS = 2
_SETUPS_REMEMBERED = 5
_OPENINGS_PER_TICK = 64
_SHORT_HOLD_NS = 120 * NS_PER_MS
_SETUP_NOISE_NS = 20 * NS_PER_MS
_SPARE_TIMEOUT_S = 10
_WAIT_AHEAD_AT_MOST_S = 2
_PAUSE_AFTER_FAILURE_NS = NS_PER_S

Demand = Callable[[int], int]
"""From a time to the number of requests that are known to start by then."""


@attrs.frozen
class Evidence:
    """What one pool learned of a server, for the next to start from."""

    setup_ns: int | None = None
    unused_survived_ns: int = 0
    survived_ns_by_reply: Mapping[str, int] = attrs.Factory(dict)


class Connections:
    """No limit, no timeout and no resend. Take a socket, make it the `chosen_socket`, use `session`, give it back."""

    def __init__(
        self,
        url: URL,
        known: Evidence = Evidence(),
        *,
        insecure: bool = False,
        reuse: bool = True,
        standby_s: float = 0,
        has_peers: bool = False,
        **session_options: Any,
    ) -> None:
        """`standby_s` is how long after the last request a caller who knows no deadlines wants spare sockets.

        `has_peers` says that other processes of this run use the same server.
        """
        self._is_tls, self._has_peers = url.scheme == "https", has_peers
        self._unanswered_since_ns: dict[object, int] = {}  # Requests that the server may not have picked up yet.
        self.demand: Demand = lambda _: 0
        self._connector = Connector(url, insecure=insecure)
        self.session = aiohttp.ClientSession(
            connector=self._connector, timeout=NO_TIMEOUT, cookie_jar=aiohttp.DummyCookieJar(), **session_options
        )
        self._reuse = reuse
        self._standby_ns = int(standby_s * NS_PER_S)
        self._unused = IdleSockets(known.unused_survived_ns)
        # By the content type of the last reply: llama.cpp closes a socket after a stream, and only then.
        self._used = defaultdict(IdleSockets, {k: IdleSockets(ns) for k, ns in known.survived_ns_by_reply.items()})
        self._setups_ns = deque([] if known.setup_ns is None else [known.setup_ns], _SETUPS_REMEMBERED)
        self._setup_ns = known.setup_ns or 0
        self._least_setup_ns = known.setup_ns
        self._busy = 0
        self._last_use_ns = perf_counter_ns()
        self._new_sockets_taken_ns: deque[int] = deque(maxlen=4096)
        self._waiters: dict[asyncio.Future[Socket], None] = {}
        self._openings: set[asyncio.Task[None]] = set()
        self._no_spares_before_ns = 0
        self._loop = asyncio.get_running_loop()
        self._timer = self._loop.call_later(_TICK_NS / NS_PER_S, self._tick)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self._timer.cancel()
        for opening in self._openings:
            opening.cancel()
        for idle in (self._unused, *self._used.values()):
            idle.close()
        await self.session.close()

    def take_ready(self) -> Socket | None:
        """A socket that is safe to use now. If there is none, the caller goes on to `connect`."""
        now_ns = perf_counter_ns()
        for idle in self._used.values():
            if socket := idle.take_youngest(now_ns, self._setup_ns):
                self._busy += 1
                return socket
        # A server with a thread for each socket serves them in order, so none of ours may sit idle ahead of this one.
        if not self._busy:
            for idle in self._used.values():
                idle.close()
        self._new_sockets_taken_ns.append(now_ns)
        socket = self._unused.take_oldest(now_ns, self._setup_ns)
        self._busy += socket is not None
        return socket and self._awaiting_answer(socket, now_ns)

    async def connect(self) -> Socket:
        """Opens a socket, and returns whichever is ready first: a spare one may be half way there."""
        waiter: asyncio.Future[Socket] = self._loop.create_future()
        self._waiters[waiter] = None
        self._busy += 1
        opening = self._open(waiter)
        self._unanswered_since_ns[waiter] = began_ns = perf_counter_ns()
        try:
            return self._awaiting_answer(await waiter, began_ns)
        except BaseException:
            self._busy -= 1
            self._waiters.pop(waiter, None)
            opening.cancel()
            raise
        finally:
            del self._unanswered_since_ns[waiter]

    async def get(self, socket: Socket, url: URL, headers: Mapping[str, str] | None = None) -> tuple[int, bytes]:
        """A page's status and body, on a socket from `connect`. No redirect is followed, to any address."""
        chosen_socket.set(socket)
        body = b""
        try:
            async with self.session.get(url, headers=headers, allow_redirects=False) as got:
                while len(body) < _PAGE_BYTES and (data := await got.content.readany()):
                    body += data
                return got.status, body
        finally:
            self.give_back(socket, None)

    def setup_part_ns(self, waited_ns: int) -> int:
        """How much of a wait for `connect` was set-up. Far beyond the usual, it was a busy server's queue."""
        return min(waited_ns, 2 * (self._least_setup_ns or 0) + _SETUP_NOISE_NS)

    def answered(self, socket: Socket) -> None:
        self._unanswered_since_ns.pop(socket, None)

    def give_back(self, socket: Socket, reply_type: str | None) -> None:
        """`reply_type` is the content type of a reply that was read to its end."""
        self._busy -= 1
        self.answered(socket)
        socket.idle_since_ns = self._last_use_ns = perf_counter_ns()
        if reply_type is not None and self._reuse and socket.protocol.is_connected():
            self._used[reply_type].sockets.append(socket)
        else:
            socket.protocol.close()

    async def learn(self) -> Evidence:
        """Waits, with no request in flight, to see whether the server leaves idle sockets open."""
        if (self._least_setup_ns is None or self._wants_spares) and not self._unused.sockets:
            await asyncio.wait([self._open(None)], timeout=_WAIT_AHEAD_AT_MOST_S)
        if not self._wants_spares:
            self._unused.close()
        if self._unused.sockets or any(idle.sockets for idle in self._used.values()):
            await asyncio.sleep(min(_WAIT_AHEAD_AT_MOST_S, (_PROOF_NS + 4 * self._setup_ns) / NS_PER_S))
            self._review(perf_counter_ns())
        survived_ns = {kind: idle.survived_ns for kind, idle in self._used.items()}
        return Evidence(self._least_setup_ns, self._unused.survived_ns, survived_ns)

    async def open_ahead(self, count: int) -> None:
        """Has sockets ready for the requests that start at the origin, and keeps them fresh until `demand` is set."""
        self.demand = lambda _: count
        if count and self._wants_spares and self._unused.trust_ns(self._setup_ns) > 0:
            await asyncio.wait([self._open(None) for _ in range(count)], timeout=_WAIT_AHEAD_AT_MOST_S)

    @property
    def _wants_spares(self) -> bool:
        return (self._least_setup_ns or 0) >= _SPARES_FROM_SETUP_NS

    def _awaiting_answer(self, socket: Socket, since_ns: int) -> Socket:
        if not self._is_tls:  # A finished TLS handshake already shows that the server is attending to it.
            self._unanswered_since_ns[socket] = since_ns
        return socket

    def _open(self, waiter: "asyncio.Future[Socket] | None") -> "asyncio.Task[None]":
        opening = self._loop.create_task(self._opened(waiter))
        self._openings.add(opening)
        opening.add_done_callback(self._openings.discard)
        return opening

    async def _opened(self, waiter: "asyncio.Future[Socket] | None") -> None:
        began_ns = perf_counter_ns()
        try:
            async with asyncio.timeout(None if waiter else _SPARE_TIMEOUT_S):
                socket = await self._connector.open()
        except Exception as error:
            self._no_spares_before_ns = perf_counter_ns() + _PAUSE_AFTER_FAILURE_NS
            # If this opening's own request got another socket, a later request is counting on this one.
            failed = waiter if waiter in self._waiters else next(iter(self._waiters), None)
            if failed and (failed is waiter or len(self._waiters) >= len(self._openings)):
                del self._waiters[failed]
                with suppress(asyncio.InvalidStateError):
                    failed.set_exception(error)
            elif not isinstance(error, NETWORK_ERRORS):
                raise
            return
        finally:
            self._openings.discard(asyncio.current_task())
        self._setups_ns.append(setup_ns := socket.idle_since_ns - began_ns)
        self._setup_ns = median_low(self._setups_ns)
        self._least_setup_ns = min(setup_ns, self._least_setup_ns or setup_ns)
        while self._waiters:
            del self._waiters[first := next(iter(self._waiters))]
            if not first.done():
                first.set_result(socket)
                return
        self._unused.sockets.append(socket)

    def _review(self, now_ns: int) -> None:
        for idle in (self._unused, *self._used.values()):
            idle.review(now_ns, self._setup_ns)

    def _tick(self) -> None:
        self._timer = self._loop.call_later(_TICK_NS / NS_PER_S, self._tick)
        now_ns = perf_counter_ns()
        self._review(now_ns)
        # On a server with a thread for each socket, an idle one keeps a new request, ours or a peer's, waiting.
        hold_ns = _SHORT_HOLD_NS + 2 * self._setup_ns
        if self._has_peers or next(iter(self._unanswered_since_ns.values()), now_ns) < now_ns - hold_ns:
            for idle in (*self._used.values(), *[self._unused] * self._has_peers):
                idle.close(idle_before_ns=now_ns - hold_ns - self._setup_ns)
        if self._wants_spares and now_ns >= self._no_spares_before_ns:
            for _ in range(min(_OPENINGS_PER_TICK, self._shortfall(now_ns))):
                self._open(None)

    def _shortfall(self, now_ns: int) -> int:
        """How many more sockets to open now, so that there are enough by the time that they are ready."""
        ready_ns = now_ns + self._setup_ns + _TICK_NS
        wanted = self.demand(ready_ns + self._setup_ns // 2 + _TICK_NS)
        if self._busy or now_ns < self._last_use_ns + self._standby_ns:  # Requests may come unannounced.
            taken_ns = self._new_sockets_taken_ns
            while taken_ns and taken_ns[0] < now_ns - (ready_ns - now_ns):
                taken_ns.popleft()
            wanted += _STANDBY_SOCKETS + len(taken_ns)
        if self._unused.trust_ns(self._setup_ns) <= _TICK_NS:  # Spares would be no use, but a witness may change that.
            return int(wanted > 0 and self._unused.is_learning(now_ns) and not (self._unused.sockets or self._openings))
        ready = sum(idle.count_trusted(ready_ns, self._setup_ns, wanted) for idle in self._used.values())
        spare_at_ns = min(ready_ns, now_ns + self._unused.trust_ns(self._setup_ns) // 2)
        ready += self._unused.count_trusted(spare_at_ns, self._setup_ns, wanted)
        return wanted + len(self._waiters) - ready - len(self._openings)
