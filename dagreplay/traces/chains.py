"""Lowers calls that have times and token counts, but no hash ids. Prefix sharing follows the chain rule.

The chain rule: a prompt shares with the one before it as many tokens as the shorter of the two has. After a
compaction it shares only what the provider says was cached. The cached count alone would not do, since it also
reflects that provider's expiry and routing.
"""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from functools import cache
from hashlib import blake2b
from itertools import pairwise
from operator import attrgetter

from msgspec import Struct
from msgspec.structs import replace

from dagreplay.traces.assembly import Draft, DraftPlay, assemble
from dagreplay.traces.conversations import from_last_predecessor
from dagreplay.traces.files import TraceFile
from dagreplay.traces.reading import Pause, Reading, RowError
from graphcore.errors import InputError
from graphcore.graph import Edge, Graph, Request
from graphcore.limits import MAX_REQUESTS, MAX_TIME_NS
from graphcore.tree_builder import Position, TreeBuilder

BLOCK_TOKENS = 64
SHARING_IS_ESTIMATED = (
    "Prefix sharing is estimated from the lengths: a prompt goes on from the one before it, and separate "
    "conversations share nothing, not even a system prompt."
)
_UNIX_EPOCH, _MICROSECOND = datetime(1970, 1, 1, tzinfo=UTC), timedelta(microseconds=1)
_START = attrgetter("start_ns")
_ENDS_IN_A_UUID = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-([0-9a-f]{12})\Z")
_PATH_OR_ARN = re.compile(r"[/~.\\]|arn:|[A-Za-z]:[/\\]|.*\.gguf\Z")


class Turn(Struct, eq=False, gc=False):
    """One model call. Its links point only to earlier calls."""

    file: TraceFile
    line: int
    model: str
    start_ns: int
    end_ns: int
    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    pause: Pause | None = None
    compacted: bool = False
    """The history was rewritten since the turn before."""
    history: "Turn | None" = None
    """The call whose prompt this one goes on from, if that is not the one before it in its session."""
    spawned_by: "Turn | None" = None
    joins: "tuple[Turn, ...]" = ()
    links_inferred: bool = False
    """Only the times say when it was spawned and joined."""
    id: str = ""
    prompt: Position | None = None


Session = list[Turn]


def unix_ns(moment: datetime) -> int:
    """A time without a zone is taken as UTC."""
    time_ns = ((moment if moment.tzinfo else moment.replace(tzinfo=UTC)) - _UNIX_EPOCH) // _MICROSECOND * 1000
    if not 0 <= time_ns <= MAX_TIME_NS:
        raise RowError(f"the year {moment.year} is out of range. Correct the time.")
    return time_ns


def opaque_name(name: str) -> str:
    """The last group of a UUID, by which its owner can still find the log. Any other name might be text."""
    found = _ENDS_IN_A_UUID.search(name)
    return found[1] if found else blake2b(name.encode(), digest_size=6).hexdigest()


@cache
def model_name(logged: str) -> str:
    """A local model is often named by its path, and one on AWS by its account."""
    return (re.split(r"[/\\]", logged.rstrip("/\\"))[-1] if _PATH_OR_ARN.match(logged) else logged) or "unknown"


