"""The numbers that a summary needs from each record, in arrays."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from operator import attrgetter
from typing import get_args

import numpy as np
from numpy.typing import NDArray

from dagreplay.runs.request_metrics import TIMING_FIELDS, Floats, Mask
from dagreplay.runs.results import PromptPart
from graphcore.graph import Graph
from graphcore.limits import MAX_REQUESTS
from graphcore.record import Record, Status

Integers = NDArray[np.int64]
STATUSES: tuple[Status, ...] = get_args(Status)
PROMPT_PARTS: tuple[PromptPart, ...] = get_args(PromptPart)
_COLUMNS = ("lane", "replica", "due_perf_ns", "usage_prompt_tokens", "usage_cached_tokens", *TIMING_FIELDS)
_BATCHING_TOTALS = (*PROMPT_PARTS, "queued_ns", "preemptions")
_STATUS_CODES = {status: code for code, status in enumerate(STATUSES)}
_NO_RECORD = -1
_BATCH = 2048


class Tally:
    """A row for each request of the graph, in its order, with NaN for null. A play's rows lie together."""

    is_steady = False

    def __init__(self, graph: Graph, extra_columns: Sequence[str] = ()) -> None:
        size = len(graph.requests)
        self.graph = graph
        self.count = self.early_starts = self.length_mismatches = self.floor_gated = 0
        self.batching_totals: dict[str, int] = {}
        self.names = (*_COLUMNS, *extra_columns)
        self.columns: dict[str, Floats] = {n: np.full(0 if self.is_steady else size, np.nan) for n in self.names}
        self.serials: Integers = np.arange(size)
        self.measured: Mask = np.ones(size, bool)
        """The rows that latencies cover."""
        self.measured_plays: Mask = np.ones(len(graph.plays), bool)
        self.first_index = np.array(graph.first_index[:-1])
        self.lead_index = self.first_index + [play.lead_row for play in graph.plays]
        self.play_number = np.repeat(np.arange(len(graph.plays)), np.diff(graph.first_index))
        children = {child: number for number, child in enumerate(graph.parent_sessions)}
        numbers = (children.get((play.id, r.session_id), -1) for play in graph.plays for r in play.requests)
        self.child_number = np.fromiter(numbers, np.int64, size)
        self.joins = np.zeros(size, bool)
        self.joins[[i for i, r in enumerate(graph.requests) for edge in r.edges if edge.relation == "join"]] = True
        self._status = np.full(size, _NO_RECORD, np.int8)

    @cached_property
    def session_number(self) -> Integers:
        """Tells the sessions of one play apart."""
        numbers: dict[str, int] = {}
        of_graph = [numbers.setdefault(request.session_id, len(numbers)) for request in self.graph.requests]
        return np.array(of_graph, np.int64)[self.serials % len(of_graph)]

    def has_status(self, status: Status) -> Mask:
        return np.equal(self._status, _STATUS_CODES[status])

    def was_sent(self) -> Mask:
        return ~np.isnan(self.columns["start_perf_ns"])

    def was_cut_short(self) -> Mask:
        """Sent, and then cancelled or timed out: nobody knows how long it would have taken."""
        return self.was_sent() & (self.has_status("cancelled") | self.has_status("timeout"))

    def add(self, serials: Sequence[int], records: Sequence[Record]) -> None:
        rows = np.array(serials, np.int64)
        self._status[rows] = [_STATUS_CODES[record.status] for record in records]
        self._fill(self.columns, rows, records)

    def settle(self) -> None:
        """Makes the arrays whole, once every record has been added."""

    def _fill(self, columns: Mapping[str, Floats], rows: Integers, records: Sequence[Record]) -> None:
        self.count += len(records)
        released = [record for record in records if record.due_perf_ns is not None or record.end_perf_ns is not None]
        if len(released) < len(records):  # Most of a cut-off run, and nothing but nulls.
            rows = rows[[r.due_perf_ns is not None or r.end_perf_ns is not None for r in records]]
        for name, column in columns.items():
            values = list(map(attrgetter(name), released))
            if values and (values[0] is not None or values.count(None) < len(values)):  # None converts slowly.
                column[rows] = values
        for record in released:
            if record.start_perf_ns is not None and record.start_perf_ns < (record.due_perf_ns or 0):
                self.early_starts += 1
            if record.length_mismatch:
                self.length_mismatches += 1
        measured = [record for record in released if record.phase == "measured"] if self.is_steady else released
        self.floor_gated += list(map(attrgetter("gate"), measured)).count("floor")
        if explained := [record for record in measured if record.queued_ns is not None]:
            for name in _BATCHING_TOTALS:
                self.batching_totals[name] = self.batching_totals.get(name, 0) + sum(map(attrgetter(name), explained))


