"""How hard a run pressed its server, and whether that lies within what the server file was fitted on."""

from collections.abc import Iterable, Iterator

import numpy as np

from dagreplay.runs.request_metrics import Floats
from dagreplay.runs.tally import Tally
from sim.config import Fitted, Range

_LABELS = {
    "batch": "requests at once on a replica",
    "prompt_tokens": "uncached tokens in a prompt",
    "context_tokens": "tokens of context",
}
_MARGIN_ABOVE, _MARGIN_BELOW = 1.25, 1.5


def in_flight_at(at_ns: Floats, starts_ns: Floats, ends_ns: Floats) -> Floats:
    begun, ended = (
        np.searchsorted(np.sort(starts_ns), at_ns, "right"),
        np.searchsorted(np.sort(ends_ns), at_ns, "right"),
    )
    return np.asarray(begun - ended, float)


def most_at_once(starts: Floats, ends: Floats) -> int:
    """Counted in the middle of each span, since at its ends a request overlaps the next by the network's jitter."""
    known = ~np.isnan(starts + ends)
    starts, ends = starts[known], ends[known]
    return int(in_flight_at((starts + ends) / 2, starts, ends).max(initial=0))


def _loads(tally: Tally) -> dict[str, Floats]:
    """A value for each request that was served, under each key of `Fitted`."""
    column = tally.columns
    served = tally.has_status("ok") | tally.was_cut_short()
    starts_ns, ends_ns, replicas = (column[name][served] for name in ("start_perf_ns", "end_perf_ns", "replica"))
    # Moving each replica to a time of its own lets one count serve them all.
    shift_ns = replicas * (ends_ns.max(initial=0) - starts_ns.min(initial=0) + 1)
    batch = in_flight_at((starts_ns + ends_ns) / 2 + shift_ns, starts_ns + shift_ns, ends_ns + shift_ns)
    ok = tally.has_status("ok") & tally.measured
    prompts = column["usage_prompt_tokens"][ok]
    uncached = prompts - column["usage_cached_tokens"][ok]
    return {"batch": np.maximum(batch, 1)[tally.measured[served]], "prompt_tokens": uncached, "context_tokens": prompts}


def fitted_range(tallies: Iterable[Tally]) -> Fitted:
    """From the lowest tenth of any of these simulated runs to the highest twentieth."""
    loads = [_loads(tally) for tally in tallies]
    ranges: dict[str, Range] = {}
    for name in _LABELS:
        bounds = np.array([np.percentile(load[name], [10, 95]) for load in loads if load[name].size])
        ranges[name] = round(float(bounds.min())), round(float(bounds.max()))
    return Fitted(**ranges)


def describe_range(fitted: Fitted) -> str:
    spans = ((getattr(fitted, name), label) for name, label in _LABELS.items())
    return ", ".join(f"{bounds[0]:,.0f} to {bounds[1]:,.0f} {label}" for bounds, label in spans if bounds)


def outside_range(tally: Tally, fitted: Fitted) -> str | None:
    if fitted == Fitted():
        return None
    found = "; ".join(_excesses(_loads(tally), fitted))
    return f"Outside the range that the server was fitted on, so the error is unknown: {found}." if found else None


def _excesses(loads: dict[str, Floats], fitted: Fitted) -> Iterator[str]:
    for name, label in _LABELS.items():
        if (bounds := getattr(fitted, name)) and loads[name].size:
            (low, high), (median, p90) = bounds, np.percentile(loads[name], [50, 90])
            if p90 > high * _MARGIN_ABOVE or median < low / _MARGIN_BELOW:
                seen = p90 if p90 > high else median
                yield f"{seen:,.0f} {label}, against {low:,.0f} to {high:,.0f}"
