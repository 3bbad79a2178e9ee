"""A store in PostgreSQL, which any number of processes on any number of machines may share."""

import asyncio
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import psycopg

from handrail.errors import HandrailError
from handrail.stores.postgres_address import Address, Outage
from handrail.stores.postgres_batch import QUEUE, SHUT_OUT_PRINCIPAL, Batcher, Transaction, principal_name
from handrail.stores.postgres_link import COMMITTING, STALL_SECONDS, Link
from handrail.stores.postgres_schema import Connection, dialect, escape, has_table, unescape
from handrail.stores.protocol import Commit, Doomed, Stale
from handrail.stores.sql import SQLStore, Statement

RETRY_SECONDS = 0.25

# How long an owner is given to connect again: after an outage, and after its connection alone was cut.
_OUTAGE_GRACE_SECONDS = 10.0
_CUT_GRACE_SECONDS = 0.5

_STANDING = f"""
    SELECT id, CASE
        WHEN beat < back THEN CASE WHEN back > now() - interval '{_OUTAGE_GRACE_SECONDS} s' THEN 'alive' END
        WHEN beat < now() - interval '{STALL_SECONDS} s' THEN NULL
        WHEN backend IS NULL OR EXISTS (SELECT FROM pg_stat_get_activity(backend)) THEN 'alive'
        ELSE 'cut off' END
    FROM owners, greatest(pg_postmaster_start_time(), ?::timestamptz) AS back WHERE id = ?"""
_OWNERS = "SELECT DISTINCT owner FROM runs WHERE status = 'running'"
_RUNNING_FOR = "SELECT id FROM runs WHERE status = 'running' AND owner IS NOT DISTINCT FROM ? ORDER BY id"
# A queue can grow far faster than the planner's statistics. EXCEPT cannot be planned as a nested loop, as a join can.
_STRANDED = f"""
    SELECT (SELECT min(id) FROM runs WHERE root = idle.root AND status = 'queued') FROM (
        SELECT root FROM runs WHERE status = 'queued'
        EXCEPT SELECT root FROM runs WHERE status = 'running'
        EXCEPT SELECT (SELECT root FROM threads WHERE id = w.thread) FROM waits w
        EXCEPT SELECT args->>'root' FROM procrastinate_jobs WHERE status = 'todo' AND queue_name = '{QUEUE}'
    ) AS idle ORDER BY 1"""


