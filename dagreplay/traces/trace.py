"""A loaded trace, and the options that shape one."""

import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias, TypedDict, Unpack

import attrs

from dagreplay.traces.inputs import Source, read_inputs
from dagreplay.traces.reading import MooncakeRows, NestedTimes, Reading, ReadOptions, TimestampUnit
from graphcore.bulk import collector_paused
from graphcore.errors import InputError, UnreplayableBranchError
from graphcore.graph import Graph
from graphcore.transforms import Floors, TraceOptions, apply_options, combined
from graphcore.wording import counted

PathLike: TypeAlias = str | os.PathLike[str]
log = logging.getLogger("dagreplay")


class TransformKeywords(TypedDict, total=False):
    """The trace options, as keyword arguments."""

    plays: int | None
    token_scale: float | None
    max_context: int | None
    max_idle_s: float | None
    time_scale: float | None
    floors: Floors
    repeat: int | None


class TraceKeywords(TransformKeywords, total=False):
    """The trace options, and those for reading files."""

    block_size: int | None
    mooncake_rows: MooncakeRows
    timestamp_unit: TimestampUnit | None
    nested_times: NestedTimes
    skip_unreplayable: bool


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

    def transform(self, **options: Unpack[TransformKeywords]) -> "Trace":
        """This trace with the trace options applied, such as `time_scale=0.5` or `floors="roots"`."""
        step = TraceOptions(**options)
        if step == TraceOptions():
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

    def cautions(self, lanes: int | None) -> list[str]:
        """What the summary of a replay on these lanes should open with."""
        plays = self.graph.plays
        if lanes or len(plays) < 2 or any(play.lead.not_before_ns != plays[0].lead.not_before_ns for play in plays):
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
    steps = options.get("transforms") or [{name: options[name] for name in attrs.fields_dict(TraceOptions)}]
    return tuple(TraceOptions(**step) for step in steps)


TraceLike: TypeAlias = Trace | PathLike | Sequence[PathLike]


def load(trace: TraceLike, **options: Unpack[TraceKeywords]) -> Trace:
    """Read and validate files or folders in any supported format, then apply the trace options.

    Raises `InputError`, which names each fault's file and line.
    """
    rest: dict[str, Any] = dict(options)
    read_options = ReadOptions(**{name: rest.pop(name) for name in attrs.fields_dict(ReadOptions) if name in rest})
    TraceOptions(**rest)  # Refuse a bad option before a long read.
    if not isinstance(trace, Trace):
        reading = Reading(read_options)
        paths = [trace] if isinstance(trace, str | os.PathLike) else trace
        try:
            graph, sources, files = read_inputs([os.fspath(path) for path in paths], reading)
        finally:  # A note may be what explains a refusal.
            for note in reading.notes.values():
                log.warning(note)
        trace = Trace(graph, sources, read_options, (), tuple(reading.notes.values()), tuple(reading.doubts), files)
    elif attrs.evolve(read_options, skip_unreplayable=False) != ReadOptions():
        raise InputError("Options for reading, such as block_size, apply to files. Pass them when the trace is loaded.")
    trace = trace.transform(**rest)
    lost = {branch: frozen.unreplayable for branch, frozen in trace.graph.frozen_inputs.items() if frozen.unreplayable}
    if lost and not (read_options.skip_unreplayable or trace.read_options.skip_unreplayable):
        raise UnreplayableBranchError(lost)
    return trace
