"""A loaded trace, and the options that shape one."""

import logging
import os
from collections.abc import Sequence
from typing import Any, TypeAlias, TypedDict, Unpack

import attrs

from dagreplay.traces.inputs import Source, read_inputs
from dagreplay.traces.reading import NestedTimes, Reading, ReadOptions
from graphcore.bulk import collector_paused
from graphcore.errors import InputError, UnreplayableBranchError
from graphcore.graph import Graph
from graphcore.transforms import Floors, TraceOptions, apply_options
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
        """Everything that shaped it, for run.json."""
        *earlier, last = self.transforms or (TraceOptions(),)
        steps = {"earlier_transforms": [attrs.asdict(step) for step in earlier]} if earlier else {}
        return {**attrs.asdict(self.read_options), **steps, **attrs.asdict(last)}

    def warn_of_estimates(self) -> None:
        if estimated := sum(frozen.lengths_estimated for frozen in self.graph.frozen_inputs.values()):
            log.warning(
                f"No usage was recorded for {counted(estimated, 'request')}, so lengths are estimated from the text."
            )

    def __repr__(self) -> str:
        return f"<Trace of {counted(len(self.graph.requests), 'request')} in {counted(len(self.graph.plays), 'play')}>"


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
            graph, sources = read_inputs([os.fspath(path) for path in paths], reading)
        finally:  # A note may be what explains a refusal.
            for note in reading.notes.values():
                log.warning(note)
        trace = Trace(graph, sources, read_options, notes=tuple(reading.notes.values()))
    elif read_options.block_size or read_options.nested_times != "auto":
        raise InputError("block_size and nested_times apply to files. Pass them when the trace is first loaded.")
    trace = trace.transform(**rest)
    lost = {branch: frozen.unreplayable for branch, frozen in trace.graph.frozen_inputs.items() if frozen.unreplayable}
    if lost and not (read_options.skip_unreplayable or trace.read_options.skip_unreplayable):
        raise UnreplayableBranchError(lost)
    return trace
