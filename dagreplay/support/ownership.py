"""The one place that decides what may be replaced: never an input, and in a folder only what dagreplay wrote."""

import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal

import attrs

from graphcore.errors import InputError

if sys.platform != "win32":
    import fcntl

RUN_FILES = ("run.json", "records.jsonl", "graph.jsonl", "replicas.jsonl", "outputs.jsonl")
OPTIONAL_RUN_FILES = ("admissions.jsonl", "scraped.jsonl")
SWEEP_FILES = ("sweep.json", "points.jsonl", "sweep.csv")
PLAN_FILES = ("plan.json", "points.jsonl", "plan.csv")
REPORT, COMPARISON = "report.html", "comparison.html"
DEMO_RUNS, DEMO_TRACE = ("simulated", "live"), "trace.jsonl"

FolderKind = Literal["run", "sweep", "plan"]
_FILES: dict[FolderKind, tuple[str, ...]] = {  # The manifest comes first.
    "run": (*RUN_FILES, *OPTIONAL_RUN_FILES),
    "sweep": SWEEP_FILES,
    "plan": PLAN_FILES,
}
_MARK_WITHIN_BYTES = 2**16
_MANIFEST_MARK = rb'"dagreplay_version"\s*:'
_DEMO_MARK = rb'"format": "built-in example"'
_PAGE_MARK = rb'<meta name="generator" content="dagreplay">'
_JOURNAL_MARK = rb"\ASQLite format 3\0.{52}dagr"
# What `report` and `export` write into a run's folder, each with a pattern that tells it from a user's file.
_DERIVED_MARKS = {
    REPORT: _PAGE_MARK,
    COMPARISON: _PAGE_MARK,
    "records.csv": rb"\Arequest_id,play_id,session_id,lane,",
    "records.parquet": rb"\APAR1.*due_perf_ns",
    "trace.pftrace": rb"\A(\n|\Z)",
    "aiperf/profile_export.jsonl": rb'"worker_id":"dagreplay"|\A\Z',
    "aiperf/profile_export_aiperf.json": rb'"exported_by": "dagreplay',
}


def _has_mark(path: Path, mark: bytes) -> bool:
    """Looks at both ends of a file, since Parquet keeps its column names last."""
    if not path.is_file():
        return False
    with suppress(OSError), path.open("rb") as file:
        ends = file.read(_MARK_WITHIN_BYTES)
        file.seek(max(len(ends), path.stat().st_size - _MARK_WITHIN_BYTES))
        return bool(re.search(mark, ends + file.read(), re.DOTALL))
    return False


def kind_of(folder: Path) -> FolderKind | None:
    return next((kind for kind, names in _FILES.items() if _has_mark(folder / names[0], _MANIFEST_MARK)), None)


def is_demo(folder: Path) -> bool:
    return _has_mark(folder / DEMO_RUNS[0] / RUN_FILES[0], _DEMO_MARK) and (folder / DEMO_TRACE).is_file()


def is_report(path: Path) -> bool:
    return _has_mark(path, _PAGE_MARK)


def _require_no_input(path: Path, inputs: Iterable[Path]) -> None:
    for given in inputs:
        with suppress(OSError):
            if path.samefile(given):
                raise InputError(f"{path} is an input of this command, so it is never replaced. Choose another --out.")


def require_replaceable(path: Path, *, overwrite: bool, inputs: Iterable[Path] = ()) -> None:
    """For a single output file."""
    if not path.exists():
        return
    if not path.is_file():
        raise InputError(f"{path} is not a regular file. Name a file to write.")
    _require_no_input(path, inputs)
    real = path.resolve()
    if (kind := kind_of(real.parent)) and real.name in _FILES[kind]:
        raise InputError(f"{path} is part of a {kind}, so it is never replaced alone. Choose another --out.")
    # A journal that is in use is not opened, since that would drop this process's locks on it.
    if real.name.endswith("-wal") or Path(f"{real}-wal").exists() or _has_mark(real, _JOURNAL_MARK):
        raise InputError(f"{path} is a recording, so it is never replaced. Choose another --out.")
    if not overwrite:
        raise InputError(f"{path} exists. Choose another name, or pass --overwrite.")


@attrs.frozen
class OutputFolder:
    path: Path
    kind: FolderKind
    inputs: tuple[Path, ...] = ()

    def holds_earlier_work(self) -> bool:
        """Refuses the folder if writing there would harm a file that is not from an earlier run or sweep."""
        found = kind_of(self.path)
        if self.path.is_file() or found not in (None, self.kind):
            raise InputError(f"{self.path} is a file, or holds a {found}. Give the {self.kind} a folder of its own.")
        for name in _FILES[self.kind]:
            _require_no_input(self.path / name, self.inputs)
            if not found and os.path.lexists(self.path / name):
                raise InputError(
                    f"{self.path / name} is not part of a dagreplay {self.kind}, so it is never replaced. "
                    "Choose another --out."
                )
        return bool(found)

    def require_free(self, *, overwrite: bool) -> None:
        """Also worth calling before any long work."""
        if self.holds_earlier_work() and not overwrite:
            raise InputError(f"{self.path} already holds a {self.kind}. Choose another --out, or pass --overwrite.")

    def clear(self) -> None:
        """Removes the earlier work and all that was made from it. The manifest vouches for the rest, so goes last."""
        if not self.holds_earlier_work():
            return
        derived = [self.path / name for name, mark in _DERIVED_MARKS.items() if _has_mark(self.path / name, mark)]
        for path in (*derived, *(self.path / name for name in reversed(_FILES[self.kind]))):
            path.unlink(missing_ok=True)
        for parent in {path.parent for path in derived} - {self.path}:
            with suppress(OSError):
                parent.rmdir()

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Makes the folder, and keeps other writers out until this block or this process ends."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"{self.path} cannot be written: {error.strerror}. Choose another --out.") from None
        if sys.platform == "win32":
            yield
            return
        descriptor = os.open(self.path, os.O_RDONLY)
        try:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise InputError(f"{self.path} is being written by another run. Choose another --out.") from None
            except OSError:
                pass  # Some network file systems cannot lock a folder.
            yield
        finally:
            with suppress(OSError):
                fcntl.flock(descriptor, fcntl.LOCK_UN)  # A forked child would otherwise keep the lock.
            os.close(descriptor)
