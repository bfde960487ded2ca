"""Gives recorded text a length in tokens and a place in the prefix tree, without a tokenizer."""

from itertools import takewhile

import msgspec

from dagreplay.journal.events import Details
from dagreplay.traces.formats.recordings.contents import Node, Siblings
from graphcore.limits import MAX_TOKENS
from graphcore.tree_builder import Position, TreeBuilder, common_length
from live.outputs import with_canonical_arguments

BLOCK_TOKENS = 16
BYTES_PER_TOKEN = 4
_BLOCK_CHARS = BLOCK_TOKENS * BYTES_PER_TOKEN
_MOST_GUESSED_OUTPUT_TOKENS = 1024


def estimate_tokens(size_bytes: int) -> int:
    return min(MAX_TOKENS, max(1, round(size_bytes / BYTES_PER_TOKEN)))


def output_tokens(details: Details, limit: int | None) -> int:
    if details.completion_tokens is not None:
        return details.completion_tokens
    if details.output is None:  # Agents set limits such as 128,000, far above any reply.
        return min(limit or 1, _MOST_GUESSED_OUTPUT_TOKENS)
    from_text, chunks = estimate_tokens(len(details.output.encode())), details.chunks or 0
    # A stream that comes token by token has counted itself, reasoning included.
    return min(limit or MAX_TOKENS, chunks if 2 * chunks >= from_text else from_text)


def repeated_reply_tokens(prompt: Node, earlier_prompt: Node, earlier: Details, reply_tokens: int) -> int:
    """How many tokens of an earlier call's reply come straight after that call's whole prompt in this one."""
    if not earlier.output:
        return 0
    if prompt.item.role == "prompt":
        said, has_reasoning = _prompt_continuation(prompt, earlier_prompt), False
    else:
        steps = prompt.after(earlier_prompt) or []
        items = [node.item for node in takewhile(lambda node: node.item.role == "assistant", steps)]
        said, has_reasoning = "\n".join([item.text for item in items if item.text]), any(i.reasoning for i in items)
    if not (share := _repeated_share(earlier.output, said)):
        return 0
    if earlier.reasoned and not has_reasoning:
        visible_tokens = estimate_tokens(len(earlier.output.encode()))
        known = earlier.reasoning_tokens
        reply_tokens = max(0, reply_tokens - known) if known else min(reply_tokens, visible_tokens)
    return int(share * reply_tokens)


def _prompt_continuation(prompt: Node, earlier: Node) -> str:
    """A plain prompt's items are slices of a JSON string, so the earlier one ends inside a slice, with a quote."""
    steps = prompt.after(earlier.parent) if earlier.parent else None
    text, ending = "".join([node.item.text for node in steps or ()]), earlier.item.text[:-1]
    if not text.startswith(ending):
        return ""
    try:
        return msgspec.json.decode(f'"{text[len(ending) :]}', type=str)
    except msgspec.DecodeError:
        return ""


def _repeated_share(output: str, said: str) -> float:
    if said.startswith(output):
        return 1
    output, said = (with_canonical_arguments(text).strip() for text in (output, said))
    chars = common_length(output, said)
    is_chance = chars < min(len(output), len(said), _BLOCK_CHARS)
    return 0 if is_chance or not chars else chars / len(output)


class PromptPlacer:
    """A block's id is the number of the first call that had it, so ids say nothing of the text."""

    def __init__(self, root: Node, scope: str) -> None:
        self.builder = TreeBuilder()
        self._ends: dict[Node | None, tuple[int, Position]] = {root: (0, self.builder.new_scope(scope))}
        """For each path: the token at which it ends, and the place of a prompt that begins with it."""
        self._siblings = Siblings()
        self._calls = 0

    def place(self, prompt: Node, usage_tokens: int | None) -> tuple[int, Position]:
        """A prompt's length and position. Recorded usage is spread over the items that are new."""
        ends, builder = self._ends, self.builder
        fresh: list[Node] = []
        known: Node | None = prompt
        while known and known not in ends:
            fresh.append(known)
            known = known.parent
        known_tokens, position = ends[known]
        done_bytes = 0
        if fresh and len(fresh[-1].item.text) >= _BLOCK_CHARS:
            known_tokens, position, shared_bytes = self._share_with_a_sibling(fresh[-1], known_tokens, position)
            done_bytes = -shared_bytes
        fresh_bytes = done_bytes + sum([node.size_bytes for node in fresh])
        tokens = usage_tokens or min(MAX_TOKENS, known_tokens + estimate_tokens(fresh_bytes) * bool(fresh)) or 1
        position = builder.truncate(position, min(known_tokens, tokens) // BLOCK_TOKENS)
        if fresh:
            self._calls += 1
            position = builder.extend(position, [self._calls] * (tokens // BLOCK_TOKENS - position[1]))
            for node in reversed(fresh):
                done_bytes += node.size_bytes
                ends[node] = known_tokens + max(0, tokens - known_tokens) * done_bytes // (fresh_bytes or 1), position
                if len(text := node.item.text) >= _BLOCK_CHARS:
                    self._siblings.add((node.parent, text[:_BLOCK_CHARS]), node)
        return tokens, builder.extend_private(position, -(-tokens // BLOCK_TOKENS) - position[1])

    def _share_with_a_sibling(self, node: Node, start_tokens: int, position: Position) -> tuple[int, Position, int]:
        """A system prompt with a clock in it, or a history within one message, is cached up to where it changes.

        Returns the token at which that is, the place of a prompt that has those tokens, and the item's bytes so far.
        """
        text, best_chars, shared_tokens = node.item.text, 0, start_tokens
        for sibling in self._siblings.nearest((node.parent, text[:_BLOCK_CHARS]), text):
            if sibling.item.role == node.item.role and (chars := common_length(text, sibling.item.text)) > best_chars:
                end_tokens, position = self._ends[sibling]
                shared_tokens = start_tokens + max(0, end_tokens - start_tokens) * chars // len(sibling.item.text)
                best_chars = chars
        return shared_tokens, position, node.size_bytes * best_chars // len(text)
