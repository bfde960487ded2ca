"""A sweep's folder, its table and its answers."""

from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import attrs
import msgspec
from msgspec import Struct

from dagreplay.display import Displayable, Table, format_duration, format_ms, format_number, format_share
from dagreplay.planning.point import PLAYS_PER_LANE, Row, Targets
from dagreplay.traces.trace import PathLike
from graphcore.errors import InputError

if TYPE_CHECKING:
    import polars as pl
    from plotly.graph_objects import Figure

FORMAT_VERSION = 1
SWEEP_MANIFEST, POINTS, CSV = "sweep.json", "points.jsonl", "sweep.csv"
Axis = Literal["lanes", "replicas"]
Values = dict[str, Any]


class SweepManifest(Struct, kw_only=True):
    format_version: int = FORMAT_VERSION
    dagreplay_version: str
    trace_digest: str
    plays: int
    options: dict[str, Any]
    server: dict[str, Any]
    targets: dict[str, float | None]
    vary: dict[str, list[Any]]
    find: Axis | None
    complete: bool = False
    points: list[Values] = []
    """Those that the table holds, in its order."""


class StoredPoint(Struct):
    """One line of points.jsonl, which is what lets a sweep resume."""

    values: Values
    row: Row


def point_key(values: Values) -> bytes:
    return msgspec.json.encode(values, order="sorted")


def read_points(folder: Path) -> dict[bytes, StoredPoint]:
    content = (folder / POINTS).read_bytes() if (folder / POINTS).exists() else b""
    try:
        points = msgspec.json.Decoder(StoredPoint).decode_lines(content[: content.rfind(b"\n") + 1])
    except msgspec.DecodeError as error:
        raise InputError(f"{folder / POINTS}: is damaged ({error}). Start again with --overwrite.") from None
    return {point_key(point.values): point for point in points}


@attrs.frozen
class Answer:
    given: Values
    value: int | None
    text: str


