"""A sweep, opened."""

from collections.abc import Callable
from functools import cached_property
from itertools import chain, product
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

import attrs
import msgspec

from dagreplay.capacity.answers import Answer, answers, lanes_of, more_plays
from dagreplay.capacity.options import Axis
from dagreplay.capacity.rows import COLUMNS, LIVE_COLUMNS, TARGET_COLUMNS, PointRow, pooled
from dagreplay.capacity.sweep_folder import (
    IDLE,
    POINTS,
    PREDICTION,
    StoredPoint,
    SweepManifest,
    point_key,
    read_manifest,
    read_points,
)
from dagreplay.capacity.winner import Winner, best_answer, best_point
from dagreplay.runs.summary import AT_LEAST, FLOOR_BOUND_SHARE
from dagreplay.runs.targets import Targets
from dagreplay.support.basics import PathLike
from dagreplay.support.display import Displayable, Table, format_duration, format_ms, format_number, format_share
from graphcore.errors import InputError

if TYPE_CHECKING:
    import polars as pl
    from plotly.graph_objects import Figure

_BESIDE: dict[str, tuple[str, Callable[[Any], str]]] = {
    "requests_per_s": ("req/s", format_number),
    "ttft_p90_ms": ("TTFT p90", format_ms),
    "itl_p90_ms": ("ITL p90", format_ms),
    "mean_waiting": ("waiting", format_number),
    "attainment": ("met", format_share),
}


