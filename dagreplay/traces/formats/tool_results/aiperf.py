"""AIPerf's profile_export.jsonl: a line for each request."""

from typing import Annotated, Any

import attrs
import msgspec
from msgspec import Meta, Struct

from dagreplay.support.field_types import Milliseconds, Nanoseconds, Tokens
from dagreplay.traces.files import TraceFile
from dagreplay.traces.formats.tool_results.benchmark import Benchmark, decoded
from dagreplay.traces.measured import CANCELLED, Measured
from dagreplay.traces.reading import Reading, RowError
from graphcore.limits import MAX_TIME_NS
from graphcore.units import ms_to_ns

Time = Nanoseconds | Annotated[float, Meta(ge=0, le=MAX_TIME_NS)]
"""A data frame saves these as floats, which are right to a microsecond."""


class Metadata(Struct):
    request_start_ns: Time
    request_end_ns: Time
    x_correlation_id: str | None = None
    conversation_id: str | None = None
    benchmark_phase: str | None = None
    was_cancelled: bool = False


class Metric(Struct):
    value: Any


class Failure(Struct):
    message: str | None = None


class Row(Struct):
    metadata: Metadata
    metrics: dict[str, Metric] = {}
    error: Failure | None = None

    def tokens(self, *names: str) -> int | None:
        count: int | None = self._first(names, Tokens)
        return count

    def after_start_ns(self, name: str) -> int | None:
        took_ms = self._first([name], Milliseconds)
        return None if took_ms is None else int(self.metadata.request_start_ns) + ms_to_ns(took_ms)

    def _first(self, names: Any, kind: Any) -> Any:
        found = next((name for name in names if name in self.metrics), None)
        try:
            return None if found is None else msgspec.convert(self.metrics[found].value, kind, strict=False)
        except msgspec.ValidationError as error:
            raise RowError(f"{found} is wrong: {error}. Correct that value.") from None


def read(file: TraceFile, reading: Reading) -> list[Benchmark]:
    def parse(text: str) -> Measured | None:
        row = decoded(text, Row)
        if row.metadata.benchmark_phase == "warmup":
            return None
        prompt = row.tokens("usage_prompt_tokens", "input_sequence_length")
        output = row.tokens("usage_completion_tokens", "output_sequence_length")
        error = CANCELLED if row.metadata.was_cancelled else row.error and (row.error.message or "failed")
        if not error and (prompt is None or output is None):
            raise RowError("the request has no token counts. Export it from a run with a tokenizer or server usage.")
        start_ns, end_ns = int(row.metadata.request_start_ns), int(row.metadata.request_end_ns)
        connected_ns = row.after_start_ns("http_req_connection_overhead")  # AIPerf's clock starts before it connects.
        return Measured(
            0,
            connected_ns if connected_ns and connected_ns <= end_ns else start_ns,
            end_ns,
            prompt or 1,
            output or 0,
            row.after_start_ns("time_to_first_token"),
            row.after_start_ns("request_latency"),
            cached_tokens=row.tokens("usage_prompt_cache_read_tokens"),
            session=row.metadata.x_correlation_id,
            error=error or None,
            dataset_entry=row.metadata.conversation_id,
        )

    return [Benchmark([attrs.evolve(found, line=line) for _, line, found in reading.each([file], parse) if found])]
