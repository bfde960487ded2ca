"""Checks records against the graph and the contract. It recomputes every deadline without the engine."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

import attrs

from graphcore.graph import Graph, Play, Request
from graphcore.record import FAILURES, Record


@attrs.frozen
class Terms:
    """How the run was asked to go, and how it ended."""

    origin_ns: int
    lanes: int | None
    on_error: str
    cut_off: bool
    complete: bool
    cut_off_due_ns: int | None
    template_tokens: Sequence[Mapping[str, int]]
    """For each URL and model, what the server adds to a prompt."""


def breaches(graph: Graph, records: Sequence[Record], terms: Terms) -> Iterator[str]:
    by_id = {record.request_id: record for record in records}
    if len(by_id) < len(records):
        repeats = Counter(record.request_id for record in records).items()
        yield from (f"{request_id}: recorded {count} times" for request_id, count in repeats if count > 1)
    yield from (
        f"{request_id}: recorded, but not in the trace" for request_id in by_id if request_id not in graph.index_of
    )
    for play in graph.plays:
        failed = [r.id for r in play.requests if (record := by_id.get(r.id)) and record.status in FAILURES]
        lead = by_id.get(play.lead.id)
        for request in play.requests:
            record = by_id.get(request.id)
            if record is None:
                if terms.complete:
                    yield f"{request.id}: has no record"
                continue
            fault = _record_fault(play, request, record, lead) or _length_fault(request, record, terms)
            fault = fault or _drain_fault(request, record, failed, terms)
            if not fault and record.due_perf_ns is not None and request is not play.lead:
                fault = _deadline_fault(play.lead, request, record, by_id, terms)
            if fault:
                yield f"{request.id}: {fault}"
    yield from _admission_faults(graph, by_id, terms)


def _record_fault(play: Play, request: Request, record: Record, lead: Record | None) -> str | None:
    if (record.play_id, record.session_id) != (play.id, request.session_id):
        return "recorded under another play or session"
    if lead and record.lane != lead.lane:
        return f"ran on lane {record.lane}, but its play on lane {lead.lane}"
    asked = record.input_length, record.output_length
    if asked != (request.input_length, request.output_length) and not (request.frozen and asked == (None, None)):
        return "its lengths are not the trace's"
    if record.status == "ok" and (record.error or record.http_status not in (None, 200)):
        return "is ok, but has an error or a status other than 200"
    due, start, end = record.due_perf_ns, record.start_perf_ns, record.end_perf_ns
    if start is None:
        return "is ok, but was never sent" if record.status == "ok" else None
    if record.status in ("skipped", "unreplayable"):
        return f"is {record.status}, but was sent"
    if due is None or end is None:
        return "was sent, but has no deadline or no end"
    if start < due:
        return f"started {due - start} ns early"
    events = (start, record.first_token_perf_ns, record.last_token_perf_ns, record.last_event_perf_ns, end)
    times = [time for time in events if time is not None]
    return None if times == sorted(times) else "its times are out of order"


def _length_fault(request: Request, record: Record, terms: Terms) -> str | None:
    if record.status != "ok" or request.frozen:
        return None
    prompt, output = record.usage_prompt_tokens, record.usage_completion_tokens
    output_differs = output not in (None, request.output_length, request.output_length or 1)
    prompt_differs = prompt is not None and abs(prompt - request.input_length) > 0.02 * request.input_length
    if record.length_mismatch:
        return None if output_differs or prompt_differs else "is marked as a mismatch, but its usage is as asked"
    templates = terms.template_tokens[record.replica or 0 :][:1]
    shorter_than_template = any(request.input_length <= by_model.get(request.model, 0) for by_model in templates)
    if output_differs or (prompt_differs and not shorter_than_template):
        return "got other lengths than it asked for, but is not marked as a mismatch"
    return None


def _drain_fault(request: Request, record: Record, failed: list[str], terms: Terms) -> str | None:
    if record.status == "cancelled" and terms.complete and not terms.cut_off:
        return "was cancelled, but the run was not cut off"
    if record.status in FAILURES and terms.on_error == "abort" and terms.complete and not terms.cut_off:
        return "failed, but the run was not aborted"
    if record.start_perf_ns and terms.cut_off_due_ns and (record.due_perf_ns or 0) > terms.cut_off_due_ns:
        return "was sent, though it was due after --duration-s"
    if record.status == "skipped" and not (
        terms.on_error == "stop-play" and any(f in (record.error or "") for f in failed)
    ):
        return "was skipped, but names no failure that stopped its play"
    if (record.status == "unreplayable") != bool(request.frozen and request.frozen.unreplayable) and record.due_perf_ns:
        return "its status does not match its frozen input"
    return None


def _deadline_fault(
    lead: Request, request: Request, record: Record, by_id: Mapping[str, Record], terms: Terms
) -> str | None:
    constraints = [("floor", lead.id, max(0, request.not_before_ns - lead.not_before_ns))]
    constraints += [(edge.trigger, edge.parent, edge.delay_ns) for edge in request.edges]
    latest = (-1, "", "")
    for gate, parent_id, delay_ns in constraints:
        parent = by_id.get(parent_id)
        if parent is None or (parent.status == "error" and parent.due_perf_ns is None):
            return None  # Its record was lost with the run or with a worker, which is reported as such.
        stands_in = parent.status == "unreplayable" or (parent.status in FAILURES and terms.on_error == "continue")
        if gate == "completion":
            event_ns = parent.end_perf_ns if parent.status == "ok" or stands_in else None
        else:
            event_ns = parent.start_perf_ns or (parent.end_perf_ns if stands_in else None)
        if event_ns is None:
            return f"was released without the {'dispatch' if gate == 'floor' else gate} of {parent_id}"
        if event_ns + delay_ns > latest[0]:
            latest = (event_ns + delay_ns, gate, parent_id)
    return _mismatch(record, *latest)


def _mismatch(record: Record, due_ns: int, gate: str, gated_by: str | None) -> str | None:
    if record.start_perf_ns is not None and record.start_perf_ns < due_ns:
        return f"started {due_ns - record.start_perf_ns} ns early"
    if record.due_perf_ns != due_ns:
        return f"its recorded deadline is off by {(record.due_perf_ns or 0) - due_ns} ns"
    if (record.gate, record.gated_by) != (gate, gated_by):
        return f"its gate is {gate} of {gated_by}, not {record.gate} of {record.gated_by}"
    return None


def _admission_faults(graph: Graph, by_id: Mapping[str, Record], terms: Terms) -> Iterator[str]:
    first_arrival_ns = min(play.lead.not_before_ns for play in graph.plays)
    last_in_lane: dict[int, Play] = {}
    waits_ns = _backoffs_ns(graph, by_id)
    for number, play in enumerate(graph.plays):
        lead = by_id.get(play.lead.id)
        if lead is None or lead.due_perf_ns is None:
            if lead and lead.lane is not None:
                last_in_lane[lead.lane] = play
            continue
        if terms.lanes is None:
            fault = _mismatch(lead, terms.origin_ns + play.lead.not_before_ns - first_arrival_ns, "admission", None)
        elif lead.lane is None or not 0 <= lead.lane < terms.lanes:
            fault = f"ran on lane {lead.lane}, of {terms.lanes}"
        else:
            before, last_in_lane[lead.lane] = last_in_lane.get(lead.lane), play
            if before is None and number < terms.lanes:
                fault = _mismatch(lead, terms.origin_ns, "admission", None)
            else:
                fault = _handover_fault(lead, before, by_id, waits_ns) if terms.complete else None
        if fault:
            yield f"{play.lead.id}: {fault}"


def _backoffs_ns(graph: Graph, by_id: Mapping[str, Record]) -> dict[str, int]:
    """For each play that the server turned away, how long its lane must wait afterwards."""
    asked_ns: dict[str, int] = {}
    for record in by_id.values():
        if record.retry_after_ns is not None:
            asked_ns[record.play_id] = max(record.retry_after_ns, asked_ns.get(record.play_id, 0))
    waits_ns = {}
    in_a_row: Counter[int | None] = Counter()
    for play in graph.plays if asked_ns else ():
        lane = lead.lane if (lead := by_id.get(play.lead.id)) else None
        if play.id in asked_ns:
            waits_ns[play.id] = asked_ns[play.id] or min(2 ** min(in_a_row[lane], 5), 30) * 10**9
        in_a_row[lane] = in_a_row[lane] + 1 if play.id in asked_ns else 0
    return waits_ns


def _handover_fault(
    lead: Record, before: Play | None, by_id: Mapping[str, Record], waits_ns: Mapping[str, int]
) -> str | None:
    if before is None:
        return "took an unused lane out of turn"
    earlier = [by_id[request.id] for request in before.requests if request.id in by_id]
    if any(record.status == "cancelled" for record in earlier):
        return f"took the lane of play {before.id}, which had not drained"
    free_ns = max((record.end_perf_ns or 0 for record in earlier), default=0)
    drainers = [record.request_id for record in earlier if record.end_perf_ns == free_ns]
    gated_by = lead.gated_by if lead.gated_by in drainers else next(iter(drainers), None)
    wait_ns = waits_ns.get(before.id, 0)
    return _mismatch(lead, free_ns + wait_ns, "backoff" if wait_ns else "admission", gated_by)
