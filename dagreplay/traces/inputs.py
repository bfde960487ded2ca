"""From the paths that a user names to one graph."""

import os
import shutil
import sys
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import BinaryIO

import attrs

from dagreplay.support.collector import collector_paused
from dagreplay.support.ownership import is_demo, kind_of
from dagreplay.support.progress import progress_bar
from dagreplay.traces.detection import Format, detect
from dagreplay.traces.files import TraceFile
from dagreplay.traces.reading import Reading
from graphcore.errors import InputError
from graphcore.graph import Graph
from graphcore.validation import join_graphs
from graphcore.wording import counted

_TRACE_ENDINGS = (".json", ".jsonl", ".ndjson", ".json.gz", ".jsonl.gz", ".ndjson.gz")
_SQLITE_SIDE_FILES = ("-wal", "-shm")
_BACKUP_ENDINGS = ("~", ".bak", ".orig")


@attrs.frozen
class Source:
    path: str
    format: str


def read_inputs(paths: Sequence[str], reading: Reading) -> tuple[Graph, list[Source], tuple[Path, ...]]:
    """The graph, the format of each path, and every file that was read."""
    if not paths:
        raise InputError("No trace was given. Name a file or a folder, or - for standard input.")
    with TemporaryDirectory() as spool, collector_paused():
        found = {n: list(_files(path, Path(spool, str(n)), reading)) for n, path in enumerate(paths)}
        sizes = {file: file.path.stat().st_size for files in found.values() for file, _ in files}
        inputs: dict[tuple[Format, int], list[TraceFile]] = {}
        with progress_bar("Reading", sum(sizes.values())) as show:
            before_bytes = 0
            for number, (file, kind) in enumerate(entry for files in found.values() for entry in files):
                watched = attrs.evolve(file, progress=partial(lambda base, done: show(base + done), before_bytes))
                inputs.setdefault((kind, 0 if kind.merges_files else number), []).append(watched)
                before_bytes += sizes[file]
            graph = join_graphs([(files[0].name, kind.read(files, reading)) for (kind, _), files in inputs.items()])
    names = {n: ", ".join(dict.fromkeys(kind.name for _, kind in files)) for n, files in found.items()}
    read = (*(file.path.absolute() for file in sizes), *[Path("/dev/stdin")] * ("-" in paths))
    return graph, [Source(path, names[number]) for number, path in enumerate(paths)], read


def _files(name: str, spool: Path, reading: Reading) -> Iterator[tuple[TraceFile, Format]]:
    path = Path(name).expanduser()
    if name == "-":
        file = _spooled("<stdin>", sys.stdin.buffer, spool)
    elif path.is_dir():
        yield from _folder_files(path, reading)
        return
    elif path.is_fifo():
        with path.open("rb") as pipe:
            file = _spooled(name, pipe, spool)
    else:
        file = TraceFile(name, path)
    yield file, detect(file)


def _spooled(name: str, stream: BinaryIO, spool: Path) -> TraceFile:
    """Readers look at a file more than once, which a pipe does not allow."""
    with spool.open("wb") as copy:
        shutil.copyfileobj(stream, copy)
    return TraceFile(name, spool)


def _is_result(folder: Path) -> bool:
    """Such as those under runs/, when the trace is the working directory."""
    return bool(kind_of(folder)) or is_demo(folder)


def _folder_files(folder: Path, reading: Reading) -> list[tuple[TraceFile, Format]]:
    def refuse(error: OSError) -> None:
        raise InputError(f"{error.filename}: cannot be read: {error.strerror}. Check its permissions.")

    paths = []
    seen = {folder.resolve()}

    def is_new(path: Path) -> bool:
        """A link must not bring in a trace twice."""
        real = Path(os.path.realpath(path))
        if path.name.startswith((".", "__MACOSX")) or path.name.endswith(_SQLITE_SIDE_FILES) or real in seen:
            return False
        seen.add(real)
        return True

    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        folders[:] = [name for name in sorted(folders) if is_new(path := Path(parent, name)) and not _is_result(path)]
        paths += [path for name in sorted(names) if is_new(path := Path(parent, name))]
    found, skipped = [], []
    for path in sorted(paths, key=Path.as_posix):
        file = TraceFile(str(path), path)
        if path.name.endswith(_BACKUP_ENDINGS) or path.is_fifo():
            skipped.append(path.name)
            continue
        try:
            found.append((file, detect(file)))
        except InputError:
            if path.name.lower().endswith(_TRACE_ENDINGS):  # A broken trace must not vanish from the run.
                raise
            skipped.append(path.name)
    if not found:
        raise InputError(f"{folder}: holds no trace file. Name the folder that has the .json or .jsonl files.")
    if skipped:
        reading.note(f"{folder}: skipped {counted(len(skipped), 'file')} that held no trace: {', '.join(skipped[:3])}.")
    return found
