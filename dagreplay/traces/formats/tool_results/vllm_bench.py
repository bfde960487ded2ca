"""The file of `vllm bench serve --save-detailed`: a JSON object of parallel lists, for each benchmark."""

import math
from heapq import heapreplace

from msgspec import Struct

from dagreplay.support.field_types import Seconds, Tokens
from dagreplay.traces.chains import model_name
from dagreplay.traces.files import TraceFile
from dagreplay.traces.formats.tool_results.benchmark import Benchmark, decoded
from dagreplay.traces.measured import Measured
from dagreplay.traces.reading import Reading
from graphcore.errors import InputError
from graphcore.units import s_to_ns


class Result(Struct):
    input_lens: list[Tokens] | None = None
    output_lens: list[Tokens] | None = None
    ttfts: list[Seconds] | None = None
    itls: list[list[Seconds]] | None = None
    start_times: list[Seconds] | None = None
    errors: list[str | None] | None = None
    max_concurrency: int | None = None
    request_rate: float | None = None
    model_id: str | None = None

    @property
    def has_no_rate_limit(self) -> bool:
        return self.request_rate in (None, math.inf)


def read(file: TraceFile, reading: Reading) -> list[Benchmark]:
    results = list(reading.each([file], lambda text: decoded(text, Result)))
    return [_benchmark(result, line, file.place(line)) for _, line, result in results]


def _benchmark(result: Result, line: int, place: str) -> Benchmark:
    if not (result.input_lens and result.output_lens and result.ttfts and result.itls):
        raise InputError(
            f"{place}: has no times for each request. Run vllm bench serve with --save-result --save-detailed."
        )
    lists = (result.input_lens, result.output_lens, result.ttfts, result.itls, result.start_times, result.errors)
    if len({len(values) for values in lists if values}) > 1:
        raise InputError(f"{place}: its lists have different lengths. Copy the file again.")
    durations_s = [ttft_s + sum(gaps_s) for ttft_s, gaps_s in zip(result.ttfts, result.itls, strict=True)]
    requests, model = [], model_name(result.model_id or "")
    for number, start_s in enumerate(result.start_times or _closed_loop_starts_s(result, durations_s, place)):
        lengths = max(1, result.input_lens[number]), result.output_lens[number]
        # The error is the status line's reason, which may be empty, or a traceback that ends in the cause.
        error = ((result.errors and result.errors[number]) or "").strip().rpartition("\n")[2]
        error = error or "no reply" * (not durations_s[number] and not result.output_lens[number])
        if start_s or not (error and result.start_times):  # A request that was never sent has the start 0.
            start_ns = s_to_ns(start_s)
            first_ns, end_ns = start_ns + s_to_ns(result.ttfts[number]), start_ns + s_to_ns(durations_s[number])
            requests.append(Measured(line, start_ns, end_ns, *lengths, first_ns, error=error or None, model=model))
    doubt = "The file has no start_times, so they are worked out from max_concurrency and the durations."
    return Benchmark(requests, _is_closed_loop(result), None if result.start_times else doubt)


def _is_closed_loop(result: Result) -> bool | None:
    """With limits on both the rate and the concurrency, only the times show which one held."""
    if result.max_concurrency:
        return result.has_no_rate_limit or None
    return None if result.request_rate is None else False


def _closed_loop_starts_s(result: Result, durations_s: list[float], place: str) -> list[float]:
    """Older versions save no starts. At an unlimited rate each request started as soon as a slot was free."""
    if not result.has_no_rate_limit:
        raise InputError(f"{place}: has no start_times, so its arrivals are unknown. Measure with a newer vLLM.")
    free_at_s = [0.0] * max(1, min(result.max_concurrency or len(durations_s), len(durations_s)))
    return [heapreplace(free_at_s, free_at_s[0] + duration_s) for duration_s in durations_s]
