"""The deadline engine: it hears what happened and says what is due.

Every transition of a request is in this file:

    waiting --its last anchor is heard--> scheduled --take()--> released --ended()--> over

A request that is waiting or scheduled is also over once its play stops or the run is cut off. A
released request belongs to the driver, which asks `may_send`, stamps the record and hands it back.
Each request reaches the sink once, when it is over. A play opens when its lead is released and
closes when all of its requests are over, so memory follows the plays in progress.

A steady run ends with most of its plays unfinished. Of their unsent requests only the next in line
get a record: those that wait for no other unsent request.

Notices may come late, twice or out of order. Deadlines use only the times inside them.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from heapq import heappop, heappush

from msgspec import Struct

from graphcore.admission import Admission, Drained, PlaySource
from graphcore.copies import Marks, prefix_of, renamed_request, serial_of
from graphcore.deadline import Anchors, deadline
from graphcore.errors import NoticeError, StalledError
from graphcore.graph import Graph, Request
from graphcore.options import CutOff, Ending, OnError
from graphcore.record import FAILURES, Gate, Record, Status, new_record
from graphcore.window import GRACE_PASSED, NEVER_NS, WINDOW_MEASURED, Window

RecordSink = Callable[[int, Record], None]
"""Takes a request's serial and its final record."""

_UNHEARD = 0  # Both clocks start above zero.


class Release(Struct, frozen=True, gc=False):
    """A request that is due, with the record that the driver is to fill in."""

    index: int
    """In the graph, which has its prompt."""
    request: Request
    record: Record
    copy: int = 0


class _OpenPlay(Struct, gc=False):
    """Its slots and requests have the graph's ids. Those of its copy are made only as each request leaves."""

    admission: Admission
    prefix: str
    play_id: str
    slots: "dict[str, _Slot]"
    lead: Request
    unfinished: int
    latest_end_ns: int = 0
    latest_request_id: str = ""
    stopped_because: str | None = None
    retry_after_ns: int | None = None


