"""Gathers a reader's requests into plays, and those into a checked graph."""

from collections.abc import Callable, Iterable, Mapping, Sequence

from msgspec import Struct

from dagreplay.traces.files import TraceFile
from dagreplay.traces.invalid import Invalid, InvalidPlaysError
from graphcore.errors import InputError
from graphcore.graph import Graph, RecordedCall, Request
from graphcore.prefix_tree import PrefixTree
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
    *,
    invalid: Invalid | None = None,
    names_of: Callable[[DraftPlay], Iterable[str]] = lambda play: [play[0]],
) -> Graph:
    """With `invalid`, a fault spoils only its own play. `names_of` gives the names by which a bad row points to one."""
    if invalid and invalid.skip:
        spoiled = invalid.spoiled(map(names_of, plays))
        plays = _valid_plays([play for number, play in enumerate(plays) if number not in spoiled], invalid)
    drafts = [draft for _, members in plays for draft in members]
    if not drafts:
        raise InputError(f"{files[0].name}: holds no request to replay. Check that it is the right file, and whole.")
    try:
        return _checked(plays, drafts, builder.pack(block_tokens, [draft.prompt for draft in drafts]), recorded)
    except InputError as error:
        raise (InvalidPlaysError(*error.faults) if invalid and len(plays) > 1 else error) from None


def _checked(
    plays: Sequence[DraftPlay],
    drafts: Sequence[Draft],
    prompts: PrefixTree,
    recorded: Mapping[str, RecordedCall] | None = None,
) -> Graph:
    return build_graph(
        [(play_id, [draft.request for draft in members]) for play_id, members in plays],
        prompts,
        lambda index: drafts[index].file.place(drafts[index].line),
        recorded,
    )


def _valid_plays(plays: Sequence[DraftPlay], invalid: Invalid) -> list[DraftPlay]:
    valid = []
    taken: dict[str, Draft] = {}
    no_prompts = PrefixTree(1)
    for play_id, members in plays:
        # Earlier requests with the same ids are checked along, so that the fault names both places.
        rivals = [taken[draft.request.id] for draft in members if draft.request.id in taken]
        try:
            _checked([(play_id, drafts := [*rivals, *members])], drafts, no_prompts)
        except InputError as error:
            invalid.add(error.faults[0])
        else:
            valid.append((play_id, members))
            taken.update((draft.request.id, draft) for draft in members)
    return valid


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
