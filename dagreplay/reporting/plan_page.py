"""The page of a plan, and its figure."""

from collections.abc import Iterator, Sequence
from datetime import datetime
from itertools import cycle

import attrs
import plotly.graph_objects as go

from dagreplay.analysis.settings import date_in_words, options_in_words, sources_in_words
from dagreplay.planning.plan_folder import Tried
from dagreplay.planning.result import Plan
from dagreplay.reporting import markup
from dagreplay.reporting.charts import PALETTE, figure, hover, label, note
from dagreplay.reporting.markup import section
from dagreplay.support.display import Table, format_number, format_share


def frontier(tried: Sequence[Tried]) -> list[Tried]:
    """Those that no other beats both in speed for each user and in throughput for each GPU, slowest first.

    Only those that meet the targets count, since a cluster whose prompts are stuck streams its few replies very fast.
    """
    kept: list[Tried] = []
    good = (one for one in tried if one.figures.meets_targets)
    for one in sorted(good, key=lambda one: (one.figures.user_tokens_per_s, one.output_tokens_per_gpu_s))[::-1]:
        if not kept or one.output_tokens_per_gpu_s > kept[-1].output_tokens_per_gpu_s:
            kept.append(one)
    return kept[::-1]


def frontier_figure(plan: Plan) -> go.Figure:
    """Hollow points miss the targets, and the numbered ones are the plan's choices."""
    chart = figure(460, showlegend=True)
    chart.update_xaxes(title="tokens/s for each user (median)", rangemode="tozero")
    chart.update_yaxes(title="output tokens/s for each GPU", rangemode="tozero")
    by_gpu: dict[str, list[Tried]] = {}
    for one in plan.manifest.tried:
        if one.figures.user_tokens_per_s:
            by_gpu.setdefault(one.gpu, []).append(one)
    for (gpu, tried), color in zip(by_gpu.items(), cycle(PALETTE)):
        group = {"legendgroup": label(gpu), "line_color": color}
        symbols = ["circle" if one.figures.meets_targets else "circle-open" for one in tried]
        chart.add_scatter(
            **_places(tried),
            **group,
            **hover(map(_described, tried)),
            name=label(gpu),
            mode="markers",
            marker={"size": 7, "symbol": symbols, "opacity": 0.6},
        )
        chart.add_scatter(
            **_places(frontier(tried)), **group, name=f"{label(gpu)} frontier", mode="lines", hoverinfo="skip"
        )
        chosen = [(number, choice) for number, choice in enumerate(plan.choices, 1) if choice.gpu == gpu]
        chosen.reverse()  # The best is drawn last, on top.
        chart.add_scatter(
            x=[choice.figures.user_tokens_per_s for _, choice in chosen],
            y=[(choice.figures.output_tokens_per_s or 0) / choice.gpus for _, choice in chosen],
            text=[str(number) for number, _ in chosen],
            **group,
            mode="markers+text",
            marker_size=18,
            textfont_color="white",
            showlegend=False,
            hoverinfo="skip",
        )
    return chart


def _places(tried: Sequence[Tried]) -> dict[str, list[float | None]]:
    return {"x": [one.figures.user_tokens_per_s for one in tried], "y": [one.output_tokens_per_gpu_s for one in tried]}


def _described(one: Tried) -> str:
    extras = [one.router, one.host_gb and f"{one.host_gb:,.0f} GB of host memory"]
    what = ", ".join([f"{one.gpus:,} {one.gpu} as {one.layout}", *map(str, filter(None, extras))])
    return f"{note(what)}<br>{format_share(one.figures.attainment)} met, in {_evidence(one)}"


def _evidence(one: Tried) -> str:
    if not one.is_screening:
        return f"{one.figures.windows} windows"
    return "screening" + f" at 1/{one.load_divisor} of the load" * (one.load_divisor > 1)


def plan_page(plan: Plan) -> bytes:
    return markup.page(f"Plan in {plan.folder}", _parts(plan))


def _parts(plan: Plan) -> Iterator[str]:
    warnings = plan.warnings()
    tone: markup.Tone = "bad" if not plan.choices else "mixed" if warnings else "good"
    yield markup.verdict("\n".join([plan.verdict(), *warnings]), tone)
    yield markup.paragraph(plan.subject())
    if plan.choices:
        yield _titled(plan.choices_table())
    if plan.manifest.tried:
        legend = (
            "Each point is a layout at one size. Hollow ones miss the targets, and the numbered ones are listed above."
        )
        yield section("Throughput against speed", markup.chart(frontier_figure(plan)), markup.paragraph(legend))
    if plan.choices:
        yield from map(_titled, [plan.service_table(), plan.uncertainty_table(), *plan.deployment_tables()])
    yield section("What was run", markup.facts(_what_was_run(plan)))
    if plan.manifest.tried or plan.manifest.ruled_out:
        yield section("Everything tried", markup.highlighted(_tried_table(plan), {"meets": "good", "misses": "bad"}))


def _what_was_run(plan: Plan) -> dict[str, str]:
    manifest = plan.manifest
    return {
        "plan": f"simulated, with dagreplay {manifest.dagreplay_version} and {manifest.model['library']}",
        "date": date_in_words(datetime.fromisoformat(manifest.started_at)),
        "trace": sources_in_words(manifest.sources),
        "options": options_in_words(manifest.options),
        "prices": ", ".join(f"{gpu} {price:g} an hour" for gpu, price in manifest.gpu_price.items()) or "none",
    }


def _titled(table: Table) -> str:
    return section(table.title, attrs.evolve(table, title=""))


def _tried_table(plan: Plan) -> Table:
    rows = [
        (
            f"{one.gpus:,} {one.gpu}",
            one.layout,
            one.router or "-",
            f"{one.host_gb:,.0f} GB" if one.host_gb else "-",
            format_number(one.figures.user_tokens_per_s),
            format_number(one.output_tokens_per_gpu_s),
            format_share(one.figures.cache_reuse),
            format_share(one.figures.attainment),
            _evidence(one),
            "meets" if one.figures.meets_targets else "misses",
        )
        for one in plan.manifest.tried
    ]
    header = ("GPUs", "layout", "router", "host memory", "tok/s/user", "tok/s/GPU", "reuse", "met", "in", "")
    return Table(header=header, rows=rows, notes=plan.manifest.ruled_out)
