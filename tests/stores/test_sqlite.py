import asyncio
import os
import sqlite3
import stat
import tempfile
from contextlib import closing
from pathlib import Path

import pytest

from handrail.stores import open_store
from handrail.stores.protocol import Commit, Row
from tests.runtime.desk import ANN, Desk, refused
from tests.runtime.processes import ask_without_privilege, fill_the_disk, pause_in, process


@pytest.fixture
def path(tmp_path):
    return tmp_path / "desk.db"


def execute(path, sql, *parameters):
    with closing(sqlite3.connect(path, isolation_level=None)) as db:
        return db.execute(sql, parameters).fetchall()


def files(folder):
    return {each.name: each.read_bytes() for each in folder.iterdir()}


@pytest.mark.parametrize("name", ["desk.db", "my désk #1?%20.db"])
async def test_the_files_are_made_on_first_use_for_their_owner_alone(tmp_path, name):
    desk = Desk()
    hold = desk.hold("lookup")
    async with desk.runtime(tmp_path / name) as runtime, desk.runtime(tmp_path / name) as other:
        assert list(tmp_path.iterdir()) == []
        await desk.start(runtime)
        assert await other.recover() == []
        assert {stat.S_IMODE(each.stat().st_mode) for each in tmp_path.iterdir()} == {0o600}
        hold.release()
    assert (os.listdir(tmp_path), execute(tmp_path / name, "PRAGMA journal_mode")) == ([name], [("wal",)])


async def test_what_a_killed_process_left_beside_the_store_is_cleared_away(tmp_path, path):
    (mine := tmp_path / "desk.db-owner-notes").write_text("")
    async with process(pause_in, path, "lookup") as other:
        await other.line()
        await other.kill()
    async with (desk := Desk()).runtime(path) as runtime:
        await desk.ask(runtime, thread="other")
    assert set(tmp_path.iterdir()) == {path, mine}


async def test_runtimes_that_create_the_store_together_all_get_it(path):
    async def turn():
        async with (desk := Desk()).runtime(path) as runtime:
            return (await desk.ask(runtime, thread=None)).status

    assert await asyncio.gather(*(turn() for _ in range(8))) == ["completed"] * 8


async def test_commits_made_together_share_a_sync_and_none_blocks_the_loop(path, monkeypatch):
    statements, connect = [], sqlite3.connect

    def traced(*arguments, **options):
        db = connect(*arguments, **options)
        db.set_trace_callback(statements.append)
        return db

    monkeypatch.setattr(sqlite3, "connect", traced)
    store = open_store(path)
    await store.commit(Commit([Row("first", 0, 0.0, b"[]")]))
    with closing(connect(path, isolation_level=None)) as other:
        other.execute("BEGIN IMMEDIATE")
        statements.clear()
        commits = asyncio.gather(*(store.commit(Commit([Row(str(n), 0, 0.0, b"[]")], n % 2 == 0)) for n in range(100)))
        await asyncio.sleep(0.05)
        assert not commits.done()
    await commits
    await store.close()
    assert 1 <= statements.count("COMMIT") <= 2
    assert next(sql for sql in statements if "synchronous" in sql) == "PRAGMA synchronous = FULL"


async def test_a_commit_that_cannot_be_stored_fails_alone(path):
    store = open_store(path)
    commits = [Commit([Row(name, 0, 0.0, b"[]")]) for name in ("a", "b", "\ud800", "c")]
    outcomes = await asyncio.gather(*map(store.commit, commits), return_exceptions=True)
    await store.close()
    assert [outcome is None for outcome in outcomes] == [True, True, False, True]


@pytest.mark.parametrize("kind", ["text", "database", "database in WAL mode", "newer"])
async def test_a_file_that_is_not_ours_to_read_is_refused_untouched(tmp_path, path, kind):
    desk = Desk()
    if kind == "text":
        path.write_text("order,cents\n7,100\n" * 50)
    elif kind == "newer":
        async with desk.runtime(path) as runtime:
            await runtime.threads()
        execute(path, "PRAGMA user_version = 99")
    else:
        execute(path, f"PRAGMA journal_mode = {'WAL' if 'WAL' in kind else 'DELETE'}")
        execute(path, "CREATE TABLE journal (body)")
    before = files(tmp_path)
    async with desk.runtime(path) as runtime:
        for use in (desk.ask(runtime), runtime.threads(), runtime.erase("ann")):
            with refused("STORAGE_UNAVAILABLE", "desk.db.*" + ("99.*upgrade" if kind == "newer" else "not a Handrail")):
                await use
    assert (files(tmp_path), desk.model_calls) == (before, 0)


@pytest.mark.parametrize(("where", "cause"), [("missing/desk.db", "No such file"), (".", "it is a folder")])
async def test_a_path_that_cannot_be_a_store_is_named(tmp_path, where, cause):
    async with (desk := Desk()).runtime(tmp_path / where) as runtime:
        with refused("STORAGE_UNAVAILABLE", f"{tmp_path.name}.*{cause}"):
            await desk.ask(runtime)


async def test_a_tilde_that_names_no_user_is_part_of_the_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    async with (desk := Desk()).runtime("~desk.db") as runtime:
        await desk.ask(runtime)
    assert (tmp_path / "~desk.db").is_file()


