"""Cancelling, the deadline, and draining."""

import asyncio
import signal
from functools import partial

import pytest

from handrail import Agent, Limits, Runtime
from handrail.stores import open_store
from handrail.testing import FunctionModel, say
from tests.runtime.desk import (
    ANN,
    Desk,
    Faulty,
    Hold,
    assert_every_call_is_answered_once,
    reaches,
    refused,
    said,
    shift_clock,
)
from tests.runtime.processes import pause_in, process


def under_other_definitions(store):
    return Runtime([Agent("stranger", model=FunctionModel(lambda request: say("Hello.")))], store=store)


@pytest.mark.parametrize(("where", "holder"), [("lookup", "triage"), ("billing", "billing")])
async def test_a_cancelled_turn_stays_in_the_history_and_its_holder_stays(store, where, holder):
    desk = Desk()
    hold = desk.hold(where)
    async with desk.runtime(store) as runtime:
        handle = await desk.start(runtime)
        await hold.reached.wait()
        with refused("NOT_FOUND"):
            await runtime.cancel(handle.id, principal="bob")
        result = await runtime.cancel(handle.id)
        assert (result.status, result.waiting, await handle.result()) == ("cancelled", [], result)
        assert (await runtime.cancel(handle.id), await runtime.recover(), desk.refunds) == (result, [], [])
        desk.on.clear()
        assert (await runtime.send("t", "Note this.", **ANN)).path[0] == holder
    shown = desk.models[1].requests[-1].messages
    assert said(shown) == ["I was charged twice.", "Note this."]
    assert_every_call_is_answered_once(shown)


async def test_cancelling_never_retries_and_keeps_an_interrupted_writes_wait(store):
    desk = Desk(idempotent=True)
    hold = desk.hold("refund")
    async with desk.runtime(store) as runtime:
        handle = await desk.start(runtime)
        await hold.reached.wait()
        [wait] = (await runtime.cancel(handle.id)).waiting
        assert (wait.kind, await runtime.waits()) == ("unknown_outcome", [wait])
        with refused("CONFLICT", wait.id):
            await runtime.send("t", "Note this.", if_waiting="withdraw", **ANN)
        result = await runtime.resolve(wait.id, by="sam", done=False)
        assert (result.status, result.waiting) == ("cancelled", [])
        await runtime.send("t", "Note this.", **ANN)
    assert "refund did not take effect" in repr(desk.models[1].requests[-1].messages)
    assert len(desk.refunds) == 1


@pytest.mark.parametrize("state", ["waiting", "dead", "finished"])
async def test_a_run_is_cancelled_under_any_definitions(store, state):
    desk, store = Desk(approval=state == "waiting"), open_store(store)
    async with desk.runtime(store) as runtime:
        run = await desk.crash_in("refund", store) if state == "dead" else (await desk.ask(runtime)).run
    async with under_other_definitions(store) as runtime:
        result = await runtime.cancel(run)
        assert result.status == ("completed" if state == "finished" else "cancelled")
        assert [wait.kind for wait in await runtime.waits()] == ["unknown_outcome"] * (state == "dead")
        assert_every_call_is_answered_once(await runtime.messages("t"))


async def test_a_run_in_another_process_is_cancelled(durable_store):
    async with process(pause_in, durable_store, "refund") as other, under_other_definitions(durable_store) as runtime:
        result = await runtime.cancel(await other.line())
        assert (result.status, result.waiting[0].kind) == ("cancelled", "unknown_outcome")
        assert await other.rest() == ["cancelled"]


async def test_an_approval_comes_too_late_for_a_cancelled_run():
    desk = Desk(approval=True)
    async with desk.runtime(":memory:") as runtime:
        [wait] = (await desk.ask(runtime)).waiting
        await runtime.cancel(wait.run)
        assert ((await runtime.approve(wait.id, by="sam")).status, desk.refunds) == ("cancelled", [])


async def test_cancelling_under_other_definitions_loses_no_queued_turn(store):
    desk, store = Desk(approval=True), open_store(store)
    async with desk.runtime(store) as runtime:
        paused = await desk.ask(runtime)
        queued = await desk.start(runtime, "Again.", if_waiting="queue")
    async with under_other_definitions(store) as runtime:
        await runtime.cancel(paused.run)
    async with under_other_definitions(store) as runtime:
        assert [result.error.code for result in await runtime.recover()] == ["PERMISSION_DENIED"]
    async with desk.runtime(store) as runtime:
        assert [(result.run, result.status) for result in await runtime.recover()] == [(queued.id, "waiting")]


