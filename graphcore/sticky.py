"""Sticky routing, for simulated replicas and live URLs alike."""

from collections import defaultdict


class SessionHomes:
    """Each session keeps one of `count` places. New sessions take them in turn, from `first`."""

    def __init__(self, count: int, first: int = 0) -> None:
        self._count, self._next = count, first
        self._homes: defaultdict[int, dict[tuple[str, str], int]] = defaultdict(dict)

    def of(self, copy: int, play_id: str, session_id: str) -> int:
        homes, session = self._homes[copy], (play_id, session_id)
        if (home := homes.get(session)) is None:
            home = homes[session] = self._next % self._count
            self._next += 1
        return home

    def forget(self, copy: int) -> None:
        self._homes.pop(copy, None)
