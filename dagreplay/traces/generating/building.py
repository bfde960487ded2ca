"""Turns a profile's numbers into a graph."""

from itertools import pairwise

import numpy as np

from dagreplay.traces.generating.draws import Counts
from dagreplay.traces.generating.plan import Plan, draw_plan
from dagreplay.traces.generating.profile import Profile
from dagreplay.traces.generating.prompt_tree import prompt_tree
from dagreplay.traces.reading import Pause
from graphcore.graph import Edge, Graph, Play, Request
from graphcore.prefix_tree import FILE_SCOPE


def generated_graph(profile: Profile, scope: str = FILE_SCOPE) -> tuple[Graph, dict[str, Pause]]:
    """The graph, and what fills the pause before each request that has one."""
    plan = draw_plan(profile)
    main_requests = int(plan.turns.sum())
    # In a play's rows, a turn's subagents come right after it.
    anchor = np.concatenate([np.arange(main_requests), np.repeat(plan.spawned_by, plan.subagent_turns)])
    order = np.argsort(anchor, kind="stable")
    prompts = prompt_tree(plan.histories, order, profile.block_tokens, scope)
    play_of = np.repeat(np.arange(profile.plays), plan.turns)[anchor]
    first_index = np.searchsorted(play_of[order], np.arange(profile.plays + 1))
    rows = np.argsort(order, kind="stable") - first_index[play_of]
    play_ids = [f"{profile.name}-{number}" for number in range(profile.plays)]
    ids = [f"{play_ids[play]}:{row}" for play, row in zip(play_of.tolist(), rows.tolist(), strict=True)]
    requests = _requests(plan, profile.model, play_ids, play_of, ids)
    pauses: dict[str, Pause] = {
        request.id: "think" if thinks else "tool"
        for request, thinks in zip(requests, plan.thinks.tolist(), strict=True)
        if request.edges
    }
    in_rows = [requests[number] for number in order.tolist()]
    spans = zip(play_ids, pairwise(first_index.tolist()), strict=True)
    return Graph(tuple(Play(name, tuple(in_rows[start:stop]), 0) for name, (start, stop) in spans), prompts), pauses


def _requests(plan: Plan, model: str, play_ids: list[str], play_of: Counts, ids: list[str]) -> list[Request]:
    pauses_ns = plan.pause_ns.tolist()
    edges: list[tuple[Edge, ...]] = [
        (Edge(ids[number - 1], "completion", pause_ns, "sequence"),) for number, pause_ns in enumerate(pauses_ns)
    ]
    sessions: list[str] = []
    floors_ns = [0] * len(ids)
    for play_id, turns, arrival_ns in zip(play_ids, plan.turns.tolist(), plan.arrival_ns.tolist(), strict=True):
        edges[len(sessions)], floors_ns[len(sessions)] = (), arrival_ns
        sessions += [f"{play_id}:main"] * turns
    last_turns = set((np.cumsum(plan.turns) - 1).tolist())
    siblings = np.arange(len(plays := play_of[plan.spawned_by])) - np.searchsorted(plays, plays)
    columns = (plays, siblings, plan.subagent_turns, plan.spawned_by, plan.in_background)
    for play, sibling, turns, parent, in_background in zip(*(column.tolist() for column in columns), strict=True):
        first = len(sessions)
        sessions += [f"{play_ids[play]}:{'background' if in_background else 'subagent'}-{sibling}"] * turns
        edges[first] = (Edge(ids[parent], "dispatch" if in_background else "completion", pauses_ns[first], "spawn"),)
        if not in_background and parent not in last_turns:
            edges[parent + 1] += (Edge(ids[first + turns - 1], "completion", pauses_ns[parent + 1], "join"),)
    grown = plan.histories
    lengths = (column.tolist() for column in (grown.prompt_tokens, grown.output_tokens, grown.reply_tokens))
    return [
        Request(request_id, session, model, prompt, output, floor_ns, waits, None, None, None, reply)
        for request_id, session, floor_ns, waits, prompt, output, reply in zip(
            ids, sessions, floors_ns, edges, *lengths, strict=True
        )
    ]
