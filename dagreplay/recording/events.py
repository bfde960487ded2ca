"""A recording as its readers deliver it, whether from a journal or a branch log."""

from typing import Annotated

import attrs
from msgspec import Meta, Struct

from dagreplay.recording.snapshot import History, StoredCall
from dagreplay.traces.files import TraceFile
from dagreplay.traces.schema import Name, Tokens
from graphcore.graph import Relation, Trigger
from graphcore.limits import MAX_TIME_NS

Nanoseconds = Annotated[int, Meta(ge=0, le=MAX_TIME_NS)]


class Wait(Struct, gc=False, omit_defaults=True):
    branch: Name
    relation: Relation = "join"
    trigger: Trigger = "completion"
    delay_ns: Nanoseconds | None = None


class Details(Struct, gc=False, omit_defaults=True):
    """All that is optional about a call. A journal stores it as JSON."""

    output: str | None = None
    started_ns: Nanoseconds | None = None
    ended_ns: Nanoseconds | None = None
    prompt_tokens: Tokens | None = None
    completion_tokens: Tokens | None = None
    after: tuple[Wait, ...] = ()
    proxied: bool = False
    """The proxy saw this call, so its outcome follows in the log and its edges are not declared."""
    failure: str | None = None
    retry_of: str | None = None


class Commit(Struct, gc=False):
    branch: str
    agent: str | None
    parent: str | None
    call: StoredCall | None
    defect: str | None
    """What is wrong with the snapshot, if there is no `call`."""
    verified: bool
    details: Details
    file: TraceFile
    line: int


@attrs.define
class Recording:
    history: History = attrs.Factory(History)
    commits: list[Commit] = attrs.Factory(list)
    """In the order of the log."""
    abandoned: set[str] = attrs.Factory(set)
    reclaimed: set[str] = attrs.Factory(set)
    agents: set[str | None] = attrs.Factory(set)
    """Each one that any event is about."""
