"""The figures and the page of `inspect`."""

from collections.abc import Callable, Iterator

import numpy as np
import plotly.graph_objects as go
import polars as pl

from dagreplay.analysis.overview import SPREAD_LABELS, Overview
from dagreplay.reporting import markup
from dagreplay.reporting.charts import BLUE, GREY, ORANGE, PALETTE, distribution, figure, time_axis, time_unit
from dagreplay.reporting.markup import chart, halves, section
from dagreplay.support.display import format_duration, format_number, format_share
from graphcore.errors import require_choice
from graphcore.wording import counted

_POINTS = 200
_TIME_BINS = 120
_SHARE_AXIS = {"tickformat": ".0%", "range": [0, 1.02]}
_COUNT_AXIS = {"type": "log", "tickformat": "~s", "dtick": 1}


def _curves(overview: Overview, names: list[str], hover_unit: str | None = None) -> go.Figure:
    """Cumulative curves of those that the trace has. A logarithmic axis has no 0, so counts start at 1."""
    made = figure(showlegend=True, yaxis={"title": "share at or below", **_SHARE_AXIS})
    for name, color in zip(names, PALETTE, strict=False):
        if (values := overview.workload.samples.get(name)) is not None:
            curve = distribution(pl.Series(np.maximum(values, 1) if hover_unit else values), SPREAD_LABELS[name], color)
            if hover_unit:
                curve.hovertemplate = f"%{{y:.1%}} have at most %{{x:,.0f}}{hover_unit}"
            made.add_trace(curve)
    return made


def _tokens(overview: Overview) -> go.Figure:
    made = _curves(overview, ["prompt_tokens", "new_prompt_tokens", "output_tokens"], " tokens")
    return made.update_xaxes(title="tokens", **_COUNT_AXIS)


def _times(overview: Overview) -> go.Figure:
    samples = overview.workload.samples
    names = [name for name in SPREAD_LABELS if name.endswith("_ms")]
    known = [pl.Series(samples[name]) for name in names if name in samples] or [pl.Series([0.0])]
    return _curves(overview, names).update_xaxes(time_axis("time", *known))


def _turns(overview: Overview) -> go.Figure:
    made = _curves(overview, ["turns_per_session", "requests_per_play"], " requests")
    return made.update_xaxes(title="requests", **_COUNT_AXIS)


def _fan_out(overview: Overview) -> go.Figure:
    children, requests = np.unique(overview.workload.samples.get("fan_out", []), return_counts=True)
    made = figure(xaxis={"title": "children spawned by one request", "type": "category"}, yaxis_title="requests")
    return made.add_bar(x=children.astype(int), y=requests, marker_color=BLUE, name="")


def _context(overview: Overview) -> go.Figure:
    turn, prompts = overview.workload.turn, overview.workload.samples["prompt_tokens"]
    width = -(-int(turn.max()) // _POINTS)
    frame = pl.DataFrame({"turn": (turn - 1) // width * width + 1, "prompt": prompts})
    shares = {"p50": (0.5, BLUE), "p90": (0.9, ORANGE)}
    quantiles = {name: pl.col("prompt").quantile(share, "linear") for name, (share, _) in shares.items()}
    by_turn = frame.group_by("turn").agg(pl.len(), **quantiles).sort("turn")
    made = figure(xaxis_title="turn of a session", yaxis={"title": "prompt tokens", "rangemode": "tozero"})
    for name, (_, color) in shares.items():
        made.add_scatter(
            x=by_turn["turn"].to_numpy(),
            y=by_turn[name].to_numpy(),
            customdata=by_turn["len"].to_numpy(),
            name=name,
            line_color=color,
            hovertemplate="turn %{x}: %{y:,.0f} tokens, over %{customdata:,} requests",
        )
    return made


def _reuse(overview: Overview) -> go.Figure:
    curve = overview.workload.reuse
    sizes = np.geomspace(max(1, curve.tokens_for(0.01) / 2), max(2, 2 * curve.largest_useful_tokens), _POINTS)
    made = figure(xaxis={"title": "cache size (tokens)", **_COUNT_AXIS}, yaxis={"title": "reuse", **_SHARE_AXIS})
    made.add_scatter(
        x=sizes, y=curve.at(sizes), name="", line_color=BLUE, hovertemplate="%{y:.1%} with %{x:,.0f} tokens"
    )
    return made.add_hline(overview.ideal_cache_reuse, line={"color": GREY, "dash": "dot", "width": 1})


def _load(overview: Overview) -> go.Figure:
    start_s = overview.workload.start_s
    unit, unit_s = time_unit(span_s := float(start_s.max()))
    counts, edges = np.histogram(start_s / unit_s, _TIME_BINS, (0, (span_s or 1) / unit_s))
    made = figure(xaxis_title=unit, yaxis_title=f"requests in {format_duration(edges[1] * unit_s)}", bargap=0)
    return made.add_bar(x=(edges[:-1] + edges[1:]) / 2, y=counts, marker_color=BLUE, name="")


_FIGURES: dict[str, Callable[[Overview], go.Figure]] = {
    "reuse": _reuse,
    "tokens": _tokens,
    "context": _context,
    "times": _times,
    "turns": _turns,
    "fan_out": _fan_out,
    "load": _load,
}


def overview_figure(overview: Overview, kind: str) -> go.Figure:
    require_choice("kind", kind, tuple(_FIGURES))
    return _FIGURES[kind](overview)


def overview_page(overview: Overview) -> bytes:
    title = f"{', '.join(overview.formats) or 'A trace'}: {counted(overview.plays, 'play')}"
    return markup.page(title, _parts(overview))


def _parts(overview: Overview) -> Iterator[str]:
    spreads = overview.spreads
    yield from map(markup.paragraph, overview.cautions)
    yield markup.cards(
        {
            "requests": f"{overview.requests:,}",
            "sessions": f"{overview.sessions:,}",
            "turns p50": format_number(spreads["turns_per_session"].p50),
            "prompt tokens p50": format_number(spreads["prompt_tokens"].p50),
            "output tokens p50": format_number(spreads["output_tokens"].p50),
            "ideal cache reuse": format_share(overview.ideal_cache_reuse),
        }
    )
    yield section("Size and spread", overview.size_table(), overview.spread_table())
    if overview.reuse_by_cache_size:
        table = overview.reuse_table()
        yield section(table.title, chart(_reuse(overview)), *map(markup.paragraph, table.notes))
    titles = {"tokens": "Lengths", "load": "Requests over time"}
    if overview.edges:
        titles |= {"context": "Context as a session goes on", "turns": "Turns"}
    if any(name.endswith("_ms") for name in spreads):
        titles["times"] = "Latency and pauses"
    if "fan_out" in spreads:
        titles["fan_out"] = "Fan-out"
    sections = [section(title, chart(_FIGURES[kind](overview))) for kind, title in titles.items()]
    yield from (halves(*sections[at : at + 2]) for at in range(0, len(sections), 2))
