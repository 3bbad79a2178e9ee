import asyncio
import logging
import multiprocessing
import threading

import pytest

from handrail import Agent, Budget, Context, Runtime, ToolError, tool
from handrail.stores import open_store
from handrail.testing import FunctionModel, call, say, together
from tests.runtime.desk import (
    ANN,
    Desk,
    Faulty,
    Hold,
    assert_every_call_is_answered_once,
    eventually,
    holds,
    refused,
    said,
    shift_clock,
)
from tests.runtime.processes import pause_in, process


@pytest.fixture
def kept(store):
    """One store for several runtimes in turn, even in memory."""
    return open_store(store)


def fail():
    raise RuntimeError("card X-SECRET was declined")


async def recovered(desk, store):
    async with desk.runtime(store) as runtime:
        [result] = await runtime.recover()
        assert await runtime.recover() == []
        return result


def clerk(*tools, steps):
    """One agent that plays these steps, and then repeats its last result."""

    def play(request):
        return steps[request.step] if request.step < len(steps) else say(request.messages[-1].content)

    return Agent("clerk", model=FunctionModel(play), tools=tools)


async def test_a_read_runs_again_and_nothing_finished_does(kept):
    desk = Desk()
    run = await desk.crash_in("lookup", kept)
    result = await recovered(desk, kept)
    assert (result.run, result.output, result.path) == (run, "Refunded 7.", ["triage", "billing"])
    assert (desk.lookups, len(desk.refunds), desk.model_calls) == (2, 1, 4)
    assert (result.usage.tool_calls, result.usage.handoffs) == (3, 1)


@pytest.mark.parametrize("new_thread", [False, True])
async def test_spending_is_split_by_agent_across_a_restart(kept, new_thread):
    desk = Desk(edge={"new_thread": new_thread}, idempotent=True)
    await desk.crash_in("refund", kept)
    usage = (await recovered(desk, kept)).usage
    assert usage.cost_micros == 10
    assert {agent: share.cost_micros for agent, share in usage.by_agent.items()} == {"triage": 4, "billing": 6}


async def test_a_lost_model_call_is_asked_again_and_charged_its_worst_case(kept):
    desk, budget = Desk(), Budget("team", max_cost_micros=100)
    await desk.crash_in("billing", kept, budget=budget)
    result = await recovered(desk, kept)
    assert (result.usage.model_calls, result.usage.cost_micros, len(desk.refunds)) == (5, 13, 1)
    async with desk.runtime(kept) as runtime:
        assert await runtime.spent(budget) == 13


async def test_an_idempotent_write_runs_again_with_the_same_key_and_changes_state_once(kept):
    desk = Desk(idempotent=True)
    await desk.crash_in("refund", kept)
    assert (await recovered(desk, kept)).output == "Refunded 7."
    assert len(desk.refunds) == 2 and len(set(desk.refunds)) == 1
    async with desk.runtime(kept) as runtime:
        assert await runtime.state("t") == {"refunds": 1}
        await runtime.send("t", "Again.", **ANN)
    assert len(set(desk.refunds)) == 2


@pytest.mark.parametrize(("where", "status"), [("refund", "waiting"), ("lookup", "completed")])
async def test_crashes_count_towards_three_attempts(kept, where, status):
    desk = Desk(idempotent=True)
    await desk.crash_in(where, kept)
    for _ in range(2):
        desk.on[where] = (faulty := Faulty(kept)).die
        async with desk.runtime(faulty) as runtime:
            assert [result.error.code for result in await runtime.recover()] == ["STORAGE_UNAVAILABLE"]
    desk.on.clear()
    assert (await recovered(desk, kept)).status == status
    assert {"refund": len(desk.refunds), "lookup": desk.lookups}[where] == 3


