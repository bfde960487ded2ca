"""Gathers a reader's requests into plays, and those into a checked graph."""

from collections.abc import Callable, Iterable, Mapping, Sequence

from msgspec import Struct

from dagreplay.traces.files import TraceFile
from graphcore.errors import InputError
from graphcore.graph import Graph, RecordedCall, Request
from graphcore.tree_builder import Position, TreeBuilder
from graphcore.validation import build_graph


class Draft(Struct, gc=False):
    """A request, its prompt, and where it was read."""

    request: Request
    prompt: Position
    file: TraceFile
    line: int


DraftPlay = tuple[str, Sequence[Draft]]


def assemble(
    files: Sequence[TraceFile],
    plays: Sequence[DraftPlay],
    builder: TreeBuilder,
    block_tokens: int,
    recorded: Mapping[str, RecordedCall] | None = None,
) -> Graph:
    drafts = [draft for _, members in plays for draft in members]
    if not drafts:
        raise InputError(f"{files[0].name}: holds no request to replay. Check that it is the right file, and whole.")
    return build_graph(
        [(play_id, [draft.request for draft in members]) for play_id, members in plays],
        builder.pack(block_tokens, [draft.prompt for draft in drafts]),
        lambda index: drafts[index].file.place(drafts[index].line),
        recorded,
    )


def connected_plays(drafts: Iterable[Draft], name_of: Callable[[Request], str]) -> list[DraftPlay]:
    """A play for each connected component, named after its first request and in order of those."""
    drafts = list(drafts)
    leader = {draft.request.id: draft.request.id for draft in drafts}

    def find(request_id: str) -> str:
        while (above := leader[request_id]) != request_id:
            leader[request_id] = leader[above]
            request_id = above
        return request_id

    for draft in drafts:
        for edge in draft.request.edges:
            if edge.parent in leader:  # Validation reports the others.
                leader[find(draft.request.id)] = find(edge.parent)
    components: dict[str, list[Draft]] = {}
    for draft in drafts:
        components.setdefault(find(draft.request.id), []).append(draft)
    return [(name_of(members[0].request), members) for members in components.values()]
