"""`show`: a recording's tree of sessions, or one call's input and reply."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, overload

import attrs

from dagreplay.journal.replies import raw_reply
from dagreplay.journal.snapshot import CallSettings
from dagreplay.journal.store import opened_to_read
from dagreplay.support.basics import PathLike, log
from dagreplay.support.collector import collector_paused
from dagreplay.support.display import Displayable, Table, format_duration
from dagreplay.traces.detection import BRANCH_LOG, JOURNAL, detect
from dagreplay.traces.files import TraceFile
from dagreplay.traces.formats.recordings import branch_log, journal_reader
from dagreplay.traces.formats.recordings.commits import Commit, Recording
from dagreplay.traces.formats.recordings.lowering import lower
from dagreplay.traces.reading import Reading
from graphcore.errors import InputError
from graphcore.graph import Endpoint, Play, Relation, Request
from graphcore.units import NS_PER_S
from graphcore.wording import counted
from live.json_text import decode_readable
from live.protocols import PROTOCOLS
from live.protocols.items import objects_in, text_of

_CALLS_SHOWN = 300
_DEEPEST_INDENT = 8
_REPLY_CHARS = 48


@attrs.frozen(kw_only=True)
class CallSummary:
    id: str
    play: str | None
    """None for a call that is not replayed."""
    session: str | None
    depth: int
    """0 in a root session, 1 in its children, and so on."""
    waits_for: dict[str, Relation]
    status: str
    """`ok`, `stopped` by the agent, `abandoned`, `retried`, `unfinished`, or why it failed or is unreplayable."""
    endpoint: Endpoint | None
    model: str | None
    start_s: float | None
    """From the recording's first call."""
    duration_s: float | None
    prompt_tokens: int | None
    """As the server counted them, if it did."""
    completion_tokens: int | None
    output: str | None


@attrs.frozen(repr=False)
class SessionTree(Displayable):
    calls: list[CallSummary]
    """Play by play. A child's calls come straight after the call that spawned it."""
    left_out: list[CallSummary]
    """The calls that are not replayed."""

    def to_dict(self) -> dict[str, Any]:
        return attrs.asdict(self)

    def tables(self) -> list[Table]:
        plays: dict[str | None, list[CallSummary]] = {}
        for call in self.calls:
            plays.setdefault(call.play, []).append(call)
        room, tables = _CALLS_SHOWN, []
        for name, calls in plays.items():
            if room > 0:
                sessions = counted(len({call.session for call in calls}), "session")
                tables.append(_play_table(f"Play {name}: {counted(len(calls), 'call')} in {sessions}", calls[:room]))
            room -= len(calls)
        if self.left_out:
            rows = [(call.id, format_duration(call.start_s), call.status) for call in self.left_out[:_CALLS_SHOWN]]
            tables.append(Table(title=f"Not replayed: {counted(len(self.left_out), 'call')}", rows=rows))
        if room < 0:
            total = f"{counted(len(self.calls), 'call')} in {counted(len(plays), 'play')}"
            tables.append(Table(notes=[f"Of {total}, the first {_CALLS_SHOWN} are shown. Name a play, or use --json."]))
        return tables


def _play_table(title: str, calls: list[CallSummary]) -> Table:
    rows, seen = [], set()
    for call in calls:
        indent = "  " * min(call.depth, _DEEPEST_INDENT)
        if call.session not in seen and call.session != call.play:
            name = str(call.session).removeprefix(f"{call.play}/")
            rows.append((f"{indent}{name}:", *[""] * 6))
        seen.add(call.session)
        joins = ", ".join(name for name, relation in call.waits_for.items() if relation not in ("sequence", "spawn"))
        reply = " ".join((call.output or "")[: 4 * _REPLY_CHARS].split())
        reply = reply if call.status == "ok" else f"({call.status.partition(':')[0]}) {reply}"
        times = format_duration(call.start_s), format_duration(call.duration_s)
        tokens = (_count(call.prompt_tokens), _count(call.completion_tokens))
        rows.append(
            (indent + call.id, *times, *tokens, joins, reply[:_REPLY_CHARS] + "..." * (len(reply) > _REPLY_CHARS))
        )
    header = ("call", "start", "took", "in", "out", "also waits for", "reply")
    return Table(title=title, header=header, rows=rows, optional=("in", "out", "start"))


