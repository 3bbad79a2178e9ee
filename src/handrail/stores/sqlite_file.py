"""A SQLite store's files: opening them safely, and telling whether another process that uses them still lives."""

import os
import sqlite3
import time
from contextlib import closing, suppress
from pathlib import Path

from handrail.errors import HandrailError
from handrail.stores.schema import MIGRATIONS, statements_from

BUSY_SECONDS = 5.0
_APPLICATION_ID = int.from_bytes(b"HRai")
_WORDS = {"text": "TEXT", "blob": "BLOB", "real": "REAL", "clustered": " WITHOUT ROWID"}


def connect(path: Path) -> sqlite3.Connection:
    """Creates or migrates the store. A file that is not one is refused before anything is written to it."""
    # Only a file that this call creates is opened by hand: closing any descriptor drops a process's locks on it.
    with suppress(FileExistsError):
        os.close(os.open(path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))
    db = sqlite3.connect(path, timeout=BUSY_SECONDS, isolation_level=None)
    try:
        outdated = _migrations(db, path)
        _use_wal(db)
        db.execute("PRAGMA synchronous = FULL")
        if outdated:
            db.execute("BEGIN IMMEDIATE")
            for sql in _migrations(db, path):
                db.execute(sql)
            db.execute(f"PRAGMA application_id = {_APPLICATION_ID}")
            db.execute(f"PRAGMA user_version = {len(MIGRATIONS)}")
            db.execute("COMMIT")
    except BaseException:
        db.close()
        raise
    return db


def _migrations(db: sqlite3.Connection, path: Path) -> list[str]:
    application, version, tables = db.execute(
        "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
    ).fetchone()
    if application != _APPLICATION_ID and (application or version or tables):
        raise HandrailError("STORAGE_UNAVAILABLE", f"{path} is not a Handrail store; give store= a file of its own")
    return statements_from(version, str(path), **_WORDS)


def _use_wal(db: sqlite3.Connection) -> None:
    # SQLite does not wait for the lock that this change needs, so processes that start together take turns.
    deadline = time.monotonic() + BUSY_SECONDS
    while True:
        try:
            db.execute("PRAGMA journal_mode = WAL")
            return
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                raise
            time.sleep(0.005)


class Presence:
    """A lock that the system drops when its process dies, so that death is noticed at once, with no lease.

    It is SQLite's own lock on an empty file, which works on every platform and between two runtimes in a process.
    """

    def __init__(self, store: Path) -> None:
        self._store = store
        self._held: tuple[Path, sqlite3.Connection] | None = None

    def announce(self, owner: str) -> None:
        if self._held is None:
            path = self._path(owner)
            os.close(os.open(path, os.O_CREAT | os.O_WRONLY, 0o600))
            lock = sqlite3.connect(path, isolation_level=None)
            self._held = (path, lock)
            lock.executescript("PRAGMA journal_mode = OFF; BEGIN EXCLUSIVE")

    def is_alive(self, owner: str) -> bool:
        path = self._path(owner)
        try:
            with closing(sqlite3.connect(f"{path.as_uri()}?mode=ro", uri=True, timeout=0)) as probe:
                probe.execute("PRAGMA user_version")
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode == sqlite3.SQLITE_BUSY:
                return True
            if path.exists():
                raise
        path.unlink(missing_ok=True)
        return False

    def withdraw(self) -> None:
        if self._held:
            path, lock = self._held
            self._held = None
            lock.close()
            path.unlink(missing_ok=True)

    def _path(self, owner: str) -> Path:
        return self._store.with_name(f"{self._store.name}-owner-{owner}")
