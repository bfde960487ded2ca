"""What a run's records add up to: its figures, its verdict and its exit code."""

from typing import Any

import numpy as np

from dagreplay.runs.layout import Manifest, Opening, Outcome
from dagreplay.runs.metrics import counts, metrics
from dagreplay.runs.results import Attainment, Counts, Metrics
from dagreplay.runs.scope import admitted_plays
from dagreplay.runs.tally import Tally
from dagreplay.support.display import format_ns, format_share
from graphcore.options import Ending


def concluded(opening: Opening, tally: Tally, ending: Ending, *, complete: bool) -> Manifest:
    totals = counts(tally, ending)
    measured = metrics(tally, opening.origin_perf_ns, opening.replay, opening.targets, ending, opening.replicas)
    outcome, verdict = _judged(opening, totals, measured, tally.count, ending, complete)
    fields: dict[str, Any] = {name: getattr(opening, name) for name in Opening.__struct_fields__} | {
        "complete": complete
    }
    return Manifest(
        **fields,
        cut_off=ending.cut_off,
        window=ending.window,
        client_stall_ns=ending.client_stall_ns,
        plays_never_started=[tally.graph.plays[number].id for number in np.flatnonzero(~admitted_plays(tally))],
        counts=totals,
        metrics=measured,
        outcome=outcome,
        verdict=verdict,
        exit_code=int(outcome in ("missed", "failed", "incomplete") or _measured_nothing(measured)),
    )


def failures(totals: Counts, *, loose_lengths: bool = False) -> list[str]:
    faults = {
        "errors": totals["errors"],
        "timeouts": totals["timeouts"],
        "skipped": totals["skipped"],
        "unreplayable": totals["unreplayable"],
        "early starts": totals["early_starts"],
        "length mismatches": 0 if loose_lengths else totals["length_mismatches"],
    }
    found = [f"{name}: {count:,}" for name, count in faults.items() if count]
    if not (found or totals["ok"]) and (in_flight := totals["cancellations"] - totals["never_sent"]):
        found.append(f"{in_flight:,} sent, and none completed")
    return found


def _measured_nothing(measured: Metrics) -> bool:
    return bool((steady := measured["steady"]) and not steady["measured"])


def _why_missed(attained: Attainment) -> str:
    if attained["overloaded"]:
        return "the server cannot keep up with this rate"
    if not attained["requests_judged"] or attained["plays_judged"] == 0:
        return f"no {'play' if attained['requests_judged'] else 'request'} could be judged"
    return f"{format_share(attained['attainment'])} met them"


def _judged(
    opening: Opening, totals: Counts, measured: Metrics, records: int, ending: Ending, complete: bool
) -> tuple[Outcome, str]:
    stall = ending.client_stall_ns and f"the client was stalled for {format_ns(ending.client_stall_ns)}"
    steady, attained = measured["steady"], measured["targets"]
    if not complete:
        written = f"{records:,}" if steady else f"{records:,} of {totals['requests']:,}"
        return "incomplete", f"INCOMPLETE: the run did not finish; {written} records were written"
    if records != totals["requests"]:
        return "failed", f"FAILED: {records:,} records for {totals['requests']:,} requests"
    found = failures(totals, loose_lengths=opening.loose_lengths)
    reached_its_end = bool(steady and ending.cut_off and ending.cut_off.planned)
    if steady and reached_its_end and not found and steady["measured"] == steady["unfinished"]:
        sent = steady["measured"]
        found.append(f"{sent:,} sent in the window, and none completed" if sent else "nothing started in the window")
    if found:
        return "failed", f"FAILED ({', '.join(found)})" + (f"; {stall}" if stall else "")
    if ending.cut_off and _measured_nothing(measured):
        return "cut_off", f"CUT OFF ({ending.cut_off.reason}) before anything was measured: no failure, none early"
    if attained and not attained["met"]:
        why = _why_missed(attained)
        return "missed", f"MISSED THE TARGETS ({opening.targets}): {why}" + (f"; {stall}" if stall else "")
    if stall:
        return "stalled", f"STALLED: {stall}, so the load was not the trace's; no failure, none early"
    met = "; the targets are met" if attained else ""
    if steady and (steady["growing_queue"] or steady["halves_differ"]):
        met += "; but the window was NOT STEADY"
    if steady and reached_its_end and not steady["unfinished"]:
        return "ok", f"OK: the window was measured, with no failure and none early{met}"
    if ending.cut_off:
        return "cut_off", f"CUT OFF ({ending.cut_off.reason}): no failure, none early{met}"
    return "ok", f"OK: every request ran once, none early, all drained{met}"
