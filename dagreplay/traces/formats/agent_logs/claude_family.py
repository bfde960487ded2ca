"""One Claude Code conversation: its transcript, those that resume it, and those of its subagents."""

from collections import defaultdict
from collections.abc import Container
from contextlib import suppress

import attrs
import msgspec

from dagreplay.traces.chains import Session, Turn, attach, unix_ns
from dagreplay.traces.files import TraceFile
from dagreplay.traces.formats.agent_logs.claude_rows import AgentLink, Message, Row
from dagreplay.traces.formats.agent_logs.log_rows import BadLogError, LogRows
from dagreplay.traces.reading import Pause, RowError
from graphcore.limits import MAX_TOKENS

CHARACTERS_PER_TOKEN = 4
_MAIN = ""
_LOCAL_ERROR_MODEL = "<synthetic>"
_SPAWNING_TOOLS = ("Task", "Agent")
_COMPACTIONS = ("compact_boundary", "microcompact_boundary")
_COMPACTING_AGENT = "acompact"
_NOTICES = ("<task-notification>", "<agent-notification>")
_decode_link = msgspec.json.Decoder(AgentLink).decode


@attrs.define(eq=False)
class Reply:
    """A call, gathered from the rows that its content blocks were logged in."""

    turn: Turn
    agent: str
    previous: "Reply | None"
    characters: int = 0
    is_final: bool = False
    """It has a stop reason. Without one, the logged output is a count from the start of the stream."""

    def estimated_output(self) -> int | None:
        """None where the logged count holds. A final count does, unless it is far too small for the text."""
        estimate = min(MAX_TOKENS, self.characters // CHARACTERS_PER_TOKEN)
        return estimate if estimate > self.turn.output_tokens * (2 if self.is_final else 1) else None


@attrs.define
class _Thread:
    """Where one agent stands, while one file is read."""

    agent: str
    last: Reply | None = None
    input_ns: int | None = None
    pause: Pause | None = None
    compacted: bool = False


@attrs.define
class _ToolUse:
    caller: Reply
    spawns: bool
    answered_ns: int | None = None


class Family:
    def __init__(self, rows: LogRows[Row], in_other_plays: Container[str]) -> None:
        self.replies: dict[str, Reply] = {}
        """By message id, as are `in_other_plays` and `without_usage`."""
        self.without_usage: set[str] = set()
        self._rows, self._in_other_plays = rows, in_other_plays
        self._names: set[str] = set()
        self._last_reply_at: dict[str, Reply | None] = {}
        """By a row's uuid."""
        self._tool_uses: dict[str, _ToolUse] = {}
        self._tools_of_agent: dict[str, dict[str, None]] = defaultdict(dict)
        self._background_agents: set[str] = set()
        self._heard_ns: dict[str, list[int]] = defaultdict(list)

    def read(self, file: TraceFile) -> set[str]:
        """Returns the ids of its sessions, calls and rows, by which other files may refer to it."""
        self._names = set()
        threads: dict[str, _Thread] = {}
        thread_of_row: dict[str | None, _Thread] = {}
        for line, row, text in self._rows.of(file):
            if row.uuid in thread_of_row:  # Logged again, as after a compaction.
                continue
            agent = _MAIN
            if row.is_sidechain or row.agent_id:
                # The first versions keep subagents in the session's file, with no id but their chain of rows.
                above = thread_of_row.get(row.parent_uuid)
                agent = row.agent_id or (above and above.agent) or row.uuid or _MAIN
            if not (thread := threads.get(agent)):
                thread = threads[agent] = _Thread(agent)
            # A fork, such as the call that compacts its parent, goes on from a row of another thread.
            if thread.last is None and (origin := row.parent_uuid or row.parent_last_uuid):
                thread.last = self._last_reply_at.get(origin)
            try:
                self._take(row, text, thread, file, line)
            except RowError as error:
                raise BadLogError(f"{file.place(line)}: {error}") from None
            if row.uuid:
                thread_of_row[row.uuid], self._last_reply_at[row.uuid] = thread, thread.last
        return self._names.union(filter(None, thread_of_row))

    def _take(self, row: Row, text: str, thread: _Thread, file: TraceFile, line: int) -> None:
        kind = row.type
        if kind == "progress":
            if row.data and row.data.agent_id and row.parent_tool_use:
                self._tools_of_agent[row.data.agent_id][row.parent_tool_use] = None
        elif kind == "assistant":
            self._take_reply(row, thread, file, line)
        elif kind == "user":
            self._take_input(row, thread)
            self._listen(row, text, thread)
        elif kind == "attachment":
            self._listen(row, text, thread)
        elif row.subtype in _COMPACTIONS:
            thread.compacted = True

    def _take_reply(self, row: Row, thread: _Thread, file: TraceFile, line: int) -> None:
        message, at_ns = row.message, time_of(row)
        if not (message and message.id):
            raise RowError("an assistant row has no message.id. Restore it, or delete the line.")
        if not (input_tokens := prompt_tokens(message)):
            if message.model != _LOCAL_ERROR_MODEL:
                self.without_usage.add(message.id)
            return
        if message.id in self._in_other_plays:
            return
        if not (reply := self.replies.get(message.id)):
            previous = thread.last
            start_ns = min(at_ns, thread.input_ns or at_ns)
            if previous:  # A tool may answer while the reply that called it is still streaming.
                ready_ns = previous.turn.end_ns if previous.agent == thread.agent else previous.turn.start_ns
                start_ns = max(start_ns, ready_ns)
            turn = Turn(file, line, message.model, start_ns, start_ns, pause=thread.pause, compacted=thread.compacted)
            reply = self.replies[message.id] = Reply(turn, thread.agent, previous)
            thread.last, thread.pause, thread.compacted = reply, None, False
        self._names.update((message.id, row.session_id or message.id))
        turn = reply.turn
        if turn.file is not file:  # A resumed or forked session opens with a copy of its history.
            thread.last, thread.pause, thread.compacted = reply, None, False
            return
        usage = message.usage
        assert usage is not None
        turn.end_ns = max(turn.end_ns, at_ns)
        turn.input_tokens = max(turn.input_tokens, input_tokens)
        turn.cached_tokens = max(turn.cached_tokens, usage.cache_read_input_tokens or 0)
        turn.output_tokens = max(turn.output_tokens, usage.output_tokens or 0)
        reply.is_final = reply.is_final or bool(message.stop_reason)
        for block in [message.content] if isinstance(message.content, str) else message.content:
            if isinstance(block, str):
                reply.characters += len(block)
                continue
            reply.characters += len(block.text) + len(block.thinking)
            if block.input is not None:
                reply.characters += len(msgspec.json.format(msgspec.json.encode(block.input), indent=0).decode())
                self._tool_uses[block.id] = _ToolUse(reply, block.name in _SPAWNING_TOOLS)

    def _take_input(self, row: Row, thread: _Thread) -> None:
        at_ns = time_of(row)
        thread.input_ns = max(at_ns, thread.input_ns or 0)
        content = row.message.content if row.message else ""
        blocks = () if isinstance(content, str) else content
        answered = [block.tool_use_id for block in blocks if not isinstance(block, str) and block.tool_use_id]
        if row.is_compact_summary:
            thread.compacted = True
        elif answered or (isinstance(content, str) and content.startswith(_NOTICES)):
            thread.pause = thread.pause or "tool"
        elif not row.is_meta:
            thread.pause = "think"
        link = AgentLink()
        if answered and b'"agentId"' in bytes(row.tool_use_result):
            with suppress(msgspec.DecodeError, RecursionError):  # Other tools' results have any shape.
                link = _decode_link(row.tool_use_result)
        if link.agent_id:
            self._tools_of_agent[link.agent_id][answered[0]] = None
        if link.agent_id and link.status == "async_launched":
            self._background_agents.add(link.agent_id)
            return
        for tool_use_id in answered:
            if (tool_use := self._tool_uses.get(tool_use_id)) and tool_use.caller.agent == thread.agent:
                tool_use.answered_ns = at_ns

    def _listen(self, row: Row, text: str, thread: _Thread) -> None:
        """A background agent's result comes in a later row that names it, in a form that varies by version."""
        for agent in self._background_agents:
            if agent != thread.agent and row.timestamp and f">{agent}<" in text:
                self._heard_ns[agent].append(at_ns := time_of(row))
                thread.input_ns = max(at_ns, thread.input_ns or 0)

    def absent_agents(self) -> int:
        """How many subagents are named, but have no call in the files."""
        return len(self._tools_of_agent.keys() - {reply.agent for reply in self.replies.values()})

    def sessions(self) -> list[Session]:
        """Linked to one another, with the main one first."""
        sessions: list[tuple[Reply, Session]] = []
        session_of: dict[Turn, Session] = {}
        for reply in sorted(self.replies.values(), key=lambda reply: reply.turn.start_ns):
            turn, previous = reply.turn, reply.previous
            session = session_of.get(previous.turn) if previous and previous.agent == reply.agent else None
            if not (session and previous and session[-1] is previous.turn):
                sessions.append((reply, session := []))
                turn.history = turn.spawned_by = previous.turn if previous else None
            session.append(turn)
            session_of[turn] = session
        sessions.sort(key=lambda entry: entry[0].agent != _MAIN)
        mains = [session for first, session in sessions if first.agent == _MAIN]
        spawners = [tool_use for tool_use in self._tool_uses.values() if tool_use.spawns]
        for first, child in sessions[len(mains) :]:
            tool_uses = self._tool_uses_behind(first, child, spawners)
            if tool_uses and tool_uses[0].caller.turn.start_ns <= child[0].start_ns:
                child[0].spawned_by = tool_uses[0].caller.turn
            parent = session_of[child[0].spawned_by] if child[0].spawned_by else mains[0] if mains else []
            heard_ns = [*self._heard_ns[first.agent], *(use.answered_ns for use in tool_uses if use.answered_ns)]
            if first.agent.startswith(_COMPACTING_AGENT):
                heard_ns.append(child[-1].end_ns)
            if parent is not child:
                attach(child, parent, sorted(heard_ns))
        for reply in self.replies.values():
            reply.previous = None
        return [session for _, session in sessions]

    def _tool_uses_behind(self, first: Reply, child: Session, spawners: list[_ToolUse]) -> list[_ToolUse]:
        """Those that name the child. Older versions name none, so there it is the one that was open around it."""
        named = [use for name in self._tools_of_agent.get(first.agent, ()) if (use := self._tool_uses.get(name))]
        if named or first.previous:
            return named
        around = [
            use
            for use in spawners
            if use.caller.turn.start_ns <= child[0].start_ns and child[-1].start_ns < (use.answered_ns or 0)
        ]
        return sorted(around, key=lambda use: use.answered_ns or 0)[:1]


def time_of(row: Row) -> int:
    if row.timestamp is None:
        raise RowError(f"this {row.type} row has no 'timestamp'. Restore it, or delete the line.")
    return unix_ns(row.timestamp)


def prompt_tokens(message: Message) -> int:
    """0 for a message that no server answered."""
    if not (usage := message.usage) or message.model == _LOCAL_ERROR_MODEL:
        return 0
    total = (usage.input_tokens or 0) + (usage.cache_creation_input_tokens or 0) + (usage.cache_read_input_tokens or 0)
    if total > MAX_TOKENS:
        raise RowError(f"the prompt is over {MAX_TOKENS:,} tokens. Check the usage.")
    return total
