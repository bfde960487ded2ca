"""`compare`: two runs joined by request, or a frozen replay and its recording."""

from collections.abc import Iterable, Mapping
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

import attrs
import polars as pl

from dagreplay.analysis import divergence
from dagreplay.analysis.divergence import Divergence
from dagreplay.analysis.gate import Gate, Rule, judged, parse_rules
from dagreplay.analysis.headlines import Change, MetricChange, changes, signed
from dagreplay.analysis.settings import changed_settings, setting_name, setting_value
from dagreplay.analysis.window import measured_records
from dagreplay.runs.layout import MANIFEST
from dagreplay.runs.results import RequestMetric
from dagreplay.runs.run import Run, RunLike, load_run
from dagreplay.runs.summary import METRIC_LABELS
from dagreplay.support.display import Displayable, Table, format_share
from dagreplay.traces.trace import load
from graphcore.errors import InputError
from graphcore.wording import option

if TYPE_CHECKING:
    from plotly.graph_objects import Figure

PAIRED_METRICS: tuple[RequestMetric, ...] = get_args(RequestMetric)
_RELATED_SHARE = 0.5
_LENGTHS_AGREE_SHARE = 0.9


@attrs.frozen(repr=False)
class Comparison(Displayable):
    """Changes are B against A."""

    runs: tuple[Run, ...]
    joined: pl.DataFrame | None
    """A row for each request that both runs have, with columns ending in _a and _b."""
    divergences: list[Divergence]
    rules: list[Rule] = attrs.Factory(list)

    @cached_property
    def changes(self) -> dict[str, Change]:
        return changes(*self.runs) if len(self.runs) == 2 else {}

    @property
    def metrics(self) -> dict[str, MetricChange]:
        return {key: change.to_dict() for key, change in self.changes.items()}

    @property
    def gate(self) -> Gate | None:
        """What became of the limits in `fail_if`."""
        return judged(self.rules, self.changes, *self.runs) if self.rules else None

    @property
    def exit_code(self) -> int:
        return int(bool((gate := self.gate) and not gate.passed))

    def headlines(self) -> Table:
        rows = [(c.a.label, str(c.a), str(c.b), *c.cells()) for c in self.changes.values() if c.is_listed]
        return Table(header=("", "A", "B", "change", "noise", ""), rows=rows)

    def relative_errors(self, metric: str) -> pl.Series:
        """(B - A) / A, for each request that has the metric in both."""
        assert self.joined is not None
        return (
            self.joined.filter(pl.col(f"{metric}_a") > 0)
            .select(pl.col(f"{metric}_b") / pl.col(f"{metric}_a") - 1)
            .to_series()
            .drop_nulls()
        )

    @property
    def errors(self) -> dict[RequestMetric, dict[str, Any]]:
        """For each metric, the distribution of its relative error over the requests."""
        found = {metric: self.relative_errors(metric) for metric in PAIRED_METRICS if self.joined is not None}
        return {
            metric: {
                "requests": len(errors),
                **{f"p{rank}": errors.quantile(rank / 100, "linear") for rank in (10, 50, 90)},
                **{f"absolute_p{rank}": errors.abs().quantile(rank / 100, "linear") for rank in (50, 90, 99)},
            }
            for metric, errors in found.items()
            if len(errors)
        }

    def plot(self) -> "Figure":
        from dagreplay.reporting.comparison_figures import agreement_figure

        if self.joined is None:
            raise InputError("A plot needs two runs. Pass both to compare.")
        return agreement_figure(self)

    def to_dict(self) -> dict[str, Any]:
        return {
            "runs": [str(run.folder) for run in self.runs],
            "joined_requests": None if self.joined is None else len(self.joined),
            "settings": {key: {"a": a, "b": b} for key, (a, b) in changed_settings(self.runs).items()},
            "metrics": self.metrics,
            "errors": self.errors,
            "gate": gate.to_dict() if (gate := self.gate) else None,
            "outputs": [item.to_dict() for item in self.divergences],
        }

    def tables(self) -> list[Table]:
        if self.joined is None:
            return self.output_tables()
        verdict = gate.tables() if (gate := self.gate) else []
        return [self.sides(), self.headlines(), self.changes_by_request(), *self.output_tables(), *verdict]

    def output_tables(self) -> list[Table]:
        return [table for item in self.divergences for table in item.tables()]

    def sides(self) -> Table:
        named = dict(zip("AB", self.runs, strict=True))
        sides = [
            (name, str(run.folder), run.manifest.server["description"], run.manifest.verdict)
            for name, run in named.items()
        ]
        notes = [
            f"{setting_name(key)}: {setting_value(key, a)} in A, {setting_value(key, b)} in B"
            for key, (a, b) in changed_settings(self.runs).items()
        ]
        return Table(rows=sides, notes=[*notes, *warnings_of(named), *self.mismatches()])

    def mismatches(self) -> list[str]:
        assert self.joined is not None
        notes = []
        if any(len(measured_records(run)) != len(self.joined) for run in self.runs):
            notes.append(f"Only {len(self.joined):,} requests were measured in both runs.")
        if len({str(run.manifest.targets) for run in self.runs if run.manifest.targets}) > 1:
            notes.append("The runs have different targets, so their goodput and attainment do not compare.")
        if changed := int((self.joined["status_a"] != self.joined["status_b"]).sum()):
            notes.append(f"{changed:,} requests ended with another status.")
        return notes

    def changes_by_request(self) -> Table:
        errors = [
            (
                METRIC_LABELS[metric],
                f"{e['requests']:,}",
                *(signed(e[p]) for p in ("p10", "p50", "p90")),
                *(format_share(e[f"absolute_p{p}"]) for p in (50, 90, 99)),
            )
            for metric, e in self.errors.items()
        ]
        header = ("", "requests", "p10", "p50", "p90", "size p50", "size p90", "size p99")
        return Table(title="Change in each request, B against A", header=header, rows=errors)