@pytest.mark.parametrize("moment", ["before", "after"])
@pytest.mark.parametrize("new_thread", [False, True])
async def test_a_cancel_that_cuts_into_any_commit_leaves_one_story(store, new_thread, moment):
    desk, slow = Desk(edge={"new_thread": new_thread}), Faulty(store)

    async def stall(hold, commits, commit):
        if next(commits, None) == 0:
            await hold()

    async def stored(handle):
        return [event async for event in handle.events() if event.type != "text.delta"]

    async with desk.runtime(slow) as runtime:
        await desk.ask(runtime)
        for number in range(1, slow.writes):
            setattr(slow, moment, partial(stall, hold := Hold(), iter(range(number, -1, -1))))
            desk.refunds.clear()
            handle = await desk.start(runtime, thread=None)
            live = asyncio.create_task(stored(handle))
            await hold.reached.wait()
            cancelling = asyncio.create_task(runtime.cancel(handle.id))
            # The last commit is not interrupted: the run has its answer by then.
            asyncio.get_running_loop().call_later(0.2, hold.release)
            result = await cancelling
            assert await live == await stored(await runtime.attach(handle.id))
            assert result == await handle.result()
            if desk.refunds and not result.waiting:
                assert "Refunded 7." in [message.content for message in result.messages]
            assert_every_call_is_answered_once(result.messages)


async def test_a_caller_that_gives_up_leaves_the_run_going():
    desk = Desk()
    hold = desk.hold("refund")
    async with desk.runtime(":memory:") as runtime:
        caller = asyncio.create_task(desk.ask(runtime, key="first"))
        await hold.reached.wait()
        caller.cancel()
        await asyncio.wait([caller])
        hold.release()
        assert ((await desk.ask(runtime, key="first")).output, len(desk.refunds)) == ("Refunded 7.", 1)


@pytest.mark.parametrize(("where", "waits"), [("billing", []), ("refund", ["unknown_outcome"])])
async def test_the_deadline_ends_a_run_wherever_it_is(monkeypatch, where, waits):
    desk = Desk(timeout=3600)
    hold = desk.hold(where)
    async with desk.runtime(":memory:") as runtime:
        handle = await desk.start(runtime)
        await hold.reached.wait()
        shift_clock(monkeypatch, 601, "monotonic")
        result = await handle.result()
    assert (result.error.code, result.agent, [wait.kind for wait in result.waiting]) == ("TIMEOUT", "billing", waits)


async def take_a_while(monkeypatch, seconds):
    shift_clock(monkeypatch, seconds, "monotonic")
    await asyncio.sleep(0.01)


@pytest.mark.parametrize(("active", "status"), [(20, "completed"), (60, "failed")])
async def test_waiting_stops_the_clock_but_does_not_reset_it(monkeypatch, active, status):
    desk = Desk(approval=True, timeout=3600)
    desk.on = dict.fromkeys(["lookup", "refund"], partial(take_a_while, monkeypatch, active))
    async with desk.runtime(":memory:") as runtime:
        [wait] = (await desk.ask(runtime, limits=Limits(max_active_seconds=100))).waiting
        shift_clock(monkeypatch, 86_400, "monotonic")
        assert (await runtime.approve(wait.id, by="sam")).status == status


@pytest.mark.parametrize(("active", "status"), [(20, "completed"), (60, "failed")])
async def test_a_crash_does_not_reset_the_clock(monkeypatch, active, status):
    desk, store = Desk(timeout=3600), open_store(":memory:")
    desk.on = dict.fromkeys(["lookup", "refund"], partial(take_a_while, monkeypatch, active))
    await desk.crash_in("billing", store, limits=Limits(max_active_seconds=100))
    async with desk.runtime(store) as runtime:
        assert [result.status for result in await runtime.recover()] == [status]


async def test_leaving_the_runtime_finishes_started_and_queued_turns(store):
    desk, store = Desk(), open_store(store)
    desk.on["lookup"] = lambda: asyncio.sleep(0.1)
    with pytest.raises(KeyError):
        async with desk.runtime(store) as runtime:
            handles = [await desk.start(runtime), await runtime.start(None, "Note this.", thread="t", **ANN)]
            raise KeyError
    async with desk.runtime(store) as runtime:
        assert [(await runtime.inspect(handle.id)).output for handle in handles] == ["Refunded 7.", "Heard Note this."]


async def test_an_interrupted_runtime_leaves_its_queued_turns_to_recover(store):
    desk, store = Desk(), open_store(store)
    hold = desk.hold("lookup")
    runtime = desk.runtime(store)
    handles = [await desk.start(runtime), await runtime.start(None, "Note this.", thread="t", **ANN)]
    await hold.reached.wait()
    await runtime.close(interrupt=True)
    hold.release()
    async with desk.runtime(store) as runtime:
        assert [result.output for result in await runtime.recover()] == ["Refunded 7.", "Heard Note this."]
        await reaches(runtime, handles[1].id, "completed")


@pytest.mark.parametrize(("where", "presses"), [("refund", 1), ("billing", 1), ("refund", 2)])
async def test_ctrl_c_lets_a_write_finish_and_leaves_the_rest_to_recover(durable_store, where, presses):
    async with process(pause_in, durable_store, where) as other:
        run = await other.line()
        other.signal(signal.SIGINT)
        assert await other.line() == "draining"
        finishes = (where, presses) == ("refund", 1)
        if finishes:
            other.go_on()
        elif presses == 2:
            other.signal(signal.SIGINT)
        assert await other.rest() == ["went on"] * finishes + ["interrupted"]
    async with (desk := Desk()).runtime(durable_store) as runtime:
        [result] = await runtime.recover()
    assert (result.run, result.status) == (run, "completed" if presses == 1 else "waiting")
    assert len(desk.refunds) == (where == "billing")
