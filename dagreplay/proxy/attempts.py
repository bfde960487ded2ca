"""What the proxy learns of a call as it passes: how it ended, and whether it retries another."""

import time
import zlib
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable

import attrs

from dagreplay.journal.events import Details
from graphcore.limits import MAX_TOKENS
from live.protocols import PROTOCOLS

_RETRY_WITHIN_S = 120
_CALLS_REMEMBERED, _SAME_CALLS_REMEMBERED = 4096, 256
_MAX_UNSTREAMED_BYTES = 64 * 2**20
_ANY_ZLIB_HEADER = 32 + zlib.MAX_WBITS


class Observation:
    def __init__(self, retry_of: str | None, now_ns: Callable[[], int]) -> None:
        self._retry_of, self._now_ns = retry_of, now_ns
        self._reply = PROTOCOLS["chat"].reader(keep_output=True)
        self._started_ns = now_ns()
        self._ended_ns: int | None = None
        self._unstreamed: bytearray | None = None
        self._inflater: zlib._Decompress | None = None

    def dispatch(self) -> None:
        self._started_ns = self._now_ns()

    def begin_reply(self, status: int, content_type: str, encoding: str | None) -> None:
        if status != 200:
            self.fail(f"HTTP {status}")
        if content_type == "application/json":
            self._unstreamed = bytearray()
        if encoding in ("gzip", "deflate"):
            self._inflater = zlib.decompressobj(_ANY_ZLIB_HEADER)

    def feed(self, data: bytes, *, at_eof: bool) -> None:
        if self._ended_ns is not None or self._reply.fault:
            return
        now_ns = self._now_ns()
        try:
            data = self._inflater.decompress(data, _MAX_UNSTREAMED_BYTES) if self._inflater else data
        except zlib.error:
            self.fail("the reply could not be decompressed")
        if self._unstreamed is None:
            self._reply.feed(data, now_ns)
        elif len(self._unstreamed) > _MAX_UNSTREAMED_BYTES:
            self.fail("the reply is too large to record")
        else:
            self._unstreamed += data
        if at_eof:
            self._ended_ns = now_ns
            self._reply.take_events([bytes(self._unstreamed)] if self._unstreamed else [], now_ns)
            self._reply.end(now_ns)

    def fail(self, cause: str) -> None:
        self._reply.fault = self._reply.fault or (cause, "")

    def details(self) -> Details:
        """The server's own words on a failure are left out, since they may repeat a key."""
        reply, usage = self._reply, self._reply.usage
        if not (reply.finished or reply.token_times()[0]):  # An agent may stop reading once it has seen enough.
            self.fail("the client left before any reply")
        prompt, completion = (
            n if n is None or n <= MAX_TOKENS else None for n in (usage.prompt_tokens, usage.completion_tokens)
        )
        return Details(
            reply.output() if reply.finished and not reply.fault else None,
            self._started_ns,
            self._ended_ns or self._now_ns(),
            prompt,
            completion,
            proxied=True,
            failure=reply.fault[0] if reply.fault else None,
            retry_of=self._retry_of,
        )


@attrs.define
class _Attempt:
    branch: str
    number: int | None
    """The client's own count of retries, if it gives one."""
    failed: bool = False
    retried: bool = False
    ended_s: float | None = None


class Attempts:
    """A retry has the body of a call that has just failed, or of the attempt before it by the client's own count."""

    def __init__(self) -> None:
        self._open: dict[str, _Attempt] = {}
        self._by_call: OrderedDict[Hashable, deque[_Attempt]] = OrderedDict()

    def begin(self, branch: str, call: Hashable, number: int | None) -> str | None:
        """Returns the branch that this one retries, if any."""
        now_s, same = time.monotonic(), self._by_call.setdefault(call, deque(maxlen=_SAME_CALLS_REMEMBERED))
        recent = [a for a in same if not a.retried and now_s - (a.ended_s or now_s) < _RETRY_WITHIN_S]
        if number:
            before = [attempt for attempt in recent if attempt.number == number - 1]
            candidates = [attempt for attempt in before if attempt.failed] or before
        else:
            candidates = [attempt for attempt in recent if attempt.failed]
        # A first attempt, by the client's count, may be a sibling of the failed call, whose own retry is still to come.
        if candidates and number != 0:
            candidates[-1].retried = True
        same.append(self._open.setdefault(branch, _Attempt(branch, number)))
        self._by_call.move_to_end(call)
        if len(self._by_call) > _CALLS_REMEMBERED:
            self._by_call.popitem(last=False)
        return candidates[-1].branch if candidates else None

    def end(self, branch: str, *, failed: bool) -> None:
        attempt = self._open.pop(branch)
        attempt.failed, attempt.ended_s = failed, time.monotonic()
