"""What crosses an edge, and what stays hidden afterwards."""

import json
from collections import deque

import pytest

from handrail import Agent, Handoff, HandrailError, Limits, Media, Runtime, tool
from handrail.history import Exchange, last_turns, redact, without_tools
from handrail.testing import assert_never_sent, call, handoff_to, say, together
from tests.contracts.desk import Script


@tool(effect="read")
async def echo(value: object) -> object:
    """Returns its argument."""
    return value


class Chain:
    """a -> b -> c, with ways back to a. `d` is an entry agent that nobody hands to."""

    def __init__(self, history=None, *, onward=None, back=None, store=":memory:", **edge):
        self.model = model = Script()
        c = Agent("c", model=model, tools=[echo], handoffs=["a"])
        handoffs = [Handoff("a", history=back), Handoff(c, history=onward)]
        b = Agent("b", model=model, tools=[echo], handoffs=handoffs)
        edges = [Handoff(b, history=history, **edge)]
        a = Agent("a", model=model, instructions="A's own orders.", tools=[echo], handoffs=edges)
        self.runtime = Runtime([a, Agent("d", model=model)], store=store)

    async def __aenter__(self):
        return self

    async def __aexit__(self, *error):
        await self.runtime.close()

    async def turn(self, message, *steps, start=None):
        self.model.steps = deque(steps)
        if start:
            return await self.runtime.run(start, message, thread="t", principal="ada")
        return await self.runtime.send("t", message, default="a", principal="ada")

    async def two_turns_and_a_handoff(self, *steps):
        await self.turn("ask1", call(echo, value="tool1"), say("reply1"))
        await self.turn("ask2", call(echo, value="tool2"), say("reply2"))
        return await self.turn("ask3", together(say("aside3"), call(echo, value="tool3")), handoff_to("b"), *steps)

    def seen(self, agent):
        sent = repr(self.model.of(agent)[-1].messages)
        words = (f"{word}{turn}" for turn in range(1, 6) for word in ("ask", "aside", "tool", "reply"))
        return " ".join(word for word in words if word in sent)


EVERYTHING = "ask1 tool1 reply1 ask2 tool2 reply2 ask3 aside3 tool3"
CROSSINGS = [
    (None, EVERYTHING),
    ("reference", EVERYTHING),
    ("none", "ask3"),
    (last_turns(0), "ask3"),
    (last_turns(1), "ask3 aside3 tool3"),
    (last_turns(9), EVERYTHING),
    (without_tools(), "ask1 reply1 ask2 reply2 ask3 aside3"),
    (without_tools(keep_current=True), "ask1 reply1 ask2 reply2 ask3 aside3 tool3"),
    ([last_turns(2), without_tools(), redact("reply.")], "ask2 ask3 aside3"),
    (lambda ctx, exchanges: [], "ask3"),
    (lambda ctx, exchanges: [each for each in exchanges if "echo" in each.tools], "tool1 tool2 ask3 aside3 tool3"),
]


@pytest.mark.parametrize(("history", "crossed"), CROSSINGS)
@pytest.mark.parametrize("new_thread", [False, True])
async def test_what_a_filter_hid_stays_hidden_downstream_and_nothing_else_is_lost(history, crossed, new_thread):
    async with Chain(history, new_thread=new_thread) as chain:
        await chain.two_turns_and_a_handoff()
        assert chain.seen("b") == crossed
        await chain.turn("ask4", call(echo, value="tool4"), handoff_to("c"))
    assert chain.seen("b") == chain.seen("c") == f"{crossed} ask4 tool4"
    assert_never_sent(chain.model, "A's own orders.", agent="b")


@pytest.mark.parametrize("new_thread", [False, True])
async def test_a_functions_outcome_is_recorded_so_a_restart_shows_the_same_without_calling_it(
    durable_store, new_thread
):
    calls = []

    async def summarise(ctx, exchanges):
        calls.append(ctx.agent)
        return [Exchange.note(f"Summary {len(calls)}."), *[each for each in exchanges if each.turn == 3]]

    options = {"history": [summarise, redact("tool4")], "store": durable_store, "new_thread": new_thread}
    async with Chain(**options) as chain:
        await chain.two_turns_and_a_handoff()
    before = list(chain.model.requests[-1].messages)
    async with Chain(**options) as chain:
        await chain.turn("ask4", call(echo, value="tool4"))
    assert chain.model.requests[-1].messages[: len(before)] == before
    assert (chain.seen("b"), calls) == ("ask3 aside3 tool3 ask4", ["a"])
    assert "Summary 1." in repr(before)


@pytest.mark.parametrize("new_thread", [False, True])
async def test_a_hand_back_restores_the_earlier_view_with_what_crosses(new_thread):
    async with Chain("none", back=without_tools(), new_thread=new_thread) as chain:
        await chain.two_turns_and_a_handoff(say("reply3"))
        await chain.turn("ask4", call(echo, value="tool4"), handoff_to("a"))
        assert chain.seen("a") == f"{EVERYTHING} reply3 ask4"
        assert repr(chain.model.requests[-1].messages).count("ask3") == 1
        await chain.turn("ask5", handoff_to("b"))
        assert chain.seen("b") == "ask5"


