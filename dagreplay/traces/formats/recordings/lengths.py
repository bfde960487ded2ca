"""Gives recorded text a length in tokens and a place in the prefix tree, without a tokenizer."""

from itertools import takewhile

from dagreplay.journal.snapshot import NO_LINK, History
from graphcore.limits import MAX_TOKENS
from graphcore.tree_builder import Position, TreeBuilder

BLOCK_TOKENS = 16
BYTES_PER_TOKEN = 4


def estimate_tokens(size_bytes: int) -> int:
    return min(MAX_TOKENS, max(1, round(size_bytes / BYTES_PER_TOKEN)))


class PromptPlacer:
    """A block's id is the number of the link in which it ends, so ids say nothing of the text."""

    def __init__(self, history: History, scope: str) -> None:
        self.builder = TreeBuilder()
        self._history = history
        self._ends: dict[int, tuple[int, Position]] = {NO_LINK: (0, self.builder.new_scope(scope))}

    def place(self, last_link: int, usage_tokens: int | None) -> tuple[int, Position]:
        """A prompt's length and position. Recorded usage is spread over the pieces that are new."""
        history, builder = self._history, self.builder
        fresh = list(takewhile(lambda link: link not in self._ends, history.upwards(last_link)))
        known_tokens, position = self._ends[history.parent[fresh[-1]] if fresh else last_link]
        fresh_bytes = sum([len(history.piece[link]) for link in fresh])
        if usage_tokens:
            tokens = usage_tokens
        else:
            tokens = min(MAX_TOKENS, known_tokens + estimate_tokens(fresh_bytes)) if fresh else max(1, known_tokens)
        done_bytes = 0
        for link in reversed(fresh):
            done_bytes += len(history.piece[link])
            end_tokens = known_tokens + max(0, tokens - known_tokens) * done_bytes // fresh_bytes
            position = builder.extend(position, [link] * (end_tokens // BLOCK_TOKENS - position[1]))
            self._ends[link] = end_tokens, position
        shared = builder.truncate(position, tokens // BLOCK_TOKENS)
        return tokens, builder.extend_private(shared, -(-tokens // BLOCK_TOKENS) - shared[1])
