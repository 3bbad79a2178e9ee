import asyncio
import sqlite3
from contextlib import closing
from datetime import timedelta

import pytest

from handrail import Agent, Budget, Context, Handoff, Principal, Runtime, tool
from handrail.stores import open_store
from handrail.stores.protocol import Doomed
from handrail.testing import FunctionModel, call, handoff_to, say
from tests.runtime.desk import ANN, Desk, Faulty, refused, said, shift_clock

DAY = 86_400


def raw(folder):
    """Reading by hand drops this process's locks on the files, so nothing else may be at work on them."""
    return b"".join(path.read_bytes() for path in folder.iterdir())


async def test_a_deleted_thread_is_gone_its_id_is_free_and_its_key_stays_used(store):
    desk = Desk()
    async with desk.runtime(store) as runtime:
        result, other = await desk.ask(runtime, key="k"), await desk.ask(runtime, thread="other")
        with refused("NOT_FOUND"):
            await runtime.delete("t", principal="bob")
        await runtime.delete("t")
        for read in (runtime.inspect(result.run), runtime.messages("t"), runtime.send("t", "Hi.", **ANN)):
            with refused("NOT_FOUND"):
                await read
        with refused("CONFLICT", "removed"):
            await desk.ask(runtime, key="k")
        assert (len(desk.refunds), await runtime.inspect(other.run)) == (2, other)
        await desk.ask(runtime, "A new start.", principal="bob")
        assert said(desk.models[1].requests[-1].messages) == ["A new start."]


async def test_another_runtime_cannot_bring_a_deleted_thread_back(durable_store):
    desk = Desk()
    async with desk.runtime(durable_store) as first, desk.runtime(durable_store) as second:
        await desk.ask(first)
        await second.delete("t")
        await desk.ask(first, "A new start.")
        assert said(desk.models[1].requests[-1].messages) == said(await second.messages("t")) == ["A new start."]


async def test_a_thread_that_is_removed_while_being_read_is_not_found_rather_than_damaged():
    class Overtaken(Faulty):
        async def rows(self, *where):
            await self._store.remove(Doomed(thread="t"))
            return await self._store.rows(*where)

    async with (desk := Desk()).runtime(Overtaken(":memory:")) as runtime:
        await desk.ask(runtime)
        with refused("NOT_FOUND"):
            await runtime.state("t")


@pytest.mark.parametrize("new_thread", [False, True])
@pytest.mark.parametrize("state", ["running", "dead", "waiting", "cancelled in a write"])
async def test_a_thread_with_unfinished_business_is_neither_deleted_nor_purged(store, state, new_thread):
    desk, store = Desk(approval=state == "waiting", edge={"new_thread": new_thread}), open_store(store)
    if state in ("dead", "cancelled in a write"):
        run = await desk.crash_in("refund", store)
    async with desk.runtime(store) as runtime:
        hold = desk.hold("refund")
        if state == "running":
            run = (await desk.start(runtime)).id
            await hold.reached.wait()
        elif state == "waiting":
            run = (await desk.ask(runtime)).run
        elif state == "cancelled in a write":
            await runtime.cancel(run)
        for thread in await runtime.threads():
            with refused("CONFLICT", thread.id):
                await runtime.delete(thread.id)
        assert await runtime.purge(0) == 0
        for wait in (await runtime.cancel(run)).waiting:
            await runtime.resolve(wait.id, by="sam", done=True)
        assert (await runtime.purge(0), await runtime.threads()) == (1 + new_thread, [])


async def test_purge_takes_idle_conversations_whole_and_leaves_those_in_use(store, monkeypatch):
    desk = Desk(edge={"new_thread": True})
    async with desk.runtime(store) as runtime:
        await desk.ask(runtime, thread="idle")
        moved = await desk.ask(runtime)
        shift_clock(monkeypatch, 40 * DAY)
        await runtime.send("t", "Note this.", **ANN)
        assert (await runtime.purge(50 * DAY), await runtime.purge(timedelta(days=30))) == (0, 2)
        assert {thread.id for thread in await runtime.threads()} == {"t", moved.to_thread}
        assert (await runtime.send("t", "Note that.", **ANN)).output == "Heard Note that."
        for age in (-1, "30 days", float("nan")):
            with refused("INVALID_INPUT", "older_than"):
                await runtime.purge(age)