def warnings_of(runs: Mapping[str, Run]) -> list[str]:
    """All that the runs' own summaries warn of, each after the names of the runs that it applies to."""
    names: dict[str, list[str]] = {}
    for name, run in runs.items():
        for text in run_warnings(run):
            names.setdefault(text, []).append(name)
    return [f"{', '.join(found)}: {text}" for text, found in names.items()]


def run_warnings(run: Run) -> list[str]:
    return list(dict.fromkeys([*run.manifest.cautions, *run.summary.advice(), *run.manifest.notes]))


def compare(first: RunLike, second: RunLike | None = None, *, fail_if: str | Iterable[str] = ()) -> Comparison:
    """Compare two runs of one trace, of either mode.

    `fail_if` has limits such as "ttft_ms.p90>10%". If the second run breaks one, the result's `exit_code` is 1.

    Given one frozen replay, or its journal or branch log and then the replay, hold its outputs against the recording.
    """
    if (
        second is not None
        and not isinstance(first, Run)
        and Path(first).exists()
        and not Path(first, MANIFEST).exists()
    ):
        _check_inputs_against(Path(first), second := load_run(second))
        first, second = second, None
    if second is None:
        if fail_if:
            raise InputError(f"{option('fail_if')} holds a run against a baseline. Name two run folders.")
        run = load_run(first)
        if not run.manifest.private:
            raise InputError(
                f"{run.folder} is not a live replay of frozen inputs, so it has no outputs. Name a second run."
            )
        return Comparison((run,), None, [divergence.against_recording(run, "replayed")])
    runs = load_run(first), load_run(second)
    rules, joined = parse_rules(fail_if, runs[0]), _joined(*runs)
    outputs = [
        divergence.against_recording(run, name) for name, run in zip("AB", runs, strict=True) if run.manifest.private
    ]
    return Comparison(runs, joined, [divergence.between(*runs), *outputs] if len(outputs) == 2 else outputs, rules)


def _check_inputs_against(recording: Path, run: Run) -> None:
    recorded = load(recording, skip_unreplayable=True).graph.recorded
    if not recorded:
        raise InputError(f"{recording} is not a run folder, a journal or a branch log. Name one of those.")
    sent = run.outputs.select("request_id", "input_sha256").rows()
    keys = {branch: frozen.key for branch, frozen in run.graph.frozen_inputs.items()}
    divergence.require_same_inputs(
        [i for i, digest in sent if keys[i] not in recorded or recorded[keys[i]].digest != digest]
    )


def _joined(first: Run, second: Run) -> pl.DataFrame:
    columns = ("status", "input_length", "output_length", "start_s", *PAIRED_METRICS)
    a, b = (
        measured_records(run).select(
            "request_id", "play_id", *(pl.col(name).alias(f"{name}_{side}") for name in columns)
        )
        for side, run in (("a", first), ("b", second))
    )
    joined = a.join(b.drop("play_id"), on="request_id", maintain_order="left")
    if empty := [run for run in (first, second) if run.records.is_empty()]:
        raise InputError(f"{empty[0].folder} has no records: it was stopped before any request ended. Run it again.")
    if first.manifest.trace_digest == second.manifest.trace_digest:
        return joined
    shared = joined
    if any(run.manifest.replay.steady for run in (first, second)):  # Two windows need not hold the same requests.
        a, b = (_graph_lengths(run, side) for side, run in (("a", first), ("b", second)))
        shared = a.join(b, on="request_id")
    unrelated = f"{first.folder} and {second.folder} are runs of unrelated traces"
    remedy = "Compare two runs of one trace."
    if len(shared) <= _RELATED_SHARE * min(len(a), len(b)):
        raise InputError(f"{unrelated}: they have {len(shared):,} request ids in common. {remedy}")
    if not _lengths_agree(shared):
        raise InputError(f"{unrelated}: requests with the same id have other lengths. {remedy}")
    return joined


def _graph_lengths(run: Run, side: str) -> pl.DataFrame:
    rows = [(request.id, request.input_length, request.output_length) for request in run.graph.requests]
    return pl.DataFrame(rows, ["request_id", f"input_length_{side}", f"output_length_{side}"], orient="row")


def _lengths_agree(joined: pl.DataFrame) -> bool:
    """Up to one factor and its rounding, which is all that --token-scale can do to them."""
    known = joined.drop_nulls(["input_length_a", "input_length_b"])
    if known.is_empty():
        return True
    scale = float(known["input_length_b"].sum()) / float(known["input_length_a"].sum())
    close = [
        (pl.col(f"{name}_b") - pl.col(f"{name}_a") * scale).abs() <= 1 + scale + 0.02 * pl.col(f"{name}_b")
        for name in ("input_length", "output_length")
    ]
    return bool(known.select(pl.all_horizontal(close).mean()).item() >= _LENGTHS_AGREE_SHARE)
