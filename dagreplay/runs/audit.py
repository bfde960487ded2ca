"""Checks records against the graph and the contract. It recomputes every deadline without the engine."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal

import attrs

from graphcore.graph import Play, Request
from graphcore.record import FAILURES, Gate, Record
from graphcore.window import Window


@attrs.frozen
class Terms:
    """How the run was asked to go, and how it ended."""

    origin_ns: int
    lanes: int | None
    on_error: str
    cut_off: bool
    complete: bool
    cut_off_due_ns: int | None
    steady: bool
    window: Window | None
    ended_as_planned: bool
    """A steady run that nothing stopped early."""
    template_tokens: Sequence[Mapping[str, int]]
    """For each URL and model, what the server adds to a prompt."""


@attrs.frozen
class Admitted:
    """A logged admission, and its requests with the ids that their records have."""

    play: Play
    kind: Literal["whole", "primers", "rest"]
    play_number: int
    copy: int
    lane: int | None
    due_ns: int
    gate: Gate
    gated_by: str | None


def request_faults(
    plays: Sequence[Play], records: Sequence[Record], by_id: Mapping[str, Record], terms: Terms
) -> Iterator[str]:
    known = {request.id for play in plays for request in play.requests}
    if len(by_id) < len(records):
        repeats = Counter(record.request_id for record in records).items()
        yield from (f"{request_id}: recorded {count} times" for request_id, count in repeats if count > 1)
    stranger = "recorded, but never admitted" if terms.steady else "recorded, but not in the trace"
    yield from (f"{request_id}: {stranger}" for request_id in by_id if request_id not in known)
    for play in plays:
        failed = [r.id for r in play.requests if (record := by_id.get(r.id)) and record.status in FAILURES]
        lead = by_id.get(play.lead.id)
        for request in play.requests:
            record = by_id.get(request.id)
            if record is None:
                if terms.complete and (not terms.steady or _was_next_in_line(request, by_id)):
                    yield f"{request.id}: has no record"
                continue
            fault = _record_fault(play, request, record, lead) or _length_fault(request, record, terms)
            fault = fault or _drain_fault(request, record, failed, terms) or _phase_fault(record, terms)
            if not fault and record.due_perf_ns is not None and request is not play.lead:
                fault = _deadline_fault(play.lead, request, record, by_id, terms)
            if fault:
                yield f"{request.id}: {fault}"


def _was_next_in_line(request: Request, by_id: Mapping[str, Record]) -> bool:
    return all((parent := by_id.get(edge.parent)) and parent.due_perf_ns for edge in request.edges)


def _phase_fault(record: Record, terms: Terms) -> str | None:
    if (record.phase is not None) != terms.steady:
        return "has no phase" if terms.steady else "has a phase, but the run was not steady"
    window, start_ns = terms.window, record.start_perf_ns
    if window is None or start_ns is None:
        return None
    phase = ("warmup", "measured", "drain")[(start_ns >= window.start_ns) + (start_ns >= window.end_ns)]
    if record.phase != phase:
        return f"started in the phase {phase}, not {record.phase}"
    gave_up_early = (record.end_perf_ns or 0) < window.give_up_ns and terms.ended_as_planned
    if phase == "measured" and record.status == "cancelled" and gave_up_early:
        return "was measured, but was cancelled before the grace had passed"
    return None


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
    return mismatch(record, *latest)


def mismatch(record: Record, due_ns: int, gate: str, gated_by: str | None) -> str | None:
    if record.start_perf_ns is not None and record.start_perf_ns < due_ns:
        return f"started {due_ns - record.start_perf_ns} ns early"
    if record.due_perf_ns != due_ns:
        return f"its recorded deadline is off by {(record.due_perf_ns or 0) - due_ns} ns"
    if (record.gate, record.gated_by) != (gate, gated_by):
        return f"its gate is {gate} of {gated_by}, not {record.gate} of {record.gated_by}"
    return None
