"""Reads lists of hash ids into the prefix tree, parsing only what is new.

An agent's prompt repeats its last one almost whole, and so does the text of its id list. Comparing
that text with recent lists is many times cheaper than parsing it.
"""

from collections import deque
from typing import Annotated

import msgspec
import numpy as np
from msgspec import Meta, Raw

from dagreplay.traces.reading import RowError
from graphcore.tree_builder import Position, TreeBuilder

_SHORT_LIST_BYTES = 1024
_RECENT_LISTS = 4
_decode_ids = msgspec.json.Decoder(list[Annotated[int, Meta(ge=0)]], strict=False).decode


def _parse_ids(text: bytes | Raw) -> list[int]:
    try:
        ids: list[int] = _decode_ids(text)
        if not ids or max(ids) < 2**64:
            return ids
    except (msgspec.DecodeError, RecursionError):
        pass
    raise RowError(
        "the hash ids must be a list of whole numbers from 0 to 2^64 - 1. "
        "Write those above 2^53 in full, not as floats."
    )


class HashIdReader:
    """Reads the id lists of one scope."""

    def __init__(self, builder: TreeBuilder, scope: str) -> None:
        self.root = builder.new_scope(scope)
        self._builder = builder
        self._recent: deque[tuple[bytes, Position]] = deque(maxlen=_RECENT_LISTS)

    def read(self, raw: Raw, *, partial: bool = False) -> Position:
        """The position of the whole list. Its depth is the number of ids."""
        if len(raw) < _SHORT_LIST_BYTES:
            return self._builder.extend(self.root, _parse_ids(raw), partial=partial)
        text = bytes(raw)
        known_bytes, position = 0, self.root
        for earlier, earlier_position in self._recent:
            shared_bytes = text.rfind(b",", 0, _common_bytes(text, earlier)) + 1
            if shared_bytes > known_bytes:
                ids_after = earlier.count(b",", shared_bytes) + 1
                known_bytes = shared_bytes
                position = self._builder.truncate(earlier_position, earlier_position[1] - ids_after)
            if len(text) - known_bytes < _SHORT_LIST_BYTES:
                break
        ids = _parse_ids(b"[" + text[known_bytes:] if known_bytes else text)
        position = self._builder.extend(position, ids, partial=partial)
        self._recent.appendleft((text, position))
        return position

    def read_prompt(self, raw: Raw, tokens: int, block_tokens: int, remedy: str = "Correct one of them.") -> Position:
        """Like `read`, for a list that must have an id for every block, the partial one included."""
        whole_blocks, rest = divmod(tokens, block_tokens)
        position = self.read(raw, partial=rest > 0)
        if position[1] != whole_blocks + (rest > 0):
            raise RowError(
                f"{tokens} input tokens in blocks of {block_tokens} need {whole_blocks + (rest > 0)} hash ids, "
                f"but there are {position[1]}. {remedy}"
            )
        return position


def _common_bytes(first: bytes, second: bytes) -> int:
    size = min(len(first), len(second))
    differs = np.frombuffer(first, np.uint8, size) != np.frombuffer(second, np.uint8, size)
    at = int(differs.argmax())
    return at if differs[at] else size
