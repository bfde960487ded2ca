"""A loaded trace, and the options that shape one."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import attrs

from dagreplay.support.basics import PathLike, log
from dagreplay.support.collector import collector_paused
from dagreplay.support.keywords import with_keywords
from dagreplay.support.ownership import RUN_FILES, kind_of
from dagreplay.traces.graph_file import read_replayed
from dagreplay.traces.inputs import PATH_NOT_KEPT, Source, read_inputs
from dagreplay.traces.reading import Pause, Reading, ReadOptions
from graphcore.declaring import stored_as
from graphcore.errors import InputError, UnreplayableBranchError
from graphcore.graph import Graph
from graphcore.options import ReplayOptions
from graphcore.shape import cost_of_shuffling
from graphcore.transforms import TraceOptions, apply_options, combined
from graphcore.wording import counted

_SHUFFLING_MATTERS_FROM = 1.05
_SHUFFLING_CAUTION = (
    "These plays share prompts with their neighbours in the trace. A steady run shuffles them, so it understates "
    "cache reuse and capacity. A finite run keeps their order, and --time-scale or --rate sets its load."
)


@attrs.frozen(repr=False)
class Trace:
    """A validated graph of requests. It never changes: `transform` returns a new one."""

    graph: Graph
    sources: Sequence[Source] = ()
    read_options: ReadOptions = attrs.Factory(ReadOptions)
    transforms: tuple[TraceOptions, ...] = ()
    notes: tuple[str, ...] = ()
    doubts: tuple[str, ...] = ()
    """The notes that may change how every result reads."""
    files: tuple[Path, ...] = ()
    """What it was read from, so that no output takes the place of one."""
    estimates: tuple[str, ...] = ()
    """The doubts that were not logged, since the summary says them."""
    pauses: Mapping[str, Pause] = attrs.Factory(dict)
    """By request id as it was read: what the agent waited for before that request, where the format says."""
    was_measured: bool = False
    """Its times are those of a load that another tool really sent."""
    replayed_with: ReplayOptions = attrs.Factory(ReplayOptions)
    """For a run folder, the run's own load."""

    @with_keywords
    def transform(self, *, step: TraceOptions) -> "Trace":
        """This trace with the trace options applied, such as `time_scale=0.5` or `floors="roots"`."""
        return self.after(step)

    def after(self, step: TraceOptions) -> "Trace":
        if attrs.evolve(step, seed=None) == TraceOptions():
            return self
        with collector_paused():
            graph, notes = apply_options(self.graph, step)
        for note in notes:
            log.warning(note)
        return attrs.evolve(self, graph=graph, transforms=(*self.transforms, step), notes=(*self.notes, *notes))

    def options(self) -> dict[str, Any]:
        """Everything that shaped it, for run.json: the effect of all steps together, and each if there were several."""
        steps = {"transforms": [attrs.asdict(step) for step in self.transforms]} if len(self.transforms) > 1 else {}
        return {**attrs.asdict(self.read_options), **attrs.asdict(combined(self.transforms)), **steps}

    def replay_options(self, given: ReplayOptions) -> ReplayOptions:
        """A run folder is replayed under its own load and for its own duration, unless others are given."""
        own = self.replayed_with
        names = ["seed", *(() if given.lanes or given.rate else ("lanes", "rate"))]
        if own.steady or not given.steady:
            names += ["duration_s", "warmup_s", "grace_s"]
        kept = {name: getattr(own, name) for name in names if getattr(given, name) is None}
        return attrs.evolve(given, steady=given.steady or own.steady, **kept)

    def cautions(self, *, sets_arrivals: bool, steady: bool = False) -> list[str]:
        """What the summary of a replay should open with."""
        if steady and cost_of_shuffling(self.graph) > _SHUFFLING_MATTERS_FROM:
            return [_SHUFFLING_CAUTION, *self.doubts]
        plays = () if self.was_measured or sets_arrivals else self.graph.plays
        if len(plays) < 2 or any(play.lead.not_before_ns != plays[0].lead.not_before_ns for play in plays):
            return list(self.doubts)
        burst = f"The trace has no arrival times, so all {len(plays):,} plays start at once."
        return [f"{burst} To run N at a time, use --lanes N.", *self.doubts]

    def warn_of_estimates(self) -> None:
        if estimated := sum(frozen.lengths_estimated for frozen in self.graph.frozen_inputs.values()):
            log.warning(
                f"No usage was recorded for {counted(estimated, 'request')}, so lengths are estimated from the text."
            )

    def __repr__(self) -> str:
        return f"<Trace of {counted(len(self.graph.requests), 'request')} in {counted(len(self.graph.plays), 'play')}>"


