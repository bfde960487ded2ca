"""Recorded inputs as paths in two trees of items, so that comparing two of them costs nothing.

A *prompt* has everything that the model reads, in order: what two prompts share is what a server could cache. A
*dialogue* leaves out the tools and the opening system messages, which may change within one conversation.
"""

from bisect import bisect_left, insort
from collections.abc import Hashable, Iterator
from operator import attrgetter

from msgspec import Struct

from dagreplay.journal.snapshot import NO_LINK, History, StoredCall
from live.json_text import decode_readable
from live.protocols import PROTOCOLS
from live.protocols.base import WireProtocol
from live.protocols.items import Item, text_of

_TEXT = attrgetter("item.text")
_SIBLINGS_PER_GENERATION = 4096
_NOTHING = Item("system", "")


class Node(Struct, eq=False, gc=False):
    """A path of items. Equal paths are one object."""

    parent: "Node | None"
    item: Item
    depth: int
    size_bytes: int = 0
    """Of its last item, as it was first sent."""
    dialogue: "Node | None" = None
    """Of a prompt that has begun its dialogue."""
    preamble: "Node | None" = None
    """Of such a prompt: the part before the dialogue."""

    def upwards(self) -> Iterator["Node"]:
        node = self
        while node.parent:
            yield node
            node = node.parent

    def after(self, earlier: "Node") -> list["Node"] | None:
        """The steps from `earlier` to here, if this path begins with all of that one."""
        steps, node = [], self
        while node.depth > earlier.depth and node.parent:
            steps.append(node)
            node = node.parent
        return steps[::-1] if node is earlier else None

    def __repr__(self) -> str:
        return f"<Node at depth {self.depth}>"


class Contents:
    def __init__(self, history: History) -> None:
        self.root = Node(None, _NOTHING, 0)
        self._no_dialogue = Node(None, _NOTHING, 0)
        self._history = history
        self._children: dict[tuple[Node, Item], Node] = {}
        self._by_link: dict[str, dict[int, Node]] = {name: {NO_LINK: self.root} for name in PROTOCOLS}
        self._items: dict[tuple[str, str, bytes], Item] = {}

    def prompt(self, call: StoredCall | None) -> Node:
        if call is None:
            return self.root
        known, parents, link, fresh = self._by_link[call.endpoint], self._history.parent, call.last_link, []
        while link not in known:
            fresh.append(link)
            link = parents[link]
        node, protocol, children = known[link], PROTOCOLS[call.endpoint], self._children
        for link in reversed(fresh):
            piece = self._history.piece[link]
            field = protocol.preamble_keys[node.depth] if node.depth < len(protocol.preamble_keys) else ""
            if (item := self._items.get(key := (protocol.name, field, piece))) is None:
                item = self._items[key] = _read(protocol, field, piece)
            if (child := children.get(step := (node, item))) is None:
                child = children[step] = Node(node, item, node.depth + 1, len(piece))
                if node.dialogue:
                    child.dialogue, child.preamble = self._said(node.dialogue, item), node.preamble
                elif item.role not in ("tools", "system"):
                    child.dialogue, child.preamble = self._said(self._no_dialogue, item), node
            node = known[link] = child
        return node

    def dialogue(self, prompt: Node) -> Node:
        """Some agents put everything into a system message, which then is the dialogue."""
        if prompt is self.root:
            return self._no_dialogue
        return prompt.dialogue or self._said(self._no_dialogue, prompt.item)

    def _said(self, dialogue: Node, item: Item) -> Node:
        if (child := self._children.get(step := (dialogue, item))) is None:
            child = self._children[step] = Node(dialogue, item, dialogue.depth + 1)
        return child


def _read(protocol: WireProtocol, field: str, piece: bytes) -> Item:
    if not piece:
        return _NOTHING
    if field == "tools":
        return _NOTHING if piece in (b"[]", b"null") else Item("tools", piece.decode(errors="replace"))
    if protocol.name == "completions":
        return Item("prompt", piece.decode(errors="replace"))
    try:
        value = decode_readable(piece, object)
        return Item("system", text_of(value)) if field else protocol.item(value)
    except (ValueError, RecursionError):  # Such as text that is not UTF-8.
        return Item("system" if field else "user", piece.decode(errors="replace"))


class Siblings:
    """Finds the nodes of a group whose last items begin most like a given one, in time that does not grow."""

    def __init__(self) -> None:
        self._recent: dict[Hashable, list[Node]] = {}
        self._older: dict[Hashable, list[Node]] = {}

    def add(self, group: Hashable, node: Node) -> None:
        nodes = self._recent.get(group)
        if nodes is None:
            self._recent[group] = [node]
        elif len(nodes) < _SIBLINGS_PER_GENERATION:
            insort(nodes, node, key=_TEXT)
        else:
            self._older[group], self._recent[group] = nodes, [node]

    def nearest(self, group: Hashable, text: str, each_side: int = 1) -> list[Node]:
        """In sorted order, the longest common prefix is with a neighbour."""
        found: list[Node] = []
        if group in self._recent:
            for nodes in (self._recent[group], self._older.get(group, [])):
                at = bisect_left(nodes, text, key=_TEXT)
                found += nodes[max(0, at - each_side) : at + each_side]
        return found
