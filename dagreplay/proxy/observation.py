"""What the proxy learns of a reply as it passes."""

from collections.abc import Callable

from msgspec.structs import replace

from dagreplay.journal.events import Details, with_reply
from dagreplay.journal.replies import RawReply
from dagreplay.proxy.compression import DecompressionError, decompressor
from live.protocols.base import WireProtocol

_MAX_REPLY_BYTES = 256 * 2**20


class Observation:
    def __init__(self, protocol: WireProtocol, now_ns: Callable[[], int]) -> None:
        self._now_ns = now_ns
        self.reply = protocol.reader(keep_output=True)
        self.on_finish: Callable[[], None] | None = None
        """Called once, when the model has said that its reply is complete."""
        self._started_ns = now_ns()
        self._ended_ns: int | None = None
        self._streamed: bool | None = None
        self._decompress: Callable[[bytes], bytes] = bytes
        self._body = bytearray()
        self._pace: list[tuple[int, int]] = []

    def dispatch(self) -> None:
        self._started_ns = self._now_ns()

    def begin_reply(self, status: int, encoding: str | None) -> None:
        if status != 200:
            self.fail(f"HTTP {status}")
        try:
            self._decompress = decompressor(encoding, _MAX_REPLY_BYTES)
        except DecompressionError as error:
            self.fail(f"the reply {error}")

    def feed(self, data: bytes, *, at_eof: bool) -> None:
        if self._ended_ns is not None or self.reply.fault:
            return None
        now_ns = self._now_ns()
        try:
            data = self._decompress(data)
        except DecompressionError as error:
            return self.fail(f"the reply {error}")
        self._body += data
        self._pace.append((now_ns - self._started_ns, len(self._body)))
        if len(self._body) > _MAX_REPLY_BYTES:
            return self.fail("the reply is too large to record")
        if self._streamed is None and (opening := data.lstrip()):  # Like the SDKs, we do not trust the content type.
            self._streamed = opening[:1] != b"{"
        if self._streamed:
            self.reply.feed(data, now_ns)
        if at_eof:
            self._ended_ns = now_ns
            self.reply.take_events([bytes(self._body)] if self._streamed is False else [], now_ns)
            self.reply.end(now_ns)
        if self.on_finish and self.reply.finished and not self.reply.fault:
            self.on_finish()
            self.on_finish = None
        return None

    def close(self) -> None:
        """The exchange is over. A client that leaves at the last event may send its next call before we notice."""
        self._ended_ns = self._ended_ns or (self.reply.last_event_ns if self.reply.finished else None) or self._now_ns()
        self.on_finish = None

    def fail(self, cause: str) -> None:
        self.reply.fault = self.reply.fault or (cause, "")

    def outcome(self, asked: Details) -> tuple[Details, RawReply | None]:
        """The server's own words on a failure are left out, since they may repeat a key."""
        reply = self.reply
        if reply.last_event_ns is None:
            self.fail("the client left before any reply")
        details = replace(asked, started_ns=self._started_ns, ended_ns=self._ended_ns or self._started_ns)
        if reply.fault:
            return replace(details, failure=reply.fault[0]), None
        details = replace(with_reply(details, reply), stopped=not reply.finished)
        return details, RawReply(bool(self._streamed), bytes(self._body), self._pace)
