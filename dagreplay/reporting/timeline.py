"""One play as a chart: a row for each session, its edges, its critical path and its failures."""

from collections.abc import Iterator, Mapping
from itertools import count, groupby, pairwise
from typing import Any

import numpy as np
import plotly.graph_objects as go
import polars as pl

from dagreplay.analysis.critical_path import critical_steps
from dagreplay.reporting.charts import BLUE, GREY, ORANGE, PURPLE, RED, figure, hover, label, note, strokes, time_unit
from dagreplay.runs.run import Run
from dagreplay.support.display import format_duration, format_ms, format_ns
from graphcore.errors import InputError
from graphcore.graph import Play
from graphcore.record import LEAD_GATES

Row = dict[str, Any]
_Stroke = tuple[float, float, float, float]

REQUESTS_DRAWN = 1000
_FAILURES_DRAWN = 100
_ROWS_LABELLED = 40
_EDGES_DRAWN = 3000
_SHORT_LABEL_CHARS = 10
_HOVER_MARGIN_SHARE = 0.01
_NOT_FAILED = ("ok", "cancelled")


def timeline_figure(run: Run, play_id: str) -> go.Figure:
    records = run.records.filter(play_id=play_id)
    if records.is_empty():
        raise InputError(f"{run.folder} has no play {play_id!r}. See the run's plays.")
    # A request that failed before it was sent has only an end.
    ended = records.drop_nulls("end_s").with_columns(pl.coalesce("start_s", "end_s")).sort("start_s")
    later_failures = ended.slice(REQUESTS_DRAWN).filter(~pl.col("status").is_in(_NOT_FAILED)).head(_FAILURES_DRAWN)
    drawn = pl.concat([ended.head(REQUESTS_DRAWN), later_failures]).to_dicts()
    zero_s = drawn[0]["start_s"] if drawn else 0
    unit, unit_s = time_unit(max((row["end_s"] for row in drawn), default=0) - zero_s)
    for row in drawn:
        row["dispatch"], row["completion"] = (row["start_s"] - zero_s) / unit_s, (row["end_s"] - zero_s) / unit_s
        row["first"] = row["dispatch"] + (row["ttft_ms"] or 0) / 1000 / unit_s
    names = [session.removeprefix(f"{play_id}:") for session in _place_in_rows(drawn)]
    chart = figure(190 + 30 * min(len(names), _ROWS_LABELLED // 2), showlegend=True, barmode="overlay")
    play = run.play(play_id)
    _draw_paths(chart, play, drawn, critical_steps(records).to_dicts())
    _draw_requests(chart, drawn)
    span = max((row["completion"] for row in drawn), default=0) or 1
    _add_hovers(chart, play, drawn, _HOVER_MARGIN_SHARE * span)
    partial = f"<br>(the first {REQUESTS_DRAWN:,} of {len(ended):,} requests)" if len(ended) > len(drawn) else ""
    rows = range(0, len(names), len(names) // _ROWS_LABELLED + 1)
    return chart.update_layout(
        xaxis={"title": f"{unit} since the play began{partial}", "range": [-0.03 * span, 1.03 * span]},
        yaxis={"range": [len(names) - 0.4, -0.6], "ticktext": [label(names[y]) for y in rows], "tickvals": list(rows)},
        meta={"short_ticks": [label(names[y], _SHORT_LABEL_CHARS) for y in rows]},
    )


def _place_in_rows(drawn: list[Row]) -> list[str]:
    """Sets each request's `y`, and returns each row's session. Requests that overlap get rows of their own."""
    free_at: dict[str, list[float]] = {}
    for row in drawn:
        levels = free_at.setdefault(row["session_id"], [])
        row["level"] = next(n for n in count() if n == len(levels) or levels[n] <= row["dispatch"])
        levels[row["level"] : row["level"] + 1] = [row["completion"]]
    places = [(session, level) for session, levels in free_at.items() for level in range(len(levels))]
    y_of = {place: y for y, place in enumerate(places)}
    for row in drawn:
        row["y"] = y_of[row["session_id"], row["level"]]
    return [session for session, _ in places]


def _draw(chart: go.Figure, name: str, ends: list[_Stroke], **line: object) -> None:
    if ends:
        x0, y0, x1, y1 = zip(*ends, strict=True)
        x, y = (np.array(strokes(*pair), float) for pair in ((x0, x1), (y0, y1)))
        chart.add_scatter(x=x, y=y.astype(np.float32), name=name, mode="lines", line=line, hoverinfo="skip")


def _bars(rows: list[Row], start: str = "dispatch", end: str = "completion") -> list[_Stroke]:
    return [(row[start], row["y"], row[end], row["y"]) for row in rows]


def _draw_paths(chart: go.Figure, play: Play, drawn: list[Row], critical: list[Row]) -> None:
    by_id = {row["request_id"]: row for row in drawn}

    def link(parent: str, trigger: str, child: str) -> _Stroke:
        return by_id[parent][trigger], by_id[parent]["y"], by_id[child]["dispatch"], by_id[child]["y"]

    edges = [(e, r.id) for r in play.requests if r.id in by_id for e in r.edges if e.parent in by_id]
    ordinary = [link(e.parent, e.trigger, child) for e, child in edges if e.relation != "replay_barrier"]
    _draw(chart, "edge", ordinary[:_EDGES_DRAWN], color=GREY, width=1)
    steps = [step for step in critical if step["request_id"] in by_id]
    waits = [step for step in steps if step["gate"] not in LEAD_GATES and step["gated_by"] in by_id]
    served = _bars([by_id[step["request_id"]] for step in steps if step["served"]])
    _draw(chart, "critical path", served, color=PURPLE, width=20)
    for name, dash, floor in (("critical edge", "solid", False), ("critical floor wait", "dot", True)):
        chosen = [step for step in waits if (step["gate"] == "floor") == floor]
        links = [link(s["gated_by"], "dispatch" if floor else s["gate"], s["request_id"]) for s in chosen]
        _draw(chart, name, links, color=PURPLE, width=2, dash=dash)


def _draw_requests(chart: go.Figure, drawn: list[Row]) -> None:
    good, cut_off = ([row for row in drawn if row["status"] == status] for status in _NOT_FAILED)
    failed = [row for row in drawn if row["status"] not in _NOT_FAILED]
    _draw(chart, "to first token", _bars(good, end="first"), color=ORANGE, width=14)
    _draw(chart, "streaming", _bars(good, start="first"), color=BLUE, width=14)
    _draw(chart, "cut off", _bars(cut_off), color=GREY, width=14)
    _draw(chart, "failed", _bars(failed), color=RED, width=14)
    chart.update_traces(showlegend=False, selector={"name": "failed"})
    # A real play is mostly idle and a failure is often instant, so both get a mark that shows at any zoom.
    tick = {"symbol": "line-ns", "size": 10, "line": {"width": 1, "color": BLUE}}
    cross = {"symbol": "x", "size": 13, "color": RED, "line": {"width": 1, "color": "white"}}
    for name, rows, at, marker in (("", drawn, "dispatch", tick), ("failed", failed, "completion", cross)):
        if rows:
            x, y = (np.array([row[key] for row in rows]) for key in (at, "y"))
            chart.add_scatter(
                x=x, y=y, name=name, mode="markers", marker=marker, showlegend=bool(name), hoverinfo="skip"
            )


def _add_hovers(chart: go.Figure, play: Play, drawn: list[Row], margin: float) -> None:
    """A line answers a hover only at its ends, so an unseen bar lies over each request.

    It reaches a little into the idle time on both sides, so that the shortest request can be pointed at.
    """
    rows = sorted(drawn, key=lambda row: (row["y"], row["dispatch"]))
    starts = np.array([row["dispatch"] - margin for row in rows])
    ends = np.array([row["completion"] + margin for row in rows])
    for _, same_row in groupby(range(len(rows)), lambda at: rows[at]["y"]):
        for before, after in pairwise(same_row):
            middle = (rows[before]["completion"] + rows[after]["dispatch"]) / 2
            ends[before], starts[after] = min(ends[before], middle), max(starts[after], middle)
    delays_ns = {(r.id, e.parent, e.trigger): e.delay_ns for r in play.requests for e in r.edges}
    chart.add_bar(
        orientation="h",
        base=starts,
        x=ends - starts,
        y=np.array([row["y"] for row in rows]),
        width=0.8,
        opacity=0,
        showlegend=False,
        **hover("<br>".join(_hover_lines(row, delays_ns)) for row in rows),
    )


def _hover_lines(row: Row, delays_ns: Mapping[Any, int]) -> Iterator[str]:
    yield f"<b>{label(row['request_id'])}</b> ({row['status']})"
    if (delay_ns := delays_ns.get((row["request_id"], row["gated_by"], row["gate"]))) is not None:
        yield f"delay {format_ns(delay_ns)} from the {row['gate']} of"
        yield label(row["gated_by"])
    elif row["gate"]:
        yield "due at its floor" if row["gate"] == "floor" else "due when its play was admitted"
    prompt = row["usage_prompt_tokens"] or row["input_length"]
    output = row["streamed_tokens"] if row["status"] != "ok" else row["usage_completion_tokens"]
    if prompt is not None:
        cached = "" if row["usage_cached_tokens"] is None else f" ({row['usage_cached_tokens']:,} cached)"
        yield f"{prompt:,} tokens in{cached}" + ("" if output is None else f", {output:,} out")
    if row["queued_ns"] is not None:
        yield f"queued for {format_ns(row['queued_ns'])}"
    first = "" if row["ttft_ms"] is None else f"TTFT {format_ms(row['ttft_ms'])}, "
    yield f"{first}{format_duration(row['end_s'] - row['start_s'])} in all" if row["start_perf_ns"] else "never sent"
    if row["error"]:
        yield note(row["error"])
