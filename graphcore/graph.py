"""The graph: plays of requests joined by edges.

Run folders store these structs as arrays, so a new field goes last and has a default.
"""

from bisect import bisect_right
from collections.abc import Iterator, Mapping
from functools import cached_property
from itertools import accumulate, chain
from typing import Literal, Protocol

import attrs
from msgspec import Struct

from graphcore.prefix_tree import PrefixTree

Trigger = Literal["dispatch", "completion"]
Relation = Literal["sequence", "spawn", "join", "replay_barrier"]
Endpoint = Literal["chat", "completions", "messages", "responses"]


class Edge(Struct, frozen=True, gc=False, array_like=True, omit_defaults=True):
    parent: str
    trigger: Trigger
    delay_ns: int
    relation: Relation
    inferred: bool = False
    """The recorder deduced this edge; nobody declared it."""


class FrozenInput(Struct, frozen=True, gc=False, array_like=True):
    """What is known of a recorded input. It holds no text, so a run folder may store it."""

    key: str
    """Its entry in `Graph.recorded`."""
    endpoint: Endpoint = "chat"
    parent_truncated: bool = False
    verified: bool = True
    lengths_estimated: bool = False
    unreplayable: str | None = None
    """Why it cannot be sent, if so."""


class Request(Struct, frozen=True, gc=False, array_like=True, omit_defaults=True):
    id: str
    session_id: str
    model: str
    input_length: int
    output_length: int
    not_before_ns: int
    edges: tuple[Edge, ...] = ()
    recorded_ns: int | None = None
    """How long the call took when it was recorded."""
    frozen: FrozenInput | None = None
    carried: dict[str, object] | None = None
    """Fields of the v2 format that `convert` writes back. A simulated queue can follow the priorities."""
    reply_tokens: int = 0
    """This prompt is its session's previous prompt, then this many tokens of that one's reply, then the rest."""


def total_tokens(request: Request) -> int:
    return request.input_length + request.output_length


class Play(Struct, frozen=True, gc=False, array_like=True):
    id: str
    requests: tuple[Request, ...]
    lead_row: int

    @property
    def lead(self) -> Request:
        return self.requests[self.lead_row]


def make_play(play_id: str, requests: tuple[Request, ...]) -> Play:
    """A play of requests that have a root among them."""
    _, lead_row = min((request.not_before_ns, row) for row, request in enumerate(requests) if not request.edges)
    return Play(play_id, requests, lead_row)


def previous_turns(play: Play) -> dict[int, int]:
    """By row: the row of the session's turn before. A sequence edge says which that is, or else the order of rows."""
    rows = {request.id: row for row, request in enumerate(play.requests)}
    latest: dict[str, int] = {}
    found = {}
    for row, request in enumerate(play.requests):
        before = latest.get(request.session_id)
        for edge in request.edges:
            if edge.relation == "sequence" and play.requests[rows[edge.parent]].session_id == request.session_id:
                before = rows[edge.parent]
        if before is not None:
            found[row] = before
        latest[request.session_id] = row
    return found


class RecordedCall(Protocol):
    """One recorded model call. It knows no other call, so nothing can be rebuilt from a parent."""

    def body(self) -> bytes:
        """The request body as frozen, or an error."""

    @property
    def headers(self) -> Mapping[str, str] | None:
        """The headers that give the body its meaning, such as the API's version. Never a key."""

    @property
    def digest(self) -> str:
        """The same for the same input, whatever it was stored in."""

    @property
    def output(self) -> str | None:
        """The reply as recorded, if it was."""


@attrs.frozen(slots=False)
class Graph:
    """Valid plays in play order. A request's *index* counts through them, row by row."""

    plays: tuple[Play, ...] = attrs.field(repr=False)
    prompts: PrefixTree
    recorded: Mapping[str, RecordedCall] = attrs.field(factory=dict, repr=False, eq=False)

    @cached_property
    def first_index(self) -> list[int]:
        """The index of each play's first request, and then the number of requests."""
        return [0, *accumulate(len(play.requests) for play in self.plays)]

    @cached_property
    def requests(self) -> list[Request]:
        return list(chain.from_iterable(play.requests for play in self.plays))

    @cached_property
    def frozen_inputs(self) -> dict[str, FrozenInput]:
        """By request id."""
        return {request.id: request.frozen for request in self.requests if request.frozen}

    @cached_property
    def index_of(self) -> dict[str, int]:
        return {request.id: index for index, request in enumerate(self.requests)}

    @cached_property
    def copy_separator(self) -> str:
        """Stands between a copy's number and an id. No id holds it, so a copy of a copy never takes an id twice."""
        names = "\n".join([*(play.id for play in self.plays), *(request.id for request in self.requests)])
        separator = "~"
        while separator in names:
            separator += "~"
        return separator

    @cached_property
    def parent_sessions(self) -> dict[tuple[str, str], str]:
        """For each child, as its play and session, the session that spawned it."""
        parents: dict[tuple[str, str], str] = {}
        for play in self.plays:
            spawns = [(r.session_id, e.parent) for r in play.requests for e in r.edges if e.relation == "spawn"]
            session_of = {request.id: request.session_id for request in play.requests} if spawns else {}
            for child, parent_id in spawns:
                if session_of[parent_id] != child:
                    parents.setdefault((play.id, child), session_of[parent_id])
        return parents

    @cached_property
    def repeated_replies(self) -> dict[int, tuple[int, int]]:
        """By request index: the index of the next turn, and how many tokens of the reply that one repeats."""
        found = {}
        for first, play in self.indexed_plays() if any(request.reply_tokens for request in self.requests) else ():
            for row, before in previous_turns(play).items():
                request, earlier = play.requests[row], play.requests[before]
                room = min(earlier.output_length, request.input_length - earlier.input_length)
                if (tokens := min(request.reply_tokens, room)) > 0:
                    found[first + before] = first + row, tokens
        return found

    def play_number(self, index: int) -> int:
        return bisect_right(self.first_index, index) - 1

    def indexed_plays(self) -> Iterator[tuple[int, Play]]:
        """Each play, after the index of its first request."""
        return zip(self.first_index, self.plays, strict=False)
