"""A run folder, opened."""

import zlib
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

import msgspec

from dagreplay.runs import format_1
from dagreplay.runs.admissions import graph_as_admitted, logged_window, play_as_admitted, whole_play_sizes
from dagreplay.runs.integrity import damage, results_crc32
from dagreplay.runs.layout import (
    ADMISSIONS,
    FORMAT_VERSION,
    GRAPH,
    MANIFEST,
    OUTPUTS,
    RECORDS,
    REPLICAS,
    SCRAPED,
    Manifest,
    Opening,
    Output,
)
from dagreplay.runs.results import Counts, Metrics
from dagreplay.runs.summary import Summary
from dagreplay.runs.tally import RecordBuffer, Tally, new_tally
from dagreplay.runs.verdict import concluded
from dagreplay.support.basics import PathLike
from dagreplay.support.collector import collector_paused
from dagreplay.support.display import Displayable, Table
from dagreplay.support.ownership import RUN_FILES
from dagreplay.traces.graph_file import checked_content, decode_graph, find_play
from dagreplay.traces.trace import Trace, stored_transforms
from graphcore.admission import Admission
from graphcore.copies import prefix_of, serial_of
from graphcore.errors import InputError
from graphcore.graph import Graph, Play
from graphcore.options import Ending
from graphcore.record import Record

if TYPE_CHECKING:
    import polars as pl
    from plotly.graph_objects import Figure

    from dagreplay.runs.server_view import ServerView

_Line = TypeVar("_Line")


class Run(Displayable):
    """The result of `simulate`, `run` or `load_run`. Its files are read when first needed."""

    manifest: Manifest
    """The content of run.json."""

    def __init__(self, folder: Path, stored: Opening, *, edited: bool = False) -> None:
        self.folder = folder
        self.home = folder.absolute()
        """The folder, whatever the working directory becomes."""
        self._stored, self._edited, self._checked = stored, edited, False
        self._repeats = 0
        if isinstance(stored, Manifest):
            self.manifest = stored
        else:
            records = self.read_records()
            self._repeats = len(records) - len({record.request_id for record in records})
            replay, origin_ns = stored.replay, stored.origin_perf_ns
            window = logged_window(self.graph, self.admissions, replay, origin_ns) if replay.steady else None
            self.manifest = concluded(stored, self._tally(records), Ending(window=window), complete=False)

    def damage(self, records: list[Record] | None = None) -> Iterator[str]:
        """What shows that the folder is not as the run left it. Given its records, every figure is recomputed."""

        def recomputed() -> Manifest:
            found = self.read_records() if records is None else records
            manifest = concluded(self._stored, self._tally(found), self.manifest.ending(), complete=True)
            if self.manifest.format_version == 1:
                self.counts["never_sent"] = manifest.counts["never_sent"]
            return manifest

        def admissions_crc32() -> int:
            return zlib.crc32(msgspec.json.Encoder().encode_lines(self.admissions))

        yield from damage(self.home, self.manifest, recomputed, admissions_crc32, thorough=records is not None)
        if self._repeats:
            yield f"{RECORDS} repeats {self._repeats:,} of its records"
        if self._edited:
            yield f"the results in {MANIFEST} have been edited"

    def require_whole(self) -> None:
        if not self._checked and (found := next(self.damage(), None)):
            raise InputError(f"{self.folder} is damaged: {found}. Restore it from a copy; dagreplay verify says more.")
        self._checked = True

    @property
    def source_files(self) -> list[Path]:
        """Where its trace was, as the user named it."""
        return [Path(source["path"]).expanduser() for source in self.manifest.sources]

    @property
    def summary(self) -> Summary:
        return Summary(self.manifest, str(self.folder))

    @property
    def counts(self) -> Counts:
        return self.manifest.counts

    @property
    def metrics(self) -> Metrics:
        return self.manifest.metrics

    @property
    def exit_code(self) -> int:
        return self.manifest.exit_code

    @cached_property
    def graph(self) -> Graph:
        """A steady run's records are of copies of these plays."""
        with collector_paused():
            return decode_graph(self._graph_content)

    @cached_property
    def _graph_content(self) -> bytes:
        return checked_content(self.home / GRAPH, self._stored.trace_digest)

    @cached_property
    def admissions(self) -> list[Admission]:
        """Empty unless the run was steady or had a rate."""
        return list(self._lines(ADMISSIONS, Admission)) if (self.home / ADMISSIONS).exists() else []

    def play(self, play_id: str) -> Play:
        """By the id that its records have."""
        if not self._stored.replay.steady:
            return find_play(self._graph_content, play_id)
        graph = self.graph
        own = [a for a in self.admissions if prefix_of(graph, a.copy) + graph.plays[a.play_number].id == play_id]
        return play_as_admitted(graph, own, self._stored.origin_perf_ns)

    @cached_property
    def admitted_graph(self) -> Graph:
        """A finite graph with the ids that the records have. Where admissions were logged, they are its floors."""
        if not self.admissions:
            return self.graph
        recorded = {record.request_id for record in self.read_records()}
        return graph_as_admitted(self.graph, self.admissions, self._stored.origin_perf_ns, recorded)

    @property
    def trace(self) -> Trace:
        """The trace as it was replayed, without any recorded text."""
        return Trace(self.graph, transforms=stored_transforms(self.manifest.options), files=(self.home / GRAPH,))

    @cached_property
    def records(self) -> "pl.DataFrame":
        """A row for each request: its record, then its metrics in milliseconds."""
        from dagreplay.runs.frames import with_metrics

        return with_metrics(self._frame(RECORDS, Record), self.manifest.origin_perf_ns)

    @cached_property
    def plays(self) -> "pl.DataFrame":
        """A row for each play. Only one that ran from its start to its end has a `play_time_ms`."""
        from dagreplay.runs.frames import plays_frame

        records = self.records
        return plays_frame(
            records, whole_play_sizes(self.graph, self.admissions) if self._stored.replay.steady else None
        )

    @cached_property
    def replicas(self) -> "pl.DataFrame":
        """Each replica's load and cache use over time. Only the batching model has rows."""
        from sim.server import ReplicaSample

        return self._frame(REPLICAS, ReplicaSample)

    @cached_property
    def server_load(self) -> "pl.DataFrame":
        """Each replica's running and waiting requests and KV use over time, whether simulated or scraped."""
        from dagreplay.runs.frames import read_lines
        from dagreplay.runs.server_view import load_from_samples, load_from_scrapes
        from live.server_load import LoadSample

        if not (self.home / SCRAPED).exists():
            return load_from_samples(self.replicas, self.manifest)
        return load_from_scrapes(read_lines(self.home / SCRAPED, LoadSample, torn_end_allowed=True), self.manifest)

    @cached_property
    def server_view(self) -> "ServerView | None":
        """The means of `server_load`, if it has samples."""
        from dagreplay.runs.server_view import server_view

        return server_view(self.server_load, self.manifest, self.window_s)

    @property
    def window_s(self) -> tuple[float, float]:
        """The time that its rates cover, in seconds since the origin."""
        start_s = steady["window_start_s"] if (steady := self.metrics["steady"]) else 0
        return start_s, start_s + self.metrics["duration_s"]

    @cached_property
    def outputs(self) -> "pl.DataFrame":
        """The reply to each frozen input, beside the recorded one."""
        return self._frame(OUTPUTS, Output)

    def plot(self, kind: str = "timeline", *, play: str | None = None) -> "Figure":
        """A plotly figure: timeline (of `play`, or the slowest), plays, latency, load, cache, replicas or lateness."""
        from dagreplay.reporting.run_figures import run_figure

        return run_figure(self, kind, play)

    def __fspath__(self) -> str:
        return str(self.home)

    def tables(self) -> list[Table]:
        *figures, verdict = self.summary.tables()
        if (self.home / SCRAPED).exists() and self.server_view:
            from dagreplay.runs.server_view import view_table

            figures.append(view_table(self.server_view))
        return [*figures, verdict]

    def to_dict(self) -> dict[str, Any]:
        return self.summary.to_dict() | ({"server_view": self.server_view} if (self.home / SCRAPED).exists() else {})

    def read_records(self) -> list[Record]:
        with collector_paused():
            return list(self._lines(RECORDS, Record))

    def tally(self) -> Tally:
        """With a row for each request of `admitted_graph`."""
        return _tallied(Tally(self.admitted_graph), self.read_records())

    def recorded_tally(self) -> Tally:
        """The one that its figures came from."""
        return self._tally(self.read_records())

    def _tally(self, records: list[Record]) -> Tally:
        return _tallied(new_tally(self.graph, steady=self._stored.replay.steady), records)

    def _frame(self, name: str, row_type: type) -> "pl.DataFrame":
        from dagreplay.runs.frames import read_lines

        self.require_whole()
        return read_lines(self.home / name, row_type, torn_end_allowed=not self.manifest.complete)

    def _lines(self, name: str, row_type: type[_Line]) -> Iterator[_Line]:
        decode = msgspec.json.Decoder(row_type).decode
        with (self.home / name).open("rb") as file:
            for number, line in enumerate(file, 1):
                try:
                    yield decode(line)
                except (msgspec.DecodeError, UnicodeError) as error:
                    torn = not (self._stored.complete or line.endswith(b"\n"))
                    if not (torn or line.isspace()):
                        raise InputError(f"{self.folder / name}:{number}: {error}. Restore the file.") from None


