"""History is fitted when a turn starts: the newest whole turns, with a prefix that stays the same."""

import random
from itertools import pairwise

import pytest
from msgspec import json

from handrail import Agent, Blocked, Handoff, Limits, Media, Runtime
from handrail.history import last_turns, redact, without_tools
from handrail.testing import FunctionModel, call, handoff_to, say
from tests.engine.desk import Shop, agent, failure, in_memory, refused, repeating, requests, shown, spoken


def wire(request):
    return json.encode([request.agent, request.instructions, request.tools, list(request.messages)])


@pytest.mark.parametrize("bound", ["bytes", "window"])
async def test_old_turns_go_in_blocks_and_each_request_extends_the_last_between(bound):
    def play(request):
        return say("Answer.") if request.step else call("lookup")

    desk = repeating(
        "desk", play, tools=[Shop().lookup], settings={"context_window": 4000} if bound == "window" else {}
    )
    runtime = in_memory(desk, limits=Limits(max_context_bytes=12_000) if bound == "bytes" else None)
    for turn in range(120):
        await runtime.run(desk, f"Question {turn}. " + "x" * 100, thread="t")

    sent = [wire(request).removesuffix(b"]]") for request in requests(desk)]
    assert 2 <= sum(not later.startswith(earlier) for earlier, later in pairwise(sent)) <= 12
    assert max(request.size for request in requests(desk)) <= 12_000
    turns = [int(text.split()[1][:-1]) for text in spoken(shown(desk)) if text != "Answer."]
    assert (shown(desk)[0].role, turns) == ("user", list(range(turns[0], 120)))
    assert len(spoken(await runtime.messages("t"))) == 240


@pytest.mark.parametrize("needs", [{"instructions": "Rules. " * 900}, {"settings": {"context_window": 1500}}])
async def test_room_is_left_for_the_agent_that_needs_most(needs):
    billing = agent("billing", "Done.", **needs)
    middle = agent("middle", handoff_to(billing), handoffs=[billing])
    triage = agent("triage", *["Answer."] * 30, handoff_to(middle), handoffs=[middle])
    runtime = in_memory(triage, limits=Limits(max_context_bytes=12_000))
    for _ in range(31):
        result = await runtime.run(triage, "x" * 200, thread="t")
    assert (result.agent, shown(billing)[:-4]) == ("billing", shown(triage))
    assert requests(billing)[0].size <= (4500 if "settings" in needs else 12_000)


async def test_a_failed_turn_stays_in_the_history_with_every_call_answered():
    desk = agent("desk", call("lookup"), "Fine.", tools=[Shop().lookup])
    runtime = in_memory(desk)
    assert failure(await runtime.run(desk, "One.", thread="t", limits=Limits(max_tool_calls=0))) == "LIMIT_EXCEEDED"
    await runtime.send("t", "Two.")
    assert [message.role for message in shown(desk)] == ["user", "assistant", "tool", "user"]


async def test_a_message_past_the_limit_is_refused_and_loses_nothing():
    desk = repeating("desk", "Answer.")
    runtime = in_memory(desk, limits=Limits(max_context_bytes=5000))
    await runtime.run(desk, "One.", thread="t")
    with refused("LIMIT_EXCEEDED", "max_context_bytes"):
        await runtime.send("t", "x" * 5001)
    await runtime.send("t", "Two.")
    assert spoken(shown(desk)) == ["One.", "Answer.", "Two."]


def wandering_desk(seed):
    """Agents that call tools, hand off, fail and answer at random, over edges of every kind."""
    dice, lookup = random.Random(seed), Shop().lookup

    def play(request):
        roll, targets = dice.random(), request.tools[1].parameters["properties"]["agent"]["enum"]
        if roll < 0.2:
            return call(lookup, order=f"CARD-{dice.randrange(1000)}")
        if roll < 0.35:
            return handoff_to(dice.choice(targets))
        if roll < 0.37:
            return handoff_to("typed", input=[dice.randrange(1000)])
        return None if roll < 0.39 else say("word " * dice.randrange(30))

    def guard(ctx, text):
        if "POISON" in text:
            raise Blocked("No.")
        return text.replace("RUDE", "***")

    model = FunctionModel(play)

    def member(name, *handoffs, **fields):
        return Agent(name, model=model, tools=[lookup], handoffs=handoffs, **fields)

    typed = member("typed", Handoff("a", history="none"), "b", input=list[int])
    d = member("d", Handoff("b", history="reference"), Handoff("c", history=last_turns(2)), input_guards=[guard])
    c = member("c", Handoff("a", history=without_tools()), Handoff(d, history=lambda ctx, each: each[::2]), typed)
    b = member("b", Handoff(c, history=redact(r"CARD-\d+")), Handoff(d, new_thread=seed % 2 == 1))
    return member("a", b, Handoff(c, history="reference"), typed), model


