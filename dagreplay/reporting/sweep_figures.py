"""The figures of a sweep. A point is marked as a miss exactly where the table says so."""

from collections.abc import Callable, Iterator
from itertools import cycle
from typing import Any

import attrs
import plotly.graph_objects as go
import polars as pl

from dagreplay.capacity.sweep_result import Sweep, remark
from dagreplay.capacity.winner import in_words
from dagreplay.reporting.charts import (
    GREY,
    PALETTE,
    RED,
    count_axis,
    figure,
    hover,
    label,
    note,
    side_by_side,
    time_axis,
    whole_axis,
)
from dagreplay.runs.summary import AT_LEAST
from dagreplay.support.display import format_ms, format_number, format_share

Row = dict[str, Any]
_LOG_FROM_RATIO = 30


@attrs.frozen
class _Metric:
    column: str
    title: str
    show: Callable[[float | None], str]

    def text(self, row: Row) -> str:
        return f"{self.title}: {AT_LEAST * (self.column in row['lower_bounds'].split())}{self.show(row[self.column])}"


_ATTAINMENT = _Metric("attainment", "attainment", format_share)
_METRICS = (
    _ATTAINMENT,
    _Metric("goodput_per_s", "goodput (requests/s)", format_number),
    _Metric("requests_per_s", "requests/s", format_number),
    _Metric("ttft_p90_ms", "TTFT p90", format_ms),
    _Metric("itl_p90_ms", "ITL p90", format_ms),
    _Metric("cache_reuse", "cache reuse", format_share),
    _Metric("mean_waiting", "requests waiting", format_number),
)


class _Lines:
    """The points against one varied key, with a line for each combination of the others."""

    def __init__(self, sweep: Sweep) -> None:
        numeric = [key for key in sweep.keys if all(_is_number(row[key]) for row in sweep.rows)]
        self.along: str = sweep.axis or (numeric or sweep.keys)[0]
        self.is_numeric = self.along in numeric
        self._others = [key for key in sweep.keys if key != self.along]
        self.measured = self._of(sweep)
        self.predicted = self._of(sweep.prediction) if sweep.prediction else {}
        self.rows = [row for lines in (self.measured, self.predicted) for rows in lines.values() for row in rows]

    def _of(self, sweep: Sweep) -> dict[str, list[Row]]:
        rows = [row | {"remark": remark(point.row)} for row, point in zip(sweep.rows, sweep.points, strict=True)]
        lines: dict[str, list[Row]] = {}
        for row in sorted(rows, key=lambda row: row[self.along]) if self.is_numeric else rows:
            lines.setdefault(in_words({key: row[key] for key in self._others}), []).append(row)
        return lines

    def places(self, rows: list[Row]) -> list[object]:
        return [row[self.along] if self.is_numeric else label(row[self.along]) for row in rows]

    def axis(self) -> dict[str, Any]:
        values, title = [row[self.along] for row in self.rows], label(self.along)
        if not self.is_numeric:
            return {"title": title, "type": "category"}
        if not all(isinstance(value, int) for value in values):
            return {"title": title}
        if min(values) > 0 and max(values) >= _LOG_FROM_RATIO * min(values):
            return count_axis(title, min(values), max(values))
        return whole_axis(title, max(values) - min(values))


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def sweep_panels(sweep: Sweep) -> list[go.Figure]:
    lines = _Lines(sweep)
    shown = [metric for metric in _METRICS if any(row.get(metric.column) is not None for row in lines.rows)]
    return [_panel(sweep, lines, metric) for metric in shown]


def _panel(sweep: Sweep, lines: _Lines, metric: _Metric) -> go.Figure:
    names = list({**lines.measured, **lines.predicted})
    chart = figure(290 + 20 * min(len(names), 8), showlegend=True, xaxis=lines.axis())
    chart.add_traces([trace.update(cliponaxis=False) for trace in _traces(lines, metric, names)])
    values = pl.Series([row[metric.column] for row in lines.rows], dtype=pl.Float64)
    if metric is _ATTAINMENT:
        # Only this panel has a line for the target. A point can keep to each limit at p90 and still miss them together.
        places = sorted(lines.places(lines.rows)) if lines.is_numeric else list(dict.fromkeys(lines.places(lines.rows)))  # type: ignore[type-var]
        wanted = sweep.targets.attainment
        chart.add_scatter(
            x=[places[0], places[-1]],
            y=[wanted] * 2,
            name=f"target, {100 * wanted:g}%",
            mode="lines",
            line={"color": GREY, "dash": "dot"},
            hoverinfo="skip",
        )
    if metric.show is format_ms:
        return chart.update_yaxes(time_axis(metric.title, values))
    if metric.show is format_share:
        return chart.update_yaxes(title=metric.title, tickformat=".3~%")
    return chart.update_yaxes(title=metric.title, rangemode="tozero")


def _traces(lines: _Lines, metric: _Metric, names: list[str]) -> Iterator[go.Scatter]:
    def trace(rows: list[Row], name: str, **look: Any) -> go.Scatter:
        rows = [row for row in rows if row[metric.column] is not None]
        texts = (
            "<br>".join(
                filter(None, [note(name), label(f"{lines.along}={row[lines.along]}"), metric.text(row), row["remark"]])
            )
            for row in rows
        )
        y = [row[metric.column] for row in rows]
        return go.Scatter(x=lines.places(rows), y=y, name=label(name), showlegend=bool(name), **hover(texts), **look)

    mode = "lines+markers" if lines.is_numeric else "markers"
    for name, color in zip(names, cycle(PALETTE)):
        if predicted := lines.predicted.get(name):
            line, marker = {"color": color, "dash": "dash", "width": 1}, {"symbol": "diamond-open", "size": 7}
            yield trace(predicted, f"{name}, predicted" if name else "predicted", mode=mode, line=line, marker=marker)
        if rows := lines.measured.get(name):
            shown = name or "measured" * bool(lines.predicted)
            yield trace(rows, shown, mode=mode, line_color=color, marker_size=7)
    measured = [row for rows in lines.measured.values() for row in rows if row[metric.column] is not None]
    marks = {
        "misses the targets": ([row for row in measured if "misses" in row["remark"]], "x-thin", RED),
        "underloaded": ([row for row in measured if row["underloaded"]], "circle-open", GREY),
    }
    for name, (rows, symbol, color) in marks.items():
        if rows:
            marker = {"symbol": symbol, "size": 12, "color": color, "line": {"color": color, "width": 2}}
            y = [row[metric.column] for row in rows]
            yield go.Scatter(x=lines.places(rows), y=y, name=name, mode="markers", marker=marker, hoverinfo="skip")


def sweep_figure(sweep: Sweep) -> go.Figure:
    return side_by_side(sweep_panels(sweep) or [figure()], columns=3)
