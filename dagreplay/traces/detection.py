"""The table of formats, and how a file's content tells them apart."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib import import_module
from itertools import islice
from operator import attrgetter
from pathlib import Path

import attrs

from dagreplay.traces.files import TraceFile
from dagreplay.traces.formats import length_table
from dagreplay.traces.formats.request_table import REQUIRED_COLUMNS
from dagreplay.traces.reading import Reading, RowError
from dagreplay.traces.schema import given_fields
from dagreplay.traces.tables import find_header
from graphcore.errors import InputError
from graphcore.graph import Graph

Reader = Callable[[Sequence[TraceFile], Reading], Graph]


@attrs.frozen
class Format:
    name: str
    reader: str
    """As module:function, or module:object.method, within `formats`. It is imported on use."""
    merges_files: bool = False
    """Whether all files of this format make one input."""
    is_agent_log: bool = False
    """Whether it lies among a person's own files, so that even its path is private."""

    def read(self, files: Sequence[TraceFile], reading: Reading) -> Graph:
        module, function = self.reader.split(":")
        reader: Reader = attrgetter(function)(import_module(f"dagreplay.traces.formats.{module}"))
        return reader(files, reading)


AGENTIC_V2 = Format("agentic Mooncake v2", "agentic:read")
AGENTIC_V1 = Format("agentic Mooncake v1", "mooncake:read_agentic_v1")
MOONCAKE = Format("Mooncake", "mooncake:read_plain")
WEKA = Format("Weka", "weka.reader:read", merges_files=True)
DYNAMO = Format("Dynamo request trace", "dynamo:read", merges_files=True)
APPLIED_COMPUTE = Format("Applied Compute", "applied_compute:read")
CLAUDE_CODE = Format("Claude Code", "agent_logs.claude_code:read", merges_files=True, is_agent_log=True)
CODEX = Format("Codex", "agent_logs.codex:read", merges_files=True, is_agent_log=True)
TRACELAB = Format("TraceLab", "tracelab:read", merges_files=True)
OPENTELEMETRY = Format("OpenTelemetry", "otel.reader:read", merges_files=True)
BAILIAN = Format("Bailian", "bailian:read")
REQUEST_TABLE = Format("request table", "request_table:read")
BRANCH_LOG = Format("branch log", "recordings.branch_log:read", merges_files=True)
JOURNAL = Format("journal", "recordings.journal_reader:read")
PROFILE = Format("profile", "profile:read")
PROFILE_SUFFIX = ".toml"
"""A profile is known by its name, and only where the user names it: in a folder it often lies beside its trace."""

_CONVERT = "Convert it to agentic Mooncake v2 (see docs/formats.md)."
_UNPACK = "Unpack it first; only gzip is read directly."
_RUN_FILE = ("part of a run folder", "Pass the folder itself.")
_LITERAL_PROMPTS = ("a file of literal prompts", "Write them as a branch log.")
_REFUSED_HEADS = {
    rb"\xff\xfe|\xfe\xff|.\0.\0|\0.\0.": ("UTF-16 text", "Save it as UTF-8."),
    rb"PK\x03\x04": ("a zip archive or a workbook", "Unpack it first, or save the sheet as CSV."),
    rb"\xfd7zXZ|BZh\d|\x28\xb5\x2f\xfd": ("an xz, bzip2 or zstd file", _UNPACK),
    rb".{257}ustar": ("a tar archive", _UNPACK),
    rb"PAR1": ("a Parquet file", "Export its rows as JSONL."),
    rb"version https://git-lfs": ("a Git LFS pointer", "Fetch the real file with git lfs pull."),
}
_BY_COLUMNS = {
    REQUIRED_COLUMNS: REQUEST_TABLE,
    length_table.AZURE.required: Format("Azure table", "length_table:AZURE.read"),
    length_table.BURSTGPT.required: Format("BurstGPT table", "length_table:BURSTGPT.read"),
    length_table.VIDUR.required: Format("Vidur table", "length_table:VIDUR.read"),
    length_table.GUIDELLM.required: Format("guidellm table", "length_table:GUIDELLM.read"),
}
# The first entry whose keys the first row has, all of them, decides. So an extra field misleads nothing.
_BY_KEYS: list[tuple[str, Format | tuple[str, str]]] = [
    ("request_id due_perf_ns", _RUN_FILE),
    ("origin_perf_ns", _RUN_FILE),
    ("request_id not_before_ms", AGENTIC_V2),
    ("request_id dependencies", AGENTIC_V2),
    ("request_id play_id", AGENTIC_V2),
    ("chat_id parent_chat_id", BAILIAN),
    ("chat_id turn hash_ids", BAILIAN),  # A data frame may save a root's parent as null.
    ("event_type event_time_unix_ms", DYNAMO),
    *((key, MOONCAKE) for key in ("hash_ids", "input_length", "input_tokens")),
    ("round_index timing_events", TRACELAB),
    ("round_index input_tokens_total", TRACELAB),
    *((f"type {key}", CLAUDE_CODE) for key in ("sessionId", "parentUuid", "leafUuid", "messageId snapshot")),
    *((f"requests {key}", WEKA) for key in ("id", "block_size")),
    ("num_turns", APPLIED_COMPUTE),
    ("tool_call_latency", APPLIED_COMPUTE),
    ("agent_id", BRANCH_LOG),
    ("branch_id", BRANCH_LOG),
    ("event_type", DYNAMO),
    (
        "session_id turns",
        ("an AIPerf dag_jsonl file", "Its prompts depend on live replies: capture a run with dagreplay record."),
    ),
    *((key, OPENTELEMETRY) for key in ("resourceSpans", "resource_spans", "resourceLogs", "resourceMetrics")),
    ("aiperf_version", ("an AIPerf summary", "Pass the trace that AIPerf replayed.")),
    *((key, _LITERAL_PROMPTS) for key in ("text_input", "messages", "payload")),
    ("output_length", MOONCAKE),
]
_WAITS = re.compile(r'"wait_for"\s*:\s*\[|"tool_wait_ms"\s*:\s*"?[0.]*[1-9]')
_HEAD_BYTES, _TABLE_HEAD_BYTES = 2048, 8192
_OPENS_A_WEKA_PLAY = re.compile(rb'(?:\xef\xbb\xbf)?\s*\{.*"requests"\s*:\s*\[\s*\{\s*"t"\s*:', re.DOTALL)
_OPENS_JSON = re.compile(r"\ufeff?\s*(\{|\[\s*[{\]])")
_CODEX_TYPES = (b'"session_meta"', b'"turn_context"', b'"response_item"', b'"event_msg"', b'"compacted"')
_ROWS_SEARCHED_FOR_A_LOG = 20
_AROUND_SPANS = ("spans", "batches", "data", "trace", "result", "attributes")
_HAS_A_SPAN = re.compile(r'"span(?:Id|ID|_id)"\s*:')


