"""What a sweep's rows say about the capacity."""

from collections.abc import Iterator, Sequence

import attrs

from dagreplay.capacity.edge import CONFIDENCE, Edge, find_edge
from dagreplay.capacity.options import Axis
from dagreplay.capacity.reduction import PLAYS_PER_LANE
from dagreplay.capacity.rows import Bottleneck, PointRow, pooled
from dagreplay.capacity.search import IDLE_BELOW_PLAYS, interval, is_settled
from dagreplay.capacity.sweep_folder import IDLE, StoredPoint, SweepManifest, Values, point_key
from dagreplay.runs.targets import Targets
from dagreplay.support.display import format_ms
from graphcore.wording import counted

_BEST = {
    "lanes": "The most lanes that meet the targets",
    "replicas": "The fewest replicas that meet the targets",
    "rate": "The most plays a second that meet the targets",
}


@attrs.frozen
class Answer:
    given: Values
    value: float | None
    settled: bool
    """False if a point failed, the sweep was interrupted or the budget ran out, so that a better value may exist."""
    text: str
    low: float | None = None
    high: float | None = None
    """With `low`, a search's interval. None is an end that is not known."""
    bottleneck: Bottleneck | None = None
    """What gives out first at the next load."""
    hot_replica: bool | None = None
    monotonic: bool = True
    reachable: dict[str, float] | None = None
    """If an idle server misses the targets, the nearest that it meets."""


def answers(points: Sequence[StoredPoint], axis: Axis, targets: Targets, manifest: SweepManifest) -> list[Answer]:
    groups: dict[bytes, tuple[Values, list[StoredPoint]]] = {}
    for point in points:
        given = {key: value for key, value in point.values.items() if key != axis}
        groups.setdefault(point_key(given), (given, []))[1].append(point)
    found, budget = [], "--budget-windows" if manifest.mode == "live" else "--budget-requests"
    for given, members in groups.values():
        ran = [point for point in members if point.row.status != "failed"]
        if any(point.window is not None for point in ran):
            answer = _searched(given, ran, axis, targets)
        else:
            answer = _best_of_grid(given, ran, axis, targets, manifest)
        doubt = (
            "a point failed" if len(ran) < len(members) else None if manifest.complete else "the sweep is incomplete"
        )
        doubt = doubt or (None if answer.settled else f"the budget ran out ({budget})")
        prefix = ", ".join(f"{key}={setting}" for key, setting in given.items())
        parts = (prefix and f"{prefix}.", doubt and f"NOT SETTLED, since {doubt}.", answer.text)
        found.append(attrs.evolve(answer, settled=not doubt, text=" ".join(filter(None, parts))))
    return found


def lanes_of(point: StoredPoint, manifest: SweepManifest) -> int:
    return int(point.values.get("lanes") or manifest.options["lanes"])


