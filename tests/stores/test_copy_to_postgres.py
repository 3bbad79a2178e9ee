import asyncio

import pytest
from typer.testing import CliRunner

from handrail import Budget
from handrail.cli import app
from tests.postgres import execute
from tests.workers.desk import Desk, until, working


async def copy(source, target):
    return await asyncio.to_thread(CliRunner().invoke, app, ["store", "copy", str(source), target])


@pytest.fixture
async def old(tmp_path):
    """A SQLite store with one thread."""
    async with Desk(tmp_path).runtime(tmp_path / "desk.db") as runtime:
        await runtime.run("triage", "move é\0", thread="moved", principal="ann", key="first")
    return tmp_path / "desk.db"


async def test_threads_keys_budgets_waits_and_queued_turns_go_on_in_the_copy(old, postgres_url):
    desk, budget = Desk(old.parent), Budget("team", max_cost_micros=1000)
    async with desk.runtime(old) as runtime:
        waiting = await runtime.run("triage", "approve A1", thread="t", principal="ann", budget=budget)
        queued = await runtime.start(None, "A2", thread="t", principal="ann", if_waiting="queue")
        before = await runtime.threads(), await runtime.timeline("moved"), await runtime.spent(budget)
    done = await copy(old, postgres_url)
    assert (done.exit_code, "threads 3" in done.stdout, "100%" in done.stderr) == (0, True, True)
    async with desk.runtime(postgres_url) as runtime, working(desk.runtime(postgres_url)):
        runtime.use_workers()
        assert (await runtime.threads(), await runtime.timeline("moved"), await runtime.spent(budget)) == before
        await runtime.run("triage", "move é\0", thread="moved", principal="ann", key="first")
        await runtime.approve(waiting.waiting[0].id, by="sam")
        await (await runtime.attach(queued.id)).result()
    assert desk.lines("refunds") == ["move é\0", "approve A1", "A2"]


async def test_a_store_that_is_not_empty_is_left_alone(old, postgres_url):
    await copy(old, postgres_url)
    again = await copy(old, postgres_url)
    assert (again.exit_code, "copy into an empty store" in again.stderr) == (1, True)


async def test_a_copy_that_differs_is_not_kept(old, postgres_url):
    async with Desk(old.parent).runtime(postgres_url) as runtime:
        await runtime.threads()
    execute(postgres_url, "ALTER TABLE handrail_threads ALTER created_at TYPE REAL")
    done = await copy(old, postgres_url)
    assert (done.exit_code, "threads differs" in done.stderr) == (1, True)
    assert execute(postgres_url, "SELECT count(*) FROM handrail_journal") == [(0,)]


async def test_a_store_with_a_turn_under_way_is_refused(old, postgres_url):
    desk = Desk(old.parent)
    async with desk.runtime(old) as runtime:
        await runtime.start("triage", "think", principal="ann")
        await until(lambda: desk.lines("paused"))
        done = await copy(old, postgres_url)
        desk.go_on()
    assert (done.exit_code, "stop it, then copy" in done.stderr) == (1, True)


async def test_wrong_arguments_are_explained_without_a_password(old, tmp_path):
    url = "postgresql://ann:hunter2@127.0.0.1/unused"
    (tmp_path / "notes.txt").write_text("not a database, though long enough to have a header" * 9)
    cases = [
        (url, str(old), "FROM must be"),
        (tmp_path / "typo.db", url, "no store"),
        (tmp_path / "notes.txt", url, "notes"),
    ]
    for source, target, cause in cases:
        done = await copy(source, target)
        assert (done.exit_code, cause in done.stderr, "hunter2" in done.output) == (1, True, False)
    assert not (tmp_path / "typo.db").exists()
