"""The recorder's inference for any source of timed model calls, such as the spans of a tracing system."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import attrs
import msgspec

from dagreplay.journal.events import Details
from dagreplay.journal.snapshot import Snapshot, SnapshotError
from dagreplay.traces.files import TraceFile
from dagreplay.traces.formats.recordings.commits import Commit, Recording
from dagreplay.traces.formats.recordings.lowering import lower
from dagreplay.traces.reading import Reading
from graphcore.errors import InputError
from graphcore.graph import Endpoint, Graph
from graphcore.wording import counted
from live.protocols import PROTOCOLS


@attrs.frozen(kw_only=True)
class ObservedCall:
    """A model call that succeeded."""

    id: str
    start_ns: int
    end_ns: int
    body: Mapping[str, Any]
    """The request, such as `{"model": ..., "messages": [...], "tools": [...]}`."""
    reply: Sequence[Mapping[str, Any]] = ()
    """As the client would append it to its history, such as `[{"role": "assistant", "tool_calls": [...]}]`."""
    endpoint: Endpoint = "chat"
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    reasoning_tokens: int | None = None
    session: str | None = None
    parent_session: str | None = None
    play: str | None = None
    """Calls with one value are one play of that name, and never wait for another's. Without it, the edges decide."""
    file: TraceFile
    line: int


def graph_of_calls(
    files: Sequence[TraceFile], calls: Iterable[ObservedCall], reading: Reading, *, frozen: bool = False
) -> Graph:
    """Infers sessions, edges, lengths and prefix sharing. The calls may come in any order.

    With `frozen`, the bodies are whole requests and a live run sends them. Otherwise it makes up prompts.
    """
    recording = Recording()
    for call in calls:
        recording.agents.add(call.session)
        recording.commits.append(_commit(call, recording))
    details = [commit.details for commit in recording.commits]
    if not frozen and (estimated := sum(not d.prompt_tokens or d.completion_tokens is None for d in details)):
        reading.estimate(
            f"No usage was recorded for {counted(estimated, 'request')}, so lengths are estimated from the text."
        )
    return lower(files, recording, reading, frozen=frozen)


def _commit(call: ObservedCall, recording: Recording) -> Commit:
    try:
        snapshot = Snapshot.split(msgspec.json.encode(call.body), call.endpoint, {})
    except (SnapshotError, UnicodeError, RecursionError) as error:
        cause = error if isinstance(error, SnapshotError) else "is not valid JSON"
        raise InputError(f"{call.file.place(call.line)}: the input of {call.id!r} {cause}. Correct it.") from None
    said = [PROTOCOLS[call.endpoint].item(dict(entry)) for entry in call.reply]
    details = Details(
        "\n".join(item.text for item in said if item.text) if said else None,
        call.start_ns,
        max(call.start_ns, call.end_ns),
        call.prompt_tokens,
        call.completion_tokens,
        proxied=True,
        tool_call_ids=tuple(name for item in said for name in item.call_ids),
        reasoned=bool(call.reasoning_tokens) or any(item.reasoning for item in said),
        reasoning_tokens=call.reasoning_tokens,
    )
    stored, names = recording.history.add(snapshot, details.output), (call.id, call.session, call.parent_session)
    return Commit(*names, stored, None, True, snapshot.described(details), call.file, call.line, call.play)
