"""Copying a SQLite store into an empty PostgreSQL one: all of it, checked row by row, or none of it."""

import sqlite3
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from handrail.errors import HandrailError
from handrail.stores.postgres import PostgresStore
from handrail.stores.postgres_schema import Connection, dialect, escape
from handrail.stores.sqlite_file import Presence, connect

# Called with the rows dealt with so far, and their total. Each row counts twice: copied, then verified.
Progress = Callable[[int, int], None]

# Each table, and its primary key.
TABLES = {
    "journal": "journal, seq",
    "threads": "id",
    "runs": "id",
    "keys": "hash",
    "waits": "id",
    "budgets": "name",
    "documents": "kind, key",
}
_ROWS_AT_ONCE = 256


async def copy_store(source: Path, target: PostgresStore, progress: Progress) -> dict[str, int]:
    """Gives the number of rows in each table. Nothing can write to either store meanwhile."""
    with _held(source) as db:
        counts = {table: db.execute(f"SELECT count(*) FROM {table}").fetchone()[0] for table in TABLES}
        done, total = 0, 2 * sum(counts.values())

        def pages(table: str) -> Iterator[list[tuple[Any, ...]]]:
            nonlocal done
            cursor = db.execute(f"SELECT * FROM {table} ORDER BY {TABLES[table]}")
            while rows := cursor.fetchmany(_ROWS_AT_ONCE):
                yield [tuple(map(escape, row)) for row in rows]
                progress(done := done + len(rows), total)

        async with target.link.connection() as connection, connection.transaction():
            for table in TABLES:
                await _claim(connection, table, target.address.name)
            for table in TABLES:
                async with connection.cursor().copy(f"COPY handrail_{table} FROM STDIN") as copy:
                    for page in pages(table):
                        for row in page:
                            await copy.write_row(row)
            for table in TABLES:
                await _verify(connection, table, pages(table))
                await connection.execute(f"ANALYZE handrail_{table}")
    return counts


@contextmanager
def _held(source: Path) -> Iterator[sqlite3.Connection]:
    if not source.is_file():
        raise HandrailError("NOT_FOUND", f"there is no store at {source}")
    try:
        with closing(connect(source)) as db:
            db.execute("BEGIN IMMEDIATE")
            owners = db.execute("SELECT DISTINCT owner FROM runs WHERE status = 'running' AND owner IS NOT NULL")
            if any(Presence(source).is_alive(owner) for (owner,) in owners.fetchall()):
                raise HandrailError("CONFLICT", f"a process is running a turn in {source}; stop it, then copy")
            yield db
    except sqlite3.Error as error:
        raise HandrailError("STORAGE_UNAVAILABLE", f"cannot read the store {source}: {error}") from error


async def _claim(connection: Connection, table: str, store: str) -> None:
    await connection.execute(dialect(f"LOCK TABLE {table} IN EXCLUSIVE MODE"))
    if (await connection.execute(dialect(f"SELECT FROM {table} LIMIT 1"))).rowcount:
        raise HandrailError("CONFLICT", f"{store} already has rows in handrail_{table}; copy into an empty store")


async def _verify(connection: Connection, table: str, pages: Iterator[list[tuple[Any, ...]]]) -> None:
    async with connection.cursor(f"verify_{table}", binary=True) as cursor:
        await cursor.execute(dialect(f"SELECT * FROM {table} ORDER BY {TABLES[table]}"))
        for page in pages:
            if await cursor.fetchmany(len(page)) != page:
                break
        else:
            if await cursor.fetchone() is None:
                return
    raise HandrailError("STORAGE_UNAVAILABLE", f"the copy of {table} differs from its source, so nothing was kept")