class Sweep(Displayable):
    """The result of `sweep` or `load_sweep`."""

    def __init__(self, folder: Path, manifest: SweepManifest) -> None:
        self.folder, self.manifest = folder, manifest
        self.keys = [*manifest.vary, *([manifest.find] if manifest.find else [])]
        self.targets = msgspec.convert(manifest.targets, Targets)
        # A folder may also hold the trials of another grid, or of another search.
        is_search = bool(manifest.find and manifest.options.get("steady"))
        stored = [point for point in read_points(folder).values() if (point.window is not None) == is_search]
        trials: dict[bytes, list[StoredPoint]] = {}
        for point in sorted(stored, key=lambda point: point.window or 0):
            if point.window != IDLE and point.values.keys() == set(self.keys):
                trials.setdefault(point_key(point.values), []).append(point)
        if manifest.complete and (lost := sum(point_key(values) not in trials for values in manifest.points)):
            raise InputError(f"{folder} is damaged: {POINTS} lacks {lost:,} of its points. Run the sweep again.")
        # A sweep that was killed never listed its points in the manifest, so all stored ones are shown.
        keys = map(point_key, manifest.points) if manifest.points or manifest.complete else trials
        listed = [trials[key] for key in keys if key in trials]
        self._is_search = is_search
        self.points = [self._pooled(own) if is_search else own[0] for own in listed]
        idle = {point_key(point.values): point for point in stored if point.window == IDLE}
        grid = (dict(zip(manifest.vary, values, strict=True)) for values in product(*manifest.vary.values()))
        self._idle = [idle[key] for key in map(point_key, grid) if key in idle]
        self._trials = [*self._idle, *chain.from_iterable(listed)]

    def _pooled(self, windows: list[StoredPoint]) -> StoredPoint:
        return StoredPoint(windows[0].values, row=pooled([window.row for window in windows], self.targets.attainment))

    @cached_property
    def rows(self) -> list[dict[str, Any]]:
        """Each point's values and results as plain data."""
        left_out = (() if self.targets else TARGET_COLUMNS) + (() if self.is_live else LIVE_COLUMNS)
        columns = [name for name in COLUMNS if name not in left_out]
        return [point.values | {name: getattr(point.row, name) for name in columns} for point in self.points]

    @cached_property
    def table(self) -> "pl.DataFrame":
        """A row for each point, as in sweep.csv."""
        import polars as pl

        return pl.DataFrame(self.rows, infer_schema_length=None, strict=False)

    @property
    def axis(self) -> Axis | None:
        """What the answers are counted in."""
        return self.manifest.find or next((axis for axis in get_args(Axis) if axis in self.keys), None)

    @cached_property
    def answers(self) -> list[Answer]:
        """The heaviest load or fewest replicas that meet the targets, for each combination of the other keys."""
        return answers(self._trials, self.axis, self.targets, self.manifest) if self.targets and self.axis else []

    @cached_property
    def winner(self) -> Winner | None:
        """The best of several answers, or where there are none, of the points."""
        if "seed" in self.manifest.vary:  # Those are repeats, and the luckiest would decide.
            return None
        if self.answers and self.axis:
            return best_answer(self.answers, self.axis)
        return best_point(self.points, has_targets=bool(self.targets))

    @property
    def is_live(self) -> bool:
        return self.manifest.mode == "live"

    @cached_property
    def prediction(self) -> "Sweep | None":
        """The same sweep in simulation, if a live one was also given a server file."""
        folder = self.folder / PREDICTION
        return load_sweep(folder) if self.manifest.has_prediction and folder.is_dir() else None

    @property
    def title(self) -> str:
        return f"{'Live sweep' if self.is_live else 'Sweep'} in {self.folder}"

    @property
    def exit_code(self) -> int:
        has_failed = any(point.row.status != "ok" for point in (*self._idle, *self.points))
        found_nothing = bool(self.manifest.find) and all(answer.value is None for answer in self.answers)
        return int(not self.manifest.complete or has_failed or found_nothing)

    def plot(self) -> "Figure":
        from dagreplay.reporting.sweep_figures import sweep_figure

        return sweep_figure(self)

    def to_dict(self) -> dict[str, Any]:
        return {
            "folder": str(self.folder),
            "complete": self.manifest.complete,
            "points": self.rows,
            "answers": [attrs.asdict(answer) for answer in self.answers],
            "winner": self.winner and attrs.asdict(self.winner),
            **({"prediction": self.prediction.to_dict()} if self.prediction else {}),
        }

    def tables(self) -> list[Table]:
        conclusions = [answer.text for answer in self.answers] + ([self.winner.text] if self.winner else [])
        tables = [self.points_table(), self.prediction_table(), Table(notes=conclusions) if conclusions else None]
        return [table for table in tables if table]

    def prediction_table(self) -> Table | None:
        """For the points that both have."""
        if not self.prediction:
            return None
        predicted = {point_key(point.values): point.row for point in self.prediction.points}
        pairs = [(p, predicted[key]) for p in self.points if (key := point_key(p.values)) in predicted]
        columns = {name: _BESIDE[name] for name in _BESIDE if any(getattr(row, name) is not None for _, row in pairs)}
        rows = [
            (
                *(str(point.values[key]) for key in self.keys),
                *(
                    " / ".join(_cell(row, name, show) for row in (point.row, guess))
                    for name, (_, show) in columns.items()
                ),
            )
            for point, guess in pairs
        ]
        return Table(
            title="Measured / predicted",
            header=(*self.keys, *(title for title, _ in columns.values())),
            rows=rows,
            notes=[f"Predicted: {answer.text}" for answer in self.prediction.answers],
        )

    def points_table(self) -> Table:
        columns: dict[str, tuple[str, Callable[[Any], str]]] = {
            **(
                {"windows": ("windows", lambda count: str(count or "-")), "window_s": ("of", format_duration)}
                if self._is_search
                else {"duration_s": ("duration", format_duration)}
            ),
            "requests_per_s": ("req/s", format_number),
            "ttft_p90_ms": ("TTFT p90", format_ms),
            "itl_p90_ms": ("ITL p90", format_ms),
            "play_time_p90_s": ("play p90", format_duration),
            "cache_reuse": ("reuse", format_share),
            **(
                {"goodput_per_s": ("goodput", format_number), "attainment": ("met", format_share)}
                if self.targets
                else {}
            ),
        }
        rows = [
            (
                *(str(point.values[key]) for key in self.keys),
                *(_cell(point.row, name, show) for name, (_, show) in columns.items()),
                remark(point.row),
            )
            for point in self.points
        ]
        header = (*self.keys, *(title for title, _ in columns.values()), "")
        return Table(
            title=self.title,
            header=header,
            rows=rows,
            notes=self._notes(),
            optional=("duration", "of", "play p90", "reuse", "req/s", "ITL p90", "goodput"),
        )

    def _notes(self) -> list[str]:
        notes = [] if self.manifest.complete else ["INCOMPLETE: run the same command with this --out to resume."]
        notes += self.manifest.cautions
        if self.targets:
            notes.append(f"Targets: {self.targets}.")
        notes += [point.row.outside_fit for point in self.points if point.row.outside_fit][-1:]
        notes += dict.fromkeys(point.row.error for point in (*self._idle, *self.points) if point.row.error)
        if lanes := [lanes_of(point, self.manifest) for point in self.points if point.row.underloaded]:
            notes.append(
                "Underloaded points have fewer than twice as many plays as lanes. "
                f"{more_plays(max(lanes), self.manifest)}"
            )
        if any((point.row.floor_gated_share or 0) > FLOOR_BOUND_SHARE for point in self.points):
            notes.append("The recording sets the pace of some points. To let the server set it, use --floors roots.")
        return notes


def _cell(row: PointRow, column: str, show: Callable[[Any], str]) -> str:
    return AT_LEAST * (column in row.lower_bounds.split()) + show(getattr(row, column))


def remark(row: PointRow) -> str:
    """What the table and the plot both say of a point."""
    if row.status == "failed":
        return row.status
    judged = "underloaded" if row.underloaded else {True: "meets", False: "misses", None: ""}[row.meets_targets]
    doubts = {"errors": row.status == "errors", "not steady": row.not_steady, "outside the fit": row.outside_fit}
    return " ".join(filter(None, [judged, *(f"({doubt})" for doubt, holds in doubts.items() if holds)]))


def load_sweep(folder: PathLike) -> Sweep:
    """Open a sweep's folder, finished or not."""
    return Sweep(Path(folder), read_manifest(Path(folder)))
