"""A run folder, opened."""

from collections.abc import Iterator
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

import attrs
import msgspec

from dagreplay.display import Displayable, Table
from dagreplay.runs import audit
from dagreplay.runs.graph_file import checked_content, decode_graph, find_play
from dagreplay.runs.layout import (
    FORMAT_VERSION,
    GRAPH,
    MANIFEST,
    OUTPUTS,
    RECORDS,
    REPLICAS,
    RUN_FILES,
    Manifest,
    Output,
)
from dagreplay.runs.metrics import counts
from dagreplay.runs.summary import Summary, concluded
from dagreplay.runs.tally import RecordBuffer, Tally
from dagreplay.traces.trace import PathLike, Trace
from graphcore.bulk import collector_paused
from graphcore.errors import InputError
from graphcore.graph import Graph, Play
from graphcore.options import Ending, ReplayOptions
from graphcore.record import Record
from graphcore.units import s_to_ns

if TYPE_CHECKING:
    import polars as pl
    from plotly.graph_objects import Figure

_BREACHES_KEPT = 1000
_BREACHES_SHOWN = 10
Row = TypeVar("Row")


class Run(Displayable):
    """The result of `simulate`, `run` or `load_run`. Its files are read when first needed."""

    def __init__(self, folder: Path, manifest: Manifest) -> None:
        self.folder = folder
        self._home = folder.absolute()
        self.manifest = manifest
        """The content of run.json."""
        if not manifest.complete:
            self.manifest = concluded(manifest, self.tally(self.read_records()), Ending(), complete=False)

    @property
    def summary(self) -> Summary:
        return Summary(self.manifest, str(self.folder))

    @property
    def counts(self) -> dict[str, int]:
        return self.manifest.counts

    @property
    def metrics(self) -> dict[str, Any]:
        return self.manifest.metrics

    @property
    def exit_code(self) -> int:
        return self.manifest.exit_code

    @cached_property
    def graph(self) -> Graph:
        with collector_paused():
            return decode_graph(self._graph_content)

    @cached_property
    def _graph_content(self) -> bytes:
        return checked_content(self._home / GRAPH, self.manifest.trace_digest)

    def play(self, play_id: str) -> Play:
        return find_play(self._graph_content, play_id)

    @property
    def trace(self) -> Trace:
        """The trace as it was replayed, without any recorded text."""
        return Trace(self.graph)

    @cached_property
    def records(self) -> "pl.DataFrame":
        """A row for each request: its record, then its metrics in milliseconds."""
        from dagreplay.runs.frames import with_metrics

        return with_metrics(self._frame(RECORDS, Record), self.manifest.origin_perf_ns)

    @cached_property
    def plays(self) -> "pl.DataFrame":
        """A row for each play."""
        from dagreplay.runs.frames import plays_frame

        return plays_frame(self.records)

    @cached_property
    def replicas(self) -> "pl.DataFrame":
        """Each replica's load and cache use over time. Only the batching model has rows."""
        from sim.server import ReplicaSample

        return self._frame(REPLICAS, ReplicaSample)

    @cached_property
    def outputs(self) -> "pl.DataFrame":
        """The reply to each frozen input, beside the recorded one."""
        return self._frame(OUTPUTS, Output)

    def plot(self, kind: str = "timeline", *, play: str | None = None) -> "Figure":
        """A plotly figure: timeline (of `play`, or the slowest), plays, latency, load, cache, replicas or lateness."""
        from dagreplay.reporting.run_figures import run_figure

        return run_figure(self, kind, play)

    def tables(self) -> list[Table]:
        return self.summary.tables()

    def to_dict(self) -> dict[str, Any]:
        return self.summary.to_dict()

    def read_records(self) -> list[Record]:
        with collector_paused():
            return list(self._lines(RECORDS, Record))

    def tally(self, records: list[Record]) -> Tally:
        buffer, index_of = RecordBuffer(Tally(self.graph)), self.graph.index_of
        for record in records:
            if (index := index_of.get(record.request_id)) is not None:
                buffer.add(index, record)
        buffer.flush()
        return buffer.tally

    def _frame(self, name: str, row_type: type) -> "pl.DataFrame":
        from dagreplay.runs.frames import read_lines

        return read_lines(self._home / name, row_type, torn_end_allowed=not self.manifest.complete)

    def _lines(self, name: str, row_type: type[Row]) -> Iterator[Row]:
        decode = msgspec.json.Decoder(row_type).decode
        with (self._home / name).open("rb") as file:
            for number, line in enumerate(file, 1):
                try:
                    yield decode(line)
                except (msgspec.DecodeError, UnicodeError) as error:
                    torn = not (self.manifest.complete or line.endswith(b"\n"))
                    if not (torn or line.isspace()):
                        raise InputError(f"{self.folder / name}:{number}: {error}. Restore the file.") from None


