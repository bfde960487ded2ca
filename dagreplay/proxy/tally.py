"""What the proxy tells its user: each call that it records, each path that it does not, and the totals."""

import time
from collections import Counter

import attrs

from dagreplay.journal.events import Details
from dagreplay.support.basics import log
from dagreplay.support.display import format_ns
from graphcore.wording import counted
from live.protocols import TOKEN_COUNTING_PATHS

_LINES_BEFORE_THINNING = 100
_THINNED_LINE_EVERY_S = 2
_PATHS_NAMED = 20
_OTHER_PATHS = "other paths"


@attrs.define
class RecordingCounts:
    recorded: Counter[str] = attrs.Factory(Counter)
    """By protocol. It includes the calls that the agent stopped reading, and the unreplayable ones."""
    stopped: int = 0
    unreplayable: int = 0
    failed: int = 0
    unrecorded: Counter[str] = attrs.Factory(Counter)
    """POSTs that were passed on, by path."""
    websockets_refused: int = 0


class Tally:
    def __init__(self) -> None:
        self.counts = RecordingCounts()
        self._lines = self._unshown = 0
        self._next_line_s = 0.0

    def concluded(self, branch: str, session: str | None, details: Details) -> None:
        counts = self.counts
        if details.failure:
            counts.failed += 1
            if self._has_room():
                log.warning(f"Call {branch} failed and will not be replayed: {details.failure}.")
            return
        counts.recorded[details.endpoint or "chat"] += 1
        counts.stopped += details.stopped
        counts.unreplayable += bool(details.lacks)
        if details.lacks and counts.unreplayable == 1:
            log.warning(f"Call {branch} cannot be replayed: its input goes on from {details.lacks}.")
        if self._has_room():
            tokens = [
                f"{n:,} tokens {way}"
                for n, way in ((details.prompt_tokens, "in"), (details.completion_tokens, "out"))
                if n
            ]
            facts = [f"{details.endpoint}", *tokens, format_ns((details.ended_ns or 0) - (details.started_ns or 0))]
            facts += [f"session {session}"] * bool(session) + ["the agent stopped reading"] * details.stopped
            log.info(
                f"Recorded {branch}: {', '.join(facts)}." + (f" ({self._unshown:,} more)" if self._unshown else "")
            )
            self._unshown = 0

    def passed(self, path: str, cause: str) -> None:
        unrecorded = self.counts.unrecorded
        if path.endswith(TOKEN_COUNTING_PATHS):
            return
        name = path if path in unrecorded or len(unrecorded) < _PATHS_NAMED else _OTHER_PATHS
        unrecorded[name] += 1
        if unrecorded[name] == 1:
            log.warning(f"POST {path} passes unrecorded: {cause}.")

    def refused_websocket(self, path: str) -> None:
        self.counts.websockets_refused += 1
        if self.counts.websockets_refused == 1:
            log.warning(
                f"Refused a WebSocket to {path}, which cannot be recorded. The client should fall back to HTTP."
            )

    def sum_up(self, journal: str) -> None:
        counts = self.counts
        kinds = [f"{count:,} {name}" for name, count in counts.recorded.most_common()]
        others = {
            "stopped early by the agent": counts.stopped,
            "unreplayable": counts.unreplayable,
            "failed": counts.failed,
            "refused as a WebSocket": counts.websockets_refused,
        }
        summary = f"Recorded {counted(counts.recorded.total(), 'call')} in {journal}"
        summary += f" ({', '.join(kinds)})" * bool(kinds) + "".join(
            f"; {n:,} {what}" for what, n in others.items() if n
        )
        if counts.recorded:
            log.info(f"{summary}.")
        else:
            log.warning(f"{summary}. Check that the agent's base URL is this proxy's.")
        if counts.unrecorded:
            listed = ", ".join(f"{count:,} to {path}" for path, count in counts.unrecorded.most_common())
            log.warning(f"Passed {counted(counts.unrecorded.total(), 'call')} unrecorded: {listed}.")

    def _has_room(self) -> bool:
        """Under load, a line for every call would flood a terminal, or fill a pipe that nobody reads."""
        now_s = time.monotonic()
        if self._lines >= _LINES_BEFORE_THINNING and now_s < self._next_line_s:
            self._unshown += 1
            return False
        self._lines, self._next_line_s = self._lines + 1, now_s + _THINNED_LINE_EVERY_S
        return True
