"""Stores that earlier versions wrote are opened, migrated and continued."""

import asyncio
import sqlite3
from contextlib import closing

import pytest

from handrail.stores import schema
from tests.fixtures.stored import FOLDER, Application, restore
from tests.runtime.desk import ANN, assert_every_call_is_answered_once, reaches, refused, said

VERSION = len(schema.MIGRATIONS)

# Each thread's latest run, as it was stored: its status, its path and its cost.
STORED = {
    "completed": ("completed", "billing", 2),
    "moved": ("handed_off", "triage claims", 15),
    "waiting": ("waiting", "triage billing", 6),
    "child": ("waiting", "triage billing", 8),
    "rejected": ("completed", "triage billing", 8),
    "contract": ("completed", "triage audited", 17),
    "failed": ("failed", "triage", 0),
    "blocked": ("failed", "triage", 4),
    "person": ("waiting", "triage staff", 4),
    "released": ("completed", "triage staff triage", 6),
    "imported": ("completed", "triage billing", 0),
    "long": ("completed", "triage", 2),
    "dead in lookup": ("running", "triage", 2),
    "dead in refund": ("running", "triage billing", 11),
}


@pytest.fixture(params=range(1, VERSION + 1))
def path(request, tmp_path):
    restore(FOLDER / f"format-{request.param}.sql", tmp_path / "desk.db")
    return tmp_path / "desk.db"


def layout(path):
    with closing(sqlite3.connect(path)) as db:
        tables = db.execute("SELECT name, sql FROM sqlite_master ORDER BY name").fetchall()
        return db.execute("PRAGMA user_version").fetchone()[0], tables


def migrate_with(monkeypatch, *statements):
    migrations = (*schema.MIGRATIONS, statements)
    for module in ("schema", "sqlite_file"):
        monkeypatch.setattr(f"handrail.stores.{module}.MIGRATIONS", migrations)


async def latest(runtime, thread):
    return await runtime.inspect((await runtime.timeline(thread))[-1].run)


async def test_all_of_it_reads_as_it_was_written(path):
    async with (application := Application(path)).runtime as runtime:
        results = {thread: await latest(runtime, thread) for thread in STORED}
        assert {t: (r.status, " ".join(r.path), r.usage.cost_micros) for t, r in results.items()} == STORED
        assert {thread.id for thread in await runtime.threads()} == {*STORED, results["moved"].to_thread}
        for thread in await runtime.threads():
            assert_every_call_is_answered_once(await runtime.messages(thread.id))
            assert_every_call_is_answered_once(await runtime.messages(thread.id, as_seen_by=thread.holder or "triage"))
        assert (await runtime.state("completed"), await runtime.spent("team")) == ({"plan": "gold", "refunded": 50}, 17)
        assert (await runtime.messages("completed"))[-2].media[0].data == b"\x89PNG"
        assert len(said(await runtime.messages("long"))) == 40
        verdicts = [(record.verdict, record.stage) for record in await runtime.audit("contract")]
        assert verdicts == [("rejected", None), ("accepted", "done")]
    assert application.model.requests == []


async def test_its_unfinished_runs_go_on(path):
    async with (application := Application(path)).runtime as runtime:
        recovered = {result.thread: result.status for result in await runtime.recover()}
        assert recovered == {"dead in lookup": "completed", "dead in refund": "waiting"}
        assert application.effects == ["lookup", "refund"]
        waits = {wait.thread: wait for wait in await runtime.waits()}
        results = [
            await runtime.resolve(waits.pop("dead in refund").id, by="sam", done=True),
            await runtime.release(waits.pop("person").id, "triage", by="sam"),
            *[await runtime.approve(wait.id, by="sam", digest=wait.digest) for wait in waits.values()],
        ]
        assert [result.status for result in results] == ["completed"] * 4
        assert application.effects == ["lookup"] + ["refund"] * 3
        queued = await runtime.send("waiting", "Goodbye", **ANN)
        await reaches(runtime, queued.run, "completed")
        assert said(await runtime.messages("waiting")) == ["billing large", "Thanks", "Goodbye"]


async def test_its_idle_threads_go_on_under_the_same_holders_keys_and_restrictions(path):
    async with (application := Application(path)).runtime as runtime:
        again = await runtime.send("completed", "billing 4242424242424242 small", key="first", **ANN)
        assert (again.output, application.model.requests) == ("billing answers", [])
        holders = {"moved": "claims", "contract": "audited", "imported": "billing", "long": "triage"}
        for thread, holder in (holders | {"completed": "billing"}).items():
            assert (await runtime.send(thread, "Let us chat", **ANN)).output == f"{holder} answers"
        _, contract, imported, _, completed = application.model.requests
        assert [[spec.name for spec in request.tools] for request in (contract, completed)] == [["refund"]] * 2
        assert "4242" not in repr(completed.messages) and said(imported.messages) == ["Hello.", "Let us chat"]
        assert await runtime.spent("team") == 19


@pytest.mark.parametrize("is_next_version", [False, True])
async def test_once_opened_it_is_laid_out_like_a_new_store(path, monkeypatch, is_next_version):
    if is_next_version:
        migrate_with(monkeypatch, "ALTER TABLE threads ADD COLUMN label {text}")

    async def threads(store):
        async with Application(store).runtime as runtime:
            return len(await runtime.threads())

    fresh = path.with_name("fresh.db")
    assert await asyncio.gather(*map(threads, [path] * 4 + [fresh])) == [len(STORED) + 1] * 4 + [0]
    assert layout(path) == layout(fresh) and layout(path)[0] == VERSION + is_next_version


async def test_a_migration_that_fails_changes_nothing(path, monkeypatch):
    before = layout(path)
    migrate_with(monkeypatch, "DROP TABLE waits", "ALTER TABLE missing ADD COLUMN label {text}")
    async with Application(path).runtime as runtime:
        with refused("STORAGE_UNAVAILABLE", "missing"):
            await runtime.threads()
    assert layout(path) == before
