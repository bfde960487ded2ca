"""How far a change between two runs could be chance.

Requests that are close in time share a queue and a machine's bad moments, so they are not independent samples. Each
run is cut into stretches of time, and whole stretches are drawn again with replacement: a block bootstrap. Both runs
get the same draws, and a request is in the same stretch in both, so that a trace's own variety is not taken for noise.
"""

import math
from collections.abc import Iterator

import attrs
import numpy as np
import polars as pl
from numpy.typing import NDArray

from dagreplay.analysis.window import measured_plays, measured_records, measured_values
from dagreplay.runs.request_metrics import Floats
from dagreplay.runs.results import SpreadMetric
from dagreplay.runs.run import Run
from dagreplay.runs.summary import METRIC_LABELS
from graphcore.units import NS_PER_S

Stretches = NDArray[np.int64]

_CONFIDENCE = 0.999
"""So high because a comparison marks dozens of figures, and a repeat of a run should earn no mark at all."""
_STRETCHES = 20
_DRAWS = 400
_GRID_POINTS = 1000
_FEW_VALUES = 3
_WIDEST_LOGARITHM = 5
_INSTANTS_OF_A_REPLY = 8
_QUANTILES = {"p50": 0.5, "p90": 0.9, "p95": 0.95, "p99": 0.99, "max": 1.0}
# One measured run cannot show how its machine differs from one minute to the next, so no less than this is claimed.
_LEAST_SHARE = 0.02
_LEAST_MS: dict[str, float] = {"itl_ms": 0.1, "lateness_ms": 10, "connect_ms": 25}
_LEAST_OTHER_MS = 1


@attrs.frozen
class _Draws:
    values: Floats
    """The figure, in each draw."""
    stretches: int
    """How many stretches say anything of it."""
    is_extreme: bool = False
    """It rests on the largest few values. No draw can exceed those, so the draws show only half of its range."""


class Noise:
    """Of the changes from `first` to `second`."""

    def __init__(self, first: Run, second: Run) -> None:
        self._is_exact = _repeats_exactly(first) and _repeats_exactly(second)
        self._is_measured = any(run.manifest.mode != "sim" for run in (first, second))
        self._draws = ({}, {}) if self._is_exact else _paired_draws(first, second)

    def of(self, key: str, a: float, b: float) -> float | None:
        """As a share of `a`: how far the change's interval reaches towards no change. None if that cannot be told."""
        if self._is_exact:
            return 0.0
        ratio = b / a
        by_factors = ratio > 0 and key not in (
            "ok_share",
            "attainment",
        )  # Times and rates vary by factors. A share of 0 has no logarithm.
        if (reach := self._reach(key, by_factors)) is None:
            # A rate that fell to nothing has no stretches to resample, and no doubt about it either.
            return _least(key, a) if not b and key.endswith("_per_s") else None
        if key.startswith("play_time_ms") and self._is_measured:
            # Plays that overlap share their bad moments, so their times are no surer than the pace of the whole run.
            reach = max(reach, self._reach("duration_s", by_factors) or 0)
        if not by_factors:
            return reach
        share = ratio * abs(math.expm1(-reach if ratio > 1 else min(reach, _WIDEST_LOGARITHM)))
        return max(share, _least(key, a) if self._is_measured else 0)

    def _reach(self, key: str, by_factors: bool) -> float | None:
        """Half the width of the interval of B over A, or of its logarithm."""
        from scipy.special import stdtrit

        first, second = (draws.get(key) for draws in self._draws)
        if not (first and second) or (stretches := min(first.stretches, second.stretches)) < 2:
            return None
        with np.errstate(all="ignore"):
            drawn = np.log(second.values / first.values) if by_factors else second.values / first.values
        if not (drawn := drawn[np.isfinite(drawn)]).size:
            return None
        deviation = drawn.std() * math.sqrt(stretches / (stretches - 1))
        widening = 2 if first.is_extreme or second.is_extreme else 1
        return float(stdtrit(stretches - 1, (1 + _CONFIDENCE) / 2) * deviation * widening)


def _repeats_exactly(run: Run) -> bool:
    """Another seed would give a steady run, or one with random arrivals or times, other figures."""
    manifest, replay = run.manifest, run.manifest.replay
    return manifest.mode == "sim" and not (replay.steady or replay.rate or manifest.server.get("model") == "random")


def _least(key: str, a: float) -> float:
    metric = key.partition(".")[0]
    return max(_LEAST_SHARE, _LEAST_MS.get(metric, _LEAST_OTHER_MS) / a if metric in METRIC_LABELS else 0)


def _paired_draws(first: Run, second: Run) -> tuple[dict[str, _Draws], dict[str, _Draws]]:
    count = max(1, min(_STRETCHES, *(measured_records(run)["start_s"].count() for run in (first, second))))
    weights = np.random.default_rng(0).multinomial(count, np.full(count, 1 / count), _DRAWS).astype(float)
    requests = _paired_stretches(measured_records(first), measured_records(second), "request_id", count)
    plays = _paired_stretches(measured_plays(first), measured_plays(second), "play_id", count)
    a, b = (dict(_draws(*side, weights)) for side in zip((first, second), requests, plays, strict=True))
    return a, b


