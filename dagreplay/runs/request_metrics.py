"""Each request's metrics, from its record. They keep AIPerf's definitions, less any connection set-up."""

from collections.abc import Mapping

import attrs
import numpy as np
from numpy.typing import NDArray

from dagreplay.runs.results import RequestMetric
from graphcore.units import NS_PER_MS

Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]

TIMING_FIELDS = (
    "start_perf_ns",
    "connect_ns",
    "first_token_perf_ns",
    "last_token_perf_ns",
    "end_perf_ns",
    "client_stall_ns",
    "usage_completion_tokens",
    "streamed_tokens",
    "stream_chunks",
)
_PACKED_FROM_TOKENS_PER_CHUNK = 1.05
_FASTEST_ITL_MS = 0.2  # No model is faster. Tokens that close together, after a long silence, came out of a buffer.


@attrs.frozen
class RequestMetrics:
    """Arrays have NaN for what is unknown."""

    exact_ms: dict[RequestMetric, Floats]
    cut_short_ms: Floats
    """How long a request had run when it was cancelled or timed out."""
    one_delivery: Mask
    """Several tokens arrived, all at once."""
    chunks_are_packed: bool
    """The server sends several tokens in a chunk, so the chunks of an unfinished reply undercount its tokens."""

    def at_least_ms(self, metric: RequestMetric) -> Floats:
        """For the unfinished requests that lack this metric, what it would have been at the least."""
        exact_ms = self.exact_ms[metric]
        return np.where(np.isnan(exact_ms) & (metric != "itl_ms"), self.cut_short_ms, np.nan)


def request_metrics(fields: Mapping[str, Floats], ok: Mask, cut_short: Mask) -> RequestMetrics:
    """`fields` has an array for each of `TIMING_FIELDS`."""
    timed = (ok | cut_short) & np.isnan(fields["client_stall_ns"])
    start_ns = np.where(timed, fields["start_perf_ns"] + np.nan_to_num(fields["connect_ns"]), np.nan)
    first_ms, last_ms, end_ms = (
        (fields[f"{event}_perf_ns"] - start_ns) / NS_PER_MS for event in ("first_token", "last_token", "end")
    )
    chunks = fields["stream_chunks"]
    is_format_1 = np.isnan(chunks) & np.isnan(fields["streamed_tokens"])
    tokens = np.where(is_format_1, fields["usage_completion_tokens"], fields["streamed_tokens"])
    counted = ok & (chunks > 0) & (tokens > 0)
    packed = bool(tokens[counted].sum() > _PACKED_FROM_TOKENS_PER_CHUNK * chunks[counted].sum())
    streaming_ms = (fields["last_token_perf_ns"] - fields["first_token_perf_ns"]) / NS_PER_MS
    in_a_flash = streaming_ms <= np.fmin(_FASTEST_ITL_MS * (tokens - 1), np.abs(first_ms) / 10)
    one_delivery = (chunks > 0) & (tokens > 1) & in_a_flash
    has_gaps = timed & (tokens > 1) & ~one_delivery & (ok | (not packed))
    exact_ms: dict[RequestMetric, Floats] = {
        "ttft_ms": first_ms,
        "itl_ms": streaming_ms / np.where(has_gaps, tokens - 1, np.nan),
        "latency_ms": np.where(ok, last_ms, np.nan),
        "time_to_eof_ms": np.where(ok, end_ms, np.nan),
    }
    return RequestMetrics(exact_ms, np.where(cut_short, end_ms, np.nan), one_delivery, packed)


def play_times_ms(fields: Mapping[str, Floats], ok: Mask, play_number: NDArray[np.int64]) -> Floats:
    """For each play, from its first dispatch to its last end. NaN unless all of its requests are `ok` and timed."""
    plays = int(play_number.max(initial=-1)) + 1
    starts_ns, ends_ns = np.full(plays, np.inf), np.full(plays, -np.inf)
    timed = ok & np.isnan(fields["client_stall_ns"])
    np.minimum.at(starts_ns, play_number[timed], fields["start_perf_ns"][timed])
    np.maximum.at(ends_ns, play_number[timed], fields["end_perf_ns"][timed])
    ends_ns[play_number[~timed]] = np.nan
    return np.asarray((ends_ns - starts_ns) / NS_PER_MS)