def _tallied(tally: Tally, records: list[Record]) -> Tally:
    buffer, graph = RecordBuffer(tally), tally.graph
    for record in records:
        serial = serial_of(graph, record.request_id) if tally.is_steady else graph.index_of.get(record.request_id)
        if serial is not None:
            buffer.add(serial, record)
    return buffer.settled()


RunLike: TypeAlias = Run | PathLike


def load_run(run: RunLike) -> Run:
    """Open a run folder, or refuse a damaged one. One whose run was killed opens, and says that it is incomplete."""
    opened = run if isinstance(run, Run) else open_unchecked(Path(run))
    opened.require_whole()
    return opened


def open_unchecked(folder: Path) -> Run:
    if missing := [name for name in RUN_FILES if not (folder / name).is_file()]:
        inner = " or ".join(str(path.parent) for path in sorted(folder.glob(f"*/{MANIFEST}"))[-2:])
        remedy = f"Did you mean {inner}?" if inner else "Name the --out of simulate or run."
        raise InputError(f"{folder}: not a run folder, since it has no {missing[0]}. {remedy}")
    try:
        stored = msgspec.json.decode((folder / MANIFEST).read_text(encoding="utf-8-sig"), type=dict[str, Any])
        version = stored.get("format_version")
        if version not in range(1, FORMAT_VERSION + 1):
            raise InputError(f"{folder}: has format version {version!r}, not {FORMAT_VERSION}. Upgrade dagreplay.")
        fields = format_1.migrated(stored) if version == 1 else stored
        opening = msgspec.convert(fields, Manifest if fields["complete"] else Opening)
        _ = opening.replay, opening.server["description"]
    except (OSError, UnicodeError, msgspec.DecodeError, LookupError, TypeError, AttributeError) as error:
        raise InputError(f"{folder / MANIFEST}: is damaged ({error}). Restore it from a copy.") from None
    edited = version != 1 and opening.complete and stored.get("results_crc32") != results_crc32(stored)
    return Run(folder, opening, edited=edited)
