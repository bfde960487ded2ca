"""Compares the capacity of traces with that of the plays that `generate --like` makes of them.

Capacity is the lanes at which 90% of requests meet 5 s TTFT and 50 ms ITL, with the session router and `--floors roots
--max-idle-s 10`. It comes from `sweep --find lanes`. `--lanes` is quicker: it takes one steady run at each of these
counts, and finds where the line through the nearest two crosses 90%.
"""

import argparse
import logging
import tempfile
from collections.abc import Iterator
from contextlib import chdir
from functools import partial
from itertools import pairwise
from pathlib import Path

import attrs

import dagreplay
from benchmarks.measure import heading, row
from dagreplay.traces.generating.likeness import Likeness
from dagreplay.traces.generating.measuring import measure

_ATTAINMENT = 0.9
_FURTHEST_BEYOND = 1.25


def capacity(trace: dagreplay.Trace, arguments: argparse.Namespace) -> float | None:
    sweep = partial(
        dagreplay.sweep,
        trace,
        floors="roots",
        max_idle_s=10,
        ttft_ms=5000,
        itl_ms=50,
        attainment=_ATTAINMENT,
        settings={"replicas": arguments.replicas, "router": "session"},
        jobs=arguments.jobs,
    )
    if not arguments.lanes:
        lanes: float | None = sweep(find="lanes").answers[0].value
        return lanes
    table = sweep(steady=True, vary={"lanes": arguments.lanes}, duration_s=arguments.window_s).table
    pairs = list(pairwise(table.select("lanes", "attainment").sort("lanes").rows()))
    (few, at_few), (many, at_many) = next((pair for pair in pairs if pair[1][1] < _ATTAINMENT), pairs[-1])
    if not at_few > at_many or at_few < _ATTAINMENT:
        return None
    crossing: float = few + (many - few) * (at_few - _ATTAINMENT) / (at_few - at_many)
    return round(crossing, 1) if crossing < _FURTHEST_BEYOND * many else None


def halves(trace: dagreplay.Trace) -> Iterator[tuple[str, dagreplay.Trace]]:
    graph = trace.graph
    middle = len(graph.plays) // 2
    for name, start, stop in (("first half", 0, middle), ("second half", middle, len(graph.plays))):
        prompts = graph.prompts.select(range(graph.first_index[start], graph.first_index[stop]))
        yield name, attrs.evolve(trace, graph=attrs.evolve(graph, plays=graph.plays[start:stop], prompts=prompts))


def compare(name: str, real: dagreplay.Trace, arguments: argparse.Namespace) -> None:
    original, real_lanes = measure(real.graph, real.pauses), capacity(real, arguments)
    dagreplay.generate(like=real, out="profile.toml", overwrite=True)
    for plays in arguments.plays or [len(real.graph.plays)]:
        made = [dagreplay.generate("profile.toml", plays=plays, seed=seed) for seed in range(arguments.seeds)]
        lanes = [capacity(trace, arguments) for trace in made]
        errors = [found / real_lanes - 1 for found in lanes if found and real_lanes]
        figures = [Likeness.of(original, measure(trace.graph, trace.pauses)).figures for trace in made]
        misses = [(ours / theirs - 1, key) for each in figures for key, (theirs, ours) in each.items() if theirs]
        miss, figure = max(misses, key=lambda entry: abs(entry[0]))
        worst = f"{max(errors, key=abs):+.0%}" if len(errors) == len(made) else "unknown"
        row(name, real_lanes, f"{plays:,}", ", ".join(map(str, lanes)), worst, f"{figure}: {miss:+.0%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", nargs="+", type=lambda name: Path(name).resolve())
    parser.add_argument(
        "--plays", type=int, nargs="*", default=[], help="sizes to generate; by default the trace's own"
    )
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--replicas", type=int, default=8)
    parser.add_argument("--lanes", type=int, nargs="+", help="two or more")
    parser.add_argument("--window-s", type=float, default=600, help="for each run of --lanes")
    parser.add_argument("--jobs", type=int)
    parser.add_argument("--halves", action="store_true", help="fit each half of the plays, in place of all of them")
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    heading("Trace", "Lanes", "Plays generated", "Lanes, by seed", "Worst", "The fit's worst figure")
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        for path in arguments.traces:
            trace = dagreplay.load(path)
            for part, real in halves(trace) if arguments.halves else [("", trace)]:
                compare(f"{path.name} {part}".strip(), real, arguments)


if __name__ == "__main__":
    main()
