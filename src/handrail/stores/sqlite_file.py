"""A SQLite store's files: opening them safely, and telling whether another process that uses them still lives."""

import os
import re
import sqlite3
import time
from contextlib import closing, suppress
from pathlib import Path

from handrail.errors import HandrailError
from handrail.stores.schema import MIGRATIONS, statements_from

BUSY_SECONDS = 5.0
_APPLICATION_ID = int.from_bytes(b"HRai")
_OWNER = re.compile("[0-9a-f]{16}")
_WORDS = {"text": "TEXT", "blob": "BLOB", "real": "REAL", "clustered": " WITHOUT ROWID"}


def connect(path: Path) -> sqlite3.Connection:
    """Creates or migrates the store. A file that is not one is refused before anything is written to it."""
    if path.is_dir():
        raise HandrailError("STORAGE_UNAVAILABLE", f"cannot use the store {path}: it is a folder; name a file in it")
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


def note_removal(db: sqlite3.Connection) -> None:
    """Part of a removal's transaction, so that if its `scrub` is cut short the next one knows."""
    db.execute("INSERT INTO documents (kind, key, body, tenant) VALUES ('unscrubbed', hex(randomblob(8)), x'', '')")


def scrub(db: sqlite3.Connection) -> None:
    """Copies of deleted rows linger in free pages, in the unused parts of live ones, and in the log.

    Only rewriting the file reaches them all, so it is done only if a removal has been noted.
    """
    if notes := db.execute("SELECT key FROM documents WHERE kind = 'unscrubbed'").fetchall():
        db.execute("VACUUM")
        if db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]:
            raise sqlite3.OperationalError("a reader keeps removed content in its log; erase or purge again")
        db.executemany("DELETE FROM documents WHERE kind = 'unscrubbed' AND key = ?", notes)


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
        """Takes this owner's lock, and clears away the files of the dead.

        The caller holds the store's write lock, so no file is found between being made and being locked.
        """
        if self._held:
            return
        prefix = self._path("").name
        for name in os.listdir(self._store.parent):
            if name.startswith(prefix) and _OWNER.fullmatch(other := name.removeprefix(prefix)):
                with suppress(sqlite3.Error, OSError):
                    self.is_alive(other)
        path = self._path(owner)
        os.close(os.open(path, os.O_CREAT | os.O_WRONLY, 0o600))
        lock = sqlite3.connect(path, isolation_level=None)
        try:
            lock.executescript("PRAGMA journal_mode = OFF; BEGIN EXCLUSIVE")
        except BaseException:
            lock.close()
            raise
        self._held = (path, lock)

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
