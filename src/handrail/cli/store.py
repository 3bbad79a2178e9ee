"""`handrail store`: commands on a whole store, which need no application."""

import asyncio
from typing import Annotated

import typer
lazy from rich.console import Console
lazy from rich.progress import Progress

from handrail.cli.common import echo
from handrail.errors import invalid_config, needs_extra
from handrail.stores import is_postgres_url
lazy from handrail.stores.sqlite import SQLiteStore

app = typer.Typer(name="store", help="Work on a whole store.", no_args_is_help=True, rich_markup_mode=None)


@app.command()
def copy(
    source: Annotated[str, typer.Argument(metavar="FROM", help="A SQLite store's file.")],
    target: Annotated[str, typer.Argument(metavar="TO", help="The postgresql:// URL of an empty store.")],
) -> None:
    """Copy a SQLite store to PostgreSQL.

    Waiting runs are included, and the copy is verified.
    """
    if "://" in source or not is_postgres_url(target):
        raise invalid_config("FROM must be a SQLite store's file, and TO a postgresql:// URL")
    with needs_extra("postgres", "copying a store"):
        from handrail.stores.copy import copy_store
        from handrail.stores.postgres import PostgresStore

    store, bar = PostgresStore(target), Progress(console=Console(stderr=True))

    def show(done: int, total: int) -> None:
        if not bar.tasks:
            bar.start()
            bar.add_task("")
        bar.update(
            bar.task_ids[0], completed=done, total=total, description="Copying" if done * 2 < total else "Verifying"
        )

    async def run() -> dict[str, int]:
        try:
            return await copy_store(SQLiteStore(source).path, store, show)
        finally:
            if bar.tasks:
                bar.stop()
            await store.close()

    counts = asyncio.run(run())
    shown = ", ".join(f"{table} {count:,}" for table, count in counts.items())
    echo(f"Copied and verified {sum(counts.values()):,} rows in {store.address.name} ({shown}).")
