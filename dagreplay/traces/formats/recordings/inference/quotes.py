"""Finds the replies that a text quotes, in time that grows with the text and not with the recording.

Text is *flattened*: lower-cased, unescaped, and cut into phrases at punctuation. So a quote survives JSON, tags, a
wrapper or a cut. An index of phrases suggests candidates, and each is then checked against the text.
"""

import re
from bisect import bisect_right
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import cached_property, lru_cache
from itertools import islice, repeat
from operator import attrgetter

import msgspec
from msgspec import Struct

from dagreplay.traces.formats.recordings.contents import Node
from dagreplay.traces.formats.recordings.inference.calls import TRAILING_NS, Call
from live.protocols.items import Item

LEAST_CHARS = 12
"""A shorter phrase turns up anywhere by chance."""
LONG_CHARS = 64
"""This much is no coincidence, even between strangers."""
_MOST_PHRASES_SEARCHED = 64
_KEYS_OF_A_TOOL_CALL = 3
_OWNERS_TRIED = 24
_MOST_CANDIDATES_FOR_COMMON_PHRASES = 96
_OWN_ITEMS_SEARCHED = 256
_TEXTS_KEPT = 256
_BREAKS = b".,;:!?\"'`()[]{}<>*#|=\r\t"
_FLATTEN = bytes.maketrans(_BREAKS + bytes(range(65, 91)), b"\n" * len(_BREAKS) + bytes(range(97, 123)))
_WIDE_BREAKS = re.compile("[\u2018\u2019\u201c\u201d\u3001\u3002\uff01\uff0c\uff1a\uff1b\uff1f]")
_UNICODE_ESCAPES = re.compile(r"(?:\\u[0-9a-fA-F]{4})+")
_EDGES = b" -\n"
_END = attrgetter("call.end_ns")


def flattened(text: str) -> bytes:
    if "\\" in text:
        text = _UNICODE_ESCAPES.sub(_unescaped, text).replace("\\n", "\n").replace("\\t", "\n").replace("\\r", "\n")
    if not text.isascii():
        text = _WIDE_BREAKS.sub("\n", text)
    return text.encode().translate(_FLATTEN, b"\\")


def _unescaped(escapes: re.Match[str]) -> str:
    return bytes.fromhex(escapes[0].replace("\\u", "")).decode("utf-16-be", errors="replace")


def _phrases(flat: bytes) -> Iterator[bytes]:
    return map(bytes.strip, flat.split(b"\n"), repeat(_EDGES))


class Passage(Struct, eq=False, gc=False):
    """The text of a reply, or one string in the arguments of its tool calls."""

    call: Call
    flat: bytes
    is_argument: bool
    many_phrases: frozenset[bytes] | None = None
    """Kept for a long passage, which many calls may each quote a line of."""

    def phrases(self) -> Collection[bytes]:
        """Those that are long enough to tell."""
        return self.many_phrases or [phrase for phrase in _phrases(self.flat) if len(phrase) >= LEAST_CHARS]


class Quote(Struct, gc=False):
    passage: Passage
    parts: list[bytes]
    """The whole passage, or those of its phrases that were found."""
    share: float

    @property
    def call(self) -> Call:
        return self.passage.call

    @property
    def chars(self) -> int:
        return sum(map(len, self.parts))

    def is_substantial(self, chars: int) -> bool:
        """Whether this many characters of it are most of the passage, or a good piece of a long one."""
        return chars >= LEAST_CHARS and (2 * self.share * chars >= self.chars or chars >= 3 * LONG_CHARS)


class NewText:
    """What a call has to read that its source did not."""

    def __init__(self, items: Iterable[Item]) -> None:
        self._flats = [flattened(item.text) for item in items]
        self.flat = b"\n".join(self._flats)
        self.phrases = {*_phrases(self.flat), *map(bytes.strip, self._flats, repeat(_EDGES))}

    def quote_of(self, passage: Passage) -> Quote | None:
        whole, flat, known = passage.flat, self.flat, self.phrases
        if whole in known or (len(whole) >= LEAST_CHARS and whole in flat):
            return Quote(passage, [whole], 1)
        if passage.many_phrases:
            parts = sorted(passage.many_phrases & known)
        else:
            phrases = passage.phrases() if len(whole) > LEAST_CHARS else []
            parts = [phrase for phrase in phrases if phrase in known or phrase in flat]
        # Short phrases count against it, or replies that differ only in a name would all be quoted in full.
        return Quote(passage, parts, min(0.99, sum(map(len, parts)) / len(whole))) if parts else None


