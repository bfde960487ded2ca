"""The per-request results of other load generators: vllm bench serve, AIPerf, inference-perf and guidellm."""

import re
from collections.abc import Callable, Iterator, Mapping
from heapq import heapreplace
from typing import Any, TypeVar

import attrs
import msgspec
from msgspec import Struct

from dagreplay.support.field_types import Milliseconds, Nanoseconds, Seconds, Tokens
from dagreplay.traces.files import TraceFile
from dagreplay.traces.measured import CANCELLED, Measured
from dagreplay.traces.reading import Reading, RowError
from dagreplay.traces.schema import explain
from graphcore.errors import InputError
from graphcore.units import ms_to_ns, s_to_ns
from graphcore.wording import option

_Shape = TypeVar("_Shape")


def _decoded(text: str, shape: type[_Shape]) -> _Shape:
    """Unlike a trace, these files have many fields that mean nothing to us, and each version adds more."""
    try:
        return msgspec.json.decode(text, type=shape, strict=False)
    except (ValueError, RecursionError) as error:
        raise explain(error, text) from None


class _VllmBench(Struct):
    input_lens: list[Tokens] | None = None
    output_lens: list[Tokens] | None = None
    ttfts: list[Seconds] | None = None
    itls: list[list[Seconds]] | None = None
    start_times: list[Seconds] | None = None
    errors: list[str | None] | None = None
    max_concurrency: int | None = None
    request_rate: float | str | None = None
    model_id: str | None = None


def _vllm_bench(file: TraceFile, reading: Reading, benchmark: int | None) -> Iterator[Measured]:
    def parse(text: str) -> _VllmBench:
        return _decoded(text.replace("Infinity", '"inf"'), _VllmBench)  # Python writes an unlimited rate so.

    _, line, result = _chosen(list(reading.each([file], parse)), benchmark, file)
    if not (result.input_lens and result.output_lens and result.ttfts and result.itls):
        raise InputError(f"{file.name}: has no times for each request. Run vllm bench serve with --save-detailed.")
    lists = (result.input_lens, result.output_lens, result.ttfts, result.itls, result.start_times, result.errors)
    if len({len(values) for values in lists if values}) > 1:
        raise InputError(f"{file.name}: its lists have different lengths. Copy the file again.")
    durations_s = [ttft_s + sum(gaps_s) for ttft_s, gaps_s in zip(result.ttfts, result.itls, strict=True)]
    starts_s = result.start_times or _closed_loop_starts_s(result, durations_s, file, reading)
    for number, start_s in enumerate(starts_s):
        start_ns, error = s_to_ns(start_s), (result.errors[number] or None) if result.errors else None
        if start_ns or not (error and result.start_times):  # A request that was never sent has the start 0.
            lengths = max(1, result.input_lens[number]), result.output_lens[number]
            first_ns, end_ns = start_ns + s_to_ns(result.ttfts[number]), start_ns + s_to_ns(durations_s[number])
            yield Measured(line, start_ns, end_ns, *lengths, first_ns, error=error, model=result.model_id or "unknown")


def _closed_loop_starts_s(
    result: _VllmBench, durations_s: list[float], file: TraceFile, reading: Reading
) -> list[float]:
    """Older versions save no starts. At an unlimited rate each request started as soon as a slot was free."""
    if float(result.request_rate or "inf") != float("inf"):
        raise InputError(f"{file.name}: has no start_times, so its arrivals are unknown. Measure with a newer vLLM.")
    reading.doubt(f"{file.name} has no start_times, so they are worked out from max_concurrency and the durations.")
    free_at_s = [0.0] * min(result.max_concurrency or len(durations_s), len(durations_s))
    return [heapreplace(free_at_s, free_at_s[0] + duration_s) for duration_s in durations_s]


class _AiperfMetadata(Struct):
    request_start_ns: Nanoseconds
    request_end_ns: Nanoseconds
    x_correlation_id: str | None = None
    benchmark_phase: str | None = None
    was_cancelled: bool = False


class _AiperfMetric(Struct):
    value: Any
    unit: str = ""


class _AiperfError(Struct):
    message: str | None = None


class _AiperfRequest(Struct):
    metadata: _AiperfMetadata
    metrics: dict[str, _AiperfMetric] = {}
    error: _AiperfError | None = None

    def tokens(self, *names: str) -> int | None:
        count: int | None = self._first(names, Tokens)
        return count

    def after_start_ns(self, name: str) -> int | None:
        took_ms = self._first([name], Milliseconds)
        return None if took_ms is None else self.metadata.request_start_ns + ms_to_ns(took_ms)

    def _first(self, names: Any, kind: Any) -> Any:
        found = next((name for name in names if name in self.metrics), None)
        try:
            return None if found is None else msgspec.convert(self.metrics[found].value, kind, strict=False)
        except msgspec.ValidationError as error:
            raise RowError(f"{found} is wrong: {error}. Correct that value.") from None


def _aiperf(file: TraceFile, reading: Reading, benchmark: int | None) -> Iterator[Measured]:
    def parse(text: str) -> Measured | None:
        row = _decoded(text, _AiperfRequest)
        if row.metadata.benchmark_phase == "warmup":
            return None
        prompt = row.tokens("usage_prompt_tokens", "input_sequence_length")
        output = row.tokens("usage_completion_tokens", "output_sequence_length")
        error = CANCELLED if row.metadata.was_cancelled else row.error and (row.error.message or "failed")
        if not error and (prompt is None or output is None):
            raise RowError("the request has no token counts. Export it from a run with a tokenizer or server usage.")
        # AIPerf's clock starts before it connects.
        start_ns = row.after_start_ns("http_req_connection_overhead") or row.metadata.request_start_ns
        return Measured(
            0,
            start_ns,
            row.metadata.request_end_ns,
            prompt or 1,
            output or 0,
            row.after_start_ns("time_to_first_token"),
            row.after_start_ns("request_latency"),
            cached_tokens=row.tokens("usage_prompt_cache_read_tokens"),
            session=row.metadata.x_correlation_id,
            error=error or None,
        )

    return (attrs.evolve(found, line=line) for _, line, found in reading.each([file], parse) if found)


