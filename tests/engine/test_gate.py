"""What the gate refuses has no effect, and every call gets an answer."""

import asyncio
from contextlib import suppress

import pytest

from handrail import Blocked, Ceiling, Contract, Handoff, Limits, Runtime, Transfer, tool
from handrail.history import redact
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
    until,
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


RULES = "Rules. " * 400
PACKET = {"next_objective": "Refund.", "confirmed_state": "ready", "evidence": ["lookup"], "acceptance": ["paid"]}


def towards_a_large_request(kind):
    """The first agent, the last, and the holder before the last transfer. The last request is the largest."""
    if kind == "hand-back":
        billing = agent("billing", call("lookup"), handoff_to("triage"), tools=[Shop().lookup], handoffs=["triage"])
        triage = agent("triage", handoff_to(billing), "Done.", instructions=RULES, handoffs=[billing])
        return triage, triage, "billing"
    edge, given = {
        "plain": ({}, {}),
        "redacted input": ({"history": ["none", redact("X+")]}, {"order": "X" * 200}),
        "packet": ({"contract": Contract(accept={"paid": lambda ctx: True})}, PACKET),
    }[kind]
    billing = agent("billing", "Done.", instructions=RULES, input=Ticket if "order" in given else None)
    steps = call("lookup"), handoff_to(billing, **given)
    return agent("triage", *steps, tools=[Shop().lookup], handoffs=[Handoff(billing, **edge)]), billing, "triage"


@pytest.mark.parametrize("kind", ["plain", "redacted input", "packet", "hand-back"])
async def test_the_gate_admits_a_request_that_just_fits_and_refuses_one_that_is_a_byte_over(kind):
    async def ending(**limits):
        first, last, source = towards_a_large_request(kind)
        runtime = in_memory(first, limits=Limits(**limits))
        result = await runtime.run(first, "Hi.", thread="t")
        return result, requests(last), await holder(runtime, "t") == source

    size = (await ending())[1][-1].size
    assert (await ending(max_context_bytes=size))[0].output == "Done."
    result, _, source_still_holds = await ending(max_context_bytes=size - 1)
    assert (failure(result), source_still_holds) == ("LIMIT_EXCEEDED", True)


@pytest.mark.parametrize(("back", "is_told"), [("full", False), ("none", True), ("reference", True)])
async def test_an_agent_is_told_of_a_hand_back_unless_it_sees_the_call(back, is_told):
    billing = agent("billing", handoff_to("triage"), handoffs=[Handoff("triage", history=back)])
    triage = agent("triage", handoff_to(billing), "Done.", handoffs=[billing])
    await one_turn(triage)
    notes = [message.content for message in shown(triage) if message.kind == "note"]
    assert ["billing handed this conversation to you" in note for note in notes] == [True] * is_told


@pytest.mark.parametrize(("given", "last"), [(None, "note"), ("Refund A1.", "input")])
async def test_a_target_that_code_hands_to_is_never_left_with_a_reply_as_its_last_message(given, last):
    billing = agent("billing", "Done.")
    runtime = in_memory(agent("triage", "Hello.", handoffs=[billing]))
    await runtime.run("triage", "Hi.", thread="t")
    await runtime.transfer("t", billing, input=given)
    assert [message.kind for message in shown(billing)] == ["said", "said", last]


async def test_an_unknown_name_beside_a_real_handoff_is_two_handoffs():
    both = together(handoff_to("nobody"), handoff_to("billing"))
    triage = agent("triage", both, "Still me.", handoffs=[agent("billing")])
    await one_turn(triage)
    assert ["choose one" in told for told in results(triage)] == [True, True]


async def test_an_agent_with_no_target_is_told_so_and_its_other_call_is_told_why_it_did_not_run():
    triage = agent("triage", together(handoff_to("billing"), call("lookup")), "Still me.", tools=[Shop().lookup])
    await one_turn(triage)
    assert "Your targets: none" in results(triage)[0] and results(triage)[1].startswith("Not run")
    assert [message.error for message in shown(triage) if message.role == "tool"] == [True, True]


async def test_a_tools_transfer_to_an_unknown_name_uses_no_repair_and_the_model_hears_that_the_tool_ran():
    @tool(effect="none")
    async def route() -> Transfer:
        return Transfer("nobody")

    billing = agent("billing", "Done.", input=Ticket)
    steps = *[call(route)] * 2, *[handoff_to(billing)] * 2, call(route), handoff_to(billing, order="A1")
    assert (await one_turn(agent("triage", *steps, tools=[route], handoffs=[billing]))).output == "Done."
    told = [message for message in shown(billing) if message.role == "tool"]
    assert [each.error for each in told] == [False, False, True, True, False, False]
    assert "The tool ran" in told[0].content and "no edge" in told[0].content


async def test_approving_a_tool_does_not_approve_the_transfer_that_it_asks_for():
    @tool(effect="none", approval=True)
    async def route() -> Transfer:
        return Transfer("billing")

    billing = agent("billing", "Done.")
    runtime = in_memory(agent("triage", call(route), tools=[route], handoffs=[Handoff(billing, approval=True)]))
    result = await runtime.approve((await runtime.run("triage", "Hi.")).waiting[0].id, by="sam")
    assert ([wait.target for wait in result.waiting], requests(billing)) == (["billing"], [])
    assert (await runtime.approve(result.waiting[0].id, by="sam")).output == "Done."


