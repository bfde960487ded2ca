"""Servers without queues: a request's times depend on that request alone."""

import hashlib
import math
import struct
from collections.abc import Callable, Container, Iterator
from statistics import NormalDist

import attrs
from msgspec import Struct

from graphcore.engine import Release
from graphcore.errors import InputError
from graphcore.graph import Request
from graphcore.units import ms_to_ns
from sim.clock import STEP_END, Clock
from sim.config import Fixed, Random, Recorded
from sim.server import Finish, Unfinished, succeed


@attrs.frozen
class Latency:
    """What a custom latency model returns for a request. With `error`, it fails after `ttft_ms`."""

    ttft_ms: float
    itl_ms: float = 0
    tail_ms: float = 0
    error: str | None = None


LatencyModel = Callable[[Request], Latency]
Timing = tuple[int | None, int, int, str | None]
"""Nanoseconds from dispatch to the first token (if known), the last token and EOF; then any error."""
Timer = Callable[[Request], Timing]


def _timing(request: Request, ttft_ns: int, itl_ns: int, tail_ns: int, error: str | None = None) -> Timing:
    if error:
        return None, ttft_ns, ttft_ns, error
    last_ns = ttft_ns + itl_ns * max(0, request.output_length - 1)
    return ttft_ns, last_ns, last_ns + tail_ns, None


def fixed_timer(config: Fixed) -> Timer:
    ttft_ns, itl_ns, tail_ns = ms_to_ns(config.ttft_ms), ms_to_ns(config.itl_ms), ms_to_ns(config.tail_ms)
    return lambda request: _timing(request, ttft_ns, itl_ns, tail_ns)


def random_timer(config: Random) -> Timer:
    quantile = NormalDist().inv_cdf

    def log_normal_ns(mean_ms: float, spread: float, uniform: float) -> int:
        variance = math.log1p(spread**2)
        return ms_to_ns(mean_ms * math.exp(math.sqrt(variance) * quantile(uniform) - variance / 2))

    def timer(request: Request) -> Timing:
        # Drawn from the id, not from a stream, so that two scenarios share their draws.
        digest = hashlib.blake2b(f"{config.seed}:{request.id}".encode(), digest_size=12).digest()
        for_ttft, for_itl, for_error = ((draw + 0.5) / 2**32 for draw in struct.unpack("<3I", digest))
        return _timing(
            request,
            log_normal_ns(config.ttft_ms, config.ttft_spread, for_ttft),
            log_normal_ns(config.itl_ms, config.itl_spread, for_itl),
            ms_to_ns(config.tail_ms),
            "a simulated failure (error_rate)" if for_error < config.error_rate else None,
        )

    return timer


def recorded_timer(config: Recorded) -> Timer:
    stand_in_ns = ms_to_ns(config.stand_in_ms or 0)

    def timer(request: Request) -> Timing:
        duration_ns = stand_in_ns if request.recorded_ns is None else request.recorded_ns
        return None, duration_ns, duration_ns, None

    return timer


def custom_timer(model: LatencyModel) -> Timer:
    def timer(request: Request) -> Timing:
        latency = model(request)
        times_ms = (latency.ttft_ms, latency.itl_ms, latency.tail_ms) if isinstance(latency, Latency) else ()
        if not times_ms or not all(0 <= ms < math.inf for ms in times_ms):
            raise InputError(
                f"The latency model gave {latency!r} for request {request.id!r}. "
                "Return a dagreplay.Latency with finite times, 0 or more."
            )
        return _timing(request, ms_to_ns(times_ms[0]), ms_to_ns(times_ms[1]), ms_to_ns(times_ms[2]), latency.error)

    return timer


class _TimedReply(Struct, gc=False):
    release: Release
    start_ns: int
    timing: Timing

    def tokens_by(self, now_ns: int) -> int:
        first_ns, last_ns, _, _ = self.timing
        elapsed_ns, tokens = now_ns - self.start_ns, self.release.request.output_length
        if first_ns is None or elapsed_ns < first_ns:
            return 0
        return tokens if elapsed_ns >= last_ns else 1 + (elapsed_ns - first_ns) * (tokens - 1) // (last_ns - first_ns)


class LatencyServer:
    def __init__(self, timer: Timer, clock: Clock, finish: Finish) -> None:
        self._timer, self._clock, self._finish = timer, clock, finish
        self._unfinished: dict[tuple[int, int], _TimedReply] = {}  # By copy and index.

    def submit(self, release: Release) -> None:
        reply = _TimedReply(release, self._clock.now_ns, self._timer(release.request))
        self._unfinished[release.copy, release.index] = reply
        release.record.replica = 0
        self._clock.call_at(reply.start_ns + reply.timing[2], STEP_END, self._end, reply)

    def abort(self, indexes: Container[int]) -> None:
        for key in [key for key in self._unfinished if key[1] in indexes]:
            self._finish(self._unfinished.pop(key).release.record)

    def unfinished(self, now_ns: int) -> Iterator[Unfinished]:
        for reply in self._unfinished.values():
            (first_ns, last_ns, _, _), tokens = reply.timing, reply.tokens_by(now_ns)
            if first_ns is None or not tokens:
                yield Unfinished(reply.release.record, 0, None, None)
                continue
            since_first_ns = (last_ns - first_ns) * (tokens - 1) // max(1, reply.release.request.output_length - 1)
            first_ns += reply.start_ns
            yield Unfinished(reply.release.record, tokens, first_ns, first_ns + since_first_ns)

    def sample(self, now_ns: int) -> list[tuple[int, ...]]:
        return []

    def forget(self, copy: int) -> None:
        pass

    def _end(self, reply: _TimedReply) -> None:
        request, record, start_ns = reply.release.request, reply.release.record, reply.start_ns
        first_ns, last_ns, end_ns, error = reply.timing
        if self._unfinished.pop((reply.release.copy, reply.release.index), None) is None:  # It was aborted.
            return
        record.end_perf_ns = start_ns + end_ns
        if first_ns is not None and request.output_length:
            record.first_token_perf_ns = start_ns + first_ns
        if error:
            record.status, record.error = "error", error
        else:
            succeed(record, request, start_ns + last_ns)
        self._finish(record)