@pytest.mark.parametrize(
    ("idempotent", "seconds", "attempts"),
    [(True, 3000, 2), (True, 3700, 1), (86_400, 3700, 2), (60, 61, 1), (False, -3600, 1)],
)
async def test_a_write_is_retried_only_while_its_key_is_remembered(monkeypatch, idempotent, seconds, attempts):
    desk, store = Desk(idempotent=idempotent), open_store(":memory:")
    await desk.crash_in("refund", store)
    shift_clock(monkeypatch, seconds)
    result = await recovered(desk, store)
    assert (len(desk.refunds), result.status) == (attempts, "completed" if attempts == 2 else "waiting")


@pytest.mark.parametrize(
    ("answer", "told"),
    [
        ({"done": True, "result": "Refunded by hand."}, "Refunded by hand."),
        ({"done": True, "result": {"id": 9}}, '{"id":9}'),
        ({"done": False}, "nothing happened"),
    ],
)
async def test_any_other_write_waits_for_a_person_and_never_runs_again(kept, answer, told):
    desk = Desk()
    run = await desk.crash_in("refund", kept)
    [wait] = (await recovered(desk, kept)).waiting
    assert (wait.kind, wait.agent, wait.tool, wait.arguments) == ("unknown_outcome", "billing", "refund", {"order": 7})
    assert desk.refunds[0][1] in wait.reason
    async with desk.runtime(kept) as runtime:
        with refused("INVALID_INPUT", "resolve"):
            await runtime.approve(wait.id, by="sam")
        with refused("PERMISSION_DENIED"):
            await runtime.resolve(wait.id, by="ann", **answer)
        result = await runtime.resolve(wait.id, by="sam", **answer)
        assert result.run == run and told in result.output
        assert (await runtime.resolve(wait.id, by="sam", done=not answer["done"])).output == result.output
        assert await runtime.waits() == []
    assert len(desk.refunds) == 1


async def test_whoever_resolves_a_moment_too_late_gets_the_result(durable_store):
    class Slow(Faulty):
        async def rows(self, *where):
            rows = await self._store.rows(*where)
            await has_read()
            return rows

    desk, has_read = Desk(), Hold()
    await desk.crash_in("refund", durable_store)
    [wait] = (await recovered(desk, durable_store)).waiting
    at_work = desk.hold("billing")
    async with desk.runtime(durable_store) as first, desk.runtime(Slow(durable_store)) as second:
        late = asyncio.create_task(second.resolve(wait.id, by="kim", done=False))
        await has_read.reached.wait()
        await first.resolve(wait.id, by="sam", done=True, result="Refunded 7.", wait=False)
        has_read.release()
        await asyncio.wait([late], timeout=0.2)
        at_work.release()
        assert (await late).output == "Refunded 7."


def _nothing_happened():
    raise ToolError("No such refund.")


@pytest.mark.parametrize(
    ("verdict", "told"),
    [
        (lambda: "Found it.", "Found it."),
        (lambda: False, "nothing happened"),
        (_nothing_happened, "No such refund."),
        (lambda: None, None),
        (fail, None),
    ],
)
async def test_reconcile_is_asked_before_a_person_is(verdict, told):
    asked, store = [], open_store(":memory:")

    def reconcile(ctx, arguments):
        asked.append((arguments["order"], ctx.idempotency_key))
        return verdict()

    desk = Desk(reconcile=reconcile)
    await desk.crash_in("refund", store)
    result = await recovered(desk, store)
    assert asked == desk.refunds and len(asked) == 1
    assert told in result.output if told else result.waiting[0].kind == "unknown_outcome"


@pytest.mark.parametrize("trouble", [fail, lambda: asyncio.sleep(60)])
async def test_a_write_that_raises_or_times_out_is_unknown_and_its_text_goes_only_to_the_log(trouble, caplog):
    desk = Desk(timeout=0.05)
    desk.on["refund"] = trouble
    async with desk.runtime(":memory:") as runtime:
        result = await desk.ask(runtime)
        assert [wait.kind for wait in result.waiting] == ["unknown_outcome"]
        assert await runtime.state("t") == {}
        assert "X-SECRET" not in repr((result.to_dict(), await runtime.timeline("t"), await runtime.messages("t")))
    assert len(desk.refunds) == 1
    assert [record.levelno for record in caplog.records] == [logging.ERROR]


