"""Checks when each play was admitted, and on which lane, without the code that admitted it."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from dagreplay.runs.audit import Admitted, Terms, mismatch
from graphcore.graph import Play
from graphcore.record import Record


def queue_faults(plays: Sequence[Play], by_id: Mapping[str, Record], terms: Terms) -> Iterator[str]:
    """For a finite run on lanes or at the recorded times."""
    first_arrival_ns = min(play.lead.not_before_ns for play in plays)
    last_in_lane: dict[int, Play] = {}
    waits_ns = _backoffs_ns(plays, by_id)
    for number, play in enumerate(plays):
        lead = by_id.get(play.lead.id)
        if lead is None or lead.due_perf_ns is None:
            if lead and lead.lane is not None:
                last_in_lane[lead.lane] = play
            continue
        if terms.lanes is None:
            fault = mismatch(lead, terms.origin_ns + play.lead.not_before_ns - first_arrival_ns, "admission", None)
        elif lead.lane is None or not 0 <= lead.lane < terms.lanes:
            fault = f"ran on lane {lead.lane}, of {terms.lanes}"
        else:
            before, last_in_lane[lead.lane] = last_in_lane.get(lead.lane), play
            if before is None and number < terms.lanes:
                fault = mismatch(lead, terms.origin_ns, "admission", None)
            else:
                fault = _handover_fault(lead, before, by_id, waits_ns) if terms.complete else None
        if fault:
            yield f"{play.lead.id}: {fault}"


def log_faults(
    log: Sequence[Admitted], plays: int, warmup_ns: int, by_id: Mapping[str, Record], terms: Terms
) -> Iterator[str]:
    """For a run that logged its admissions. `plays` is how many the trace has."""
    for entry in log:
        lead = by_id.get(entry.play.lead.id)
        if lead and lead.due_perf_ns is not None:
            strayed = f"ran on lane {lead.lane}, not {entry.lane}" if lead.lane != entry.lane else None
            if fault := mismatch(lead, entry.due_ns, entry.gate, entry.gated_by) or strayed:
                yield f"{lead.request_id}: {fault}, going by its admission"
    yield from _order_faults(log, plays, terms)
    if terms.complete:  # Otherwise the records that would explain an admission may be lost.
        yield from _timing_faults(log, warmup_ns, by_id, terms)


def _order_faults(log: Sequence[Admitted], plays: int, terms: Terms) -> Iterator[str]:
    times = Counter((entry.play.id, entry.kind == "primers") for entry in log)
    yield from (f"{play_id}: admitted {count} times" for (play_id, _), count in times.items() if count > 1)
    if not terms.steady:
        if [(entry.play_number, entry.copy, entry.kind) for entry in log] != [(n, 0, "whole") for n in range(plays)]:
            yield "the admissions are not the plays of the trace, in their order"
        return
    first_pass = max((entry.copy + 1 for entry in log if entry.kind == "rest"), default=0)
    for position, entry in enumerate(entry for entry in log if entry.kind == "whole"):
        if entry.copy != first_pass + position // plays:
            yield f"{entry.play.id}: admitted out of its pass"


def _timing_faults(log: Sequence[Admitted], warmup_ns: int, by_id: Mapping[str, Record], terms: Terms) -> Iterator[str]:
    primers = [by_id.get(request.id) for entry in log if entry.kind == "primers" for request in entry.play.requests]
    primer_ends_ns = {terms.origin_ns, *(record.end_perf_ns or 0 for record in primers if record)}
    last_arrival_ns = primed_ns = max(primer_ends_ns)
    loaded = [entry for entry in log if entry.kind != "primers"]
    if loaded and terms.window and terms.window.start_ns != primed_ns + warmup_ns:
        yield "the window does not begin a warm-up after the cache was primed"
    if loaded and terms.lanes and [e.lane for e in loaded if e.kind == "rest"] != list(range(terms.lanes)):
        yield "the plays in progress at the origin do not fill the lanes"
    waits_ns = _backoffs_ns([entry.play for entry in loaded], by_id)
    last_in_lane: dict[int | None, Play] = {}
    for entry in log:
        logged = Record("", "", "", due_perf_ns=entry.due_ns, gate=entry.gate, gated_by=entry.gated_by)
        if entry.kind == "primers":
            fault = None if entry.due_ns in primer_ends_ns else "is primed when no other primer had ended"
        elif entry.kind == "rest":
            fault = mismatch(logged, primed_ns + entry.play.lead.not_before_ns, "admission", entry.gated_by)
        elif terms.lanes:
            fault = _handover_fault(logged, last_in_lane.get(entry.lane), by_id, waits_ns)
        else:
            fault = None if entry.lane is None and entry.due_ns >= last_arrival_ns else "arrives out of turn"
            last_arrival_ns = entry.due_ns
        if entry.lane is not None:
            last_in_lane[entry.lane] = entry.play
        if fault:
            yield f"the admission of {entry.play.id}: {fault}"


def _backoffs_ns(plays: Sequence[Play], by_id: Mapping[str, Record]) -> dict[str, int]:
    """For each play that the server turned away, how long its lane must wait afterwards."""
    asked_ns = {name: record.retry_after_ns for name, record in by_id.items() if record.retry_after_ns is not None}
    waits_ns = {}
    in_a_row: Counter[int | None] = Counter()
    for play in plays if asked_ns else ():
        lane = lead.lane if (lead := by_id.get(play.lead.id)) else None
        if own_ns := [asked_ns[request.id] for request in play.requests if request.id in asked_ns]:
            waits_ns[play.id] = max(own_ns) or min(2 ** min(in_a_row[lane], 5), 30) * 10**9
        in_a_row[lane] = in_a_row[lane] + 1 if own_ns else 0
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
    return mismatch(lead, free_ns + wait_ns, "backoff" if wait_ns else "admission", gated_by)