def _paired_stretches(first: pl.DataFrame, second: pl.DataFrame, key: str, count: int) -> tuple[Stretches, Stretches]:
    """Equal shares in order of start. What both runs have goes by its place in the first."""
    start = pl.col("start_s")
    own = ((start.rank("ordinal").cast(pl.Int64) - 1) * count // start.count().clip(1)).alias("stretch")
    a, b = (frame.select(key, own) for frame in (first, second))
    b = b.join(a.unique(key), on=key, how="left", suffix="_in_a", maintain_order="left")
    unsent = pl.int_range(pl.len()) % count
    return (
        a.select(pl.coalesce("stretch", unsent)).to_series().to_numpy(),
        b.select(pl.coalesce("stretch_in_a", "stretch", unsent)).to_series().to_numpy(),
    )


def _draws(run: Run, requests: Stretches, plays: Stretches, weights: Floats) -> Iterator[tuple[str, _Draws]]:
    for metric in METRIC_LABELS:
        yield from _spread_draws(run, metric, plays if metric == "play_time_ms" else requests, weights)
    records = measured_records(run)
    ok, cached, prompt = pl.col("status") == "ok", pl.col("usage_cached_tokens"), pl.col("usage_prompt_tokens")
    shares = {
        "ok_share": (ok, pl.col("status") != "cancelled"),
        "cache_reuse": (pl.when(ok).then(cached), pl.when(ok & cached.is_not_null()).then(prompt)),
    }
    if run.manifest.targets:
        shares["attainment"] = _is_good(run), pl.col("start_s").is_not_null()
    for key, (part, whole) in shares.items():
        parts, wholes = records.select(part=part, whole=whole).cast(pl.Float64).fill_null(0).to_numpy().T
        yield key, _share_draws(parts, wholes, requests, weights)
    start_s, end_s = run.window_s
    windows = {"": (start_s, end_s)}
    if busy := run.metrics["all_lanes_busy"]:
        windows["all_lanes_busy."] = (start_s, start_s + busy["duration_s"])
    for key, (at_s, amounts) in _arrivals(run).items():
        for prefix, window in windows.items():
            if durations := _duration_draws(at_s, amounts, window, weights):
                yield prefix + key, attrs.evolve(durations, values=1 / durations.values)
                if prefix + key == "requests_per_s":
                    yield "duration_s", durations


def _is_good(run: Run) -> pl.Expr:
    """Close enough to the summary's rule to show how goodput and attainment vary."""
    limits = {"ttft_ms": run.manifest.targets.ttft_ms, "itl_ms": run.manifest.targets.itl_ms}
    kept = (pl.col(name).fill_null(0) <= limit for name, limit in limits.items() if limit)
    return pl.all_horizontal(pl.col("status") == "ok", *kept)


def _share_draws(parts: Floats, wholes: Floats, stretches: Stretches, weights: Floats) -> _Draws:
    part, whole = (np.bincount(stretches, amounts, weights.shape[1]) for amounts in (parts, wholes))
    with np.errstate(all="ignore"):
        return _Draws((weights @ part) / (weights @ whole), int(np.count_nonzero(whole)))


def _spread_draws(
    run: Run, metric: SpreadMetric, stretches: Stretches, weights: Floats
) -> Iterator[tuple[str, _Draws]]:
    values = measured_values(run, metric).cast(pl.Float64).to_numpy()
    known = ~np.isnan(values)
    if not known.any():
        return
    values, stretches = values[known], stretches[known]
    yield f"{metric}.mean", (mean := _share_draws(values, np.ones(values.size), stretches, weights))
    # Counting up to a grid of the values, densest in the tail, makes a draw as cheap for a million requests as for few.
    ranks = np.concatenate([np.linspace(1, values.size, _GRID_POINTS), np.geomspace(1, values.size, _GRID_POINTS)])
    grid = np.unique(np.sort(values)[-ranks.round().astype(int)])
    up_to = [np.searchsorted(np.sort(values[stretches == n]), grid, "right") for n in range(weights.shape[1])]
    counts = weights @ np.array(up_to)
    for name, share in _QUANTILES.items():
        drawn = grid[(counts >= share * counts[:, -1:]).argmax(axis=1)]
        is_extreme = values.size * (1 - share) < _FEW_VALUES
        yield f"{metric}.{name}", _Draws(np.where(counts[:, -1] > 0, drawn, np.nan), mean.stretches, is_extreme)


def _arrivals(run: Run) -> dict[str, tuple[Floats, Floats]]:
    """For each rate, when what it counts arrived, and how much did."""

    def seconds(event: str) -> pl.Expr:
        return ((pl.col(f"{event}_perf_ns") - run.manifest.origin_perf_ns) / NS_PER_S).fill_null(pl.col("end_s"))

    tokens = pl.col("usage_prompt_tokens", "usage_completion_tokens").fill_null(0).cast(pl.Float64)
    columns = tokens, "end_s", seconds("first_token"), seconds("last_token"), _is_good(run).cast(pl.Float64)
    answered = run.records.lazy().filter(status="ok").select(columns).collect()
    prompt, output, end_s, first_s, last_s, is_good = answered.to_numpy().T
    instants_s = np.linspace(first_s, last_s, _INSTANTS_OF_A_REPLY).ravel()
    return {
        "requests_per_s": (end_s, np.ones(end_s.size)),
        "goodput_per_s": (end_s, is_good),
        "input_tokens_per_s": (first_s, prompt),
        "output_tokens_per_s": (instants_s, np.tile(output, _INSTANTS_OF_A_REPLY)),
    }


def _duration_draws(at_s: Floats, amounts: Floats, window: tuple[float, float], weights: Floats) -> _Draws | None:
    """Here a stretch is an equal share of the work, and what varies is how long it took."""
    done, edges_s = np.histogram(at_s, _GRID_POINTS, window, weights=amounts)
    if not done.sum() or window[1] <= window[0]:
        return None
    count = weights.shape[1]
    ends_s = np.interp(np.arange(1, count) / count, np.cumsum(done) / done.sum(), edges_s[1:])
    return _Draws(weights @ np.diff([window[0], *ends_s, window[1]]), count)
