"""Writes a run folder as the run goes."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import attrs
import msgspec

from dagreplay.runs.integrity import extended, results_crc32
from dagreplay.runs.layout import ADMISSIONS, APPENDED_FILES, GRAPH, MANIFEST, RECORDS, FileSum, Manifest, Mode, Opening
from dagreplay.runs.tally import RecordBuffer, new_tally
from dagreplay.runs.verdict import concluded
from dagreplay.support.basics import PathLike, as_stored
from dagreplay.support.interrupts import Signalled
from dagreplay.support.output import create, replacing
from dagreplay.support.ownership import OPTIONAL_RUN_FILES, RUN_FILES, OutputFolder
from dagreplay.support.version import VERSION
from dagreplay.traces.graph_file import write_graph
from dagreplay.traces.trace import Trace
from graphcore.admission import Admission
from graphcore.errors import InputError, RunError
from graphcore.options import Ending, ReplayOptions
from graphcore.record import FAILURES, Record

_encode_lines = msgspec.json.Encoder().encode_lines


def check_folder(out: PathLike | None, *, overwrite: bool) -> None:
    """Refuses an unusable --out before any long work."""
    if out is not None:
        OutputFolder(Path(out), "run").require_free(overwrite=overwrite)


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


@contextmanager
def writing_run(
    trace: Trace, mode: Mode, out: PathLike | None, *, overwrite: bool, steady: bool = False
) -> Iterator["RunWriter"]:
    folder = OutputFolder(new_folder(mode) if out is None else Path(out), "run", trace.files)
    with folder.locked():
        folder.require_free(overwrite=overwrite)
        try:
            yield RunWriter(trace, mode, folder, steady=steady)
        except BaseException:
            if not (folder.path / MANIFEST).exists():  # Without it, nothing would show that these files are ours.
                for name in (*RUN_FILES, *OPTIONAL_RUN_FILES):
                    (folder.path / name).unlink(missing_ok=True)
            raise


class RunWriter(RecordBuffer):
    def __init__(self, trace: Trace, mode: Mode, folder: OutputFolder, *, steady: bool) -> None:
        super().__init__(new_tally(trace.graph, steady=steady))
        self._admissions: list[Admission] = []
        self.folder = folder.path
        self._trace, self._mode = trace, mode
        self._private = mode == "live" and bool(trace.graph.frozen_inputs)
        self._first_failure: str | None = None
        self._sums = dict.fromkeys(APPENDED_FILES, FileSum())
        try:
            folder.clear()
            if self._private and not any(self.folder.iterdir()):
                self.folder.chmod(0o700)
            for name in APPENDED_FILES:
                create(self.folder / name, private=self._private).close()
            with create(self.folder / GRAPH, private=self._private) as file:
                self._digest = write_graph(trace.graph, file)
        except OSError as error:
            raise InputError(f"{self.folder} cannot be written: {error.strerror}. Choose another --out.") from None

    def begin(
        self,
        origin_ns: int,
        replay: ReplayOptions,
        options: dict[str, Any],
        server: dict[str, Any],
        notes: Sequence[str],
    ) -> None:
        self._opening = Opening(
            dagreplay_version=VERSION,
            mode=self._mode,
            origin_perf_ns=origin_ns,
            started_at=datetime.now(UTC).isoformat(),
            sources=[attrs.asdict(source) for source in self._trace.sources],
            trace_digest=self._digest,
            private=self._private,
            options=as_stored({**self._trace.options(), **attrs.asdict(replay), **options}),
            server=as_stored(server),
            notes=[*self._trace.notes, *notes],
            cautions=self._trace.cautions(sets_arrivals=bool(replay.lanes or replay.rate), steady=replay.steady),
        )
        self._write_manifest(self._opening)

    def caution(self, text: str) -> None:
        self._opening.cautions.append(text)

    def admitted(self, admission: Admission) -> None:
        self._admissions.append(admission)

    def flush(self) -> None:
        if self._admissions:  # Before their records, in case the run is killed between.
            self.append(ADMISSIONS, self._admissions)
            self._admissions = []
        super().flush()

    def create(self, name: str) -> Path:
        """One of the optional files, empty."""
        with self._writing():
            create(self.folder / name, private=self._private).close()
        return self.folder / name

    def append(self, name: str, rows: Iterable[object]) -> None:
        lines = _encode_lines(rows)
        if name not in self._sums:
            self.create(name)
        self._sums[name] = extended(self._sums.get(name, FileSum()), lines)
        with self._writing(), (self.folder / name).open("ab") as file:
            file.write(lines)

    def finish(self, ending: Ending, signalled: Signalled | None) -> Manifest:
        manifest = concluded(self._opening, self.settled(), ending, complete=True)
        manifest.first_failure, manifest.files = self._first_failure, self._sums
        if signalled and ending.cut_off:
            manifest.exit_code = signalled.exit_code
        manifest.results_crc32 = results_crc32(as_stored(manifest))
        self._write_manifest(manifest)
        return manifest

    def _store(self, records: list[Record]) -> None:
        if self._first_failure is None and (failed := next((r for r in records if r.status in FAILURES), None)):
            self._first_failure = f"{failed.request_id}: {failed.error}"
        self.append(RECORDS, records)

    def _write_manifest(self, manifest: Opening) -> None:
        with replacing(self.folder / MANIFEST, private=self._private) as file:
            file.write(msgspec.json.format(msgspec.json.encode(manifest)) + b"\n")

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise RunError(
                f"The run stopped because {self.folder} cannot be written: {error.strerror}. "
                "The records so far are kept. Free some space, or choose another --out."
            ) from None
