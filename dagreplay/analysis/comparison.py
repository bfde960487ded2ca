"""`compare`: two runs joined by request, or a frozen replay and its recording."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

import attrs
import polars as pl

from dagreplay.analysis import divergence
from dagreplay.analysis.divergence import Divergence
from dagreplay.analysis.headlines import MetricChange, change_rows, metric_changes, signed
from dagreplay.runs.layout import MANIFEST
from dagreplay.runs.results import RequestMetric
from dagreplay.runs.run import Run, RunLike, load_run
from dagreplay.runs.summary import METRIC_LABELS
from dagreplay.support.display import Displayable, Table, format_share
from dagreplay.traces.reading import ReadOptions
from dagreplay.traces.trace import load
from graphcore.errors import InputError
from graphcore.transforms import TraceOptions

if TYPE_CHECKING:
    from plotly.graph_objects import Figure

PAIRED_METRICS: tuple[RequestMetric, ...] = get_args(RequestMetric)
_NOT_SETTINGS = {"description", "endpoints", "salt", "transforms"}
_TRACE_SETTINGS = {*attrs.fields_dict(TraceOptions), *attrs.fields_dict(ReadOptions)}
_RELATED_SHARE = 0.5
_LENGTHS_AGREE_SHARE = 0.9


@attrs.frozen(repr=False)
class Comparison(Displayable):
    """Changes are B against A."""

    runs: tuple[Run, ...]
    joined: pl.DataFrame | None
    """A row for each request that both runs have, with columns ending in _a and _b."""
    divergences: list[Divergence]

    @property
    def metrics(self) -> dict[str, MetricChange]:
        return metric_changes(*self.runs) if len(self.runs) == 2 else {}

    def headlines(self) -> Table:
        return Table(header=("", "A", "B", "change"), rows=list(change_rows(*self.runs)))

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
            "settings": {key: {"a": a, "b": b} for key, a, b in self._changed_settings()},
            "metrics": self.metrics,
            "errors": self.errors,
            "outputs": [item.to_dict() for item in self.divergences],
        }

    def tables(self) -> list[Table]:
        if self.joined is None:
            return self.output_tables()
        return [self.sides(), self.headlines(), self.changes_by_request(), *self.output_tables()]

    def output_tables(self) -> list[Table]:
        return [table for item in self.divergences for table in item.tables()]

    def sides(self, *, with_verdicts: bool = True) -> Table:
        assert self.joined is not None
        sides = [
            (name, str(run.folder), run.manifest.server["description"], *[run.manifest.verdict] * with_verdicts)
            for name, run in zip("AB", self.runs, strict=True)
        ]
        notes = [f"{key}: {a} in A, {b} in B" for key, a, b in self._changed_settings()]
        notes += [
            f"{name}: {text}" for name, run in zip("AB", self.runs, strict=True) for text in run.manifest.cautions
        ]
        if any(run.counts["requests"] != len(self.joined) for run in self.runs):
            notes.append(f"Only {len(self.joined):,} requests are in both runs.")
        if changed := int((self.joined["status_a"] != self.joined["status_b"]).sum()):
            notes.append(f"{changed:,} requests ended with another status.")
        return Table(rows=sides, notes=notes)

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

    def _changed_settings(self) -> Iterator[tuple[str, object, object]]:
        # Equal graphs had the same effective trace options, even if one run got them from a converted file.
        same_trace = len({run.manifest.trace_digest for run in self.runs}) == 1

        def flat(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, object]]:
            for key, value in table.items():
                if key in ("step", "client", "fitted"):
                    yield from flat(value, f"{key}.")
                elif key not in _NOT_SETTINGS and not (same_trace and key in _TRACE_SETTINGS):
                    yield prefix + key, value

        first, second = (
            dict(flat(run.manifest.options)) | {f"server {key}": value for key, value in flat(run.manifest.server)}
            for run in (self.runs[0], self.runs[-1])
        )
        return ((key, value, second[key]) for key, value in first.items() if second.get(key, value) != value)


def compare(first: RunLike, second: RunLike | None = None) -> Comparison:
    """Compare two runs of one trace, of either mode.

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
        run = load_run(first)
        if not run.manifest.private:
            raise InputError(
                f"{run.folder} is not a live replay of frozen inputs, so it has no outputs. Name a second run."
            )
        return Comparison((run,), None, [divergence.against_recording(run, "replayed")])
    runs = load_run(first), load_run(second)
    joined = _joined(*runs)
    outputs = [
        divergence.against_recording(run, name) for name, run in zip("AB", runs, strict=True) if run.manifest.private
    ]
    return Comparison(runs, joined, [divergence.between(*runs), *outputs] if len(outputs) == 2 else outputs)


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
        run.records.select("request_id", "play_id", *(pl.col(name).alias(f"{name}_{side}") for name in columns))
        for side, run in (("a", first), ("b", second))
    )
    joined = a.join(b.drop("play_id"), on="request_id", maintain_order="left")
    if empty := [run for run in (first, second) if run.records.is_empty()]:
        raise InputError(f"{empty[0].folder} has no records: it was stopped before any request ended. Run it again.")
    unrelated = f"{first.folder} and {second.folder} are runs of unrelated traces"
    remedy = "Compare two runs of one trace."
    if len(joined) <= _RELATED_SHARE * min(len(a), len(b)):
        raise InputError(f"{unrelated}: they have {len(joined):,} request ids in common. {remedy}")
    if first.manifest.trace_digest != second.manifest.trace_digest and not _lengths_agree(joined):
        raise InputError(f"{unrelated}: requests with the same id have other lengths. {remedy}")
    return joined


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
