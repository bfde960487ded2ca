"""Copies of a graph's plays, each with its own ids and prompts. Copy 0 is the graph itself.

A request's *serial* counts through the copies: its index, plus the size of the graph for each copy before.
"""

from msgspec.structs import replace

from graphcore.graph import Edge, Graph, Play, Request


def prefix_of(graph: Graph, copy: int) -> str:
    return f"{copy}{graph.copy_separator}" if copy else ""


def split_name(graph: Graph, name: str) -> tuple[int, str]:
    """The copy that an id belongs to, and the id in the graph."""
    digits, separator, own = name.partition(graph.copy_separator)
    is_copy = separator and digits.isascii() and digits.isdigit() and not digits.startswith("0")
    return (int(digits), own) if is_copy else (0, name)


def serial_of(graph: Graph, request_id: str) -> int | None:
    if (index := graph.index_of.get(request_id)) is not None:
        return index
    copy, own = split_name(graph, request_id)
    return copy * len(graph.requests) + graph.index_of[own] if own in graph.index_of else None


def renamed_request(request: Request, prefix: str) -> Request:
    edges = [Edge(prefix + e.parent, e.trigger, e.delay_ns, e.relation, e.inferred) for e in request.edges]
    return replace(request, id=prefix + request.id, session_id=prefix + request.session_id, edges=tuple(edges))


def renamed_play(play: Play, prefix: str) -> Play:
    return Play(prefix + play.id, tuple([renamed_request(r, prefix) for r in play.requests]), play.lead_row)


class Marks:
    """A flag for each of `size` things in each copy, in memory that follows the copies in use."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._flags: dict[int, bytearray] = {}
        self._newest_forgotten = -1

    def mark(self, copy: int, number: int) -> None:
        if copy not in self._flags:
            self._flags[copy] = bytearray(self._size)
        self._flags[copy][number] = True

    def has(self, copy: int, number: int) -> bool:
        """All of a copy that was forgotten counts as marked."""
        flags = self._flags.get(copy)
        return bool(flags[number]) if flags else copy <= self._newest_forgotten

    def forget(self, copy: int) -> None:
        self._flags.pop(copy, None)
        self._newest_forgotten = max(copy, self._newest_forgotten)
