"""Finds the edge between meeting targets and missing them.

It tries the same values on any number of cores, so a sweep's table is the same everywhere.
"""

from collections.abc import Generator

Search = Generator[list[int], list[tuple[bool, float]], None]
"""Yields the values to try next. It is sent, for each, whether it lies at or past the edge, and its score."""

_VALUES_AROUND_A_PEAK = 12


def find_edge(highest: int, *, may_peak: bool = False) -> Search:
    """Closes in on the first value from 1 to `highest` that is past the edge.

    With `may_peak`, the score may rise and then fall again, as when more replicas spread a cache too thin.
    Doubling could step over such a peak, so if nothing is past the edge it looks around the best score.
    """
    tried: dict[int, tuple[bool, float]] = {}
    while True:
        past = min((value for value, (beyond, _) in tried.items() if beyond), default=highest + 1)
        before = max((value for value in tried if value < past), default=0)
        if past <= highest:
            values = {before + max(1, (past - before) * third // 3) for third in (1, 2)}
        elif before < highest or not may_peak:
            values = {min(highest, max(1, 2 * before)), min(highest, max(2, 4 * before))}
        else:
            may_peak, peak = False, max(tried, key=lambda value: tried[value][1])
            values = set(range(peak // 2 + 1, min(2 * peak, highest), 1 + 3 * peak // (2 * _VALUES_AROUND_A_PEAK)))
        if not (untried := sorted(values - tried.keys())):
            return
        tried.update(zip(untried, (yield untried), strict=True))
