"""Links the streams of a Weka play."""

from itertools import pairwise

import attrs

from dagreplay.traces.formats.weka.call import EPSILON_S, Call
from dagreplay.traces.formats.weka.streams import Chain, TooTangledError, split_streams
from graphcore.tree_builder import TreeBuilder

MAX_EDGES = 1_000_000


@attrs.frozen
class Subagent:
    stream: str
    outer_index: int
    owner: Call | None
    """The top-level call before it."""
    blocking: bool
    start_s: float
    duration_s: float | None
    calls: list[Call]


def link_play(top_level: list[Call], subagents: list[Subagent], tree: TreeBuilder) -> None:
    """Gives each call its stream and its edges."""
    root = _link_scope(top_level, "root", tree) if top_level else []
    stream_calls = {chain.calls[0].stream: chain.calls for chain in root}
    scopes = [root] if root else []
    for subagent in subagents:
        chains = _link_scope(subagent.calls, subagent.stream, tree)
        if subagent.owner:
            chains[0].calls[0].spawn_from(subagent.owner)
        owner_stream = stream_calls.get(subagent.owner.stream if subagent.owner else "root", [])
        if subagent.blocking and (consumer := _consumer(subagent, owner_stream)):
            for chain in chains:
                consumer.wait_for(chain.calls[-1], "join")
        scopes.append(chains)
    for main, *workers in scopes:
        _add_barriers([call for chain in (main, *workers) for call in chain.calls] if workers else [])
        for worker in workers:
            if not worker.calls[0].edges:
                worker.calls[0].wait_for(main.calls[0], "spawn", "dispatch")


def _link_scope(calls: list[Call], name: str, tree: TreeBuilder) -> list[Chain]:
    chains = split_streams(calls, tree)
    for number, chain in enumerate(chains):
        for call in chain.calls:
            call.stream = f"{name}:worker:{number - 1}" if number else name
        for earlier, later in pairwise(chain.calls):
            later.wait_for(earlier, "sequence")
        if number and chain.source:
            chain.calls[0].spawn_from(chain.source)
    return chains


def _consumer(subagent: Subagent, owner_stream: list[Call]) -> Call | None:
    if subagent.duration_s is None:
        end_s = max(call.end_s for call in subagent.calls)
    else:
        end_s = subagent.start_s + subagent.duration_s
    # Where times run backwards, a call further down the file may still come before the owner.
    after_owner = owner_stream[owner_stream.index(subagent.owner) :] if subagent.owner else owner_stream
    later = (call for call in after_owner if call.outer_index > subagent.outer_index)
    return next((call for call in later if call.start_s + EPSILON_S >= end_s), None)


def _add_barriers(scope: list[Call]) -> None:
    """Keeps the recorded order between streams: a call waits for what had ended when it started."""
    unfinished = sorted(scope, key=lambda call: call.end_s, reverse=True)
    latest: dict[str, Call] = {}
    edges = 0
    for call in sorted(scope, key=lambda call: call.start_s):
        not_earlier = []
        while unfinished and unfinished[-1].ended_by(call):
            done = unfinished.pop()
            if done.start_s >= call.start_s:
                not_earlier.append(done)
            else:
                rival = latest.get(done.stream, done)
                latest[done.stream] = max(done, rival, key=lambda c: (c.end_s, c.start_s, c.name))
        unfinished += reversed(not_earlier)
        if candidates := [done for stream, done in latest.items() if stream != call.stream]:
            newest = max(candidates, key=lambda done: done.start_s)
            for done in candidates:
                if not (done.start_s < newest.start_s and done.ended_by(newest)):
                    call.wait_for(done, "replay_barrier")
        if (edges := edges + len(call.edges)) > MAX_EDGES:
            raise TooTangledError(f"its parallel sessions need over {MAX_EDGES:,} edges")
