"""Replies as a journal keeps them: their bytes for playback, and what later calls may name by an id."""

import sqlite3
import zlib
from collections.abc import Mapping
from hashlib import sha256

import attrs
import msgspec
from msgspec import Raw

from dagreplay.journal.events import Details
from dagreplay.journal.snapshot import Snapshot, seal
from live.protocols import PROTOCOLS

_FASTEST_COMPRESSION = 1
_PIECES_UP_FROM_A_LINK = """
    WITH RECURSIVE upwards (id, parent, blob) AS (
        SELECT id, parent, blob FROM links WHERE id = ?
        UNION ALL SELECT links.id, links.parent, links.blob FROM links JOIN upwards
            ON links.id = upwards.parent AND links.id < upwards.id
    ) SELECT CAST(content AS BLOB) FROM upwards JOIN blobs ON blobs.id = upwards.blob ORDER BY upwards.id"""


@attrs.frozen
class RawReply:
    streamed: bool
    body: bytes
    pace: list[tuple[int, int]]
    """For each read: the nanoseconds since the call's start, and the bytes of the body that had come by then."""

    def packed(self) -> tuple[bool, bytes, bytes]:
        """zlib's checksum also guards the body against damage."""
        return self.streamed, msgspec.msgpack.encode(self.pace), zlib.compress(self.body, _FASTEST_COMPRESSION)


def raw_reply(database: sqlite3.Connection, branch: str) -> RawReply | None:
    row = database.execute("SELECT streamed, pace, zlib_body FROM replies WHERE branch = ?", (branch,)).fetchone()
    if row is None:
        return None
    return RawReply(bool(row[0]), zlib.decompress(row[2]), msgspec.msgpack.decode(row[1], type=list[tuple[int, int]]))


def branches_with_replies(database: sqlite3.Connection) -> set[str]:
    return {branch for (branch,) in database.execute("SELECT branch FROM replies")}


def put_server_state(database: sqlite3.Connection, branch: str, state: Mapping[str, list[bytes]]) -> None:
    """The last id in `state` is the reply's own, which stands for the call's input as well."""
    *_, reply_id = state
    rows = [(name, branch if name == reply_id else None, b"[%b]" % b",".join(items)) for name, items in state.items()]
    database.executemany("INSERT OR REPLACE INTO server_state VALUES (?, ?, ?)", rows)


def recall(database: sqlite3.Connection, name: str) -> list[bytes] | None:
    """The entries of a history that an id stands for, if the journal has them whole and undamaged."""
    row = database.execute("SELECT branch, items FROM server_state WHERE id = ?", (name,)).fetchone()
    if row is None or (earlier := _history_of(database, row[0]) if row[0] else []) is None:
        return None
    return [*earlier, *map(bytes, msgspec.json.decode(row[1], type=list[Raw]))]


def _history_of(database: sqlite3.Connection, branch: str) -> list[bytes] | None:
    row = database.execute(
        """SELECT last_link, snapshot_digest, details, CAST(content AS BLOB)
        FROM log JOIN blobs ON blobs.id = envelope WHERE event = 'commit' AND branch = ?""",
        (branch,),
    ).fetchone()
    if row is None:
        return None
    last_link, digest, text, envelope = row
    details = msgspec.json.decode(text, type=Details)
    pieces = [piece for (piece,) in database.execute(_PIECES_UP_FROM_A_LINK, (last_link,))]
    if details.lacks or not (details.endpoint and pieces):
        return None
    chained = Snapshot(details.endpoint, envelope, pieces).links()[-1][1]
    is_intact = seal(chained, sha256(envelope).digest(), details.endpoint, details.headers) == digest
    return pieces[len(PROTOCOLS[details.endpoint].preamble_keys) :] if is_intact else None
