"""The figures that a comparison puts side by side, and how each changed."""

from collections.abc import Callable, Iterator
from typing import Literal, TypedDict

import attrs

from dagreplay.runs.run import Run
from dagreplay.runs.summary import AT_LEAST, METRIC_LABELS
from dagreplay.support.display import format_duration, format_ms, format_number, format_share


class MetricChange(TypedDict):
    a: float | None
    b: float | None
    change: float | None
    """B over A, less 1. None if either is unknown, or both are only lower bounds."""
    lower_bounds: list[Literal["a", "b"]]


@attrs.frozen
class _Headline:
    label: str
    show: Callable[[float | None], str]
    value: float | None
    is_lower_bound: bool = False

    def __str__(self) -> str:
        return AT_LEAST * self.is_lower_bound + self.show(self.value)


def _headlines(run: Run) -> dict[str, _Headline]:
    measured, busy = run.metrics, run.metrics["all_lanes_busy"]
    undercounted = measured["output_rate_is_lower_bound"]

    def whole(count: float | None) -> str:
        return f"{count:,}"

    found = {
        "ok": _Headline("requests ok", whole, run.counts["ok"]),
        "children_completed": _Headline("children completed", whole, run.counts["children_completed"]),
        "duration_s": _Headline("duration", format_duration, measured["duration_s"]),
        "requests_per_s": _Headline("requests/s", format_number, measured["requests_per_s"]),
        "output_tokens_per_s": _Headline(
            "output tokens/s", format_number, measured["output_tokens_per_s"], undercounted
        ),
        "all_lanes_busy.output_tokens_per_s": _Headline(
            "the same, all lanes busy", format_number, busy["output_tokens_per_s"] if busy else None, undercounted
        ),
        "cache_reuse": _Headline("cache reuse", format_share, measured["cache_reuse"]),
        "floor_gated_share": _Headline("gated by a floor", format_share, measured["floor_gated_share"]),
    }
    statistics: tuple[Literal["mean", "p99"], ...] = ("mean", "p99")
    for name, label in METRIC_LABELS.items():
        spread = measured[name]
        for statistic in statistics:
            value, is_bound = (spread[statistic], statistic in spread["lower_bounds"]) if spread else (None, False)
            found[f"{name}.{statistic}"] = _Headline(f"{label} {statistic}", format_ms, value, is_bound)
    return found


def _change(a: _Headline, b: _Headline) -> float | None:
    comparable = not (a.is_lower_bound and b.is_lower_bound)
    return b.value / a.value - 1 if comparable and a.value and b.value is not None else None


def metric_changes(first: Run, second: Run) -> dict[str, MetricChange]:
    changes = {}
    for (key, a), b in zip(_headlines(first).items(), _headlines(second).values(), strict=True):
        sides: dict[Literal["a", "b"], _Headline] = {"a": a, "b": b}
        bounds = [side for side, headline in sides.items() if headline.is_lower_bound]
        changes[key] = MetricChange(a=a.value, b=b.value, change=_change(a, b), lower_bounds=bounds)
    return changes


def change_rows(first: Run, second: Run) -> Iterator[tuple[str, str, str, str]]:
    for a, b in zip(_headlines(first).values(), _headlines(second).values(), strict=True):
        if a.value is not None or b.value is not None:
            change = _change(a, b)
            bound = "" if change is None else AT_LEAST * b.is_lower_bound + "<= " * a.is_lower_bound
            yield a.label, str(a), str(b), bound + signed(change)


def signed(change: float | None) -> str:
    return "-" if change is None else f"{change:+.1%}"
