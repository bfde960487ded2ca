"""Requests as another tool measured them, and the graph that replays the same load."""

from collections.abc import Sequence
from itertools import count

import attrs

from dagreplay.traces.assembly import Draft, assemble
from dagreplay.traces.files import TraceFile
from dagreplay.traces.reading import Reading
from graphcore.graph import Edge, Graph, Request
from graphcore.tree_builder import Position, TreeBuilder
from graphcore.units import NS_PER_MS

BLOCK_TOKENS = 16
CANCELLED = "the tool stopped waiting"


@attrs.define(eq=False)
class Measured:
    """Times are on any one clock."""

    line: int
    start_ns: int
    end_ns: int
    input_tokens: int
    output_tokens: int
    first_token_ns: int | None = None
    last_token_ns: int | None = None
    """The end, if not given."""
    cached_tokens: int | None = None
    session: str | None = None
    prefix_tokens: int | None = None
    """How much of the prompt repeats its session's last prompt and reply. All of them, if not given."""
    client: str | None = None
    """A client's requests follow one another. Without one, a request keeps its start."""
    error: str | None = None
    """`CANCELLED` is no failure."""
    model: str = "unknown"
    dataset_entry: str | None = None
    """Sessions that are made from one entry open with the same prompt."""


def lower(file: TraceFile, requests: Sequence[Measured], reading: Reading) -> tuple[Graph, dict[str, Measured]]:
    """The graph, and each measurement by the id of its request."""
    scope = reading.next_scope()
    prompts = _Prompts(scope)
    in_order = sorted(requests, key=lambda request: (request.start_ns, request.end_ns, request.client or ""))
    plays: dict[str, list[Draft]] = {}
    by_id: dict[str, Measured] = {}
    last_turns: dict[str, tuple[Measured, Position, str]] = {}
    for number, measured in enumerate(in_order):
        request_id = f"{scope}request:{number}"
        session_id = f"{scope}session:{measured.session}" if measured.session else request_id
        play_id = f"{scope}client:{measured.client}" if measured.client else session_id
        drafts, before = plays.setdefault(play_id, []), last_turns.get(session_id)
        prompt, reply_tokens = prompts.place(measured, before[:2] if before else None, reading)
        edges = [_edge(drafts[-1].request.id, by_id, measured)] if measured.client and drafts else []
        request = Request(
            request_id,
            session_id,
            measured.model,
            measured.input_tokens,
            measured.output_tokens,
            0 if edges else measured.start_ns - in_order[0].start_ns,
            tuple(edges),
            measured.end_ns - measured.start_ns,
            reply_tokens=reply_tokens if before and before[2] == play_id else 0,
        )
        drafts.append(Draft(request, prompt, file, measured.line))
        by_id[request_id], last_turns[session_id] = measured, (measured, prompt, play_id)
    return assemble([file], list(plays.items()), prompts.builder, BLOCK_TOKENS), by_id


def _edge(parent_id: str, by_id: dict[str, Measured], later: Measured) -> Edge:
    earlier = by_id[parent_id]
    if later.start_ns < earlier.end_ns - NS_PER_MS:  # By more than rounding, so it did not wait for the end.
        return Edge(parent_id, "dispatch", later.start_ns - earlier.start_ns, "spawn")
    return Edge(parent_id, "completion", max(0, later.start_ns - earlier.end_ns), "sequence")


class _Prompts:
    def __init__(self, scope: str) -> None:
        self.builder = TreeBuilder()
        self._root = self.builder.new_scope(scope)
        self._fresh_ids = count(1)
        self._openings: dict[tuple[str, int], Position] = {}

    def place(
        self, request: Measured, before: tuple[Measured, Position] | None, reading: Reading
    ) -> tuple[Position, int]:
        """Its prompt, and how many tokens of its session's last reply that repeats."""
        tokens, reply_tokens = request.input_tokens, 0
        entry = (request.dataset_entry, tokens) if request.dataset_entry and not before else None
        # A repeat that the server missed may have had a marker put in front, so it is taken as a new prompt.
        if entry and entry in self._openings and (request.cached_tokens is None or 2 * request.cached_tokens >= tokens):
            if request.cached_tokens is None:
                reading.doubt("The tool sent some prompts more than once, and a simulated server will cache them.")
            return self._openings[entry], 0
        if before and request.prefix_tokens != 0:
            earlier, history = before
            repeated = (
                earlier.input_tokens + earlier.output_tokens if request.prefix_tokens is None else request.prefix_tokens
            )
            repeated = min(repeated, tokens)
            reply_tokens = max(0, min(repeated - earlier.input_tokens, earlier.output_tokens))
            shared = self.builder.truncate(history, min(repeated, earlier.input_tokens) // BLOCK_TOKENS)
        else:
            common_blocks = min(request.cached_tokens or request.prefix_tokens or 0, tokens) // BLOCK_TOKENS
            if common_blocks:
                reading.note("Tokens that were cached, and are from no earlier turn, are taken as one common prefix.")
            shared = self.builder.extend(self._root, [0] * common_blocks)
        own_ids = [next(self._fresh_ids)] * (-(-tokens // BLOCK_TOKENS) - shared[1])
        prompt = self.builder.extend(shared, own_ids, partial=tokens % BLOCK_TOKENS > 0)
        if entry:
            self._openings[entry] = prompt
        return prompt, reply_tokens
