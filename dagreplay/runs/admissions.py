"""admissions.jsonl says which plays a run admitted, where the graph and the options do not. This gives them back."""

from collections.abc import Container, Iterator, Sequence

from msgspec.structs import replace

from dagreplay.runs.audit import Admitted
from graphcore.admission import Admission
from graphcore.copies import prefix_of, renamed_play
from graphcore.graph import Graph, Play, Request, make_play
from graphcore.options import ReplayOptions
from graphcore.prefix_tree import join_trees
from graphcore.window import Window


def malformed(graph: Graph, admissions: Sequence[Admission]) -> Iterator[str]:
    for line, admission in enumerate(admissions, 1):
        part, number = admission.part, admission.play_number
        if not (0 <= number < len(graph.plays) and admission.copy >= 0):
            yield f"line {line} names no play of the trace"
        elif part and not (
            part.rows
            and list(part.rows) == sorted({*part.rows} & {*range(len(graph.plays[number].requests))})
            and len(part.floors_ns) == (0 if part.primes else len(part.rows))
        ):
            yield f"line {line} names no part of its play"


def logged_window(graph: Graph, admissions: Sequence[Admission], replay: ReplayOptions, origin_ns: int) -> Window:
    """For a run that was killed before it could write its window down."""
    first = next((admission for admission in admissions if not admission.primes), None)
    if first is None or any(malformed(graph, [first])):
        return Window()
    return replay.window_after(first.due_ns - first.play(graph).lead.not_before_ns if first.part else origin_ns)


def whole_play_sizes(graph: Graph, admissions: Sequence[Admission]) -> dict[str, int]:
    """How many requests each play has that ran from its start, by the id in its records."""
    plays = ((admission, graph.plays[admission.play_number]) for admission in admissions if not admission.primes)
    return {
        prefix_of(graph, admission.copy) + play.id: len(play.requests)
        for admission, play in plays
        if admission.part is None or len(admission.part.rows) == len(play.requests)
    }


def admitted(graph: Graph, admission: Admission) -> Admitted:
    play, prefix = admission.play(graph), prefix_of(graph, admission.copy)
    return Admitted(
        renamed_play(play, prefix) if prefix else play,
        "primers" if admission.primes else "rest" if admission.part else "whole",
        admission.play_number,
        admission.copy,
        admission.lane,
        admission.due_ns,
        admission.gate,
        admission.gated_by,
    )


def play_as_admitted(graph: Graph, admissions: Sequence[Admission], origin_ns: int) -> Play:
    """One copy of a play, with its primers. Its floors count from the origin."""
    requests: list[Request] = []
    for admission in admissions:
        play = admitted(graph, admission).play
        lead_ns, due_ns = play.lead.not_before_ns, admission.due_ns - origin_ns
        requests += (replace(r, not_before_ns=due_ns + max(0, r.not_before_ns - lead_ns)) for r in play.requests)
    return make_play(play.id, tuple(requests))


def graph_as_admitted(graph: Graph, admissions: Sequence[Admission], origin_ns: int, wanted: Container[str]) -> Graph:
    """A finite graph that repeats the run at its recorded times. `wanted` holds the parents of all that it holds."""
    by_play: dict[tuple[int, int], list[Admission]] = {}
    for admission in admissions:
        by_play.setdefault((admission.copy, admission.play_number), []).append(admission)
    places: dict[int, int] = {}
    prompts: list[int] = []
    plays, size = [], len(graph.requests)
    for (copy, _), own in by_play.items():
        play = play_as_admitted(graph, own, origin_ns)
        serials = (serial for admission in own for serial in admission.serials(graph))
        if kept := [pair for pair in zip(serials, play.requests, strict=True) if pair[1].id in wanted]:
            plays.append(make_play(play.id, tuple(request for _, request in kept)))
            prompts += (places.setdefault(copy, len(places)) * size + serial % size for serial, _ in kept)
    trees = [graph.prompts.with_scope_prefix(prefix_of(graph, copy)) for copy in places]
    return Graph(tuple(plays), join_trees(trees or [graph.prompts]).select(prompts))
