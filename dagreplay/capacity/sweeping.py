"""Evaluates a sweep's points on a pool, and stores each as it ends."""

import itertools
import pickle
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from dagreplay.capacity.grid import BasePoint
from dagreplay.capacity.local_cores import LocalPool, Pool
from dagreplay.capacity.options import Axis
from dagreplay.capacity.rows import PointRow
from dagreplay.capacity.search import Search, find_edge
from dagreplay.capacity.sweep_folder import (
    StoredPoint,
    Values,
    append_point,
    point_key,
    read_points,
)
from dagreplay.support.basics import log
from dagreplay.support.progress import progress_bar
from graphcore.errors import InputError
from graphcore.graph import Graph


def open_pool(graph: Graph, jobs: int | None, ray: str | None) -> Pool:
    pickled = pickle.dumps(Graph(graph.plays, graph.prompts), pickle.HIGHEST_PROTOCOL)  # Without recorded text.
    if ray is None:
        return LocalPool(pickled, jobs)
    try:
        from dagreplay.capacity.ray_cluster import RayPool
    except ModuleNotFoundError:
        raise InputError('--ray needs Ray. In the dagreplay checkout, run: pip install ".[ray]"') from None
    return RayPool(pickled, ray)


class Runner:
    def __init__(self, folder: Path, base: BasePoint, pool: Pool, visited: list[Values]) -> None:
        self._folder, self._base, self._pool, self._visited = folder, base, pool, visited
        self._done = {key: point.row for key, point in read_points(folder).items() if point.row.status != "failed"}
        if self._done:
            log.info(f"Resuming: {folder} already holds {len(self._done):,} points.")

    def rows(self, wanted: Sequence[Values]) -> list[PointRow]:
        self._visited += wanted
        todo = [values for values in wanted if point_key(values) not in self._done]
        with progress_bar("Sweeping", len(todo)) as show:
            for count, (position, row) in enumerate(self._pool.evaluate([self._base.point(v) for v in todo]), 1):
                append_point(self._folder, StoredPoint(todo[position], row))
                self._done[point_key(todo[position])] = row
                show(count)
        return [self._done[point_key(values)] for values in wanted]

    def search(self, grid: list[Values], axis: Axis, highest: int) -> None:
        """All searches advance together, so that each round fills the cores."""
        searches = [find_edge(highest, may_peak=axis == "replicas") for _ in grid]
        asking: list[tuple[Values, Search, list[int]]] = [
            (given, s, next(s)) for given, s in zip(grid, searches, strict=True)
        ]
        while asking:
            rows = iter(self.rows([{**given, axis: value} for given, _, values in asking for value in values]))
            asked, asking = asking, []
            for given, search, values in asked:
                found = list(itertools.islice(rows, len(values)))
                if any(row.status == "failed" or row.underloaded for row in found):
                    continue
                outcomes = [(row.meets_targets == (axis == "replicas"), row.attainment or 0) for row in found]
                with suppress(StopIteration):
                    asking.append((given, search, search.send(outcomes)))
