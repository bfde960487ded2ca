"""Evaluates points on this machine's cores."""

from collections.abc import Iterator, Sequence
from concurrent.futures import BrokenExecutor, Future, as_completed
from typing import Protocol

import loky

from dagreplay.capacity.point import Evaluator, Point
from dagreplay.capacity.rows import PointRow, failed_row
from dagreplay.support.cores import process_pool

_evaluator: Evaluator


class Pool(Protocol):
    def evaluate(self, points: Sequence[Point]) -> Iterator[tuple[int, PointRow]]:
        """Each point's position and row, as they finish."""

    def close(self) -> None: ...


def _load(pickled_graph: bytes) -> None:
    global _evaluator
    _evaluator = Evaluator(pickled_graph)


def _evaluate(point: Point) -> PointRow:
    return _evaluator(point)


class LocalPool:
    def __init__(self, pickled_graph: bytes, jobs: int | None) -> None:
        self._pickled_graph, self._jobs = pickled_graph, jobs or loky.cpu_count()
        self._executor: loky.ProcessPoolExecutor | None = None

    def evaluate(self, points: Sequence[Point]) -> Iterator[tuple[int, PointRow]]:
        futures = {self._submit(point): position for position, point in enumerate(points)}
        lost = []
        for future in as_completed(futures):
            try:
                yield futures[future], future.result()
            except BrokenExecutor:
                lost.append(futures[future])
        if lost:
            self.close()
        # One death takes all pending points with it. Alone, only the point that causes it fails.
        for position in sorted(lost):
            try:
                yield position, self._submit(points[position]).result()
            except BrokenExecutor:
                self.close()
                yield position, failed_row("its process died, perhaps for lack of memory; try --jobs 1")

    def close(self) -> None:
        if self._executor:
            self._executor.shutdown(kill_workers=True)
            self._executor = None

    def _submit(self, point: Point) -> "Future[PointRow]":
        if self._executor is None:
            self._executor = process_pool(self._jobs, _load, self._pickled_graph)
        future: Future[PointRow] = Future()
        try:
            future = self._executor.submit(_evaluate, point)
        except BrokenExecutor as error:
            future.set_exception(error)
        return future