def _count(tokens: int | None) -> str:
    return "-" if tokens is None else f"{tokens:,}"


@attrs.frozen(repr=False)
class CallContent(Displayable):
    summary: CallSummary
    input: dict[str, Any] | None
    """The frozen request body. None if it is missing or corrupt."""
    headers: Mapping[str, str]
    raw_reply: bytes | None
    """The body of the reply as it came, a stream or JSON, if it was kept."""

    @property
    def output(self) -> str | None:
        """The reply's text, then a line for each tool call."""
        return self.summary.output

    def to_dict(self) -> dict[str, Any]:
        raw = None if self.raw_reply is None else self.raw_reply.decode(errors="replace")
        body = self.input and _readable(self.input)
        return {**attrs.asdict(self.summary), "headers": self.headers, "input": body, "raw_reply": raw}

    def tables(self) -> list[Table]:
        call = self.summary
        facts = {
            "status": call.status,
            "play": call.play,
            "session": call.session,
            "waits for": ", ".join(f"{name} ({relation})" for name, relation in call.waits_for.items()),
            "endpoint": call.endpoint,
            **self.headers,
            "time": call.duration_s and f"{format_duration(call.duration_s)}, from {format_duration(call.start_s)}",
            "tokens": call.prompt_tokens and f"{call.prompt_tokens:,} in, {_count(call.completion_tokens)} out",
        }
        return [
            Table(title=f"Call {call.id}", rows=[(name, str(value)) for name, value in facts.items() if value]),
            *self._input_tables(),
            Table(title="Reply", notes=["None was recorded." if call.output is None else call.output]),
        ]

    def _input_tables(self) -> Iterator[Table]:
        if self.input is None or self.summary.endpoint is None:
            return
        protocol, settings = PROTOCOLS[self.summary.endpoint], _readable(self.input)
        history = settings.pop(protocol.history_key, None) or []
        system = [text_of(settings.pop(key, None)) for key in protocol.preamble_keys if key != "tools"]
        if tools := objects_in(settings.pop("tools", None)):
            named = [(objects_in([tool.get("function")]) or [tool])[0] for tool in tools]
            settings["tools"] = ", ".join(str(tool.get("name") or tool.get("type")) for tool in named)
        rows = [(key, v if isinstance(v, str) else json.dumps(v, ensure_ascii=False)) for key, v in settings.items()]
        yield Table(title="Input", rows=rows)
        yield from (Table(title="system", notes=[text]) for text in system if text)
        if protocol.name == "completions":
            yield Table(title="prompt", notes=[str(history)])
            return
        for item in map(protocol.item, history if isinstance(history, list) else [history]):
            yield Table(title=item.role, notes=["[reasoning]"] * bool(item.reasoning) + [item.text] * bool(item.text))


def _readable(body: dict[str, Any]) -> dict[str, Any]:
    """A copy that can be written as UTF-8."""
    return decode_readable(json.dumps(body).encode(), dict[str, Any])


@overload
def show(journal: PathLike) -> SessionTree: ...
@overload
def show(journal: PathLike, id: str | None) -> SessionTree | CallContent: ...
def show(journal: PathLike, id: str | None = None) -> SessionTree | CallContent:
    """The tree of sessions in a journal or a branch log. With the id of a call, that call's input and reply.

    The number that a call's id ends in will do. The id of a play or a session gives that part of the tree.
    """
    file, reading = TraceFile(str(journal), Path(journal).expanduser()), Reading()
    if (kind := detect(file)) not in (JOURNAL, BRANCH_LOG):
        raise InputError(f"{file.name}: is a {kind.name} trace, which has no recorded text. Use dagreplay inspect.")
    with collector_paused():
        recording = (
            journal_reader.read_recording(file) if kind is JOURNAL else branch_log.read_recording([file], reading)
        )
        tree = _tree(file, recording, reading)
    for note in reading.notes.values():
        log.warning(note)
    if id is None:
        return tree
    everything, name = [*tree.calls, *tree.left_out], str(id)
    found = [call for call in everything if call.id == name]
    if not found and (part := [c for c in tree.calls if c.play == name] or _under(tree.calls, name)):
        return SessionTree(part, [])
    found = found or [call for call in everything if call.id.endswith(f"-{name}")]
    if len(found) != 1:
        cause = f"{len(found)} calls end in {name!r}, such as {found[0].id!r}" if found else f"has no {name!r}"
        raise InputError(f"{file.name}: {cause}. Without an id, show lists them.")
    return _content(file, next(c for c in recording.commits if c.branch == found[0].id), found[0], kind is JOURNAL)


