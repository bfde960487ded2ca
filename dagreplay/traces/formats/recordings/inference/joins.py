"""Makes calls wait for the replies that they use, beyond their own session's last one."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from operator import attrgetter

from dagreplay.traces.formats.recordings.inference.calls import START, TRAILING_NS, Call
from dagreplay.traces.formats.recordings.inference.quotes import LEAST_CHARS, LONG_CHARS, Quote, Replies
from dagreplay.traces.formats.recordings.inference.sessions import Sessions
from graphcore.units import NS_PER_S

_TURNS_SEARCHED = 4
_STRANGER_WITHIN_NS = 600 * NS_PER_S
_NUMBER = attrgetter("number")


def add_joins(calls: Sequence[Call], sessions: Sessions, replies: Replies) -> None:
    joiner = _Joiner(calls, sessions, replies)
    children: dict[Call, list[list[Call]]] = {}
    for turns in sessions.values():
        if spawner := turns[0].spawner:
            children.setdefault(spawner, []).append(turns)
    for call in calls:
        joiner.join_what_opened_it(call)
    for spawner, siblings in children.items():
        for child in siblings:
            joiner.join_child(child, spawner)
    for call in calls if len(sessions) > 1 else ():
        if call.source and call.new_items:
            joiner.join_quotes(call)


class _Joiner:
    def __init__(self, calls: Sequence[Call], sessions: Sessions, replies: Replies) -> None:
        self._sessions, self._replies = sessions, replies
        self._quoting_sessions = {call.session for call in calls if call.repeats_reply}
        self._first_taker: dict[tuple[str, Call], Call] = {}
        """For a session and a call of another, the turn that waits for that call."""
        self._last_join: dict[tuple[str, str], tuple[Call, Call]] = {}
        self._family: dict[str, str] = {}
        for first in sorted((turns[0] for turns in sessions.values()), key=_NUMBER):
            spawner = first.spawner
            self._family[first.session] = self._family[spawner.session] if spawner else first.label or first.session

    def join(self, call: Call, earlier: Call) -> None:
        """Unless its session has waited for that one, or a later one of the same session, by then."""
        pair, spawner = (call.session, earlier.session), self._sessions[call.session][0].spawner
        if call.session == earlier.session or earlier.number >= call.number:
            return
        if spawner and spawner.session == earlier.session and spawner.number >= earlier.number:
            return
        taker, (last_taker, last_taken) = (
            self._first_taker.get((call.session, earlier)),
            self._last_join.get(pair, (None, None)),
        )
        if taker and taker.number <= call.number:
            return
        if not (last_taker and last_taken and last_taker.number <= call.number and last_taken.number >= earlier.number):
            self._first_taker[call.session, earlier], self._last_join[pair] = call, (call, earlier)
            call.follow(earlier, "join")

    def join_what_opened_it(self, call: Call) -> None:
        if call.also_quotes or call.label:
            anchor = call.anchor if call.origin or call.repeats_reply else None
            for earlier in sorted([*call.also_quotes, *filter(None, [anchor])], key=_NUMBER, reverse=True):
                self.join(call, earlier)

    def join_child(self, child: list[Call], spawner: Call) -> None:
        """Each of a child's answers goes to the first turn of its parent that quotes it."""
        parent, first = self._sessions[spawner.session], child[0]
        next_turn = bisect_right(parent, spawner.number, key=_NUMBER)
        answers = [call for call in child if not call.tool_calls or call is child[-1]]
        was_quoted = False
        for answer in reversed(answers):
            at = max(next_turn, bisect_left(parent, answer.end_ns - TRAILING_NS, key=START))
            turns = [turn for turn in parent[at : at + _TURNS_SEARCHED] if turn.could_use(answer)]
            if turn := next((turn for turn in turns if self._quotes_answer(turn, answer, first)), None):
                self.join(turn, answer)
                was_quoted = True
        if was_quoted or first.is_side_call or next_turn == len(parent):
            return
        if first.origin_kind == "argument":
            # The tool's result may be a digest of the answer. If it came after the child's end, it waited for that.
            result = parent[next_turn]
            if done := [answer for answer in answers if answer.end_ns <= result.start_ns]:
                self.join(result, done[-1])
        else:
            at = max(next_turn, bisect_left(parent, max(call.end_ns for call in child), key=START))
            is_declared = first.session == first.label and first.commit.parent is not None
            is_a_worker = len(child) > 1 and not first.label and at == next_turn
            # Where the data cannot say, go by time. A lone call that nothing quotes is a side call.
            if at < len(parent) and (is_declared or is_a_worker or spawner.session not in self._quoting_sessions):
                self.join(parent[at], child[-1])

    def _quotes_answer(self, turn: Call, answer: Call, first: Call) -> bool:
        text = self._replies.new_text(turn)
        for passage in self._replies.answer_of(answer):
            if (quote := text.quote_of(passage)) and (quote.share >= 0.5 or quote.chars >= LONG_CHARS):
                runs_beside = first.is_side_call or (first.label not in (None, first.session) and not first.origin)
                if not runs_beside or self._replies.novel_chars(quote) >= LEAST_CHARS:
                    return True
        return False

    def join_quotes(self, call: Call) -> None:
        text = self._replies.new_text(call)
        for passage in self._replies.candidates(text.phrases, call):
            earlier = passage.call
            if earlier.session == call.session or not call.could_use(earlier):
                continue
            is_relative = self._family[earlier.session] == self._family[call.session]
            if passage.is_argument:
                is_possible = is_relative and self._wakes(earlier, call)
            else:
                is_answer = not earlier.tool_calls or earlier is self._sessions[earlier.session][-1]
                is_possible = is_answer and (is_relative or call.start_ns - earlier.end_ns <= _STRANGER_WITHIN_NS)
            if is_possible and (quote := text.quote_of(passage)) and quote.is_substantial(quote.chars):
                (self._join_relative if is_relative else self._join_stranger)(call, quote)

    def _wakes(self, earlier: Call, call: Call) -> bool:
        """Whether a tool call could be a parent's new message to a child that had answered and was idle."""
        spawner, source = self._sessions[call.session][0].spawner, call.source
        if not (spawner and source) or source.tool_calls:
            return False
        return spawner.session == earlier.session and earlier.end_ns >= source.start_ns

    def _join_relative(self, call: Call, quote: Quote) -> None:
        is_its_own = self._replies.is_unique(quote) or quote.passage.is_argument
        if is_its_own and (quote.passage.is_argument or quote.is_substantial(self._replies.novel_chars(quote))):
            self.join(call, quote.call)

    def _join_stranger(self, call: Call, quote: Quote) -> None:
        """A tool may call a model with a prompt that shows nothing of the caller. Then only the answer tells."""
        first, source = self._sessions[quote.call.session][0], call.source
        is_inside_a_tool = bool(source and not first.edges and source.end_ns <= first.start_ns and source.tool_calls)
        if not (self._replies.is_unique(quote) and (is_inside_a_tool or quote.chars >= LONG_CHARS)):
            return
        if quote.is_substantial(self._replies.novel_chars(quote)):
            self.join(call, quote.call)
            if source and is_inside_a_tool and source.number < first.number:
                first.follow(source, "spawn")
                first.spawner, self._family[first.session] = source, self._family[call.session]
