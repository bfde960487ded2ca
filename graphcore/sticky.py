"""Sticky routing, for simulated replicas and live URLs alike."""


class SessionHomes:
    """Each session keeps one of `count` places. New sessions take them in turn, from `first`."""

    def __init__(self, count: int, first: int = 0) -> None:
        self._count, self._first = count, first
        self._homes: dict[tuple[str, str], int] = {}

    def of(self, play_id: str, session_id: str) -> int:
        return self._homes.setdefault((play_id, session_id), (self._first + len(self._homes)) % self._count)
