"""Lends procrastinate the store's connections, and sees it through the database's outages."""

import asyncio
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, LiteralString

import psycopg
from procrastinate import PsycopgConnector
from procrastinate.connector import BaseAsyncConnector, Notify
from procrastinate.exceptions import ConnectorException, NoResult

from handrail.stores.postgres import RETRY_SECONDS, PostgresStore
from handrail.stores.postgres_address import Outage
from handrail.stores.postgres_schema import Connection


class StoreConnector(BaseAsyncConnector):
    """Procrastinate's worker stops at its first failed query, so while the store is patient each is tried again."""

    def __init__(self, store: PostgresStore) -> None:
        self._store = store
        self._queries = PsycopgConnector()

    async def execute_query_all_async(self, query: LiteralString, **arguments: Any) -> list[dict[str, Any]]:
        async def fetch(connection: Connection) -> list[dict[str, Any]]:
            try:
                return list(await self._queries.execute_query_all_async_with_connection(connection, query, **arguments))
            except ConnectorException as error:
                if isinstance(error.__cause__, psycopg.errors.RaiseException):
                    return []  # The job is gone: another worker took it for stalled, and saw to it.
                if isinstance(error.__cause__, psycopg.OperationalError):
                    raise error.__cause__ from None
                raise

        while True:
            try:
                return await self._store.link.repeatable(fetch)
            except Outage:
                if not self._store.is_patient:
                    raise
            await asyncio.sleep(RETRY_SECONDS)

    async def execute_query_one_async(self, query: LiteralString, **arguments: Any) -> dict[str, Any]:
        if found := await self.execute_query_all_async(query, **arguments):
            return found[0]
        raise NoResult

    async def execute_query_async(self, query: LiteralString, **arguments: Any) -> None:
        # A worker that leaves during an outage cannot close its jobs. Others will find them stalled.
        with suppress(Outage):
            await self.execute_query_all_async(query, **arguments)

    async def listen_notify(self, on_notification: Notify, channels: Iterable[str]) -> None:
        heard: asyncio.Queue[tuple[str, str]] = asyncio.Queue()
        listeners, channels = self._store.link.listeners, list(channels)
        for channel in channels:
            listeners[channel] = lambda payload, channel=channel: heard.put_nowait((channel, payload))  # type: ignore[misc]
        try:
            while True:
                channel, payload = await heard.get()
                await on_notification(channel=channel, payload=payload)
        finally:
            for channel in channels:
                listeners.pop(channel, None)
