"""The numbers that a summary needs from each record, in arrays of a fixed size."""

from collections.abc import Sequence
from operator import attrgetter
from typing import get_args

import numpy as np

from dagreplay.runs.request_metrics import TIMING_FIELDS, Floats, Mask
from dagreplay.runs.results import PromptPart
from graphcore.graph import Graph
from graphcore.record import Record, Status

STATUSES: tuple[Status, ...] = get_args(Status)
PROMPT_PARTS: tuple[PromptPart, ...] = get_args(PromptPart)
_COLUMNS = ("lane", "replica", "due_perf_ns", "usage_prompt_tokens", "usage_cached_tokens", *TIMING_FIELDS)
_BATCHING_TOTALS = (*PROMPT_PARTS, "queued_ns", "preemptions")
_STATUS_CODES = {status: code for code, status in enumerate(STATUSES)}
_NO_RECORD = -1
_BATCH = 2048


class Tally:
    """Arrays are by request index, with NaN for null. All that depends only on the graph is ready at once."""

    def __init__(self, graph: Graph) -> None:
        size = len(graph.requests)
        self.graph = graph
        self.count = self.early_starts = self.length_mismatches = self.floor_gated = 0
        self.batching_totals: dict[str, int] = {}
        self.columns: dict[str, Floats] = {name: np.full(size, np.nan) for name in _COLUMNS}
        self.first_index = np.array(graph.first_index[:-1])
        self.lead_index = self.first_index + [play.lead_row for play in graph.plays]
        self.play_number = np.repeat(np.arange(len(graph.plays)), np.diff(graph.first_index))
        children = {child: number for number, child in enumerate(graph.parent_sessions)}
        numbers = (children.get((play.id, r.session_id), -1) for play in graph.plays for r in play.requests)
        self.child_number = np.fromiter(numbers, np.int64, size)
        self.joins = np.zeros(size, bool)
        self.joins[[i for i, r in enumerate(graph.requests) for edge in r.edges if edge.relation == "join"]] = True
        self._status = np.full(size, _NO_RECORD, np.int8)

    def has_status(self, status: Status) -> Mask:
        return np.equal(self._status, _STATUS_CODES[status])

    def was_sent(self) -> Mask:
        return ~np.isnan(self.columns["start_perf_ns"])

    def was_cut_short(self) -> Mask:
        """Sent, and then cancelled or timed out: nobody knows how long it would have taken."""
        return self.was_sent() & (self.has_status("cancelled") | self.has_status("timeout"))

    def add(self, indexes: Sequence[int], records: Sequence[Record]) -> None:
        rows = np.array(indexes, np.int64)
        self.count += len(records)
        self._status[rows] = [_STATUS_CODES[record.status] for record in records]
        released = [record for record in records if record.due_perf_ns is not None or record.end_perf_ns is not None]
        if len(released) < len(records):  # Most of a cut-off run, and nothing but nulls.
            rows = rows[[r.due_perf_ns is not None or r.end_perf_ns is not None for r in records]]
        for name, column in self.columns.items():
            values = list(map(attrgetter(name), released))
            if values and (values[0] is not None or values.count(None) < len(values)):  # None converts slowly.
                column[rows] = values
        for record in released:
            if record.start_perf_ns is not None and record.start_perf_ns < (record.due_perf_ns or 0):
                self.early_starts += 1
            if record.gate == "floor":
                self.floor_gated += 1
            if record.length_mismatch:
                self.length_mismatches += 1
        if explained := [record for record in released if record.queued_ns is not None]:
            for name in _BATCHING_TOTALS:
                self.batching_totals[name] = self.batching_totals.get(name, 0) + sum(map(attrgetter(name), explained))


class RecordBuffer:
    """A record sink that hands records on in batches, since one at a time is several times dearer."""

    def __init__(self, tally: Tally, batch: int = _BATCH) -> None:
        self.tally = tally
        self._batch = batch
        self._indexes: list[int] = []
        self._records: list[Record] = []

    def add(self, index: int, record: Record) -> None:
        self._indexes.append(index)
        self._records.append(record)
        if len(self._records) >= self._batch:
            self.flush()

    def flush(self) -> None:
        indexes, records = self._indexes, self._records
        if records:
            self._indexes, self._records = [], []
            self.tally.add(indexes, records)
            self._store(records)

    def _store(self, records: list[Record]) -> None:
        """A subclass may keep them."""
