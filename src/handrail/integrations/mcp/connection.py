"""Keeping a server connected for as long as it answers, and ending its process when it does not."""

import asyncio
import contextvars
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any

import anyio
from mcp import Client
from mcp_types import Tool as Listed

MAX_TOOLS = 4096
_GOODBYE_SECONDS = 5

Transport = Callable[[], AbstractAsyncContextManager[Any]]


class Unusable(Exception):
    """The text says what the server did, in words that hold no address, header or text of its own."""


def describe(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, Unusable):
        return str(error)
    if isinstance(error, TimeoutError):
        return "it did not answer in time"
    return (isinstance(error, OSError) and error.strerror) or type(error).__name__


class Connection:
    """The SDK's client must be entered and left by one task, so each has a task of its own."""

    def __init__(self, transport: Transport) -> None:
        self.users = 0
        self.is_retired = False
        self._client: Client | None = None
        self._failure = "it closed the connection"
        self._settled = asyncio.Event()
        self._unwanted = asyncio.Event()
        self._scope = anyio.CancelScope()
        # It outlives the call that happened to open it, so it must not inherit that call's trace.
        self.task = asyncio.create_task(self._hold(transport), context=contextvars.Context())

    async def _hold(self, transport: Transport) -> None:
        try:
            with self._scope:
                async with Client(transport(), cache=None) as self._client:
                    self._settled.set()
                    await self._unwanted.wait()
        except Exception as error:
            self._failure = describe(error)
        finally:
            self._client, self.is_retired = None, True
            self._settled.set()

    async def client(self) -> Client:
        await self._settled.wait()
        if self._client is None:
            raise Unusable(self._failure)
        return self._client

    async def listing(self) -> dict[str, Listed]:
        client, cursor = await self.client(), None
        found: list[Listed] = []
        while True:
            page = await client.list_tools(cursor=cursor)
            found += page.tools
            if len(found) > MAX_TOOLS:
                raise Unusable(f"it lists more than {MAX_TOOLS:,} tools")
            if not (cursor := page.next_cursor):
                return {tool.name: tool for tool in found}

    def retire(self) -> None:
        """It takes no more calls, and closes once those in hand have ended."""
        self.is_retired = True
        if not self.users:
            self._unwanted.set()
            self._scope.deadline = anyio.current_time() + (_GOODBYE_SECONDS if self._client else 0)


class Connections:
    """One server's connections. A connection belongs to the event loop that opened it."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._open: set[Connection] = set()

    @property
    def is_connected(self) -> bool:
        return any(not each.is_retired for each in self._here())

    @asynccontextmanager
    async def borrowed(self) -> AsyncIterator[Connection]:
        """An error or a cancellation retires the connection, since the server may still be at work on the call."""
        await self._until_closed()
        connection = next((each for each in self._here() if not each.is_retired), None) or self._connect()
        connection.users += 1
        try:
            yield connection
        except BaseException:
            connection.is_retired = True
            raise
        finally:
            connection.users -= 1
            if connection.is_retired:
                connection.retire()

    async def close(self) -> None:
        for connection in self._here():
            connection.retire()
        await self._until_closed()

    def _connect(self) -> Connection:
        self._open.add(connection := Connection(self._transport))
        connection.task.add_done_callback(lambda _: self._open.discard(connection))
        return connection

    async def _until_closed(self) -> None:
        if closing := [each.task for each in self._here() if each.is_retired and not each.users]:
            await asyncio.wait(closing)

    def _here(self) -> list[Connection]:
        loop = asyncio.get_running_loop()
        return [each for each in tuple(self._open) if each.task.get_loop() is loop]
