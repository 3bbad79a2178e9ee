"""A store in one SQLite file. One thread does all of its I/O, so that commits made together share a sync."""

import asyncio
import os
import sqlite3
import threading
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any

from msgspec import Struct

from handrail.errors import HandrailError
from handrail.stores.protocol import Doomed, Stale
from handrail.stores.sql import SQLStore, Statement
from handrail.stores.sqlite_file import Presence, connect, note_removal, scrub


class _Job(Struct):
    """A transaction's statements, or else a function of the worker. One with neither stops it."""

    future: asyncio.Future[Any]
    statements: list[Statement] | None = None
    sync: bool = False
    work: Callable[[_Worker], Any] | None = None
    outcome: Any = None


class SQLiteStore(SQLStore):
    needs_principal = has_workers = False

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(os.path.expanduser(path)).resolve()
        self._worker: _Worker | None = None

    @property
    def owner(self) -> str:
        return self._running_worker().owner

    async def is_alive(self, owner: str) -> bool:
        return bool(await self._submit(work=lambda worker: worker.presence.is_alive(owner)))

    async def close(self) -> None:
        if self._worker:
            stopped, self._worker = self._submit(), None
            await stopped

    async def _query(self, sql: str, parameters: tuple[Any, ...] = ()) -> list[tuple[Any, ...]]:
        return list(await self._submit(work=lambda worker: worker.db.execute(sql, parameters).fetchall()))

    def _transact(self, statements: list[Statement], sync: bool) -> Awaitable[None]:
        return self._submit(statements, sync)

    async def _remove(self, statements: list[Statement], count: str, doomed: Doomed) -> int:
        return int(await self._submit(work=lambda worker: worker.remove(statements, count)))

    def _submit(
        self,
        statements: list[Statement] | None = None,
        sync: bool = False,
        work: Callable[[_Worker], Any] | None = None,
    ) -> asyncio.Future[Any]:
        future = asyncio.get_running_loop().create_future()
        self._running_worker().jobs.put(_Job(future, statements, sync, work))
        return future

    def _running_worker(self) -> _Worker:
        if self._worker is None:
            self._worker = _Worker(self.path)
            self._worker.start()
        elif self._worker.pid != os.getpid():
            raise HandrailError(
                "STORAGE_UNAVAILABLE",
                f"{self.path} was open when this process forked; close the runtime before forking",
            )
        return self._worker


class _Worker(threading.Thread):
    def __init__(self, path: Path) -> None:
        super().__init__(name="handrail-sqlite", daemon=True)
        self.jobs: SimpleQueue[_Job] = SimpleQueue()
        self.owner = os.urandom(8).hex()
        self.pid = os.getpid()
        self.presence = Presence(path)
        self._path = path
        self._db: sqlite3.Connection | None = None
        self._syncing = True

    @property
    def db(self) -> sqlite3.Connection:
        self._db = self._db or connect(self._path)
        return self._db

    def run(self) -> None:
        stopping = False
        while not stopping:
            batch = [self.jobs.get()]
            with suppress(Empty):
                for _ in range(self.jobs.qsize()):
                    batch.append(self.jobs.get_nowait())
            # Writes go first, so that a read sees every commit that was asked for before it.
            if writes := [job for job in batch if job.statements is not None]:
                self._write(writes)
            for job in batch:
                if job.work:
                    job.outcome = self._guarded(job.work, self)
                elif job.statements is None:
                    stopping = True
            if stopping:
                self._guarded(_Worker._close, self)
            _deliver(batch)
            del batch, writes, job

    def _close(self) -> None:
        if self._db:
            self._db.close()
        self.presence.withdraw()

    def _guarded(self, work: Callable[[Any], Any], argument: Any) -> Any:
        """The work's result, or the exception that its caller is to get."""
        try:
            return work(argument)
        except Exception as error:
            if self._db:
                with suppress(sqlite3.Error):
                    self._db.rollback()
            if not isinstance(error, sqlite3.Error | OSError):
                return error
            cause = error.strerror if isinstance(error, OSError) else str(error)
            if cause == "file is not a database":
                cause = "it is not a Handrail store"
            return HandrailError("STORAGE_UNAVAILABLE", f"cannot use the store {self._path}: {cause}")

    def _write(self, jobs: list[_Job]) -> None:
        failure = self._guarded(self._write_together, jobs)
        # Unless the store itself is at fault, one commit is, and the others must not fail with it.
        if failure and not isinstance(failure, HandrailError) and len(jobs) > 1:
            failure = self._guarded(self._write_each, jobs)
        for job in jobs if failure else ():
            job.outcome = failure

    def _write_together(self, jobs: list[_Job]) -> None:
        """One call for each kind of statement. If any is refused, it is not known whose it was."""
        kinds: dict[tuple[str, bool], list[tuple[Any, ...]]] = {}
        for job in jobs:
            for sql, parameters, must_change in job.statements or ():
                kinds.setdefault((sql, must_change), []).append(parameters)
        db = self._begin(jobs)
        for (sql, must_change), rows in kinds.items():
            if db.executemany(sql, rows).rowcount != len(rows) and must_change:
                raise Stale
        db.commit()

    def _write_each(self, jobs: list[_Job]) -> None:
        db = self._begin(jobs)
        for job in jobs:
            db.execute("SAVEPOINT job")
            try:
                for sql, parameters, must_change in job.statements or ():
                    if db.execute(sql, parameters).rowcount != 1 and must_change:
                        raise Stale
            except (Stale, OverflowError, UnicodeError) as error:
                db.execute("ROLLBACK TO job")
                job.outcome = error
            db.execute("RELEASE job")
        db.commit()

    def _begin(self, jobs: list[_Job] | None) -> sqlite3.Connection:
        db = self.db
        sync = jobs is None or any(job.sync for job in jobs)
        if sync != self._syncing:
            db.execute("PRAGMA synchronous = FULL" if sync else "PRAGMA synchronous = NORMAL")
            self._syncing = sync
        db.execute("BEGIN IMMEDIATE")
        self.presence.announce(self.owner)
        return db

    def remove(self, statements: list[Statement], count: str) -> int:
        db = self._begin(None)
        changed = [db.execute(sql, parameters).rowcount > 0 for sql, parameters, _ in statements]
        if any(changed):
            note_removal(db)
        db.commit()
        scrub(db)
        return int(db.execute(count).fetchone()[0])


def _deliver(batch: list[_Job]) -> None:
    by_loop: dict[asyncio.AbstractEventLoop, list[_Job]] = {}
    for job in batch:
        by_loop.setdefault(job.future.get_loop(), []).append(job)
    for loop, jobs in by_loop.items():
        with suppress(RuntimeError):  # The loop has closed, so nobody is waiting.
            loop.call_soon_threadsafe(_settle, jobs)


def _settle(jobs: list[_Job]) -> None:
    for job in jobs:
        if job.future.cancelled():
            continue
        if isinstance(job.outcome, Exception):
            job.future.set_exception(job.outcome)
        else:
            job.future.set_result(job.outcome)
