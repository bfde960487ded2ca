"""Server-sent events from bytes. The result is the same however the bytes were split."""

import re
from codecs import BOM_UTF8

MAX_EVENT_BYTES = 16 * 2**20
_NAMED_EVENT = re.compile(rb"event: ([\w.]+)\ndata: (.*)").fullmatch


class ErrorEvent(bytes):
    """The data, or else the comment, of an event whose type is `error`."""


class EventParser:
    def __init__(self) -> None:
        self._pending = bytearray()
        self._after_cr = False
        self._at_start = True

    def feed(self, data: bytes) -> list[bytes]:
        """The data of each event that these bytes complete. An event that is too long comes as an error."""
        if self._after_cr or b"\r" in data:
            data = self._with_plain_line_ends(data)
        if pending := self._pending:
            searched = len(pending) - 1
            pending += data
            if pending.find(b"\n\n", searched) < 0 and len(pending) <= MAX_EVENT_BYTES + 1:
                return []
            data = bytes(pending)
            pending.clear()
        if data[:6] == b"data: " and data[-2:] == b"\n\n" and len(data) <= MAX_EVENT_BYTES:
            payloads = data[6:-2].split(b"\n\ndata: ")
            if data.count(b"\n") == 2 * len(payloads):  # Whole events of one line each, as nearly always.
                self._at_start = False
                return payloads
        *events, rest = data.split(b"\n\n")
        if rest:
            if len(rest) > MAX_EVENT_BYTES + 1:
                events.append(rest)
            else:
                pending += rest
        if self._at_start and events:
            self._at_start = False
            events[0] = events[0].removeprefix(BOM_UTF8)
        found: list[bytes] = []
        for event in events:
            if len(event) > MAX_EVENT_BYTES:
                found.append(ErrorEvent(b"one stream event is over %d MiB" % (MAX_EVENT_BYTES >> 20)))
            elif event[:6] == b"data: " and b"\n" not in event:
                found.append(event[6:])
            elif (named := _NAMED_EVENT(event)) and named[1] != b"error":
                found.append(named[2])
            elif (payload := _payload(event)) is not None:
                found.append(payload)
        return found

    def finish(self) -> list[bytes]:
        """A last event that lacks its blank line. If it was cut short, its JSON will not parse."""
        self._after_cr = False
        return self.feed(b"\n\n") if self._pending else []

    def _with_plain_line_ends(self, data: bytes) -> bytes:
        skip = self._after_cr and data[:1] == b"\n"
        if data:
            self._after_cr = data[-1:] == b"\r"
        return data[skip:].replace(b"\r\n", b"\n").replace(b"\r", b"\n")


def _payload(event: bytes) -> bytes | None:
    values: dict[bytes, list[bytes]] = {}
    for line in filter(None, event.split(b"\n")):
        field, _, value = line.partition(b":")
        values.setdefault(field, []).append(value.removeprefix(b" "))
    if b"error" in values or b"error" in values.get(b"event", ()):
        return ErrorEvent(b"\n".join(values.get(b"data") or values.get(b"error") or values.get(b"", [])))
    return b"\n".join(values[b"data"]) if b"data" in values else None
