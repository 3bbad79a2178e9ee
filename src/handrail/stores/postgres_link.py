"""A process's connections to PostgreSQL: a pool for its work, and one of its own that listens and shows it alive."""

import asyncio
import logging
import os
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any

import psycopg
from psycopg import AsyncConnection, sql
from psycopg_pool import AsyncConnectionPool

from handrail.errors import HandrailError
from handrail.stores.postgres_address import Address, Outage
from handrail.stores.postgres_schema import Connection, migrate

Listener = Callable[[str], None]

POOL_SIZE = 8
BEAT_SECONDS = 2.0
STALL_SECONDS = 15.0
# The name that a connection bears while it holds locks.
COMMITTING = "handrail commit"

_RECONNECT_SECONDS = 0.25
_POOL_WAIT_SECONDS = 15.0

_BEAT = (
    "INSERT INTO handrail_owners VALUES (%s, %s, now())"
    " ON CONFLICT (id) DO UPDATE SET backend = excluded.backend, beat = excluded.beat RETURNING beat"
)
_FORGET_THE_LONG_DEAD = "DELETE FROM handrail_owners WHERE beat < now() - interval '1 day'"
# A process that stalls in a commit would keep its locks, and PostgreSQL has no timeout for the middle of a pipeline.
_END_STALLED_COMMITS = f"""
    SELECT pg_terminate_backend(pid) FROM pg_stat_activity
    WHERE application_name = '{COMMITTING}' AND datname = current_database() AND usename = current_user
    AND wait_event_type = 'Client' AND greatest(query_start, state_change) < now() - interval '5 seconds'"""

log = logging.getLogger("handrail")


class Link:
    """It connects when first used, and keeps connecting until it is closed. It belongs to one event loop.

    `back_at` is the server's time when this process last got its connection back.
    """

    def __init__(self, address: Address, on_broadcast: Listener) -> None:
        self.address = address
        self.owner = os.urandom(8).hex()
        self.loop = asyncio.get_running_loop()
        self.pid = os.getpid()
        self.channel = ""
        self.back_at: Any = None
        self.listeners: dict[str, Listener] = {}
        self._on_broadcast = on_broadcast
        self._pool: AsyncConnectionPool[Connection] | None = None
        self._outcome: asyncio.Future[HandrailError | None] = self.loop.create_future()
        self._keeper: asyncio.Task[None] | None = None
        self._is_closing = False

    @asynccontextmanager
    async def connection(self) -> AsyncIterator[Connection]:
        """One from the pool. Whatever goes wrong with it is raised as STORAGE_UNAVAILABLE."""
        pool = await self._open_pool()
        try:
            connection = await pool.getconn()
            try:
                yield connection
            finally:
                await pool.putconn(connection)
                if connection.broken:
                    await pool.drain()  # The idle ones have most likely gone the same way.
        except psycopg.Error as error:
            raise self.address.unavailable(error) from error

    async def repeatable[T](self, work: Callable[[Connection], Awaitable[T]]) -> T:
        """Does work that is safe to do twice, so that a connection which died while idle troubles nobody."""
        used = None
        try:
            async with self.connection() as used:
                return await work(used)
        except HandrailError:
            if used is None or not used.broken:
                raise
        async with self.connection() as connection:
            return await work(connection)

    async def close(self) -> None:
        self._is_closing = True
        if self._pool:
            with suppress(HandrailError):
                async with self.connection() as connection:
                    await connection.execute("DELETE FROM handrail_owners WHERE id = %s", (self.owner,))
        while self._keeper and not self._keeper.done():
            self._keeper.cancel()
            await asyncio.wait([self._keeper], timeout=1)

    async def _open_pool(self) -> AsyncConnectionPool[Connection]:
        while self._pool is None:
            # An event loop that is ending cancels every task, and must not be given new ones.
            if self._is_closing or (self._keeper and self._keeper.cancelled()):
                raise self.address.unavailable("it was closed")
            if self._keeper is None or self._keeper.done():
                self._keeper = self.loop.create_task(self._keep(), name="handrail-postgres")
                self._keeper.add_done_callback(self._on_keeper_done)
            if error := await asyncio.shield(self._outcome):
                raise Outage(error.message)
        return self._pool

    def _tell_callers(self, error: HandrailError | None) -> None:
        self._outcome.set_result(error)
        self._outcome = self.loop.create_future()

    def _on_keeper_done(self, keeper: asyncio.Task[None]) -> None:
        self._tell_callers(self._explained("it was closed" if keeper.cancelled() else keeper.exception() or ""))

    def _explained(self, cause: BaseException | str) -> HandrailError:
        return cause if isinstance(cause, HandrailError) else self.address.unavailable(cause)

    async def _keep(self) -> None:
        while True:
            try:
                async with await AsyncConnection.connect(**self.address.direct, prepare_threshold=None) as direct:
                    await self._serve(direct)
            except (psycopg.Error, HandrailError) as error:
                if not self.channel:
                    raise  # It never worked, so it is tried again only when it is next used.
                self._tell_callers(self._explained(error))
                await asyncio.sleep(_RECONNECT_SECONDS)

    async def _serve(self, direct: Connection) -> None:
        """Returns when the connection is lost. The pool goes with it, since its connections are as likely dead."""
        is_return = bool(self.channel)
        self.channel = await migrate(direct, self.address.name)
        self.listeners[self.channel] = self._on_broadcast
        backend = await _own_backend(direct)
        if backend is None and not is_return:
            log.warning(
                "%s is behind a pooler, so other processes' live text will be missing and their deaths noticed late;"
                " add direct_host= and direct_port= to its URL",
                self.address.name,
            )
        heard: set[str] = set()
        now = await self._beat(direct, backend, heard)
        self.back_at = now if is_return else None
        await direct.execute(_FORGET_THE_LONG_DEAD)
        pool = AsyncConnectionPool[Connection](
            kwargs=self.address.pooled,
            min_size=0,
            max_size=POOL_SIZE,
            open=False,
            configure=_configure,
            timeout=_POOL_WAIT_SECONDS,
            reconnect_timeout=_POOL_WAIT_SECONDS,
        )
        try:
            await pool.open()
            self._pool = pool
            self._tell_callers(None)
            with suppress(psycopg.OperationalError):
                await self._listen(direct, backend, heard)
        finally:
            self._pool = None
            await pool.close(timeout=0.5)

    async def _listen(self, direct: Connection, backend: int | None, heard: set[str]) -> None:
        while True:
            async for notice in direct.notifies(timeout=BEAT_SECONDS):
                if listener := self.listeners.get(notice.channel):
                    self.loop.call_soon(listener, notice.payload)
            if not self._is_closing:
                await self._beat(direct, backend, heard)
                await direct.execute(_END_STALLED_COMMITS)

    async def _beat(self, direct: Connection, backend: int | None, heard: set[str]) -> Any:
        for channel in self.listeners.keys() - heard if backend else ():
            await direct.execute(sql.SQL("LISTEN {}").format(sql.Identifier(channel)))
            heard.add(channel)
        return (await (await direct.execute(_BEAT, (self.owner, backend))).fetchall())[0][0]


async def _own_backend(connection: Connection) -> int | None:
    """The server process behind a connection, or None if a pooler stands between, which makes up an id."""
    [(backend,)] = await (await connection.execute("SELECT pg_backend_pid()", prepare=False)).fetchall()
    return backend if backend == connection.info.backend_pid else None


async def _configure(connection: Connection) -> None:
    connection.prepare_threshold = 2 if await _own_backend(connection) else None
