"""The journal's SQLite file: its tables, and the only connections to it."""

import os
import sqlite3
import threading
import time
import zlib
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from hashlib import sha256
from pathlib import Path
from typing import Literal
from weakref import WeakSet

import msgspec

from dagreplay.journal.events import Details
from dagreplay.journal.replies import RawReply, put_server_state, recall
from dagreplay.journal.snapshot import NO_LINK, Link, RecentChains, Snapshot, seal
from dagreplay.support.output import OWNER_ONLY, create
from graphcore.errors import InputError, RunError

FORMAT_VERSION = 2
APPLICATION_ID = int.from_bytes(b"dagr")
_BUSY_TIMEOUT_S = 60
_CHECKPOINT_AFTER_S = 1
_CHECKPOINT_AFTER_EVENTS = 500
_FORMAT_1_TABLES = (
    "CREATE TABLE blobs (id INTEGER PRIMARY KEY, digest BLOB NOT NULL UNIQUE, content BLOB NOT NULL)",
    "CREATE TABLE links (id INTEGER PRIMARY KEY, digest BLOB NOT NULL UNIQUE, parent INTEGER, blob INTEGER)",
    """CREATE TABLE log (
        position INTEGER PRIMARY KEY, event TEXT NOT NULL, branch TEXT, agent TEXT, parent TEXT,
        envelope INTEGER, last_link INTEGER, snapshot_digest BLOB, details TEXT
    )""",
    "CREATE UNIQUE INDEX one_commit_for_each_branch ON log (branch) WHERE event = 'commit'",
    f"PRAGMA application_id = {APPLICATION_ID}",
    "PRAGMA user_version = 1",
)
_FROM_FORMAT_1 = (
    "CREATE TABLE replies (branch TEXT PRIMARY KEY, streamed INTEGER, pace BLOB, zlib_body BLOB)",
    "CREATE TABLE server_state (id TEXT PRIMARY KEY, branch TEXT, items BLOB)",
    "PRAGMA user_version = 2",
)

JournalEvent = Literal["commit", "outcome", "abandon", "reclaim"]


def format_version(database: sqlite3.Connection, name: str) -> int:
    if database.execute("PRAGMA application_id").fetchone()[0] != APPLICATION_ID:
        raise InputError(f"{name}: is an SQLite database, but not a dagreplay journal. Check the path.")
    if (version := database.execute("PRAGMA user_version").fetchone()[0]) not in range(1, FORMAT_VERSION + 1):
        raise InputError(f"{name}: is a journal of format version {version}, not {FORMAT_VERSION}. Upgrade dagreplay.")
    return int(version)


@contextmanager
def opened_to_read(path: Path, name: str) -> Iterator[tuple[sqlite3.Connection, int]]:
    """One view of the file, whoever is writing, and its format version."""
    real = path.resolve()
    # In a read-only place SQLite cannot make its side files, and nobody is writing.
    sealed = not (os.access(path.parent, os.W_OK) or Path(f"{real}-wal").exists())
    uri = f"{real.as_uri()}?{'immutable=1' if sealed else 'mode=rw'}"
    try:
        with closing(sqlite3.connect(uri, uri=True, isolation_level=None)) as database:
            database.execute("BEGIN")
            yield database, format_version(database, name)
    except (sqlite3.Error, msgspec.DecodeError, UnicodeError, zlib.error) as error:
        raise InputError(f"{name}: the journal is damaged or unreadable ({error}). Restore it from a copy.") from None


