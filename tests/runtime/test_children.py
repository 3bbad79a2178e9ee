import asyncio

import pytest

from handrail import Agent, Budget, Ceiling, Handoff, Limits, Runtime, tool
from handrail.stores import open_store
from handrail.testing import FunctionModel, call, handoff_to, say, together
from tests.runtime.desk import ANN, Desk, Faulty, Hold, assert_every_call_is_answered_once, refused, shift_clock

DELEGATE = call("billing", input="Refund order 7.")


def playing(*steps, cost_micros=0):
    """Plays the steps, and then repeats its last result."""

    def play(request):
        return steps[request.step] if request.step < len(steps) else say(request.messages[-1].content)

    return FunctionModel(play, cost_micros=cost_micros)


class Office(Desk):
    """A desk whose triage keeps the conversation, and has billing as its child."""

    def __init__(self, *steps, child=None, handoffs=(), **options):
        super().__init__(**options)
        self.models = playing(*(steps or [DELEGATE]), cost_micros=2), self.models[1]
        tools = [self.billing.as_tool(**(child or {}))]
        self.triage = Agent("triage", model=self.models[0], tools=tools, handoffs=handoffs)


async def test_a_child_sees_only_its_input_and_spends_from_the_same_account(store):
    office = Office()
    async with office.runtime(store) as runtime:
        result = await office.ask(runtime, budget=Budget("team", max_cost_micros=50))
        assert (await runtime.spent("team"), (await runtime.thread("t")).holder) == (10, "triage")
    assert (result.output, result.path, result.usage.handoffs) == ("Refunded 7.", ["triage"], 0)
    assert [message.content for message in office.models[1].requests[0].messages] == ["Refund order 7."]
    assert {agent: share.cost_micros for agent, share in result.usage.by_agent.items()} == {"triage": 4, "billing": 6}
    assert {message.agent for message in result.messages} == {None, "triage"}


async def test_a_childs_clock_runs_from_its_own_first_call(monkeypatch):
    pauses = []

    @tool(effect="read", timeout=3600)
    async def pause():
        pauses.append(shift_clock(monkeypatch, 40, "monotonic"))

    child = Agent("billing", model=playing(*[call(pause)] * 5), tools=[pause])
    tools = [pause, child.as_tool(limits=Limits(max_active_seconds=100))]
    parent = Agent("triage", model=playing(call(pause), DELEGATE), tools=tools)
    async with Runtime([parent], store=":memory:") as runtime:
        result = await runtime.run(parent, "Go.")
    assert ("child billing reached max_active_seconds=100" in result.output, len(pauses)) == (True, 1 + 3)


async def test_a_parent_cannot_use_its_childs_tools():
    office = Office(call("refund", order=7))
    async with office.runtime(":memory:") as runtime:
        assert "Not run" in (await office.ask(runtime)).output
    assert ([spec.name for spec in office.models[0].requests[0].tools], office.refunds) == (["billing"], [])


@pytest.mark.parametrize("by", ["ceiling", "entry", "as_tool"])
async def test_whatever_narrows_the_parent_narrows_the_child(by):
    office = Office(child={"grants": ["model:scripted"]} if by == "as_tool" else None)
    grants = {"triage": ["model:scripted", "tool:billing", "agent:delegate"]} if by == "entry" else None
    async with office.runtime(":memory:", entry_grants=grants) as runtime:
        result = await office.ask(runtime, ceiling=Ceiling(deny=["effect:write"]) if by == "ceiling" else None)
    assert (office.models[1].requests[0].tools, office.refunds) == ((), [])
    assert "Not run" in result.output


async def test_a_child_cannot_hand_off():
    other = Agent("other", model=playing(say("Hello.")))
    child = Agent("billing", model=playing(handoff_to(other)), handoffs=[other])
    triage = Agent("triage", model=playing(DELEGATE), tools=[child.as_tool()])
    async with Runtime([triage], store=":memory:") as runtime:
        result = await runtime.run(triage, "Help.")
    assert (result.path, child.model.requests[0].tools, other.model.requests) == (["triage"], (), [])


@pytest.mark.parametrize("new_thread", [False, True])
async def test_no_child_starts_beside_a_transfer(new_thread):
    other = Agent("other", model=playing(say("Hello.")))
    office = Office(together(DELEGATE, handoff_to(other)), handoffs=[Handoff(other, new_thread=new_thread)])
    async with office.runtime(":memory:") as runtime:
        assert (await office.ask(runtime)).agent == ("other" if new_thread else "triage")
    assert office.models[1].requests == []


