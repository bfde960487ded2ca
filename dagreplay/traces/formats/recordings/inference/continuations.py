"""Finds each call's source: the latest earlier call whose history it goes on with.

A history is read from its end. It usually ends in the source's reply and the results of its tool calls, so the search
stops after a step or two, whatever was trimmed, summarised or swapped further up.
"""

from collections.abc import Mapping, Sequence

from dagreplay.traces.formats.recordings.contents import Node, Siblings
from dagreplay.traces.formats.recordings.inference.calls import Call
from graphcore.tree_builder import common_length
from graphcore.units import NS_PER_S
from live.outputs import with_canonical_arguments
from live.protocols.items import Item

_CALLS_COMPARED = 64
_GROWN_ITEMS_COMPARED = 3
_TWINS_WITHIN_NS = 60 * NS_PER_S
_TELLING_CHARS = 32
"""Two conversations are unlikely to share a reply of this length by chance."""
_LEAST_EXCERPT_CHARS = 8


def find_sources(calls: Sequence[Call], issuers: Mapping[str, Call | None]) -> None:
    finder = _Finder(issuers)
    for call in calls:
        finder.add(call)


def _squeezed(text: str) -> str:
    """Clients trim replies and write tool arguments out again."""
    if "[tool call] " in text:
        text = with_canonical_arguments(text)
    return text.replace(" ", "").replace("\n", "")


