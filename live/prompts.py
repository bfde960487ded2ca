"""Synthetic prompts: each block's tokens are a pure function of the salt and its hash id."""

from collections import OrderedDict
from collections.abc import Iterator
from hashlib import shake_128
from typing import Literal

import numpy as np

from graphcore.prefix_tree import PrefixTree
from live.words import TOKEN_BYTES, TOKEN_IDS, WORDS

PromptKind = Literal["text", "tokens"]

_PAGE_TOKENS = 4096  # About 100 us of work, which is how long building ahead may hold up the loop.
_PAGE_OVERHEAD_BYTES = 300


class PromptMaker:
    def __init__(self, tree: PrefixTree, salt: str, kind: PromptKind, cache_bytes: int) -> None:
        tokens = [f" {word}" for word in WORDS] if kind == "text" else [f",{token_id}" for token_id in TOKEN_IDS]
        self._tokens = np.array(tokens, f"S{TOKEN_BYTES}")
        self._tree = tree
        self._salt = f"{len(salt)}:{salt}"
        self._page_blocks = max(1, _PAGE_TOKENS // max(tree.block_tokens, 64))
        self._pages: OrderedDict[tuple[int, int, int], bytes] = OrderedDict()
        self._spare_bytes = cache_bytes

    def pieces(self, copy: int, index: int, tokens: int) -> Iterator[bytes]:
        """The first `tokens` of a request's prompt, as the inside of a JSON string or array."""
        block_bytes = self._tree.block_tokens * TOKEN_BYTES
        left_bytes, skip = tokens * TOKEN_BYTES, 1  # The first token has no separator.
        for segment, start, end in self._tree.path(index):
            for first in range(start, end, self._page_blocks):
                size = min(left_bytes, (end - first) * block_bytes, self._page_blocks * block_bytes)
                yield self._page(copy, segment, first, size)[skip:size]
                left_bytes, skip = left_bytes - size, 0
                if not left_bytes:
                    return

    def _page(self, copy: int, segment: int, first: int, size: int) -> bytes:
        key = (copy, segment, first)
        page = self._pages.get(key, b"")
        if len(page) >= size:
            self._pages.move_to_end(key)
            return page
        tree = self._tree
        seed = f"{self._salt}{tree.scope[segment]}\0{f'{copy}:' if copy else ''}".encode(errors="surrogatepass")
        ids = tree.hash_ids(segment, first, first - (-size // (tree.block_tokens * TOKEN_BYTES)))
        draws = [shake_128(b"%b%d,%d" % (seed, *block)).digest(tree.block_tokens) for block in enumerate(ids, first)]
        grown = self._tokens.take(np.frombuffer(b"".join(draws), np.uint8)).tobytes()
        self._spare_bytes -= len(grown) - len(page) if page else len(grown) + _PAGE_OVERHEAD_BYTES
        self._pages[key] = grown
        self._pages.move_to_end(key)
        while self._spare_bytes < 0:
            self._spare_bytes += len(self._pages.popitem(last=False)[1]) + _PAGE_OVERHEAD_BYTES
        return grown
