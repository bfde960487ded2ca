"""Evaluates points on a Ray cluster. The trace goes once into Ray's object store, so no disk is shared."""

import logging
import socket
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any
from urllib.parse import urlsplit

import ray

from dagreplay.capacity.point import Evaluator, Point
from dagreplay.capacity.rows import PointRow, failed_row
from graphcore.errors import InputError

_RETRIES_AFTER_A_LOST_NODE = 5
_CONNECT_TIMEOUT_S = 5


@lru_cache(1)
def _evaluator(graph: "ray.ObjectRef[bytes]") -> Evaluator:
    return Evaluator(ray.get(graph))


def _evaluate(graph: "list[ray.ObjectRef[bytes]]", point: Point) -> PointRow:
    """The reference is inside a list so that Ray does not fetch the trace again for each point."""
    return _evaluator(graph[0])(point)


class RayPool:
    def __init__(self, pickled_graph: bytes, address: str) -> None:
        self._connected_here = not ray.is_initialized()
        if self._connected_here:
            _connect(address)
        self._graph = ray.put(pickled_graph)
        self._task: Any = ray.remote(num_cpus=1, max_retries=_RETRIES_AFTER_A_LOST_NODE)(_evaluate)
        self._pending: dict[Any, int] = {}

    def evaluate(self, points: Sequence[Point]) -> Iterator[tuple[int, PointRow]]:
        self._pending = {self._task.remote([self._graph], point): position for position, point in enumerate(points)}
        while self._pending:
            for done in ray.wait(list(self._pending))[0]:
                try:
                    row = ray.get(done)
                except ray.exceptions.RayError as error:
                    cause = str(error).strip().splitlines()[-1]
                    row = failed_row(f"Ray could not run it ({cause}). Each node needs this version of dagreplay.")
                yield self._pending.pop(done), row

    def close(self) -> None:
        for pending in self._pending:
            ray.cancel(pending, force=True)
        if self._connected_here:
            ray.shutdown()


def _connect(address: str) -> None:
    try:
        if address not in ("auto", "local"):  # Ray itself retries a dead address for minutes.
            parts = urlsplit(address if "://" in address else f"//{address}")
            socket.create_connection((parts.hostname, parts.port or 0), _CONNECT_TIMEOUT_S).close()
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except (OSError, ValueError, RuntimeError) as error:
        raise InputError(f"Cannot reach Ray at {address}: {error}. Give --ray the head node's HOST:PORT.") from None