class _TokenDetails(Struct):
    cached_tokens: Tokens | None = None


class _ServerUsage(Struct):
    prompt_tokens: Tokens | None = None
    completion_tokens: Tokens | None = None
    prompt_tokens_details: _TokenDetails | None = None


class _PerfResponse(Struct):
    output_tokens: Tokens | None = None
    output_token_times: list[Seconds] | None = None
    server_usage: _ServerUsage | None = None


class _PerfInfo(_PerfResponse):
    """Older versions have the response's fields here."""

    input_tokens: Tokens | None = None
    response_metrics: _PerfResponse | None = None
    response_info: _PerfResponse | None = None


class _PerfRequest(Struct):
    start_time: Seconds
    end_time: Seconds
    info: _PerfInfo
    error: dict[str, Any] | str | None = None


def _inference_perf(file: TraceFile, reading: Reading, benchmark: int | None) -> Iterator[Measured]:
    for _, line, row in reading.each([file], lambda text: _decoded(text, _PerfRequest)):
        response = row.info.response_metrics or row.info.response_info or row.info
        usage, times_ns = response.server_usage or _ServerUsage(), list(map(s_to_ns, response.output_token_times or ()))
        error = row.error.get("error_msg") or row.error.get("error_type") if isinstance(row.error, dict) else row.error
        yield Measured(
            line,
            s_to_ns(row.start_time),
            s_to_ns(row.end_time),
            usage.prompt_tokens or row.info.input_tokens or 1,
            usage.completion_tokens or response.output_tokens or 0,
            min(times_ns, default=None),
            max(times_ns, default=None),
            cached_tokens=usage.prompt_tokens_details.cached_tokens if usage.prompt_tokens_details else None,
            error=str(error or "failed") if row.error else None,
        )


class _GuideTimings(Struct):
    request_start: Seconds | None = None
    request_end: Seconds | None = None
    first_token_iteration: Seconds | None = None
    last_token_iteration: Seconds | None = None


class _GuideInfo(Struct):
    timings: _GuideTimings
    error: str | None = None


class _GuideRequest(Struct):
    info: _GuideInfo
    prompt_tokens: Tokens | None = None
    output_tokens: Tokens | None = None


class _GuideRequests(Struct):
    successful: list[_GuideRequest] = []
    incomplete: list[_GuideRequest] = []
    errored: list[_GuideRequest] = []


class _GuideTotals(Struct):
    successful: int = 0


class _GuideMetrics(Struct):
    request_totals: _GuideTotals | None = None


class _GuideBenchmark(Struct):
    requests: _GuideRequests
    metrics: _GuideMetrics | None = None


class _GuideReport(Struct):
    benchmarks: list[_GuideBenchmark]


def _guidellm(file: TraceFile, reading: Reading, benchmark: int | None) -> Iterator[Measured]:
    ((_, line, report), *_) = reading.each([file], lambda text: _decoded(text, _GuideReport))
    chosen_ones = report.benchmarks if benchmark is None else [_chosen(report.benchmarks, benchmark, file)]
    for chosen in chosen_ones:  # They ran one after another, on one clock.
        listed, totals = chosen.requests, chosen.metrics and chosen.metrics.request_totals
        if totals and totals.successful > len(listed.successful):
            reading.doubt(
                f"{file.name} keeps only a sample of its requests, so the load here is lighter than the server's was. "
                "Do not calibrate on it: run guidellm again without sampling."
            )
        for rows, fate in ((listed.successful, None), (listed.incomplete, "cancelled"), (listed.errored, "failed")):
            for row in rows:
                start_ns, end_ns, first_ns, last_ns = (
                    None if at_s is None else s_to_ns(at_s) for at_s in msgspec.structs.astuple(row.info.timings)
                )
                if start_ns is not None:
                    lengths, error = (row.prompt_tokens or 1, row.output_tokens or 0), fate and (row.info.error or fate)
                    error = CANCELLED if fate == "cancelled" else error
                    yield Measured(
                        line, start_ns, end_ns or last_ns or start_ns, *lengths, first_ns, last_ns, error=error
                    )


def _chosen(results: list[_Shape], benchmark: int | None, file: TraceFile) -> _Shape:
    if (benchmark is None and len(results) != 1) or (benchmark or 1) > len(results):
        raise InputError(f"{file.name}: holds {len(results)} benchmarks. Choose one with {option('benchmark', 1)}.")
    return results[(benchmark or 1) - 1]


ResultReader = Callable[[TraceFile, Reading, int | None], Iterator[Measured]]
TOOLS: Mapping[str, tuple[re.Pattern[str], ResultReader]] = {
    "vllm bench serve": (re.compile(r'"(ttfts|mean_ttft_ms|total_input_tokens)"\s*:'), _vllm_bench),
    "AIPerf": (re.compile(r'"request_start_ns"\s*:'), _aiperf),
    "inference-perf": (re.compile(r'\A\s*\{\s*"(start_time|end_time|info|stage_id)"\s*:'), _inference_perf),
    "guidellm": (re.compile(r'"benchmarks"\s*:\s*\['), _guidellm),
}
"""Each tool, with what only its file's first JSON value has, and its reader."""