class PostgresStore(SQLStore):
    """With `is_patient`, a run's commit waits for the database to come back, so that its step is not lost."""

    needs_principal = has_workers = True

    def __init__(self, url: str) -> None:
        self.address = Address.of(url)
        self.is_patient = False
        self.on_broadcast: Callable[[str], None] | None = None
        self._open: tuple[Link, Batcher] | None = None
        self._outbox: list[str] = []
        self._sender: asyncio.Task[None] | None = None

    @property
    def link(self) -> Link:
        return self._opened()[0]

    @property
    def owner(self) -> str:
        return self.link.owner

    async def exists(self) -> bool:
        """Whether the database has a store in it. Unlike every other method, this does not create one."""
        try:
            async with await psycopg.AsyncConnection.connect(**self.address.pooled) as connection:
                return await has_table(connection, "handrail_format")
        except psycopg.Error as error:
            raise self.address.unavailable(error) from error

    async def is_alive(self, owner: str) -> bool:
        """An owner lives while its heartbeat is fresh and its connection open, or it has had no time to reconnect."""
        deadline = time.monotonic() + _CUT_GRACE_SECONDS
        while (found := await self._query(_STANDING, (self.link.back_at, owner))) and found[0][1] == "cut off":
            if time.monotonic() > deadline:
                # Recorded, so that the wait is paid once. The owner's next heartbeat would undo it.
                forget = "DELETE FROM owners WHERE id = ? AND NOT EXISTS (SELECT FROM pg_stat_get_activity(backend))"
                await self._transact([(forget, (owner,), False)], False)
                return False
            await asyncio.sleep(_CUT_GRACE_SECONDS / 5)
        return bool(found and found[0][1])

    async def commit(self, commit: Commit) -> None:
        began = time.monotonic()
        await self._land(commit)
        # If this process stalled meanwhile, the run may be another's by now, and a write must not follow its intent.
        if time.monotonic() - began > _CUT_GRACE_SECONDS and _may_precede_a_write(commit):
            last = commit.rows[-1]
            if await self.head(last.journal) != last.seq + 1:
                raise Stale

    async def _land(self, commit: Commit) -> None:
        statements, journals = list(map(_escaped, self._statements(commit))), [row.journal for row in commit.rows]
        # A crash of the server must not make a budget forget a call that was paid for.
        sync, names = commit.sync or bool(commit.budgets), [escape(name) for name in _names(commit)]
        is_in_doubt = False
        while True:
            try:
                transaction = Transaction(statements, sync, names, journals, commit.run, commit.dispatch)
                return await self._opened()[1].submit(transaction)
            except Stale:
                # An attempt that was cut off may have landed, and so be what this one lost to.
                if is_in_doubt and await self.rows(journals[0], commit.rows[0].seq, 1) == [commit.rows[0]]:
                    return None
                raise
            except Outage:
                if not (self.is_patient and commit.rows):
                    raise
            is_in_doubt = True
            await asyncio.sleep(RETRY_SECONDS)

    async def abandoned(self) -> list[str]:
        """The running runs that no process is at work on."""
        dead = [owner for (owner,) in await self._query(_OWNERS) if owner is None or not await self.is_alive(owner)]
        return [run for owner in dead for (run,) in await self._query(_RUNNING_FOR, (owner,))]

    async def stranded(self) -> list[str]:
        """The queued turns that could begin, but have no job waiting and no run ahead of them."""
        return [run for (run,) in await self._query(_STRANDED)]

    async def ensure_queue(self) -> None:
        await self._opened()[1].ensure_queue()

    def broadcast(self, messages: Sequence[str]) -> None:
        if self._open:
            self._outbox += messages
            if self._sender is None or self._sender.done():
                self._sender = self.link.loop.create_task(self._send_broadcasts(self.link))

    async def close(self) -> None:
        if self._open:
            link, batcher = self._opened()
            try:
                await batcher.finish()
                if self._sender:
                    await asyncio.wait([self._sender])
            finally:
                self._open = self._sender = None
                await link.close()

    def _opened(self) -> tuple[Link, Batcher]:
        link = self._open and self._open[0]
        if link and link.pid != os.getpid():
            raise self.address.unavailable("it was open when this process forked; close the runtime before forking")
        if link and link.loop is not asyncio.get_running_loop():
            if not link.loop.is_closed():
                raise self.address.unavailable("another event loop is using it; give each loop a Runtime of its own")
            self._open = self._sender = None
        if self._open is None:
            link = Link(self.address, lambda message: self.on_broadcast(message) if self.on_broadcast else None)
            self._open = link, Batcher(link)
        return self._open

    async def _query(self, sql: str, parameters: tuple[Any, ...] = ()) -> list[tuple[Any, ...]]:
        async def fetch(connection: Connection) -> list[tuple[Any, ...]]:
            cursor = await connection.execute(dialect(sql), tuple(map(escape, parameters)), binary=True)
            return await cursor.fetchall()

        link, batcher = self._opened()
        await batcher.settled()
        return [tuple(map(unescape, row)) for row in await link.repeatable(fetch)]

    async def _transact(self, statements: list[Statement], sync: bool) -> None:
        # These are rare and change one row, so they name no lock. A deadlock would only split their batch.
        await self._opened()[1].submit(Transaction(list(map(_escaped, statements)), sync, ()))

    async def _remove(self, statements: list[Statement], count: str, doomed: Doomed) -> int:
        """Only writers to the doomed threads are shut out, so removing does not stop everyone else's turns."""
        async with self.link.connection() as connection, connection.transaction():
            await connection.execute("SET TRANSACTION ISOLATION LEVEL READ COMMITTED")
            await connection.execute(f"SET LOCAL application_name = '{COMMITTING}'")
            if who := doomed.principal:
                await connection.execute(SHUT_OUT_PRINCIPAL, (principal_name(who.tenant, who.subject),))
            for sql, parameters, _ in statements:
                for step in _holding(sql):
                    await connection.execute(dialect(step), parameters, prepare=False)
            [(removed,)] = await (await connection.execute(dialect(count), prepare=False)).fetchall()
            await connection.execute(dialect("DROP TABLE doomed"))
        return int(removed)

    async def _send_broadcasts(self, link: Link) -> None:
        while self._outbox:
            messages, self._outbox = self._outbox, []
            with suppress(HandrailError):
                async with link.connection() as connection:
                    sql = "SELECT count(pg_notify(%s, message)) FROM unnest(%b::text[]) message"
                    await connection.execute(sql, (link.channel, messages))


def _may_precede_a_write(commit: Commit) -> bool:
    goes_on = commit.run is None or (commit.run.status == "running" and commit.run.owner is not None)
    return commit.sync and bool(commit.rows) and commit.step == "update" and goes_on


def _names(commit: Commit) -> Iterator[str]:
    yield from (f"journal {row.journal}" for row in commit.rows)
    yield from (f"root {record.root}" for record in (commit.run, commit.new_thread) if record)
    yield from (f"key {key}" for key in (*(key.hash for key in commit.keys), *commit.freed_keys))
    yield from (f"document {document.kind} {document.key}" for document in commit.documents)
    yield from (f"budget {name}" for name, _ in commit.budget_limits)
    yield from (f"budget {name}" for name in commit.budgets if commit.charge)


def _holding(sql: str) -> list[str]:
    """Threads are locked as they are picked, then picked again, since a turn may have begun on one in between."""
    picked = sql.removeprefix("INSERT INTO doomed")
    if picked == sql:
        return [sql]
    spared = f"SELECT id FROM doomed EXCEPT SELECT id FROM ({picked}) AS picked"
    return [f"{sql} FOR UPDATE", f"DELETE FROM doomed WHERE id IN ({spared})"]


def _escaped(statement: Statement) -> Statement:
    return statement[0], tuple(map(escape, statement[1])), statement[2]
