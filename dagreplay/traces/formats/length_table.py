"""Length tables: CSV files with a row for each request, and little more than its time and its lengths."""

from collections.abc import Iterator, Sequence
from heapq import nsmallest
from itertools import islice
from operator import attrgetter
from sys import intern

import attrs
from msgspec import Struct

from dagreplay.traces.assembly import Draft, DraftPlay, assemble
from dagreplay.traces.chains import BLOCK_TOKENS, SHARING_IS_ESTIMATED, chained_prompt, is_compaction, unix_ns
from dagreplay.traces.files import TraceFile
from dagreplay.traces.reading import DEFAULT_BLOCK_TOKENS, Reading, RowError
from dagreplay.traces.table_dates import DateColumn
from dagreplay.traces.tables import Table, TableRow
from graphcore.errors import InputError
from graphcore.graph import Edge, Graph, Request
from graphcore.limits import MAX_REQUESTS, MAX_TIME_NS, MAX_TOKENS
from graphcore.tree_builder import TreeBuilder
from graphcore.units import NS_PER_MS, NS_PER_S
from graphcore.wording import counted, option

_MODEL, _SESSION, _ELAPSED = "Model", "Session ID", "Elapsed time"
_START = attrgetter("start_ns")


@attrs.frozen
class Layout:
    time: str
    input: str
    output: str
    has_dates: bool = False
    needs_times: bool = True
    no_output_is_a_failure: bool = False

    @property
    def required(self) -> tuple[str, ...]:
        return (*[self.time] * self.needs_times, self.input, self.output)

    def read(self, files: Sequence[TraceFile], reading: Reading) -> Graph:
        (file,) = files
        table = Table(file, self.required, (self.time, self.input, self.output, _ELAPSED))
        rows = _Rows(self, table, reading).in_order(file)
        if table.has("hash_ids"):
            reading.doubt("a table's hash_ids are not read. To keep them, write the rows as Mooncake JSONL.", file.name)
        return _lower(rows, file, reading)


AZURE = Layout("TIMESTAMP", "ContextTokens", "GeneratedTokens", has_dates=True)
BURSTGPT = Layout("Timestamp", "Request tokens", "Response tokens", no_output_is_a_failure=True)
VIDUR = Layout("arrived_at", "num_prefill_tokens", "num_decode_tokens", needs_times=False)
GUIDELLM = Layout("timestamp", "input_length", "output_length")


class _Row(Struct, gc=False):
    line: int
    start_ns: int
    input_tokens: int
    output_tokens: int
    model: str
    session: str | None
    took_ns: int | None


