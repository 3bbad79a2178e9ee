import asyncio
import gc

import pytest

from handrail import Agent, Budget, Ceiling, Handoff, Limits, Principal, Runtime, tool
from handrail.journal.thread import Thread
from handrail.testing import FunctionModel, ScriptedModel, call, handoff_to, say, together
from tests.runtime.desk import ANN, Desk, assert_every_call_is_answered_once, refused, shift_clock
from tests.runtime.processes import answer, process

WEEK = 604_800


@pytest.mark.parametrize("new_thread", [False, True])
async def test_another_runtime_resumes_the_exact_call_days_later(durable_store, monkeypatch, new_thread):
    unpaused = Desk(edge={"new_thread": new_thread})
    async with unpaused.runtime(":memory:") as runtime:
        expected = await unpaused.ask(runtime)
    before, after = (Desk(edge={"new_thread": new_thread}, approval=True) for _ in range(2))
    async with before.runtime(durable_store) as runtime:
        paused = await before.ask(runtime, budget=Budget("team", max_cost_micros=50))
    [wait] = paused.waiting
    assert (wait.kind, wait.agent, wait.tool, wait.arguments) == ("approval", "billing", "refund", {"order": 7})
    assert (paused.status, bool(paused.to_thread), before.refunds) == ("waiting", new_thread, [])
    with refused("CONFLICT", wait.id):
        _ = paused.output

    shift_clock(monkeypatch, 3 * 86_400)
    async with after.runtime(durable_store) as runtime:
        assert (await runtime.waits(), await runtime.recover()) == ([wait], [])
        result = await runtime.approve(wait.id, by="sam", digest=wait.digest)
        assert (await runtime.waits(), await runtime.spent("team")) == ([], 10)
    assert (result.run, result.to_thread) == (paused.run, paused.to_thread)
    assert (result.status, result.output, result.path) == (expected.status, expected.output, expected.path)
    assert (result.usage, before.model_calls + after.model_calls) == (expected.usage, unpaused.model_calls)
    assert after.models[1].requests[-1].messages == unpaused.models[1].requests[-1].messages
    assert ([order for order, _ in after.refunds], after.lookups) == ([7], 0)


@pytest.mark.parametrize("second", ["approve", "reject"])
async def test_of_two_processes_that_answer_at_once_one_counts(durable_store, second):
    desk = Desk(approval=True)
    async with desk.runtime(durable_store) as runtime:
        [wait] = (await desk.ask(runtime)).waiting
        async with (
            process(answer, durable_store, wait.id, "approve") as one,
            process(answer, durable_store, wait.id, second) as other,
        ):
            assert [await one.line(), await other.line()] == ["ready", "ready"]
            one.go_on()
            other.go_on()
            lines = await one.rest() + await other.rest()
        [resumed] = [event for event in await runtime.timeline("t") if event.type == "run.resumed"]
        output = (await runtime.inspect(wait.run)).output
    assert lines.count(output) == 2
    assert lines.count("refunded") == (resumed.data["verdict"] == "approved") == (output == "Refunded 7.")


async def test_many_answers_at_once_take_effect_once_and_all_get_the_result(store):
    desk = Desk(approval=True)
    async with desk.runtime(store) as runtime:
        [wait] = (await desk.ask(runtime)).waiting
        results = await asyncio.gather(*(runtime.approve(wait.id, by=f"staff-{n}") for n in range(8)))
        results.append(await runtime.reject(wait.id, by="sam"))
    assert ({result.output for result in results}, len(desk.refunds)) == ({"Refunded 7."}, 1)


async def test_an_old_answer_does_not_approve_the_next_call():
    desk = Desk(approval=True, edge={"approval": True})
    async with desk.runtime(":memory:") as runtime:
        [first] = (await desk.ask(runtime)).waiting
        [second] = (await runtime.approve(first.id, by="sam")).waiting
        assert (await runtime.approve(first.id, by="sam")).waiting == [second]
        with refused("CONFLICT", "digest"):
            await runtime.approve(second.id, by="sam", digest=first.digest)
        assert (await runtime.waits(), desk.refunds) == ([second], [])