class _Finder:
    def __init__(self, issuers: Mapping[str, Call | None]) -> None:
        self._issuers = issuers
        self._by_input: dict[Node, list[Call]] = {}
        self._by_reply: dict[str, list[Call]] = {}
        self._replies: dict[Call, str] = {}
        self._last_items = Siblings()
        self._continued: set[Call] = set()
        self._followed_by: set[tuple[Call, Node]] = set()
        self._labels: set[str | None] = set()

    def add(self, call: Call) -> None:
        self._find(call)
        if call.source:
            self._continued.add(call.source)
            self._followed_by.add((call.source, call.dialogue))
        self._labels.add(call.label)
        dialogue, ids = call.dialogue, call.commit.details.tool_call_ids
        if dialogue.parent is None:
            return
        if dialogue not in self._by_input and dialogue.item.role in ("user", "system", "prompt"):
            self._last_items.add(dialogue.parent, dialogue)
        self._by_input.setdefault(dialogue, []).append(call)
        if not (ids and self._issuers.get(ids[0])):
            self._by_reply.setdefault(self._reply(call), []).append(call)

    def _reply(self, call: Call) -> str:
        if (reply := self._replies.get(call)) is None:
            reply = self._replies[call] = _squeezed(call.commit.details.output or "")
        return reply

    def _find(self, call: Call) -> None:
        said: list[str] = []  # The run of assistant items that begins at `node`.
        answered = None
        node = call.dialogue
        while above := node.parent:
            item = node.item
            issuer = self._issuers.get(item.call_ids[-1]) if item.call_ids else None
            issuer = issuer if issuer and issuer.number < call.number else None
            if item.role == "assistant":
                if issuer:
                    return self._link(call, issuer, repeats_reply=True)
                said.insert(0, item.text)
            else:
                said.clear()
                answered = answered or issuer
                if item.role != "tool" and self._link_by_growth(call, node):
                    return None
            begins_run = bool(said) and above.item.role != "assistant"
            if (begins_run or above in self._by_input) and self._link_at(call, node, above, said):
                return None
            node = above
        if answered:  # The server held the history, and the call sent only the tools' results.
            self._link(call, answered, repeats_reply=True)
        return None

    def _link_at(self, call: Call, node: Node, before: Node, texts_said: list[str]) -> bool:
        """Looks for a call whose input was `before`, and whose reply comes next, from `node` on."""
        same_input = self._candidates(call, self._by_input.get(before))
        said = _squeezed("\n".join(filter(None, texts_said)))
        repeated = [earlier for earlier in same_input if said and (r := self._reply(earlier)) and said.startswith(r)]
        if said and not repeated:
            same_reply = self._candidates(call, self._by_reply.get(said))
            repeated = [earlier for earlier in same_reply if _answered(earlier, before, call, len(said))]
        if len(said) >= _LEAST_EXCERPT_CHARS and not repeated:  # The client dropped a part, such as the reasoning.
            repeated = [earlier for earlier in same_input if said in self._reply(earlier)]
        if same_input and not texts_said:  # Some agents hand a reply back as a user's message.
            told = _squeezed(node.item.text)
            repeated = [earlier for earlier in same_input if (reply := self._reply(earlier)) and reply in told]
        # With no reply to go by, it has to be the same agent.
        found = repeated or [
            e for e in same_input if e.prompt.preamble is call.prompt.preamble and e.label == call.label
        ]
        if found:
            self._link(call, self._likeliest(call, found), repeats_reply=bool(repeated))
        return bool(found)

    def _link_by_growth(self, call: Call, node: Node) -> bool:
        """Some agents keep their history within one message, and write each reply and result into it."""
        text, is_plain_prompt = node.item.text, node.item.role == "prompt"
        siblings = self._last_items.nearest(node.parent, text, _GROWN_ITEMS_COMPARED)
        for shorter in sorted(siblings, key=lambda sibling: -len(sibling.item.text)) if siblings else ():
            old = shorter.item.text
            if is_plain_prompt:  # Its items are slices of a JSON string, and the last one has the closing quote.
                at = len(old) - 1
                if shorter is node or not text.startswith(old[:at]):
                    continue
                added = "".join(step.item.text for step in call.dialogue.after(node.parent or node) or ())[at:]
            else:
                if len(old) >= len(text) or not text.endswith(old[(at := common_length(old, text)) :]):
                    continue
                added = text[max(0, at - _TELLING_CHARS) :]  # What was added may begin like the old ending.
            squeezed, same_input = _squeezed(added.replace("\\n", "")), self._candidates(call, self._by_input[shorter])
            repeated = [e for e in same_input if (reply := self._reply(e)) and reply[:_TELLING_CHARS] in squeezed]
            if found := repeated or (same_input if is_plain_prompt else []):
                call.source, call.repeats_reply = self._likeliest(call, found), bool(repeated)
                later = [] if is_plain_prompt else call.dialogue.after(node) or []
                call.new_items = [Item("user", added), *(step.item for step in later)]
                return True
        return False

    def _candidates(self, call: Call, earlier: list[Call] | None) -> list[Call]:
        """Only the first call of a named session can go on from another session."""
        if not earlier:
            return []
        recent = earlier[-_CALLS_COMPARED:]
        own = [other for other in recent if other.label == call.label]
        return own if own or (call.label and call.label in self._labels) else recent

    def _likeliest(self, call: Call, alike: list[Call]) -> Call:
        """Two users with one prompt and one reply each get a continuation of their own, in the order they came."""
        if len(alike) == 1:
            return alike[0]
        ended = [earlier for earlier in alike if earlier.end_ns <= call.start_ns] or alike
        since_ns = ended[-1].start_ns - _TWINS_WITHIN_NS
        recent = [earlier for earlier in ended if earlier.end_ns >= since_ns]
        untaken = [earlier for earlier in recent if (earlier, call.dialogue) not in self._followed_by]
        free = [earlier for earlier in untaken if earlier not in self._continued] or untaken
        return free[0] if free and self._reply(free[0]) == self._reply(free[-1]) != "" else (free or ended)[-1]

    def _link(self, call: Call, source: Call, *, repeats_reply: bool) -> None:
        call.source, call.repeats_reply = source, repeats_reply
        steps = call.dialogue.after(source.dialogue)
        if steps is None:
            seen = {node.item for node in source.dialogue.upwards()}
            steps = [node for node in call.dialogue.upwards() if node.item not in seen][::-1]
        items, details = [node.item for node in steps], source.commit.details
        call.new_items = [
            item
            for item in items
            if item.role != "assistant"
            or not (
                (item.call_ids and item.call_ids[0] in details.tool_call_ids)
                or item.text in (details.output or "")
                or _squeezed(item.text) in self._reply(source)
            )
        ]


def _answered(earlier: Call, before: Node, call: Call, reply_chars: int) -> bool:
    """Whether a call's input was `before`, but for a trimmed beginning or a last message that was sent only once."""
    asked = earlier.dialogue
    if asked is before or (before.parent and asked.item == before.item and asked.depth > 1):
        return True
    if reply_chars < _TELLING_CHARS and not (call.label and call.label == earlier.label):
        return asked.parent is before and before.depth > 0
    return asked.parent in (before, before.parent)
