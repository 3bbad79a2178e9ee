"""The shared SQL in PostgreSQL's words, and creating or migrating the tables that it needs."""

import os
import re
from functools import lru_cache
from pathlib import Path
from typing import Any

from psycopg import AsyncConnection
lazy from procrastinate.schema import SchemaManager

from handrail.errors import HandrailError
from handrail.stores.schema import MIGRATIONS, statements_from

Connection = AsyncConnection[tuple[Any, ...]]

# After a burst the planner still takes the queue for empty, and would sort all of it for each job.
_TUNE_QUEUE = "ALTER FUNCTION procrastinate_fetch_job_v2 SET enable_sort = off"
# That setting also tells our queue from an application's own, which is the application's to migrate.
_OUR_OLDER_QUEUE = """
SELECT FROM pg_proc fetching JOIN pg_namespace ON pg_namespace.oid = pronamespace
WHERE proname = 'procrastinate_fetch_job_v2' AND nspname = ANY(current_schemas(false))
AND 'enable_sort=off' = ANY(proconfig) AND NOT EXISTS (
    SELECT FROM pg_proc WHERE proname = 'procrastinate_defer_jobs_v2' AND pronamespace = fetching.pronamespace
)"""

# "C" sorts by bytes, as SQLite does. Queues and pages are in the order of their ids, whatever the server's locale.
_WORDS = {"text": 'TEXT COLLATE "C"', "blob": "BYTEA", "real": "DOUBLE PRECISION", "clustered": ""}
_NAMES = re.compile(
    r"\b(FROM|INTO|UPDATE|JOIN|TABLE|EXISTS|INDEX|ON) "
    r"(?=(?:journal|threads|runs|keys|waits|budgets|documents|doomed|owners|format)(?:\b|_))"
)
_OWN_TABLES = (
    "CREATE TABLE format (version INTEGER NOT NULL, channel TEXT NOT NULL)",
    "CREATE TABLE owners (id TEXT PRIMARY KEY, backend INTEGER, beat TIMESTAMPTZ NOT NULL)",
    # These keep what is polled cheap however long the queue is.
    "CREATE INDEX runs_running ON runs (owner) WHERE status = 'running'",
    "CREATE INDEX runs_cancelled ON runs (owner) WHERE cancel = 1 AND status IN ('queued', 'running')",
)
_ONE_AT_A_TIME = "SELECT pg_advisory_xact_lock(hashtextextended('handrail schema', 0))"


@lru_cache(maxsize=256)
def dialect(sql: str) -> str:
    """Tables and indexes get a prefix, since the database may be the application's too."""
    return _NAMES.sub(r"\1 handrail_", sql).replace("?", "%s")


def escape(value: Any) -> Any:
    """PostgreSQL's text cannot hold NUL. This spelling of it keeps the order of keys."""
    return value.replace("\1", "\1\3").replace("\0", "\1\2") if type(value) is str else value


def unescape(value: Any) -> Any:
    return value.replace("\1\2", "\0").replace("\1\3", "\1") if type(value) is str else value


async def migrate(connection: Connection, store: str) -> str:
    """Brings the tables up to date, and gives the store's channel.

    Any role may listen on a channel that it can name, so the name is a secret that only the tables' readers learn.
    """
    version, channel = await _format(connection)
    if not statements_from(version, store, **_WORDS):
        return channel
    if (encoding := connection.info.parameter_status("server_encoding")) not in ("UTF8", "SQL_ASCII"):
        raise HandrailError("STORAGE_UNAVAILABLE", f"{store} has the encoding {encoding}; create it with UTF8")
    async with connection.transaction():
        await _take_turns(connection)
        version, channel = await _format(connection)
        for sql in (*statements_from(version, store, **_WORDS), *(() if version else _OWN_TABLES)):
            await connection.execute(dialect(sql))
        channel = channel or f"handrail_{os.urandom(16).hex()}"
        await connection.execute("DELETE FROM handrail_format")
        await connection.execute("INSERT INTO handrail_format VALUES (%s, %s)", (len(MIGRATIONS), channel))
    return channel


async def create_queue(connection: Connection) -> None:
    """Adds procrastinate's tables unless they are there, and migrates them if Handrail added them."""
    if await _queue_scripts(connection):
        async with connection.transaction():
            await _take_turns(connection)
            for script in await _queue_scripts(connection):
                await connection.execute(script, prepare=False)


async def _queue_scripts(connection: Connection) -> list[str]:
    if not await has_table(connection, "procrastinate_jobs"):
        return [SchemaManager.get_schema(), _TUNE_QUEUE]
    if not (await connection.execute(_OUR_OLDER_QUEUE)).rowcount:
        return []
    newer = (path for path in sorted(Path(SchemaManager.get_migrations_path()).glob("*.sql")) if path.name > "03.11")
    # One transaction leaves no queue half migrated, and finished jobs are deleted, so its lock is short.
    return [*(path.read_text().replace(" CONCURRENTLY", "") for path in newer), _TUNE_QUEUE]


async def _take_turns(connection: Connection) -> None:
    await connection.execute("SET TRANSACTION ISOLATION LEVEL READ COMMITTED")
    await connection.execute("SET LOCAL idle_in_transaction_session_timeout = '15s'")
    await connection.execute(_ONE_AT_A_TIME)


async def _format(connection: Connection) -> tuple[int, str]:
    if not await has_table(connection, "handrail_format"):
        return 0, ""
    return (await (await connection.execute("SELECT version, channel FROM handrail_format")).fetchall())[0]


async def has_table(connection: Connection, name: str) -> bool:
    # to_regclass() answers from a cache, which does not show what was created while this waited for its turn.
    sql = "SELECT FROM pg_tables WHERE tablename = %s AND schemaname = ANY(current_schemas(false))"
    return bool((await connection.execute(sql, (name,))).rowcount)