async def test_a_tool_error_says_that_nothing_happened():
    desk = Desk(idempotent=True)
    desk.on["refund"] = _nothing_happened
    async with desk.runtime(":memory:") as runtime:
        assert (await desk.ask(runtime)).output == "No such refund."
    assert len(desk.refunds) == 1


async def test_a_tool_error_on_a_retry_says_nothing_of_the_first_attempt():
    desk, store = Desk(idempotent=True), open_store(":memory:")
    await desk.crash_in("refund", store)
    desk.on["refund"] = _nothing_happened
    assert (await recovered(desk, store)).waiting[0].kind == "unknown_outcome"


async def test_a_read_that_fails_only_tells_the_model_so():
    desk = Desk()
    desk.on["lookup"] = fail
    async with desk.runtime(":memory:") as runtime:
        assert (await desk.ask(runtime)).status == "completed"
    assert (desk.lookups, desk.models[0].requests[1].messages[-1].content) == (1, "The tool failed.")


async def test_nothing_is_retried_or_resolved_while_a_blocking_write_still_runs(durable_store):
    attempts, reconciled, may_end = [], [], threading.Event()

    @tool(effect="write", idempotent=True, timeout=0.5, reconcile=lambda *_: reconciled.append(1))
    def pay():
        attempts.append(1)
        may_end.wait(60)

    agent = clerk(pay, steps=[call(pay)])
    async with Runtime([agent], store=durable_store) as here, Runtime([agent], store=durable_store) as there:
        [wait] = (await here.run(agent, "Pay.", **ANN)).waiting
        for runtime in (here, there):
            with refused("CONFLICT", "still running"):
                await runtime.resolve(wait.id, by="sam", done=False)
        may_end.set()

        async def resolve():
            [outcome] = await asyncio.gather(there.resolve(wait.id, by="sam", done=True), return_exceptions=True)
            return not isinstance(outcome, Exception) and outcome

        assert (await eventually(resolve)).status == "completed"
    assert (attempts, reconciled) == ([1], [])


async def test_a_crash_between_two_writes_of_one_response_repeats_neither(kept):
    paid, faulty = [], Faulty(kept)

    @tool(effect="write")
    async def pay(order: int):
        paid.append(order)
        if order == 2:
            faulty.die()

    agent = clerk(pay, steps=[together(*(call(pay, order=order) for order in (1, 2, 3)))])
    async with Runtime([agent], store=faulty) as runtime:
        with refused("STORAGE_UNAVAILABLE"):
            await runtime.run(agent, "Pay.", **ANN)
    assert paid == [1, 2]
    async with Runtime([agent], store=kept) as runtime:
        [result] = await runtime.recover()
        assert [wait.arguments for wait in result.waiting] == [{"order": 2}] and paid == [1, 2]
        assert_every_call_is_answered_once((await runtime.resolve(result.waiting[0].id, by="sam", done=True)).messages)
    assert paid == [1, 2, 3]


async def test_the_intent_to_write_and_all_that_a_caller_is_told_are_synced_first(store):
    desk, watched, seen = Desk(approval=True), Faulty(store), []
    desk.on["refund"] = lambda: seen.append(watched.commits[-1])
    async with desk.runtime(watched) as runtime:
        handle = await desk.start(runtime)
        assert watched.commits[0].sync
        [wait] = (await handle.result()).waiting
        assert watched.commits[-1].sync and holds(watched.commits[-1], "paused")
        await runtime.approve(wait.id, by="sam")
        assert watched.commits[-1].sync and holds(watched.commits[-1], "ended")
    assert seen[0].sync and holds(seen[0], "began")
    assert all(commit.sync for commit in watched.commits if holds(commit, "answered"))