@pytest.mark.parametrize("seed", [8, 16, 17, 25])
async def test_a_reloaded_thread_gives_the_same_requests_as_one_that_stayed_in_memory(tmp_path, seed):
    async def converse(store, restarts):
        (first, model), dice = wandering_desk(seed), random.Random(seed)
        options = {"store": store, "limits": Limits(max_context_bytes=16_000)}
        runtime, thread, statuses = Runtime([first], **options), "t", []
        for turn in range(300):
            if turn in restarts:
                await runtime.close()
                runtime = Runtime([first], **options)
            text = f"Turn {turn} CARD-{turn} " + dice.choice(["POISON", "RUDE", "x" * 150, "y", "z"])
            start = (
                runtime.run(first, text, thread=thread)
                if dice.random() < 0.05
                else runtime.send(thread, text, default=first)
            )
            result = await start
            thread = result.to_thread or thread
            statuses.append(result.error.code if result.error else result.status)
        await runtime.close()
        return [wire(request) for request in model.requests], statuses

    kept, statuses = await converse(":memory:", ())
    reloaded, _ = await converse(tmp_path / "desk.db", range(5, 300, 7))

    for expected, request in zip(kept, reloaded, strict=True):
        assert request == expected
    assert b"Turn 10 " not in kept[-1]
    assert statuses.count("completed") > 200
    assert "LIMIT_EXCEEDED" not in statuses


async def turns_shown(sizes, *, image=0, settings=None, **limits):
    """For messages of these sizes, how many turns each request holds. A turn takes about 70 bytes more."""
    desk = repeating("desk", "Yes.", settings=settings)
    runtime = in_memory(desk, limits=Limits(**limits))
    for size in sizes:
        await runtime.run(desk, ["x" * size, Media("image/png", bytes(image))] if image else "x" * size, thread="t")
    return [sum(message.role == "user" for message in request.messages) for request in requests(desk)]


@pytest.mark.parametrize(
    "room",
    [
        {"max_context_bytes": 120_000},
        {"settings": {"context_window": 40_000}},
        {"settings": {"context_window": 40_000}, "image": 20_000},
    ],
    ids=["bytes", "window", "a window does not count files by their bytes"],
)
async def test_history_grows_to_three_quarters_of_its_room_and_then_drops_to_half(room):
    assert await turns_shown([9000] * 15, **room) == [1, 2, 3, 4, 5, 6, 7, 8, 9, 6, 7, 8, 9, 6, 7]


async def test_files_count_against_the_limit_on_bytes():
    assert (await turns_shown([4000] * 11, image=5000, max_context_bytes=120_000))[-3:] == [9, 6, 7]


@pytest.mark.parametrize(("last", "kept"), [(40_000, 2), (60_000, 1)])
async def test_the_last_turn_is_dropped_only_if_three_quarters_cannot_hold_it_and_the_message(last, kept):
    assert (await turns_shown([20_000, last, 40_000], max_context_bytes=120_000))[-1] == kept


async def test_an_agents_input_is_shown_once_however_much_history_has_been_dropped():
    billing = repeating("billing", "Yes.", input=list[int])
    triage = agent("triage", *["Hello."] * 3, handoff_to(billing, input=[7]), handoffs=[billing])
    runtime = in_memory(triage, limits=Limits(max_context_bytes=12_000))
    for _ in range(16):
        await runtime.send("t", "x" * 1000, default=triage)
    assert {sum(each.kind == "input" for each in request.messages) for request in requests(billing)} == {1}
    assert shown(billing)[0].content == "[7]"


async def test_history_that_moved_to_a_new_thread_is_still_fitted():
    billing = repeating("billing", "Yes.")
    triage = agent(
        "triage", *["Hello."] * 6, handoff_to(billing), handoffs=[Handoff(billing, new_thread=True, history="full")]
    )
    runtime = in_memory(triage, limits=Limits(max_context_bytes=12_000))
    for _ in range(16):
        assert (await runtime.send("t", "x" * 1000, default=triage)).error is None
    assert max(request.size for request in requests(billing)) <= 9000
