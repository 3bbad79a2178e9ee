import asyncio
from pathlib import Path

import pytest
from procrastinate.schema import SchemaManager

from handrail import Agent, HandrailError, Limits, Runtime
from handrail.stores.postgres import PostgresStore
from handrail.testing import ScriptedModel, say
from handrail.workers import Worker
from tests.postgres import execute
from tests.workers.desk import Desk, until, working


async def enqueue(runtime, text, thread="t", **options):
    return await runtime.enqueue(None, text, thread=thread, default="triage", principal="ann", **options)


def jobs(url):
    return execute(url, "SELECT count(*) FROM procrastinate_jobs")[0][0]


async def test_an_enqueued_turn_waits_for_a_worker_and_leaves_no_job(desk, front, postgres_url):
    handle = await enqueue(front, "A1")
    assert ((await front.inspect(handle.id)).status, jobs(postgres_url)) == ("queued", 1)
    async with working(desk.runtime(postgres_url)):
        result = await handle.result()
        await until(lambda: jobs(postgres_url) == 0)
    assert (result.output, result.path, desk.lines("refunds")) == ("Done: A1", ["triage", "billing"], ["A1"])


async def test_a_turn_and_its_job_are_stored_together_or_not_at_all(front, postgres_url):
    first = await enqueue(front, "A1", key="k")
    assert (await enqueue(front, "A1", key="k")).id == first.id
    execute(postgres_url, "ALTER TABLE procrastinate_jobs ADD CHECK (false) NOT VALID")
    with pytest.raises(HandrailError, match="STORAGE_UNAVAILABLE"):
        await enqueue(front, "A2")
    assert (execute(postgres_url, "SELECT id FROM handrail_runs"), jobs(postgres_url)) == ([(first.id,)], 1)


async def test_one_threads_turns_keep_their_order_through_a_move_on_two_workers(desk, front, postgres_url):
    orders = ["move 0", *(f"order {number}" for number in range(1, 20))]
    async with working(desk.runtime(postgres_url)), working(desk.runtime(postgres_url)):
        handles = [await enqueue(front, order) for order in orders[:10]]
        moved_to = (await handles[0].result()).to_thread
        handles += [await enqueue(front, order, ("t", moved_to)[n % 2]) for n, order in enumerate(orders[10:])]
        results = [await handle.result() for handle in handles]
    assert desk.lines("refunds") == orders
    assert {result.agent for result in results} == {"claims"}


async def test_a_long_queue_on_one_thread_does_not_hold_up_another(desk, front, postgres_url):
    for order in ("think", "A", "B", "C"):
        last = await enqueue(front, order)
    async with working(desk.runtime(postgres_url), concurrency=2):
        assert (await (await enqueue(front, "other", "u")).result()).output == "Done: other"
        desk.go_on()
        assert (await last.result()).output == "Done: C"


async def test_a_turn_enqueued_while_another_process_runs_the_thread_follows_it(desk, front, postgres_url):
    async with desk.runtime(postgres_url) as direct, working(desk.runtime(postgres_url)):
        await direct.start("triage", "think", thread="t", principal="ann")
        handle = await enqueue(front, "next")
        await until(lambda: execute(postgres_url, "SELECT id FROM procrastinate_jobs WHERE status = 'doing'"))
        desk.go_on()
        assert (await handle.result()).output == "Done: next"


async def test_an_approval_reaches_a_worker_and_lets_the_turns_behind_it_go(desk, front, postgres_url):
    async with working(desk.runtime(postgres_url, pin="call")):
        first, second = await enqueue(front, "approve A1"), await enqueue(front, "A2")
        [wait] = (await first.result()).waiting
        await until(lambda: jobs(postgres_url) == 0)
        assert (await front.inspect(second.id)).status == "queued"
        assert (await front.approve(wait.id, by="sam")).output == "Done: approve A1"
        await second.result()
    assert desk.lines("refunds") == ["approve A1", "A2"]


async def test_an_expired_approval_is_rejected_by_a_worker(desk, front, postgres_url):
    async with working(desk.runtime(postgres_url)):
        await enqueue(front, "approve A1", limits=Limits(approval_seconds=1))
        assert (await (await enqueue(front, "A2")).result()).status == "completed"
    assert desk.lines("refunds") == ["A2"]


async def test_cancelling_reaches_the_worker_that_has_the_run(desk, front, postgres_url):
    async with working(desk.runtime(postgres_url)):
        running, queued, last = [await enqueue(front, order) for order in ("think", "A2", "A3")]
        await until(lambda: desk.lines("paused"))
        assert [(await front.cancel(handle.id)).status for handle in (queued, running)] == ["cancelled"] * 2
        await last.result()
    assert desk.lines("refunds") == ["think", "A3"]


async def test_a_turn_whose_job_was_lost_is_found(desk, front, postgres_url):
    handle = await enqueue(front, "A1")
    execute(postgres_url, "DELETE FROM procrastinate_jobs")
    async with working(desk.runtime(postgres_url)):
        assert (await handle.result()).status == "completed"


