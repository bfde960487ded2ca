"""Holds finished records until there is time to complete them and hand them on."""

from graphcore.record import Record
from live.bodies import Digest
from live.frozen import FrozenReply
from live.job import Recorder
from live.stalls import StallWatch

_RECORDS_AT_MOST = 2048


class Outbox:
    def __init__(self, recorder: Recorder, stalls: StallWatch) -> None:
        self.digests: dict[int, Digest] = {}
        """Of the bodies that were sent, by request serial."""
        self.replies: list[FrozenReply] = []
        self._recorder, self._stalls = recorder, stalls
        self._records: list[tuple[int, Record]] = []

    def add(self, serial: int, record: Record) -> None:
        self._records.append((serial, record))
        if len(self._records) >= _RECORDS_AT_MOST:
            self.flush()

    def flush(self) -> None:
        records, replies, self._records, self.replies = self._records, self.replies, [], []
        self._stalls.look()
        for serial, record in records:
            if self._stalls.total_ns and record.start_perf_ns and record.end_perf_ns:
                record.client_stall_ns = self._stalls.within_ns(record.start_perf_ns, record.end_perf_ns) or None
            if (digest := self.digests.pop(serial, None)) and record.start_perf_ns:
                record.body_sha256 = digest.finish()
        self._recorder.store(records, replies)
