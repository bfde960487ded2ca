"""What a sweep's rows say about the capacity."""

from collections.abc import Sequence

import attrs

from dagreplay.capacity.options import Axis
from dagreplay.capacity.point import PLAYS_PER_LANE
from dagreplay.capacity.sweep_folder import StoredPoint, SweepManifest, Values, point_key


@attrs.frozen
class Answer:
    given: Values
    value: int | None
    settled: bool
    """False if a point failed or the sweep was interrupted, so that a better value may exist."""
    text: str


def answers(points: Sequence[StoredPoint], axis: Axis, manifest: SweepManifest) -> list[Answer]:
    groups: dict[bytes, tuple[Values, list[StoredPoint]]] = {}
    for point in points:
        given = {key: value for key, value in point.values.items() if key != axis}
        groups.setdefault(point_key(given), (given, []))[1].append(point)
    found = []
    for given, members in groups.values():
        ran = [point for point in members if point.row.status != "failed"]
        value, text = _best(ran, axis, manifest) if ran else (None, "No answer.")
        doubt = (
            "a point failed" if len(ran) < len(members) else None if manifest.complete else "the sweep is incomplete"
        )
        prefix = "".join(f"{key}={setting}, " for key, setting in given.items()).removesuffix(", ")
        parts = (prefix and f"{prefix}.", doubt and f"NOT SETTLED, since {doubt}.", text)
        found.append(Answer(given, value, not doubt, " ".join(filter(None, parts))))
    return found


def lanes_of(point: StoredPoint, manifest: SweepManifest) -> int:
    return int(point.values.get("lanes") or manifest.options["lanes"])


def more_plays(lanes: int, manifest: SweepManifest) -> str:
    copies = -(-PLAYS_PER_LANE * lanes // manifest.plays) * (manifest.options["repeat"] or 1)
    return f"To judge {lanes:,} lanes, use --repeat {copies}."


def _best(points: list[StoredPoint], axis: Axis, manifest: SweepManifest) -> tuple[int | None, str]:
    judged = [point for point in points if not point.row.underloaded]
    good = [point.values[axis] for point in judged if point.row.meets_targets]
    if not judged:
        lanes = min(lanes_of(point, manifest) for point in points)
        return None, f"No answer, since every point is underloaded. {more_plays(lanes, manifest)}"
    if not good:
        best = max(judged, key=lambda point: point.row.attainment or 0)
        at = f"{axis}={best.values[axis]}"
        return None, f"No point tried meets the targets; the best is {best.row.attainment:.1%}, at {at}."
    if axis == "replicas":
        return min(good), f"The fewest replicas that meet the targets: {min(good):,}."
    text = f"The most lanes that meet the targets: {max(good):,}."
    if max(good) < max(point.values[axis] for point in judged):
        return max(good), text
    if 2 * PLAYS_PER_LANE * max(good) > manifest.plays:
        return max(good), f"{text} More may too. {more_plays(2 * max(good), manifest)}"
    return max(good), f"{text} More may too." + ("" if manifest.find else " Try --find lanes.")