async def test_a_turn_for_an_agent_that_is_gone_can_never_run_and_blocks_nothing(desk, front, postgres_url):
    async with Runtime([Agent("retired", model=ScriptedModel([say("no")]))], store=postgres_url) as old:
        doomed = await old.enqueue("retired", "hello", thread="t", principal="ann")
    behind = await enqueue(front, "A1")
    async with working(desk.runtime(postgres_url)):
        assert (await behind.result()).status == "completed"
        await until(lambda: jobs(postgres_url) == 0)
    result = await front.inspect(doomed.id)
    assert (result.status, "retired" in result.error.message) == ("failed", True)


async def test_an_unreadable_turn_can_never_run_and_blocks_nothing(desk, front, postgres_url):
    doomed, behind = await enqueue(front, "A1"), await enqueue(front, "A2")
    execute(postgres_url, "UPDATE handrail_runs SET request = 'rubbish' WHERE id = %s", (doomed.id,))
    async with working(desk.runtime(postgres_url)), asyncio.timeout(60):
        assert (await behind.result()).status == "completed"
    assert (await front.inspect(doomed.id)).status == "failed"


async def test_a_turn_on_a_damaged_thread_can_never_run_and_says_why(desk, front, postgres_url):
    async with working(desk.runtime(postgres_url)):
        await (await enqueue(front, "A1")).result()
    handle = await front.enqueue("triage", "A2", thread="t", principal="ann")
    execute(postgres_url, "UPDATE handrail_journal SET body = 'rubbish' WHERE seq = 1")
    async with working(desk.runtime(postgres_url)), asyncio.timeout(60):
        result = await handle.result()
    assert (result.status, "damaged" in result.error.message) == ("failed", True)


async def test_a_run_pinned_to_other_definitions_is_reported_once_and_left_for_a_worker_that_has_them(
    desk, front, postgres_url, caplog
):
    async with working(desk.runtime(postgres_url), drain_seconds=0):
        handle = await enqueue(front, "think")
        await until(lambda: desk.lines("paused"))
    desk.go_on()
    async with working(Desk(desk.folder, version="2").runtime(postgres_url)):
        await until(lambda: "DEFINITION_CHANGED" in caplog.text and jobs(postgres_url) == 0)
        async with working(desk.runtime(postgres_url)):
            assert (await handle.result()).status == "completed"
    assert caplog.text.count("cannot continue") == 1


async def test_stopping_finishes_a_write_in_flight_and_leaves_the_rest(desk, front, postgres_url):
    worker = Worker(desk.runtime(postgres_url), drain_seconds=0)
    task = asyncio.create_task(worker.run())
    handle = await enqueue(front, "write")
    await until(lambda: desk.lines("paused"))
    worker.stop()
    await until(lambda: execute(postgres_url, "SELECT count(*) FROM procrastinate_workers") == [(0,)])
    desk.go_on()
    await task
    async with working(desk.runtime(postgres_url)):
        assert ((await handle.result()).status, desk.lines("refunds")) == ("completed", ["write"])


@pytest.mark.parametrize("options", [{"concurrency": 0}, {"drain_seconds": -1}, {"drain_seconds": float("nan")}])
def test_senseless_settings_are_refused(desk, options):
    with pytest.raises(HandrailError, match=f"INVALID_CONFIG.*{next(iter(options))}"):
        Worker(desk.runtime("postgresql://127.0.0.1/unused"), **options)


def test_a_worker_needs_postgresql(desk):
    with pytest.raises(HandrailError, match="postgresql://"):
        Worker(desk.runtime(":memory:"))


async def test_an_enqueued_turn_reads_no_more_as_its_thread_ages(desk, front, postgres_url, monkeypatch):
    read, rows = [], PostgresStore.rows

    async def counted(store, *where):
        found = await rows(store, *where)
        read[-1] += len(found)
        return found

    monkeypatch.setattr(PostgresStore, "rows", counted)
    async with working(desk.runtime(postgres_url)):
        for number in range(12):
            read.append(0)
            await enqueue(front, f"order {number}")
            await until(lambda: jobs(postgres_url) == 0)
    assert len(desk.lines("refunds")) == 12
    assert 0 < read[-1] <= read[1]


@pytest.mark.parametrize("made_by", ["handrail", "the application"])
async def test_a_queue_of_an_older_procrastinate_is_migrated_only_if_handrail_made_it(
    desk, front, postgres_url, made_by
):
    for path in sorted(Path(SchemaManager.get_migrations_path()).glob("*.sql")):
        if path.name < "03.11":
            execute(postgres_url, path.read_text())
    if made_by == "handrail":
        execute(postgres_url, "ALTER FUNCTION procrastinate_fetch_job_v2 SET enable_sort = off")
        async with working(desk.runtime(postgres_url)):
            assert (await (await enqueue(front, "A1")).result()).output == "Done: A1"
    else:
        with pytest.raises(HandrailError, match=r"STORAGE_UNAVAILABLE.*procrastinate"):
            await enqueue(front, "A1")