class Sweep(Displayable):
    """The result of `sweep` or `load_sweep`."""

    def __init__(self, folder: Path, manifest: SweepManifest) -> None:
        self.folder, self.manifest = folder, manifest
        self.keys = [*manifest.vary, *([manifest.find] if manifest.find else [])]
        self.targets = msgspec.convert(manifest.targets, Targets)
        stored = read_points(folder)
        # A sweep that was killed outright has not listed its points.
        listed = [key for key in map(point_key, manifest.points) if key in stored] if manifest.points else stored
        points = [stored[key] for key in listed if stored[key].values.keys() == set(self.keys)]
        columns = dict.fromkeys(name for point in sorted(points, key=lambda p: -len(p.row)) for name in point.row)
        self.rows: list[Row] = [{**point.values, **columns, **point.row} for point in points]

    @cached_property
    def table(self) -> "pl.DataFrame":
        """A row for each point, as in sweep.csv."""
        import polars as pl

        return pl.DataFrame(self.rows, infer_schema_length=None, strict=False)

    @property
    def axis(self) -> Axis | None:
        """What the answers are counted in."""
        return self.manifest.find or (
            "lanes" if "lanes" in self.keys else "replicas" if "replicas" in self.keys else None
        )

    @property
    def answers(self) -> list[Answer]:
        """The most lanes or fewest replicas that meet the targets, for each combination of the other keys."""
        if not (self.targets and self.axis):
            return []
        groups: dict[bytes, list[Row]] = {}
        for row in self.rows:
            groups.setdefault(point_key(self._others(row)), []).append(row)
        return [self._answer(rows) for rows in groups.values()]

    @property
    def exit_code(self) -> int:
        return int(not self.manifest.complete or any(row["status"] != "ok" for row in self.rows))

    def plot(self) -> "Figure":
        from dagreplay.reporting.sweep_figures import sweep_figure

        return sweep_figure(self)

    def to_dict(self) -> dict[str, Any]:
        answers = [attrs.asdict(answer) for answer in self.answers]
        return {"folder": str(self.folder), "complete": self.manifest.complete, "points": self.rows, "answers": answers}

    def tables(self) -> list[Table]:
        columns = {
            "duration_s": ("duration", format_duration),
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
                *(str(row[key]) for key in self.keys),
                *(show(row.get(name)) for name, (_, show) in columns.items()),
                _remark(row),
            )
            for row in self.rows
        ]
        header = (*self.keys, *(title for title, _ in columns.values()), "")
        points = Table(title=f"Sweep in {self.folder}", header=header, rows=rows, notes=self._notes())
        return [points, *([Table(notes=[answer.text for answer in self.answers])] if self.answers else [])]

    def _notes(self) -> list[str]:
        notes = [] if self.manifest.complete else ["INCOMPLETE: run the same command with this --out to resume."]
        notes += dict.fromkeys(row["error"] for row in self.rows if row["error"])
        if lanes := [row.get("lanes") or self.manifest.options["lanes"] for row in self.rows if row.get("underloaded")]:
            notes.append(
                f"Underloaded points have fewer than twice as many plays as lanes. {self._more_plays(max(lanes))}"
            )
        if any((row.get("floor_gated_share") or 0) > 0.5 for row in self.rows):
            notes.append("The recording sets the pace of some points. To let the server set it, use --floors roots.")
        return notes

    def _more_plays(self, lanes: int) -> str:
        copies = -(-PLAYS_PER_LANE * lanes // self.manifest.plays) * (self.manifest.options["repeat"] or 1)
        return f"To judge {lanes:,} lanes, use --repeat {copies}."

    def _others(self, row: Row) -> Values:
        return {key: row[key] for key in self.keys if key != self.axis}

    def _answer(self, rows: list[Row]) -> Answer:
        given, axis = self._others(rows[0]), self.axis or ""
        prefix = f"{', '.join(f'{key}={value}' for key, value in given.items())}. " if given else ""
        judged = [row for row in rows if not row.get("underloaded")]
        good = [row[axis] for row in judged if row.get("meets_targets")]
        if not judged:
            lanes = min(row.get("lanes") or self.manifest.options["lanes"] for row in rows)
            return Answer(
                given, None, f"{prefix}No answer, since every point is underloaded. {self._more_plays(lanes)}"
            )
        if not good:
            best = max(row.get("attainment") or 0 for row in judged)
            return Answer(given, None, f"{prefix}No point meets the targets; the best attainment is {best:.1%}.")
        if axis == "replicas":
            return Answer(given, min(good), f"{prefix}The fewest replicas that meet the targets: {min(good):,}.")
        text = f"{prefix}The most lanes that meet the targets: {max(good):,}."
        if max(good) == max(row[axis] for row in judged):
            capped = 2 * PLAYS_PER_LANE * max(good) > self.manifest.plays
            text += " More may too. " + (self._more_plays(2 * max(good)) if capped else "Try --find lanes.")
        return Answer(given, max(good), text)


def _remark(row: Row) -> str:
    if row["status"] != "ok":
        return str(row["status"])
    return "underloaded" if row["underloaded"] else "meets" if row.get("meets_targets") else ""


def read_manifest(folder: Path) -> SweepManifest:
    try:
        manifest = msgspec.json.decode((folder / SWEEP_MANIFEST).read_bytes(), type=SweepManifest)
    except (OSError, msgspec.DecodeError) as error:
        raise InputError(f"{folder}: not a readable sweep folder ({error}). Name the --out of a sweep.") from None
    if manifest.format_version != FORMAT_VERSION:
        raise InputError(f"{folder}: has format version {manifest.format_version}. Upgrade dagreplay.")
    return manifest


def load_sweep(folder: PathLike) -> Sweep:
    """Open a sweep's folder, finished or not."""
    return Sweep(Path(folder), read_manifest(Path(folder)))
