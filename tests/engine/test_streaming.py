"""One stream of events runs through a handoff."""

import pytest

from handrail import Handoff, Runtime
from handrail.testing import call, handoff_to, say, together
from tests.engine.desk import Shop, Ticket, agent, in_memory


def support(new_thread):
    billing = agent("billing", call("refund"), "All sorted now.", input=Ticket, tools=[Shop().refund])
    step = together(say("One moment."), handoff_to(billing, order="PRIVATE"))
    return agent("triage", step, handoffs=[Handoff(billing, new_thread=new_thread)])


def outline(events):
    return [(event.seq, event.type, event.agent) for event in events if event.type != "text.delta"]


@pytest.mark.parametrize("new_thread", [False, True])
async def test_a_streamed_transfer_is_one_pair_of_events_and_later_text_is_the_targets(store, new_thread):
    async with Runtime([support(new_thread)], store=store) as runtime:
        handle = await runtime.start("triage", "Refund me.", principal="ann")
        events = [event async for event in handle.events()]
        streamed = await handle.result()
        late = [event async for event in (await runtime.attach(handle.id)).events()]
        tail = [event async for event in handle.events(after=5)]

    plain = await in_memory(support(new_thread)).run("triage", "Refund me.")
    assert (streamed.messages, streamed.usage) == (plain.messages, plain.usage)
    deltas = [(event.agent, event.data["text"]) for event in events if event.type == "text.delta"]
    assert deltas == [("triage", "One"), ("triage", " moment."), *(("billing", w) for w in ("All", " sorted", " now."))]
    began, ended = (event for event in events if event.data.get("tool") == "handoff.billing")
    assert (began.type, ended.type, ended.seq) == ("tool.started", "tool.completed", began.seq + 1)
    assert [ended.data[key] for key in ("from_agent", "to_agent", "handoffs")] == ["triage", "billing", 1]
    assert "PRIVATE" not in repr([began, ended])
    assert {event.agent for event in events[events.index(ended) + 1 :]} == {"billing"}
    assert [event.type for event in events if event.type.startswith("run.")] == ["run.started", "run.completed"]
    assert (outline(late), outline(tail)) == (outline(events), outline(events)[5:])
    assert [event.seq for event in late] == list(range(1, len(late) + 1))
    assert late[-2].data["text"] == late[-1].data["output"] == "All sorted now."


async def test_a_rejection_is_an_event_and_text_that_is_not_the_answer_is_taken_back():
    billing = agent("billing", input=Ticket)
    triage = agent("triage", handoff_to(billing), "Not JSON.", say(5), output=int, handoffs=[billing])
    events = [event async for event in (await in_memory(triage).start(triage, "Hi.")).events()]
    (rejected,) = (event.data for event in events if event.type == "handoff.rejected")
    assert (rejected["to_agent"], rejected["reason"], rejected["then"]) == ("billing", "invalid", "repair")
    text = [event.data.get("text") for event in events if event.type.startswith("text.")]
    assert text == ["Not", " JSON.", None, "5"]


async def test_a_reader_that_leaves_does_not_stop_the_run():
    async with in_memory(support(False)) as runtime:
        handle = await runtime.start("triage", "Refund me.")
        events = handle.events()
        await anext(events)
        await events.aclose()
        assert (await handle.result()).output == "All sorted now."
