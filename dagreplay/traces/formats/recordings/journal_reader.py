"""Reads a journal, checking every snapshot against its digest."""

import sqlite3
from collections.abc import Sequence
from functools import cache
from hashlib import sha256

import msgspec

from dagreplay.journal.events import Details
from dagreplay.journal.snapshot import NO_LINK, StoredCall, chain, openai_endpoint, seal
from dagreplay.journal.store import opened_to_read
from dagreplay.traces.files import TraceFile
from dagreplay.traces.formats.recordings.commits import Commit, Recording
from dagreplay.traces.formats.recordings.lowering import lower
from dagreplay.traces.reading import Reading
from graphcore.graph import Endpoint, Graph
from live.json_text import decode_fields

_decode_details = msgspec.json.Decoder(Details).decode


def read(files: Sequence[TraceFile], reading: Reading) -> Graph:
    (file,) = files
    return lower(files, read_recording(file), reading)


def read_recording(file: TraceFile) -> Recording:
    with opened_to_read(file.path, file.name) as (database, _):
        return _read_log(database, file)


def _read_log(database: sqlite3.Connection, file: TraceFile) -> Recording:
    recording = Recording()
    history = recording.history
    # Digests are computed from the content, never taken from the columns that index it.
    rows = database.execute("SELECT id, CAST(content AS BLOB) FROM blobs WHERE content NOT NULL")
    blobs = {number: (content, sha256(content).digest()) for number, content in rows}
    digests = {NO_LINK: b""}
    for link, parent, blob in database.execute("SELECT id, parent, blob FROM links WHERE id > 0 ORDER BY id"):
        if parent in digests and blob in blobs:
            history.parent[link], history.piece[link] = parent, blobs[blob][0]
            digests[link] = chain(digests[parent], blobs[blob][1])

    @cache
    def format_1_endpoint(envelope: int) -> Endpoint:
        try:
            return openai_endpoint(decode_fields(blobs[envelope][0]))
        except ValueError:  # The digest will not match either.
            return "chat"

    rows = database.execute("SELECT branch, details FROM log WHERE event = 'outcome'")
    outcomes = dict(rows.fetchall())
    for position, event, branch, agent, parent, envelope, link, digest, text in database.execute(
        "SELECT * FROM log WHERE event != 'outcome' ORDER BY position"
    ):
        recording.agents.add(agent)
        if event == "abandon":
            recording.abandoned.add(branch)
        elif event == "reclaim":
            recording.reclaimed.add(agent)
        else:
            details = _decode_details(outcomes.get(branch) or text or "{}")
            call, defect = None, "is missing"
            if link in digests and envelope in blobs:
                endpoint, (content, envelope_digest) = details.endpoint or format_1_endpoint(envelope), blobs[envelope]
                defect = "does not match its digest"
                if seal(digests[link], envelope_digest, endpoint, details.headers) == digest:
                    output = None if details.stopped else details.output
                    call = StoredCall(history, link, endpoint, content, details.headers, digest.hex(), output)
            commit = Commit(branch, agent, parent, call, None if call else defect, True, details, file, position)
            recording.commits.append(commit)
    return recording
