"""Reads Weka plays and hands them to the lowering."""

from collections.abc import Sequence
from functools import cache
from sys import intern

import attrs

from dagreplay.traces.assembly import Draft, DraftPlay, assemble
from dagreplay.traces.files import TraceFile
from dagreplay.traces.formats.weka.call import EPSILON_S, Call
from dagreplay.traces.formats.weka.edges import Subagent, link_play
from dagreplay.traces.formats.weka.rows import PlayRow, RequestRow
from dagreplay.traces.formats.weka.streams import TooTangledError
from dagreplay.traces.hash_ids import HashIdReader
from dagreplay.traces.reading import Pause, Reading, RowError
from dagreplay.traces.schema import RowDecoder, is_given
from graphcore.errors import InputError
from graphcore.graph import Graph, Request
from graphcore.limits import MAX_TOKENS
from graphcore.tree_builder import TreeBuilder
from graphcore.units import NS_PER_S
from graphcore.wording import counted


@attrs.define
class _Play:
    id: str
    block_tokens: int
    top_level: list[Call] = attrs.Factory(list)
    subagents: list[Subagent] = attrs.Factory(list)
    lengths_from_ids: int = 0

    def early_inner_call(self) -> Call | None:
        return next((c for s in self.subagents for c in s.calls if c.start_s < s.start_s - EPSILON_S), None)

    def has_relative_times(self) -> bool:
        """Under a subagent with a negative start no call is early, but one at exactly 0 is as telling."""
        return bool(self.early_inner_call()) or any(s.start_s < 0 == s.calls[0].start_s for s in self.subagents)


def read(files: Sequence[TraceFile], reading: Reading) -> Graph:
    tree = TreeBuilder()
    plays, relative = _read_plays(files, reading, tree)
    block_tokens = plays[0][2].block_tokens if plays else 1
    lowered: list[DraftPlay] = []
    for file, line, play in plays:
        place = file.place(line)
        if play.block_tokens != block_tokens:
            raise InputError(
                f"{place}: block_size is {play.block_tokens}, not {block_tokens} as before. Convert each kind."
            )
        if reading.options.nested_times == "absolute" and (early := play.early_inner_call()):
            raise InputError(
                f"{place}: {early.name} starts before its subagent, so nested times cannot be absolute. "
                "Drop --nested-times."
            )
        try:
            lowered.append((play.id, _lower(play, relative, tree, file, line, reading)))
        except TooTangledError as error:
            reading.invalid.add(f"{place}: play {play.id!r} is too tangled: {error}. Split it into several plays.")
    reading.invalid.refuse(any_valid=bool(lowered))
    if guessed := sum(play.lengths_from_ids for _, _, play in plays):
        reading.estimate(
            f"The input length is 0 in {counted(guessed, 'request')}, so it is taken as {block_tokens} tokens "
            "for each hash id."
        )
    if orphans := [play.id for _, _, play in plays for subagent in play.subagents if not subagent.owner]:
        reading.estimate(
            f"No request comes before {counted(len(orphans), 'subagent')}, first in play {orphans[0]!r}. "
            "Each starts as a root."
        )
    return assemble(files, lowered, tree, block_tokens, invalid=reading.invalid)


def _read_plays(
    files: Sequence[TraceFile], reading: Reading, tree: TreeBuilder
) -> tuple[list[tuple[TraceFile, int, _Play]], bool]:
    """The plays that are wanted, and whether nested times count from their subagent's start."""
    decode = RowDecoder(PlayRow, reading.note)
    shared_ids = cache(lambda: HashIdReader(tree, reading.next_scope()))
    first_place: dict[str, str] = {}

    def parse(text: str) -> _Play:
        row = decode(text)
        if row.id in first_place:
            raise RowError(f"play id {row.id!r} is also at {first_place[row.id]}. Rename or remove one.")
        return _parse_play(row, shared_ids() if row.hash_id_scope == "global" else HashIdReader(tree, f"{row.id}:"))

    plays: list[tuple[TraceFile, int, _Play]] = []
    guessing, relative = reading.options.nested_times == "auto", reading.options.nested_times == "relative"
    nested = False

    def times_are_settled() -> bool:
        """One play's times can fit both readings. Then reading goes on, past the plays wanted, until one tells."""
        return relative or not (guessing and nested)

    for file, line, play in reading.each_play(files, parse, times_are_settled):
        first_place[play.id] = file.place(line)
        relative = relative or (guessing and play.has_relative_times())
        if not reading.has_enough(len(plays)):
            plays.append((file, line, play))
            nested = nested or bool(play.subagents)
    return plays, relative