def chained_prompt(
    builder: TreeBuilder, tokens: int, history: Position, history_tokens: int, block_tokens: int = BLOCK_TOKENS
) -> Position:
    """The place of a prompt that begins with as much as it can of the first `history_tokens` of an earlier one."""
    shared = builder.truncate(history, min(tokens, history_tokens) // block_tokens)
    return builder.extend_private(shared, -(-tokens // block_tokens) - shared[1])


def is_compaction(earlier_tokens: int, later_tokens: int) -> bool:
    """For formats that do not mark them: a prompt under half of the one before is a rewritten history."""
    return 2 * later_tokens < earlier_tokens


def mark_compactions(session: Session) -> None:
    for earlier, later in pairwise(session):
        later.compacted = is_compaction(earlier.input_tokens, later.input_tokens)


def attach(child: Session, parent: Session, heard_ns: Sequence[int] | None = None) -> None:
    """Links each stretch of a child's work, since a parent may set the same child to work again.

    A stretch is spawned by the parent's latest call, unless the log named another. It joins the parent's first call
    after the parent next heard from it. `heard_ns` has those times in order; without it, the stretch's end counts.
    """
    starts = [at for at, turn in enumerate(child) if not at or turn.pause == "think"]
    for start, stop in pairwise([*starts, len(child)]):
        first, last = child[start], child[stop - 1]
        first.pause = None  # The prompt came from the parent, not from a person.
        if not first.spawned_by and (earlier := bisect_right(parent, first.start_ns, key=_START)):
            first.spawned_by = parent[earlier - 1]
        first.links_inferred = last.links_inferred = heard_ns is None
        ready_ns = last.end_ns if heard_ns is None else next((at for at in heard_ns if at > last.start_ns), None)
        if ready_ns is not None and (at := bisect_left(parent, max(ready_ns, last.start_ns + 1), key=_START)) < len(
            parent
        ):
            parent[at].joins += (last,)


class ChainedPlays:
    """Takes one play at a time, so that a reader need not keep its rows."""

    def __init__(self, reading: Reading) -> None:
        self._reading = reading
        self._builder = TreeBuilder()
        self._plays: dict[str, list[Draft]] = {}
        self._requests = self._input_tokens = self._cached_tokens = 0

    def __len__(self) -> int:
        return len(self._plays)

    def add(self, name: str, sessions: Sequence[Session]) -> None:
        """Each session is in order of start. The first is named after the play."""
        play_id = name
        while play_id in self._plays:
            play_id += "+"
        placed = [
            (turn, previous, f"{play_id}:agent{number}" if number else play_id, row)
            for number, session in enumerate(filter(None, sessions))
            for row, (previous, turn) in enumerate(pairwise([None, *session]))
            if turn
        ]
        if not placed:
            return
        self._requests += len(placed)
        if self._requests > MAX_REQUESTS:
            raise InputError(f"{placed[0][0].file.name}: the input has over {MAX_REQUESTS:,} requests. Split it.")
        root = self._builder.new_scope(f"{play_id}:")
        drafts = self._plays[play_id] = []
        for turn, previous, session_id, row in sorted(placed, key=lambda entry: entry[0].start_ns):
            edges = _edges(turn, previous)
            turn.id, turn.prompt = f"{session_id}:{row}", self._place(turn, turn.history or previous, root)
            lengths, took_ns = (turn.input_tokens, turn.output_tokens), max(0, turn.end_ns - turn.start_ns)
            floor_ns = 0 if edges else turn.start_ns
            request = Request(turn.id, session_id, model_name(turn.model), *lengths, floor_ns, edges, took_ns)
            drafts.append(Draft(request, turn.prompt, turn.file, turn.line))
            self._input_tokens += turn.input_tokens
            self._cached_tokens += min(turn.cached_tokens, turn.input_tokens)
            if turn.pause:
                self._reading.pauses[turn.id] = turn.pause
        for turn, *_ in placed:  # Freeing a long chain of links would otherwise recurse through all of it.
            turn.history, turn.spawned_by, turn.joins = None, None, ()

    def _place(self, turn: Turn, history: Turn | None, root: Position) -> Position:
        if not (history and history.prompt):
            return chained_prompt(self._builder, turn.input_tokens, root, 0)
        kept_tokens = min(history.input_tokens, turn.cached_tokens) if turn.compacted else history.input_tokens
        return chained_prompt(self._builder, turn.input_tokens, history.prompt, kept_tokens)

    def graph(self, files: Sequence[TraceFile], format_name: str) -> Graph:
        roots = [draft for drafts in self._plays.values() for draft in drafts if not draft.request.edges]
        origin_ns = min((root.request.not_before_ns for root in roots), default=0)
        for root in roots:
            root.request = replace(root.request, not_before_ns=root.request.not_before_ns - origin_ns)
        self._reading.origin_unix_ns = origin_ns
        self._reading.estimate(SHARING_IS_ESTIMATED)
        if self._cached_tokens:
            share = self._cached_tokens / self._input_tokens
            self._reading.estimate(f"By the counts from {format_name}, {share:.1%} of the prompt tokens were cached.")
        plays: list[DraftPlay] = list(self._plays.items())
        return assemble(files, plays, self._builder, BLOCK_TOKENS)


def _edges(turn: Turn, previous: Turn | None) -> tuple[Edge, ...]:
    """A link to a call that has no id yet would point forward in time, and could close a cycle. It is dropped."""
    start_ns, source = turn.start_ns, turn.spawned_by
    overlaps = bool(source and source.id and start_ns < source.end_ns)
    edges = []
    if previous and previous.id:
        # A child that is set to work again was waiting for its parent, which is no delay of its own.
        edges.append(Edge(previous.id, "completion", 0 if overlaps else max(0, start_ns - previous.end_ns), "sequence"))
    if source and source.id:
        delay_ns = start_ns - (source.start_ns if overlaps else source.end_ns)
        edges.append(Edge(source.id, "dispatch" if overlaps else "completion", delay_ns, "spawn", turn.links_inferred))
    for child in turn.joins:
        if child.id:
            edges.append(Edge(child.id, "completion", max(0, start_ns - child.end_ns), "join", child.links_inferred))
    return from_last_predecessor(edges) if len(edges) > 1 else tuple(edges)
