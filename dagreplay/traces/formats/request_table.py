"""The request table: a CSV file with a row for each measured request."""

from collections.abc import Sequence

from dagreplay.traces.files import TraceFile
from dagreplay.traces.invalid import InvalidPlaysError
from dagreplay.traces.measured import Measured, lower
from dagreplay.traces.reading import Reading, RowError
from dagreplay.traces.tables import Table, TableRow
from graphcore.errors import InputError
from graphcore.graph import Graph
from graphcore.limits import MAX_TIME_NS, MAX_TOKENS
from graphcore.units import NS_PER_S

REQUIRED_COLUMNS = ("start_s", "end_s", "input_tokens", "output_tokens")
_NUMERIC_COLUMNS = (*REQUIRED_COLUMNS, "ttft_s", "cached_tokens", "prefix_tokens")
_ROUNDING_NS = 1_000_000


def read(files: Sequence[TraceFile], reading: Reading) -> Graph:
    rows = _rows(files[0], reading)
    plays = [f"client {row.client}" if row.client else f"session {row.session}" for row in rows]
    names = list(dict.fromkeys(plays))
    spoiled = {names[number] for number in reading.invalid.spoiled([name] for name in names)}
    return lower(files[0], [row for row, play in zip(rows, plays, strict=True) if play not in spoiled], reading)[0]


def measurements(file: TraceFile, reading: Reading) -> list[Measured]:
    """Of a run, from which no row may be left out."""
    try:
        return _rows(file, reading)
    except InvalidPlaysError as error:
        raise InputError(*error.faults) from None


def _rows(file: TraceFile, reading: Reading) -> list[Measured]:
    table = Table(file, REQUIRED_COLUMNS, _NUMERIC_COLUMNS)
    rows = list(table.each(_measured, reading.invalid, "client", "session"))
    sessions = [row.session for row in rows if row.session]
    if len(set(sessions)) < len(sessions) and not table.has("prefix_tokens"):
        reading.estimate("The table has no prefix_tokens, so a session's turns share only their cached_tokens, if any.")
    return rows


def _measured(row: TableRow) -> Measured:
    start_ns, end_ns, ttft_ns = (_time_ns(row, column) for column in ("start_s", "end_s", "ttft_s"))
    prompt, output = row.count("input_tokens", 1, MAX_TOKENS), row.count("output_tokens", 0, MAX_TOKENS)
    if start_ns is None or end_ns is None or prompt is None or output is None:
        raise RowError(f"each row needs {', '.join(REQUIRED_COLUMNS)}. Fill them in, or remove the row.")
    if end_ns < start_ns:
        raise RowError("end_s is before start_s. Take both from one clock: end_s is not a duration.")
    if ttft_ns is not None and not 0 <= ttft_ns <= end_ns - start_ns + _ROUNDING_NS:
        raise RowError("ttft_s does not lie between start_s and end_s. Count it in seconds from the start.")
    cached, prefix = (row.count(column, 0, MAX_TOKENS) for column in ("cached_tokens", "prefix_tokens"))
    if cached and cached > prompt:
        raise RowError("cached_tokens is over input_tokens. Count the cached tokens in the prompt too.")
    return Measured(
        row.line,
        start_ns,
        end_ns,
        prompt,
        output,
        first_token_ns=None if ttft_ns is None else min(end_ns, start_ns + ttft_ns),
        cached_tokens=cached,
        session=row.label("session"),
        prefix_tokens=(cached if prefix is None else prefix) or 0,
        client=row.label("client"),
    )


def _time_ns(row: TableRow, column: str) -> int | None:
    seconds = row.number(column)
    if seconds is not None and not -MAX_TIME_NS <= seconds * NS_PER_S <= MAX_TIME_NS:
        raise RowError(f"{column} is too large to be in seconds. Convert the column.")
    return None if seconds is None else round(seconds * NS_PER_S)
