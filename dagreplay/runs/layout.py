"""The files of a run folder."""

from typing import Any, Literal

from msgspec import Struct

from graphcore.options import CutOff

FORMAT_VERSION = 1

MANIFEST = "run.json"
RECORDS = "records.jsonl"
GRAPH = "graph.jsonl"
REPLICAS = "replicas.jsonl"
OUTPUTS = "outputs.jsonl"
SWEEP_MANIFEST = "sweep.json"
REPORT = "report.html"
RUN_FILES = (MANIFEST, RECORDS, GRAPH, REPLICAS, OUTPUTS)

Mode = Literal["sim", "live"]


class Manifest(Struct, kw_only=True):
    """run.json. It is written before the origin, and again, with `complete`, at the end."""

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
    first_failure: str | None = None
    cut_off: CutOff | None = None
    plays_never_started: list[str] = []
    counts: dict[str, int] = {}
    metrics: dict[str, Any] = {}
    verdict: str = ""
    exit_code: int = 1


class Output(Struct):
    """One line of outputs.jsonl: the reply to a frozen input, beside what was recorded."""

    request_id: str
    input_sha256: str
    recorded_model: str
    model: str
    recorded_output: str | None
    output: str
