"""Reads the rows of a log that its agent may still be writing."""

import re
from collections.abc import Iterator
from typing import Generic, TypeVar

import msgspec

from dagreplay.traces.files import TraceFile
from dagreplay.traces.reading import Reading, RowError
from dagreplay.traces.schema import OpenSchema, RowDecoder, given_fields
from graphcore.errors import InputError
from graphcore.wording import counted

_Row = TypeVar("_Row", bound=OpenSchema)
_SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F][0-9a-fA-F]{2}")


class BadLogError(InputError):
    """A row of a log cannot be read, which spoils that log's play."""


class LogRows(Generic[_Row]):
    def __init__(self, schema: type[_Row], *needed_types: str) -> None:
        """A row whose `type` is none of `needed_types` may have any shape, since each version adds new kinds."""
        self._decode_clean = msgspec.json.Decoder(schema, strict=False).decode
        self._decode = RowDecoder(schema, lambda _: None)
        self._needed_types = {msgspec.json.encode(name) for name in needed_types}
        self.cut_short: set[TraceFile] = set()
        """The files whose last line was not whole."""

    def of(self, file: TraceFile, *, glance: bool = False) -> Iterator[tuple[int, _Row, str]]:
        """Each row with its line and its text. A `glance` is at the first rows, and passes over bad ones."""
        decode_clean = self._decode_clean
        documents = file.documents(glance=glance)
        for line, text in documents:
            try:
                row: _Row | None = decode_clean(text)
            except (ValueError, RecursionError, msgspec.DecodeError):
                try:
                    row = self._mended(text)
                except RowError as error:
                    if glance:
                        continue
                    if _is_whole(text) or next(documents, None):
                        raise BadLogError(f"{file.place(line + error.lines_in)}: {error}") from None
                    self.cut_short.add(file)
                    return
            if row:
                yield line, row, text

    def _mended(self, text: str) -> _Row | None:
        # Agents cut long text to length, at times between the two halves of an emoji.
        text = _SURROGATE_ESCAPE.sub(r"\\ufffd", text)
        is_needed = bytes(given_fields(text).get("type", b"")) in self._needed_types
        return self._decode(text) if is_needed else None


def _is_whole(text: str) -> bool:
    if text.endswith("}\n"):
        return True
    try:
        given_fields(_SURROGATE_ESCAPE.sub(r"\\ufffd", text))
    except RowError:
        return False
    return True


def say_what_is_missing(reading: Reading, rows: LogRows[_Row], absent_agents: int, without_usage: int = 0) -> None:
    if absent_agents:
        reading.estimate(
            f"The files have no calls for {counted(absent_agents, 'subagent')}, so the wait for each is replayed as "
            "a tool's delay. Name the folder that holds all of the logs."
        )
    if without_usage:
        reading.estimate(f"Left out, since no usage was logged: {counted(without_usage, 'call')}.")
    if rows.cut_short:
        reading.note(f"ignored a last line that is not whole, in {counted(len(rows.cut_short), 'log')}.")
