"""A recording as its readers deliver it, whether from a journal or a branch log."""

import attrs
from msgspec import Struct

from dagreplay.journal.events import Details
from dagreplay.journal.snapshot import History, StoredCall
from dagreplay.traces.files import TraceFile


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
    play: str | None = None
    """The play that the source puts it in. Edges are inferred only within one."""


@attrs.define
class Recording:
    history: History = attrs.Factory(History)
    commits: list[Commit] = attrs.Factory(list)
    """In the order of the log."""
    abandoned: set[str] = attrs.Factory(set)
    reclaimed: set[str] = attrs.Factory(set)
    agents: set[str | None] = attrs.Factory(set)
    """Each one that any event is about."""
