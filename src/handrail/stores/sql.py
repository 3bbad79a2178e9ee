"""The store's logic in SQL that SQLite and PostgreSQL both speak. A subclass supplies the connection."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Iterator
from typing import Any

from msgspec import DecodeError, json
from msgspec.structs import astuple

from handrail.errors import HandrailError
from handrail.journal.values import Wait
from handrail.stores.protocol import Commit, Document, Doomed, Key, Page, Row, RunRecord, Stale, ThreadRecord
from handrail.stores.removal import removal

# SQL, its parameters, and whether the transaction is stale unless it changes exactly one row.
Statement = tuple[str, tuple[Any, ...], bool]

_THREAD = "id, journal, root, tenant, subject, holder, moved_to, base, created_at, updated_at"
_RUN = "id, root, origin, thread, tenant, subject, status, owner, journal, seq, request"
_DOCUMENT = "kind, key, body, tenant, subject, thread"
_UNFINISHED = "status IN ('queued', 'running')"

_FIRST_ROW = "INSERT INTO journal VALUES (?, ?, ?, ?) ON CONFLICT DO NOTHING"
_NEXT_ROW = (
    "INSERT INTO journal SELECT journal, seq + 1, ?, ? FROM journal WHERE journal = ? AND seq = ?"
    " ON CONFLICT DO NOTHING"
)
_NEW_THREAD = f"INSERT INTO threads ({_THREAD}) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT DO NOTHING"
_UPDATE_THREAD = "UPDATE threads SET holder = ?, moved_to = ?, base = ?, updated_at = ? WHERE id = ?"
_QUEUE_RUN = f"INSERT INTO runs ({_RUN}) SELECT ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?"
_BEGIN_RUN = (
    f"{_QUEUE_RUN} WHERE NOT EXISTS (SELECT 1 FROM runs WHERE root = ? AND {_UNFINISHED} AND status = 'queued')"
)
_CLAIM_RUN = (
    "UPDATE runs SET origin = ?, thread = ?, status = ?, owner = ?, journal = ?, seq = ?, request = ?"
    " WHERE id = ? AND status = 'queued'"
)
_UPDATE_RUN = "UPDATE runs SET thread = ?, status = ?, owner = ? WHERE id = ?"
_NEW_DOCUMENT = f"INSERT INTO documents ({_DOCUMENT}) VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT DO NOTHING"
_SET_BUDGET = "INSERT INTO budgets VALUES (?, 0, ?) ON CONFLICT (name) DO UPDATE SET max_micros = excluded.max_micros"
_CHARGE = "UPDATE budgets SET spent_micros = spent_micros + ? WHERE name = ?"

_decode_wait = json.Decoder(Wait).decode


class SQLStore(ABC):
    @property
    @abstractmethod
    def owner(self) -> str: ...

    @abstractmethod
    async def _query(self, sql: str, parameters: tuple[Any, ...] = ()) -> list[tuple[Any, ...]]: ...

    @abstractmethod
    def _transact(self, statements: list[Statement], sync: bool) -> Awaitable[None]:
        """Runs them as one transaction, in any order, or raises `Stale`."""

    @abstractmethod
    async def _remove(self, statements: list[Statement], count: str, doomed: Doomed) -> int:
        """Runs them in order with no other writer, leaves no trace of what went, and answers the `count` query."""

    async def commit(self, commit: Commit) -> None:
        await self._transact(list(self._statements(commit)), commit.sync)

    def _statements(self, commit: Commit) -> Iterator[Statement]:
        for row in commit.rows:
            if row.seq:
                yield _NEXT_ROW, (row.time, row.body, row.journal, row.seq - 1), True
            else:
                yield _FIRST_ROW, astuple(row), True
        if commit.new_thread:
            yield _NEW_THREAD, astuple(commit.new_thread), True
        if thread := commit.thread:
            yield _UPDATE_THREAD, (thread.holder, thread.moved_to, thread.base, thread.updated_at, thread.id), False
        if commit.run and commit.step != "dispatch":
            yield _run_statement(commit.run, commit.step)
        for key in commit.keys:
            yield "INSERT INTO keys VALUES (?, ?, ?) ON CONFLICT DO NOTHING", astuple(key), True
        for key_hash in commit.freed_keys:
            yield "DELETE FROM keys WHERE hash = ?", (key_hash,), False
        for wait in commit.opened:
            who = wait.principal
            values = (wait.id, wait.thread, who.tenant, who.subject, wait.expires_at, json.encode(wait))
            yield "INSERT INTO waits VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT DO NOTHING", values, True
        for wait_id in commit.closed:
            yield "DELETE FROM waits WHERE id = ?", (wait_id,), False
        for document in commit.documents:
            yield _NEW_DOCUMENT, astuple(document), False
        for name_and_limit in commit.budget_limits:
            yield _SET_BUDGET, name_and_limit, False
        for name in sorted(commit.budgets) if commit.charge else ():
            if commit.within_limits:
                yield f"{_CHARGE} AND spent_micros + ? <= max_micros", (commit.charge, name, commit.charge), True
            else:
                yield _CHARGE, (commit.charge, name), False

    async def _attempt(self, statements: list[Statement], sync: bool) -> bool:
        try:
            await self._transact(statements, sync)
        except Stale:
            return False
        return True

    async def rows(self, journal: str, start: int, limit: int) -> list[Row]:
        sql = "SELECT journal, seq, time, body FROM journal WHERE journal = ? AND seq >= ? ORDER BY seq LIMIT ?"
        return [Row(*found) for found in await self._query(sql, (journal, start, limit))]

    async def head(self, journal: str) -> int:
        found = await self._query("SELECT seq FROM journal WHERE journal = ? ORDER BY seq DESC LIMIT 1", (journal,))
        return found[0][0] + 1 if found else 0

    async def thread(self, thread_id: str) -> ThreadRecord | None:
        found = await self._query(f"SELECT {_THREAD} FROM threads WHERE id = ?", (thread_id,))
        return ThreadRecord(*found[0]) if found else None

    async def threads(self, page: Page) -> list[ThreadRecord]:
        where, parameters = _paged(page, "journal < (SELECT journal FROM threads WHERE id = ?)")
        sql = f"SELECT {_THREAD} FROM threads WHERE {where} ORDER BY journal DESC LIMIT ?"
        return [ThreadRecord(*found) for found in await self._query(sql, parameters)]

    async def run(self, run_id: str) -> RunRecord | None:
        found = await self._query(f"SELECT {_RUN} FROM runs WHERE id = ?", (run_id,))
        return RunRecord(*found[0]) if found else None

    async def unfinished(self, root: str | None = None, limit: int | None = None) -> list[RunRecord]:
        # Ordering by root first keeps the query on the small index of unfinished runs.
        where, parameters = (_UNFINISHED, ()) if root is None else (f"{_UNFINISHED} AND root = ?", (root,))
        sql = f"SELECT {_RUN} FROM runs WHERE {where} ORDER BY root, id LIMIT ?"
        found = await self._query(sql, (*parameters, limit or 2**62))
        return sorted((RunRecord(*each) for each in found), key=lambda run: run.id)

    async def disown(self, run_id: str) -> None:
        sql = "UPDATE runs SET owner = NULL WHERE id = ? AND owner = ?"
        await self._transact([(sql, (run_id, self.owner), False)], False)

    async def request_cancel(self, run_id: str) -> None:
        await self._transact([("UPDATE runs SET cancel = 1 WHERE id = ?", (run_id,), False)], True)

    async def cancel_requests(self) -> list[str]:
        sql = f"SELECT id FROM runs WHERE {_UNFINISHED} AND cancel = 1 AND owner = ?"
        return [run_id for (run_id,) in await self._query(sql, (self.owner,))]

    async def key(self, key_hash: str) -> Key | None:
        found = await self._query("SELECT hash, digest, run FROM keys WHERE hash = ?", (key_hash,))
        return Key(*found[0]) if found else None

    async def wait(self, wait_id: str) -> Wait | None:
        found = await self._query("SELECT id, thread, body FROM waits WHERE id = ?", (wait_id,))
        return _wait(*found[0]) if found else None

    async def waits(self, page: Page) -> list[Wait]:
        where, parameters = _paged(page, "id > ?")
        sql = f"SELECT id, thread, body FROM waits WHERE {where} ORDER BY id LIMIT ?"
        return _readable_waits(await self._query(sql, parameters))

    async def expired_waits(self, now: float) -> list[Wait]:
        return _readable_waits(await self._query("SELECT id, thread, body FROM waits WHERE expires_at <= ?", (now,)))

    async def budget(self, name: str) -> tuple[int, int] | None:
        found = await self._query("SELECT spent_micros, max_micros FROM budgets WHERE name = ?", (name,))
        return (found[0][0], found[0][1]) if found else None

    async def document(self, kind: str, key: str) -> Document | None:
        found = await self._query(f"SELECT {_DOCUMENT} FROM documents WHERE kind = ? AND key = ?", (kind, key))
        return Document(*found[0]) if found else None

    async def documents(self, kind: str, page: Page) -> list[Document]:
        where, parameters = _paged(page, "key > ?")
        sql = f"SELECT {_DOCUMENT} FROM documents WHERE kind = ? AND {where} ORDER BY key LIMIT ?"
        return [Document(*found) for found in await self._query(sql, (kind, *parameters))]

    async def swap_document(self, old: Document | None, new: Document | None) -> bool:
        if old is None:
            assert new is not None
            return await self._attempt([(_NEW_DOCUMENT, astuple(new), True)], True)
        change = (
            "UPDATE documents SET body = ?, tenant = ?, subject = ?, thread = ?" if new else "DELETE FROM documents"
        )
        parameters = (*(astuple(new)[2:] if new else ()), old.kind, old.key, old.body)
        return await self._attempt([(f"{change} WHERE kind = ? AND key = ? AND body = ?", parameters, True)], True)

    async def remove(self, doomed: Doomed) -> int:
        return await self._remove(
            [(sql, values, False) for sql, values in removal(doomed)], "SELECT count(*) FROM doomed", doomed
        )


def _wait(name: str, thread: str, body: bytes) -> Wait:
    try:
        return _decode_wait(body)
    except (DecodeError, ValueError, HandrailError) as error:
        message = f"thread {thread}: the record of wait {name} is damaged; restore it, or cancel its run"
        raise HandrailError("STORAGE_UNAVAILABLE", message) from error


def _readable_waits(rows: list[tuple[Any, ...]]) -> list[Wait]:
    """One thread's damage must not hide every other thread's waits."""
    waits = []
    for row in rows:
        try:
            waits.append(_wait(*row))
        except HandrailError as error:
            logging.getLogger("handrail").error("%s", error.message)
    return waits


def _run_statement(run: RunRecord, step: str) -> Statement:
    if step == "update":
        return _UPDATE_RUN, (run.thread, run.status, run.owner, run.id), False
    if step == "claim":
        return (
            _CLAIM_RUN,
            (run.origin, run.thread, run.status, run.owner, run.journal, run.seq, run.request, run.id),
            True,
        )
    return (_BEGIN_RUN, (*astuple(run), run.root), True) if step == "begin" else (_QUEUE_RUN, astuple(run), True)


def _paged(page: Page, after: str) -> tuple[str, tuple[Any, ...]]:
    filters = {"tenant = ?": page.tenant, "subject = ?": page.subject, after: page.after}
    given = {sql: value for sql, value in filters.items() if value is not None}
    return " AND ".join(given) or "1 = 1", (*given.values(), page.limit)