class SteadyTally(Tally):
    """A row for each record, in the order of their serials. Each copy of a play has its own number."""

    is_steady = True

    def __init__(self, graph: Graph, extra_columns: Sequence[str] = ()) -> None:
        super().__init__(graph, extra_columns)
        self._batches: list[Floats] = [np.empty((3 + len(self.names), 0))]

    def add(self, serials: Sequence[int], records: Sequence[Record]) -> None:
        batch = np.full((3 + len(self.names), len(records)), np.nan)
        batch[:3] = serials, [_STATUS_CODES[r.status] for r in records], [r.phase == "measured" for r in records]
        self._fill(dict(zip(self.names, batch[3:], strict=True)), np.arange(len(records)), records)
        self._batches.append(batch)

    def settle(self) -> None:
        if not self._batches:
            return
        table, self._batches = np.concatenate(self._batches, axis=1), []
        order = np.argsort(table[0])
        for row in table:
            row[:] = row[order]
        self.serials, self._status, self.measured = table[0].astype(np.int64), table[1].astype(np.int8), table[2] > 0
        self.columns = dict(zip(self.names, table[3:], strict=True))
        copy, index = np.divmod(self.serials, len(self.graph.requests))
        number, child = self.play_number[index], self.child_number[index]
        is_lead = index == self.lead_index[number]
        _, self.first_index, self.play_number = np.unique(
            copy * len(self.graph.plays) + number, return_index=True, return_inverse=True
        )
        self.lead_index = self.first_index.copy()  # For a play that was caught after its lead.
        self.lead_index[self.play_number[is_lead]] = np.flatnonzero(is_lead)
        # A killed run has no record of what was left, so its unfinished plays would seem to have ended.
        sizes = np.diff(self.graph.first_index)[number[self.first_index]]
        was_cut_off = np.bincount(self.play_number, self.has_status("cancelled")) > 0
        is_accounted_for = was_cut_off | (np.bincount(self.play_number) == sizes)
        self.measured_plays = (is_lead & self.measured)[self.lead_index] & is_accounted_for
        self.child_number = np.where(child < 0, -1, copy * len(self.graph.parent_sessions) + child)
        self.joins = self.joins[index]


def new_tally(graph: Graph, *, steady: bool, extra_columns: Sequence[str] = ()) -> Tally:
    return (SteadyTally if steady else Tally)(graph, extra_columns)


def too_many_records(tally: Tally) -> str | None:
    """Why to cut off a steady run whose tally would otherwise fill the memory."""
    return f"reached {MAX_REQUESTS:,} requests, the most that a run holds" if tally.count > MAX_REQUESTS else None


class RecordBuffer:
    """A record sink that hands records on in batches, since one at a time is several times dearer."""

    def __init__(self, tally: Tally, batch: int = _BATCH) -> None:
        self.tally = tally
        self._batch = batch
        self._serials: list[int] = []
        self._records: list[Record] = []

    def add(self, serial: int, record: Record) -> None:
        self._serials.append(serial)
        self._records.append(record)
        if len(self._records) >= self._batch:
            self.flush()

    def flush(self) -> None:
        serials, records = self._serials, self._records
        if records:
            self._serials, self._records = [], []
            self.tally.add(serials, records)
            self._store(records)

    def settled(self) -> Tally:
        """After the last record."""
        self.flush()
        self.tally.settle()
        return self.tally

    def _store(self, records: list[Record]) -> None:
        """A subclass may keep them."""
