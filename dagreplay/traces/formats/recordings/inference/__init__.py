"""The sessions and edges of calls that were only watched, from their headers and from the data that they carry.

The rule is that a call depends on the replies that its new input quotes. Each step works on all calls:

1. `continuations`: whose history does a call go on with? That is its *source*.
2. `origins`: which reply does a call with no source quote? That is its *origin*.
3. `sessions`: which of a call's followers continues its session? The others are children.
4. `joins`: which later calls take a child's answer, or any other reply?
5. `barriers`: which calls waited for one that they do not quote?

An edge always leads from a call that started earlier, so there is no cycle.
"""

from collections.abc import Callable, Sequence

from dagreplay.traces.formats.recordings.commits import Commit
from dagreplay.traces.formats.recordings.contents import Contents
from dagreplay.traces.formats.recordings.inference.barriers import add_barriers
from dagreplay.traces.formats.recordings.inference.calls import Call, successful_attempts
from dagreplay.traces.formats.recordings.inference.continuations import find_sources
from dagreplay.traces.formats.recordings.inference.joins import add_joins
from dagreplay.traces.formats.recordings.inference.origins import find_origins
from dagreplay.traces.formats.recordings.inference.quotes import Replies
from dagreplay.traces.formats.recordings.inference.sessions import choose_heirs, link_sessions
from graphcore.wording import counted


def linked_calls(commits: Sequence[Commit], contents: Contents, note: Callable[[str], None]) -> list[Call]:
    """The calls that succeeded, in order of start, each with its session and its edges."""
    calls = successful_attempts(commits, contents, note)
    by_play: dict[str | None, list[Call]] = {}
    for call in calls:
        by_play.setdefault(call.commit.play, []).append(call)
    orphans = []
    for members in by_play.values():
        replies = Replies(members)
        find_sources(members, replies.issuers)
        choose_heirs(members)
        find_origins(members, replies)
        choose_heirs(members)  # Again, since a call may be continued by one that only quotes it.
        sessions = link_sessions(members)
        add_joins(members, sessions, replies)
        add_barriers(members, sessions)
        orphans += [turns[0].session for turns in sessions.values() if turns[0].is_orphan]
    for call in calls:  # The garbage collector does not see calls, so their cycles would never be freed.
        call.heir = call.last = None
    if orphans:
        note(
            f"The parent of {counted(len(orphans), 'session')} is absent or starts later, first {orphans[0]!r}. "
            f"Each runs as a root."
        )
    return calls
