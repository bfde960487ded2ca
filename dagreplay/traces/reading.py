"""What the readers of one load share: the user's options, and what they have to tell the user."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Literal, TypeVar

import attrs

from dagreplay.traces.files import DamagedFileError, TraceFile
from dagreplay.traces.invalid import Invalid, names_in
from graphcore.declaring import declared
from graphcore.errors import FAULTS_SHOWN, InputError, require_count
from graphcore.limits import MAX_REQUESTS
from graphcore.prefix_tree import FILE_SCOPE

NestedTimes = Literal["auto", "relative", "absolute"]
MooncakeRows = Literal["auto", "whole", "new"]
TimestampUnit = Literal["ms", "s"]
Pause = Literal["tool", "think"]
"""What filled the gap before a request: a tool, or a person."""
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
        "The unit of the times in headerless Mooncake files (ms if not given) and in length tables (s)."
    )
    nested_times: NestedTimes = declared(
        "Whether a Weka subagent's request times count from the subagent's start.", "auto"
    )
    skip_invalid: bool = declared("Leave out invalid plays and files, where they would refuse the whole trace.", False)
    skip_unreplayable: bool = declared("Go on without the recorded branches whose input is missing or corrupt.", False)


@attrs.frozen
class Note:
    text: str
    place: str = ""
    detail: str = ""
    """Like `place`, it may name the user's files."""
    kind: Literal["note", "doubt", "estimate"] = "note"

    def __str__(self) -> str:
        return f"{self.place}: " * bool(self.place) + self.text + f" {self.detail}" * bool(self.detail)


@attrs.define
class Reading:
    options: ReadOptions = attrs.Factory(ReadOptions)
    plays_wanted: int | None = None
    """How many more plays are needed, if not all. A reader may stop there."""
    notes: dict[tuple[str, str], Note] = attrs.Factory(dict)
    pauses: dict[str, Pause] = attrs.Factory(dict)
    """By request id, where the format says what the agent waited for before that request."""
    origin_unix_ns: int = 0
    """When the first call of the latest input under the chain rule started."""
    invalid: Invalid = attrs.Factory(lambda self: Invalid(self.options.skip_invalid), takes_self=True)
    _scopes: int = 0
    _place: tuple[TraceFile, int] | None = None

    def note(self, text: str, place: str = "", detail: str = "") -> None:
        """Tell the user once. By default, the place is the row in which it first came up."""
        if (text, place) not in self.notes:
            row = self._place[0].place(self._place[1]) if self._place else ""
            self.notes[text, place] = Note(text, place or row, detail)

    def doubt(self, text: str, place: str = "") -> None:
        """A note on a reading that could be wrong as a whole, which every summary repeats."""
        self.notes[text, place] = Note(text, place, kind="doubt")

    def estimate(self, text: str, detail: str = "") -> None:
        """What the files did not say, or what was left out of them. It is said once, in the summary."""
        self.notes[text, ""] = Note(text, "", detail, "estimate")

    def has_enough(self, plays: int) -> bool:
        return self.plays_wanted is not None and plays >= self.plays_wanted

    def next_scope(self) -> str:
        """A label for a file's hash ids, which also keeps apart the names that we make up for its rows."""
        self._scopes += 1
        return FILE_SCOPE if self._scopes == 1 else f"input{self._scopes}:"

    def each(
        self, files: Iterable[TraceFile], parse: Callable[[str], _Parsed]
    ) -> Iterator[tuple[TraceFile, int, _Parsed]]:
        """What `parse` makes of each document, where a bad one spoils the whole input."""
        faults: list[str] = []

        def gather(fault: str, _: str) -> None:
            faults.append(fault)
            if len(faults) > FAULTS_SHOWN:
                raise InputError(*faults) from None

        yield from self._parsed(files, parse, gather)
        if faults:
            raise InputError(*faults)

    def each_row(
        self, files: Iterable[TraceFile], parse: Callable[[str], _Parsed], *play_keys: str
    ) -> Iterator[tuple[TraceFile, int, _Parsed]]:
        """Like `each`, where a bad row spoils only the play that its values for `play_keys` point to."""
        yield from self._parsed(files, parse, lambda fault, row: self.invalid.add_row(fault, names_in(row, play_keys)))
        self.invalid.refuse()

    def each_play(
        self, files: Sequence[TraceFile], parse: Callable[[str], _Parsed], may_stop: Callable[[], bool] = lambda: True
    ) -> Iterator[tuple[TraceFile, int, _Parsed]]:
        """Like `each`, where a document is a play. It stops once there are enough, and `may_stop` agrees."""

        def plays() -> Iterator[tuple[TraceFile, int, _Parsed]]:
            for file in files:
                try:
                    yield from self._parsed([file], parse, lambda fault, _: self.invalid.add(fault))
                except DamagedFileError as error:
                    self.invalid.add(str(error), "file")

        count = 0
        for count, play in enumerate(plays(), 1):
            yield play
            if self.has_enough(count) and may_stop():
                break
        self._place = None
        self.invalid.refuse(any_valid=count > 0)

    def _parsed(
        self, files: Iterable[TraceFile], parse: Callable[[str], _Parsed], on_fault: Callable[[str, str], None]
    ) -> Iterator[tuple[TraceFile, int, _Parsed]]:
        count = 0
        for file in files:
            for line, text in file.documents():
                self._place = file, line
                count += 1
                try:
                    yield file, line, parse(text)
                except RowError as error:
                    on_fault(f"{file.place(line + error.lines_in)}: {error}", text)
                if count > MAX_REQUESTS:
                    raise InputError(f"{file.place(line)}: over {MAX_REQUESTS:,} rows. Split the trace.")
        self._place = None
