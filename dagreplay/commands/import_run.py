"""`import`: another tool's measurement, into a run folder."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Literal

from dagreplay.runs.run import Run
from dagreplay.runs.writer import check_folder, writing_run
from dagreplay.support.basics import PathLike, log
from dagreplay.support.collector import collector_paused
from dagreplay.traces.closed_loop import find_clients
from dagreplay.traces.detection import REQUEST_TABLE, is_request_table
from dagreplay.traces.files import TraceFile
from dagreplay.traces.formats import request_table
from dagreplay.traces.formats.tool_results.benchmark import Benchmark
from dagreplay.traces.formats.tool_results.tools import tool_of
from dagreplay.traces.inputs import Source
from dagreplay.traces.measured import CANCELLED, Measured, lower
from dagreplay.traces.reading import Reading
from dagreplay.traces.trace import Trace
from graphcore.deadline import Anchors, deadline
from graphcore.errors import InputError, require_count
from graphcore.graph import Graph
from graphcore.options import CutOff, Ending, ReplayOptions
from graphcore.record import Record, new_record
from graphcore.wording import counted, option
from sim.driver import ORIGIN_NS

Loop = Literal["auto", "open", "closed"]

_IS_CLOSED = {"auto": None, "open": False, "closed": True}
_AIPERF_FILE = "profile_export.jsonl"
_ERROR_CHARS = 500


def import_run(
    file: PathLike,
    out: PathLike | None = None,
    *,
    benchmark: int | None = None,
    loop: Loop = "auto",
    overwrite: bool = False,
) -> Run:
    """Write a request table, or the results of vllm bench serve, AIPerf, inference-perf or guidellm, as a run folder.

    Of a file with several benchmarks, `benchmark` picks one, counting from 1. `loop` says whether each request waited
    for an earlier one to end ("closed") or kept its time ("open"), where the file does not.
    """
    require_count(option("benchmark"), benchmark)
    if loop not in _IS_CLOSED:
        raise InputError(f"{option('loop')} is {loop!r}. Choose from: {', '.join(_IS_CLOSED)}.")
    check_folder(out, overwrite=overwrite)
    path = Path(file).expanduser()
    path = path / _AIPERF_FILE if path.is_dir() else path
    source, reading = TraceFile(str(path), path), Reading()
    with collector_paused():
        tool, measurements, load = _read(source, reading, benchmark, _IS_CLOSED[loop])
        _fail_early_cancellations(measurements)
        graph, by_id = lower(source, measurements, reading)
        notes = {str(note): note.kind for note in reading.notes.values()}
        for note in (note for note, kind in notes.items() if kind == "note"):
            log.warning(note)
        doubts = tuple(note for note, kind in notes.items() if kind != "note")
        trace = Trace(
            graph, [Source(str(path), tool)], notes=tuple(notes), doubts=doubts, files=(path,), was_measured=True
        )
        failed = any(measured.error not in (None, CANCELLED) for measured in measurements)
        replay = ReplayOptions(on_error="continue") if failed else ReplayOptions()
        with writing_run(trace, "imported", out, overwrite=overwrite) as writer:
            writer.begin(ORIGIN_NS, replay, {}, {"description": f"as in {file}, under {load}"}, [])
            cut_off_ns = 0
            for index, record in _records(graph, by_id):
                writer.add(index, record)
                cut_off_ns = max(cut_off_ns, (record.end_perf_ns or 0) * (record.status == "cancelled"))
            ending = Ending(CutOff(CANCELLED, cut_off_ns) if cut_off_ns else None)
            return Run(writer.folder, writer.finish(ending, None))


def _read(
    file: TraceFile, reading: Reading, benchmark: int | None, is_closed: bool | None
) -> tuple[str, list[Measured], str]:
    """The format, the requests with their clients, and the load in words."""
    if is_request_table(file):
        rows = request_table.measurements(file, reading)
        _chosen([Benchmark(rows)], benchmark, file, may_join=False)
        clients = len({row.client for row in rows} - {None})
        if is_closed is False:
            for row in rows:
                row.client = None
        elif is_closed and not clients:
            clients = find_clients(rows, is_closed=True)
        return REQUEST_TABLE.name, rows, _load_of(0 if is_closed is False else clients)
    if not (tool := tool_of(next(file.documents(), (0, ""))[1])):
        raise InputError(
            f"{file.name}: holds no results for each request. Give a CSV table with the columns "
            f"{', '.join(request_table.REQUIRED_COLUMNS)} and ttft_s; the file of vllm bench serve --save-detailed; "
            f"AIPerf's {_AIPERF_FILE}; inference-perf's per_request_lifecycle_metrics.json; or guidellm's "
            "benchmarks.json."
        )
    chosen, loads = _chosen(tool.read(file, reading), benchmark, file, may_join=tool.has_one_clock), []
    for number, found in enumerate(chosen, 1):
        if backwards := next((request for request in found.requests if request.end_ns < request.start_ns), None):
            raise InputError(f"{file.place(backwards.line)}: a request ends before it starts. Correct its times.")
        if found.doubt:
            reading.doubt(found.doubt)
        closed = found.is_closed_loop if is_closed is None else is_closed
        load = _load_of(find_clients(found.requests, closed, f"{number}." * (len(chosen) > 1)))
        loads.append(load + " (judged from the times)" * (closed is None))
    if len(chosen) > 1:
        reading.doubt(
            f"The file's {len(chosen)} benchmarks are taken as one run, so each figure mixes their loads. "
            f"To take one, use {option('benchmark', 'N')}."
        )
    load = loads[0] if len(loads) == 1 else counted(len(loads), "load")
    return tool.name, [request for found in chosen for request in found.requests], load


def _chosen(benchmarks: list[Benchmark], number: int | None, file: TraceFile, *, may_join: bool) -> list[Benchmark]:
    if number is None and (may_join or len(benchmarks) == 1):
        return benchmarks
    if number is None or number > len(benchmarks):
        raise InputError(
            f"{file.name}: holds {counted(len(benchmarks), 'benchmark')}. Choose one with {option('benchmark', 1)}."
        )
    return [benchmarks[number - 1]]


def _fail_early_cancellations(requests: list[Measured]) -> None:
    """A request that was given up while others were still to start is no part of a cut-off."""
    last_start_ns = max((request.start_ns for request in requests), default=0)
    for request in requests:
        if request.error is CANCELLED and request.end_ns < last_start_ns:
            request.error = "cancelled by the tool"


def _load_of(clients: int) -> str:
    return f"a closed loop of {counted(clients, 'client')}" if clients else "an open loop"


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
        record.error = " ".join(measured.error.split())[:_ERROR_CHARS].encode(errors="replace").decode()
    else:
        record.status, record.length_mismatch = "ok", False
        record.usage_prompt_tokens, record.usage_completion_tokens = measured.input_tokens, measured.output_tokens
        record.usage_cached_tokens = measured.cached_tokens and min(measured.cached_tokens, measured.input_tokens)
    if measured.output_tokens and record.status != "error":
        record.streamed_tokens = measured.output_tokens
        if measured.first_token_ns is not None:
            record.first_token_perf_ns = within(measured.first_token_ns, start_ns)
        earliest_ns = record.first_token_perf_ns or start_ns
        record.last_token_perf_ns = within(measured.last_token_ns or measured.end_ns, earliest_ns)
