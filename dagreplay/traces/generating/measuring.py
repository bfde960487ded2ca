"""Reads any graph in a profile's terms: main sessions and subagents, and what each request keeps and waits for."""

from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Mapping
from itertools import chain

import attrs
import numpy as np

from dagreplay.traces.generating.distribution import Floats
from dagreplay.traces.generating.draws import Counts, Mask
from dagreplay.traces.pace import assumed_duration_ns, pause_before
from dagreplay.traces.reading import Pause
from graphcore.deadline import Anchors, timeline
from graphcore.graph import Graph, Play, Request
from graphcore.prefix_tree import NO_SEGMENT, PrefixTree
from graphcore.units import NS_PER_S


@attrs.frozen(kw_only=True)
class Measured:
    block_tokens: int
    in_flight: float
    """The mean number of a play's requests in flight, while there is any."""
    # An entry for each play, in order of arrival.
    arrival_s: Floats
    # For each request, session after session.
    prompt_tokens: Counts
    output_tokens: Counts
    seen_tokens: Counts
    """How much of its prompt an earlier request had."""
    plays_back: Counts
    """How many plays ago that history was last used."""
    reply_tokens: Counts
    pause_s: Floats
    thinks: Mask
    # For each session.
    turns: Counts
    is_main: Mask
    parent_tokens: Counts
    """The prompt of the request that spawned it, or 0."""
    # For each group of subagents that run side by side.
    fan_out: Counts
    in_background: Mask

    @property
    def first_turns(self) -> Counts:
        return np.cumsum(self.turns) - self.turns

    @property
    def waits(self) -> Mask:
        """Whether a request has a pause before it, as all have but a play's first."""
        waits = np.ones(len(self.pause_s), bool)
        waits[self.first_turns[self.is_main]] = False
        return waits


def measure(graph: Graph, pauses: Mapping[str, Pause]) -> Measured:
    plays = sorted(graph.indexed_plays(), key=lambda indexed: indexed[1].lead.not_before_ns)
    seen = _Seen(graph.prompts)
    requests, sessions, groups = array("q"), array("q"), array("q")
    overlapping_ns = 0
    for number, (first_index, play) in enumerate(plays):
        anchors = timeline(play, assumed_duration_ns)
        indexes = {request.id: index for index, request in enumerate(play.requests, first_index)}
        by_session: dict[str, list[Request]] = {}
        found = {}
        for request_id in sorted(anchors, key=lambda request_id: anchors[request_id].dispatch_ns):  # The lead is first.
            request = graph.requests[indexes[request_id]]
            by_session.setdefault(request.session_id, []).append(request)
            found[request_id] = seen.add(indexes[request_id], number)
        for turns in by_session.values():
            spawns = [graph.requests[indexes[edge.parent]] for edge in turns[0].edges if edge.relation == "spawn"]
            sessions.extend((len(turns), turns[0] is play.lead, spawns[0].input_length if spawns else 0))
            for turn in turns:
                thinks = pause_before(turn, pauses) == "think"
                lengths = turn.input_length, turn.output_length, turn.reply_tokens
                requests.extend((*lengths, *found[turn.id], _pause_ns(turn, anchors), thinks))
        if len(by_session) > 1:
            groups.extend(chain.from_iterable(_groups(graph, play, by_session, anchors)))
            overlapping_ns += _overlap_ns(anchors)
    flying_ns = max(1, sum(map(assumed_duration_ns, graph.requests)))
    prompts, outputs, replies, seen_blocks, plays_back, pauses_ns, thinking = np.array(requests).reshape(-1, 7).T
    turn_counts, is_main, parent_tokens = np.array(sessions).reshape(-1, 3).T
    fan_out, in_background = np.array(groups, np.int64).reshape(-1, 2).T
    return Measured(
        block_tokens=graph.prompts.block_tokens,
        in_flight=flying_ns / (flying_ns - overlapping_ns),
        arrival_s=np.array([play.lead.not_before_ns - plays[0][1].lead.not_before_ns for _, play in plays]) / NS_PER_S,
        prompt_tokens=prompts,
        output_tokens=outputs,
        seen_tokens=np.minimum(prompts, seen_blocks * graph.prompts.block_tokens),
        plays_back=plays_back,
        reply_tokens=replies,
        pause_s=pauses_ns / NS_PER_S,
        thinks=thinking > 0,
        turns=turn_counts,
        is_main=is_main > 0,
        parent_tokens=parent_tokens,
        fan_out=fan_out,
        in_background=in_background > 0,
    )


