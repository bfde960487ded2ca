"""Narrows a graph to one play, one session or one request, each with what descends from it."""

from difflib import get_close_matches
from itertools import islice

import attrs
from msgspec.structs import replace

from graphcore.deadline import timeline
from graphcore.errors import InputError
from graphcore.graph import Graph, Play, Request, make_play
from graphcore.validation import in_dependency_order
from graphcore.wording import option

_NAMES_COMPARED = 5000


def only(graph: Graph, name: str) -> Graph:
    """What is left starts at once. A play's id wins over a request's, and a request's over a session's."""
    number, wanted = _find(graph, name)
    play = graph.plays[number]
    rows = [row for row, request in enumerate(play.requests) if request.id in wanted]
    requests = _detached(play, [play.requests[row] for row in rows], wanted)
    start_ns = min(request.not_before_ns for request in requests if not request.edges)
    shifted = tuple(replace(r, not_before_ns=max(0, r.not_before_ns - start_ns)) for r in requests)
    prompts = graph.prompts.select([graph.first_index[number] + row for row in rows])
    return attrs.evolve(graph, plays=(make_play(play.id, shifted),), prompts=prompts)


def _find(graph: Graph, name: str) -> tuple[int, set[str]]:
    """The number of the play, and the ids to keep."""
    for number, play in enumerate(graph.plays):
        if play.id == name:
            return number, {request.id for request in play.requests}
    if name in graph.index_of:
        number = graph.play_number(graph.index_of[name])
        return number, _with_dependants(graph.plays[number], name)
    numbers = [n for n, play in enumerate(graph.plays) if any(request.session_id == name for request in play.requests)]
    if len(numbers) == 1:
        return numbers[0], _with_children(graph.plays[numbers[0]], name)
    if numbers:
        raise InputError(
            f"{option('only', name)} names a session of {len(numbers):,} plays, first {graph.plays[numbers[0]].id!r}. "
            "Name a play or a request."
        )
    names = [*islice((play.id for play in graph.plays), _NAMES_COMPARED), *islice(graph.index_of, _NAMES_COMPARED)]
    close = [other for other in names if other.endswith(f"-{name}")] or get_close_matches(name, names, 1)
    remedy = f"Did you mean {close[0]!r}?" if close else f"The first play is {graph.plays[0].id!r}."
    raise InputError(f"{option('only', name)} names no play, request or session of the trace. {remedy}")


def _with_dependants(play: Play, request_id: str) -> set[str]:
    wanted = {request_id}
    for request in in_dependency_order(play.requests):
        if any(edge.parent in wanted for edge in request.edges):
            wanted.add(request.id)
    return wanted


def _with_children(play: Play, session: str) -> set[str]:
    """The session and those that it spawned, without the parent that goes on after it."""
    sessions, wanted = {session}, set()
    for request in in_dependency_order(play.requests):
        if any(edge.relation == "spawn" and edge.parent in wanted for edge in request.edges):
            sessions.add(request.session_id)
        if request.session_id in sessions:
            wanted.add(request.id)
    return wanted


def _detached(play: Play, requests: list[Request], wanted: set[str]) -> list[Request]:
    """Without their edges to the rest. One that is left with none keeps its recorded start, as a floor."""
    anchors = timeline(play, lambda request: request.recorded_ns or 0)
    detached = []
    for request in requests:
        edges = tuple(edge for edge in request.edges if edge.parent in wanted)
        if len(edges) < len(request.edges):
            start_ns = play.lead.not_before_ns + anchors[request.id].dispatch_ns
            request = replace(
                request,
                edges=edges,
                not_before_ns=request.not_before_ns if edges else start_ns,
                reply_tokens=request.reply_tokens * any(edge.relation == "sequence" for edge in edges),
            )
        detached.append(request)
    return detached