async def test_a_store_that_was_cut_short_is_refused_untouched(tmp_path, path):
    async with (desk := Desk()).runtime(path) as runtime:
        await desk.ask(runtime)
    os.truncate(path, path.stat().st_size // 2)
    before = files(tmp_path)
    async with desk.runtime(path) as runtime:
        with refused("STORAGE_UNAVAILABLE", "desk.db.*malformed"):
            await desk.ask(runtime)
    assert files(tmp_path) == before


async def test_a_locked_store_starts_no_write_and_the_turn_goes_on_once_it_is_free(path, monkeypatch):
    monkeypatch.setattr("handrail.stores.sqlite_file.BUSY_SECONDS", 0.05)
    desk = Desk()
    async with desk.runtime(path) as runtime:
        await runtime.threads()
        with closing(sqlite3.connect(path, isolation_level=None)) as other:
            desk.on["billing"] = lambda: other.execute("BEGIN IMMEDIATE")
            for attempt in (desk.ask(runtime, key="k"), desk.start(runtime, thread="other")):
                with refused("STORAGE_UNAVAILABLE", "locked"):
                    await attempt
            assert ([thread.id for thread in await runtime.threads()], desk.refunds) == (["t"], [])
        desk.on.clear()
        assert ((await desk.ask(runtime, key="k")).output, len(desk.refunds)) == ("Refunded 7.", 1)


@pytest.mark.parametrize(("where", "refunds", "ending"), [("billing", 0, "completed"), ("refund", 1, "waiting")])
async def test_a_disk_that_takes_no_more_acknowledges_nothing_and_loses_nothing(path, where, refunds, ending):
    async with process(fill_the_disk, path, where) as other:
        assert await other.rest() == [f"STORAGE_UNAVAILABLE {refunds}", f"{ending} 1"]
    assert execute(path, "PRAGMA integrity_check") == [("ok",)]


@pytest.mark.parametrize("exists", [False, True])
async def test_an_unwritable_store_is_named_and_no_model_is_called(exists):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "desk.db")
        if exists:
            async with Desk().runtime(path) as runtime:
                await runtime.threads()
            path.chmod(0o444)
        path.parent.chmod(0o555)
        before = files(path.parent)
        async with process(ask_without_privilege, path) as other:
            error, model_calls = await other.rest()
        assert error.startswith("STORAGE_UNAVAILABLE") and "desk.db" in error
        assert (model_calls, files(path.parent)) == ("0", before)


THIRD_ROW = "WHERE seq = 2 AND journal = (SELECT journal FROM threads WHERE id = 't')"


@pytest.mark.parametrize("state", ["completed", "waiting", "dead"])
@pytest.mark.parametrize(
    "damage",
    [
        "UPDATE journal SET body = substr(body, 1, 20)",
        "UPDATE journal SET body = x'ff00'",
        """UPDATE journal SET body = '[{"is":"teleported"}]'""",
        """UPDATE journal SET body = '[{"is":"finished","call":"nobody"}]'""",
        "DELETE FROM journal",
    ],
)
async def test_a_damaged_entry_stops_its_own_thread_only(path, damage, state):
    desk = Desk(approval=state == "waiting", idempotent=True)
    async with desk.runtime(path) as runtime:
        run = await desk.crash_in("refund", path) if state == "dead" else (await desk.ask(runtime)).run
    other = await desk.crash_in("lookup", path, thread="other")
    execute(path, f"{damage} {THIRD_ROW}")
    async with desk.runtime(path) as runtime:
        uses = [runtime.inspect(run), runtime.timeline("t"), runtime.send("t", "Note this.", **ANN)]
        for use in uses + [runtime.approve(wait.id, by="sam") for wait in await runtime.waits()]:
            with refused("STORAGE_UNAVAILABLE", "thread t: journal entry 2 is damaged"):
                await use
        errors = {result.run: result.error for result in await runtime.recover()}
        assert errors[other] is None and (state != "dead" or "entry 2" in errors[run].message)
        await runtime.delete("t")
        assert ([thread.id for thread in await runtime.threads()], await runtime.recover()) == (["other"], [])


async def test_a_lost_last_entry_is_noticed(path):
    async with (desk := Desk()).runtime(path) as runtime:
        run = (await desk.ask(runtime)).run
    execute(path, "DELETE FROM journal WHERE seq = (SELECT max(seq) FROM journal)")
    async with desk.runtime(path) as runtime:
        with refused("STORAGE_UNAVAILABLE", "thread t: journal entry"):
            await asyncio.wait_for((await runtime.attach(run)).result(), 20)


async def test_a_damaged_wait_or_queued_turn_stops_no_other_thread(path):
    desk = Desk(approval=True)
    async with desk.runtime(path) as runtime:
        await desk.ask(runtime)
        await desk.start(runtime, if_waiting="queue")
        fine = await desk.ask(runtime, thread="other")
    dead = await desk.crash_in("lookup", path, thread="dead")
    execute(path, "UPDATE waits SET body = x'ff' WHERE thread = 't'")
    execute(path, "UPDATE runs SET request = x'ff' WHERE status = 'queued'")
    async with desk.runtime(path) as runtime:
        assert await runtime.waits() == fine.waiting
        assert (dead, "waiting") in [(result.run, result.status) for result in await runtime.recover()]
