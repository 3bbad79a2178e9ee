"""Where journals are kept: in memory, in a SQLite file or in PostgreSQL, behind one protocol."""

import os

from handrail.errors import invalid_config, needs_extra
from handrail.stores.protocol import Store
lazy from handrail.stores.memory import MemoryStore
lazy from handrail.stores.sqlite import SQLiteStore

__all__ = ["Store", "is_postgres_url", "open_store"]


def is_postgres_url(location: str) -> bool:
    return location.strip().startswith(("postgresql://", "postgres://"))


def open_store(location: str | os.PathLike[str] | Store) -> Store:
    """The store at a location. Nothing is touched until it is first used."""
    if not isinstance(location, str | os.PathLike):
        if hasattr(location, "commit") and hasattr(location, "rows"):
            return location
    elif location == ":memory:":
        return MemoryStore()
    elif is_postgres_url(str(location)):
        with needs_extra("postgres", "a postgresql:// store"):
            from handrail.stores.postgres import PostgresStore

        return PostgresStore(str(location))
    elif location and "://" not in str(location):
        return SQLiteStore(location)
    raise invalid_config('Runtime: store must be a file\'s path, ":memory:" or a postgresql:// URL')
