"""The page of several runs, each held against the first."""

from collections.abc import Iterator, Mapping, Sequence
from string import ascii_uppercase

import attrs

from dagreplay.analysis.comparison import Comparison, compare, warnings_of
from dagreplay.analysis.headlines import Change
from dagreplay.analysis.settings import changed_settings, setting_name, setting_value, what_was_run
from dagreplay.reporting import markup
from dagreplay.reporting.comparison_figures import agreement_panels
from dagreplay.reporting.markup import Tone, chart, in_pairs, section
from dagreplay.reporting.run_figures import RUN_FIGURES, latency_panels
from dagreplay.reporting.run_page import failures, run_verdict, timelines, was_ever_late
from dagreplay.reporting.server_figures import server_panels
from dagreplay.runs.run import Run
from dagreplay.support.display import Table

_MARK_TONES: dict[str, Tone] = {"better": "good", "worse": "bad"}
_RUNS_PLOTTED_APART = 6


def comparison_page(runs: Sequence[Run]) -> bytes:
    named = {_name(number): run for number, run in enumerate(runs)}
    comparisons = {name: compare(runs[0], run) for name, run in named.items() if name != "A"}
    others = f"{runs[1].folder} (B)" if len(runs) == 2 else f"{len(runs) - 1} other runs"
    return markup.page(f"{runs[0].folder} (A) against {others}", _parts(named, comparisons))


def _name(number: int) -> str:
    """As spreadsheets name their columns."""
    before, letter = divmod(number, len(ascii_uppercase))
    return (_name(before - 1) if before else "") + ascii_uppercase[letter]


def _parts(named: Mapping[str, Run], comparisons: Mapping[str, Comparison]) -> Iterator[str]:
    yield from (run_verdict(run, f"{name}: ") for name, run in named.items())
    yield from map(markup.paragraph, warnings_of(named))
    noise = "A change is unclear if it is within its noise, which is how far chance could move it."
    yield section("Metrics", markup.highlighted(_metrics(comparisons), _MARK_TONES), markup.paragraph(noise))
    yield section("What was run", _runs(named), _settings(named))
    for name, run in named.items():
        yield from failures(run, f"Failures in {name}")
    if latencies := latency_panels(named):
        yield section("Latency distributions", markup.panels(latencies))
    if views := server_panels(named):
        yield section("The server's view", markup.panels(views))
    is_small = len(named) <= _RUNS_PLOTTED_APART
    for name, comparison in comparisons.items():
        table = attrs.evolve(comparison.changes_by_request(), title="", notes=comparison.mismatches())
        plots = markup.panels(agreement_panels(comparison, name)) if is_small else ""
        yield section(f"Change in each request, {name} against A", table, plots)
        if outputs := comparison.output_tables():
            yield section("Outputs" + f", with {name} as B" * (name != "B"), *outputs)
    last = list(named)[-1]
    yield from timelines(named[last], f"Play timeline, in {last}")
    for kind, title in (
        (("load", "Load"), ("cache", "Cache reuse"), ("lateness", "Client lateness")) if is_small else ()
    ):
        shown = {name: run for name, run in named.items() if kind != "lateness" or was_ever_late(run)}
        yield from in_pairs([section(f"{title} in {n}", chart(RUN_FIGURES[kind](run))) for n, run in shown.items()])


def _metrics(comparisons: Mapping[str, Comparison]) -> Table:
    if len(comparisons) == 1:
        return comparisons["B"].headlines()

    def cell(change: Change) -> str:
        share, noise, mark = change.cells()
        return f"{change.b}\n{share}" + f" ±{noise}" * bool(change.noise) + f" {mark}" * bool(mark)

    by_metric = zip(*(comparison.changes.values() for comparison in comparisons.values()), strict=True)
    rows = [(row[0].a.label, str(row[0].a), *map(cell, row)) for row in by_metric if any(c.is_listed for c in row)]
    return Table(header=("", "A", *comparisons), rows=rows)


def _runs(named: Mapping[str, Run]) -> Table:
    facts = [{"folder": str(run.folder), **what_was_run(run)} for run in named.values()]
    return Table(header=("", *named), rows=[(key, *(each[key] for each in facts)) for key in facts[0]])


def _settings(named: Mapping[str, Run]) -> Table:
    rows = [
        (setting_name(key), *(setting_value(key, value) for value in values))
        for key, values in changed_settings(list(named.values())).items()
    ]
    return Table(title="Settings that differ" if rows else "", header=("", *named), rows=rows)
