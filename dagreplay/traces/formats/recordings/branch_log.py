"""Reads branch logs: another framework's commits, abandons and reclaims, as JSONL."""

import json
from collections.abc import Sequence
from hashlib import sha256
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Raw

from dagreplay.journal.events import Details
from dagreplay.journal.snapshot import NO_LINK, History, Snapshot, SnapshotError, StoredCall, chain
from dagreplay.support.field_types import Name
from dagreplay.traces.files import TraceFile
from dagreplay.traces.formats.recordings.commits import Commit, Recording
from dagreplay.traces.formats.recordings.lowering import lower
from dagreplay.traces.reading import Reading, RowError
from dagreplay.traces.schema import ABSENT, RowDecoder, Schema, is_given
from graphcore.graph import Graph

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


def read(files: Sequence[TraceFile], reading: Reading) -> Graph:
    decode = RowDecoder(EventRow, reading.note)

    def parse(text: str) -> EventRow:
        row = decode(text)
        for name in _REQUIRED[row.event]:
            if getattr(row, name) is None:
                raise RowError(f"this {row.event} has no {name!r}. Add it.")
        return row

    recording = Recording()
    links: dict[tuple[int, bytes], tuple[int, bytes]] = {}
    timed: list[tuple[float, Commit]] = []
    for file, line, row in reading.each(files, parse):
        recording.agents.add(row.agent_id)
        if row.event == "reclaim":
            recording.reclaimed.add(row.agent_id)
        elif row.event == "abandon":
            recording.abandoned.add(row.branch_id or "")
        else:
            call, defect = None, None
            try:
                call = _store(_checked_snapshot(row), row.output, recording.history, links)
            except SnapshotError as error:
                defect = str(error)
            names = row.branch_id or "", row.agent_id, row.parent_agent_id
            commit = Commit(*names, call, defect, row.snapshot_sha256 is not None, Details(row.output), file, line)
            timed.append((row.commit_logical_time or 0, commit))
    recording.commits = [commit for _, commit in sorted(timed, key=lambda entry: entry[0])]
    return lower(files, recording, reading)


def _checked_snapshot(row: EventRow) -> Snapshot:
    if not is_given(row.frozen_input_snapshot):
        raise SnapshotError("is missing")
    try:
        body = msgspec.json.decode(row.frozen_input_snapshot)
        snapshot = Snapshot.split(msgspec.json.encode(body))
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        raise SnapshotError("is not valid JSON") from None
    if row.snapshot_sha256 is not None:
        canonical = json.dumps(body, sort_keys=True, separators=(",", ":"), ensure_ascii=False)
        if sha256(canonical.encode()).hexdigest() != row.snapshot_sha256.lower():
            raise SnapshotError("does not match its snapshot_sha256")
    return snapshot


def _store(
    snapshot: Snapshot, output: str | None, history: History, links: dict[tuple[int, bytes], tuple[int, bytes]]
) -> StoredCall:
    link, digest = NO_LINK, b""
    for piece in snapshot.pieces:
        if (key := (link, piece)) not in links:
            new = len(links) + 1
            history.parent[new], history.piece[new] = key
            links[key] = new, chain(digest, sha256(piece).digest())
        link, digest = links[key]
    return StoredCall(history, link, snapshot.envelope, chain(digest, sha256(snapshot.envelope).digest()).hex(), output)
