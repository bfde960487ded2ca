"""What the proxy learns of a call as it passes: how it ended, and whether it retries another."""

import time
import zlib
from collections import OrderedDict
from collections.abc import Callable, Hashable

import attrs

from dagreplay.recording.events import Details
from graphcore.limits import MAX_TOKENS
from live.reply import Reply

_RETRY_WITHIN_S = 120
_CALLS_REMEMBERED = 4096
_MAX_UNSTREAMED_BYTES = 64 * 2**20
_ANY_ZLIB_HEADER = 32 + zlib.MAX_WBITS


class Observation:
    def __init__(self, retry_of: str | None, now_ns: Callable[[], int]) -> None:
        self._retry_of, self._now_ns = retry_of, now_ns
        self._reply = Reply(keep_output=True)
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
        if not reply.finished:  # A client may hang up once it has its finish reason, and that is a success.
            self.fail("the client left before the reply's end")
        prompt, completion = (
            n if n is None or n <= MAX_TOKENS else None for n in (usage.prompt_tokens, usage.completion_tokens)
        )
        return Details(
            None if reply.fault else reply.output(),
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
    call: Hashable
    failed: bool = False
    ended_s: float | None = None


class Attempts:
    """A retry has the body of a call that has just failed, or of any recent call if the client says it is one."""

    def __init__(self) -> None:
        self._by_branch: OrderedDict[str, _Attempt] = OrderedDict()
        self._by_call: dict[Hashable, list[str]] = {}

    def begin(self, branch: str, call: Hashable, *, says_retry: bool) -> str | None:
        now_s = time.monotonic()
        attempts = {earlier: self._by_branch[earlier] for earlier in self._by_call.get(call, ())}
        recent = [name for name, attempt in attempts.items() if now_s - (attempt.ended_s or now_s) < _RETRY_WITHIN_S]
        candidates = [name for name in recent if attempts[name].failed] or (recent if says_retry else [])
        if candidates:
            self._forget(candidates[-1])
        self._by_branch[branch] = _Attempt(call)
        self._by_call.setdefault(call, []).append(branch)
        if len(self._by_branch) > _CALLS_REMEMBERED:
            self._forget(next(iter(self._by_branch)))
        return candidates[-1] if candidates else None

    def end(self, branch: str, *, failed: bool) -> None:
        if attempt := self._by_branch.get(branch):
            attempt.failed, attempt.ended_s = failed, time.monotonic()

    def _forget(self, branch: str) -> None:
        call = self._by_branch.pop(branch).call
        self._by_call[call].remove(branch)
        if not self._by_call[call]:
            del self._by_call[call]
