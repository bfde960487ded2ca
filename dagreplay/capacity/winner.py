"""Which of a sweep's configurations did best."""

from collections.abc import Sequence

import attrs

from dagreplay.capacity.answers import Answer
from dagreplay.capacity.options import Axis
from dagreplay.capacity.sweep_folder import StoredPoint, Values
from dagreplay.support.display import format_number, format_share

_EQUAL_WITHIN = 0.01
_RIVALS_NAMED = 3


@attrs.frozen
class Winner:
    given: Values
    rivals: list[Values]
    """Those that did as well, or whose interval overlaps its own."""
    text: str


def in_words(values: Values) -> str:
    return ", ".join(f"{key}={value}" for key, value in values.items())


def best_answer(answers: Sequence[Answer], axis: Axis) -> Winner | None:
    """The heaviest load, or the fewest replicas."""
    sign = -1 if axis == "replicas" else 1
    found = sorted((a for a in answers if a.value is not None), key=lambda answer: -sign * (answer.value or 0))
    if len(answers) < 2 or not found:
        return None

    def ends(answer: Answer) -> list[float]:
        return sorted(sign * (end or answer.value or 0) for end in (answer.low, answer.high))

    best, *others = found
    rivals = [other.given for other in others if ends(other)[1] >= ends(best)[0]]
    return _winner(best.given, rivals, f"{axis}={best.value:,}")


def best_point(points: Sequence[StoredPoint], *, has_targets: bool) -> Winner | None:
    """The most goodput among those that meet the targets. Without targets, the most requests a second."""
    sound = [point for point in points if point.row.meets_targets] if has_targets else points
    scores = [
        (score, point)
        for point in sound
        if (has_targets or point.row.status == "ok")
        and not point.row.underloaded
        and (score := point.row.goodput_per_s if has_targets else point.row.requests_per_s)
    ]
    if len(points) < 2 or not scores:
        return None
    score, best = max(scores, key=lambda pair: pair[0])
    rivals = [point.values for other, point in scores if point is not best and other >= score * (1 - _EQUAL_WITHIN)]
    figure = f"{format_number(score)} requests/s"
    met = f"a goodput of {figure} and {format_share(best.row.attainment)} attainment"
    return _winner(best.values, rivals, met if has_targets else figure)


def _winner(given: Values, rivals: list[Values], figure: str) -> Winner:
    named = "; ".join(map(in_words, rivals[:_RIVALS_NAMED]))
    more = f"; and {len(rivals) - _RIVALS_NAMED:,} more" if len(rivals) > _RIVALS_NAMED else ""
    tie = f" It is not clearly ahead of {named}{more}." if rivals else ""
    return Winner(given, rivals, f"Best: {in_words(given)}, with {figure}.{tie}")
