"""A child does a task for its parent, and never holds the conversation."""

import asyncio

import pytest

from handrail import Ceiling, Handoff, Limits, tool
from handrail.testing import call, handoff_to, say, together
from tests.engine.desk import (
    Shop,
    Ticket,
    agent,
    failure,
    holder,
    in_memory,
    offered,
    one_turn,
    repeating,
    requests,
    results,
    seen,
    shown,
    until,
)

MODEL = "model:scripted"


async def test_a_child_sees_only_its_input_and_spends_from_the_same_account():
    shop = Shop()
    steps = call("lookup", order="INNER"), say(Ticket(order="A1"))
    clerk = agent("clerk", *steps, tools=[shop.lookup], output=Ticket, cost_micros=3)
    desk = agent("desk", call("lookup"), call(clerk, input="Find it."), "Found.", tools=[clerk.as_tool()])
    runtime = in_memory(desk)

    result = await runtime.run(desk, "PRIVATE", thread="t")

    assert [(each.role, each.content) for each in shown(clerk, 0)] == [("user", "Find it.")]
    assert (offered(desk), offered(clerk), shop.ran) == (["clerk"], ["lookup"], ["lookup"])
    assert (results(desk)[-1], "INNER" in seen(desk)) == ('{"order":"A1","cents":0}', False)
    assert (result.path, await holder(runtime, "t")) == (["desk"], "desk")
    assert result.usage.cost_micros == result.usage.by_agent["clerk"].cost_micros == 6


@pytest.mark.parametrize("by", ["as_tool", "edge", "ceiling"])
async def test_whatever_narrows_a_parent_narrows_its_child(by):
    shop, reading = Shop(), [MODEL, "tool:lookup", "effect:read"]
    clerk = agent("clerk", call("refund"), "No.", tools=[shop.lookup, shop.refund])
    child = clerk.as_tool(grants=reading if by == "as_tool" else None)
    billing = agent("billing", call(clerk, input="Refund."), "No.", tools=[child])
    edge = Handoff(billing, grants=[*reading, "tool:clerk", "agent:delegate"] if by == "edge" else None)
    ceiling = Ceiling(deny=["effect:write"]) if by == "ceiling" else None
    await one_turn(agent("triage", handoff_to(billing), handoffs=[edge]), ceiling=ceiling)
    assert (offered(clerk), shop.ran) == (["lookup"], [])


@pytest.mark.parametrize("denied", ["tool:clerk", "agent:delegate"])
async def test_a_child_needs_its_grant_and_the_right_to_delegate(denied):
    clerk = agent("clerk")
    desk = agent("desk", call(clerk, input="Go."), "No.", tools=[clerk.as_tool()])
    await one_turn(desk, ceiling=Ceiling(deny=[denied]))
    assert (offered(desk), requests(clerk)) == ([], [])


async def test_a_child_cannot_hand_off():
    vault = agent("vault")
    clerk = agent("clerk", handoff_to(vault), "I cannot.", handoffs=[vault])
    result = await one_turn(agent("desk", call(clerk, input="Go."), "Done.", tools=[clerk.as_tool()], handoffs=[vault]))
    assert (result.path, offered(clerk), requests(vault)) == (["desk"], [], [])


@pytest.mark.parametrize("whose", ["child", "run"])
async def test_a_childs_limit_fails_the_call_and_the_runs_limit_ends_the_run(whose):
    shop, few = Shop(), Limits(max_model_calls=3)
    clerk = repeating("clerk", call("lookup"), tools=[shop.lookup])
    desk = agent("desk", call(clerk, input="Go."), "Sorry.", tools=[clerk.as_tool(limits=few)])
    result = await one_turn(desk, limits=few if whose == "run" else None)
    if whose == "run":
        assert (failure(result), len(shop.ran)) == ("LIMIT_EXCEEDED", 2)
    else:
        assert (result.output, len(shop.ran), "max_model_calls=3" in results(desk)[0]) == ("Sorry.", 3, True)


async def test_children_are_cancelled_with_their_parent():
    log = []

    @tool(effect="read")
    async def slow():
        log.append("began")
        try:
            await until(lambda: False)
        finally:
            log.append("stopped")

    clerk = repeating("clerk", call(slow), tools=[slow])
    desk = agent("desk", together(*[call(clerk, input="Go.")] * 2), "Next.", tools=[clerk.as_tool()])
    async with in_memory(desk) as runtime:
        handle = await runtime.start(desk, "One.", thread="t")
        await until(lambda: len(log) == 2)
        assert ((await runtime.cancel(handle.id)).status, log[2:]) == ("cancelled", ["stopped"] * 2)
        await runtime.send("t", "Two.")
    assert len(results(desk)) == 2


async def test_denying_an_agent_denies_it_as_a_child_too():
    clerk = agent("clerk")
    desk = agent("desk", call("clerk", input="File it."), "Done.", tools=[clerk.as_tool()], handoffs=[clerk])
    await one_turn(desk, ceiling=Ceiling(deny=["agent:clerk"]))
    assert (offered(desk), requests(clerk)) == ([], [])


async def test_a_child_that_fails_leaves_no_approval_open():
    shop = Shop()
    gated = shop.tool("gated", "read", approval=True)
    clerk = agent("clerk", together(call(gated), call("lookup")), tools=[gated, shop.lookup])
    desk = agent(
        "desk", call("clerk", input="Go."), call(gated), tools=[clerk.as_tool(limits=Limits(max_tool_calls=0)), gated]
    )
    assert [wait.agent for wait in (await one_turn(desk)).waiting] == ["desk"]


async def test_a_childs_model_call_that_is_cut_off_is_charged():
    async def for_ever(request):
        await asyncio.Event().wait()

    clerk = repeating("clerk", for_ever, cost_micros=70)
    runtime = in_memory(agent("desk", call("clerk", input="Go."), tools=[clerk.as_tool()]))
    handle = await runtime.start("desk", "Hi.")
    await until(lambda: requests(clerk))
    assert (await runtime.cancel(handle.id)).usage.cost_micros == 70
