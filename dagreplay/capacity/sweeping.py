"""Evaluates a sweep's points on a pool, and stores each as it ends."""

import itertools
import pickle
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from dagreplay.capacity.local_cores import LocalPool, Pool
from dagreplay.capacity.point import Point
from dagreplay.capacity.rows import PointRow
from dagreplay.capacity.sweep_folder import IDLE, StoredPoint, Trial, Values, append_point, read_points
from dagreplay.support.basics import log
from dagreplay.support.progress import Progress
from graphcore.errors import InputError
from graphcore.graph import Graph
from graphcore.wording import counted

Asker = Generator[list[Trial], list[PointRow], None]
"""Yields the trials that it wants next, and is sent their rows."""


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
    def __init__(
        self, folder: Path, point_of: Callable[[Trial], Point], pool: Pool, show: Progress, visited: list[Values]
    ) -> None:
        self._folder, self._point_of, self._pool, self._show = folder, point_of, pool, show
        self._done = {key: point.row for key, point in read_points(folder).items() if point.row.status != "failed"}
        self._visited = visited
        self._trials = 0
        if self._done:
            log.info(f"Resuming: {folder} already holds {counted(len(self._done), 'result')}.")

    def rows(self, wanted: Sequence[Trial]) -> list[PointRow]:
        self._visited += (trial.values for trial in wanted if trial.window != IDLE)
        todo = [trial for trial in wanted if trial.key() not in self._done]
        self._trials += len(wanted) - len(todo)
        for position, row in self._pool.evaluate([self._point_of(trial) for trial in todo]):
            trial = todo[position]
            append_point(self._folder, StoredPoint(trial.values, trial.window, trial.window_s, row=row))
            self._done[trial.key()] = row
            self._trials += 1
            self._show(self._trials)
        return [self._done[trial.key()] for trial in wanted]

    def run_together(self, askers: Iterable[Asker]) -> None:
        """All advance in step, so that each round fills the cores."""
        asking = [(asker, trials) for asker in askers if (trials := next(asker, None))]
        while asking:
            rows = iter(self.rows([trial for _, trials in asking for trial in trials]))
            asked, asking = asking, []
            for asker, trials in asked:
                with suppress(StopIteration):
                    asking.append((asker, asker.send(list(itertools.islice(rows, len(trials))))))