def _under(calls: list[CallSummary], session: str) -> list[CallSummary]:
    """A session's calls, with its children's."""
    part: list[CallSummary] = []
    for call in calls:
        if part and call.session != session and call.depth <= part[0].depth:
            break
        if part or call.session == session:
            part.append(call)
    return part


def _content(file: TraceFile, commit: Commit, summary: CallSummary, is_journal: bool) -> CallContent:
    reply = None
    if is_journal:
        with opened_to_read(file.path, file.name) as (database, version):
            reply = raw_reply(database, commit.branch) if version > 1 else None
    body = json.loads(commit.call.body().decode(errors="replace")) if commit.call else None
    return CallContent(summary, body, commit.details.headers or {}, reply.body if reply else None)


def _tree(file: TraceFile, recording: Recording, reading: Reading) -> SessionTree:
    commits = {commit.branch: commit for commit in recording.commits}
    if not commits:
        raise InputError(f"{file.name}: holds no call yet. Check that the agent's base URL is the proxy's.")
    first_ns = min((c.details.started_ns for c in commits.values() if c.details.started_ns is not None), default=0)
    retried = {commit.details.retry_of for commit in commits.values()}

    def reason_to_leave_out(commit: Commit) -> str | None:
        details = commit.details
        if commit.branch in recording.abandoned:
            return "abandoned"
        if details.failure:
            return f"failed: {details.failure}"
        return (
            "retried"
            if commit.branch in retried
            else "unfinished"
            if details.proxied and not details.ended_ns
            else None
        )

    def summary(commit: Commit, request: Request | None = None, play: str | None = None, depth: int = 0) -> CallSummary:
        details, call = commit.details, commit.call
        defect = f"its snapshot {commit.defect}" if commit.defect else details.lacks and f"it needs {details.lacks}"
        status = f"unreplayable: {defect}" if defect else "stopped" if details.stopped else "ok"
        started_ns, ended_ns = details.started_ns, details.ended_ns
        return CallSummary(
            id=commit.branch,
            play=play,
            session=request.session_id if request else commit.agent,
            depth=depth,
            waits_for={edge.parent: edge.relation for edge in request.edges} if request else {},
            status=reason_to_leave_out(commit) or status,
            endpoint=call.endpoint if call else None,
            model=request.model if request else CallSettings.of(call.envelope, call.endpoint).model if call else None,
            start_s=None if started_ns is None else (started_ns - first_ns) / NS_PER_S,
            duration_s=None if started_ns is None or ended_ns is None else (ended_ns - started_ns) / NS_PER_S,
            prompt_tokens=details.prompt_tokens,
            completion_tokens=details.completion_tokens,
            output=details.output,
        )

    left_out = [summary(commit) for commit in commits.values() if reason_to_leave_out(commit)]
    plays = lower([file], recording, reading).plays if len(left_out) < len(commits) else ()
    return SessionTree(
        [summary(commits[r.id], r, play.id, depth) for play in plays for r, depth in _depth_first(play)], left_out
    )


def _depth_first(play: Play) -> Iterator[tuple[Request, int]]:
    sessions: dict[str, list[Request]] = {}
    for request in play.requests:
        sessions.setdefault(request.session_id, []).append(request)
    spawned: dict[str | None, list[str]] = {}
    for name, turns in sessions.items():
        spawned.setdefault(next((e.parent for e in turns[0].edges if e.relation == "spawn"), None), []).append(name)
    for root in [*spawned.get(None, []), *sessions]:  # The rest, in case hand-written sessions spawn each other.
        pending = [(request, 0) for request in reversed(sessions.get(root, []))]
        sessions[root] = []
        while pending:
            request, depth = pending.pop()
            yield request, depth
            for child in reversed(spawned.get(request.id, [])):
                pending += [(turn, depth + 1) for turn in reversed(sessions[child])]
                sessions[child] = []
