"""Holds the outputs of a frozen replay against the recording, or against another replay."""

from typing import Any

import attrs
import polars as pl

from dagreplay.runs.run import Run
from dagreplay.support.display import Table
from graphcore.errors import InputError
from graphcore.tree_builder import common_length
from graphcore.wording import counted
from live.outputs import with_canonical_arguments

_CHARS_BEFORE, _CHARS_AFTER = 60, 180
_ROWS_SHOWN = 40
_DIVERGENCES_SHOWN = 10


@attrs.frozen
class Divergence:
    sides: tuple[str, str]
    branches: pl.DataFrame
    """A row for each frozen request, in order of start: `expected`, `output` and the `verdict` on them."""
    model_changes: list[tuple[str, str]]

    def first_in_each_play(self) -> pl.DataFrame:
        return self.branches.filter(verdict="different").unique("play_id", keep="first", maintain_order=True)

    def to_dict(self) -> dict[str, Any]:
        return {
            "sides": self.sides,
            "verdicts": dict(self.branches.select("request_id", "verdict").rows()),
            "first_divergences": self.first_in_each_play()
            .select("play_id", "request_id", "expected", "output")
            .to_dicts(),
            "model_changes": self.model_changes,
        }

    def tables(self) -> list[Table]:
        tally = self.branches["verdict"].value_counts().sort("verdict")
        title = f"Outputs, {self.sides[0]} against {self.sides[1]}: " + ", ".join(
            f"{n:,} {name}" for name, n in tally.rows()
        )
        shown = (
            self.branches if len(self.branches) <= _ROWS_SHOWN else self.branches.filter(pl.col("verdict") != "same")
        )
        rows = [
            (branch, play, verdict, "parent truncated" if truncated else "")
            for branch, play, verdict, truncated in shown.select("request_id", "play_id", "verdict", "parent_truncated")
            .head(_ROWS_SHOWN)
            .rows()
        ]
        notes = [f"The model changed from {before} to {after}." for before, after in self.model_changes]
        firsts = self.first_in_each_play()
        if len(rows) < len(self.branches) or len(firsts) > _DIVERGENCES_SHOWN:
            notes.append("--json lists every branch and each play's first divergence.")
        tables = [Table(title=title, header=("branch", "play", "output", ""), rows=rows, notes=notes)]
        for play, branch, expected, output in (
            firsts.select("play_id", "request_id", "expected", "output").head(_DIVERGENCES_SHOWN).rows()
        ):
            expected, output = with_canonical_arguments(expected), with_canonical_arguments(output)
            at = common_length(expected, output)
            title = f"First divergence in play {play}: {branch}, at character {at + 1:,}"
            tables.append(Table(title=title, header=self.sides, rows=[(_around(expected, at), _around(output, at))]))
        return tables


def _around(text: str, at: int) -> str:
    start, end = max(0, at - _CHARS_BEFORE), at + _CHARS_AFTER
    return ("..." if start else "") + text[start:end] + ("..." if end < len(text) else "")


def against_recording(run: Run, label: str) -> Divergence:
    outputs = run.outputs.rename({"recorded_output": "expected", "recorded_model": "expected_model"})
    return _judge(run, outputs, ("recorded", label), "nothing recorded")


def between(first: Run, second: Run) -> Divergence:
    theirs = first.outputs.select(
        "request_id", expected="output", expected_model="model", expected_input="input_sha256"
    )
    outputs = second.outputs.join(theirs, on="request_id", how="left")
    require_same_inputs(outputs.filter(pl.col("expected_input") != pl.col("input_sha256"))["request_id"].to_list())
    return _judge(second, outputs, ("A", "B"), "no reply in A")


def require_same_inputs(changed: list[str]) -> None:
    if changed:
        raise InputError(
            f"{counted(len(changed), 'branch')} had different inputs on the two sides, first {changed[0]!r}, "
            "so their outputs cannot be compared. Replay the same recording."
        )


def _canonical(column: str) -> pl.Expr:
    """Servers space, escape and order a tool call's JSON in their own ways."""
    return pl.col(column).map_elements(with_canonical_arguments, pl.String)


def _judge(run: Run, outputs: pl.DataFrame, sides: tuple[str, str], unexpected: str) -> Divergence:
    frozen = run.records.filter(pl.col("parent_truncated").is_not_null()).sort(
        "start_perf_ns", nulls_last=True, maintain_order=True
    )
    verdict = (
        pl.when(pl.col("output").is_null())
        .then(pl.format("no reply ({})", "status"))
        .when(pl.col("expected").is_null())
        .then(pl.lit(unexpected))
        .when(_canonical("expected") == _canonical("output"))
        .then(pl.lit("same"))
        .otherwise(pl.lit("different"))
    )
    branches = frozen.select("request_id", "play_id", "status", "parent_truncated").join(
        outputs.select("request_id", "expected", "output"), on="request_id", how="left", maintain_order="left"
    )
    changes = (
        outputs.filter(pl.col("expected_model") != pl.col("model"))
        .select("expected_model", "model")
        .unique(maintain_order=True)
    )
    return Divergence(
        sides, branches.with_columns(verdict=verdict), [(before, after) for before, after in changes.rows()]
    )