async def test_a_waiting_child_holds_up_a_transfer():
    other = Agent("other", model=playing(say("Hello.")))
    office = Office(DELEGATE, handoff_to(other), handoffs=[other], approval=True)
    async with office.runtime(":memory:") as runtime:
        [wait] = (await office.ask(runtime)).waiting
        with refused("CONFLICT"):
            await runtime.transfer("t", other, **ANN)
        assert ((await runtime.approve(wait.id, by="sam")).agent, len(office.refunds)) == ("other", 1)


@pytest.mark.parametrize(
    ("child", "run", "status"),
    [
        (Limits(max_model_calls=1), None, "completed"),
        (Limits(max_cost_micros=4), None, "completed"),
        (None, Limits(max_model_calls=2), "failed"),
        (Limits(max_cost_micros=100), Limits(max_cost_micros=7), "failed"),
    ],
)
async def test_a_childs_limit_fails_the_child_and_the_runs_fails_the_run(child, run, status):
    office = Office(child={"limits": child})
    async with office.runtime(":memory:") as runtime:
        result = await office.ask(runtime, limits=run)
    assert (result.status, len(office.models[1].requests)) == (status, 1)
    assert_every_call_is_answered_once(result.messages)


async def test_a_childs_approval_works_like_its_parents(durable_store):
    before, after = Office(approval=True), Office(approval=True)
    async with before.runtime(durable_store) as runtime:
        [wait] = (await before.ask(runtime)).waiting
    assert (wait.agent, wait.tool, wait.arguments) == ("billing", "refund", {"order": 7})
    async with Office(approval=True, version="2").runtime(durable_store, pin="call") as runtime:
        with refused("DEFINITION_CHANGED", "refund"):
            await runtime.approve(wait.id, by="sam")
    async with after.runtime(durable_store) as runtime:
        result = await runtime.approve(wait.id, by="sam")
    assert (result.output, len(after.refunds), before.model_calls + after.model_calls) == ("Refunded 7.", 1, 4)


@pytest.mark.parametrize("idempotent", [False, True])
async def test_a_crash_inside_a_childs_write_is_like_one_inside_its_parents(store, idempotent):
    office, store = Office(idempotent=idempotent), open_store(store)
    await office.crash_in("refund", store)
    async with office.runtime(store) as runtime:
        [result] = await runtime.recover()
        if not idempotent:
            result = await runtime.resolve(result.waiting[0].id, by="sam", done=True, result="Refunded 7.")
    assert (result.output, office.model_calls, len(office.refunds)) == ("Refunded 7.", 4, 1 + idempotent)


async def test_a_child_is_cancelled_with_its_parent_and_its_write_keeps_a_wait():
    office = Office()
    hold = office.hold("refund")
    async with office.runtime(":memory:") as runtime:
        handle = await office.start(runtime)
        await hold.reached.wait()
        result = await runtime.cancel(handle.id)
        [wait] = result.waiting
        assert (result.status, wait.kind, wait.agent) == ("cancelled", "unknown_outcome", "billing")
        assert_every_call_is_answered_once(result.messages)
        await runtime.resolve(wait.id, by="sam", done=True)
        assert "refund took effect" in (await runtime.messages("t"))[-1].content


async def test_children_side_by_side_wait_and_recover_each_for_itself(store):
    read, hold, store = [], Hold(), open_store(store)

    @tool(effect="read", approval=True)
    async def peek():
        read.append("peek")

    @tool(effect="read")
    async def search():
        read.append("search")
        await hold()

    one, two = (Agent(f"{t.name}er", model=playing(call(t), cost_micros=3), tools=[t]) for t in (peek, search))
    both = together(call(one, input="Go."), call(two, input="Go."))
    triage = Agent("triage", model=playing(both, cost_micros=2), tools=[one.as_tool(), two.as_tool()])
    async with Runtime([triage], store=(faulty := Faulty(store))) as runtime:
        turn = asyncio.create_task(runtime.run(triage, "Look.", budget=Budget("team", max_cost_micros=99), **ANN))
        await hold.reached.wait()
        faulty.die()
        hold.release()
        with refused("STORAGE_UNAVAILABLE"):
            await turn
    async with Runtime([triage], store=store) as runtime:
        [paused] = await runtime.recover()
        result = await runtime.approve(paused.waiting[0].id, by="sam")
        assert (result.status, read) == ("completed", ["search", "search", "peek"])
        assert await runtime.spent("team") == result.usage.cost_micros >= 16
