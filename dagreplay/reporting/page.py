"""`report`: one offline HTML page for a run, a comparison or a sweep."""

from collections.abc import Iterator
from pathlib import Path

import attrs
import polars as pl

from dagreplay.analysis.comparison import Comparison, compare
from dagreplay.analysis.explanation import time_spent
from dagreplay.capacity.sweep_result import Sweep, load_sweep
from dagreplay.reporting import markup
from dagreplay.reporting.comparison_figures import agreement_figure
from dagreplay.reporting.markup import chart, halves, section
from dagreplay.reporting.run_figures import RUN_FIGURES, latency_figure, slowest_plays
from dagreplay.reporting.sweep_figures import sweep_figure
from dagreplay.reporting.timeline import timeline_figure
from dagreplay.runs.run import Run, RunLike, load_run
from dagreplay.runs.summary import AT_LEAST, format_statistic
from dagreplay.support.basics import PathLike
from dagreplay.support.display import format_duration, format_number, format_share
from dagreplay.support.output import replacing
from dagreplay.support.ownership import COMPARISON, REPORT, is_report, kind_of, require_replaceable
from dagreplay.traces.detection import require_no_trace
from graphcore.errors import InputError
from graphcore.wording import counted

_TIMELINES_OF_EACH_KIND = 3


def report(
    subject: RunLike | Sweep, other: RunLike | None = None, *, out: PathLike | None = None, overwrite: bool = False
) -> Path:
    """Write one self-contained page for a run, a sweep, or a run against `other`.

    By default it goes into the folder that it describes. It replaces an earlier report, and nothing else unasked.
    """
    runs: tuple[Run, ...] = ()
    if isinstance(subject, Sweep) or (not isinstance(subject, Run) and kind_of(Path(subject)) == "sweep"):
        if other is not None:
            raise InputError("A sweep cannot be compared with a run. Name two runs, or the sweep alone.")
        sweep = subject if isinstance(subject, Sweep) else load_sweep(subject)
        path, content = sweep.folder / REPORT, markup.page(f"Sweep in {sweep.folder}", _sweep_parts(sweep))
    elif other is None:
        runs = (run := load_run(subject),)
        path, content = run.folder / REPORT, markup.page(run.summary.title, _run_parts(run))
    else:
        comparison = compare(load_run(subject), other)
        first, second = runs = comparison.runs
        path = second.folder / COMPARISON
        content = markup.page(f"{first.folder} (A) against {second.folder} (B)", _comparison_parts(comparison))
    path = path if out is None else Path(out)
    require_replaceable(
        path, overwrite=overwrite or is_report(path), inputs=[f for run in runs for f in run.source_files]
    )
    require_no_trace(path)
    with replacing(path, private=any(run.manifest.private for run in runs)) as file:
        file.write(content)
    return path


def _verdict(run: Run, prefix: str = "") -> str:
    tone = {"ok": "good", "cut_off": "mixed", "stalled": "mixed"}.get(run.manifest.outcome, "bad")
    return markup.verdict(prefix + run.manifest.verdict, tone)


def _run_parts(run: Run) -> Iterator[str]:
    measured = run.metrics
    rates = measured["all_lanes_busy"] or measured  # The thin tail of the drain understates throughput.
    yield _verdict(run)
    yield from map(
        markup.paragraph, dict.fromkeys([*run.manifest.cautions, *run.summary.advice(), *run.manifest.notes])
    )
    yield markup.cards(
        {
            "requests ok": f"{run.counts['ok']:,}",
            "duration": format_duration(measured["duration_s"]),
            "output tokens/s" + ", lanes busy" * (rates is not measured): AT_LEAST
            * measured["output_rate_is_lower_bound"]
            + format_number(rates["output_tokens_per_s"]),
            "TTFT p50": format_statistic(measured["ttft_ms"], "p50"),
            "ITL p50": format_statistic(measured["itl_ms"], "p50"),
            "cache reuse": format_share(measured["cache_reuse"]),
            "lateness p99": format_statistic(measured["lateness_ms"], "p99"),
        }
    )
    yield from _timelines(run, "Play timeline")
    time_went = time_spent(run)
    yield halves(
        section("Summary", run.summary.facts(), run.summary.spreads()),
        section(time_went.parts.title, attrs.evolve(time_went.parts, title=""), time_went.slowest_plays),
    )
    if run.manifest.private:
        yield section("Outputs", *compare(run).tables())
    yield section("Latency distributions", chart(RUN_FIGURES["latency"](run)))
    titles = {"load": "Load", "cache": "Cache reuse", "plays": "Plays"}
    if _was_ever_late(run):
        titles["lateness"] = "Client lateness"
    if not run.replicas.is_empty():
        titles["replicas"] = "Replicas"
    sections = [section(title, chart(RUN_FIGURES[kind](run))) for kind, title in titles.items()]
    yield from (halves(*sections[at : at + 2]) for at in range(0, len(sections), 2))


def _timelines(run: Run, title: str) -> Iterator[str]:
    plays = slowest_plays(run).drop_nulls(["start_s", "end_s"])
    widest = plays.sort("sessions", descending=True, maintain_order=True)
    chosen = pl.concat([frame.head(_TIMELINES_OF_EACH_KIND) for frame in (widest, plays)]).unique(
        "play_id", maintain_order=True
    )
    figures = {
        f"{row['play_id']}: {format_duration(row['end_s'] - row['start_s'])}, {counted(row['requests'], 'request')} in "
        f"{counted(row['sessions'], 'session')}": timeline_figure(run, row["play_id"])
        for row in chosen.iter_rows(named=True)
    }
    if figures:
        hint = markup.paragraph("The plays with the most sessions, and the slowest. Drag to zoom.")
        yield section(title, hint, chart(figures))


def _comparison_parts(comparison: Comparison) -> Iterator[str]:
    named = dict(zip("AB", comparison.runs, strict=True))
    yield from (_verdict(run, f"{name}: ") for name, run in named.items())
    servers = comparison.sides(with_verdicts=False)
    yield halves(
        section("Metrics", comparison.headlines()), section("The two runs", servers, comparison.changes_by_request())
    )
    if outputs := comparison.output_tables():
        yield section("Outputs", *outputs)
    yield section("Request by request", chart(agreement_figure(comparison)))
    yield section("Latency distributions", chart(latency_figure(named)))
    yield from _timelines(named["B"], "Play timeline, in B")
    for kind, title in (("load", "Load"), ("cache", "Cache reuse")):
        yield halves(*(section(f"{title} in {name}", chart(RUN_FIGURES[kind](run))) for name, run in named.items()))
    late = {name: RUN_FIGURES["lateness"](run) for name, run in named.items() if _was_ever_late(run)}
    yield halves(*(section(f"Client lateness in {name}", chart(figure)) for name, figure in late.items()))


def _was_ever_late(run: Run) -> bool:
    return bool((lateness := run.metrics["lateness_ms"]) and lateness["max"])


def _sweep_parts(sweep: Sweep) -> Iterator[str]:
    if answers := sweep.answers:
        tone = "good" if any(a.value for a in answers) and all(a.settled for a in answers) else "mixed"
        yield markup.verdict("\n".join(answer.text for answer in answers), tone)
    yield markup.paragraph(f"Base server: {sweep.manifest.server['description']}.")
    yield section("Metrics, while all lanes were busy", chart(sweep_figure(sweep)))
    yield section("Points", attrs.evolve(sweep.points_table(), title=""))
