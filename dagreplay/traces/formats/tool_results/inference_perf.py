"""inference-perf's per_request_lifecycle_metrics.json: an array of requests."""

from typing import Any

import attrs
from msgspec import Struct

from dagreplay.support.field_types import Seconds, Tokens
from dagreplay.traces.files import TraceFile
from dagreplay.traces.formats.tool_results.benchmark import Benchmark, decoded
from dagreplay.traces.measured import Measured
from dagreplay.traces.reading import Reading, RowError
from graphcore.units import s_to_ns


class TokenDetails(Struct):
    cached_tokens: Tokens | None = None


class ServerUsage(Struct):
    prompt_tokens: Tokens | None = None
    completion_tokens: Tokens | None = None
    prompt_tokens_details: TokenDetails | None = None


class Response(Struct):
    output_tokens: Tokens | None = None
    output_token_times: list[Seconds] | None = None
    server_usage: ServerUsage | None = None


class Text(Struct):
    input_tokens: Tokens | None = None


class Prompt(Struct):
    text: Text | None = None


class Info(Response):
    """Older versions have the prompt's and the response's fields here."""

    input_tokens: Tokens | None = None
    request_metrics: Prompt | None = None
    response_metrics: Response | None = None
    response_info: Response | None = None


class Row(Struct):
    start_time: Seconds
    end_time: Seconds
    info: Info | None = None
    error: dict[str, Any] | str | None = None


def read(file: TraceFile, reading: Reading) -> list[Benchmark]:
    return [Benchmark([attrs.evolve(found, line=line) for _, line, found in reading.each([file], _measured)])]


def _measured(text: str) -> Measured:
    row = decoded(text, Row)
    info = row.info or Info()
    response = info.response_metrics or info.response_info or info
    usage, times_ns = response.server_usage or ServerUsage(), list(map(s_to_ns, response.output_token_times or ()))
    counted_by_client = ((info.request_metrics and info.request_metrics.text) or info).input_tokens
    prompt_tokens = usage.prompt_tokens or counted_by_client
    if not (prompt_tokens or row.error):
        raise RowError("the request has no token counts. Export it with the per-request report's info field.")
    error = row.error.get("error_msg") or row.error.get("error_type") if isinstance(row.error, dict) else row.error
    return Measured(
        0,
        s_to_ns(row.start_time),
        s_to_ns(row.end_time),
        prompt_tokens or 1,
        usage.completion_tokens or response.output_tokens or 0,
        min(times_ns, default=None),
        max(times_ns, default=None),
        cached_tokens=usage.prompt_tokens_details.cached_tokens if usage.prompt_tokens_details else None,
        error=str(error or "failed") if row.error else None,
    )
