"""Bailian: Mooncake's fields with times in seconds, where each row names the turn before it."""

from collections.abc import Sequence

from msgspec import Raw
from msgspec.structs import replace

from dagreplay.support.field_types import PromptTokens, Seconds, Tokens
from dagreplay.traces.assembly import Draft, DraftPlay, assemble, connected_plays
from dagreplay.traces.files import TraceFile
from dagreplay.traces.formats.mooncake import UNKNOWN_MODEL
from dagreplay.traces.hash_ids import HashIdReader
from dagreplay.traces.reading import Reading
from dagreplay.traces.schema import ABSENT, RowDecoder, Schema
from graphcore.graph import Edge, Graph, Request
from graphcore.tree_builder import Position, TreeBuilder
from graphcore.units import s_to_ns
from graphcore.wording import counted, option

BLOCK_TOKENS = 16
_NO_PARENT = -1


class ChatRow(Schema):
    chat_id: int
    timestamp: Seconds
    input_length: PromptTokens
    output_length: Tokens
    hash_ids: Raw
    parent_chat_id: int = _NO_PARENT
    # Unused. Naming them keeps real files on the one-pass path.
    type: Raw = ABSENT
    turn: Raw = ABSENT


def read(files: Sequence[TraceFile], reading: Reading) -> Graph:
    scope, builder = reading.next_scope(), TreeBuilder()
    block_tokens = reading.options.block_size or BLOCK_TOKENS
    decode, hash_ids = RowDecoder(ChatRow, reading.note), HashIdReader(builder, scope)
    remedy = f"If its blocks have another size, give that with {option('block_size')}."

    def parse(text: str) -> tuple[Request, Position]:
        row = decode(text)
        own, parent = f"{scope}chat:{row.chat_id}", f"{scope}chat:{row.parent_chat_id}"
        edges = () if row.parent_chat_id == _NO_PARENT else (Edge(parent, "completion", 0, "sequence"),)
        request = Request(own, own, UNKNOWN_MODEL, row.input_length, row.output_length, s_to_ns(row.timestamp), edges)
        return request, hash_ids.read_prompt(row.hash_ids, row.input_length, block_tokens, remedy)

    parsed = reading.each_row(files, parse, "chat_id", "parent_chat_id")
    drafts = [Draft(request, prompt, file, line) for file, line, (request, prompt) in parsed]
    drafts.sort(key=lambda draft: (draft.request.not_before_ns, len(draft.request.id), draft.request.id))
    absent_parents = _link(drafts)
    if absent_parents:
        reading.estimate(
            f"The turn before is not in the file for {counted(len(absent_parents), 'row')}. Each is a root."
        )

    def chat_ids(play: DraftPlay) -> list[str]:
        ids = [draft.request.id for draft in play[1]]
        return [name.rpartition(":")[2] for own in ids for name in (own, absent_parents.get(own, own))]

    plays = connected_plays(drafts, lambda first: first.session_id)
    return assemble(files, plays, builder, block_tokens, invalid=reading.invalid, names_of=chat_ids)


def _link(drafts: list[Draft]) -> dict[str, str]:
    """The first answer to a turn goes on in its session, and any other forks. Returns each parent that is absent."""
    by_id = {draft.request.id: draft for draft in drafts}
    continued: set[str] = set()
    absent_parents = {}
    for draft in drafts:
        if not (request := draft.request).edges:
            continue
        (edge,) = request.edges
        if edge.parent not in by_id:
            absent_parents[request.id] = edge.parent
            draft.request = replace(request, edges=())
        elif edge.parent in continued:
            draft.request = replace(request, edges=(replace(edge, relation="spawn"),))
        else:
            continued.add(edge.parent)
            draft.request = replace(request, session_id=by_id[edge.parent].request.session_id)
    return absent_parents
