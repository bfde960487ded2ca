"""A run's verdict, and its summary as tables."""

from typing import Any

import attrs
import msgspec
import numpy as np

from dagreplay.display import Displayable, Table, format_duration, format_ms, format_number, format_share
from dagreplay.interrupts import EXIT_CODES
from dagreplay.runs.layout import Manifest
from dagreplay.runs.metrics import admitted_plays, counts, metrics
from dagreplay.runs.tally import Tally
from graphcore.options import Ending
from graphcore.wording import counted

METRIC_LABELS = {
    "ttft_ms": "TTFT",
    "itl_ms": "ITL",
    "latency_ms": "latency",
    "time_to_eof_ms": "time to EOF",
    "play_time_ms": "play time",
    "lateness_ms": "lateness",
}
PROMPT_PART_LABELS = {
    "device_hit_tokens": "hit on the device",
    "host_hit_tokens": "restored from the host",
    "other_replica_tokens": "only on another replica",
    "evicted_tokens": "evicted",
    "unseen_tokens": "never seen",
}
_FAULTS = ("errors", "timeouts", "skipped", "unreplayable", "early_starts")
_STATISTICS = ("mean", "p50", "p90", "p99", "max")
_CLIENT_BOUND_LATENESS_MS = 10
FLOOR_BOUND_SHARE = 0.5
_PLAYS_NAMED = 3


def concluded(manifest: Manifest, tally: Tally, ending: Ending, *, complete: bool) -> Manifest:
    """The manifest with everything that follows from the records."""
    totals = counts(tally, ending)
    faults = [*_FAULTS] if manifest.options.get("loose_lengths") else [*_FAULTS, "length_mismatches"]
    problems = [f"{name.replace('_', ' ')}: {totals[name]:,}" for name in faults if totals[name]]
    cut_off = ending.cut_off
    if not complete:
        verdict = f"INCOMPLETE: the run did not finish; {tally.count:,} of {totals['requests']:,} records were written"
    elif tally.count != totals["requests"]:
        problems.append(verdict := f"FAILED: {tally.count:,} records for {totals['requests']:,} requests")
    elif problems:
        verdict = f"FAILED ({', '.join(problems)})"
    elif cut_off:
        verdict = f"CUT OFF ({cut_off.reason}): no failure, none early"
    else:
        verdict = "OK: every request ran once, none early, all drained"
    return msgspec.structs.replace(
        manifest,
        complete=complete,
        cut_off=cut_off,
        plays_never_started=[tally.graph.plays[number].id for number in np.flatnonzero(~admitted_plays(tally))],
        counts=totals,
        metrics=metrics(tally, manifest.origin_perf_ns, manifest.options.get("lanes"), ending),
        verdict=verdict,
        exit_code=EXIT_CODES.get(cut_off.reason if cut_off else "", int(bool(problems) or not complete)),
    )


def _rates(window: dict[str, Any]) -> str:
    tokens = window["output_tokens_per_s"]
    requests = f"{format_number(window['requests_per_s'])} requests/s"
    return requests + ("" if tokens is None else f", {format_number(tokens)} output tokens/s")


@attrs.frozen(repr=False)
class Summary(Displayable):
    manifest: Manifest
    folder: str

    def to_dict(self) -> dict[str, Any]:
        return {"folder": self.folder, **msgspec.to_builtins(self.manifest)}

    def tables(self) -> list[Table]:
        measured = self.manifest.metrics
        spreads = [
            (label, *(format_ms(measured[name][statistic]) for statistic in _STATISTICS))
            for name, label in METRIC_LABELS.items()
            if measured[name]
        ]
        mode = "Simulated" if self.manifest.mode == "sim" else "Live"
        return [
            Table(title=f"{mode} run in {self.folder}", rows=self._facts()),
            Table(header=("", *_STATISTICS), rows=spreads, notes=self.advice()),
            Table(title=self.manifest.verdict),
        ]

    def _facts(self) -> list[tuple[str, str]]:
        totals, measured = self.manifest.counts, self.manifest.metrics

        def listed(*names: str) -> str:
            return "".join(f", {totals[name]:,} {name.replace('_', ' ')}" for name in names if totals[name])

        others = listed("errors", "timeouts", "cancellations", "skipped", "unreplayable", "length_mismatches")
        children = f"{totals['children_spawned']:,} spawned, {totals['children_completed']:,} completed"
        reuse = "not reported" if measured["cache_reuse"] is None else format_share(measured["cache_reuse"])
        rows = [
            ("server", self.manifest.server["description"]),
            ("requests", f"{totals['requests']:,}: {totals['ok']:,} ok{others}"),
            ("children", children + listed("truncated_children", "suppressed_joins")),
            ("whole run", f"{format_duration(measured['duration_s'])}: {_rates(measured)}"),
        ]
        if busy := measured["all_lanes_busy"]:
            rows.append(("all lanes busy", f"{format_duration(busy['duration_s'])}: {_rates(busy)}"))
        rows.append(("cache reuse", f"{reuse}; the trace allows {format_share(measured['ideal_cache_reuse'])}"))
        if parts := measured["prompt_tokens"]:
            total = sum(parts.values())
            shares = (f"{parts[name] / total:.1%} {label}" for name, label in PROMPT_PART_LABELS.items() if parts[name])
            queueing = f"{format_ms(measured['mean_queued_ms'])} on average, {measured['preemptions']:,} preemptions"
            rows += [("prompt tokens", ", ".join(shares)), ("queueing", queueing)]
        return [*rows, ("gated by a floor", format_share(measured["floor_gated_share"]))]

    def advice(self) -> list[str]:
        manifest, measured = self.manifest, self.manifest.metrics
        notes = []
        if manifest.first_failure:
            notes.append(f"First failure: {manifest.first_failure}")
        if manifest.cut_off:
            unstarted = manifest.plays_never_started
            named = ", ".join(unstarted[:_PLAYS_NAMED]) + (", ..." if len(unstarted) > _PLAYS_NAMED else "")
            notes.append(f"Cut off: {manifest.cut_off.reason}. Plays never started: {len(unstarted):,} {named}".strip())
        if measured["left_out"]:
            notes.append(f"Latency metrics leave out {counted(measured['left_out'], 'request')} that did not succeed.")
        if measured["without_usage"]:
            notes.append(
                f"{counted(measured['without_usage'], 'request')} got no usage, so ITL and token rates are unknown."
            )
        if manifest.counts["length_mismatches"] and not manifest.options.get("loose_lengths"):
            notes.append("The server's token counts differ from the trace's. Accept that with --loose-lengths.")
        if (measured["floor_gated_share"] or 0) > FLOOR_BOUND_SHARE:
            notes.append("The recording sets the pace, not the server. To let the server set it, use --floors roots.")
        lateness = measured["lateness_ms"]
        if manifest.mode == "live" and lateness and lateness["p99"] > _CLIENT_BOUND_LATENESS_MS:
            notes.append(
                f"The client was a bottleneck: 1 request in 100 started over {format_ms(lateness['p99'])} late. "
                "Add processes with --workers, give the client cores of its own, or use fewer --lanes."
            )
        return notes
