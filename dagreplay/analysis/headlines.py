"""The figures that a comparison puts side by side, and how each changed."""

from collections.abc import Callable
from typing import Literal, TypedDict, get_args

import attrs
import polars as pl

from dagreplay.analysis.noise import Noise
from dagreplay.analysis.window import measured_records
from dagreplay.runs.results import Statistic
from dagreplay.runs.run import Run
from dagreplay.runs.summary import AT_LEAST, METRIC_LABELS
from dagreplay.support.display import format_duration, format_ms, format_number, format_share

Mark = Literal["better", "worse", "unclear", "same"]
_LISTED_IN_FULL = ("ttft_ms", "itl_ms", "latency_ms", "play_time_ms")
_SERVER_FIGURES = {
    "mean_running": ("running", format_number),
    "mean_waiting": ("waiting", format_number),
    "mean_kv_used": ("KV in use", format_share),
    "hit_share": ("cache hits", format_share),
    "preemptions": ("preemptions", format_number),
}
_EQUAL_WITHIN = 1e-9
_FLATTERING_SHARE = 0.01


class MetricChange(TypedDict):
    a: float | None
    b: float | None
    change: float | None
    """B over A, less 1. None if either is unknown, or both are only lower bounds."""
    lower_bounds: list[Literal["a", "b"]]
    noise: float | None
    """A change of up to this size could be chance."""
    mark: Mark | None
    """None for a figure that is neither good nor bad, or that both runs lack."""


@attrs.frozen
class Headline:
    label: str
    show: Callable[[float | None], str]
    value: float | None
    better: Literal["higher", "lower"] | None = None
    is_lower_bound: bool = False
    is_listed: bool = True
    """Whether tables have a row for it. JSON and the gate have all."""

    def __str__(self) -> str:
        return AT_LEAST * self.is_lower_bound + self.show(self.value)


def ok_share(run: Run) -> float | None:
    """Of the requests that no cut-off stopped."""
    status = pl.col("status")
    share: float | None = measured_records(run).select((status == "ok").filter(status != "cancelled").mean()).item()
    return share


def headlines(run: Run) -> dict[str, Headline]:
    measured, busy = run.metrics, run.metrics["all_lanes_busy"]
    undercounted = measured["output_rate_is_lower_bound"]

    def whole(count: float | None) -> str:
        return f"{count:,}"

    def rate(label: str, value: float | None, *, is_bound: bool = False, listed: bool = True) -> Headline:
        return Headline(label, format_number, value, "higher", is_bound, listed)

    is_finite = not run.manifest.replay.steady  # A steady run's counts take in its warm-up and its drain.
    found = {
        "ok": Headline("requests ok", whole, int((measured_records(run)["status"] == "ok").sum())),
        "children_completed": Headline(
            "children completed", whole, run.counts["children_completed"], is_listed=is_finite
        ),
        "floor_gated_share": Headline("gated by a floor", format_share, measured["floor_gated_share"]),
        "ok_share": Headline("share ok", format_share, ok_share(run), "higher", is_listed=ok_share(run) != 1),
        "duration_s": Headline(
            "duration" if is_finite else "window",
            format_duration,
            measured["duration_s"],
            "lower" if is_finite else None,
        ),
        "requests_per_s": rate("requests/s", measured["requests_per_s"]),
        "input_tokens_per_s": rate("input tokens/s", measured["input_tokens_per_s"], listed=False),
        "output_tokens_per_s": rate("output tokens/s", measured["output_tokens_per_s"], is_bound=undercounted),
        "all_lanes_busy.output_tokens_per_s": rate(
            "output tokens/s, lanes busy", busy["output_tokens_per_s"] if busy else None, is_bound=undercounted
        ),
        "all_lanes_busy.requests_per_s": rate(
            "requests/s, lanes busy", busy["requests_per_s"] if busy else None, listed=False
        ),
        "cache_reuse": Headline("cache reuse", format_share, measured["cache_reuse"], "higher"),
    }
    judged, view = measured["targets"], run.server_view
    found["goodput_per_s"] = rate("goodput", judged["goodput_per_s"] if judged else None)
    found["attainment"] = Headline("attainment", format_share, judged["attainment"] if judged else None, "higher")
    for key, (label, show) in _SERVER_FIGURES.items():
        found[f"server.{key}"] = Headline(f"server's {label}", show, view[key] if view else None)  # type: ignore[literal-required]
    for name, label in METRIC_LABELS.items():
        spread = measured[name]
        listed = ("mean", "p50", "p90", "p99") if name in _LISTED_IN_FULL else ("mean", "p99")
        for statistic in get_args(Statistic):
            value, is_bound = (spread[statistic], statistic in spread["lower_bounds"]) if spread else (None, False)  # type: ignore[literal-required]
            found[f"{name}.{statistic}"] = Headline(
                f"{label} {statistic}", format_ms, value, "lower", is_bound, statistic in listed and value != 0
            )
    return found


@attrs.frozen
class Change:
    a: Headline
    b: Headline
    noise: float | None
    flattered: Mark | None = None
    """The mark that failures could explain, since the run with more of them did less work and timed fewer requests."""

    @property
    def is_listed(self) -> bool:
        return any(side.is_listed and side.value is not None for side in (self.a, self.b))

    @property
    def as_measured(self) -> float | None:
        """B over A, less 1, with any lower bound taken as it stands."""
        return self.b.value / self.a.value - 1 if self.a.value and self.b.value is not None else None

    @property
    def share(self) -> float | None:
        return None if self.a.is_lower_bound and self.b.is_lower_bound else self.as_measured

    @property
    def mark(self) -> Mark | None:
        a, b, share = self.a, self.b, self.share
        if not a.better or (a.value is None and b.value is None):
            return None
        if a.value == b.value == 0 or (share is not None and abs(share) < _EQUAL_WITHIN):
            return "unclear" if a.is_lower_bound or b.is_lower_bound else "same"
        if share is None or self.noise is None or abs(share) <= self.noise:
            return "unclear"
        if a.is_lower_bound if share > 0 else b.is_lower_bound:  # The smaller figure may really be the larger.
            return "unclear"
        mark: Mark = "better" if (share > 0) == (a.better == "higher") else "worse"
        return "unclear" if mark == self.flattered else mark

    def cells(self) -> tuple[str, str, str]:
        """The change, its noise and its mark."""
        if self.share is None:
            return "-", "-", self.mark or ""
        bound = AT_LEAST * self.b.is_lower_bound + "<= " * self.a.is_lower_bound
        return bound + signed(self.share), format_share(self.noise) if self.mark else "", self.mark or ""

    def to_dict(self) -> MetricChange:
        sides: dict[Literal["a", "b"], Headline] = {"a": self.a, "b": self.b}
        bounds = [side for side, headline in sides.items() if headline.is_lower_bound]
        return MetricChange(
            a=self.a.value, b=self.b.value, change=self.share, lower_bounds=bounds, noise=self.noise, mark=self.mark
        )


def changes(first: Run, second: Run) -> dict[str, Change]:
    noise, gained = Noise(first, second), (ok_share(second) or 0) - (ok_share(first) or 0)
    flattered: Mark | None = None if abs(gained) < _FLATTERING_SHARE else "better" if gained < 0 else "worse"
    return {
        key: Change(
            a, b, noise.of(key, a.value, b.value) if a.better and a.value and b.value is not None else None, flattered
        )
        for (key, a), b in zip(headlines(first).items(), headlines(second).values(), strict=True)
    }


def signed(change: float | None) -> str:
    return "-" if change is None else f"{change:+.1%}"
