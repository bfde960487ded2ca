"""`export`: a run in other tools' formats."""

from io import BytesIO
from pathlib import Path
from typing import BinaryIO, Literal

import polars as pl

from dagreplay.runs.run import RunLike, load_run
from dagreplay.support.basics import PathLike
from dagreplay.support.output import replacing
from dagreplay.support.ownership import require_replaceable
from dagreplay.traces.detection import require_no_trace
from graphcore.errors import InputError

ExportFormat = Literal["parquet", "csv", "perfetto", "aiperf"]
_DEFAULT_NAMES = {"parquet": "records.parquet", "csv": "records.csv", "perfetto": "trace.pftrace", "aiperf": "aiperf"}


def export(run: RunLike, to: ExportFormat, *, out: PathLike | None = None, overwrite: bool = False) -> Path:
    """Write a run's records as Parquet or CSV, as a Perfetto trace, or as a folder of AIPerf's profile_export files."""
    if to not in _DEFAULT_NAMES:
        raise InputError(f"There is no export to {to!r}. Choose from: {', '.join(_DEFAULT_NAMES)}.")
    run = load_run(run)
    path = run.folder / _DEFAULT_NAMES[to] if out is None else Path(out)
    if to == "aiperf":
        from dagreplay.reporting.aiperf import AIPERF_FILES

        writers = {path / name: write for name, write in AIPERF_FILES.items()}
    elif to == "perfetto":
        from dagreplay.reporting.perfetto_trace import write_perfetto

        writers = {path: write_perfetto}
    else:
        writers = {path: lambda run, file: (write_csv if to == "csv" else _write_parquet)(run.records, file)}
    for target in writers:
        require_replaceable(target, overwrite=overwrite, inputs=run.source_files)
        require_no_trace(target)
    for target, write in writers.items():
        with replacing(target, private=run.manifest.private) as file:
            write(run, file)
    return path


def _write_parquet(frame: pl.DataFrame, file: BinaryIO) -> None:
    """Through memory, since polars would report a full disk as an error of its own, without the cause."""
    frame.write_parquet(content := BytesIO())
    file.write(content.getbuffer())


def write_csv(frame: pl.DataFrame, file: BinaryIO) -> None:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    frame.with_columns(pl.col(pl.String).str.replace(r"^(\s*[=+\-@]|[\t\r])", "'${1}")).write_csv(file)
