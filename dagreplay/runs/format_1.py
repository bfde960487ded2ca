"""Opens run folders of format version 1. Their figures stay as they were written."""

from collections.abc import Iterable
from typing import Any, get_args

import attrs

from dagreplay.runs.layout import Manifest
from dagreplay.runs.results import RequestMetric, SpreadMetric
from graphcore.transforms import TraceOptions, combined
from live.credentials import split_credentials

_NEW_METRICS = dict.fromkeys(("user_tokens_per_s", "replica_balance", "steady", "targets"))
_NEW_FIGURES = {
    *_NEW_METRICS,
    "never_sent",
    "connect_ms",
    "unmeasured",
    "output_rate_is_lower_bound",
    "all_lanes_busy",
    "cache_reuse",
}
_NOW_COUNTING_THE_UNFINISHED = {
    *get_args(RequestMetric),
    *("play_time_ms", "input_tokens_per_s", "output_tokens_per_s", "left_out", "ideal_cache_reuse"),
}
_OLD_RULES = "dagreplay 0.1 wrote this folder, and its latencies leave out what was unfinished, so they may be too low."


def migrated(stored: dict[str, Any]) -> dict[str, Any]:
    """run.json with the fields that it has today. `never_sent` is left for the caller to count."""
    options = dict(stored["options"])
    if isinstance(options.get("extra_body"), dict):
        options["extra_body"], _ = split_credentials(options["extra_body"], mask=True)
    if earlier := options.pop("earlier_transforms", None):
        steps = [*earlier, {name: options[name] for name in earlier[0]}]
        options |= attrs.asdict(combined([TraceOptions(**step) for step in steps])) | {"transforms": steps}
    if not stored["complete"]:
        return stored | {"options": options}
    counts, metrics = stored["counts"], stored["metrics"]
    spreads = {
        name: metrics.get(name) and metrics[name] | {"unfinished": 0, "lower_bounds": []}
        for name in get_args(SpreadMetric)
    }
    failed = stored["exit_code"] == 1 or counts["errors"] or counts["timeouts"]
    return stored | {
        "options": options,
        "cautions": [_OLD_RULES] if counts["cancellations"] or counts["timeouts"] else [],
        "counts": counts | {"never_sent": 0},
        "metrics": metrics | spreads | _NEW_METRICS | {"unmeasured": {}, "output_rate_is_lower_bound": False},
        "outcome": "failed" if failed else "cut_off" if stored["cut_off"] else "ok",
    }


def comparable_figures(manifest: Manifest, names: Iterable[str]) -> list[str]:
    """Those whose definition is the same today, for a run that ended as this one did."""
    all_ok = manifest.counts["ok"] == manifest.counts["requests"]
    changed = _NEW_FIGURES if all_ok else _NEW_FIGURES | _NOW_COUNTING_THE_UNFINISHED
    return [name for name in names if name.partition(".")[0] not in changed]
