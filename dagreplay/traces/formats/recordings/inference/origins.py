"""Finds where a new conversation came from: a tool call's argument, a summary, a plan or other calls' answers."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from functools import partial
from operator import attrgetter

from dagreplay.traces.formats.recordings.contents import Node
from dagreplay.traces.formats.recordings.inference.calls import AT_ONCE_NS, Call
from dagreplay.traces.formats.recordings.inference.quotes import (
    LEAST_CHARS,
    LONG_CHARS,
    NewText,
    Passage,
    Quote,
    Replies,
)
from graphcore.units import NS_PER_S
from live.protocols.items import Item

_RECENT_CALLS = 4
_PASSAGES_TRIED = 64
_TURNS_SEARCHED = 8
_LEAST_PIECE_CHARS = 20
_MOST_VERDICT_CHARS = 256
_JSON_OPENINGS = ("{", "[", "```json")
# The less that is quoted, the sooner it has to be.
_PIECE_WITHIN_NS = 5 * NS_PER_S
_SHORT_REPLY_WITHIN_NS = 30 * NS_PER_S
_LONG_REPLY_WITHIN_NS = 3600 * NS_PER_S
_TWINS_WITHIN_NS = NS_PER_S
_END = attrgetter("end_ns")


def find_origins(calls: Sequence[Call], replies: Replies) -> None:
    finder = _Finder(replies)
    for call in calls:
        finder.add(call)


class _Finder:
    def __init__(self, replies: Replies) -> None:
        self._replies = replies
        self._by_label: dict[str | None, list[Call]] = {}
        self._head: dict[Call, Call] = {}
        """The call that opened each call's conversation."""
        self._root: dict[Call, Call] = {}
        self._used: set[Passage] = set()
        self._quoting_preambles: dict[Node | None, list[Item]] = {}

    def add(self, call: Call) -> None:
        # A named child may begin with a copy of its parent's history, and still have a task of its own.
        if call.source is None or (call.commit.parent and call.label not in self._by_label):
            self._find(call)
        self._by_label.setdefault(call.label, []).append(call)
        self._head[call] = self._head[call.source] if call.source else call
        self._root[call] = self._root[anchor] if (anchor := call.anchor) else call

    def _find(self, call: Call) -> None:
        if call.source is None:
            call.new_items = [*self._quoting_preamble(call), *[node.item for node in call.dialogue.upwards()][::-1]]
        text = NewText(call.new_items)
        recent = self._recent(call)
        candidates = dict.fromkeys(self._replies.candidates(text.phrases, call))
        # A short task may stand in the middle of a sentence, where the index cannot see it.
        candidates |= dict.fromkeys(
            passage for earlier in recent for passage in self._replies.of(earlier)[:_PASSAGES_TRIED]
        )
        quotes = [quote for passage in candidates if (quote := text.quote_of(passage)) and self._counts(quote, call)]
        quotes = self._distinct(quotes, call) if quotes else []
        named = [earlier for earlier in self._replies.calls_named_in(text) if call.could_use(earlier)]
        quoted = list(dict.fromkeys([*(quote.call for quote in quotes), *named]))
        if not quoted:
            call.origin = next((e for e in reversed(recent) if self._hands_over(e, call) or _routes(e, call)), None)
            call.origin_kind = "text" if call.origin else None
            return
        origin = max(quoted, key=_END)
        tasks = [quote.call for quote in quotes if quote.passage.is_argument]
        if merged := self._parent_of_all(origin, quoted):
            origin, call.origin_kind = merged, "merge"
        elif tasks:
            origin, call.origin_kind = max(tasks, key=_END), "argument"
        else:
            call.origin_kind = "text"
        call.origin, root = origin, self._root[origin]
        # The origin has waited already for whatever its own play had finished before it.
        call.also_quotes = [
            other
            for other in quoted
            if other is not origin
            and call.could_use(other)
            and (call.origin_kind == "text" or other.end_ns > origin.start_ns or self._root[other] is not root)
        ]

    def _quoting_preamble(self, call: Call) -> list[Item]:
        """A system prompt can quote only what was said before its first use, so most are searched just once."""
        preamble = call.prompt.preamble
        if preamble not in self._quoting_preambles:
            items = [node.item for node in preamble.upwards() if node.item.role == "system"] if preamble else []
            quotes = self._replies.candidates(NewText(items).phrases, call)
            self._quoting_preambles[preamble] = items if quotes else []
            return items
        return self._quoting_preambles[preamble]

    def _recent(self, call: Call) -> list[Call]:
        if call.commit.parent:
            return self._by_label.get(call.commit.parent, [])[-_TURNS_SEARCHED:]
        at = bisect_right(ended := self._replies.by_end, call.start_ns, key=_END)
        since_ns = call.start_ns - _PIECE_WITHIN_NS
        return [e for e in ended[max(0, at - _RECENT_CALLS) : at] if e.end_ns >= since_ns and e.number < call.number]

    def _counts(self, quote: Quote, call: Call) -> bool:
        earlier, parent = quote.call, call.commit.parent
        if parent and parent in self._by_label and earlier.label not in (parent, call.label):
            return False
        if quote.passage.is_argument:
            return self._is_task(quote, call)
        gap_ns = call.start_ns - earlier.end_ns
        if not call.could_use(earlier) or gap_ns > _LONG_REPLY_WITHIN_NS or quote.chars < LEAST_CHARS:
            return False
        chars = self._replies.novel_chars(quote)
        is_substantial = quote.is_substantial(chars)
        if is_substantial and chars >= LONG_CHARS:
            return True
        if call.label and earlier.label not in (call.label, parent):
            return False
        if is_substantial:
            return gap_ns <= _SHORT_REPLY_WITHIN_NS
        # A plan in JSON gives another agent a field, which may be only a few words.
        is_field = earlier.text.lstrip().startswith(_JSON_OPENINGS) and earlier.agent_kind != call.agent_kind
        is_piece = chars >= (LEAST_CHARS if is_field else _LEAST_PIECE_CHARS) and not earlier.tool_calls
        within_ns = _SHORT_REPLY_WITHIN_NS if chars >= LONG_CHARS else _PIECE_WITHIN_NS
        # The workers of one plan may take their turns, so a later one follows a plan that has been used already.
        within_ns = _LONG_REPLY_WITHIN_NS if quote.passage in self._used else within_ns
        return (
            is_piece and gap_ns <= within_ns and self._replies.is_unique(quote, but_for=partial(self._repeats, quote))
        )

    def _repeats(self, quote: Quote, other: Passage) -> bool:
        """Whether another reply has all the same text, or comes from the same work, as a revised plan does."""
        return other.flat == quote.passage.flat or self._root.get(other.call) is self._root[quote.call]

    def _is_task(self, quote: Quote, call: Call) -> bool:
        """A child starts while the tool call that asked for it is open, or just after it has been acknowledged."""
        asker = quote.call
        if not (quote.share == 1 or quote.is_substantial(quote.chars)):
            return False
        if asker.label and asker.label == call.commit.parent:
            return True
        closed_ns = asker.heir.start_ns if asker.heir else asker.end_ns + _LONG_REPLY_WITHIN_NS
        if call.start_ns > closed_ns + _PIECE_WITHIN_NS:
            return False
        if self._is_answered(asker, call):
            return True
        if quote.chars < LEAST_CHARS and call.dialogue.item.text.strip().lower().encode() != quote.passage.flat:
            return False
        # Otherwise a search for the user's own words would adopt the next user who has the same question.
        is_another_agent = call.agent_kind not in (asker.agent_kind, self._root[asker].agent_kind)
        return is_another_agent or self._replies.novel_chars(quote) >= LEAST_CHARS

    def _is_answered(self, asker: Call, child: Call) -> bool:
        """Whether the child's last reply comes back to the conversation that asked."""
        last = child.last or child
        for turn in _heirs(asker):
            if turn.source and turn.could_use(last):
                text = self._replies.new_text(turn)
                if any((q := text.quote_of(p)) and q.share >= 0.5 for p in self._replies.answer_of(last)):
                    return True
        return False

    def _distinct(self, quotes: list[Quote], call: Call) -> list[Quote]:
        """Where several replies have the same text, it is the quote of one, and of that one's siblings."""

        def likelihood(quote: Quote) -> tuple[object, ...]:
            earlier = quote.call
            is_answered = quote.passage.is_argument and len(quotes) > 1 and self._is_answered(earlier, call)
            gap_ns = call.start_ns - earlier.end_ns
            # Users who are alike in every way get their children in the order in which they asked for them.
            is_free, is_near = quote.passage not in self._used, 0 <= gap_ns <= _TWINS_WITHIN_NS
            timing = gap_ns >= 0, is_near, gap_ns if is_near and is_free else -gap_ns
            return quote.share == 1, quote.chars, earlier.label == call.label, is_answered, is_free, timing

        kept: list[Quote] = []
        explained: dict[bytes, Call] = {}
        for quote in sorted(quotes, key=likelihood, reverse=True):
            phrases = quote.passage.phrases() if quote.share == 1 else []
            owners = {explained.get(part) for part in quote.parts}
            spawner = self._head[quote.call].origin
            is_copy = quote.share == 1 and not quote.passage.is_argument and spawner
            if None in owners or (is_copy and any(o and self._head[o].origin is spawner for o in owners)):
                kept.append(quote)
                self._used.add(quote.passage)
                for part in (*quote.parts, *phrases):
                    explained.setdefault(part, quote.call)
        return kept

    def _parent_of_all(self, latest: Call, quoted: list[Call]) -> Call | None:
        """A call that gathers the answers of one call's children continues that call."""
        head = self._head[latest]
        parent = head.origin
        if parent is None or parent.heir or head.origin_kind == "merge":
            return None
        children = {self._head[other] for other in quoted if self._head[other].origin is parent}
        return parent if len(children) > 1 or (head.origin_kind == "argument" and parent in quoted) else None

    def _hands_over(self, earlier: Call, call: Call) -> bool:
        """A handoff may drop all but the user's message, and leave the tool call that asked for it unanswered."""
        if earlier.heir or not earlier.tool_calls or earlier.label != call.label:
            return False
        return self._head[earlier].dialogue is call.dialogue and earlier.tools != call.tools


def _routes(earlier: Call, call: Call) -> bool:
    """A router or a guardrail reads the user's message, and the agent gets that just as a short verdict ends."""
    if call.source or call.label or earlier.label or earlier.tool_calls or call.start_ns - earlier.end_ns > AT_ONCE_NS:
        return False
    message = call.dialogue.item.text
    is_verdict = len(earlier.text) <= _MOST_VERDICT_CHARS and earlier.agent_kind != call.agent_kind
    return is_verdict and len(message) >= LEAST_CHARS and message in earlier.dialogue.item.text


def _heirs(call: Call) -> Iterator[Call]:
    for _ in range(_TURNS_SEARCHED):
        if call.heir is None:
            return
        yield (call := call.heir)