def is_request_table(file: TraceFile) -> bool:
    return _table_format(file) is REQUEST_TABLE


def require_no_trace(path: Path) -> None:
    """For an output that is made from a run, which keeps no path of an agent's log, and no list of a folder's files."""
    try:
        kind = detect(TraceFile(str(path), path)) if path.is_file() else None
    except InputError:
        return
    if kind:
        raise InputError(f"{path} is a trace ({kind.name}), so it is never replaced. Choose another --out.")


def _table_format(file: TraceFile) -> Format | None:
    head = file.head(_TABLE_HEAD_BYTES).decode(errors="replace")
    lines = [] if _OPENS_JSON.match(head) else head.splitlines()
    return next((kind for columns, kind in _BY_COLUMNS.items() if find_header(lines, columns)), None)


def detect(file: TraceFile) -> Format:
    if file.is_open_journal or (head := file.head(_HEAD_BYTES)).startswith(b"SQLite format 3\0"):
        return JOURNAL
    if _OPENS_A_WEKA_PLAY.match(head):  # Spares a pass over what may be megabytes.
        return WEKA
    if head.startswith(b'{"parentUuid":'):  # Even if that first row is not whole yet.
        return CLAUDE_CODE
    for pattern, refusal in _REFUSED_HEADS.items():
        if re.match(pattern, head, re.DOTALL):
            raise _refused(file.name, *refusal)
    if not head.startswith(b"{") and (table := _table_format(file)):
        return table
    documents = file.documents(glance=True)
    line, text = next(documents, (0, ""))
    if not text:
        raise InputError(f"{file.name}: the file is empty. Check that it was written, and copied whole.")
    try:
        return _format_of_row(file, line, text)
    except InputError:
        from dagreplay.traces.formats.tool_results.tools import tool_of  # Only a refusal needs those readers.

        if tool := tool_of(text):
            remedy = "Make it a run folder with dagreplay import, and pass that."
            raise _refused(file.place(line), f"a result file of {tool.name}", remedy) from None
        # An agent's log may open with a kind of row that says nothing, or with a damaged one.
        for line, text in islice(documents, _ROWS_SEARCHED_FOR_A_LOG):
            if '"type"' in text:
                with suppress(InputError):
                    if (kind := _format_of_row(file, line, text)).is_agent_log:
                        return kind
        raise


def _format_of_row(file: TraceFile, line: int, text: str) -> Format:
    place = file.place(line)
    if not text.lstrip().startswith("{"):
        if ".csv" in file.name.lower() or ".tsv" in file.name.lower():
            known = "; ".join(", ".join(columns) for columns in _BY_COLUMNS)
            raise InputError(f"{file.name}: no row names the columns of a known table. Use one of these: {known}.")
        raise InputError(f"{place}: not a trace: expected a JSON object, found {text.strip()[:40]!r}. {_CONVERT}")
    try:
        keys = given_fields(text)
    except RowError as error:
        raise InputError(f"{file.place(line + error.lines_in)}: {error}") from None
    if b"agentic_mooncake" in bytes(keys.get("schema", b"")):
        return AGENTIC_V2
    if b'"event_type"' in bytes(keys.get("event", b"")):
        return DYNAMO
    if "payload" in keys and bytes(keys.get("type", b"")) in _CODEX_TYPES:
        return CODEX
    found = next((outcome for telling, outcome in _BY_KEYS if keys.keys() >= set(telling.split())), None)
    if found is None and not keys.keys().isdisjoint(_AROUND_SPANS) and _HAS_A_SPAN.search(text):
        return OPENTELEMETRY
    if found is None:
        raise InputError(f"{place}: no known trace format has the keys {list(keys)[:8]!r:.200}. {_CONVERT}")
    if not isinstance(found, Format):
        raise _refused(place, *found)
    if found is MOONCAKE and "request_id" in keys:
        names_parents = any(_WAITS.search(row) for _, row in file.documents())
        return AGENTIC_V1 if names_parents else MOONCAKE
    return found


def _refused(place: str, what: str, remedy: str) -> InputError:
    return InputError(f"{place}: this is {what}, which dagreplay does not read as a trace. {remedy}")
