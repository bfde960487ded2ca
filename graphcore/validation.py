"""Turns a reader's requests into a graph, or lists what is wrong with them."""

import math
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from fractions import Fraction
from graphlib import CycleError, TopologicalSorter
from itertools import islice

from graphcore.errors import FAULTS_SHOWN, InputError
from graphcore.graph import Edge, Graph, RecordedCall, Request, make_play
from graphcore.prefix_tree import PrefixTree, join_trees
from graphcore.tree_builder import resample
from graphcore.wording import option

_CYCLE_STEPS_SHOWN = 12

PlayRows = tuple[str, Sequence[Request]]


def build_graph(
    plays: Sequence[PlayRows],
    prompts: PrefixTree,
    place_of: Callable[[int], str],
    recorded: Mapping[str, RecordedCall] | None = None,
) -> Graph:
    """`plays` are in play order. `place_of` names the file and line of a request, given its index."""
    faults = list(islice(_faults(plays, place_of), FAULTS_SHOWN + 1))
    if faults:
        raise InputError(*faults)
    checked = tuple(make_play(play_id, tuple(requests)) for play_id, requests in plays)
    return Graph(checked, prompts, {} if recorded is None else recorded)


def _faults(plays: Sequence[PlayRows], place_of: Callable[[int], str]) -> Iterator[str]:
    ids = [request.id for _, requests in plays for request in requests]
    if len(set(ids)) < len(ids):
        yield from _duplicate_faults(ids, place_of)
        return
    play_of: dict[str, str] = {}
    first_index = 0
    for play_id, requests in plays:
        if len(in_dependency_order(requests)) < len(requests):
            play_of = play_of or {request.id: owner for owner, members in plays for request in members}
            for row, fault in list(_edge_faults(play_id, requests, play_of)) or _cycle_faults(requests):
                yield f"{place_of(first_index + row)}: {fault}"
        first_index += len(requests)


def _duplicate_faults(ids: list[str], place_of: Callable[[int], str]) -> Iterator[str]:
    first_seen: dict[str, int] = {}
    for index, request_id in enumerate(ids):
        if (first := first_seen.setdefault(request_id, index)) != index:
            yield (
                f"{place_of(index)}: duplicate request id {request_id!r}, also at {place_of(first)}. "
                "Give each request its own id."
            )


def in_dependency_order(requests: Sequence[Request]) -> list[Request]:
    """A play's requests, each after all that it waits for. Those behind a cycle or a bad edge are left out."""
    placed: dict[str, Request] = {}
    blocked: dict[str, list[tuple[Request, Iterator[Edge]]]] = {}
    for first in requests:
        ready = [(first, iter(first.edges))]
        for request, edges in ready:
            for edge in edges:
                if edge.trigger == "dispatch" and edge.relation != "spawn":
                    break
                if edge.parent not in placed:
                    blocked.setdefault(edge.parent, []).append((request, edges))
                    break
            else:
                placed[request.id] = request
                if blocked:
                    ready += blocked.pop(request.id, ())
    return list(placed.values())


def _edge_faults(play_id: str, requests: Sequence[Request], play_of: Mapping[str, str]) -> Iterator[tuple[int, str]]:
    for row, request in enumerate(requests):
        for edge in request.edges:
            waits = f"request {request.id!r} depends on {edge.parent!r}"
            owner = play_of.get(edge.parent)
            if owner is None:
                yield row, f"{waits}, which is not in the trace. Add that request or remove the dependency."
            elif owner != play_id:
                remedy = "Edges cannot cross plays: put both requests in one play, or remove the dependency."
                yield row, f"{waits}, which is in play {owner!r}, not {play_id!r}. {remedy}"
            elif edge.trigger == "dispatch" and edge.relation != "spawn":
                remedy = "Only a spawn may use that trigger: change it to completion, or the relation to spawn."
                yield row, f"{waits} with trigger dispatch and relation {edge.relation}. {remedy}"


def _cycle_faults(requests: Sequence[Request]) -> list[tuple[int, str]]:
    try:
        TopologicalSorter({request.id: [edge.parent for edge in request.edges] for request in requests}).prepare()
    except CycleError as error:
        path = error.args[1]
        row = next(row for row, request in enumerate(requests) if request.id == path[0])
        if len(path) > _CYCLE_STEPS_SHOWN:
            path = [*path[: _CYCLE_STEPS_SHOWN - 2], f"({len(path) - _CYCLE_STEPS_SHOWN + 1} more)", path[-1]]
        return [(row, f"dependency cycle: {' -> '.join(path)}. Remove one of these dependencies.")]
    return []


def join_graphs(named: Sequence[tuple[str, Graph]]) -> Graph:
    """The graphs of several inputs, each after its name, as one. Their scopes must differ."""
    graphs = [graph for _, graph in named]
    if len(graphs) == 1:
        return graphs[0]
    faults = [
        *_clashes("play", ((name, [play.id for play in graph.plays]) for name, graph in named)),
        *_clashes("request", ((name, [request.id for request in graph.requests]) for name, graph in named)),
    ]
    if faults:
        raise InputError(*faults)
    block_tokens = math.gcd(*(graph.prompts.block_tokens for graph in graphs))
    trees = [
        graph.prompts
        if graph.prompts.block_tokens == block_tokens
        else resample(graph.prompts, block_tokens, Fraction(1), [request.input_length for request in graph.requests])
        for graph in graphs
    ]
    recorded: Mapping[str, RecordedCall] = ChainMap(*(graph.recorded for graph in graphs if graph.recorded))  # type: ignore[arg-type]
    return Graph(tuple(play for graph in graphs for play in graph.plays), join_trees(trees), recorded)


def _clashes(kind: str, inputs: Iterable[tuple[str, list[str]]]) -> Iterator[str]:
    declared_by: dict[str, str] = {}
    for name, ids in inputs:
        if (clash := next((item for item in ids if item in declared_by), None)) is not None:
            yield (
                f"{name}: {kind} id {clash!r} is also declared by {declared_by[clash]}. "
                f"Rename one of them, or use {option('repeat')} for copies of a trace."
            )
        declared_by.update(dict.fromkeys(ids, name))