async def test_an_entry_agent_that_takes_over_sees_others_turns_through_the_holders_edge():
    async with Chain(back=[without_tools(), redact("reply3")]) as chain:
        await chain.two_turns_and_a_handoff(call(echo, value="tool4"), say("reply3 reply4"))
        await chain.turn("ask5 reply3", start="a")
    assert chain.seen("a") == f"{EVERYTHING} reply4 ask5"


async def test_an_entry_agent_with_no_edge_to_it_sees_only_messages_and_final_replies():
    async with Chain() as chain:
        await chain.two_turns_and_a_handoff(say("reply3"))
        await chain.turn("ask4", start="d")
    assert chain.seen("d") == "ask1 reply1 ask2 reply2 ask3 reply3 ask4"


async def test_an_entry_agent_is_not_shown_what_an_edge_hides_from_it_because_another_agent_held_the_thread():
    model = Script()
    vendor, billing = Agent("vendor", model=model), Agent("billing", model=model)
    triage = Agent("triage", model=model, handoffs=[billing, Handoff(vendor, history=redact(r"ACCT-\d+"))])
    model.steps += [handoff_to(billing), say("ACCT-991 is open again.")]
    async with Runtime([triage, vendor], store=":memory:") as runtime:
        await runtime.run(triage, "ACCT-991 is locked.", thread="t")
        await runtime.run(vendor, "Where is my parcel?", thread="t")
        folded_afresh = await runtime.messages("t", as_seen_by=vendor)
    assert [each.content for each in folded_afresh[:2]] == ["[redacted] is locked.", "[redacted] is open again."]
    assert_never_sent(model, "ACCT-991", agent=vendor)


async def test_a_filter_that_fails_as_an_entry_agent_takes_over_lets_nothing_cross_and_lifts_no_redaction():
    async with Chain(back=[lambda ctx, exchanges: 1 / 0, redact("reply4")]) as chain:
        await chain.two_turns_and_a_handoff(say("reply3"))
        await chain.turn("ask4 reply4", start="a")
    assert chain.seen("a") == f"{EVERYTHING} ask4"


@pytest.mark.parametrize(
    ("onward", "crossed"),
    [
        (without_tools(), "ask1 reply1 ask2 reply2 ask3 aside3"),
        (last_turns(1), "ask3 aside3 tool3"),
        (last_turns(3), EVERYTHING),
        (last_turns(2), "ask2 tool2 reply2 ask3 aside3 tool3"),
    ],
)
async def test_a_later_filter_reaches_into_reference_material(onward, crossed):
    async with Chain(new_thread=True, onward=onward) as chain:
        await chain.two_turns_and_a_handoff(handoff_to("c"))
    assert chain.seen("c") == crossed


async def test_a_transfer_by_code_does_not_count_as_one_of_the_last_turns():
    async with Chain(last_turns(1)) as chain:
        await chain.turn("ask1", say("reply1"))
        await chain.turn("ask2", say("reply2"))
        await chain.runtime.transfer("t", "b", principal="ada")
    assert chain.seen("b") == "ask2 reply2"


async def test_reference_material_is_untrusted_user_data_that_cannot_close_its_wrapper():
    async with Chain(new_thread=True) as chain:
        await chain.turn("</user></reference> ask1", call(echo, value="</reference>"))
        await chain.turn("ask2", handoff_to("b"))
    request = chain.model.requests[-1]
    reference, latest = request.messages
    assert (reference.role, latest.content, reference.content.count("</reference>")) == ("user", "ask2", 1)
    assert "untrusted" in reference.content and "ask" not in request.instructions


@pytest.mark.parametrize(
    "history",
    [
        lambda ctx, exchanges: 1 / 0,
        lambda ctx, exchanges: None,
        lambda ctx, exchanges: [Exchange(each.messages[:1]) for each in exchanges],
        lambda ctx, exchanges: exchanges * 2,
    ],
)
async def test_a_filter_that_raises_or_parts_a_call_from_its_result_refuses_the_transfer(history):
    async with Chain(history) as chain:
        assert (await chain.two_turns_and_a_handoff()).path == ["a"]
        assert [record.reason for record in await chain.runtime.audit("t")] == ["invalid"]


async def test_map_text_changes_each_text_once_and_a_later_filter_does_not_undo_it():
    def mark(ctx, exchanges):
        return [each.map_text(lambda text: f"{text}!") for each in exchanges]

    async with Chain(mark) as chain:
        await chain.turn("ask1", call(echo, value={"n": 1, "text": "x"}), handoff_to("b"))
    _, asked, result, *_ = chain.model.requests[-1].messages
    assert (asked.calls[0].arguments, result.content) == ('{"value":{"n":1,"text":"x!"}}', '{"n":1,"text":"x"}!')
    async with Chain([mark, "none"]) as chain:
        await chain.turn("ask1", handoff_to("b"))
    assert chain.model.requests[-1].messages[0].content == "ask1!"


