"""Holders form a stack, each with its own authority and view."""

import pytest

from handrail import Handoff, Runtime
from handrail.history import redact
from handrail.testing import call, handoff_to
from tests.engine.desk import Shop, agent, holder, in_memory, offered, refused, requests, seen, shown, spoken

MODEL = "model:scripted"
READ = [MODEL, "tool:lookup", "effect:read"]
ALL = [*READ, "tool:refund", "effect:write"]


@pytest.mark.parametrize("new_thread", [False, True])
async def test_a_round_trip_never_gives_an_agent_more_than_it_entered_with(durable_store, new_thread):
    shop = Shop()
    expert = agent(
        "expert", "Expert here.", handoff_to("billing"), handoffs=[Handoff("billing", grants=[*ALL, "agent:expert"])]
    )
    onward = Handoff(expert, new_thread=new_thread)
    steps = handoff_to(expert), call("refund"), "I cannot."
    billing = agent("billing", *steps, tools=[shop.lookup, shop.refund], handoffs=[onward])
    triage = agent("triage", handoff_to(billing), handoffs=[Handoff(billing, grants=[*READ, "agent:expert"])])
    async with Runtime([triage], store=durable_store) as runtime:
        await runtime.run(triage, "One.", thread="t", principal="ann")
    async with Runtime([triage], store=durable_store) as runtime:
        result = await runtime.send("t", "Two.", principal="ann")
    assert (result.path, offered(billing), shop.ran) == (["expert", "billing"], ["lookup", "handoff"], [])


async def test_the_edge_back_narrows_too():
    shop = Shop()
    billing = agent("billing", handoff_to("triage"), handoffs=[Handoff("triage", grants=READ)])
    triage = agent("triage", handoff_to(billing), "Hi.", "Again.", tools=[shop.lookup, shop.refund], handoffs=[billing])
    runtime = in_memory(triage)
    await runtime.run(triage, "One.", thread="t")
    await runtime.run(triage, "Two.", thread="t")
    assert [offered(triage, n) for n in range(3)] == [["lookup", "refund", "handoff"], ["lookup"], ["lookup"]]


async def test_an_agent_that_is_popped_back_to_has_its_own_view_and_what_crosses():
    shop = Shop()
    steps = call("lookup", order="BILLING-ONLY"), "Billing here.", handoff_to("triage")
    billing = agent("billing", *steps, tools=[shop.lookup], handoffs=[Handoff("triage", history="none")])
    steps = call("lookup", order="TRIAGE-ONLY"), handoff_to(billing), "Back."
    triage = agent("triage", *steps, tools=[shop.lookup], handoffs=[Handoff(billing, history="none")])
    runtime = in_memory(triage)
    await runtime.run(triage, "One.", thread="t")
    await runtime.send("t", "Two.")
    assert "TRIAGE-ONLY" in seen(triage)
    assert "BILLING-ONLY" not in seen(triage)
    assert spoken(shown(triage)) == ["One.", "Two."]
    assert await holder(runtime, "t") == "triage"


async def test_a_popped_agent_next_enters_afresh():
    shop = Shop()
    steps = call("lookup", order="FIRST-STINT"), handoff_to("triage"), call("refund"), "Refunded."
    back = Handoff("triage", history="none")
    billing = agent("billing", *steps, tools=[shop.lookup, shop.refund], handoffs=[back])
    manager = agent("manager", handoff_to(billing), handoffs=[Handoff(billing, grants=ALL)])
    narrow = Handoff(billing, grants=[*READ, "agent:triage"])
    triage = agent("triage", handoff_to(billing), handoff_to(manager), handoffs=[narrow, manager])

    result = await in_memory(triage).run(triage, "Refund me.")

    assert result.path == ["triage", "billing", "triage", "manager", "billing"]
    assert (offered(billing, 0), offered(billing)) == (["lookup", "handoff"], ["lookup", "refund"])
    assert "FIRST-STINT" not in seen(billing)
    assert shop.ran == ["lookup", "refund"]


async def test_a_turn_starts_only_with_an_entry_agent_or_the_holder():
    vault = agent("vault")
    billing = agent("billing", "Hi.", handoffs=[vault])
    middle = agent("middle", handoff_to(billing), handoffs=[billing])
    triage = agent("triage", handoff_to(middle), handoffs=[middle])
    runtime = in_memory(triage)
    await runtime.run(triage, "One.", thread="t")
    stored = await runtime.timeline("t")
    for attempt in (
        runtime.run(billing, "Two."),
        runtime.run(vault, "Two.", thread="t"),
        runtime.run(middle, "Two.", thread="t"),
        runtime.start("vault", "Two.", thread="t"),
        runtime.send("new", "Two.", default=vault),
    ):
        with refused("PERMISSION_DENIED", "entry agent"):
            await attempt
    assert (await runtime.timeline("t"), len(await runtime.threads()), requests(vault)) == (stored, 1, [])


@pytest.mark.parametrize("is_an_entry", [False, True])
async def test_the_holder_keeps_its_edge_and_view_whether_named_or_sent_to(is_an_entry):
    shop = Shop()
    billing = agent("billing", "A.", "B.", "C.", tools=[shop.lookup, shop.refund])
    edge = Handoff(billing, grants=READ, history="none")
    triage = agent("triage", "Hello.", handoff_to(billing), handoffs=[edge])
    runtime = in_memory(triage, *[billing] * is_an_entry)
    await runtime.run(triage, "Hidden.", thread="t")
    await runtime.send("t", "One.")
    await runtime.run(billing, "Two.", thread="t")
    await runtime.send("t", "Three.", default=triage)
    assert [offered(billing, n) for n in range(3)] == [["lookup"]] * 3
    assert spoken(shown(billing)) == ["One.", "A.", "Two.", "B.", "Three."]


@pytest.mark.parametrize("back", ["full", "redacted", None])
async def test_every_turn_may_start_at_triage_which_sees_what_the_way_back_allows(back):
    shop = Shop()
    edges = [Handoff("triage", history=redact("LEDGER") if back == "redacted" else "full")] if back else []
    billing = agent("billing", call("lookup", order="LEDGER"), "Paid.", tools=[shop.lookup], handoffs=edges)
    triage = agent("triage", handoff_to(billing), "Welcome.", handoffs=[billing])
    runtime = in_memory(triage)
    await runtime.run(triage, "One.", thread="t")

    result = await runtime.run(triage, "Two.", thread="t")

    assert (result.path, await holder(runtime, "t")) == (["triage"], "triage")
    assert spoken(shown(triage)) == ["One.", "Paid.", "Two."]
    assert ("LEDGER" in seen(triage), "lookup" in seen(triage)) == (back == "full", back is not None)


async def test_an_entry_agent_that_takes_a_thread_back_is_not_told_that_it_is_another():
    billing = agent("billing", "Paid.")
    triage = agent("triage", handoff_to(billing), "Welcome.", handoffs=[billing])
    runtime = in_memory(triage)
    await runtime.run(triage, "One.", thread="t")
    await runtime.run(triage, "Two.", thread="t")
    [told] = [message.content for message in requests(triage)[-1].messages if message.role == "tool"]
    assert "billing" in told and "you" not in told.lower()


async def test_send_needs_a_holder_or_a_default():
    desk = agent("desk", "Hi.")
    runtime = in_memory(desk)
    with refused("NOT_FOUND", "nowhere"):
        await runtime.send("nowhere", "One.")
    result = await runtime.send("nowhere", "One.", default=desk)
    assert (result.thread, result.output) == ("nowhere", "Hi.")
