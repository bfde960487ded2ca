"""The deadline engine: it hears what happened and says what is due.

Every transition of a request is in this file:

    waiting --its last anchor is heard--> scheduled --take()--> released --ended()--> over

A request that is waiting or scheduled is also over once its play stops or the run is cut off. A
released request belongs to the driver, which asks `may_send`, stamps the record and hands it back.
Each request reaches the sink once, when it is over. A play opens when its lead is released and
closes when all of its requests are over, so memory follows the plays in progress.

Notices may come late, twice or out of order. Deadlines use only the times inside them.
"""

from collections.abc import Callable, Iterator
from heapq import heappop, heappush

from msgspec import Struct

from graphcore.admission import Admission, Drained, PlaySource
from graphcore.deadline import Anchors, deadline
from graphcore.errors import NoticeError, StalledError
from graphcore.graph import Graph, Play, Request
from graphcore.options import CutOff, Ending, OnError
from graphcore.record import FAILURES, Gate, Record, Status, new_record

RecordSink = Callable[[int, Record], None]
"""Takes a request's index and its final record."""

_UNHEARD = 0  # Both clocks start above zero.


class Release(Struct, frozen=True, gc=False):
    """A request that is due, with the record that the driver is to fill in."""

    index: int
    request: Request
    record: Record


class _OpenPlay(Struct, gc=False):
    play: Play
    number: int
    slots: "dict[str, _Slot]"
    lead: Request
    lane: int | None
    unfinished: int
    latest_end_ns: int = 0
    latest_request_id: str = ""
    stopped_because: str | None = None
    retry_after_ns: int | None = None


class _Slot(Anchors, gc=False):
    index: int
    request: Request
    owner: _OpenPlay
    unheard_anchors: int
    after_dispatch: "list[_Slot] | None" = None
    after_completion: "list[_Slot] | None" = None
    record: Record | None = None  # Held from release until it is over.
    released: bool = False
    over: bool = False


