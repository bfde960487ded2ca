"""What a live run shows as it goes. It is called in the gaps between deadlines, and does a bounded amount of work."""

import re
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from time import perf_counter_ns
from typing import NamedTuple

import numpy as np

from dagreplay.runs.request_metrics import TIMING_FIELDS, Floats, request_metrics
from dagreplay.support.display import format_ms, format_number, format_share
from dagreplay.support.status_lines import StatusLines
from graphcore.load import Load
from graphcore.record import FAILURES, Record
from graphcore.shape import shortest_duration_ns
from graphcore.units import NS_PER_MS, NS_PER_S, s_to_ns
from graphcore.window import NEVER_NS, Window

_RECENT_NS = 30 * NS_PER_S
_RECENT_RECORDS = 200
_FIRST_FRAME_NS, _FRAME_NS = NS_PER_S, NS_PER_S // 2
_LOG_LINE_NS, _LONGEST_LOG_GAP_NS = 10 * NS_PER_S, 60 * NS_PER_S
_CAUSES_ANNOUNCED = 10
_ERROR_CHARS = 200
_DIGITS = re.compile(r"\d[\d,.]*")


class _Totals(NamedTuple):
    """Of the successes until a moment."""

    at_ns: int
    requests: int = 0
    output_tokens: int = 0
    prompt_tokens: int = 0
    """Of those that had a cached count."""
    cached_tokens: int = 0


