"""What the readers of one load share: the user's options, and what they have to tell the user."""

from collections.abc import Callable, Iterable, Iterator
from typing import Literal, TypeVar

import attrs

from dagreplay.traces.files import TraceFile
from graphcore.declaring import declared
from graphcore.errors import FAULTS_SHOWN, InputError, require_count
from graphcore.limits import MAX_REQUESTS
from graphcore.prefix_tree import FILE_SCOPE

NestedTimes = Literal["auto", "relative", "absolute"]
MooncakeRows = Literal["auto", "whole", "new"]
TimestampUnit = Literal["ms", "s"]
DEFAULT_BLOCK_TOKENS = 512

_Parsed = TypeVar("_Parsed")


class RowError(Exception):
    """What is wrong with one document, and the remedy. The reader's loop adds the place."""

    def __init__(self, cause: str, lines_in: int = 0) -> None:
        super().__init__(cause)
        self.lines_in = lines_in


@attrs.frozen(kw_only=True)
class ReadOptions:
    """What a trace file cannot say for itself."""

    block_size: int | None = declared(
        f"Tokens for each hash id in headerless Mooncake files ({DEFAULT_BLOCK_TOKENS} if not given).",
        check=require_count,
    )
    mooncake_rows: MooncakeRows = declared(
        "Whether a session's later Mooncake rows hold the whole prompt, or only that turn's new tokens.", "auto"
    )
    timestamp_unit: TimestampUnit | None = declared(
        "The unit of timestamp in headerless Mooncake files (ms if not given)."
    )
    nested_times: NestedTimes = declared(
        "Whether a Weka subagent's request times count from the subagent's start.", "auto"
    )
    skip_unreplayable: bool = declared("Go on without the recorded branches whose input is missing or corrupt.", False)


@attrs.define
class Reading:
    options: ReadOptions = attrs.Factory(ReadOptions)
    notes: dict[str, str] = attrs.Factory(dict)
    doubts: list[str] = attrs.Factory(list)
    _scopes: int = 0
    _place: tuple[TraceFile, int] | None = None

    def note(self, text: str) -> None:
        """Tell the user once, with the place where it first came up."""
        if text not in self.notes:
            self.notes[text] = f"{self._place[0].place(self._place[1])}: {text}" if self._place else text

    def doubt(self, text: str) -> None:
        """A note on a reading that could be wrong as a whole, which every summary repeats."""
        self.note(text)
        self.doubts.append(self.notes[text])

    def next_scope(self) -> str:
        """A label for a file's hash ids, which also keeps apart the names that we make up for its rows."""
        self._scopes += 1
        return FILE_SCOPE if self._scopes == 1 else f"input{self._scopes}:"

    def each(
        self, files: Iterable[TraceFile], parse: Callable[[str], _Parsed]
    ) -> Iterator[tuple[TraceFile, int, _Parsed]]:
        """What `parse` makes of each document. Its faults are gathered, so the user sees several."""
        faults: list[str] = []
        count = 0
        for file in files:
            for line, text in file.documents():
                self._place = file, line
                count += 1
                try:
                    yield file, line, parse(text)
                except RowError as error:
                    faults.append(f"{file.place(line + error.lines_in)}: {error}")
                    if len(faults) > FAULTS_SHOWN:
                        raise InputError(*faults) from None
                if count > MAX_REQUESTS:
                    raise InputError(f"{file.place(line)}: over {MAX_REQUESTS:,} rows. Split the trace.")
        self._place = None
        if faults:
            raise InputError(*faults)
