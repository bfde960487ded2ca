"""Writes a run folder as the run goes."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import attrs
import msgspec

from dagreplay.output import create, replacing
from dagreplay.runs.graph_file import write_graph
from dagreplay.runs.layout import (
    GRAPH,
    MANIFEST,
    OUTPUTS,
    RECORDS,
    REPLICAS,
    REPORT,
    RUN_FILES,
    SWEEP_MANIFEST,
    Manifest,
    Mode,
)
from dagreplay.runs.summary import concluded
from dagreplay.runs.tally import RecordBuffer, Tally
from dagreplay.traces.trace import PathLike, Trace
from dagreplay.version import VERSION
from graphcore.errors import InputError, RunError
from graphcore.options import Ending
from graphcore.record import FAILURES, Record

_encode_lines = msgspec.json.Encoder().encode_lines


def check_folder(out: PathLike | None, *, overwrite: bool) -> None:
    """Refuses an unusable --out before any long work."""
    if out is None:
        return
    if Path(out).is_file() or Path(out, SWEEP_MANIFEST).exists():
        raise InputError(f"{out} is a file, or holds a sweep. Give the run a folder of its own.")
    if not overwrite and any(Path(out, name).exists() for name in RUN_FILES):
        raise InputError(f"{out} already holds a run. Choose another --out, or pass --overwrite.")


def new_folder(label: str) -> Path:
    stem = f"{datetime.now().astimezone():%Y%m%d-%H%M%S}-{label}"
    for attempt in itertools.count(1):
        folder = Path("runs", stem if attempt == 1 else f"{stem}-{attempt}")
        try:
            folder.mkdir(parents=True)
        except FileExistsError:
            continue
        except OSError as error:
            raise InputError(f"{folder} cannot be made: {error.strerror}. Name a folder with --out.") from None
        break
    return folder


class RunWriter(RecordBuffer):
    def __init__(self, trace: Trace, mode: Mode, out: PathLike | None, *, overwrite: bool) -> None:
        super().__init__(Tally(trace.graph))
        check_folder(out, overwrite=overwrite)
        self.folder = new_folder(mode) if out is None else Path(out)
        self._trace, self._mode = trace, mode
        self._private = mode == "live" and bool(trace.graph.frozen_inputs)
        self._first_failure: str | None = None
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            for name in (*RUN_FILES, REPORT) if overwrite else ():
                (self.folder / name).unlink(missing_ok=True)
            if self._private and not any(self.folder.iterdir()):
                self.folder.chmod(0o700)
            for name in (RECORDS, OUTPUTS, REPLICAS):
                create(self.folder / name, private=self._private).close()
            with create(self.folder / GRAPH, private=self._private) as file:
                self._digest = write_graph(trace.graph, file)
        except OSError as error:
            raise InputError(f"{self.folder} cannot be written: {error.strerror}. Choose another --out.") from None

    def begin(self, origin_ns: int, options: dict[str, Any], server: dict[str, Any], notes: Sequence[str]) -> None:
        self.manifest = Manifest(
            dagreplay_version=VERSION,
            mode=self._mode,
            origin_perf_ns=origin_ns,
            started_at=datetime.now(UTC).isoformat(),
            sources=[attrs.asdict(source) for source in self._trace.sources],
            trace_digest=self._digest,
            private=self._private,
            options={**self._trace.options(), **options},
            server=server,
            notes=[*self._trace.notes, *notes],
        )
        self._write_manifest()

    def append(self, name: str, rows: Iterable[object]) -> None:
        with self._writing(), (self.folder / name).open("ab") as file:
            file.write(_encode_lines(rows))

    def finish(self, ending: Ending) -> Manifest:
        self.flush()
        self.manifest.first_failure = self._first_failure
        self.manifest = concluded(self.manifest, self.tally, ending, complete=True)
        self._write_manifest()
        return self.manifest

    def _store(self, records: list[Record]) -> None:
        if self._first_failure is None and (failed := next((r for r in records if r.status in FAILURES), None)):
            self._first_failure = f"{failed.request_id}: {failed.error}"
        self.append(RECORDS, records)

    def _write_manifest(self) -> None:
        content = msgspec.json.format(msgspec.json.encode(self.manifest, enc_hook=_plain))
        with self._writing(), replacing(self.folder / MANIFEST, private=self._private) as file:
            file.write(content + b"\n")

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise RunError(
                f"The run stopped because {self.folder} cannot be written: {error.strerror}. "
                "The records so far are kept. Free some space, or choose another --out."
            ) from None


def _plain(value: Any) -> object:
    """Options from a notebook are often numpy scalars."""
    return value.item()