class _Seen:
    """How far along each segment of the tree the prompts so far have reached."""

    def __init__(self, tree: PrefixTree) -> None:
        self._tree = tree
        self._reached = [0] * len(tree.parent)
        self._last_play = [0] * len(tree.parent)

    def add(self, index: int, play: int) -> tuple[int, int]:
        """How many of this prompt's blocks came before, and how many plays ago that history was last used."""
        tree, reached = self._tree, self._reached
        segment, depth = tree.leaf[index], tree.depth[index]
        while segment != NO_SEGMENT:
            known, last_play = reached[segment], self._last_play[segment]
            reached[segment], self._last_play[segment] = max(known, depth), play
            if known:
                return min(known, depth), play - last_play
            segment, depth = tree.parent[segment], tree.start[segment]
        return 0, 0


def _pause_ns(request: Request, anchors: Mapping[str, Anchors]) -> int:
    """The time since the last event that it waited for, so that the wait for a subagent is no pause."""
    ready_ns = 0
    for edge in request.edges:
        parent = anchors[edge.parent]
        ready_ns = max(ready_ns, parent.completion_ns if edge.trigger == "completion" else parent.dispatch_ns)
    return anchors[request.id].dispatch_ns - ready_ns


def _overlap_ns(anchors: Mapping[str, Anchors]) -> int:
    """The time that requests spend in flight beside one that started earlier."""
    overlap_ns = busy_until_ns = 0
    for start_ns, end_ns in sorted((anchor.dispatch_ns, anchor.completion_ns) for anchor in anchors.values()):
        overlap_ns += max(0, min(end_ns, busy_until_ns) - start_ns)
        busy_until_ns = max(busy_until_ns, end_ns)
    return overlap_ns


def _groups(
    graph: Graph, play: Play, sessions: Mapping[str, list[Request]], anchors: Mapping[str, Anchors]
) -> Iterator[tuple[int, bool]]:
    """Each group of children that ran side by side: its size, and whether their parent went on without them."""
    main, *others = sessions
    children: dict[str, list[str]] = {}
    for session in others:
        children.setdefault(graph.parent_sessions.get((play.id, session), main), []).append(session)
    session_of = {request.id: request.session_id for request in play.requests}
    for parent, own in children.items():
        turns = sessions[parent]
        starts_ns = [anchors[turn.id].dispatch_ns for turn in turns]
        groups: dict[bool, list[_Group]] = {False: [], True: []}
        for child in own:
            first, last = sessions[child][0], sessions[child][-1]
            start_ns, end_ns = anchors[first.id].dispatch_ns, anchors[last.id].completion_ns
            # The parent's turns while the child ran, and the one after.
            meanwhile = turns[bisect_right(starts_ns, start_ns) : bisect_left(starts_ns, end_ns) + 1]
            alike = groups[any(all(session_of[edge.parent] != child for edge in turn.edges) for turn in meanwhile)]
            spawner = next((edge.parent for edge in first.edges if edge.relation == "spawn"), first.id)
            ordered = any(edge.relation == "replay_barrier" for edge in first.edges)
            if not (alike and (start_ns < alike[-1].end_ns or (spawner == alike[-1].spawner and not ordered))):
                alike.append(_Group(spawner))
            alike[-1].size += 1
            alike[-1].end_ns = max(alike[-1].end_ns, end_ns)
        yield from ((group.size, in_background) for in_background, alike in groups.items() for group in alike)


@attrs.define
class _Group:
    spawner: str
    size: int = 0
    end_ns: int = 0
