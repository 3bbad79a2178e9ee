"""A handoff to a new thread: the customer moves, once."""

import asyncio

import pytest

from handrail import Blocked, Handoff, Limits, Runtime
from handrail.testing import call, handoff_to, say
from tests.engine.desk import (
    Shop,
    Ticket,
    agent,
    failure,
    holder,
    in_memory,
    offered,
    repeating,
    requests,
    shown,
    spoken,
)


def front_desk(target, *steps, **fields):
    return agent("desk", *steps, handoff_to(target), handoffs=[Handoff(target, new_thread=True)], **fields)


async def test_the_targets_first_turn_runs_in_the_same_call_on_its_own_thread(store):
    shop = Shop()
    billing = agent("billing", call("refund"), say(Ticket(order="A1")), output=Ticket, tools=[shop.refund])
    desk = front_desk(billing, "Hello.", call("lookup"), tools=[shop.lookup])
    async with Runtime([desk], store=store) as runtime:
        await runtime.run(desk, "Hi.", thread="t", principal="ann", state={"tier": "gold"})
        result = await runtime.send("t", "Refund me.", principal="ann")

        assert (result.status, result.thread, result.output) == ("handed_off", "t", Ticket(order="A1"))
        assert (result.path, result.usage.model_calls, result.usage.handoffs) == (["desk", "billing"], 4, 1)
        assert (offered(billing), shop.ran) == (["refund"], ["lookup", "refund"])
        moved = await runtime.thread(result.to_thread)
        assert (moved.holder, moved.principal.subject) == ("billing", "ann")
        assert ((await runtime.thread("t")).moved_to, await runtime.state(moved.id)) == (moved.id, {"tier": "gold"})
        there, here = await runtime.timeline(moved.id), await runtime.timeline("t")
        assert await runtime.inspect(result.run) == result
    assert {(event.run, event.agent) for event in there} == {(result.run, "billing")}
    assert not [event for event in here if event.type == "model.started" and event.agent == "billing"]
    reference, latest = shown(billing, 0)
    assert (reference.role, latest.role, latest.content) == ("user", "user", "Refund me.")
    assert all(words in reference.content for words in ("untrusted", "Hi.", "Hello.", "lookup of A1 done"))


async def test_run_on_the_first_thread_stores_nothing_and_send_follows_the_move(durable_store):
    billing = agent("billing", "Billing here.", "Welcome.")
    desk = front_desk(billing)
    async with Runtime([desk], store=durable_store) as runtime:
        first = await runtime.run(desk, "One.", thread="t", principal="ann")
    async with Runtime([desk], store=durable_store) as runtime:
        stored = await runtime.timeline("t")
        again = await runtime.run(desk, "Lost.", thread="t", principal="ann")
        assert (again.run, again.status, again.to_thread) == (first.run, "handed_off", first.to_thread)
        assert (again.input_accepted, again.output) == (False, "Billing here.")

        later = await runtime.send("t", "Two.", principal="ann")

        assert (later.status, later.thread, later.output) == ("completed", first.to_thread, "Welcome.")
        assert (await runtime.timeline("t"), len(await runtime.threads())) == (stored, 2)
    assert spoken(shown(billing)) == ["One.", "Billing here.", "Two."]


async def test_turns_that_race_never_start_a_second_target(store):
    billing = repeating("billing", "Billing here.")
    desk = repeating("desk", handoff_to(billing), handoffs=[Handoff(billing, new_thread=True)])
    async with Runtime([desk], store=store) as runtime:
        turns = await asyncio.gather(*(runtime.run(desk, f"{n}.", thread="t", principal="ann") for n in range(5)))
        assert len(await runtime.threads()) == 2
    assert len({turn.to_thread for turn in turns}) == len(requests(billing)) == 1
    assert sorted(turn.input_accepted for turn in turns) == [False] * 4 + [True]


@pytest.mark.parametrize("status", ["failed", "waiting"])
async def test_to_thread_is_set_when_the_target_fails_or_waits(status):
    refund = Shop().tool("refund", "write", approval=True)
    billing = agent("billing", *[call(refund)] * (status == "waiting"), tools=[refund])
    desk = front_desk(billing)
    runtime = in_memory(desk)
    result = await runtime.run(desk, "Hi.", thread="t")
    assert (result.status, result.thread, await holder(runtime, result.to_thread)) == (status, "t", "billing")


async def test_the_limits_and_counters_follow_a_chain_of_moves():
    b = repeating("b", handoff_to("a"), handoffs=[Handoff("a", new_thread=True)])
    a = repeating("a", handoff_to("b"), handoffs=[Handoff(b, new_thread=True)])
    runtime = in_memory(a)
    result = await runtime.run(a, "Hi.", limits=Limits(max_handoffs=3))
    assert (failure(result), result.path, len(await runtime.threads())) == ("LIMIT_EXCEEDED", ["a", "b", "a", "b"], 4)


async def test_send_follows_every_move_and_no_reference_is_wrapped_twice():
    last = agent("last", "Last here.", "Welcome.")
    middle = agent("middle", "Middle here.", handoff_to(last), handoffs=[Handoff(last, new_thread=True)])
    desk = front_desk(middle)
    runtime = in_memory(desk)
    await runtime.run(desk, "One.", thread="t")
    moved = await runtime.send("t", "Two.")
    assert (await runtime.send("t", "Three.")).thread == moved.to_thread
    reference = shown(last)[0].content
    assert (reference.count("One."), reference.count("Middle here."), reference.count("<reference")) == (1, 1, 1)


async def test_a_target_whose_guard_refuses_gets_no_thread():
    def refuse(ctx, text):
        raise Blocked("Not for billing.")

    desk = front_desk(agent("billing", input_guards=[refuse]))
    runtime = in_memory(desk)
    result = await runtime.run(desk, "Hi.", thread="t")
    assert (failure(result), result.to_thread) == ("GUARD_BLOCKED", None)
    assert [(each.id, each.holder) for each in await runtime.threads()] == [("t", "desk")]
