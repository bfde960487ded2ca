"""Tells a retry from a new call with the same body."""

import time
from collections import OrderedDict, deque
from collections.abc import Hashable

import attrs

_RETRY_WITHIN_S = 120
_CALLS_REMEMBERED, _SAME_CALLS_REMEMBERED = 4096, 256


@attrs.define
class _Attempt:
    branch: str
    number: int | None
    """The client's own count of retries, if it gives one."""
    failed: bool = False
    retried: bool = False
    ended_s: float | None = None


class Attempts:
    """A retry has the body of a call that has just failed, or of the attempt before it by the client's own count."""

    def __init__(self) -> None:
        self._open: dict[str, _Attempt] = {}
        self._by_call: OrderedDict[Hashable, deque[_Attempt]] = OrderedDict()

    def begin(self, branch: str, call: Hashable, number: int | None) -> str | None:
        """Returns the branch that this one retries, if any."""
        now_s, same = time.monotonic(), self._by_call.setdefault(call, deque(maxlen=_SAME_CALLS_REMEMBERED))
        recent = [a for a in same if not a.retried and now_s - (a.ended_s or now_s) < _RETRY_WITHIN_S]
        if number:
            before = [attempt for attempt in recent if attempt.number == number - 1]
            candidates = [attempt for attempt in before if attempt.failed] or before
        else:
            candidates = [attempt for attempt in recent if attempt.failed]
        # A first attempt, by the client's count, may be a sibling of the failed call, whose own retry is still to come.
        if candidates and number != 0:
            candidates[-1].retried = True
        same.append(self._open.setdefault(branch, _Attempt(branch, number)))
        self._by_call.move_to_end(call)
        if len(self._by_call) > _CALLS_REMEMBERED:
            self._by_call.popitem(last=False)
        return candidates[-1].branch if candidates else None

    def end(self, branch: str, *, failed: bool) -> None:
        attempt = self._open.pop(branch)
        attempt.failed, attempt.ended_s = failed, time.monotonic()
