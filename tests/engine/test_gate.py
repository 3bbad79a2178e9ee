"""What the gate refuses has no effect, and every call gets an answer."""

import pytest

from handrail import Blocked, Handoff, Limits, Runtime
from handrail.testing import call, handoff_to, together
from tests.engine.desk import (
    Shop,
    Ticket,
    agent,
    failure,
    holder,
    in_memory,
    one_turn,
    repeating,
    requests,
    results,
    shown,
    spoken,
    verdicts,
)


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("new_thread", [False, True])
async def test_no_other_call_runs_beside_a_handoff(order, new_thread):
    shop, billing = Shop(), agent("billing", "Billing here.")
    mixed = together(*[handoff_to(billing), call("lookup"), call("refund")][::order])
    edge = Handoff(billing, new_thread=new_thread)
    triage = agent("triage", mixed, "Still me.", tools=[shop.lookup, shop.refund], handoffs=[edge])
    runtime = in_memory(triage)

    result = await runtime.run(triage, "Hi.", thread="t")

    assert (result.agent, shop.ran) == ("billing" if new_thread else "triage", [])
    assert await verdicts(runtime, "t") == [("billing", "accepted" if new_thread else "invalid")]
    assert [message.role for message in await runtime.messages("t")].count("tool") == 3


@pytest.mark.parametrize("new_thread", [False, True])
@pytest.mark.parametrize("second", ["sales", "billing"])
async def test_of_two_handoffs_neither_is_taken_and_the_model_is_told_to_choose(second, new_thread):
    billing, sales = agent("billing"), agent("sales", "Sales here.")
    edges = [Handoff(each, new_thread=new_thread) for each in (billing, sales)]
    triage = agent("triage", together(handoff_to(billing), handoff_to(second)), handoff_to(sales), handoffs=edges)
    result = await one_turn(triage)
    assert ["choose one" in told for told in results(triage)] == [True, True]
    assert (result.path, result.usage.handoffs) == (["triage", "sales"], 1)


WRONG_NAMES = [
    handoff_to("vault"),
    handoff_to("nobody"),
    handoff_to("triage"),
    call("handoff.vault"),
    call("handoff"),
    call("handoff", agent=["billing"]),
]


@pytest.mark.parametrize("driven", ["run", "stream", "resume"])
async def test_a_name_that_is_no_declared_target_costs_only_the_step(driven):
    shop, vault = Shop(), agent("vault")
    gated = shop.tool("gated", "read", approval=driven == "resume")
    edge = Handoff(agent("billing", handoffs=[vault]), on_reject="stop")
    steps = [call(gated), *WRONG_NAMES, together(handoff_to("vault"), call("refund")), "Still me."]
    triage = agent("triage", *steps, tools=[gated, shop.refund], handoffs=[edge])
    runtime = in_memory(triage, vault)

    if driven == "stream":
        result = await (await runtime.start(triage, "Hi.")).result()
    else:
        result = await runtime.run(triage, "Hi.")
    if driven == "resume":
        result = await runtime.approve(result.waiting[0].id, by="staff")

    assert (result.output, result.path, shop.ran, requests(vault)) == ("Still me.", ["triage"], ["gated"], [])
    assert (result.usage.handoffs, result.usage.tool_calls, result.usage.model_calls) == (0, 1, len(steps))
    assert all("Your targets: billing" in told for told in results(triage)[1:-1])


async def test_a_repair_names_the_fields_and_the_source_carries_on():
    billing = agent("billing", "Done.", input=Ticket)
    steps = handoff_to(billing, cents="many"), handoff_to(billing), handoff_to(billing, order="A1")
    triage = agent("triage", *steps, handoffs=[billing])
    runtime = in_memory(triage)
    result = await runtime.run(triage, "Hi.")
    assert all(field in results(triage)[0] for field in ("invalid", "order", "cents"))
    assert [reason for _, reason in await verdicts(runtime, result.thread)] == ["invalid", "invalid", "accepted"]
    assert (result.agent, result.usage.handoffs) == ("billing", 1)


@pytest.mark.parametrize(("on_reject", "attempts"), [("repair", 3), ("stop", 1)])
async def test_the_last_rejection_of_a_turn_fails_the_run_and_the_next_turn_counts_afresh(on_reject, attempts):
    billing = agent("billing")
    edge = Handoff(billing, when=lambda ctx, given: False, on_reject=on_reject)
    triage = repeating("triage", handoff_to(billing), handoffs=[edge])
    runtime = in_memory(triage)
    for turn in (1, 2):
        result = await runtime.run(triage, "Hi.", thread="t")
        assert (failure(result), result.error.reason) == ("HANDOFF_REJECTED", "unauthorized")
        assert len(await runtime.audit("t")) == len(requests(triage)) == attempts * turn
    assert (await holder(runtime, "t"), len(results(triage))) == ("triage", 2 * attempts - 1)


