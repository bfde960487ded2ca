"""A run's summary, as tables."""

from collections.abc import Iterator
from typing import Any

import attrs
import msgspec

from dagreplay.runs.layout import Manifest
from dagreplay.runs.results import Attainment, Gap, PromptPart, Spread, SpreadMetric, Statistic, Throughput
from dagreplay.runs.window_summary import window_doubts, window_facts
from dagreplay.support.display import Displayable, Table, format_duration, format_ms, format_number, format_share
from graphcore.wording import counted

METRIC_LABELS: dict[SpreadMetric, str] = {
    "ttft_ms": "TTFT",
    "itl_ms": "ITL",
    "latency_ms": "latency",
    "time_to_eof_ms": "time to EOF",
    "play_time_ms": "play time",
    "connect_ms": "connection set-up",
    "lateness_ms": "lateness",
}
PROMPT_PART_LABELS: dict[PromptPart, str] = {
    "device_hit_tokens": "hit on the device",
    "host_hit_tokens": "restored from the host",
    "other_replica_tokens": "only on another replica",
    "evicted_tokens": "evicted",
    "unseen_tokens": "never seen",
}
AT_LEAST = ">= "
FLOOR_BOUND_SHARE = 0.5
_GAP_NOTES: dict[Gap, str] = {
    "no_token_seen": "TTFT, ITL and latency are unknown for {}: no token was streamed before the end.",
    "one_delivery": "ITL is unknown for {}: the whole reply arrived in one chunk, as behind a gateway that buffers.",
    "hidden_reasoning": "ITL is unknown for {}: only part of the reasoning was streamed, and its length is not given.",
    "client_stall": "Times are unknown for {}: the client was stalled while they were in flight.",
    "no_cached_count": "Cache reuse is unknown for {}: the server gave no cached count, or one above the prompt.",
}
_MODE_LABELS = {"sim": "Simulated", "live": "Live", "imported": "Imported"}
_STATISTICS: tuple[Statistic, ...] = ("mean", "p50", "p90", "p99", "max")
CLIENT_BOUND_LATENESS_MS = 10
_PLAYS_NAMED = 3


def format_statistic(spread: Spread | None, statistic: Statistic) -> str:
    return "-" if spread is None else AT_LEAST * (statistic in spread["lower_bounds"]) + format_ms(spread[statistic])