def stored_transforms(options: Mapping[str, Any]) -> tuple[TraceOptions, ...]:
    """The steps behind what `Trace.options` wrote."""
    return tuple(stored_as(TraceOptions, step) for step in options.get("transforms") or [options])


TraceLike: TypeAlias = Trace | PathLike | Sequence[PathLike]


@with_keywords
def load(trace: TraceLike, *, shaping: TraceOptions, read_options: ReadOptions) -> Trace:
    """Read and validate files or folders in any supported format, then apply the trace options.

    Raises `InputError`, which names each fault's file and line.
    """
    return loaded_without_summary(trace, shaping, read_options)


def loaded_without_summary(trace: TraceLike, shaping: TraceOptions, read_options: ReadOptions) -> Trace:
    """Where no summary follows, the estimates are logged."""
    loaded = loaded_trace(trace, shaping, read_options)
    for estimate in () if isinstance(trace, Trace) else loaded.estimates:
        log.warning(estimate)
    return loaded


def _run_folder(trace: TraceLike) -> Path | None:
    paths = [] if isinstance(trace, Trace) else [trace] if isinstance(trace, str | os.PathLike) else list(trace)
    folders = [folder for path in paths if kind_of(folder := Path(path).expanduser()) == "run"]
    if folders and len(paths) > 1:
        raise InputError(f"{folders[0]} is a run folder, which is replayed alone. Convert it to mix it with others.")
    return next(iter(folders), None)


def _replayed_in(folder: Path) -> Trace:
    graph, replayed = read_replayed(folder)
    options, was_measured = replayed.options, replayed.mode == "imported"
    return Trace(
        graph,
        [Source(str(folder), "run folder")],
        stored_as(ReadOptions, options),
        stored_transforms(options),
        doubts=tuple(replayed.cautions) if was_measured else (),  # An import's are all about the load.
        was_measured=was_measured,
        files=tuple(folder.absolute() / name for name in RUN_FILES),
        replayed_with=stored_as(ReplayOptions, options),
    )


def loaded_trace(trace: TraceLike, shaping: TraceOptions, read_options: ReadOptions) -> Trace:
    if folder := _run_folder(trace):
        trace = _replayed_in(folder)
    if not isinstance(trace, Trace):
        paths = [trace] if isinstance(trace, str | os.PathLike) else trace
        trace = _read(
            [os.fspath(path) for path in paths], Reading(read_options, None if shaping.only else shaping.plays)
        )
    elif attrs.evolve(read_options, skip_unreplayable=False) != ReadOptions():
        raise InputError("Options for reading, such as block_size, apply to files. Pass them when the trace is loaded.")
    trace = trace.after(shaping)
    lost = {branch: frozen.unreplayable for branch, frozen in trace.graph.frozen_inputs.items() if frozen.unreplayable}
    if lost and not (read_options.skip_unreplayable or trace.read_options.skip_unreplayable):
        raise UnreplayableBranchError(lost)
    return trace


def _read(paths: list[str], reading: Reading) -> Trace:
    try:
        graph, sources, files = read_inputs(paths, reading)
    finally:  # A note may be what explains a refusal.
        for note in reading.notes.values():
            if note.kind != "estimate":
                log.warning(str(note))
    # Run folders store the notes, and the paths of an agent's logs name its user and their projects.
    personal = any(source.path == PATH_NOT_KEPT for source in sources)
    for note in reading.notes.values():
        if personal and note.kind == "estimate" and note.detail:  # The summary will lack it.
            log.warning(note.detail)
    kept = {note.text if personal else str(note): note.kind for note in reading.notes.values()}
    return Trace(
        graph,
        sources,
        reading.options,
        notes=tuple(kept),
        doubts=tuple(text for text, kind in kept.items() if kind != "note"),
        files=files,
        estimates=tuple(text for text, kind in kept.items() if kind == "estimate"),
        pauses=reading.pauses,
    )
