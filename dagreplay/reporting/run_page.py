"""The page of one run."""

from collections.abc import Iterator

import attrs
import polars as pl

from dagreplay.analysis.comparison import compare, run_warnings
from dagreplay.analysis.explanation import time_spent
from dagreplay.analysis.headlines import headlines
from dagreplay.analysis.settings import what_was_run
from dagreplay.analysis.window import measured_records
from dagreplay.reporting import markup
from dagreplay.reporting.markup import Tone, chart, in_pairs, section
from dagreplay.reporting.run_figures import FAILED, RUN_FIGURES, latency_panels, play_in_words, play_outcomes
from dagreplay.reporting.timeline import REQUESTS_DRAWN, timeline_figure
from dagreplay.runs.run import Run
from dagreplay.runs.server_view import view_table
from dagreplay.runs.summary import AT_LEAST, format_statistic
from dagreplay.support.display import Table, format_duration, format_number, format_share
from graphcore.wording import counted

_TONES: dict[str, Tone] = {"ok": "good", "cut_off": "mixed", "stalled": "mixed"}
_PLAYS_OF_A_KIND, _REQUESTS_OF_A_KIND = 8, 2 * REQUESTS_DRAWN
_WIDEST_PLAYS = 3
_CAUSES_LISTED = 10
_CAUSE_CHARS = 300


def run_verdict(run: Run, prefix: str = "") -> str:
    return markup.verdict(prefix + run.manifest.verdict, _TONES.get(run.manifest.outcome, "bad"))


def run_page(run: Run) -> bytes:
    return markup.page(run.summary.title, _parts(run))


def _parts(run: Run) -> Iterator[str]:
    yield run_verdict(run)
    yield from map(markup.paragraph, run_warnings(run))
    yield _cards(run)
    yield section("What was run", markup.facts(what_was_run(run)))
    yield from failures(run, "Failures")
    yield from timelines(run, "Play timeline")
    time_went, facts = time_spent(run), run.summary.facts()
    facts = attrs.evolve(facts, rows=[row for row in facts.rows if row[0] != "server"])
    server_view = [view_table(run.server_view)] if run.server_view else []
    yield from in_pairs(
        [
            section("Summary", facts, run.summary.spreads(), *server_view),
            section(time_went.parts.title, attrs.evolve(time_went.parts, title=""), time_went.slowest_plays),
        ]
    )
    if run.manifest.private:
        yield section("Outputs", *compare(run).tables())
    if latencies := latency_panels({"": run}):
        yield section("Latency distributions", markup.panels(latencies))
    titles = {"load": "Load", "cache": "Cache reuse", "plays": "Plays"}
    if was_ever_late(run):
        titles["lateness"] = "Client lateness"
    if run.server_load["kv_used"].count():
        titles["replicas"] = "Replicas"
    yield from in_pairs([section(title, chart(RUN_FIGURES[kind](run))) for kind, title in titles.items()])


def _cards(run: Run) -> str:
    measured, is_steady = run.metrics, run.manifest.replay.steady
    rates = measured["all_lanes_busy"] or measured  # The thin tail of the drain understates throughput.
    rate = AT_LEAST * measured["output_rate_is_lower_bound"] + format_number(rates["output_tokens_per_s"])
    return markup.cards(
        {
            "requests ok" + ", measured" * is_steady: str(headlines(run)["ok"]),
            "window" if is_steady else "duration": format_duration(measured["duration_s"]),
            "output tokens/s" + ", lanes busy" * (rates is not measured): rate,
            "TTFT p50": format_statistic(measured["ttft_ms"], "p50"),
            "ITL p50": format_statistic(measured["itl_ms"], "p50"),
            "cache reuse": format_share(measured["cache_reuse"]),
            "lateness p99": format_statistic(measured["lateness_ms"], "p99"),
            **({"attainment": format_share(judged["attainment"])} if (judged := measured["targets"]) else {}),
        }
    )


def was_ever_late(run: Run) -> bool:
    return bool((lateness := run.metrics["lateness_ms"]) and lateness["max"])


def failures(run: Run, title: str) -> Iterator[str]:
    """By cause. Errors that differ only in their numbers are one cause, unless it is the HTTP status that differs."""
    failed = run.records.filter(FAILED).sort("end_s", nulls_last=True).with_columns(pl.col("error").fill_null(""))
    causes = failed.group_by(
        "status", "http_status", pl.col("error").str.replace_all(r"\d[\d,.]*", "").alias("cause"), maintain_order=True
    ).agg(pl.len(), pl.col("error", "request_id", "end_s").first())
    rows = [
        (
            row["error"][:_CAUSE_CHARS] or row["status"],
            f"{row['len']:,}",
            format_duration(row["end_s"]),
            row["request_id"],
        )
        for row in causes.sort("len", descending=True, maintain_order=True).head(_CAUSES_LISTED).to_dicts()
    ]
    if rows:
        more = [f"records.jsonl has {counted(len(causes) - len(rows), 'more cause')}."] * (len(causes) > len(rows))
        yield section(title, Table(header=("cause", "requests", "first at", "first request"), rows=rows, notes=more))


def timelines(run: Run, title: str) -> Iterator[str]:
    began = play_outcomes(run)
    plays = began.join(measured_records(run), on="play_id", how="semi", maintain_order="left")
    widest = plays.filter(pl.col("sessions") > 1).sort("sessions", descending=True, maintain_order=True)
    kinds = {
        "With failures": began.filter(pl.col("failed") > 0).sort("end_s"),
        "Slowest": plays,
        "Most sessions": widest.head(_WIDEST_PLAYS),
    }
    drawn = pl.col("requests").clip(upper_bound=REQUESTS_DRAWN)
    groups, taken = {}, set[str]()
    for heading, ranked in kinds.items():
        first = ranked.head(_PLAYS_OF_A_KIND).filter(drawn.cum_sum() <= _REQUESTS_OF_A_KIND)
        chosen = [play for play in first.to_dicts() if play["play_id"] not in taken]
        taken |= {play["play_id"] for play in chosen}
        groups[heading] = {f"{p['play_id']}: {play_in_words(p)}": timeline_figure(run, p["play_id"]) for p in chosen}
    if taken:
        hint = "Point at a request to see its delay, times and any error. Drag to zoom, and double-click to go back."
        yield section(title, markup.paragraph(hint), markup.chart_with_picker(groups))