async def test_a_new_turn_first_recovers_a_dead_one(kept):
    desk = Desk()
    run = await desk.crash_in("lookup", kept)
    async with desk.runtime(kept) as runtime:
        result = await runtime.send("t", "Note this.", **ANN)
        assert (result.output, (await runtime.inspect(run)).output) == ("Heard Note this.", "Refunded 7.")
        assert said(await runtime.messages("t")) == ["I was charged twice.", "Note this."]


async def test_reading_starts_no_work_but_attach_does(kept):
    desk = Desk()
    run = await desk.crash_in("lookup", kept)
    async with desk.runtime(kept) as runtime:
        await asyncio.gather(runtime.timeline("t"), runtime.messages("t"), runtime.waits(), runtime.threads())
        await runtime.attach(run, resume=False)
    async with desk.runtime(kept) as runtime:
        assert ((await runtime.inspect(run)).status, desk.lookups) == ("running", 1)
        handle = await runtime.attach(run)
        events = [event async for event in handle.events() if event.type != "text.delta"]
        assert (await handle.result()).output == "Refunded 7."
    assert [event.seq for event in events] == list(range(1, len(events) + 1))
    assert [event.data["recovered"] for event in events if event.type == "run.resumed"] == [True]


async def test_many_runtimes_that_recover_at_once_do_the_work_once(durable_store):
    desk = Desk()
    for thread in "abc":
        await desk.crash_in("lookup", durable_store, thread=thread)

    async def recover():
        async with desk.runtime(durable_store) as runtime:
            return {result.thread for result in await runtime.recover() if result.status == "completed"}

    assert set().union(*await asyncio.gather(*(recover() for _ in range(4)))) == set("abc")
    assert (desk.lookups, len(desk.refunds), desk.model_calls) == (6, 3, 12)


async def test_a_living_process_keeps_its_run_and_a_killed_one_loses_it(durable_store):
    desk = Desk()
    async with process(pause_in, durable_store, "refund") as other, desk.runtime(durable_store) as runtime:
        run = await other.line()
        assert await runtime.recover() == []
        retry = asyncio.create_task(desk.ask(runtime, key="first"))
        await other.kill()
        result = await retry
    assert (result.run, [wait.kind for wait in result.waiting]) == (run, ["unknown_outcome"])
    assert (desk.refunds, desk.model_calls) == ([], 0)


async def test_a_stalled_writer_that_was_taken_for_dead_cannot_append_or_write(durable_store):
    class Mistaken(Faulty):
        async def is_alive(self, owner):
            return False

    stalled, successor = Desk(), Desk()
    hold = stalled.hold("billing")
    async with stalled.runtime(durable_store) as first, successor.runtime(Mistaken(durable_store)) as second:
        handle = await stalled.start(first)
        await hold.reached.wait()
        [result] = await second.recover()
        timeline = await second.timeline("t")
        hold.release()
        assert (await handle.result()).usage == result.usage
        assert await second.timeline("t") == timeline
    assert (len(stalled.refunds), len(successor.refunds)) == (0, 1)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_blocking_tools_still_run_after_a_fork():
    @tool(effect="read", timeout=20)
    def where(ctx: Context):
        return "here"

    async def turn():
        async with Runtime([agent := clerk(where, steps=[call(where)])], store=":memory:") as runtime:
            assert (await runtime.run(agent, "Where?")).output == "here"

    def on_a_new_loop():
        with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
            runner.run(turn())

    on_a_new_loop()
    child = multiprocessing.get_context("fork").Process(target=on_a_new_loop)
    child.start()
    child.join()
    assert child.exitcode == 0


async def test_the_time_for_retries_counts_from_the_first_attempt(monkeypatch):
    desk, store = Desk(idempotent=100), open_store(":memory:")
    await desk.crash_in("refund", store)
    shift_clock(monkeypatch, 60)
    faulty = Faulty(store)
    desk.on["refund"] = faulty.die
    async with desk.runtime(faulty) as runtime:
        await runtime.recover()
    del desk.on["refund"]
    shift_clock(monkeypatch, 60)
    assert ((await recovered(desk, store)).status, len(desk.refunds)) == ("waiting", 2)
