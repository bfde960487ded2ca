"""What a run's records add up to: its figures, its verdict and its exit code."""

from typing import Any

import numpy as np

from dagreplay.runs.layout import Manifest, Opening, Outcome
from dagreplay.runs.metrics import admitted_plays, counts, metrics
from dagreplay.runs.results import Counts
from dagreplay.runs.tally import Tally
from dagreplay.support.display import format_ns
from graphcore.options import Ending


def concluded(opening: Opening, tally: Tally, ending: Ending, *, complete: bool) -> Manifest:
    totals = counts(tally, ending)
    outcome, verdict = _judged(totals, tally.count, ending, complete, opening.loose_lengths)
    fields: dict[str, Any] = {name: getattr(opening, name) for name in Opening.__struct_fields__} | {
        "complete": complete
    }
    return Manifest(
        **fields,
        cut_off=ending.cut_off,
        client_stall_ns=ending.client_stall_ns,
        plays_never_started=[tally.graph.plays[number].id for number in np.flatnonzero(~admitted_plays(tally))],
        counts=totals,
        metrics=metrics(tally, opening.origin_perf_ns, opening.replay.lanes, ending),
        outcome=outcome,
        verdict=verdict,
        exit_code=int(outcome in ("failed", "incomplete")),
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


def _judged(totals: Counts, records: int, ending: Ending, complete: bool, loose_lengths: bool) -> tuple[Outcome, str]:
    stall = ending.client_stall_ns and f"the client was stalled for {format_ns(ending.client_stall_ns)}"
    if not complete:
        written = f"{records:,} of {totals['requests']:,} records were written"
        return "incomplete", f"INCOMPLETE: the run did not finish; {written}"
    if records != totals["requests"]:
        return "failed", f"FAILED: {records:,} records for {totals['requests']:,} requests"
    if found := failures(totals, loose_lengths=loose_lengths):
        return "failed", f"FAILED ({', '.join(found)})" + (f"; {stall}" if stall else "")
    if stall:
        return "stalled", f"STALLED: {stall}, so the load was not the trace's; no failure, none early"
    if ending.cut_off:
        return "cut_off", f"CUT OFF ({ending.cut_off.reason}): no failure, none early"
    return "ok", "OK: every request ran once, none early, all drained"