class _Slot(Anchors, gc=False):
    serial: int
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
        forget: Callable[[int], None] = lambda _: None,
    ) -> None:
        """`stamp_progress` is called before a cut-off, for the driver to bring the records in flight up to date.

        `forget` is told of each copy that no request will use again.
        """
        self._stamp_progress, self._forget = stamp_progress, forget
        self._rejected_notices = 0
        self._cut_off: CutOff | None = None
        self._graph, self._size = graph, graph.first_index[-1]
        self._plays = plays
        self._sink = sink
        self._on_error = on_error
        self._open_plays: dict[tuple[int, int], _OpenPlay] = {}
        self._closed = Marks(len(graph.plays))
        self._in_flight: dict[str, _Slot] = {}
        self.unclosed_plays = 0
        self._window: Window | None = None
        self._next_look_ns = NEVER_NS
        self._awaited: set[int] | None = None  # After the window: the serials that the load stays on for.
        self._unclosed_of_copy: Counter[int] = Counter()
        self._newest_copy = 0
        # The serial breaks ties, which gives play order and then row order.
        self._schedule: list[tuple[int, int, Gate, str | None, _Slot | Admission]] = []
        self.admit(plays.opening)

    def ending(self) -> Ending:
        return Ending(self._cut_off, self._rejected_notices, window=self._window)

    def admit(self, admissions: Sequence[Admission]) -> None:
        for admission in admissions:
            serial = admission.lead_serial(self._graph)
            heappush(self._schedule, (admission.due_ns, serial, admission.gate, admission.gated_by, admission))
        self.unclosed_plays += len(admissions)
        if (window := self._plays.window) is not None:
            self._count_copies(admissions)
            if window != self._window:
                self._window, self._next_look_ns = window, window.end_ns

    def next_due_ns(self) -> int | None:
        """When to call `take` next, or None while all that is left waits for a notice."""
        schedule = self._schedule
        while schedule:
            head = schedule[0]
            if not (type(head[4]) is _Slot and head[4].over):
                return head[0] if head[0] < self._next_look_ns else self._next_look_ns
            heappop(schedule)
        if self.unclosed_plays and not self._in_flight:
            stuck = next(slot.request.id for slot in self._unfinished())
            raise StalledError(f"Request {stuck!r} can never start: nothing is in flight and nothing is due.")
        return self._next_look_ns if self._next_look_ns < NEVER_NS else None

    def due_by(self, until_ns: int) -> Iterator[int]:
        """The serials of the requests whose deadlines are known and no later than this, in no order."""
        schedule, positions = self._schedule, [0]
        for position in positions:  # A heap entry is never earlier than its parent, so late branches are skipped.
            if position < len(schedule) and schedule[position][0] <= until_ns:
                positions += (2 * position + 1, 2 * position + 2)
                yield schedule[position][1]

    def take(self, now_ns: int) -> Release | None:
        """The next request that is due. Only one, since its dispatch may release a request that must go first."""
        if now_ns >= self._next_look_ns:
            self._look_at_window(now_ns)
        schedule = self._schedule
        while schedule and schedule[0][0] <= now_ns:
            due_ns, serial, gate, gated_by, entry = heappop(schedule)
            slot = entry if isinstance(entry, _Slot) else self._open(entry)
            if slot.over:
                continue
            owner = slot.owner
            request = renamed_request(slot.request, owner.prefix) if owner.prefix else slot.request
            record = slot.record = new_record(request, owner.play_id, owner.admission.lane)
            record.due_perf_ns, record.gate, record.gated_by = due_ns, gate, gated_by
            slot.released = True
            self._in_flight[request.id] = slot
            if request.frozen is None or request.frozen.unreplayable is None:
                return Release(serial % self._size, request, record, owner.admission.copy)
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
        """The serials of the requests that wait for this one, so that a driver can build their bodies ahead."""
        slot = self._in_flight[request_id]
        on_dispatch = slot.after_dispatch or []
        if slot.request is slot.owner.lead:  # The whole play waits for it; keep those that wait for no other.
            lead_id = slot.request.id
            on_dispatch = [other for other in on_dispatch if all(e.parent == lead_id for e in other.request.edges)]
        return [other.serial for other in (*on_dispatch, *(slot.after_completion or ()))]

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
            elif self._window and not _is_next_in_line(slot):
                slot.over, slot.owner.unfinished = True, slot.owner.unfinished - 1
            else:
                if record is not None and (start_ns := slot.dispatch_ns or record.start_perf_ns):
                    record.start_perf_ns, record.end_perf_ns = start_ns, max(now_ns, start_ns)
                self._give_up(slot, "cancelled", reason)
        for owner in list(self._open_plays.values()):
            self._close(owner)
        unopened = [entry for *_, entry in self._schedule if isinstance(entry, Admission)]
        unopened += (Admission(number, None, 0) for number in self._plays.close())
        for admission in sorted(unopened, key=lambda admission: (admission.copy, admission.play_number)):
            for serial, record in cancelled_records(self._graph, admission, reason, steady=bool(self._window)):
                self._sink(serial, record)
        self._schedule.clear()
        self.unclosed_plays, self._next_look_ns = 0, NEVER_NS

    def _look_at_window(self, now_ns: int) -> None:
        """Ends a steady run once all that started in its window has ended, or its grace has passed.

        Only `take` calls it. During a notice, a server may be halfway through ending several requests.
        """
        window = self._window
        assert window
        if self._awaited is None:
            self._awaited = {slot.serial for slot in self._unfinished() if _is_awaited(slot, window)}
        # An empty set is reported once. After that only the grace is left to wait for.
        is_news, self._next_look_ns = self._next_look_ns < window.give_up_ns, window.give_up_ns
        if not self._awaited and (is_news or now_ns >= window.give_up_ns) and self._plays.stops_once_measured():
            self.cut_off(now_ns, WINDOW_MEASURED, planned=True)
        elif now_ns >= window.give_up_ns:
            self.cut_off(now_ns, GRACE_PASSED, planned=True)

    def _count_copies(self, admitted: Sequence[Admission]) -> None:
        # A primer's play has yet to resume, and must find the same cache.
        copies = [admission.copy for admission in admitted if not admission.primes]
        self._unclosed_of_copy.update(copies)
        if (newest := max(copies, default=0)) > self._newest_copy:
            passed, self._newest_copy = self._newest_copy, newest
            self._forget_if_done(passed)

    def _forget_if_done(self, copy: int) -> None:
        """Passes are admitted in order, so one that is not the newest gets no more plays."""
        if not self._unclosed_of_copy[copy] and copy < self._newest_copy:
            del self._unclosed_of_copy[copy]
            self._closed.forget(copy)
            self._forget(copy)

    def _unfinished(self) -> Iterator[_Slot]:
        return (slot for owner in self._open_plays.values() for slot in owner.slots.values() if not slot.over)

    def _hear_stray(self, request_id: str) -> None:
        """Notice for a request that is not in flight: a harmless repeat, a rejected notice, or an error."""
        serial = serial_of(self._graph, request_id)
        if serial is None:
            raise NoticeError(f"Notice for {request_id!r}, which is not a request of this run.")
        copy, index = divmod(serial, self._size)
        number = self._graph.play_number(index)
        owner = self._open_plays.get((copy, number))
        slot = owner.slots.get(self._graph.requests[index].id) if owner else None
        if slot is None and self._closed.has(copy, number):
            self._rejected_notices += 1
        elif slot is None or not slot.released:
            raise NoticeError(f"Notice for request {request_id!r}, which was never released.")

    def _open(self, admission: Admission) -> _Slot:
        if self._window and admission.lane is None and admission.part is None:
            self.admit(self._plays.next_arrival())
        play, prefix = admission.play(self._graph), prefix_of(self._graph, admission.copy)
        owner = _OpenPlay(admission, prefix, prefix + play.id, {}, play.lead, len(play.requests))
        self._open_plays[admission.copy, admission.play_number] = owner
        # Each request waits for its edges and, because of its floor, for the lead's dispatch.
        members = [
            _Slot(_UNHEARD, _UNHEARD, serial, request, owner, len(request.edges) + 1)
            for serial, request in zip(admission.serials(self._graph), play.requests, strict=True)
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
                owner = slot.owner
                due_ns, gate, gated_by = deadline(slot.request, owner.lead, owner.slots)
                heappush(self._schedule, (due_ns, slot.serial, gate, owner.prefix + gated_by, slot))

    def _stop(self, owner: _OpenPlay, reason: str) -> None:
        if owner.stopped_because is not None:
            return
        owner.stopped_because = reason
        for slot in owner.slots.values():
            if not slot.released:
                self._give_up(slot, "skipped", reason)

    def _give_up(self, slot: _Slot, status: Status, reason: str) -> None:
        owner = slot.owner
        record = slot.record or _blank_record(slot.request, owner.prefix, owner.play_id, owner.admission.lane)
        record.status, record.error = status, reason
        self._finish(slot, record)

    def _finish(self, slot: _Slot, record: Record) -> None:
        assert not slot.over, "a request reaches the sink once"
        slot.over, slot.record = True, None
        slot.owner.unfinished -= 1
        if slot.released:
            del self._in_flight[record.request_id]
        if self._window:
            record.phase = self._window.phase_of(record, slot.owner.latest_end_ns)
            if self._awaited:
                self._awaited.discard(slot.serial)
                if not self._awaited:
                    self._next_look_ns = self._window.end_ns
        self._sink(slot.serial, record)

    def _close_if_drained(self, owner: _OpenPlay) -> None:
        if owner.unfinished:
            return
        self._close(owner)
        self.unclosed_plays -= 1
        admission = owner.admission
        drained = Drained(admission, owner.latest_end_ns, owner.latest_request_id, owner.retry_after_ns)
        self.admit(self._plays.refill(drained))
        if self._window and not admission.primes:
            self._unclosed_of_copy[admission.copy] -= 1
            self._forget_if_done(admission.copy)

    def _close(self, owner: _OpenPlay) -> None:
        """Slots refer to each other and are hidden from the garbage collector, so those references are cut here."""
        assert not owner.unfinished, "a play closes only when it has drained"
        for slot in owner.slots.values():
            slot.after_dispatch = slot.after_completion = None
        owner.slots = {}
        del self._open_plays[owner.admission.copy, owner.admission.play_number]
        self._closed.mark(owner.admission.copy, owner.admission.play_number)


def _is_next_in_line(slot: _Slot) -> bool:
    slots = slot.owner.slots
    return all(slots[edge.parent].released for edge in slot.request.edges)


def _is_awaited(slot: _Slot, window: Window) -> bool:
    """Whether it, or where that counts its play, started in the window."""
    owner = slot.owner
    starters = [slot, owner.slots[owner.lead.id]] if window.awaits_plays and not owner.admission.part else [slot]
    starts_ns = (each.dispatch_ns or (each.record and each.record.start_perf_ns) for each in starters)
    return any(start_ns and window.phase_at(start_ns) == "measured" for start_ns in starts_ns)


def _blank_record(request: Request, prefix: str, play_id: str, lane: int | None) -> Record:
    return new_record(renamed_request(request, prefix) if prefix else request, play_id, lane)


def blank_records(graph: Graph, admission: Admission) -> Iterator[tuple[int, Request, Record]]:
    """For each admitted request: its serial, itself, and a record that has only its identity."""
    play, prefix = admission.play(graph), prefix_of(graph, admission.copy)
    for serial, request in zip(admission.serials(graph), play.requests, strict=True):
        yield serial, request, _blank_record(request, prefix, prefix + play.id, None)


def cancelled_records(graph: Graph, admission: Admission, reason: str, *, steady: bool) -> Iterator[tuple[int, Record]]:
    """Those of a play that never opened, each after its serial."""
    for serial, request, record in blank_records(graph, admission):
        if not (steady and request.edges):
            record.error, record.phase = reason, "drain" if steady else None
            yield serial, record