async def test_each_call_of_a_response_needs_its_own_approval():
    paid = []

    @tool(effect="write", approval=lambda ctx, arguments: arguments["cents"] > 100)
    async def pay(cents: int):
        paid.append(cents)

    model = ScriptedModel([together(*(call(pay, cents=cents) for cents in (500, 5, 900))), say("Done.")])
    async with Runtime([agent := Agent("clerk", model=model, tools=[pay])], store=":memory:") as runtime:
        [first] = (await runtime.run(agent, "Pay.")).waiting
        [second] = (await runtime.approve(first.id, by="sam")).waiting
        assert (first.arguments, second.arguments, paid) == ({"cents": 500}, {"cents": 900}, [500, 5])
        assert_every_call_is_answered_once((await runtime.reject(second.id, by="sam")).messages)
    assert paid == [500, 5]


async def test_the_model_is_told_of_a_rejection_and_its_reason(store):
    desk = Desk(approval=True)
    async with desk.runtime(store) as runtime:
        [wait] = (await desk.ask(runtime)).waiting
        result = await runtime.reject(wait.id, by="sam", reason="Already refunded.")
        assert "rejected" in result.output and "Already refunded." in result.output
        assert (await runtime.approve(wait.id, by="sam")).output == result.output
    assert desk.refunds == []


@pytest.mark.parametrize("noticed_by", ["approve", "recover", "send"])
async def test_expiry_counts_as_a_rejection(store, monkeypatch, noticed_by):
    desk = Desk(approval=True)
    async with desk.runtime(store) as runtime:
        [wait] = (await desk.ask(runtime)).waiting
        assert wait.expires_at == pytest.approx(wait.created_at + WEEK, abs=60)
        shift_clock(monkeypatch, WEEK + 60)
        if noticed_by == "approve":
            await runtime.approve(wait.id, by="sam")
        elif noticed_by == "recover":
            assert [result.run for result in await runtime.recover()] == [wait.run]
        else:
            assert (await runtime.send("t", "Note this.", **ANN)).output == "Heard Note this."
        assert "expired" in (await runtime.inspect(wait.run)).output
        assert (await runtime.waits(), desk.refunds) == ([], [])


@pytest.mark.parametrize(("approval", "may_confirm"), [(True, False), ("user", True), (lambda *_: "user", True)])
async def test_who_may_answer(approval, may_confirm):
    desk, ann = Desk(approval=approval), Principal("ann", "acme")
    async with desk.runtime(":memory:") as runtime:
        [wait] = (await desk.ask(runtime, principal=ann)).waiting
        for stranger in ("sam", Principal("ann", "other")):
            with refused("NOT_FOUND"):
                await runtime.approve(wait.id, by=stranger)
        if not may_confirm:
            with refused("PERMISSION_DENIED"):
                await runtime.approve(wait.id, by=ann)
        assert desk.refunds == []
        await runtime.approve(wait.id, by=ann if may_confirm else Principal("sam", "acme"))
    assert len(desk.refunds) == 1


async def test_a_wait_that_never_existed_is_not_found():
    desk = Desk(approval=True)
    async with desk.runtime(":memory:") as runtime:
        run = (await desk.ask(runtime)).run
        for name in ("nonsense", run, f"{run}-w2", f"{run}-w"):
            with refused("NOT_FOUND"):
                await runtime.approve(name, by="sam")


async def test_an_approval_rule_that_fails_asks_staff():
    desk = Desk(approval=lambda ctx, arguments: arguments["misspelt"])
    async with desk.runtime(":memory:") as runtime:
        assert ([wait.who for wait in (await desk.ask(runtime)).waiting], desk.refunds) == (["staff"], [])


@pytest.mark.parametrize("grant", ["effect:write", "tool:refund"])
async def test_a_ceiling_that_asks_stays_with_the_thread_and_follows_a_move(grant):
    desk = Desk(edge={"new_thread": True}, approval="user")
    async with desk.runtime(":memory:") as runtime:
        [wait] = (await desk.ask(runtime, ceiling=Ceiling(ask=[grant]))).waiting
        assert (wait.who, (await runtime.approve(wait.id, by="sam")).output) == ("staff", "Refunded 7.")
        assert [wait.who for wait in (await runtime.send("t", "Again.", **ANN)).waiting] == ["staff"]
    assert len(desk.refunds) == 1