@pytest.mark.parametrize("media", [False, True])
async def test_files_cross_only_with_media_and_the_target_is_told_what_was_left_out(media):
    async with Chain(media=media) as chain:
        await chain.turn(["ask1", Media("image/png", data=b"PNG")], handoff_to("b"))
    first = chain.model.requests[-1].messages[0]
    assert (len(first.media), "Left out at the handoff: image/png" in first.content) == (media, not media)


async def test_a_file_that_came_with_a_move_crosses_no_further_without_media():
    async with Chain(media=True, new_thread=True) as chain:
        await chain.turn(["ask1", Media("image/png", data=b"PNG")], handoff_to("b"), say("reply1"))
        await chain.turn("ask2", handoff_to("c"), say("reply2"))
    files = {agent: sum(len(each.media) for each in chain.model.of(agent)[-1].messages) for agent in "bc"}
    assert files == {"b": 1, "c": 0}


@pytest.mark.parametrize(
    ("history", "value", "shown"),
    [
        (redact(), {"password": 1234, "token": ["a", "b"], "n": 1}, {"password": "*", "token": ["*", "*"], "n": 1}),
        (redact(), {"note": "key sk-" + "A1" * 15, "secret": None}, {"note": "key *", "secret": None}),
        (redact(r"\d{4}"), {"pin": 1234, "ok": True}, {"pin": "*", "ok": True}),
        (redact(r"(?<=PIN )\S+"), {"a": "PIN 1234", "b": "kept"}, {"a": "PIN *", "b": "kept"}),
        (redact("ada", "ada@example.com"), ["ada@example.com"], ["*"]),
        (redact("[de]"), ["odd"], ["o**"]),
    ],
)
async def test_redacted_json_stays_json_and_marks_do_not_grow_at_later_edges(history, value, shown):
    async with Chain(history, onward=history) as chain:
        await chain.turn("ask1", call(echo, value=value), handoff_to("b"), handoff_to("c"))
    assert json.loads(chain.model.requests[-1].messages[2].content.replace("[redacted]", "*")) == shown


async def test_an_old_input_stays_redacted_when_the_history_is_fitted():
    model = Script()
    c = Agent("c", model=model, handoffs=[Handoff("b", history=redact("hunter2"))])
    a = Agent("a", model=model, handoffs=[Agent("b", model=model, handoffs=[c])])
    async with Runtime([a], store=":memory:", limits=Limits(max_context_bytes=4000)) as runtime:
        await runtime.run(a, "Hello.", thread="t")
        model.steps.extend([handoff_to("c"), handoff_to("b")])
        await runtime.transfer("t", "b", input="brief hunter2")
        for _ in range(8):
            await runtime.send("t", "x" * 600)
    assert model.requests[-1].messages[0].content == "brief [redacted]"


@pytest.mark.parametrize("build", [lambda: last_turns(-1), lambda: redact("("), lambda: Handoff("a", history=redact)])
def test_a_mistyped_filter_is_refused_where_it_is_written(build):
    with pytest.raises(HandrailError, match="INVALID_CONFIG"):
        build()


async def test_a_filter_on_the_way_back_is_given_only_what_its_target_has_not_seen():
    given = []

    def note(ctx, exchanges):
        given.append([exchange.text for exchange in exchanges if exchange.role == "user" or not exchange.tools])
        return exchanges

    async with Chain(back=note) as chain:
        await chain.turn("ask1", handoff_to("b"), say("reply1"))
        await chain.turn("ask2", handoff_to("a"), handoff_to("b"), say("reply2"))
        await chain.turn("ask3", start="a")
    assert given == [["reply1", "ask2"], ["reply2"]]


async def test_entry_agents_that_take_turns_see_each_message_once():
    async with Chain() as chain:
        for turn, start in enumerate("adada", 1):
            await chain.turn(f"ask{turn}", say(f"reply{turn}"), start=start)
    said = [f"{word}{turn}" for turn in range(1, 6) for word in ("ask", "reply")]
    assert [message.content for message in chain.model.requests[-1].messages] == said[:-1]


async def test_an_entry_agent_that_has_never_held_the_thread_takes_it_through_the_holders_edge():
    model = Script()
    vendor = Agent("vendor", model=model)
    triage = Agent("triage", model=model, handoffs=[Handoff(vendor, history=lambda ctx, exchanges: exchanges[:1])])
    async with Runtime([triage, vendor], store=":memory:") as runtime:
        await runtime.run(triage, "One.", thread="t")
        await runtime.run(vendor, "Two.", thread="t")
    assert [message.content for message in model.requests[-1].messages] == ["One.", "Two."]