class Replies:
    def __init__(self, calls: Sequence[Call]) -> None:
        self.by_end = sorted(calls, key=attrgetter("end_ns"))
        self.issuers: dict[str, Call | None] = {}
        """The call that made each tool call, or None if several used that id."""
        self._passages: dict[Call, list[Passage]] = {}
        self._owner: dict[bytes, Passage] = {}
        self._owners: dict[bytes, list[Passage]] = {}
        """Of the phrases that have more than one, in order of end."""
        self._own_input = lru_cache(_OWNERS_TRIED)(_flattened_input)
        self.new_text = lru_cache(_TEXTS_KEPT)(_new_text)
        for call in self.by_end:
            for name in call.commit.details.tool_call_ids:
                if self.issuers.setdefault(name, call) is not call:
                    self.issuers[name] = None
            self._passages[call] = passages = list(_passages(call))
            for passage in passages:
                self._index(passage)

    def _index(self, passage: Passage) -> None:
        keys = passage.phrases()
        if len(keys) > _MOST_PHRASES_SEARCHED:
            passage.many_phrases = frozenset(keys)
        if passage.call.tool_calls and len(keys) > _KEYS_OF_A_TOOL_CALL:  # It is quoted whole or not at all.
            keys = sorted(keys, key=len)[-_KEYS_OF_A_TOOL_CALL:]
        for key in {*keys, passage.flat}:
            if (first := self._owner.setdefault(key, passage)) is not passage:
                self._owners.setdefault(key, [first]).append(passage)

    def of(self, call: Call) -> list[Passage]:
        return self._passages[call]

    def answer_of(self, call: Call) -> list[Passage]:
        """Its text, or else its arguments, since some agents answer through a tool."""
        return [passage for passage in self._passages[call] if not passage.is_argument] or self._passages[call]

    def candidates(self, phrases: set[bytes], call: Call) -> list[Passage]:
        """Where many replies have a phrase, those that ended just before the call."""
        found: dict[Passage, None] = {}
        room = _MOST_CANDIDATES_FOR_COMMON_PHRASES
        for key in sorted(self._owner.keys() & phrases, key=lambda key: (-len(key), key)):
            if (owners := self._owners.get(key)) is None:
                found[self._owner[key]] = None
            elif room > 0:
                at = bisect_right(owners, call.start_ns, key=_END)
                trailing = bisect_right(owners, call.start_ns + TRAILING_NS, at, key=_END)
                found |= dict.fromkeys(
                    owners[max(0, at - _OWNERS_TRIED) : min(trailing + 1, at + _KEYS_OF_A_TOOL_CALL)]
                )
                room -= _OWNERS_TRIED
        return [passage for passage in found if passage.call.number < call.number]

    def calls_named_in(self, text: NewText) -> list[Call]:
        """A transcript that has been turned into text still has the ids of its tool calls."""
        return [self._by_flat_id[name] for name in sorted(self._by_flat_id.keys() & text.phrases)]

    @cached_property
    def _by_flat_id(self) -> dict[bytes, Call]:
        return {name.lower().encode(): call for name, call in self.issuers.items() if call and len(name) >= LEAST_CHARS}

    def novel_chars(self, quote: Quote) -> int:
        """What a reply only copied from its own input, a later call could have had from the same place."""
        own = self._own_input(quote.call.prompt)
        return sum(len(part) for part in quote.parts if part not in own)

    def is_unique(self, quote: Quote, *, but_for: Callable[[Passage], bool] | None = None) -> bool:
        """Whether some of it is in no other reply."""
        for part in quote.parts:
            others = self._owners.get(part, ())
            if not others or (but_for and all(map(but_for, others[-_OWNERS_TRIED:]))):
                return True
        return False


def _new_text(call: Call) -> NewText:
    return NewText(call.new_items)


def _flattened_input(prompt: Node) -> bytes:
    return flattened("\n".join([node.item.text for node in islice(prompt.upwards(), _OWN_ITEMS_SEARCHED)]))


def _passages(call: Call) -> Iterator[Passage]:
    if flat := flattened(call.text).strip(_EDGES):
        yield Passage(call, flat, False)
    for _, arguments in call.tool_calls:
        try:
            pending = [msgspec.json.decode(arguments)]
        except (ValueError, RecursionError):
            pending = [arguments]
        for value in pending:
            if isinstance(value, str):
                if flat := flattened(value).strip(_EDGES):
                    yield Passage(call, flat, True)
            elif isinstance(value, dict | list):
                pending += value.values() if isinstance(value, dict) else value
