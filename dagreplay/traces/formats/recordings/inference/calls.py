"""A watched call, and what the inference learns about it."""

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Literal

from msgspec import Struct

from dagreplay.traces.formats.recordings.commits import Commit
from dagreplay.traces.formats.recordings.contents import Contents, Node
from graphcore.graph import Edge, Relation
from graphcore.units import NS_PER_MS
from graphcore.wording import counted
from live.outputs import split_output
from live.protocols.items import Item

TRAILING_NS = 250 * NS_PER_MS
"""A client can act on a reply's last event this long before the body ends."""
AT_ONCE_NS = 50 * NS_PER_MS
"""A call that starts this soon after another's end was most likely waiting for it."""
START = attrgetter("start_ns")

OriginKind = Literal["argument", "text", "merge"]
"""A call quotes a tool call's argument, or a reply's text, or the answers of that call's children."""


class Call(Struct, eq=False, gc=False):
    commit: Commit
    start_ns: int
    end_ns: int
    label: str | None
    """The session that its headers name."""
    prompt: Node
    dialogue: Node
    text: str
    """Of its reply."""
    tool_calls: list[tuple[str, str]]
    edges: list[Edge]
    new_items: Sequence[Item] = ()
    """What its source had not seen or said."""
    number: int = 0
    """In order of start."""
    source: "Call | None" = None
    repeats_reply: bool = False
    """Its input has its source's reply."""
    origin: "Call | None" = None
    origin_kind: OriginKind | None = None
    also_quotes: Sequence["Call"] = ()
    heir: "Call | None" = None
    """The follower that continues its conversation."""
    last: "Call | None" = None
    """Where its heirs end, if it has any."""
    session: str = ""
    spawner: "Call | None" = None
    """Of a child session's first call."""
    is_orphan: bool = False

    @property
    def anchor(self) -> "Call | None":
        """The call that it follows."""
        return self.origin or self.source

    @property
    def is_side_call(self) -> bool:
        return self.commit.details.side_call

    @property
    def tools(self) -> Item | None:
        node = self.prompt.preamble or self.prompt
        while node.depth > 1 and node.parent:
            node = node.parent
        return node.item if node.item.role == "tools" else None

    @property
    def agent_kind(self) -> object:
        """What tells one agent from another. Tools say more than a system prompt, which may hold a clock."""
        return self.tools or self.prompt.preamble

    def follow(self, earlier: "Call", relation: Relation, *, inferred: bool = True) -> None:
        delay_ns = max(0, self.start_ns - earlier.end_ns)
        self.edges.append(Edge(earlier.commit.branch, "completion", delay_ns, relation, inferred))

    def start_beside(self, earlier: "Call", *, inferred: bool = True) -> None:
        self.edges.append(Edge(earlier.commit.branch, "dispatch", self.start_ns - earlier.start_ns, "spawn", inferred))

    def could_use(self, earlier: "Call") -> bool:
        return earlier.number < self.number and earlier.end_ns <= self.start_ns + TRAILING_NS

    def __repr__(self) -> str:
        return f"<Call {self.commit.branch}>"


def successful_attempts(commits: Sequence[Commit], contents: Contents, note: Callable[[str], None]) -> list[Call]:
    """In order of start. A retry starts when its first attempt did, since the agent was ready by then."""
    retried = {commit.details.retry_of for commit in commits}
    first_start_ns: dict[str | None, int] = {}
    last_in_session: dict[str | None, str] = {}
    kept = []
    for commit in commits:
        details = commit.details
        overtaken = commit.agent and last_in_session.get(commit.agent) != details.retry_of
        start_ns = first_start_ns.get(None if overtaken else details.retry_of, details.started_ns or 0)
        first_start_ns[commit.branch], last_in_session[commit.agent] = start_ns, commit.branch
        if details.ended_ns is not None and not details.failure and commit.branch not in retried:
            prompt, (text, tool_calls) = contents.prompt(commit.call), split_output(details.output or "")
            dialogue = contents.dialogue(prompt)
            kept.append(Call(commit, start_ns, details.ended_ns, commit.agent, prompt, dialogue, text, tool_calls, []))
    if len(kept) < len(commits):
        causes = dict.fromkeys(commit.details.failure for commit in commits if commit.details.failure)
        note(
            f"{counted(len(commits) - len(kept), 'recorded call')} failed or never ended, and will not be replayed; "
            f"the client retried {len(retried - {None})} of them. The causes: {', '.join(causes) or 'unknown'}."
        )
    kept.sort(key=attrgetter("start_ns", "end_ns"))
    for number, call in enumerate(kept):
        call.number = number
    return kept