class LivePanel:
    def __init__(self, status: StatusLines, load: Load, *, loose_lengths: bool) -> None:
        self._warns_of_lengths = not loose_lengths
        self._status, self._replay, self._requests = status, load.options, len(load.graph.requests)
        self._shortest_ns = 0 if load.options.steady else shortest_duration_ns(load.graph, load.source(0))
        self._origin_ns = self._next_frame_ns = NEVER_NS
        self._history = deque([_Totals(0)])
        self._recent: deque[Record] = deque(maxlen=_RECENT_RECORDS)
        self._ended = self._failed = 0
        self._has_usage = True
        self._causes: set[tuple[int | None, str]] = set()
        self._last_error = ""

    def begin(self, origin_ns: int) -> None:
        self._origin_ns = origin_ns
        self._next_frame_ns = origin_ns + (_LOG_LINE_NS if self._status.screen == "log" else _FIRST_FRAME_NS)

    def add(self, records: Sequence[Record]) -> None:
        self._ended += len(records)
        good = [record for record in records if record.status == "ok"]
        for record in records if len(good) < len(records) else ():
            if record.status in FAILURES:
                self._note_failure(record)
        if self._warns_of_lengths and (odd := next((record for record in good if record.length_mismatch), None)):
            self._warns_of_lengths = False
            self._status.warn(
                f"The server's token counts for {odd.request_id} differ from the trace's, so the run will fail. "
                "To accept that, start again with --loose-lengths."
            )
        if good:
            self._recent.extend(good)
            self._has_usage = good[-1].usage_completion_tokens is not None
            counted_hits = [record for record in good if record.usage_cached_tokens is not None]
            last, now_ns = self._history[-1], perf_counter_ns()
            totals = _Totals(
                now_ns,
                last.requests + len(good),
                last.output_tokens + sum(record.usage_completion_tokens or 0 for record in good),
                last.prompt_tokens + sum(record.usage_prompt_tokens or 0 for record in counted_hits),
                last.cached_tokens + sum(record.usage_cached_tokens or 0 for record in counted_hits),
            )
            self._history.append(totals)
            self._forget_before(now_ns - _RECENT_NS)

    def refresh(self, in_flight: int, window: Window | None) -> None:
        if (now_ns := perf_counter_ns()) < self._next_frame_ns:
            return
        # A log gets fewer lines as the run goes on.
        log_gap_ns = min(_LONGEST_LOG_GAP_NS, max(_LOG_LINE_NS, (now_ns - self._origin_ns) // 10))
        self._next_frame_ns = now_ns + (log_gap_ns if self._status.screen == "log" else _FRAME_NS)
        self._status.show(self.lines(now_ns, in_flight, window))

    def lines(self, now_ns: int, in_flight: int, window: Window | None) -> list[str]:
        self._forget_before(now_ns - _RECENT_NS)
        whole = "" if window else f" of {self._requests:,}"
        lines = [
            f"{_clock(now_ns - self._origin_ns)} elapsed, {self._time_left(now_ns, window)}",
            f"{self._history[-1].requests:,}{whole} ok, {self._failed:,} failed, {in_flight:,} in flight",
            self._rates(now_ns),
            *self._latencies(now_ns),
        ]
        return lines + [f"last error: {self._last_error}"] * bool(self._last_error)

    def _forget_before(self, at_ns: int) -> None:
        while len(self._history) > 1 and self._history[1].at_ns <= at_ns:
            self._history.popleft()

    def _note_failure(self, record: Record) -> None:
        self._failed += 1
        self._last_error = " ".join((record.error or record.status)[:_ERROR_CHARS].split())
        if len(self._causes) < _CAUSES_ANNOUNCED:
            cause = record.http_status, _DIGITS.sub("", self._last_error)
            if cause not in self._causes:
                self._causes.add(cause)
                at = _clock((record.end_perf_ns or perf_counter_ns()) - self._origin_ns)
                self._status.warn(f"{record.request_id} failed at {at}: {self._last_error}")

    def _time_left(self, now_ns: int, window: Window | None) -> str:
        if window:
            if window.start_ns == NEVER_NS:
                return "priming the cache"
            if (phase := window.phase_at(now_ns)) == "drain":
                return f"at most {_clock(window.give_up_ns - now_ns)} left (waiting for the last measured requests)"
            return f"{_clock(window.end_ns - now_ns)} left ({'warming up' if phase == 'warmup' else 'measuring'})"
        elapsed_ns = now_ns - self._origin_ns
        at_this_pace_ns = elapsed_ns * (self._requests - self._ended) // self._ended if self._ended else None
        left_ns = max(at_this_pace_ns or 0, self._shortest_ns - elapsed_ns)
        if self._replay.duration_s:
            limit_ns = s_to_ns(self._replay.duration_s) - elapsed_ns
            if at_this_pace_ns is None or limit_ns <= left_ns:
                return f"at most {_clock(limit_ns)} left"
        return f"{'at least' if at_this_pace_ns is None else 'about'} {_clock(left_ns)} left"

    def _rates(self, now_ns: int) -> str:
        _, requests, output, prompt, cached = np.subtract(self._history[-1], self._history[0]).tolist()
        span_s = min(_RECENT_NS, now_ns - self._origin_ns) / NS_PER_S
        return (
            f"last {span_s:.0f} s: {format_number(requests / span_s)} requests/s, "
            f"{format_number(output / span_s if self._has_usage else None)} output tokens/s, "
            f"reuse {format_share(cached / prompt if prompt else None)}"
        )

    def _latencies(self, now_ns: int) -> Iterator[str]:
        recent = [record for record in self._recent if (record.end_perf_ns or 0) > now_ns - _RECENT_NS]
        names = (*TIMING_FIELDS, "due_perf_ns")
        fields = {name: np.array([getattr(record, name) for record in recent], float) for name in names}
        ok = np.ones(len(recent), bool)
        measured = request_metrics(fields, ok, ~ok).exact_ms
        lateness_ms = (fields["start_perf_ns"] - fields["due_perf_ns"]) / NS_PER_MS
        yield f"p50 / p90: TTFT {_median_and_p90(measured['ttft_ms'])}, ITL {_median_and_p90(measured['itl_ms'])}"
        yield f"client lateness {_median_and_p90(lateness_ms)}"


def _median_and_p90(values_ms: Floats) -> str:
    known = np.sort(values_ms[~np.isnan(values_ms)])
    return " / ".join(format_ms(known[int(share * known.size)]) for share in (0.5, 0.9)) if known.size else "-"


def _clock(duration_ns: int) -> str:
    minutes, seconds = divmod(max(0, round(duration_ns / NS_PER_S)), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}" if minutes >= 60 else f"{minutes}:{seconds:02}"


@contextmanager
def live_panel(load: Load, *, loose_lengths: bool) -> Iterator[LivePanel]:
    status = StatusLines()
    try:
        yield LivePanel(status, load, loose_lengths=loose_lengths)
    finally:
        status.close()
