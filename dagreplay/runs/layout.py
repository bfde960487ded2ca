"""The files of a run folder."""

from typing import Any, Literal

from msgspec import Struct

from dagreplay.runs.results import Counts, Metrics
from dagreplay.runs.targets import Targets
from dagreplay.support.ownership import OPTIONAL_RUN_FILES, RUN_FILES
from graphcore.declaring import stored_as
from graphcore.options import CutOff, Ending, ReplayOptions
from graphcore.window import Window

FORMAT_VERSION = 2

MANIFEST, RECORDS, GRAPH, REPLICAS, OUTPUTS = RUN_FILES
ADMISSIONS, SCRAPED = OPTIONAL_RUN_FILES
APPENDED_FILES = (RECORDS, REPLICAS, OUTPUTS)

Mode = Literal["sim", "live", "imported"]
Outcome = Literal["ok", "cut_off", "stalled", "missed", "failed", "incomplete"]


class Opening(Struct, kw_only=True):
    """run.json as it is written before the origin."""

    format_version: int = FORMAT_VERSION
    dagreplay_version: str
    mode: Mode
    complete: bool = False
    origin_perf_ns: int
    started_at: str
    sources: list[dict[str, str]]
    trace_digest: str
    private: bool = False
    """Whether the folder holds recorded text."""
    options: dict[str, Any]
    server: dict[str, Any]
    notes: list[str]
    cautions: list[str] = []
    """What a reader must know before any figure. The summary opens with these."""

    @property
    def replay(self) -> ReplayOptions:
        return stored_as(ReplayOptions, self.options)

    @property
    def targets(self) -> Targets:
        return stored_as(Targets, self.options)

    @property
    def replicas(self) -> int:
        """Or URLs."""
        return len(self.server["endpoints"]) if "endpoints" in self.server else self.server.get("replicas", 1)

    @property
    def loose_lengths(self) -> bool:
        return bool(self.options.get("loose_lengths"))


class FileSum(Struct, frozen=True):
    lines: int = 0
    crc32: int = 0


class Manifest(Opening, kw_only=True):
    """run.json as it is written again at the end."""

    first_failure: str | None = None
    cut_off: CutOff | None = None
    window: Window | None = None
    client_stall_ns: int = 0
    plays_never_started: list[str]
    counts: Counts
    metrics: Metrics
    outcome: Outcome
    verdict: str
    exit_code: int
    files: dict[str, FileSum] = {}
    results_crc32: int | None = None

    def ending(self) -> Ending:
        return Ending(self.cut_off, self.counts["rejected_notices"], self.client_stall_ns, self.window)


class Output(Struct):
    """One line of outputs.jsonl: the reply to a frozen input, beside what was recorded."""

    request_id: str
    input_sha256: str
    recorded_model: str
    model: str
    recorded_output: str | None
    output: str