@pytest.mark.parametrize(("on_reject", "status"), [("repair", "completed"), ("stop", "failed")])
async def test_a_ceiling_can_ask_about_a_handoff_and_a_refusal_follows_the_edges_policy(on_reject, status):
    triage = agent("triage", handoff_to("billing"), "No.", handoffs=[Handoff(agent("billing"), on_reject=on_reject)])
    runtime = in_memory(triage, ceiling=Ceiling(ask=["agent:billing"]))
    [wait] = (await runtime.run(triage, "Hi.")).waiting
    result = await runtime.reject(wait.id, by="sam")
    assert (wait.arguments, result.status, result.path) == ({"agent": "billing"}, status, ["triage"])


@pytest.mark.parametrize(
    ("asked", "arguments"),
    [({}, {}), ({"input": {"order": "A1"}}, {"order": "A1"}), ({"packet": {"version": 1}}, {"version": 1})],
)
async def test_an_escalation_shows_what_code_asked_for(asked, arguments):
    edge = Handoff(agent("billing"), when=lambda ctx, given: False, on_reject="escalate")
    runtime = in_memory(agent("triage", "Hello.", handoffs=[edge]))
    await runtime.run("triage", "Hi.", thread="t")
    [wait] = (await runtime.transfer("t", "billing", **asked)).waiting
    assert (wait.kind, wait.arguments) == ("escalation", arguments)


async def test_an_approval_and_an_escalation_of_one_transfer_are_each_asked_for_once():
    verdicts = iter([True, False, True])
    edge = Handoff(agent("billing", "Done."), when=lambda *_: next(verdicts), approval=True, on_reject="escalate")
    runtime = in_memory(agent("triage", handoff_to("billing"), handoffs=[edge]))
    result = await runtime.run("triage", "Hi.")
    for kind in ("approval", "escalation"):
        assert [wait.kind for wait in result.waiting] == [kind]
        result = await runtime.approve(result.waiting[0].id, by="sam")
    assert result.output == "Done."


async def test_a_transfer_is_not_admitted_once_its_run_has_a_fault():
    def too_much(ctx, given):
        ctx.state["notes"] = "x" * 2000
        return given

    def mark(ctx, given):
        ctx.state["handed"] = True

    edge = Handoff(agent("billing"), on_handoff=mark)
    hook = type("Hook", (), {"before_tool_call": staticmethod(too_much)})
    triage = agent("triage", handoff_to("billing"), handoffs=[edge], hooks=[hook()])
    runtime = in_memory(triage, limits=Limits(max_state_bytes=1000))
    result = await runtime.run(triage, "Hi.", thread="t")
    assert (failure(result), result.path, await runtime.state("t")) == ("LIMIT_EXCEEDED", ["triage"], {})


async def test_the_state_of_a_handoff_is_kept_with_it_or_not_at_all():
    def too_much(ctx, given):
        ctx.state["notes"] = "x" * 2000

    triage = agent("triage", handoff_to("billing"), handoffs=[Handoff(agent("billing"), on_handoff=too_much)])
    runtime = in_memory(triage, limits=Limits(max_state_bytes=1000))
    result = await runtime.run(triage, "Hi.", thread="t")
    assert (failure(result), await holder(runtime, "t"), await runtime.state("t")) == ("LIMIT_EXCEEDED", "triage", {})


async def test_a_run_that_code_begins_with_a_transfer_owes_the_targets_type():
    last = agent("last", '{"order": "A1"}')
    runtime = in_memory(
        agent("triage", "Hello.", handoffs=[agent("billing", handoff_to(last), output=Ticket, handoffs=[last])])
    )
    await runtime.run("triage", "Hi.", thread="t")
    assert (await runtime.transfer("t", "billing")).output == Ticket(order="A1")


async def test_a_cancelled_run_makes_no_transfer_though_its_callback_swallows_the_cancellation():
    began = []

    async def stubborn(ctx, given):
        ctx.state["handed"] = True
        began.append(True)
        with suppress(asyncio.CancelledError):
            await asyncio.Event().wait()

    triage = agent("triage", handoff_to("billing"), handoffs=[Handoff(agent("billing"), on_handoff=stubborn)])
    runtime = in_memory(triage)
    handle = await runtime.start(triage, "Hi.", thread="t")
    await until(lambda: began)
    result = await runtime.cancel(handle.id)
    assert (result.status, result.path, await runtime.state("t")) == ("cancelled", ["triage"], {})


async def test_a_transfer_that_waits_is_not_asked_about_again_when_another_wait_is_answered():
    @tool(effect="none")
    async def route() -> Transfer:
        return Transfer("billing")

    gated, edge = Shop().tool("gated", "read", approval=True), Handoff(agent("billing"), approval=True)
    calls = together(call(route), call(gated), call(gated))
    runtime = in_memory(agent("triage", calls, tools=[route, gated], handoffs=[edge]))
    first, second = (await runtime.run("triage", "Hi.")).waiting
    [_, transfer] = (await runtime.reject(first.id, by="sam")).waiting
    assert (await runtime.reject(second.id, by="sam")).waiting == [transfer]
