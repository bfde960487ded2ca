"""guidellm's benchmarks.json: one object, with the requests of each benchmark sorted by how they ended."""

from msgspec import Struct
from msgspec.structs import astuple

from dagreplay.support.field_types import Seconds, Tokens
from dagreplay.traces.files import TraceFile
from dagreplay.traces.formats.tool_results.benchmark import Benchmark, decoded
from dagreplay.traces.measured import CANCELLED, Measured
from dagreplay.traces.reading import Reading, RowError
from graphcore.units import s_to_ns

_IS_CLOSED_LOOP = {"synchronous": True, "concurrent": True, "throughput": True, "constant": False, "poisson": False}
_ONLY_A_SAMPLE = (
    "The file keeps only a sample of its requests, so the load here is lighter than the server's was. "
    "Do not calibrate on it: run guidellm again without sampling."
)


class Timings(Struct):
    request_start: Seconds | None = None
    request_end: Seconds | None = None
    first_token_iteration: Seconds | None = None
    last_token_iteration: Seconds | None = None


class Info(Struct):
    timings: Timings
    conversation_id: str | None = None
    error: str | None = None


class Usage(Struct):
    cached_tokens: Tokens | None = None


class Row(Struct):
    prompt_tokens: Tokens | None = None
    output_tokens: Tokens | None = None
    input_metrics: Usage | None = None
    info: Info | None = None
    # Older versions have these in place of `info`.
    start_time: Seconds | None = None
    end_time: Seconds | None = None
    first_token_time: Seconds | None = None
    last_token_time: Seconds | None = None
    error: str | None = None


class Requests(Struct):
    successful: list[Row] | None = None
    incomplete: list[Row] | None = None
    errored: list[Row] | None = None


class Totals(Struct):
    successful: int = 0


class Metrics(Struct):
    request_totals: Totals | None = None


class Strategy(Struct):
    type_: str = ""


class Config(Struct):
    strategy: Strategy | None = None


class Result(Struct):
    requests: Requests
    metrics: Metrics | None = None
    config: Config | None = None
    # The places of the last two in older versions.
    request_totals: Totals | None = None
    args: Config | None = None


class Report(Struct):
    benchmarks: list[Result]


def read(file: TraceFile, reading: Reading) -> list[Benchmark]:
    reports = reading.each([file], lambda text: list(map(_benchmark, decoded(text, Report).benchmarks)))
    return [benchmark for _, _, benchmarks in reports for benchmark in benchmarks]


def _benchmark(result: Result) -> Benchmark:
    listed = result.requests
    fates = ((listed.successful, None), (listed.incomplete, CANCELLED), (listed.errored, "failed"))
    totals = result.request_totals or (result.metrics and result.metrics.request_totals)
    strategy = (result.config or result.args or Config()).strategy or Strategy()
    return Benchmark(
        [found for rows, fate in fates for row in rows or () if (found := _measured(row, fate))],
        _IS_CLOSED_LOOP.get(strategy.type_),
        _ONLY_A_SAMPLE if totals and totals.successful > len(listed.successful or ()) else None,
    )


def _measured(row: Row, fate: str | None) -> Measured | None:
    """None for a request that was still queued when the benchmark ended."""
    older = Timings(row.start_time, row.end_time, row.first_token_time, row.last_token_time)
    info = row.info or Info(older, error=row.error)
    start_ns, end_ns, first_ns, last_ns = (None if at_s is None else s_to_ns(at_s) for at_s in astuple(info.timings))
    if not fate and None in (start_ns, end_ns or last_ns, row.prompt_tokens, row.output_tokens):
        raise RowError("a successful request has no times or no token counts. Run guidellm again, with server usage.")
    if start_ns is None:
        return None
    return Measured(
        1,
        start_ns,
        end_ns or last_ns or start_ns,
        row.prompt_tokens or 1,
        row.output_tokens or 0,
        first_ns,
        last_ns,
        cached_tokens=row.input_metrics.cached_tokens if row.input_metrics else None,
        session=info.conversation_id,
        error=(info.error or fate) if fate == "failed" else fate,
    )
