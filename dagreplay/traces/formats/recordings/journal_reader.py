"""Reads a journal, checking every snapshot against its digest."""

import os
import sqlite3
from collections.abc import Sequence
from contextlib import closing
from hashlib import sha256

import msgspec

from dagreplay.journal.events import Details
from dagreplay.journal.snapshot import NO_LINK, StoredCall, chain
from dagreplay.journal.store import check_format
from dagreplay.traces.files import TraceFile
from dagreplay.traces.formats.recordings.commits import Commit, Recording
from dagreplay.traces.formats.recordings.lowering import lower
from dagreplay.traces.reading import Reading
from graphcore.errors import InputError
from graphcore.graph import Graph

_decode_details = msgspec.json.Decoder(Details).decode


def read(files: Sequence[TraceFile], reading: Reading) -> Graph:
    (file,) = files
    # In a read-only place SQLite cannot make its side files, and nobody is writing.
    sealed = not (os.access(file.path.parent, os.W_OK) or file.is_open_journal)
    uri = f"{file.path.resolve().as_uri()}?{'immutable=1' if sealed else 'mode=rw'}"
    try:
        with closing(sqlite3.connect(uri, uri=True, isolation_level=None)) as database:
            database.execute("BEGIN")  # One view of the file, whoever is writing.
            check_format(database, file.name)
            recording = _read_log(database, file)
    except (sqlite3.Error, msgspec.DecodeError, UnicodeError) as error:
        raise InputError(
            f"{file.name}: the journal is damaged or unreadable ({error}). Restore it from a copy."
        ) from None
    return lower(files, recording, reading)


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
            call, defect = None, None
            if link not in digests or envelope not in blobs:
                defect = "is missing"
            elif chain(digests[link], blobs[envelope][1]) != digest:
                defect = "does not match its digest"
            else:
                call = StoredCall(history, link, blobs[envelope][0], digest.hex(), details.output)
            recording.commits.append(Commit(branch, agent, parent, call, defect, True, details, file, position))
    return recording
