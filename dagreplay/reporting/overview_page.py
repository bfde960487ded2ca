"""The figures and the page of `inspect`."""

from collections.abc import Callable, Iterator
from datetime import UTC, datetime

import attrs
import numpy as np
import plotly.graph_objects as go
import polars as pl

from dagreplay.analysis.overview import SPREAD_LABELS, Overview
from dagreplay.analysis.settings import date_in_words, options_in_words, sources_in_words
from dagreplay.reporting import markup
from dagreplay.reporting.charts import (
    BLUE,
    GREY,
    ORANGE,
    PALETTE,
    SHARE_AXIS,
    count_axis,
    distribution,
    figure,
    hover,
    time_axis,
    time_unit,
    whole_axis,
)
from dagreplay.reporting.markup import chart, in_pairs, section
from dagreplay.support.display import format_duration, format_ms, format_number, format_share
from dagreplay.support.version import VERSION
from dagreplay.traces.trace import Trace
from graphcore.errors import require_choice
from graphcore.wording import counted

_POINTS = 200
_TIME_BINS = 120


def _curves(overview: Overview, names: list[str], unit: str | None = None) -> go.Figure:
    """Cumulative curves of those that the trace has: of times, or of counts of `unit`."""
    made = figure(showlegend=True, yaxis={"title": "share at or below", **SHARE_AXIS})
    samples = {name: values for name in names if (values := overview.workload.samples.get(name)) is not None}
    # A logarithmic axis has no 0, so counts start at 1.
    series = [pl.Series(np.maximum(values, 1) if unit else values, dtype=pl.Float64) for values in samples.values()]
    for name, column, color in zip(samples, series, PALETTE, strict=False):
        show = (lambda count: counted(round(count), unit)) if unit else format_ms
        made.add_trace(distribution(column, SPREAD_LABELS[name], color, show))
    known = pl.concat(series or [pl.Series([0.0])])
    return made.update_xaxes(count_axis(f"{unit}s", *np.quantile(known, [0, 1])) if unit else time_axis("time", known))


def _tokens(overview: Overview) -> go.Figure:
    return _curves(overview, ["prompt_tokens", "new_prompt_tokens", "output_tokens"], "token")


def _times(overview: Overview) -> go.Figure:
    return _curves(overview, [name for name in SPREAD_LABELS if name.endswith("_ms")])


def _turns(overview: Overview) -> go.Figure:
    return _curves(overview, ["turns_per_session", "requests_per_play"], "request")


def _fan_out(overview: Overview) -> go.Figure:
    children, requests = np.unique(overview.workload.samples.get("fan_out", []), return_counts=True)
    made = figure(
        xaxis={"title": "children spawned by one request", "type": "category"},
        yaxis=whole_axis("requests", requests.max(initial=0)),
    )
    texts = (
        f"{counted(n, 'request')} with a fan-out of {size:,.0f}" for size, n in zip(children, requests, strict=True)
    )
    return made.add_bar(x=children.astype(int), y=requests, marker_color=BLUE, **hover(texts))


def _context(overview: Overview) -> go.Figure:
    turn, prompts = overview.workload.turn, overview.workload.samples["prompt_tokens"]
    width = -(-int(turn.max()) // _POINTS)
    frame = pl.DataFrame({"turn": (turn - 1) // width * width + 1, "prompt": prompts})
    shares = {"p50": (0.5, BLUE), "p90": (0.9, ORANGE)}
    quantiles = {name: pl.col("prompt").quantile(share, "linear") for name, (share, _) in shares.items()}
    by_turn = frame.group_by("turn").agg(pl.len(), **quantiles).sort("turn")
    made = figure(
        xaxis=whole_axis("turn of a session", turn.max()), yaxis={"title": "prompt tokens", "rangemode": "tozero"}
    )
    for name, (_, color) in shares.items():
        made.add_scatter(
            x=by_turn["turn"].to_numpy(),
            y=by_turn[name].to_numpy(),
            customdata=by_turn["len"].to_numpy(),
            name=name,
            line_color=color,
            hovertemplate=name + " at turn %{x}: %{y:,.0f} tokens<br>over %{customdata:,} requests<extra></extra>",
        )
    return made


def _reuse(overview: Overview) -> go.Figure:
    curve = overview.workload.reuse
    sizes = np.geomspace(max(1, curve.tokens_for(0.01) / 2), max(2, 2 * curve.largest_useful_tokens), _POINTS)
    made = figure(xaxis=count_axis("cache size (tokens)", sizes[0], sizes[-1]), yaxis={"title": "reuse", **SHARE_AXIS})
    made.add_scatter(
        x=sizes, y=curve.at(sizes), name="", line_color=BLUE, hovertemplate="%{y:.1%} with %{x:,.0f} tokens"
    )
    return made.add_hline(overview.ideal_cache_reuse, line={"color": GREY, "dash": "dot", "width": 1})


def _load(overview: Overview) -> go.Figure:
    start_s = overview.workload.start_s
    unit, unit_s = time_unit(span_s := float(start_s.max()))
    counts, edges = np.histogram(start_s / unit_s, _TIME_BINS, (0, (span_s or 1) / unit_s))
    made = figure(
        xaxis_title=unit, yaxis=whole_axis(f"requests in {format_duration(edges[1] * unit_s)}", counts.max()), bargap=0
    )
    texts = (f"{counted(n, 'request')} at {format_duration(at * unit_s)}" for n, at in zip(counts, edges, strict=False))
    return made.add_bar(x=(edges[:-1] + edges[1:]) / 2, y=counts, marker_color=BLUE, **hover(texts))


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


def overview_page(overview: Overview, trace: Trace) -> bytes:
    title = f"{', '.join(overview.formats) or 'A trace'}: {counted(overview.plays, 'play')}"
    return markup.page(title, _parts(overview, trace))


def _parts(overview: Overview, trace: Trace) -> Iterator[str]:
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
    read = {
        "trace": sources_in_words([attrs.asdict(source) for source in trace.sources]),
        "date": f"{date_in_words(datetime.now(UTC))}, with dagreplay {VERSION}",
        "options": options_in_words({**trace.options(), "lanes": overview.lanes}),
    }
    yield section("What was read", markup.facts(read), markup.paragraph("Nothing was replayed, live or simulated."))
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
    yield from in_pairs([section(title, chart(_FIGURES[kind](overview))) for kind, title in titles.items()])