async def test_erase_stops_a_principals_runs_removes_all_their_threads_and_keeps_budget_totals(store):
    desk, budget = Desk(approval=True, edge={"new_thread": True}), Budget("team", max_cost_micros=100)
    async with desk.runtime(store) as runtime:
        [wait] = (await desk.ask(runtime, thread="waits", budget=budget, key="k")).waiting
        namesake = await desk.ask(runtime, thread="theirs", principal=Principal("ann", "other"))
        hold = desk.hold("lookup")
        runs = [await desk.start(runtime), await desk.start(runtime, "Again.")]
        await hold.reached.wait()
        assert await runtime.erase("ann") == 3
        for gone in (runtime.approve(wait.id, by="sam"), *(runtime.inspect(run.id) for run in runs)):
            with refused("NOT_FOUND"):
                await gone
        with refused("CONFLICT", "removed"):
            await desk.ask(runtime, thread="waits", key="k")
        assert (await runtime.waits(), await runtime.recover()) == (namesake.waiting, [])
        assert (await runtime.spent(budget), await runtime.erase("ann"), desk.refunds) == (7, 0, [])
        assert {thread.principal.tenant for thread in await runtime.threads()} == {"other"}


def chatty_desk():
    """What the user wrote reaches a child, a tool, state, an artifact, a moved thread and a wait."""

    @tool(effect="read")
    def note(ctx: Context, text: str):
        ctx.state["text"] = ctx.artifacts["text"] = text
        return text

    @tool(effect="write", approval=True)
    def post(text: str): ...

    def echoing(*steps):
        return FunctionModel(lambda request: steps[request.step](said(request.messages)[-1]), record=False)

    child = Agent("child", model=echoing(lambda text: call(note, text=text), say), tools=[note])
    poster = Agent("poster", model=echoing(lambda text: call(post, text=text)), tools=[post])
    model = echoing(lambda text: call(child, input=text), lambda text: handoff_to(poster))
    return Agent("front", model=model, tools=[child.as_tool()], handoffs=[Handoff(poster, new_thread=True)])


async def test_after_erase_the_raw_files_hold_nothing_of_the_user(tmp_path):
    front = chatty_desk()

    async def talk(runtime, who, n):
        # Lengths vary, so that rows share pages, move between them and overflow them.
        text, options = f"{who}-secret " * (1 + n * n % 900), {"principal": f"{who}-subject", "key": f"{who}-key{n}"}
        assert (await runtime.run(front, text, thread=f"{who}-thread{n}", **options)).status == "waiting"
        await runtime.start(None, text, thread=f"{who}-thread{n}", principal=f"{who}-subject", if_waiting="queue")

    async with Runtime([front], store=tmp_path / "desk.db") as runtime:
        for n in range(40):
            await asyncio.gather(talk(runtime, "zelda", n), talk(runtime, "quentin", n))
    assert b"zelda-secret" in raw(tmp_path)
    async with Runtime([front], store=tmp_path / "desk.db") as runtime:
        await talk(runtime, "zelda", 40)
        assert await runtime.erase("zelda-subject") == 82
        assert len(await runtime.waits()) == 40
        assert b"zelda" not in raw(tmp_path) and b"quentin-secret" in raw(tmp_path)


@pytest.mark.parametrize("how", ["delete", "purge"])
async def test_delete_and_purge_leave_nothing_in_the_raw_files_either(tmp_path, how):
    desk = Desk()
    async with desk.runtime(tmp_path / "desk.db") as runtime:
        await desk.ask(runtime, "zelda-secret")
        await (runtime.delete("t") if how == "delete" else runtime.purge(0))
        assert b"zelda" not in raw(tmp_path)


async def test_a_removal_that_a_reader_holds_up_says_so_and_the_next_completes_it(tmp_path, monkeypatch):
    monkeypatch.setattr("handrail.stores.sqlite_file.BUSY_SECONDS", 0.05)
    desk, path = Desk(), tmp_path / "desk.db"
    async with desk.runtime(path) as runtime:
        await desk.ask(runtime, "zelda-secret")
        with closing(sqlite3.connect(path, isolation_level=None)) as reader:
            reader.execute("BEGIN")
            reader.execute("SELECT * FROM journal").fetchall()
            with refused("STORAGE_UNAVAILABLE", "a reader"):
                await runtime.delete("t")
            reader.rollback()
            assert await runtime.purge(DAY) == 0
            assert b"zelda" not in raw(tmp_path)


async def test_a_removal_that_finds_nothing_does_not_rewrite_the_file(tmp_path):
    desk, path = Desk(), tmp_path / "desk.db"
    async with desk.runtime(path) as runtime:
        await desk.ask(runtime)
        with closing(sqlite3.connect(path)) as watcher:
            before = watcher.execute("PRAGMA data_version").fetchone()
            assert (await runtime.purge(DAY), await runtime.erase("nobody")) == (0, 0)
            assert watcher.execute("PRAGMA data_version").fetchone() == before