async def test_a_transfer_is_asked_about_once_however_many_rules_want_it(store):
    handed = []
    desk = Desk(edge={"approval": True, "on_handoff": lambda *_: handed.append(1)})
    async with desk.runtime(store, ceiling=Ceiling(ask=["agent:billing"])) as runtime:
        paused = await desk.ask(runtime)
        assert (paused.path, paused.usage.handoffs, handed) == (["triage"], 0, [])
        handle = await runtime.approve(paused.waiting[0].id, by="sam", wait=False)
        assert (handle.id, (await handle.result()).output, handed) == (paused.run, "Refunded 7.", [1])


async def test_the_gate_runs_again_after_an_approval():
    is_open = [True]
    desk = Desk(edge={"approval": True, "when": lambda *_: is_open[0], "on_reject": "stop"})
    async with desk.runtime(":memory:") as runtime:
        [wait] = (await desk.ask(runtime)).waiting
        is_open[0] = False
        result = await runtime.approve(wait.id, by="sam")
    assert (result.error.code, result.error.reason, result.path) == ("HANDOFF_REJECTED", "unauthorized", ["triage"])


@pytest.mark.parametrize(
    ("verb", "is_mended", "ending"),
    [
        ("approve", True, ("completed", "billing")),
        ("approve", False, ("completed", "triage")),
        ("reject", True, ("failed", "triage")),
    ],
)
async def test_an_escalation_waives_nothing(verb, is_mended, ending):
    is_open = [False]
    billing = Agent("billing", model=FunctionModel(lambda request: say("Billing here.")))
    edge = Handoff(billing, when=lambda *_: is_open[0], on_reject="escalate")
    triage = Agent("triage", model=ScriptedModel([handoff_to(billing), say("I will do it myself.")]), handoffs=[edge])
    async with Runtime([triage], store=":memory:") as runtime:
        [wait] = (await runtime.run(triage, "Help.")).waiting
        assert wait.kind == "escalation" and "unauthorized" in wait.reason
        is_open[0] = is_mended
        result = await getattr(runtime, verb)(wait.id, by="sam")
    assert (result.status, result.agent) == ending
    assert verb == "approve" or result.error.code == "HANDOFF_REJECTED"
    assert_every_call_is_answered_once(result.messages)


async def test_counters_go_on_after_a_wait():
    desk = Desk(approval=True)
    async with desk.runtime(":memory:") as runtime:
        [wait] = (await desk.ask(runtime, limits=Limits(max_steps=3))).waiting
        assert (await runtime.approve(wait.id, by="sam")).error.code == "LIMIT_EXCEEDED"


async def test_a_waiting_run_holds_no_task_and_no_fold(store):
    def folds():
        gc.collect()
        return sum(type(each) is Thread and each.id.startswith("held-") for each in gc.get_objects())

    desk = Desk(approval=True)
    async with desk.runtime(store) as runtime:
        hold = desk.hold("lookup")
        turns = asyncio.gather(*(desk.ask(runtime, thread=f"held-{n}") for n in range(20)))
        await hold.reached.wait()
        assert folds() > 0
        hold.release()
        assert {result.status for result in await turns} == {"waiting"}
        assert folds() == 0 and len(asyncio.all_tasks()) < 20  # A store's pool has some of its own.


async def test_waits_are_paged_and_filtered(store):
    desk = Desk(approval=True)
    people = [Principal("ann", "acme"), Principal("bob", "acme"), Principal("ann", "other")] * 2
    async with desk.runtime(store) as runtime:
        waits = [(await desk.ask(runtime, thread=None, principal=who)).waiting[0] for who in people]
        assert await runtime.waits(limit=4) + await runtime.waits(after=waits[3].id) == waits
        assert await runtime.waits(tenant="other") == waits[2::3]
        assert await runtime.waits(principal=people[0]) == waits[::3]
