"""Claude Code transcripts: finds the files of each conversation from their first rows, and reads those wanted."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from heapq import heappop, heappush

import attrs

from dagreplay.traces.chains import ChainedPlays, opaque_name
from dagreplay.traces.files import DamagedFileError, TraceFile
from dagreplay.traces.formats.agent_logs.claude_family import CHARACTERS_PER_TOKEN, Family, prompt_tokens, time_of
from dagreplay.traces.formats.agent_logs.claude_rows import Row
from dagreplay.traces.formats.agent_logs.log_rows import BadLogError, LogRows, say_what_is_missing
from dagreplay.traces.reading import Reading, RowError
from graphcore.graph import Graph
from graphcore.limits import MAX_TIME_NS
from graphcore.wording import counted


@attrs.define(order=True)
class _Head:
    """What a file shows up to its first call. The order is that of reading: a child's parent comes before it."""

    is_child: bool = False
    start_ns: int = MAX_TIME_NS
    number: int = 0
    session_id: str = ""
    goes_on_from: list[str] = attrs.Factory(list)
    """Its first call's id and its first row's parent. Where it resumes a session, that one has either."""


def read(files: Sequence[TraceFile], reading: Reading) -> Graph:
    rows = LogRows(Row, "user", "assistant")
    heads = [_head(file, number, rows) for number, file in enumerate(files)]
    unread = {head.number for head in heads}
    heads_by_name: dict[str, list[_Head]] = defaultdict(list)
    for head in heads:
        for name in filter(None, (head.session_id, *head.goes_on_from)):
            heads_by_name[name].append(head)
    plays, counts = ChainedPlays(reading), Counter[str]()
    counted_calls: set[str] = set()
    for seed in sorted(heads, key=lambda head: (head.start_ns, head.number)):
        if seed.number not in unread:
            continue
        family, faults = Family(rows, counted_calls), []
        queue = sorted([seed, *heads_by_name.pop(seed.session_id, ())])
        name = queue[0].session_id
        while queue:
            if (head := heappop(queue)).number not in unread:
                continue
            unread.remove(head.number)
            try:
                names = family.read(files[head.number])
            except (BadLogError, DamagedFileError) as error:
                names = set()
                faults.append(str(error))
            for related in heads_by_name.keys() & (names | {head.session_id}):
                for other in heads_by_name.pop(related):
                    heappush(queue, other)
        if faults:
            reading.invalid.add(faults[0])
            continue
        _count_and_repair(family, counts)
        counted_calls.update(family.replies)
        plays.add(f"claude-{opaque_name(name)}", family.sessions())
        if reading.has_enough(len(plays)):
            break
    reading.invalid.refuse(any_valid=bool(plays))
    if counts["repaired"]:
        reading.estimate(
            f"Claude Code logged too few output tokens for {counted(counts['repaired'], 'request')}, so each has one "
            f"for every {CHARACTERS_PER_TOKEN} characters of its reply: {counts['added']:,} tokens more in all."
        )
    say_what_is_missing(reading, rows, counts["absent"], counts["without usage"])
    return plays.graph(files, "Claude Code")


def _head(file: TraceFile, number: int, rows: LogRows[Row]) -> _Head:
    """Faults are left for the full reading to name."""
    head, input_ns = _Head(number=number), 0
    is_first_link = True
    with suppress(RowError, DamagedFileError):
        for _, row, _ in rows.of(file, glance=True):
            head.session_id = head.session_id or row.session_id or ""
            if row.uuid and is_first_link:
                is_first_link, head.is_child = False, bool(row.is_sidechain)
                head.goes_on_from += [row.parent_uuid] if row.parent_uuid and not head.is_child else []
            if row.type == "user":
                input_ns = max(input_ns, time_of(row))
            elif row.type == "assistant" and row.message and prompt_tokens(row.message):
                head.start_ns = input_ns or time_of(row)
                head.goes_on_from.append(row.message.id)
                break
    return head


def _count_and_repair(family: Family, counts: Counter[str]) -> None:
    counts["absent"] += family.absent_agents()
    counts["without usage"] += len(family.without_usage - family.replies.keys())
    for reply in family.replies.values():
        if estimate := reply.estimated_output():
            counts["repaired"] += 1
            counts["added"] += estimate - reply.turn.output_tokens
            reply.turn.output_tokens = estimate