def more_plays(lanes: int, manifest: SweepManifest) -> str:
    copies = -(-PLAYS_PER_LANE * lanes // manifest.plays) * (manifest.options["repeat"] or 1)
    return f"To judge {lanes:,} lanes, use --steady or --repeat {copies}."


def _best_of_grid(
    given: Values, points: list[StoredPoint], axis: Axis, targets: Targets, manifest: SweepManifest
) -> Answer:
    judged = {point.values[axis]: point.row for point in points if not point.row.underloaded}
    if not judged:
        lanes = min((lanes_of(point, manifest) for point in points), default=None)
        cause = f", since every point is underloaded. {more_plays(lanes, manifest)}" if lanes else "."
        return Answer(given, None, True, f"No answer{cause}")
    in_order = sorted(judged, reverse=axis == "replicas")
    good = [at for at, value in enumerate(in_order) if judged[value].meets_targets]
    if not good:
        return Answer(given, None, True, _none_meets(judged, axis))
    best, heavier = in_order[good[-1]], in_order[good[-1] + 1 :]
    missed = [value for value in in_order[: good[-1]] if not judged[value].meets_targets]
    sentences = [f"{_BEST[axis]}: {best:,}.", *_on_lighter_misses(missed, axis), *_on_doubts(judged[best], targets)]
    if not heavier and axis != "replicas":
        sentences.append("More may too." + ("" if manifest.find else f" Try --find {axis}."))
    return _with_bottleneck(Answer(given, best, True, " ".join(sentences), monotonic=not missed), heavier, judged, axis)


def _searched(given: Values, points: list[StoredPoint], axis: Axis, targets: Targets) -> Answer:
    idle = next((point.row for point in points if point.window == IDLE), None)
    windows: dict[float, list[PointRow]] = {}
    for point in points:
        if point.window != IDLE:
            windows.setdefault(point.values[axis], []).append(point.row)
    edge = find_edge(windows, targets.attainment, more_is_lighter=axis == "replicas") if windows else None
    rows = {value: pooled(own, targets.attainment) for value, own in windows.items()}
    if edge is None or edge.value is None:
        if idle and not idle.meets_targets:
            return Answer(given, None, True, _on_idle_miss(idle, targets), reachable=idle.reachable)
        if edge is None:
            return Answer(given, None, False, "No answer.")
        is_sure = not edge.most and _reached_lightest(edge, rows, axis)
        return _with_bottleneck(Answer(given, None, is_sure, _none_meets(rows, axis)), [edge.peak], rows, axis)
    low, high = interval(edge, axis)
    sentences = [f"{_BEST[axis]}: {edge.value:,}{_in_words(low, high)}.", *_on_lighter_misses(edge.surely_missed, axis)]
    sentences += _on_doubts(rows[edge.value], targets)
    answer = Answer(given, edge.value, is_settled(edge, axis), " ".join(sentences), low, high)
    answer = attrs.evolve(answer, monotonic=not edge.surely_missed)
    return _with_bottleneck(answer, edge.values[edge.best :], rows, axis)


def _reached_lightest(edge: Edge, rows: dict[float, PointRow], axis: Axis) -> bool:
    if axis == "rate":
        return (rows[edge.values[0]].mean_plays or 0) < IDLE_BELOW_PLAYS
    return axis == "replicas" or edge.values[0] == 1


def _in_words(low: float | None, high: float | None) -> str:
    if low == high:
        return "" if low is None else f", exactly ({CONFIDENCE:.0%} confidence)"
    span = f"at most {high:,}" if low is None else f"at least {low:,}" if high is None else f"{low:,} to {high:,}"
    return f" ({span}, with {CONFIDENCE:.0%} confidence)"


def _none_meets(rows: dict[float, PointRow], axis: Axis) -> str:
    best = max(rows, key=lambda value: rows[value].attainment or 0)
    return f"No point tried meets the targets; the best is {rows[best].attainment:.1%}, at {axis}={best}."


def _on_idle_miss(idle: PointRow, targets: Targets) -> str:
    text = f"No answer: even an idle server misses the targets, with {idle.attainment:.1%} for one play at a time."
    if idle.reachable:
        return f"{text} It would meet {attrs.evolve(targets, **idle.reachable)}."
    return f"{text} No targets would do, since {counted(idle.requests_failed or 0, 'request')} failed or were skipped."


def _on_lighter_misses(missed: Sequence[float], axis: Axis) -> Iterator[str]:
    if missed:
        yield f"NOT MONOTONIC: {axis}={', '.join(map(str, missed))} misses them, though that is the lighter load."


def _on_doubts(row: PointRow, targets: Targets) -> Iterator[str]:
    """About the load that is the answer."""
    if row.not_steady:
        yield "It was NOT STEADY there, so a longer --warmup-s or --duration-s may give another answer."
    if row.ttft_p90_ms and not (targets.ttft_ms or targets.play_time_s):
        yield f"No target limits queueing, and TTFT p90 is {format_ms(row.ttft_p90_ms)} there. Add --ttft-ms."


def _with_bottleneck(answer: Answer, heavier: Sequence[float], rows: dict[float, PointRow], axis: Axis) -> Answer:
    if not heavier or not (row := rows[heavier[0]]).bottleneck:
        return answer
    where = ", on one hot replica" if row.hot_replica else ""
    text = f"{answer.text} At {axis}={heavier[0]:,}, {row.bottleneck} gives out first{where}."
    return attrs.evolve(answer, text=text, bottleneck=row.bottleneck, hot_replica=row.hot_replica)