class _Rows:
    def __init__(self, layout: Layout, table: Table, reading: Reading) -> None:
        self._layout, self._table, self._reading = layout, table, reading
        self._dates = DateColumn(table, layout.time)
        self._unit = reading.options.timestamp_unit
        self._has_times, self._has_models = table.has(layout.time), table.has(_MODEL)
        self._has_sessions, self._has_durations = table.has(_SESSION), table.has(_ELAPSED)

    def in_order(self, file: TraceFile) -> list[_Row]:
        wanted, invalid = self._reading.plays_wanted, self._reading.invalid
        if wanted and not self._has_sessions:  # So that the start of a table beyond the limit can still be replayed.
            rows = nsmallest(wanted, self._usable(), key=_START)
        else:
            rows = sorted(islice(self._usable(), MAX_REQUESTS + 1), key=_START)
        if len(rows) > MAX_REQUESTS:
            raise InputError(f"{file.name}: over {MAX_REQUESTS:,} rows. Split it, or use {option('plays', 'N')}.")
        sessions = list(dict.fromkeys(row.session for row in rows if row.session))
        spoiled = {sessions[number] for number in invalid.spoiled([f"{_SESSION} {name}"] for name in sessions)}
        return [row for row in rows if row.session not in spoiled] if spoiled else rows

    def _usable(self) -> Iterator[_Row]:
        failed = 0
        for row in self._table.each(self._parse, self._reading.invalid, _SESSION):
            if row.input_tokens and (row.output_tokens or not self._layout.no_output_is_a_failure):
                yield row
            else:
                failed += 1
        if failed:
            self._reading.estimate(f"Left out, since a length of 0 marks a failed call: {counted(failed, 'row')}.")

    def _parse(self, row: TableRow) -> _Row:
        layout = self._layout
        prompt, output = row.count(layout.input, 0, MAX_TOKENS), row.count(layout.output, 0, MAX_TOKENS)
        start_ns = self._start_ns(row) if self._has_times else 0
        if prompt is None or output is None or start_ns is None:
            empty = layout.input if prompt is None else layout.output if output is None else layout.time
            raise RowError(f"{empty} has no value. Fill it in, or remove the row.")
        model = intern((row.text(_MODEL) if self._has_models else None) or "unknown")
        session = row.label(_SESSION) if self._has_sessions else None
        took_ns = _time_ns(row, _ELAPSED, NS_PER_S) if self._has_durations else None
        return _Row(row.line, start_ns, prompt, output, model, session, took_ns)

    def _start_ns(self, row: TableRow) -> int | None:
        column = self._layout.time
        text = row.text(column)
        if text and ":" in text:
            return unix_ns(self._dates.read(text))
        time_ns = _time_ns(row, column, NS_PER_MS if self._unit == "ms" else NS_PER_S)
        if time_ns is not None and self._layout.has_dates and not self._unit:
            raise RowError(
                f"{column} is {text!r}, which could be seconds, or days as a spreadsheet counts them. Save the column "
                f"as dates, or give the unit with {option('timestamp_unit')}."
            )
        return time_ns


def _time_ns(row: TableRow, column: str, unit_ns: int) -> int | None:
    if (value := row.number(column)) is None:
        return None
    if not 0 <= (time_ns := round(value * unit_ns)) <= MAX_TIME_NS:
        remedy = "Correct it" if time_ns < 0 else f"If it is in milliseconds, use {option('timestamp_unit', 'ms')}"
        raise RowError(f"{column} is {row.text(column)!r}, which is negative or too large. {remedy}.")
    return time_ns


def _lower(rows: list[_Row], file: TraceFile, reading: Reading) -> Graph:
    """A session's rows are one play. Each waits for the one before, and keeps its own time as a floor."""
    scope, builder = reading.next_scope(), TreeBuilder()
    root = builder.new_scope(scope)
    sessions = [row.session for row in rows if row.session]
    has_turns = len(set(sessions)) < len(sessions)
    if has_turns:
        reading.estimate(SHARING_IS_ESTIMATED)
    # Where nothing is shared, large blocks keep millions of rows within the limit on blocks.
    block_tokens = BLOCK_TOKENS if has_turns else DEFAULT_BLOCK_TOKENS
    plays: list[DraftPlay] = []
    turns_of: dict[str, list[Draft]] = {}
    for number, row in enumerate(rows):
        request_id, floor_ns = f"{scope}row:{number}", row.start_ns - rows[0].start_ns
        play_id = f"{scope}session:{row.session}" if row.session else request_id
        turns = turns_of.setdefault(play_id, []) if row.session else []
        edges: tuple[Edge, ...] = ()
        history, shared_tokens = root, 0
        if turns:
            earlier, history = turns[-1].request, turns[-1].prompt
            gap_ns = 0 if earlier.recorded_ns is None else floor_ns - earlier.not_before_ns - earlier.recorded_ns
            edges = (Edge(earlier.id, "completion", max(0, gap_ns), "sequence"),)
            shared_tokens = 0 if is_compaction(earlier.input_length, row.input_tokens) else earlier.input_length
            reading.pauses[request_id] = "think"  # Only conversations have a session id.
        else:
            plays.append((play_id, turns))
        lengths = row.input_tokens, row.output_tokens
        request = Request(request_id, play_id, row.model, *lengths, floor_ns, edges, row.took_ns)
        prompt = chained_prompt(builder, row.input_tokens, history, shared_tokens, block_tokens)
        turns.append(Draft(request, prompt, file, row.line))
    return assemble([file], plays, builder, block_tokens)
