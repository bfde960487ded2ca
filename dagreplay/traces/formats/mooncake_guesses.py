"""What Mooncake files leave unsaid, since their writers disagree: what a later turn's row holds, and the time unit."""

from collections.abc import Sequence
from itertools import pairwise

from msgspec.structs import replace

from dagreplay.support.display import format_ns
from dagreplay.traces.assembly import Draft
from dagreplay.traces.files import TraceFile
from dagreplay.traces.reading import Reading
from graphcore.errors import InputError
from graphcore.limits import MAX_TOKENS
from graphcore.tree_builder import TreeBuilder
from graphcore.units import NS_PER_MS, NS_PER_S

_ABSURD_ARRIVALS_PER_S = 500
_ABSURD_WITH_FRACTIONS_PER_S = 50  # Milliseconds are mostly written whole, and seconds hardly ever.
_FEWEST_ARRIVALS = 3
_UNIX_SECONDS = range(1_500_000_000, 4_000_000_000)


def holds_only_new_tokens(
    file: TraceFile, sessions: Sequence[Sequence[Draft]], builder: TreeBuilder, block_tokens: int, reading: Reading
) -> bool:
    """A whole prompt begins as the turn before it did. A row of only new tokens, as AIPerf writes them, does not."""
    if reading.options.mooncake_rows != "auto":
        return reading.options.mooncake_rows == "new"
    pairs = [pair for turns in sessions for pair in pairwise(turns)]
    if not pairs:
        return False
    # A prompt shorter than a block changes its only id as it grows, so growth from one says nothing.
    telling = [
        builder.shared_depth(earlier.prompt, later.prompt) == 0
        for earlier, later in pairs
        if not builder.is_private(later.prompt)
        and not earlier.request.input_length < min(block_tokens, later.request.input_length)
    ]
    if not telling:
        reading.doubt(
            "the hash ids do not show whether a later turn's row is its whole prompt, so it is taken as "
            "that. If it is only the turn's new tokens, as for AIPerf, use --mooncake-rows new; if not, whole.",
            file.name,
        )
    if 2 * sum(telling) <= len(telling):
        return False
    reading.doubt(
        "later turns share no leading hash id with the turn before, so each row is taken as only its new "
        "tokens, and added to the earlier prompts and replies. To take each row as it is, use --mooncake-rows whole.",
        file.name,
    )
    return True


def accumulate_turns(turns: Sequence[Draft], builder: TreeBuilder, block_tokens: int) -> None:
    """Makes each prompt the one before, its reply, and the row's own tokens."""
    if len(turns) < 2:
        return
    lengths = [turns[0].request.input_length]
    for earlier, later in pairwise(turns):
        lengths.append(lengths[-1] + earlier.request.output_length + later.request.input_length)
    if lengths[-1] > MAX_TOKENS:
        raise InputError(
            f"{turns[-1].file.place(turns[-1].line)}: with the earlier turns, this prompt is over {MAX_TOKENS:,} "
            "tokens. If each row is a whole prompt, use --mooncake-rows whole."
        )
    # Beyond the first prompt's whole blocks lies a reply, so no other session shares any of it.
    opening = builder.truncate(turns[0].prompt, lengths[0] // block_tokens)
    history = builder.extend_private(opening, lengths[-1] // block_tokens - opening[1])
    for (earlier, draft), tokens in zip(pairwise(turns), lengths[1:], strict=True):
        whole_blocks, rest = divmod(tokens, block_tokens)
        draft.request = replace(draft.request, input_length=tokens, reply_tokens=earlier.request.output_length)
        draft.prompt = builder.extend_private(builder.truncate(history, whole_blocks), int(rest > 0))


def doubt_timestamps(file: TraceFile, drafts: Sequence[Draft], reading: Reading) -> None:
    """Mooncake's timestamps are milliseconds, but guidellm and others write seconds."""
    arrivals_ns = {
        draft.request.not_before_ns for draft in drafts if draft.request.not_before_ns or not draft.request.edges
    }
    if reading.options.timestamp_unit or len(arrivals_ns) < _FEWEST_ARRIVALS:
        return
    span_ns = max(arrivals_ns) - min(arrivals_ns)
    per_s = (len(arrivals_ns) - 1) * NS_PER_S / span_ns
    has_fractions = any(at_ns % NS_PER_MS for at_ns in arrivals_ns)
    absurd_per_s = _ABSURD_WITH_FRACTIONS_PER_S if has_fractions else _ABSURD_ARRIVALS_PER_S
    if per_s >= absurd_per_s or min(arrivals_ns) // NS_PER_MS in _UNIX_SECONDS:
        reading.doubt(
            f"with timestamps in milliseconds, all arrivals fall within {format_ns(span_ns)}, "
            f"{per_s:,.0f} a second. If they are seconds, use --timestamp-unit s; if not, --timestamp-unit ms.",
            file.name,
        )
