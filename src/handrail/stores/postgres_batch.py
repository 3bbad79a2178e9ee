"""Transactions that are asked for together share one of PostgreSQL's, and so its round trips and its sync."""

import asyncio
from collections import Counter, deque
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import psycopg
from msgspec import Struct
lazy from procrastinate import PsycopgConnector
lazy from procrastinate.exceptions import ConnectorException
lazy from procrastinate.jobs import Job
lazy from procrastinate.manager import JobManager

from handrail.stores.postgres_address import Outage
from handrail.stores.postgres_link import COMMITTING, Link
from handrail.stores.postgres_schema import Connection, create_queue, dialect
from handrail.stores.protocol import RunRecord, Stale
from handrail.stores.sql import Statement

QUEUE = "handrail"
TASK = "handrail.work"

_BEGIN = "BEGIN ISOLATION LEVEL READ COMMITTED"

# Each takes a few of the server's lock slots, of which there are 64 for every connection that it allows.
_MOST_TOGETHER = 64
_SETTINGS = f"""SELECT set_config('application_name', '{COMMITTING}', true), set_config('lock_timeout', '20s', true),
    set_config('synchronous_commit', CASE WHEN %s THEN coalesce(nullif(current_setting('synchronous_commit'), 'off'),
    'on') ELSE 'off' END, true)"""
_HOLD_PRINCIPALS = "SELECT count(pg_advisory_xact_lock_shared(hashtextextended(name, 1))) FROM unnest(%b::text[]) name"
_HOLD_NAMES = "SELECT count(pg_advisory_xact_lock(hashtextextended(name, 2))) FROM unnest(%b::text[]) name"
_HOLD_THREADS = "SELECT FROM handrail_threads WHERE journal = ANY(%b::text[]) OR id = ANY(%b::text[]) FOR KEY SHARE"
SHUT_OUT_PRINCIPAL = "SELECT pg_advisory_xact_lock(hashtextextended(%s, 1))"


class Transaction(Struct, eq=False):
    """`names` stand for the rows that another transaction might want too. They are locked first, and in order, so
    that no two processes deadlock. Its `journals`, and the thread and principal of its `run`, are held against removal.
    """

    statements: list[Statement]
    sync: bool
    names: Sequence[str]
    journals: Sequence[str] = ()
    run: RunRecord | None = None
    dispatch: bool = False


class Batcher:
    """One batch is under way at a time, and whatever is asked for meanwhile makes up the next."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._waiting: deque[Transaction] = deque()
        self._outcomes: dict[Transaction, asyncio.Future[Exception | None]] = {}
        self._forsaken: set[asyncio.Future[Exception | None]] = set()
        self._task: asyncio.Task[None] | None = None
        self._has_queue = False

    async def submit(self, transaction: Transaction) -> None:
        outcome = self._outcomes[transaction] = self._link.loop.create_future()
        self._waiting.append(transaction)
        if self._task is None or self._task.done():
            self._task = self._link.loop.create_task(self._send_all())
            self._task.add_done_callback(self._on_done)
        try:
            error = await asyncio.shield(outcome)
        except asyncio.CancelledError:
            self._forsaken.add(outcome)
            outcome.add_done_callback(self._forsaken.discard)
            raise
        if error:
            raise error

    async def settled(self) -> None:
        """A caller that was cancelled reads next to learn what became of its commit, so reads wait for those."""
        if self._forsaken:
            await asyncio.wait(self._forsaken)

    async def finish(self) -> None:
        if self._task:
            await asyncio.wait([self._task])

    async def ensure_queue(self) -> None:
        if not self._has_queue:
            await self._link.repeatable(create_queue)
            self._has_queue = True

    async def _send_all(self) -> None:
        while self._waiting:
            await self._send([self._waiting.popleft() for _ in range(min(len(self._waiting), _MOST_TOGETHER))])

    def _on_done(self, task: asyncio.Task[None]) -> None:
        if task.cancelled():
            self._waiting.clear()
            self._settle(list(self._outcomes), self._link.address.unavailable("it was closed"))

    async def _send(self, batch: list[Transaction]) -> None:
        try:
            refused = await self._attempt(batch)
        except Exception as error:
            is_deadlock = isinstance(error.__cause__, psycopg.errors.DeadlockDetected)
            if not is_deadlock and (isinstance(error, Outage) or len(batch) == 1):
                return self._settle(batch, error)
            # The fault may be one transaction's alone.
            for transaction in batch:
                await self._send([transaction])
            return None
        if not refused:
            return self._settle(batch, None)
        # One may have been refused only because of another, which has now been rolled back with it.
        wanted = Counter(name for transaction in refused for name in set(transaction.names))
        doubted = [transaction for transaction in refused if any(wanted[name] > 1 for name in transaction.names)]
        self._settle([transaction for transaction in refused if transaction not in doubted], Stale())
        self._waiting.extendleft(transaction for transaction in reversed(batch) if transaction not in refused)
        for transaction in doubted:
            await self._send([transaction])
        return None

    async def _attempt(self, batch: list[Transaction]) -> list[Transaction]:
        """Commits them all, or else none, and gives those that were refused."""
        is_in_doubt = False

        async def transact(connection: Connection) -> list[Transaction]:
            nonlocal is_in_doubt
            if is_in_doubt:
                raise self._link.address.unavailable("the connection was lost during a commit")
            try:
                if refused := await _execute(connection, batch):
                    return refused
                if runs := [each.run for each in batch if each.dispatch and each.run]:
                    await _defer(connection, runs)
                is_in_doubt = True
                await connection.commit()
                return []
            finally:
                with suppress(psycopg.Error):
                    await connection.rollback()

        if any(transaction.dispatch for transaction in batch):
            await self.ensure_queue()
        return await self._link.repeatable(transact)

    def _settle(self, transactions: list[Transaction], error: Exception | None) -> None:
        for transaction in transactions:
            self._outcomes.pop(transaction).set_result(error)


def principal_name(tenant: str, subject: str) -> str:
    return f"{tenant}\n{subject}"


async def _execute(connection: Connection, batch: list[Transaction]) -> list[Transaction]:
    runs = [each.run for each in batch if each.run]
    checked: list[tuple[Transaction, psycopg.AsyncCursor[Any]]] = []
    async with connection.pipeline():
        await connection.execute(_BEGIN)
        await connection.execute(_SETTINGS, (any(each.sync for each in batch),))
        await connection.execute(_HOLD_PRINCIPALS, (sorted({principal_name(r.tenant, r.subject) for r in runs}),))
        await connection.execute(_HOLD_NAMES, (sorted({name for each in batch for name in each.names}),))
        journals = [journal for each in batch for journal in each.journals]
        await connection.execute(_HOLD_THREADS, (journals, [run.thread for run in runs]))
        for transaction in batch:
            for sql, parameters, must_change in transaction.statements:
                cursor = await connection.execute(dialect(sql), parameters)
                if must_change:
                    checked.append((transaction, cursor))
    return list({transaction: None for transaction, cursor in checked if cursor.rowcount != 1})


async def _defer(connection: Connection, runs: list[RunRecord]) -> None:
    jobs = [
        Job(queue=QUEUE, task_name=TASK, lock=None, queueing_lock=None, task_kwargs={"run": run.id, "root": run.root})
        for run in runs
    ]
    try:
        await JobManager(PsycopgConnector()).batch_defer_jobs_async(jobs, connection)
    except ConnectorException as error:
        raise error.__cause__ or error from None
