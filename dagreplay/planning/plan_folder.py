"""The files of a plan's folder. The manifest holds the whole result, so opening it needs no `hardware` extra."""

import zlib
from itertools import count
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from dagreplay.capacity.rows import Bottleneck, PointRow
from dagreplay.capacity.sweep_folder import POINTS, read_points
from dagreplay.support.output import replacing
from dagreplay.support.ownership import PLAN_FILES, REPORT, OutputFolder, is_report
from graphcore.errors import InputError

FORMAT_VERSION = 1
PLAN_MANIFEST, _, PLAN_CSV = PLAN_FILES


class Cost(Struct, kw_only=True):
    """Of the GPUs alone, under the load at all hours, in the currency of the prices."""

    hour: float
    million_output_tokens: float | None
    million_tokens: float | None
    """Input, cached or not, and output."""
    lane_month: float | None


class Choice(Struct, kw_only=True):
    """A layout that met the targets in simulations of the whole load."""

    gpu: str
    gpus: int
    layout: str
    router: str | None
    """None for one replica."""
    host_gb: float
    """In all."""
    cost: Cost | None
    gpus_low: int | None
    gpus_high: int | None
    """With `gpus_low`, the search's interval. None is an end that is not known."""
    error: float
    """In step times. Nine of ten estimates like this one were closer to the real server."""
    gpus_if_faster: int | None
    gpus_if_slower: int | None
    """On a server that is off by that error. None if no number that was tried would do."""
    bottleneck: Bottleneck | None
    """What gives out first with fewer GPUs."""
    figures: PointRow
    window_attainments: list[float]
    """`figures` pools these windows."""
    server: dict[str, Any]
    commands: dict[str, str]
    """What to start, by its role."""
    notes: list[str]
    file: str = ""
    """Its server file, within the plan's folder."""


class Tried(Struct, kw_only=True):
    """A layout at one size, under the whole load or one part in `load_divisor`."""

    gpu: str
    gpus: int
    layout: str
    router: str | None
    host_gb: float
    load_divisor: int
    is_screening: bool
    figures: PointRow

    @property
    def output_tokens_per_gpu_s(self) -> float:
        return (self.figures.output_tokens_per_s or 0) / self.gpus


class PlanManifest(Struct, kw_only=True):
    format_version: int = FORMAT_VERSION
    dagreplay_version: str
    started_at: str
    sources: list[dict[str, str]]
    trace_digest: str
    options: dict[str, Any]
    model: dict[str, Any]
    targets: dict[str, float | None]
    gpu_price: dict[str, float]
    cautions: list[str]
    complete: bool = False
    server_files: dict[str, int] = {}
    """The CRC-32 of each, which tells it from one that the user has edited."""
    choices: list[Choice] = []
    """The cheapest first."""
    without_answer: dict[str, str] = {}
    """For each type of GPU that has no choice, why."""
    reachable: dict[str, dict[str, float]] = {}
    """For each type of GPU that misses the targets even when idle, the nearest that it meets."""
    ruled_out: list[str] = []
    failures: list[str] = []
    tried: list[Tried] = []


def read_plan(folder: Path) -> PlanManifest:
    try:
        manifest = msgspec.json.decode((folder / PLAN_MANIFEST).read_bytes(), type=PlanManifest)
    except (OSError, msgspec.DecodeError) as error:
        raise InputError(f"{folder}: not a readable plan folder ({error}). Name the --out of a plan.") from None
    if manifest.format_version != FORMAT_VERSION:
        raise InputError(f"{folder}: has format version {manifest.format_version}. Upgrade dagreplay.")
    return manifest


def write_plan(folder: Path, manifest: PlanManifest) -> None:
    with replacing(folder / PLAN_MANIFEST) as file:
        file.write(msgspec.json.format(msgspec.json.encode(manifest)) + b"\n")


def prepare_plan_folder(out: OutputFolder, manifest: PlanManifest, *, overwrite: bool) -> None:
    """Keeps the simulations of an earlier plan, which hold for other prices, GPUs and limits too."""
    folder = out.path
    if (folder / REPORT).exists() and not is_report(folder / REPORT):
        raise InputError(f"{folder / REPORT} is not a dagreplay report, so it is never replaced. Choose another --out.")
    earlier = _earlier_plan(out, overwrite=overwrite)
    if earlier and not overwrite:
        for name in ("dagreplay_version", "trace_digest", "options", "model", "targets"):
            if getattr(earlier, name) != getattr(manifest, name):
                what = name.replace("_", " ")
                raise InputError(
                    f"{folder} holds a plan that differs in its {what}. Change --out, or pass --overwrite."
                )
    kept = [] if overwrite else list(read_points(folder).values())
    for name, crc32 in earlier.server_files.items() if earlier else ():
        if (path := folder / Path(name).name).is_file() and zlib.crc32(path.read_bytes()) == crc32:
            path.unlink()
    if overwrite:
        out.clear()
    write_plan(folder, manifest)
    with replacing(folder / POINTS) as file:  # Rewritten, in case its last line was torn.
        file.write(msgspec.json.Encoder().encode_lines(kept))


def _earlier_plan(out: OutputFolder, *, overwrite: bool) -> PlanManifest | None:
    if not out.holds_earlier_work():
        return None
    try:
        return read_plan(out.path)
    except InputError:
        if overwrite:
            return None
        raise


def write_server_file(folder: Path, manifest: PlanManifest, stem: str, text: str) -> str:
    """Under a name that no file has, so that one which the user has edited or put there is kept."""
    names = (f"{stem}.toml" if number == 1 else f"{stem}-{number}.toml" for number in count(1))
    name = next(name for name in names if not (folder / name).exists())
    with replacing(folder / name) as file:
        file.write(text.encode())
    manifest.server_files[name] = zlib.crc32(text.encode())
    return name
