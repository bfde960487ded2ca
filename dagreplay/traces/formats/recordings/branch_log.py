"""Reads branch logs: another framework's commits, abandons and reclaims, as JSONL."""

import json
from collections.abc import Sequence
from hashlib import sha256
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Raw

from dagreplay.journal.events import Details
from dagreplay.journal.snapshot import Snapshot, SnapshotError
from dagreplay.support.field_types import Name
from dagreplay.traces.files import TraceFile
from dagreplay.traces.formats.recordings.commits import Commit, Recording
from dagreplay.traces.formats.recordings.lowering import lower
from dagreplay.traces.reading import Reading, RowError
from dagreplay.traces.schema import ABSENT, RowDecoder, Schema, is_given
from graphcore.graph import Endpoint, Graph

LogicalTime = Annotated[float, Meta(ge=0, le=1e300)]
_REQUIRED = {
    "commit": ("branch_id", "commit_logical_time"),
    "abandon": ("branch_id", "logical_time"),
    "reclaim": ("logical_time",),
}


class EventRow(Schema):
    event: Literal["commit", "abandon", "reclaim"]
    agent_id: Name
    branch_id: Name | None = None
    parent_agent_id: Name | None = None
    commit_logical_time: LogicalTime | None = None
    logical_time: LogicalTime | None = None
    frozen_input_snapshot: Raw = ABSENT
    snapshot_sha256: str | None = None
    output: str | None = None
    endpoint: Endpoint | None = None
    headers: dict[str, str] | None = None


def read(files: Sequence[TraceFile], reading: Reading) -> Graph:
    return lower(files, read_recording(files, reading), reading)


def read_recording(files: Sequence[TraceFile], reading: Reading) -> Recording:
    decode = RowDecoder(EventRow, reading.note)

    def parse(text: str) -> EventRow:
        row = decode(text)
        for name in _REQUIRED[row.event]:
            if getattr(row, name) is None:
                raise RowError(f"this {row.event} has no {name!r}. Add it.")
        return row

    recording = Recording()
    timed: list[tuple[float, Commit]] = []
    for file, line, row in reading.each(files, parse):
        recording.agents.add(row.agent_id)
        if row.event == "reclaim":
            recording.reclaimed.add(row.agent_id)
        elif row.event == "abandon":
            recording.abandoned.add(row.branch_id or "")
        else:
            call, defect, details = None, None, Details(row.output)
            try:
                snapshot = _checked_snapshot(row)
                call, details = recording.history.add(snapshot, row.output), snapshot.described(details)
            except SnapshotError as error:
                defect = str(error)
            names = row.branch_id or "", row.agent_id, row.parent_agent_id
            commit = Commit(*names, call, defect, row.snapshot_sha256 is not None, details, file, line)
            timed.append((row.commit_logical_time or 0, commit))
    recording.commits = [commit for _, commit in sorted(timed, key=lambda entry: entry[0])]
    return recording


def _checked_snapshot(row: EventRow) -> Snapshot:
    if not is_given(row.frozen_input_snapshot):
        raise SnapshotError("is missing")
    try:
        body = msgspec.json.decode(row.frozen_input_snapshot)
        snapshot = Snapshot.split(msgspec.json.encode(body), row.endpoint, row.headers or {})
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        raise SnapshotError("is not valid JSON") from None
    if row.snapshot_sha256 is not None:
        canonical = json.dumps(body, sort_keys=True, separators=(",", ":"), ensure_ascii=False)
        if sha256(canonical.encode()).hexdigest() != row.snapshot_sha256.lower():
            raise SnapshotError("does not match its snapshot_sha256")
    return snapshot
