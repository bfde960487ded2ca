"""`import`: another tool's measurement, into a run folder."""

from collections.abc import Iterator, Mapping
from pathlib import Path

from dagreplay.runs.run import Run
from dagreplay.runs.writer import check_folder, writing_run
from dagreplay.support.basics import PathLike, log
from dagreplay.support.collector import collector_paused
from dagreplay.traces.detection import is_request_table
from dagreplay.traces.files import TraceFile
from dagreplay.traces.formats import request_table
from dagreplay.traces.formats.tool_results import TOOLS
from dagreplay.traces.inputs import Source
from dagreplay.traces.measured import CANCELLED, Measured, find_clients, lower
from dagreplay.traces.reading import Reading
from dagreplay.traces.trace import Trace
from graphcore.deadline import Anchors, deadline
from graphcore.errors import InputError, require_count
from graphcore.graph import Graph
from graphcore.options import CutOff, Ending, ReplayOptions
from graphcore.record import Record, new_record
from graphcore.wording import counted, option
from sim.driver import ORIGIN_NS

_AIPERF_FILE = "profile_export.jsonl"
_ERROR_CHARS = 500


def import_run(
    file: PathLike, out: PathLike | None = None, *, benchmark: int | None = None, overwrite: bool = False
) -> Run:
    """Write a request table, or the results of vllm bench serve, AIPerf, inference-perf or guidellm, as a run folder.

    Of a file with several benchmarks, `benchmark` picks one, counting from 1.
    """
    require_count(option("benchmark"), benchmark)
    check_folder(out, overwrite=overwrite)
    path = Path(file).expanduser()
    source, reading = TraceFile(str(file), path / _AIPERF_FILE if path.is_dir() else path), Reading()
    with collector_paused():
        tool, measurements = _read(source, reading, benchmark)
        graph, by_id = lower(source, measurements, reading)
        notes = {str(note): note.kind for note in reading.notes.values()}
        for note in notes:
            log.warning(note)
        doubts = tuple(note for note, kind in notes.items() if kind != "note")
        trace = Trace(graph, [Source(str(file), tool)], notes=tuple(notes), doubts=doubts, files=(source.path,))
        with writing_run(trace, "imported", out, overwrite=overwrite) as writer:
            writer.begin(ORIGIN_NS, ReplayOptions(on_error="continue"), {}, {"description": f"as in {file}"}, [])
            cut_off_ns = 0
            for index, record in _records(graph, by_id):
                writer.add(index, record)
                cut_off_ns = max(cut_off_ns, (record.end_perf_ns or 0) * (record.status == "cancelled"))
            ending = Ending(CutOff(CANCELLED, cut_off_ns) if cut_off_ns else None)
            return Run(writer.folder, writer.finish(ending, None))


def _read(file: TraceFile, reading: Reading, benchmark: int | None) -> tuple[str, list[Measured]]:
    if is_request_table(file):
        return "request table", request_table.measurements(file)
    _, first = next(file.documents(), (0, ""))
    for tool, (mark, read) in TOOLS.items():
        if mark.search(first):
            measurements = list(read(file, reading, benchmark))
            if backwards := next((found for found in measurements if found.end_ns < found.start_ns), None):
                raise InputError(f"{file.place(backwards.line)}: a request ends before it starts. Correct its times.")
            if clients := find_clients(measurements):
                log.info(
                    f"Each request started as another ended, so this is a closed loop of {counted(clients, 'client')}."
                )
            return tool, measurements
    raise InputError(
        f"{file.name}: holds no results for each request. Give a CSV table with the columns "
        f"{', '.join(request_table.REQUIRED_COLUMNS)} and ttft_s; the file of vllm bench serve --save-detailed; "
        f"AIPerf's {_AIPERF_FILE}; inference-perf's per_request_lifecycle_metrics.json; or guidellm's benchmarks.json."
    )


def _records(graph: Graph, by_id: Mapping[str, Measured]) -> Iterator[tuple[int, Record]]:
    """The graph's delays are the measured gaps, so each request starts exactly when it is due."""
    for first_index, play in graph.indexed_plays():
        anchors: dict[str, Anchors] = {}
        for index, request in enumerate(play.requests, first_index):
            measured, record = by_id[request.id], new_record(request, play.id, None)
            if anchors:
                start_ns, record.gate, record.gated_by = deadline(request, play.lead, anchors)
            else:
                start_ns, record.gate = ORIGIN_NS + request.not_before_ns, "admission"
            end_ns = start_ns + measured.end_ns - measured.start_ns
            record.due_perf_ns, record.start_perf_ns, record.end_perf_ns, record.replica = start_ns, start_ns, end_ns, 0
            _fill_in(record, measured, start_ns, end_ns)
            anchors[request.id] = Anchors(start_ns, end_ns)
            yield index, record


def _fill_in(record: Record, measured: Measured, start_ns: int, end_ns: int) -> None:
    def within(at_ns: int, earliest_ns: int) -> int:
        return min(end_ns, max(earliest_ns, start_ns + at_ns - measured.start_ns))

    if measured.error:
        record.status = "cancelled" if measured.error is CANCELLED else "error"
        record.error = " ".join(measured.error.split())[-_ERROR_CHARS:]
    else:
        record.status, record.length_mismatch = "ok", False
        record.usage_prompt_tokens, record.usage_completion_tokens = measured.input_tokens, measured.output_tokens
        record.usage_cached_tokens = measured.cached_tokens
    if measured.output_tokens and record.status != "error":
        record.streamed_tokens = measured.output_tokens
        if measured.first_token_ns is not None:
            record.first_token_perf_ns = within(measured.first_token_ns, start_ns)
        earliest_ns = record.first_token_perf_ns or start_ns
        record.last_token_perf_ns = within(measured.last_token_ns or measured.end_ns, earliest_ns)
