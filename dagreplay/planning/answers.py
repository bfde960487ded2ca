"""What a sweep's rows say about the capacity."""

from collections.abc import Sequence

import attrs

from dagreplay.planning.point import PLAYS_PER_LANE, Row
from dagreplay.planning.sweep_folder import Axis, SweepManifest, Values, point_key


@attrs.frozen
class Answer:
    given: Values
    value: int | None
    settled: bool
    """False if a point failed or the sweep was interrupted, so that a better value may exist."""
    text: str


def answers(rows: Sequence[Row], keys: Sequence[str], axis: Axis, manifest: SweepManifest) -> list[Answer]:
    groups: dict[bytes, tuple[Values, list[Row]]] = {}
    for row in rows:
        given = {key: row[key] for key in keys if key != axis}
        groups.setdefault(point_key(given), (given, []))[1].append(row)
    found = []
    for given, members in groups.values():
        ran = [row for row in members if row["status"] != "failed"]
        value, text = _best(ran, axis, manifest) if ran else (None, "No answer.")
        doubt = (
            "a point failed" if len(ran) < len(members) else None if manifest.complete else "the sweep is incomplete"
        )
        prefix = "".join(f"{key}={setting}, " for key, setting in given.items()).removesuffix(", ")
        parts = (prefix and f"{prefix}.", doubt and f"NOT SETTLED, since {doubt}.", text)
        found.append(Answer(given, value, not doubt, " ".join(filter(None, parts))))
    return found


def more_plays(lanes: int, manifest: SweepManifest) -> str:
    copies = -(-PLAYS_PER_LANE * lanes // manifest.plays) * (manifest.options["repeat"] or 1)
    return f"To judge {lanes:,} lanes, use --repeat {copies}."


def _best(rows: list[Row], axis: Axis, manifest: SweepManifest) -> tuple[int | None, str]:
    judged = [row for row in rows if not row["underloaded"]]
    good = [row[axis] for row in judged if row["meets_targets"]]
    if not judged:
        lanes = min(row.get("lanes") or manifest.options["lanes"] for row in rows)
        return None, f"No answer, since every point is underloaded. {more_plays(lanes, manifest)}"
    if not good:
        best = max(judged, key=lambda row: row["attainment"])
        return None, f"No point tried meets the targets; the best is {best['attainment']:.1%}, at {axis}={best[axis]}."
    if axis == "replicas":
        return min(good), f"The fewest replicas that meet the targets: {min(good):,}."
    text = f"The most lanes that meet the targets: {max(good):,}."
    if max(good) < max(row[axis] for row in judged):
        return max(good), text
    if 2 * PLAYS_PER_LANE * max(good) > manifest.plays:
        return max(good), f"{text} More may too. {more_plays(2 * max(good), manifest)}"
    return max(good), f"{text} More may too." + ("" if manifest.find else " Try --find lanes.")