def _parse_play(row: PlayRow, hash_ids: HashIdReader) -> _Play:
    play = _Play(row.id, row.block_size)

    def call(request: RequestRow, outer: int, inner: int | None = None) -> Call:
        name = f"outer:{outer}" if inner is None else f"outer:{outer}:inner:{inner}"
        try:
            ids = hash_ids.read(request.hash_ids) if is_given(request.hash_ids) else hash_ids.root
        except RowError as error:
            raise RowError(f"{name}: {error}") from None
        input_length = request.input_length or max(1, ids[1] * row.block_size)
        if input_length > MAX_TOKENS:
            raise RowError(f"{name}: its hash ids make over {MAX_TOKENS:,} tokens. Give it a length in 'in'.")
        play.lengths_from_ids += not request.input_length
        added = bytes(request.input_types)
        pause: Pause | None = (
            "tool" if b"tool_result" in added else "think" if b"text" in added and inner is None else None
        )
        lengths, times = (input_length, request.output_length), (request.t, request.api_time)
        return Call(name, f"{row.id}:{name}", outer, inner or 0, intern(request.model), *lengths, *times, ids, pause)

    for outer, entry in enumerate(row.requests):
        if isinstance(entry, RequestRow):
            play.top_level.append(call(entry, outer))
        elif entry.requests:
            duration_s = None if entry.duration_ms is None else entry.duration_ms / 1000
            calls = [call(request, outer, inner) for inner, request in enumerate(entry.requests)]
            owner, blocking = play.top_level[-1] if play.top_level else None, entry.status != "async_launched"
            stream = f"subagent:{outer}:{entry.agent_id}"
            play.subagents.append(Subagent(stream, outer, owner, blocking, entry.t, duration_s, calls))
        elif entry.status == "completed":
            raise RowError(
                f"subagent {entry.agent_id!r} (requests[{outer}]) has no requests, yet it blocks. "
                "Remove it or add them."
            )
    if not (play.top_level or play.subagents):
        raise RowError(f"play {row.id!r} has no requests. Remove it.")
    return play


def _lower(play: _Play, relative: bool, tree: TreeBuilder, file: TraceFile, line: int, reading: Reading) -> list[Draft]:
    calls = list(play.top_level)
    for subagent in play.subagents:
        for call in subagent.calls:
            call.start_s = call.start_s + subagent.start_s if relative else max(call.start_s, subagent.start_s)
        calls += subagent.calls
    link_play(play.top_level, play.subagents, tree)
    # A child may be stamped before the root that spawns it, and that must not make the whole play arrive late.
    earliest_s = min((call.start_s for call in calls if not call.edges), default=0)
    drafts = []
    for call in sorted(calls, key=lambda call: (call.outer_index, call.inner_index)):
        request = Request(
            call.id,
            intern(f"{play.id}:{call.stream}"),
            call.model,
            call.input_length,
            call.output_length,
            max(0, round((call.start_s - earliest_s) * NS_PER_S)),
            tuple(call.edges),
            None if call.duration_s is None else round(call.duration_s * NS_PER_S),
        )
        if call.pause:
            reading.pauses[call.id] = call.pause
        shared = tree.truncate(call.ids, call.input_length // play.block_tokens)
        prompt = tree.extend_private(shared, -(-call.input_length // play.block_tokens) - shared[1])
        drafts.append(Draft(request, prompt, file, line))
    return drafts