@attrs.frozen(repr=False)
class Summary(Displayable):
    manifest: Manifest
    folder: str

    def to_dict(self) -> dict[str, Any]:
        return {"folder": self.folder, **msgspec.to_builtins(self.manifest)}

    def tables(self) -> list[Table]:
        return [
            *([Table(notes=self.manifest.cautions)] if self.manifest.cautions else []),
            attrs.evolve(self.facts(), title=self.title),
            attrs.evolve(self.spreads(), notes=self.advice()),
            Table(title=self.manifest.verdict),
        ]

    @property
    def title(self) -> str:
        return f"{_MODE_LABELS[self.manifest.mode]} run in {self.folder}"

    def spreads(self) -> Table:
        measured = self.manifest.metrics
        rows = [
            (label, *(format_statistic(measured[name], statistic) for statistic in _STATISTICS))
            for name, label in METRIC_LABELS.items()
            if name != "connect_ms" or ((setup := measured[name]) and setup["max"])
        ]
        return Table(header=("", *_STATISTICS), rows=rows)

    def facts(self) -> Table:
        measured = self.manifest.metrics
        reuse = "not reported" if measured["cache_reuse"] is None else format_share(measured["cache_reuse"])
        ceiling = "what was sent" if self._unsent or measured["steady"] else "the trace"
        rows = [
            ("server", self.manifest.server["description"]),
            ("requests", self._requests()),
            ("children", self._children()),
            *(window_facts(self.manifest, steady) if (steady := measured["steady"]) else ()),
            ("window" if steady else "whole run", self._rates(measured)),
        ]
        if busy := measured["all_lanes_busy"]:
            rows.append(("all lanes busy", self._rates(busy)))
        if speed := measured["user_tokens_per_s"]:
            median, slowest = format_number(speed["p50"]), format_number(speed["p10"])
            rows.append(("for each user", f"{median} tokens/s at the median, and {slowest} or fewer for a tenth"))
        rows.append(("cache reuse", f"{reuse}; {ceiling} allows {format_share(measured['ideal_cache_reuse'])}"))
        if parts := measured["prompt_tokens"]:
            total = sum(parts.values())
            shares = (f"{parts[name] / total:.1%} {label}" for name, label in PROMPT_PART_LABELS.items() if parts[name])
            queueing = f"{format_ms(measured['mean_queued_ms'])} on average, {measured['preemptions']:,} preemptions"
            rows += [("prompt tokens", ", ".join(shares)), ("queueing", queueing)]
        if balance := measured["replica_balance"]:
            served = f"{min(balance['requests']):,} to {max(balance['requests']):,} requests each"
            busiest = f"number {balance['busiest']} carried {balance['busiest_over_mean']:.2f} times the mean load"
            rows.append(("replicas", f"{served}; {busiest}"))
        rows.append(("gated by a floor", format_share(measured["floor_gated_share"])))
        if attained := measured["targets"]:
            rows += [
                ("targets", str(self.manifest.targets)),
                ("attainment", _shares(attained)),
                ("goodput", f"{format_number(attained['goodput_per_s'])} requests/s"),
            ]
        return Table(rows=rows)

    def advice(self) -> list[str]:
        steady = self.manifest.metrics["steady"]
        unsteady = window_doubts(self.manifest, steady) if steady else ()
        return [*self._on_the_ending(), *unsteady, *self._on_gaps(), *self._on_the_load()]

    @property
    def _unsent(self) -> int:
        totals = self.manifest.counts
        return totals["never_sent"] + totals["skipped"] + totals["unreplayable"]

    def _requests(self) -> str:
        totals = self.manifest.counts
        others = {
            "errors": totals["errors"],
            "timeouts": totals["timeouts"],
            "in flight at the cut-off": totals["cancellations"] - totals["never_sent"],
            "next in line" if self.manifest.replay.steady else "never sent": totals["never_sent"],
            "skipped": totals["skipped"],
            "unreplayable": totals["unreplayable"],
            "length mismatches": totals["length_mismatches"],
        }
        return f"{totals['requests']:,}: {totals['ok']:,} ok{_listed(others)}"

    def _children(self) -> str:
        totals = self.manifest.counts
        lost = {"truncated children": totals["truncated_children"], "suppressed joins": totals["suppressed_joins"]}
        # After a cut-off these only repeat that requests were never sent.
        shown = "" if totals["cancellations"] else _listed(lost)
        return f"{totals['children_spawned']:,} spawned, {totals['children_completed']:,} completed{shown}"

    def _rates(self, window: Throughput) -> str:
        tokens, bound = window["output_tokens_per_s"], AT_LEAST * self.manifest.metrics["output_rate_is_lower_bound"]
        requests = f"{format_duration(window['duration_s'])}: {format_number(window['requests_per_s'])} requests/s"
        return requests + ("" if tokens is None else f", {bound}{format_number(tokens)} output tokens/s")

    def _on_the_ending(self) -> Iterator[str]:
        manifest, totals = self.manifest, self.manifest.counts
        if manifest.first_failure:
            yield f"First failure: {manifest.first_failure}"
            if manifest.private and "stream_options" in manifest.first_failure:
                yield """To leave that field out of frozen inputs, pass --extra-body '{"stream_options": null}'."""
        if manifest.cut_off and not manifest.replay.steady:
            unstarted = manifest.plays_never_started
            named = ", ".join(unstarted[:_PLAYS_NAMED]) + (", ..." if len(unstarted) > _PLAYS_NAMED else "")
            yield f"Cut off: {manifest.cut_off.reason}. Plays never started: {len(unstarted):,} {named}".strip()
        if totals["length_mismatches"] and not manifest.loose_lengths:
            yield "The server's token counts differ from the trace's. Accept that with --loose-lengths."

    def _on_gaps(self) -> Iterator[str]:
        measured, totals = self.manifest.metrics, self.manifest.counts
        if any((spread := measured[name]) and spread["unfinished"] for name in METRIC_LABELS):
            yield (
                "What was unfinished counts as at least the time that it had taken. "
                f"{AT_LEAST}marks a lower bound: a figure that may really be higher."
            )
        if totals["errors"]:
            yield f"Latency metrics leave out {counted(totals['errors'], 'request')} that failed."
        if measured["without_usage"]:
            yield f"{counted(measured['without_usage'], 'request')} got no usage, so ITL and token rates are unknown."
        if (attained := measured["targets"]) and attained["requests_unknown"]:
            unknown = counted(attained["requests_unknown"], "request")
            yield f"The attainment is a lower bound: it counts {unknown} that could not be timed as misses."
        if attained and attained["plays_judged"] == 0 and self.manifest.outcome != "cut_off":
            yield "No play started early enough to be judged, which counts as a miss. Use a longer --duration-s."
        for gap, count in measured["unmeasured"].items():
            if count and (gap != "no_cached_count" or self.manifest.mode == "live"):
                yield _GAP_NOTES[gap].format(counted(count, "request"))

    def _on_the_load(self) -> Iterator[str]:
        manifest, measured = self.manifest, self.manifest.metrics
        lanes, duration_s = manifest.replay.lanes, manifest.replay.cut_off_s
        if lanes and manifest.complete and not manifest.replay.steady and not measured["all_lanes_busy"]:
            yield f"--lanes {lanes} was never reached: the trace has fewer plays. Add --steady or --repeat."
        if duration_s and manifest.complete and not manifest.cut_off:
            ended = format_duration(measured["duration_s"])
            remedy = "Add --steady or --repeat."
            yield f"--duration-s {duration_s:g} was not reached: the plays ran out after {ended}. {remedy}"
        if manifest.mode != "imported" and (measured["floor_gated_share"] or 0) > FLOOR_BOUND_SHARE:
            yield "The recording sets the pace, not the server. To let the server set it, use --floors roots."
        lateness = measured["lateness_ms"]
        if manifest.mode == "live" and lateness and lateness["p99"] > CLIENT_BOUND_LATENESS_MS:
            yield (
                f"The client was a bottleneck: 1 request in 100 started over {format_ms(lateness['p99'])} late. "
                "Add processes with --workers, give the client cores of its own, or use fewer --lanes."
            )


def _shares(attained: Attainment) -> str:
    share, omitted = format_share(attained["attainment"]), round(attained["requests_omitted"])
    plain = format_share(attained["plain_attainment"])
    if attained["overloaded"]:
        return f"{share} in the long run, since the queue grows without end; {plain} so far"
    if not omitted:
        return share
    return f"{share}, or {plain} without the {counted(omitted, 'request')} that slow replies or refusals held back"


def _listed(counts: dict[str, int]) -> str:
    return "".join(f", {count:,} {name}" for name, count in counts.items() if count)
