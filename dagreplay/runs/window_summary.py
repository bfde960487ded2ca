"""What a summary says of a steady run's window."""

from collections.abc import Callable, Iterator

from dagreplay.runs.layout import Manifest
from dagreplay.runs.results import Steadiness
from dagreplay.support.display import format_duration, format_ms, format_number, format_share
from graphcore.wording import counted

_HALF_FIGURES: dict[str, tuple[str, Callable[[float], str]]] = {
    "requests_per_s": ("requests/s", format_number),
    "latency_ms": ("mean latency", format_ms),
    "cache_reuse": ("cache reuse", format_share),
}


def window_facts(manifest: Manifest, steady: Steadiness) -> list[tuple[str, str]]:
    warmup = format_duration(steady["window_start_s"] - steady["priming_s"])
    plays, in_flight = format_number(steady["mean_plays"]), format_number(steady["mean_in_flight"])
    return [
        ("before the window", f"{format_duration(steady['priming_s'])} to prime the cache, then {warmup} of warm-up"),
        ("measured", f"{counted(steady['measured'], 'request')}, with seed {manifest.replay.seed or 0}"),
        ("on average", f"{plays} plays in progress, {in_flight} requests in flight"),
    ]


def window_doubts(manifest: Manifest, steady: Steadiness) -> Iterator[str]:
    if manifest.cut_off and not manifest.cut_off.planned:
        if steady["measured"]:
            yield f"Cut off: {manifest.cut_off.reason}. The figures cover the part of the window that was reached."
    elif unfinished := steady["unfinished"]:
        grace = format_duration(manifest.replay.grace_s)
        yield f"{counted(unfinished, 'measured request')} had not ended {grace} after the window (--grace-s)."
    if waiting := steady["growing_queue"]:
        yield (
            f"NOT STEADY: the queue keeps growing, from {waiting[0]:,.1f} requests in the window's first quarter to "
            f"{waiting[-1]:,.1f} in its last. The server cannot keep up, so a longer run would give worse figures."
        )
    elif differing := steady["halves_differ"]:
        figures = ((_HALF_FIGURES[name], halves) for name, halves in differing.items())
        changes = ", ".join(f"{label} {' and '.join(map(show, halves))}" for (label, show), halves in figures)
        yield f"NOT STEADY: the window's halves disagree: {changes}. Use a longer --warmup-s or --duration-s."
    if expected := steady["expected_requests_per_s"]:
        yield (
            f"In the long run this --rate sends {format_number(expected)} requests/s, which the window did not. "
            "Either the server cannot keep up, or the window is short for plays this long."
        )