class Engine:
    def __init__(
        self,
        graph: Graph,
        plays: PlaySource,
        sink: RecordSink,
        on_error: OnError = "stop-play",
        stamp_progress: Callable[[], None] = lambda: None,
    ) -> None:
        """`stamp_progress` is called before a cut-off, for the driver to bring the records in flight up to date."""
        self._stamp_progress = stamp_progress
        self._rejected_notices = 0
        self._cut_off: CutOff | None = None
        self._graph = graph
        self._plays = plays
        self._sink = sink
        self._on_error = on_error
        self._open_plays: dict[int, _OpenPlay] = {}
        self._closed = bytearray(len(graph.plays))
        self._in_flight: dict[str, _Slot] = {}
        self.unclosed_plays = 0
        # The index breaks ties, which gives play order and then row order.
        self._schedule: list[tuple[int, int, Gate, str | None, _Slot | Admission]] = []
        for admission in plays.opening():
            self.admit(admission)

    def ending(self) -> Ending:
        return Ending(self._cut_off, self._rejected_notices)

    def admit(self, admission: Admission) -> None:
        number = admission.play_number
        index = self._graph.first_index[number] + self._graph.plays[number].lead_row
        self.unclosed_plays += 1
        heappush(self._schedule, (admission.due_ns, index, admission.gate, admission.gated_by, admission))

    def next_due_ns(self) -> int | None:
        """The earliest known deadline, or None while all that is left waits for a notice."""
        schedule = self._schedule
        while schedule:
            head = schedule[0]
            if not (type(head[4]) is _Slot and head[4].over):
                return head[0]
            heappop(schedule)
        if self.unclosed_plays and not self._in_flight:
            stuck = next(slot.request.id for slot in self._unfinished())
            raise StalledError(f"Request {stuck!r} can never start: nothing is in flight and nothing is due.")
        return None

    def due_by(self, until_ns: int) -> Iterator[int]:
        """The indexes of the requests whose deadlines are known and no later than this, in no order."""
        schedule, positions = self._schedule, [0]
        for position in positions:  # A heap entry is never earlier than its parent, so late branches are skipped.
            if position < len(schedule) and schedule[position][0] <= until_ns:
                positions += (2 * position + 1, 2 * position + 2)
                yield schedule[position][1]

    def take(self, now_ns: int) -> Release | None:
        """The next request that is due. Only one, since its dispatch may release a request that must go first."""
        schedule = self._schedule
        while schedule and schedule[0][0] <= now_ns:
            due_ns, index, gate, gated_by, entry = heappop(schedule)
            slot = entry if isinstance(entry, _Slot) else self._open(entry)
            if slot.over:
                continue
            request = slot.request
            record = slot.record = new_record(request, slot.owner.play.id, slot.owner.lane)
            record.due_perf_ns, record.gate, record.gated_by = due_ns, gate, gated_by
            slot.released = True
            self._in_flight[request.id] = slot
            if request.frozen is None or request.frozen.unreplayable is None:
                return Release(index, request, record)
            record.status, record.error, record.end_perf_ns = "unreplayable", request.frozen.unreplayable, due_ns
            self.ended(record, now_ns)
        return None

    def may_send(self, request_id: str) -> bool:
        """Whether a released request is still wanted. If not, it is over and the driver forgets it."""
        slot = self._in_flight.get(request_id)
        if slot is None:
            return False
        if slot.owner.stopped_because is None:
            return True
        self._give_up(slot, "skipped", slot.owner.stopped_because)
        self._close_if_drained(slot.owner)
        return False

    def dependants(self, request_id: str) -> list[int]:
        """The indexes of the requests that wait for this one, so that a driver can build their bodies ahead."""
        slot = self._in_flight[request_id]
        on_dispatch = slot.after_dispatch or []
        if slot.request is slot.owner.lead:  # The whole play waits for it; keep those that wait for no other.
            on_dispatch = [other for other in on_dispatch if all(e.parent == request_id for e in other.request.edges)]
        return [other.index for other in (*on_dispatch, *(slot.after_completion or ()))]

    def dispatched(self, request_id: str, at_ns: int) -> None:
        slot = self._in_flight.get(request_id)
        if slot is None:
            self._hear_stray(request_id)
        elif slot.dispatch_ns == _UNHEARD:
            self._hear_dispatch(slot, at_ns)

    def ended(self, record: Record, now_ns: int) -> None:
        """Notice of a completion or a failure. The record carries both of the request's times."""
        slot = self._in_flight.get(record.request_id)
        if slot is None:
            self._hear_stray(record.request_id)
            return
        start_ns, end_ns = slot.dispatch_ns or record.start_perf_ns, record.end_perf_ns
        if end_ns is None or (start_ns is None and record.status == "ok"):
            raise NoticeError(f"Request {record.request_id!r} is said to have ended, but lacks a start or an end.")
        if start_ns is not None and end_ns < start_ns:
            raise NoticeError(f"Request {record.request_id!r} ends {start_ns - end_ns} ns before it starts.")
        record.start_perf_ns = start_ns
        owner = slot.owner
        if end_ns > owner.latest_end_ns:
            owner.latest_end_ns, owner.latest_request_id = end_ns, record.request_id
        if record.retry_after_ns is not None:
            owner.retry_after_ns = max(record.retry_after_ns, owner.retry_after_ns or 0)
        self._finish(slot, record)
        if record.status in FAILURES and self._on_error != "continue":
            if self._on_error == "abort":
                self.cut_off(now_ns, f"request {record.request_id} failed")
                return
            self._stop(owner, f"request {record.request_id} failed")
        if slot.dispatch_ns == _UNHEARD:
            self._hear_dispatch(slot, start_ns or end_ns)
        slot.completion_ns = end_ns
        if slot.after_completion:
            self._count_down(slot.after_completion)
        self._close_if_drained(owner)

    def cut_off(self, now_ns: int, reason: str, *, planned: bool = False) -> None:
        """Cancel all that is left. The driver then drops what it has in flight."""
        self._cut_off = self._cut_off or CutOff(reason, now_ns, planned)
        self._stamp_progress()
        for slot in self._unfinished():
            record = slot.record
            if record is not None and record.end_perf_ns is not None:
                self._finish(slot, record)  # It ended in time; only the notice is late.
                continue
            if record is not None and (start_ns := slot.dispatch_ns or record.start_perf_ns):
                record.start_perf_ns, record.end_perf_ns = start_ns, max(now_ns, start_ns)
            self._give_up(slot, "cancelled", reason)
        for owner in list(self._open_plays.values()):
            self._close(owner)
        unopened = [entry.play_number for *_, entry in self._schedule if isinstance(entry, Admission)]
        for number in sorted([*unopened, *self._plays.close()]):
            for index, record in unsent_records(self._graph, number, "cancelled", reason):
                self._sink(index, record)
        self._schedule.clear()
        self.unclosed_plays = 0

    def _unfinished(self) -> Iterator[_Slot]:
        return (slot for owner in self._open_plays.values() for slot in owner.slots.values() if not slot.over)

    def _hear_stray(self, request_id: str) -> None:
        """Notice for a request that is not in flight: a harmless repeat, a rejected notice, or an error."""
        index = self._graph.index_of.get(request_id)
        if index is None:
            raise NoticeError(f"Notice for {request_id!r}, which is not a request of this run.")
        number = self._graph.play_number(index)
        if self._closed[number]:
            self._rejected_notices += 1
        elif number not in self._open_plays or not self._open_plays[number].slots[request_id].released:
            raise NoticeError(f"Notice for request {request_id!r}, which was never released.")

    def _open(self, admission: Admission) -> _Slot:
        number = admission.play_number
        play = self._graph.plays[number]
        owner = self._open_plays[number] = _OpenPlay(play, number, {}, play.lead, admission.lane, len(play.requests))
        # Each request waits for its edges and, because of its floor, for the lead's dispatch.
        members = [
            _Slot(_UNHEARD, _UNHEARD, index, request, owner, len(request.edges) + 1)
            for index, request in enumerate(play.requests, self._graph.first_index[number])
        ]
        slots = owner.slots = {slot.request.id: slot for slot in members}
        lead = members.pop(play.lead_row)
        lead.after_dispatch = members.copy()
        for slot in members:
            for edge in slot.request.edges:
                parent = slots[edge.parent]
                if edge.trigger == "completion":
                    dependants = parent.after_completion = parent.after_completion or []
                else:
                    dependants = parent.after_dispatch = parent.after_dispatch or []
                dependants.append(slot)
        return lead

    def _hear_dispatch(self, slot: _Slot, at_ns: int) -> None:
        slot.dispatch_ns = at_ns
        if slot.after_dispatch:
            self._count_down(slot.after_dispatch)

    def _count_down(self, dependants: list[_Slot]) -> None:
        for slot in dependants:
            slot.unheard_anchors -= 1
            assert slot.unheard_anchors >= 0, "each anchor is heard once"
            if not slot.unheard_anchors and not slot.over:
                due_ns, gate, gated_by = deadline(slot.request, slot.owner.lead, slot.owner.slots)
                heappush(self._schedule, (due_ns, slot.index, gate, gated_by, slot))

    def _stop(self, owner: _OpenPlay, reason: str) -> None:
        if owner.stopped_because is not None:
            return
        owner.stopped_because = reason
        for slot in owner.slots.values():
            if not slot.released:
                self._give_up(slot, "skipped", reason)

    def _give_up(self, slot: _Slot, status: Status, reason: str) -> None:
        record = slot.record or new_record(slot.request, slot.owner.play.id, slot.owner.lane)
        record.status, record.error = status, reason
        self._finish(slot, record)

    def _finish(self, slot: _Slot, record: Record) -> None:
        assert not slot.over, "a request reaches the sink once"
        slot.over, slot.record = True, None
        slot.owner.unfinished -= 1
        if slot.released:
            del self._in_flight[slot.request.id]
        self._sink(slot.index, record)

    def _close_if_drained(self, owner: _OpenPlay) -> None:
        if owner.unfinished:
            return
        self._close(owner)
        self.unclosed_plays -= 1
        drained = Drained(owner.lane, owner.latest_end_ns, owner.latest_request_id, owner.retry_after_ns)
        if admission := self._plays.refill(drained):
            self.admit(admission)

    def _close(self, owner: _OpenPlay) -> None:
        """Slots refer to each other and are hidden from the garbage collector, so those references are cut here."""
        assert not owner.unfinished, "a play closes only when it has drained"
        for slot in owner.slots.values():
            slot.after_dispatch = slot.after_completion = None
        owner.slots = {}
        del self._open_plays[owner.number]
        self._closed[owner.number] = True


def unsent_records(graph: Graph, play_number: int, status: Status, reason: str) -> Iterator[tuple[int, Record]]:
    """The records of a play that never started, each after its index."""
    play = graph.plays[play_number]
    for index, request in enumerate(play.requests, graph.first_index[play_number]):
        record = new_record(request, play.id, None)
        record.status, record.error = status, reason
        yield index, record