async def test_each_holder_has_its_own_two_repairs():
    last = agent("last", "Done.", input=Ticket)
    middle = agent("middle", *[handoff_to(last)] * 2, handoff_to(last, order="A"), input=Ticket, handoffs=[last])
    first = agent("first", *[handoff_to(middle)] * 2, handoff_to(middle, order="A"), handoffs=[middle])
    assert (await one_turn(first)).path == ["first", "middle", "last"]


async def test_when_and_on_handoff_get_the_validated_input_and_the_state_commits_with_the_transfer(store):
    given = []

    async def small(ctx, ticket):
        given.append((ctx.agent, ctx.principal.subject, ticket))
        return ticket.cents < 100

    def note(ctx, ticket):
        ctx.state["orders"] = [*ctx.state.get("orders", []), ticket.order]

    billing = agent("billing", "Done.", input=Ticket, instructions=lambda ctx: f"Orders: {ctx.state['orders']}")
    steps = handoff_to(billing, order="BIG", cents=100), handoff_to(billing, order="A1", cents="5")
    triage = agent("triage", *steps, handoffs=[Handoff(billing, when=small, on_handoff=note)])
    async with Runtime([triage], store=store) as runtime:
        await runtime.run(triage, "Hi.", thread="t", principal="ann")
        assert await runtime.state("t") == {"orders": ["A1"]}
    assert given[1] == ("triage", "ann", Ticket(order="A1", cents=5))
    assert requests(billing)[0].instructions.startswith("Orders: ['A1']")


@pytest.mark.parametrize("callback", ["when", "on_handoff", "history"])
@pytest.mark.parametrize("error", [RuntimeError("password hunter2"), Blocked("Closed today.")])
async def test_a_callback_that_raises_refuses_the_transfer_and_changes_nothing(callback, error):
    def fails(ctx, given):
        ctx.state["handed"] = True
        raise error

    billing = agent("billing")
    triage = agent("triage", handoff_to(billing), "Still me.", handoffs=[Handoff(billing, **{callback: fails})])
    runtime = in_memory(triage)
    result = await runtime.run(triage, "Hi.", thread="t")
    assert (result.output, await runtime.state("t"), requests(billing)) == ("Still me.", {}, [])
    assert ("Closed today." in results(triage)[0]) == isinstance(error, Blocked)
    assert "hunter2" not in repr([await runtime.timeline("t"), await runtime.messages("t")])


async def test_a_condition_that_says_no_changes_nothing():
    def declines(ctx, given):
        ctx.state["handed"] = True
        return False

    triage = agent("triage", handoff_to("billing"), "No.", handoffs=[Handoff(agent("billing"), when=declines)])
    runtime = in_memory(triage)
    await runtime.run(triage, "Hi.", thread="t")
    assert await runtime.state("t") == {}


async def test_agents_that_always_hand_to_each_other_stop_with_the_path():
    b = repeating("b", handoff_to("a"), handoffs=["a"])
    a = repeating("a", handoff_to("b"), handoffs=[b])
    result = await one_turn(a, limits=Limits(max_handoffs=3))
    assert (failure(result), result.path) == ("LIMIT_EXCEEDED", ["a", "b", "a", "b"])
    assert "a -> b -> a -> b" in result.error.message


@pytest.mark.parametrize(
    "limit", [{"max_handoffs": 0}, {"max_steps": 1}, {"max_model_calls": 1}, {"max_tool_calls": 0}]
)
async def test_a_transfer_that_the_limits_cannot_cover_ends_the_run_before_it_has_any_effect(limit):
    billing, handed = agent("billing"), []
    edge = Handoff(billing, on_handoff=lambda ctx, given: handed.append(1))
    triage = agent("triage", handoff_to(billing), "Still me.", handoffs=[edge])
    runtime = in_memory(triage)
    result = await runtime.run(triage, "One.", thread="t", limits=Limits(**limit))
    assert (failure(result), await holder(runtime, "t"), handed) == ("LIMIT_EXCEEDED", "triage", [])
    assert next(iter(limit)) in result.error.message
    assert (await runtime.send("t", "Two.")).output == "Still me."
    assert spoken(shown(triage)) == ["One.", "Two."]


async def test_a_transfer_never_drops_messages_to_fit():
    billing = agent("billing", instructions="Rules. " * 1000)
    triage = agent("triage", handoff_to(billing), handoffs=[billing])
    runtime = in_memory(triage, limits=Limits(max_context_bytes=10_000))
    result = await runtime.run(triage, "x" * 4000, thread="t")
    assert (failure(result), await holder(runtime, "t"), requests(billing)) == ("LIMIT_EXCEEDED", "triage", [])
    assert "billing" in result.error.message
