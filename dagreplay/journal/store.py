"""The journal's SQLite file: its tables, and the only code that writes to them."""

import os
import sqlite3
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from hashlib import sha256
from pathlib import Path
from typing import Literal
from weakref import WeakSet

import msgspec

from dagreplay.journal.events import Details
from dagreplay.journal.snapshot import NO_LINK, Snapshot, chain
from dagreplay.support.output import OWNER_ONLY, create
from graphcore.errors import InputError, RunError

FORMAT_VERSION = 1
APPLICATION_ID = int.from_bytes(b"dagr")
_BUSY_TIMEOUT_S = 60
_CHECKPOINT_AFTER_S = 1
_TABLES = (
    "CREATE TABLE blobs (id INTEGER PRIMARY KEY, digest BLOB NOT NULL UNIQUE, content BLOB NOT NULL)",
    "CREATE TABLE links (id INTEGER PRIMARY KEY, digest BLOB NOT NULL UNIQUE, parent INTEGER, blob INTEGER)",
    """CREATE TABLE log (
        position INTEGER PRIMARY KEY, event TEXT NOT NULL, branch TEXT, agent TEXT, parent TEXT,
        envelope INTEGER, last_link INTEGER, snapshot_digest BLOB, details TEXT
    )""",
    "CREATE UNIQUE INDEX one_commit_for_each_branch ON log (branch) WHERE event = 'commit'",
    f"PRAGMA application_id = {APPLICATION_ID}",
    f"PRAGMA user_version = {FORMAT_VERSION}",
)

JournalEvent = Literal["commit", "outcome", "abandon", "reclaim"]


def check_format(database: sqlite3.Connection, name: str) -> None:
    if database.execute("PRAGMA application_id").fetchone()[0] != APPLICATION_ID:
        raise InputError(f"{name}: is an SQLite database, but not a dagreplay journal. Check the path.")
    if (version := database.execute("PRAGMA user_version").fetchone()[0]) != FORMAT_VERSION:
        raise InputError(f"{name}: is a journal of format version {version}, not {FORMAT_VERSION}. Upgrade dagreplay.")


class Store:
    def __init__(self, path: Path) -> None:
        self.path = path.expanduser().absolute()
        self._database: sqlite3.Connection | None = None
        self._checkpoint: threading.Timer | None = None
        with _lock:
            try:
                self.path.parent.mkdir(parents=True, exist_ok=True)
                with suppress(FileExistsError):
                    create(self.path, private=True).close()
                self._connect()
            except (OSError, sqlite3.Error) as error:
                raise InputError(f"{path}: cannot be opened as a journal: {error}. Choose another path.") from None
            _stores.add(self)

    def append(
        self,
        event: JournalEvent,
        branch: str | None = None,
        agent: str | None = None,
        parent: str | None = None,
        snapshot: Snapshot | None = None,
        details: Details | None = None,
    ) -> bytes | None:
        """Writes an event and its snapshot in one transaction. Returns the snapshot's digest."""
        links = snapshot.links() if snapshot else []
        text = None if details is None else msgspec.json.encode(details).decode()
        try:
            with _lock, _transaction(database := self._database or self._connect()):
                stored = _put_snapshot(database, snapshot, links) if snapshot else (None, None, None)
                row = (event, branch, agent, parent, *stored, text)
                database.execute("INSERT INTO log VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?)", row)
                if self._checkpoint is None:
                    self._checkpoint = threading.Timer(_CHECKPOINT_AFTER_S, self._write_through)
                    self._checkpoint.daemon = True
                    self._checkpoint.start()
        except sqlite3.IntegrityError:
            raise InputError(f"Branch {branch!r} is already committed in {self.path}. Give each its own id.") from None
        except sqlite3.Error as error:
            raise RunError(f"{self.path} cannot be written: {error}. This {event} was not stored.") from None
        return stored[2]

    def close(self) -> None:
        with _lock:
            if self._checkpoint:
                self._checkpoint.cancel()
            if self._database:
                self._database.close()
            self._database = self._checkpoint = None

    def _write_through(self) -> None:
        """Moves recent events from SQLite's side file into the journal, so that a copy of it does not miss them."""
        with _lock, suppress(sqlite3.Error):
            self._checkpoint = None
            if self._database:
                self._database.execute("PRAGMA wal_checkpoint(PASSIVE)")

    def _connect(self) -> sqlite3.Connection:
        database = sqlite3.connect(self.path, timeout=_BUSY_TIMEOUT_S, isolation_level=None, check_same_thread=False)
        try:
            with _transaction(database):
                if not database.execute("SELECT 1 FROM sqlite_master").fetchone():
                    self.path.chmod(OWNER_ONLY)  # It may be an empty file that someone else made.
                    for statement in _TABLES:
                        database.execute(statement)
                check_format(database, str(self.path))
            _enter_write_ahead_mode(database)
        except BaseException:
            database.close()
            raise
        self._database = database
        return database


@contextmanager
def _transaction(database: sqlite3.Connection) -> Iterator[None]:
    database.execute("BEGIN IMMEDIATE")
    with database:
        yield


def _enter_write_ahead_mode(database: sqlite3.Connection) -> None:
    """A commit then survives its process without waiting for the disk, and a power cut corrupts nothing."""
    give_up_s = time.monotonic() + _BUSY_TIMEOUT_S
    while True:
        try:
            database.execute("PRAGMA journal_mode = WAL")
            break
        except sqlite3.OperationalError as error:  # This pragma does not wait for other writers by itself.
            if error.sqlite_errorcode & 0xFF != sqlite3.SQLITE_BUSY or time.monotonic() > give_up_s:
                raise
            time.sleep(0.005)
    database.execute("PRAGMA synchronous = NORMAL")


def _put_blob(database: sqlite3.Connection, digest: bytes, content: bytes) -> int:
    row = database.execute("SELECT id FROM blobs WHERE digest = ?", (digest,)).fetchone()
    if row:
        return int(row[0])
    return database.execute("INSERT INTO blobs VALUES (NULL, ?, ?)", (digest, content)).lastrowid or 0


def _put_snapshot(
    database: sqlite3.Connection, snapshot: Snapshot, links: list[tuple[bytes, bytes]]
) -> tuple[int, int, bytes]:
    link, known = NO_LINK, len(links)
    while known:  # From the end, since most of a history is already here.
        if row := database.execute("SELECT id FROM links WHERE digest = ?", (links[known - 1][1],)).fetchone():
            link = row[0]
            break
        known -= 1
    for piece, (own, chained) in zip(snapshot.pieces[known:], links[known:], strict=True):
        values = (chained, link, _put_blob(database, own, piece))
        link = database.execute("INSERT INTO links VALUES (NULL, ?, ?, ?)", values).lastrowid or NO_LINK
    envelope_digest = sha256(snapshot.envelope).digest()
    return _put_blob(database, envelope_digest, snapshot.envelope), link, chain(links[-1][1], envelope_digest)


def _close_before_fork() -> None:
    """An SQLite connection that crosses a fork can lose commits. Each side opens its own when it next writes."""
    _lock.acquire()
    for store in _stores:
        store.close()


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


_lock = threading.RLock()
_stores: WeakSet[Store] = WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_close_before_fork, after_in_parent=lambda: _lock.release(), after_in_child=_renew_lock)
