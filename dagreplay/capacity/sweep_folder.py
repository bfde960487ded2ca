"""The files of a sweep folder."""

import re
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

import msgspec
from msgspec import Struct

from dagreplay.capacity.options import Axis
from dagreplay.capacity.rows import PointRow
from dagreplay.support.output import replacing
from dagreplay.support.ownership import REPORT, SWEEP_FILES, OutputFolder, is_report, kind_of
from graphcore.errors import InputError, RunError

FORMAT_VERSION = 2
SWEEP_MANIFEST, POINTS, CSV = SWEEP_FILES
Values = dict[str, Any]
IDLE = -1
POINT_RUNS, PREDICTION = "points", "predicted"
"""The folders within a live sweep's."""
_NAME_CHARS = 100


class SweepManifest(Struct, kw_only=True):
    format_version: int = FORMAT_VERSION
    dagreplay_version: str
    mode: Literal["sim", "live"] = "sim"
    started_at: str | None = None
    sources: list[dict[str, str]] = []
    trace_digest: str
    plays: int
    options: dict[str, Any]
    server: dict[str, Any]
    targets: dict[str, float | None]
    vary: dict[str, list[Any]]
    find: Axis | None
    cautions: list[str] = []
    has_prediction: bool = False
    complete: bool = False
    points: list[Values] = []
    """Those that the table holds, in its order."""


class Trial(Struct, omit_defaults=True):
    """One simulation or live run. A point of a grid is one, and a point of a search has one for each window."""

    values: Values
    window: int | None = None
    """Its number among its point's windows, or `IDLE` for the run on an idle server that begins a search."""
    window_s: float | None = None

    def key(self) -> bytes:
        return point_key(
            {"values": self.values, "window": self.window, "window_s": self.window_s and float(self.window_s)}
        )

    def name(self) -> str:
        """Fit for a folder."""
        parts = {**self.values, **({} if self.window is None else {"window": self.window})}
        text = ",".join(f"{key}={value}" for key, value in parts.items())
        safe = re.sub(r"[^\w.,=+-]", "_", text, flags=re.ASCII)[:_NAME_CHARS]
        return safe if safe == text else f"{safe}-{zlib.crc32(point_key(parts)):08x}"


class StoredPoint(Trial, kw_only=True, omit_defaults=True):
    """One line of points.jsonl, which is what lets a sweep resume."""

    row: PointRow
    crc32: int | None = None

    def sealed(self) -> "StoredPoint":
        """Columns that are null do not count, so that a column added later leaves the checksum valid."""
        known = {name: value for name, value in msgspec.structs.asdict(self.row).items() if value not in (None, "")}
        return msgspec.structs.replace(self, crc32=zlib.crc32(point_key(_as_text(self.values | known))))


def _as_text(value: Any) -> Any:
    """Tools that rewrite JSON turn 2.0 into 2."""
    if isinstance(value, dict):
        return {name: _as_text(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_as_text, value))
    return str(float(value)) if isinstance(value, int | float) else value


def point_key(values: Values) -> bytes:
    return msgspec.json.encode(values, order="sorted")


def read_points(folder: Path) -> dict[bytes, StoredPoint]:
    content = (folder / POINTS).read_bytes() if (folder / POINTS).exists() else b""
    try:
        points = msgspec.json.Decoder(StoredPoint).decode_lines(content[: content.rfind(b"\n") + 1])
    except msgspec.DecodeError as error:
        raise InputError(f"{folder / POINTS}: is damaged ({error}). Start again with --overwrite.") from None
    if any(point.crc32 not in (None, point.sealed().crc32) for point in points):
        raise InputError(f"{folder / POINTS}: is damaged, since a row was edited. Start again with --overwrite.")
    return {point.key(): point for point in points}


def read_manifest(folder: Path) -> SweepManifest:
    try:
        manifest = msgspec.json.decode((folder / SWEEP_MANIFEST).read_bytes(), type=SweepManifest)
    except (OSError, msgspec.DecodeError) as error:
        raise InputError(f"{folder}: not a readable sweep folder ({error}). Name the --out of a sweep.") from None
    if manifest.format_version not in range(1, FORMAT_VERSION + 1):
        raise InputError(f"{folder}: has format version {manifest.format_version}. Upgrade dagreplay.")
    return manifest


def prepare_folder(out: OutputFolder, manifest: SweepManifest, *, overwrite: bool, has_python: bool) -> None:
    folder = out.path
    if (folder / REPORT).exists() and not is_report(folder / REPORT):
        raise InputError(f"{folder / REPORT} is not a dagreplay report, so it is never replaced. Choose another --out.")
    if overwrite:
        _clear_live_runs(out)
        out.clear()
    elif out.holds_earlier_work():
        earlier = read_manifest(folder)
        basis = ("dagreplay_version", "mode", "trace_digest", "options", "server", "targets")
        changed = [name for name in basis if getattr(earlier, name) != getattr(manifest, name)]
        if (changed or has_python) and read_points(folder):
            why = f"another {changed[0].replace('_', ' ')}" if changed else "a Python function that may have changed"
            raise InputError(f"{folder} holds a sweep with {why}. Choose another --out, or pass --overwrite.")
    kept = list(read_points(folder).values())
    write_manifest(folder, manifest)
    with replacing(folder / POINTS) as file:  # Rewritten, in case its last line was torn.
        file.write(msgspec.json.Encoder().encode_lines(kept))


def holds_live_sweep(folder: Path) -> bool:
    with suppress(InputError):
        return read_manifest(folder).mode == "live"
    return False


def _clear_live_runs(out: OutputFolder) -> None:
    if not holds_live_sweep(out.path):
        return
    inner = [OutputFolder(path, "run", out.inputs) for path in (out.path / POINT_RUNS).glob("*")]
    inner.append(OutputFolder(out.path / PREDICTION, "sweep", out.inputs))
    # All are looked at first, since one may be the trace.
    for folder in [folder for folder in inner if kind_of(folder.path) == folder.kind and folder.holds_earlier_work()]:
        folder.clear()
        with suppress(OSError):
            folder.path.rmdir()


def write_manifest(folder: Path, manifest: SweepManifest) -> None:
    with replacing(folder / SWEEP_MANIFEST) as file:
        file.write(msgspec.json.format(msgspec.json.encode(manifest)) + b"\n")


def append_point(folder: Path, point: StoredPoint) -> None:
    try:
        with (folder / POINTS).open("ab") as file:
            file.write(msgspec.json.encode(point.sealed()) + b"\n")
    except OSError as error:
        raise RunError(f"{folder / POINTS} cannot be written: {error.strerror}. Free some space, and resume.") from None
