"""The sessions of calls that have no messages, from the agent spans that enclose them."""

from collections.abc import Mapping

from dagreplay.traces.chains import Session, Turn, attach, mark_compactions
from dagreplay.traces.formats.otel.calls import is_agent, model_of, nearest_above
from dagreplay.traces.formats.otel.messages import input_characters, output_characters
from dagreplay.traces.formats.otel.spans import Span
from dagreplay.traces.formats.recordings.lengths import estimate_tokens
from dagreplay.traces.reading import Pause

_Key = Span | str
"""A subagent's span, or the name of an agent at the top, whose invocations in one play are one session."""


def sessions_from_tree(calls: list[Span], pauses: Mapping[Span, Pause]) -> list[Session]:
    """`calls` are one play's, in order of start."""
    agent_of = {call: nearest_above(call, is_agent) for call in calls}
    with_calls = set(agent_of.values())
    parent_of = {agent: agent and nearest_above(agent, with_calls.__contains__) for agent in with_calls}

    def key(agent: Span | None) -> _Key:
        return "" if agent is None else agent if parent_of[agent] else agent.text("gen_ai.agent.name") or agent.name

    sessions: dict[_Key, Session] = {}
    side_calls: list[tuple[Session, Session]] = []
    for call in calls:
        turn, session = _turn(call, pauses.get(call)), sessions.setdefault(key(agent_of[call]), [])
        if session and turn.start_ns < session[-1].end_ns:  # It ran beside the session's own turn.
            side_calls.append(([turn], session))
        else:
            session.append(turn)
    for session in sessions.values():
        mark_compactions(session)
    _link_in_turn([session for name, session in sessions.items() if isinstance(name, str)])
    children = [(session, sessions[key(parent_of[n])]) for n, session in sessions.items() if isinstance(n, Span)]
    for child, parent in (*children, *side_calls):
        attach(child, parent)
    return [*sessions.values(), *(side for side, _ in side_calls)]


def _link_in_turn(agents: list[Session]) -> None:
    """Agents side by side, as in a pipeline or a handoff: one takes over from the others' calls that had just ended."""
    turns = sorted(((turn, session) for session in agents for turn in session), key=lambda pair: pair[0].start_ns)
    running: list[tuple[Turn, Session]] = []
    just_ended: list[tuple[Turn, Session]] = []
    for turn, session in turns if len(agents) > 1 else ():
        if ended := [entry for entry in running if entry[0].end_ns <= turn.start_ns]:
            just_ended = sorted(ended, key=lambda entry: entry[0].end_ns)
            running = [entry for entry in running if entry[0].end_ns > turn.start_ns]
        # An agent that has more to do is working beside this one, unless all is quiet and so it has handed over.
        givers = [done for done, own in just_ended if own is not session and (done is own[-1] or not running)]
        if turn is session[0] and just_ended:
            turn.spawned_by = just_ended[-1][0]
        if turn is session[0] or all(own is not session for _, own in just_ended):
            turn.joins = tuple(done for done in givers if done is not turn.spawned_by)
        turn.links_inferred = True
        running.append((turn, session))


def _turn(call: Span, pause: Pause | None) -> Turn:
    input_tokens = call.input_tokens or estimate_tokens(input_characters(call))
    output_tokens = estimate_tokens(output_characters(call)) if call.output_tokens is None else call.output_tokens
    lengths = input_tokens, output_tokens, call.cached_tokens
    return Turn(call.file, call.line, model_of(call), call.start_ns, call.end_ns, *lengths, pause)
