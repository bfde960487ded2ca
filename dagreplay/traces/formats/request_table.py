"""The request table: a CSV file with a row for each measured request."""

from collections.abc import Sequence

from dagreplay.traces.files import TraceFile
from dagreplay.traces.measured import Measured, lower
from dagreplay.traces.reading import Reading, RowError
from dagreplay.traces.tables import Table, TableRow
from graphcore.errors import FAULTS_SHOWN, InputError
from graphcore.graph import Graph
from graphcore.limits import MAX_TIME_NS, MAX_TOKENS
from graphcore.units import NS_PER_S

REQUIRED_COLUMNS = ("start_s", "end_s", "input_tokens", "output_tokens")
_NUMERIC_COLUMNS = (*REQUIRED_COLUMNS, "ttft_s", "cached_tokens", "prefix_tokens")
_ROUNDING_NS = 1_000_000


def read(files: Sequence[TraceFile], reading: Reading) -> Graph:
    return lower(files[0], measurements(files[0], reading), reading)[0]


def measurements(file: TraceFile, reading: Reading) -> list[Measured]:
    found, faults = [], []
    for row in Table(file, REQUIRED_COLUMNS, _NUMERIC_COLUMNS):
        try:
            found.append(_measured(row))
        except RowError as error:
            faults.append(f"{file.place(row.line)}: {error}")
            if len(faults) > FAULTS_SHOWN:
                break
    if faults:
        raise InputError(*faults)
    return found


def _measured(row: TableRow) -> Measured:
    start_ns, end_ns, ttft_ns = (_time_ns(row, column) for column in ("start_s", "end_s", "ttft_s"))
    prompt, output = row.count("input_tokens", 1, MAX_TOKENS), row.count("output_tokens", 0, MAX_TOKENS)
    if start_ns is None or end_ns is None or prompt is None or output is None:
        raise RowError(f"each row needs {', '.join(REQUIRED_COLUMNS)}. Fill them in, or remove the row.")
    if end_ns < start_ns:
        raise RowError("end_s is before start_s. Take both from one clock: end_s is not a duration.")
    if ttft_ns is not None and not 0 <= ttft_ns <= end_ns - start_ns + _ROUNDING_NS:
        raise RowError("ttft_s does not lie between start_s and end_s. Count it in seconds from the start.")
    return Measured(
        row.line,
        start_ns,
        end_ns,
        prompt,
        output,
        first_token_ns=None if ttft_ns is None else min(end_ns, start_ns + ttft_ns),
        cached_tokens=row.count("cached_tokens", 0, MAX_TOKENS),
        session=_label(row, "session"),
        prefix_tokens=row.count("prefix_tokens", 0, MAX_TOKENS) or 0,
        client=_label(row, "client"),
    )


def _time_ns(row: TableRow, column: str) -> int | None:
    seconds = row.number(column)
    if seconds is not None and abs(seconds * NS_PER_S) > MAX_TIME_NS:
        raise RowError(f"{column} is too large to be in seconds. Convert the column.")
    return None if seconds is None else round(seconds * NS_PER_S)


def _label(row: TableRow, column: str) -> str | None:
    text = row.text(column)
    return text and text.removesuffix(".0")  # A data frame saves the label 7 as 7.0 in a column with gaps.
