"""The one place that says whether a run folder is whole.

run.json holds a checksum of its own results and one of each file. A file whose checksum differs may only
have been saved another way, so it is the figures recomputed from it that decide.
"""

import hashlib
import math
import zlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import msgspec

from dagreplay.runs.format_1 import comparable_figures
from dagreplay.runs.layout import ADMISSIONS, GRAPH, MANIFEST, RECORDS, FileSum, Manifest

_READ_BYTES = 2**22
_RESULTS = (
    "origin_perf_ns",
    "options",
    "cut_off",
    "window",
    "counts",
    "metrics",
    "outcome",
    "verdict",
    "exit_code",
    "files",
)


def extended(file_sum: FileSum, data: bytes) -> FileSum:
    return FileSum(file_sum.lines + data.count(b"\n"), zlib.crc32(data, file_sum.crc32))


def results_crc32(stored: Mapping[str, object]) -> int:
    """Over the values in run.json, so that its layout does not matter."""
    return zlib.crc32(msgspec.json.encode([_plain(stored.get(name)) for name in _RESULTS], order="sorted"))


def _plain(value: object) -> object:
    """Tools that rewrite JSON turn 2.0 into 2."""
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    return int(value) if isinstance(value, float) and value.is_integer() else value


def damage(
    folder: Path,
    manifest: Manifest,
    recompute: Callable[[], Manifest],
    admissions_crc32: Callable[[], int],
    *,
    thorough: bool,
) -> Iterator[str]:
    """What is wrong with a folder. Unless `thorough`, records that match their checksum are taken as right."""
    with (folder / GRAPH).open("rb") as graph:
        if hashlib.file_digest(graph, "sha256").hexdigest() != manifest.trace_digest:
            yield f"{GRAPH} does not match the digest in {MANIFEST}"
    if not manifest.complete:
        return
    if missing := [name for name in manifest.files if not (folder / name).is_file()]:
        yield f"{missing[0]} is missing"
        return
    changed = {name for name, expected in manifest.files.items() if _crc32(folder / name) != expected.crc32}
    for name in changed:
        if (lines := _line_count(folder / name)) != manifest.files[name].lines:
            yield f"{name} has {lines:,} lines, but the run wrote {manifest.files[name].lines:,}"
    if ADMISSIONS in changed and admissions_crc32() != manifest.files[ADMISSIONS].crc32:
        yield f"{ADMISSIONS} has other admissions than the run wrote"
    has_checksums = bool(manifest.files)  # Format 1 has none.
    if not has_checksums and (lines := _line_count(folder / RECORDS)) != manifest.counts["requests"]:
        yield f"{RECORDS} has {lines:,} lines for {manifest.counts['requests']:,} requests"
    if thorough or RECORDS in changed or not has_checksums:
        yield from _disagreements(manifest, recompute())


def _line_count(path: Path) -> int:
    with path.open("rb") as file:
        return sum(not line.isspace() for line in file)


def _crc32(path: Path) -> int:
    crc32 = 0
    with path.open("rb", buffering=0) as file:
        while data := file.read(_READ_BYTES):
            crc32 = zlib.crc32(data, crc32)
    return crc32


def _disagreements(stored: Manifest, recomputed: Manifest) -> Iterator[str]:
    said, found = (_figures({**manifest.counts, **manifest.metrics}) for manifest in (stored, recomputed))
    for name in comparable_figures(stored, said) if stored.format_version == 1 else said:
        value, actual = said[name], found.get(name)
        if isinstance(value, float) and isinstance(actual, float) and math.isclose(value, actual, rel_tol=1e-9):
            continue
        if value != actual:
            yield f"{MANIFEST} has {name} = {value}, but the records give {actual}"


def _figures(table: Mapping[str, object], prefix: str = "") -> dict[str, object]:
    """Flattened, with names such as `ttft_ms.p99`."""
    flat: dict[str, object] = {}
    for key, value in table.items():
        flat[prefix + key] = "present" if isinstance(value, Mapping) else value
        if isinstance(value, Mapping):
            flat |= _figures(value, f"{prefix}{key}.")
    return flat
