"""From the paths that a user names to one graph."""

import shutil
import sys
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import BinaryIO

import attrs

from dagreplay.support.collector import collector_paused
from dagreplay.support.progress import progress_bar
from dagreplay.traces.detection import PROFILE, PROFILE_SUFFIX, Format, detect
from dagreplay.traces.files import TraceFile
from dagreplay.traces.folders import Found, subagents_of, traces_in
from dagreplay.traces.invalid import InvalidPlaysError
from dagreplay.traces.one_clock import on_one_clock
from dagreplay.traces.reading import Reading
from graphcore.errors import InputError
from graphcore.graph import Graph
from graphcore.validation import join_graphs

PATH_NOT_KEPT = "(not kept)"
"""Stands for the path of an agent's logs, which names its user and their projects."""


@attrs.frozen
class Source:
    path: str
    format: str


def read_inputs(paths: Sequence[str], reading: Reading) -> tuple[Graph, list[Source], tuple[Path, ...]]:
    """The graph, the format of each path, and every file that was found."""
    if not paths:
        raise InputError("No trace was given. Name a file or a folder, or - for standard input.")
    with TemporaryDirectory() as spool, collector_paused():
        found = [list(_files(path, Path(spool, str(n)), reading, len(paths) > 1)) for n, path in enumerate(paths)]
        sizes = {file: file.path.stat().st_size for files in found for file, _ in files}
        inputs: dict[tuple[Format, int], list[TraceFile]] = {}
        with progress_bar("Reading", sum(sizes.values())) as show:
            read_bytes = dict.fromkeys(sizes, 0)
            total_bytes = 0

            def advance(file: TraceFile, done_bytes: int) -> None:
                nonlocal total_bytes
                total_bytes += done_bytes - read_bytes[file]
                read_bytes[file] = done_bytes
                show(total_bytes)

            for number, (file, kind) in enumerate(entry for files in found for entry in files):
                watched = attrs.evolve(file, progress=partial(advance, file))
                inputs.setdefault((kind, 0 if kind.merges_files else number), []).append(watched)
            graph = join_graphs(_graphs(inputs, reading))
    sources = [_source(path, files) for path, files in zip(paths, found, strict=True) if files]
    return graph, sources, (*(file.path.absolute() for file in sizes), *[Path("/dev/stdin")] * ("-" in paths))


def _graphs(inputs: Mapping[tuple[Format, int], list[TraceFile]], reading: Reading) -> list[tuple[str, Graph]]:
    """Each input's name and graph, until there are as many plays as are wanted. Several agents' logs make one."""
    graphs, invalid = [], reading.invalid
    logs: list[tuple[str, int, Graph]] = []
    for (kind, _), files in inputs.items():
        left_out_before = invalid.left_out.total()
        try:
            graph = kind.read(files, reading)
        except InputError as error:
            all_were_invalid = invalid.left_out.total() > left_out_before
            one_of_several = len(files) == 1 < len(inputs)
            if not (invalid.skip and (all_were_invalid or one_of_several)):
                raise (InvalidPlaysError(*error.faults) if one_of_several else error) from None
            if not all_were_invalid:
                invalid.add(error.faults[0], "file")
            continue
        graphs.append((files[0].name, graph))
        logs += [(files[0].name, reading.origin_unix_ns, graph)] * kind.is_agent_log
        if reading.has_enough(len(graph.plays)):
            break
        if reading.plays_wanted:
            reading.plays_wanted -= len(graph.plays)
    if not graphs:
        raise InputError(*invalid.faults, "No valid play is left.")
    if invalid.faults:
        reading.estimate(invalid.summary(), f"The first fault: {invalid.faults[0]}")
    return [(logs[0][0], on_one_clock(logs))] if len(logs) == len(graphs) > 1 else graphs


def _source(path: str, files: Sequence[Found]) -> Source:
    kinds = dict.fromkeys(kind for _, kind in files)
    return Source(PATH_NOT_KEPT if any(kind.is_agent_log for kind in kinds) else path, ", ".join(k.name for k in kinds))


def _files(name: str, spool: Path, reading: Reading, one_of_several: bool) -> Iterator[Found]:
    path = Path(name).expanduser()
    if name == "-":
        file = _spooled("<stdin>", sys.stdin.buffer, spool)
    elif path.is_dir():
        yield from traces_in(path, reading)
        return
    elif path.is_fifo():
        with path.open("rb") as pipe:
            file = _spooled(name, pipe, spool)
    else:
        file = TraceFile(name, path)
    try:
        kind = PROFILE if path.suffix.lower() == PROFILE_SUFFIX and path.is_file() else detect(file)
    except InputError as error:
        if not (one_of_several and path.is_file()):
            raise
        reading.invalid.add(str(error), "file")
        reading.invalid.refuse()
    else:
        yield file, kind
        yield from subagents_of(file, kind)


def _spooled(name: str, stream: BinaryIO, spool: Path) -> TraceFile:
    """Readers look at a file more than once, which a pipe does not allow."""
    with spool.open("wb") as copy:
        shutil.copyfileobj(stream, copy)
    return TraceFile(name, spool)
