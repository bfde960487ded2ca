"""Finds the edge between meeting targets and missing them, assuming that there is one edge."""

from collections.abc import Generator

Search = Generator[list[int], list[bool], None]
"""Yields the values to try next, and is sent whether each lies at or past the edge."""


def find_edge(highest: int) -> Search:
    """Closes in on the first value from 1 to `highest` that is past the edge.

    It tries two values a round, on any number of cores, so the points that it visits are the same everywhere.
    """
    before, past = 0, highest + 1
    while past - before > 1:
        if past > highest:
            values = sorted({min(highest, max(1, 2 * before)), min(highest, max(2, 4 * before))})
        else:
            values = sorted({before + max(1, (past - before) * third // 3) for third in (1, 2)})
        outcomes = yield values
        past = min([past, *(value for value, beyond in zip(values, outcomes, strict=True) if beyond)])
        before = max([before, *(value for value in values if value < past)])