RunLike: TypeAlias = Run | PathLike


def load_run(run: RunLike) -> Run:
    """Open a run folder. One whose run was killed opens too, and says that it is incomplete."""
    if isinstance(run, Run):
        return run
    folder = Path(run)
    if missing := [name for name in RUN_FILES if not (folder / name).is_file()]:
        inner = " or ".join(str(path.parent) for path in sorted(folder.glob(f"*/{MANIFEST}"))[-2:])
        remedy = f"Did you mean {inner}?" if inner else "Name the --out of simulate or run."
        raise InputError(f"{folder}: not a run folder, since it has no {missing[0]}. {remedy}")
    try:
        fields = msgspec.json.decode((folder / MANIFEST).read_bytes(), type=dict[str, Any])
        if fields.get("format_version") != FORMAT_VERSION:
            version = fields.get("format_version")
            raise InputError(f"{folder}: has format version {version!r}, not {FORMAT_VERSION}. Upgrade dagreplay.")
        manifest = msgspec.convert(fields, Manifest)
        ReplayOptions(**{name: manifest.options[name] for name in attrs.fields_dict(ReplayOptions)})
    except (OSError, msgspec.DecodeError, KeyError, TypeError) as error:
        raise InputError(f"{folder / MANIFEST}: cannot be read ({error}). Restore it from a copy.") from None
    return Run(folder, manifest)


@attrs.frozen(repr=False)
class Verification(Displayable):
    folder: str
    complete: bool
    requests: int
    records: int
    breaches: list[str]
    run_verdict: str

    @property
    def exit_code(self) -> int:
        return int(not self)

    def __bool__(self) -> bool:
        return self.complete and not self.breaches

    def to_dict(self) -> dict[str, Any]:
        return {"verified": bool(self), **attrs.asdict(self)}

    def tables(self) -> list[Table]:
        if self.breaches:
            title = f"BREACH in {self.folder}"
        elif self.complete:
            title = f"VERIFIED: {self.requests:,} requests recorded once, every deadline recomputed, none early"
        else:
            title = f"INCOMPLETE: {self.records:,} of {self.requests:,} records, with no breach among them"
        more = ["More follow; --json lists them."] * (len(self.breaches) > _BREACHES_SHOWN)
        outcome = [] if self.run_verdict.startswith("OK") else [f"The run's own verdict: {self.run_verdict}"]
        return [Table(title=title, notes=[*self.breaches[:_BREACHES_SHOWN], *more, *outcome])]


def verify(run: RunLike) -> Verification:
    """Recompute every deadline and the drain from a run's records. The result is true if they hold."""
    run = load_run(run)
    manifest, records = run.manifest, run.read_records()
    options = manifest.options
    cut_off_due_ns = options["duration_s"] and manifest.origin_perf_ns + s_to_ns(options["duration_s"])
    terms = audit.Terms(
        manifest.origin_perf_ns,
        options["lanes"],
        options["on_error"],
        bool(manifest.cut_off),
        manifest.complete,
        cut_off_due_ns,
    )
    with collector_paused():
        found = list(islice(audit.breaches(run.graph, records, terms), _BREACHES_KEPT))
        recounted = counts(run.tally(records), Ending(manifest.cut_off, manifest.counts.get("rejected_notices", 0)))
    found += [
        f"run.json counts {manifest.counts.get(name)} {name}, but the records give {count}"
        for name, count in recounted.items()
        if manifest.counts.get(name) != count
    ]
    return Verification(
        str(run.folder), manifest.complete, len(run.graph.requests), len(records), found, manifest.verdict
    )