class Store:
    def __init__(self, path: Path) -> None:
        self.path = path.expanduser().absolute()
        self._database: sqlite3.Connection | None = None
        self._checkpoint: threading.Timer | None = None
        self._events_since_checkpoint = 0
        self._chains = RecentChains()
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
        reply: RawReply | None = None,
    ) -> bytes | None:
        """Writes an event, its snapshot and its reply in one transaction. Returns the snapshot's digest."""
        links = self._chains.links(snapshot) if snapshot else []
        text = None if details is None else msgspec.json.encode(details).decode()
        reply_row = reply and (branch, *reply.packed())
        with self._writing(f"This {event}") as database:
            stored = _put_snapshot(database, snapshot, links) if snapshot else (None, None, None)
            try:
                row = (event, branch, agent, parent, *stored, text)
                database.execute("INSERT INTO log VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?)", row)
            except sqlite3.IntegrityError:
                fault = f"Branch {branch!r} is already committed in {self.path}. Give each its own id."
                raise InputError(fault) from None
            if reply_row:
                database.execute("INSERT OR REPLACE INTO replies VALUES (?, ?, ?, ?)", reply_row)
        return stored[2]

    def remember(self, branch: str, server_state: Mapping[str, list[bytes]]) -> None:
        """Keeps what later calls may name by an id, so that `recall` can make them whole."""
        with self._writing("A reply") as database:
            put_server_state(database, branch, server_state)

    def recall(self, name: str) -> list[bytes] | None:
        with self._writing("This call") as database:
            return recall(database, name)

    def close(self) -> None:
        with _lock:
            if self._checkpoint:
                self._checkpoint.cancel()
            if self._database:
                self._database.close()
            self._database = self._checkpoint = None

    @contextmanager
    def _writing(self, what: str) -> Iterator[sqlite3.Connection]:
        with _lock:
            try:
                with _transaction(database := self._database or self._connect()):
                    yield database
            except sqlite3.Error as error:
                raise RunError(f"{self.path} cannot be written: {error}. {what} was not stored.") from None
            self._events_since_checkpoint += 1
            if self._events_since_checkpoint >= _CHECKPOINT_AFTER_EVENTS:
                self._write_through()
            elif self._checkpoint is None:
                self._checkpoint = threading.Timer(_CHECKPOINT_AFTER_S, self._on_timer)
                self._checkpoint.daemon = True
                self._checkpoint.start()

    def _on_timer(self) -> None:
        with _lock:
            self._checkpoint = None
            self._write_through()

    def _write_through(self) -> None:
        """Moves recent events from SQLite's side file into the journal, so that a copy of it does not miss them.

        Before 3.51.3, SQLite can lose commits if one connection restarts the side file while another checkpoints
        it (the "WAL-reset bug"). Only a writer restarts it, so we hold the write lock throughout. A connection
        cannot checkpoint inside its own transaction, hence the second one.
        """
        self._events_since_checkpoint = 0
        if self._database:
            uri = f"{self.path.as_uri()}?mode=rw"
            with (
                suppress(sqlite3.Error),
                _transaction(self._database),
                closing(sqlite3.connect(uri, uri=True)) as other,
            ):
                other.execute("PRAGMA wal_checkpoint(PASSIVE)")

    def _connect(self) -> sqlite3.Connection:
        database = sqlite3.connect(self.path, timeout=_BUSY_TIMEOUT_S, isolation_level=None, check_same_thread=False)
        try:
            with _transaction(database):
                if not database.execute("SELECT 1 FROM sqlite_master").fetchone():
                    self.path.chmod(OWNER_ONLY)  # It may be an empty file that someone else made.
                    for statement in _FORMAT_1_TABLES:
                        database.execute(statement)
                for statement in _FROM_FORMAT_1 if format_version(database, str(self.path)) == 1 else ():
                    database.execute(statement)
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
    database.execute("PRAGMA wal_autocheckpoint = 0")  # See `Store._write_through`.


def _put_blob(database: sqlite3.Connection, digest: bytes, content: bytes) -> int:
    row = database.execute("SELECT id FROM blobs WHERE digest = ?", (digest,)).fetchone()
    if row:
        return int(row[0])
    return database.execute("INSERT INTO blobs VALUES (NULL, ?, ?)", (digest, content)).lastrowid or 0


def _put_snapshot(database: sqlite3.Connection, snapshot: Snapshot, links: list[Link]) -> tuple[int, int, bytes]:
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
    digest = seal(links[-1][1], envelope_digest, snapshot.endpoint, snapshot.headers)
    return _put_blob(database, envelope_digest, snapshot.envelope), link, digest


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
