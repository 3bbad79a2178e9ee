"""Only the active agent's guards and hooks run, in a fixed order, and what a guard blocks goes no further."""

import pytest

from handrail import Blocked, Handoff, Limits, Runtime, Transfer, tool
from handrail.testing import call, handoff_to, say, together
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
    seen,
    shown,
    spoken,
)

BEFORE = ["before_execution", "before_step", "before_model_call", "before_tool_call"]


def no_poison(ctx, value):
    if "POISON" in str(value):
        raise Blocked("That is not allowed.")


async def masks(ctx, value):
    return value.replace("SECRET", "***") if isinstance(value, str) else Ticket(order="***")


class Hooks:
    """Logs every hook, and raises `error` in the one named `failing`."""

    def __init__(self, log, failing=None, error=None):
        self.log, self.failing, self.error = log, failing, error

    def __getattr__(self, name):
        if not name.startswith(("before_", "after_", "on_")):
            raise AttributeError(name)

        def hook(ctx, event):
            self.log.append(f"{ctx.agent} {event.type}")
            if name == self.failing:
                raise self.error

        return hook


@pytest.mark.parametrize("new_thread", [False, True])
@pytest.mark.parametrize("fails", [False, True])
async def test_the_order_of_guards_and_hooks_through_a_handoff(new_thread, fails):
    shop, log = Shop(), []

    def noting(what):
        return lambda ctx, value: log.append(f"{ctx.agent} {what}")

    shared = {"hooks": [Hooks(log)], "input_guards": [noting("input")], "output_guards": [noting("output")]}
    billing = agent("billing", call("refund"), *["Done."] * (not fails), input=Ticket, tools=[shop.refund], **shared)
    edge = Handoff(billing, on_handoff=noting("on_handoff"), new_thread=new_thread)
    await one_turn(agent("triage", handoff_to(billing, order="A1"), handoffs=[edge], **shared))

    source = (
        "input before_execution before_step before_model_call before_tool_call on_handoff after_tool_call after_step"
    )
    target = "input input before_execution before_step before_model_call before_tool_call after_tool_call after_step"
    target += " before_step before_model_call " + ("on_error" if fails else "output after_step on_complete")
    assert log == [f"triage {name}" for name in source.split()] + [f"billing {name}" for name in target.split()]


@pytest.mark.parametrize("error", [Blocked("Closed."), RuntimeError("hunter2")])
@pytest.mark.parametrize("name", BEFORE)
async def test_a_before_hook_that_raises_ends_the_run_before_the_tool(name, error):
    shop, log = Shop(), []
    result = await one_turn(agent("desk", call("refund"), tools=[shop.refund], hooks=[Hooks(log, name, error)]))
    assert (failure(result), shop.ran, log[-2:]) == ("GUARD_BLOCKED", [], [f"desk {name}", "desk on_error"])
    assert ("Closed." in result.error.message, "hunter2" in result.error.message) == (isinstance(error, Blocked), False)


@pytest.mark.parametrize("name", ["after_tool_call", "after_step", "on_complete"])
async def test_a_later_hook_that_raises_is_logged_and_changes_nothing(name, caplog):
    shop, hooks = Shop(), [Hooks([], name, RuntimeError("broken"))]
    result = await one_turn(agent("desk", call("refund"), "Done.", tools=[shop.refund], hooks=hooks))
    assert (result.output, shop.ran, "broken" in caplog.text) == ("Done.", ["refund"], True)


async def test_a_hook_can_block_a_handoff():
    hooks = [Hooks([], "before_tool_call", Blocked("No."))]
    triage = agent("triage", handoff_to("billing"), handoffs=[agent("billing")], hooks=hooks)
    result = await one_turn(triage)
    assert (failure(result), result.path) == ("GUARD_BLOCKED", ["triage"])


async def test_hooks_count_against_one_limit_across_a_handoff():
    log = []
    billing = agent("billing", "Done.", hooks=[Hooks(log)])
    triage = agent("triage", handoff_to(billing), handoffs=[billing], hooks=[Hooks(log)])
    result = await one_turn(triage, limits=Limits(max_hook_calls=7))
    assert (failure(result), log[6:]) == ("LIMIT_EXCEEDED", ["billing before_execution", "billing on_error"])


@pytest.mark.parametrize("guarded", ["triage", "billing"])
@pytest.mark.parametrize("restart", [False, True])
async def test_a_blocked_message_enters_no_later_request(durable_store, guarded, restart):
    guards = {guarded: [no_poison]}
    billing = repeating("billing", "Done.", input=Ticket, input_guards=guards.get("billing", ()))

    def route(request):
        return handoff_to(billing, order=request.messages[-1].content)

    triage = repeating("triage", route, handoffs=[billing], input_guards=guards.get("triage", ()))
    async with Runtime([triage], store=durable_store) as runtime:
        result = await runtime.run(triage, "POISON", thread="t", principal="ann")
        assert (failure(result), result.error.message) == ("GUARD_BLOCKED", "That is not allowed.")
        assert await holder(runtime, "t") != "billing"
        if restart:
            await runtime.close()
        result = await runtime.send("t", "Fine.", default=triage, principal="ann")
    assert (result.path, len(requests(billing))) == (["triage", "billing"], 1)
    assert "POISON" not in seen(triage) + seen(billing)


async def test_a_blocked_input_enters_no_later_request_and_the_source_still_holds():
    billing = agent("billing", input=Ticket, input_guards=[no_poison])
    triage = agent("triage", handoff_to(billing, order="POISON"), "Still me.", handoffs=[billing])
    runtime = in_memory(triage)
    result = await runtime.run(triage, "One.", thread="t")
    assert (failure(result), result.agent) == ("GUARD_BLOCKED", await holder(runtime, "t"))
    assert (await runtime.send("t", "Two.")).path == ["triage"]
    assert (spoken(shown(triage)), "POISON" in seen(triage)) == (["One.", "Two."], False)


async def test_the_holders_guard_checks_later_messages_and_it_stays_the_holder():
    billing = agent("billing", "Hello.", "Welcome.", input_guards=[no_poison])
    triage = agent("triage", handoff_to(billing), handoffs=[billing])
    runtime = in_memory(triage)
    await runtime.run(triage, "One.", thread="t")
    assert failure(await runtime.send("t", "POISON")) == "GUARD_BLOCKED"
    await runtime.send("t", "Two.")
    assert spoken(shown(billing)) == ["One.", "Hello.", "Two."]


@pytest.mark.parametrize("history", ["full", "reference"])
async def test_a_targets_guard_may_replace_the_message_and_the_input(history):
    billing = agent("billing", "Hello.", "Welcome.", input=Ticket, input_guards=[masks])
    triage = agent("triage", handoff_to(billing, order="SECRET"), handoffs=[Handoff(billing, history=history)])
    runtime = in_memory(triage)
    await runtime.run(triage, "One SECRET.", thread="t")
    await runtime.send("t", "Two SECRET.")
    assert "SECRET" not in repr(requests(billing))
    assert spoken(shown(billing)) == ["One ***.", "Hello.", "Two ***."]


@pytest.mark.parametrize("guard", [lambda ctx, value: 1 / 0, lambda ctx, value: False])
@pytest.mark.parametrize("side", ["input_guards", "output_guards"])
async def test_a_guard_that_breaks_blocks(side, guard):
    assert failure(await one_turn(agent("desk", "Hi.", **{side: [guard]}))) == "GUARD_BLOCKED"


async def test_output_guards_hold_text_back_and_what_they_stop_reaches_nobody():
    shop = Shop()
    steps = "POISON", together(say("POISON too"), call("lookup")), "Your SECRET.", "Bye."
    desk = agent("desk", *steps, tools=[shop.lookup], output_guards=[no_poison, masks])
    runtime, events, ends = in_memory(desk), [], []
    for text in ("One.", "Two.", "Three."):
        handle = await runtime.start(desk, text, thread="t")
        events += [event async for event in handle.events()]
        ends.append(await handle.result())
    assert (failure(ends[0]), ends[1].output) == ("GUARD_BLOCKED", "Your ***.")
    assert "".join(event.data["text"] for event in events if event.type == "text.delta") == "Your ***.Bye."
    for kept in (events, await runtime.timeline("t"), await runtime.messages("t"), ends[1].messages, shown(desk)):
        assert "POISON" not in repr(kept)
        assert "SECRET" not in repr(kept)


async def test_the_sources_output_guard_does_not_judge_the_targets_answer():
    billing = agent("billing", "POISON control is on 111.")
    result = await one_turn(agent("triage", handoff_to(billing), handoffs=[billing], output_guards=[no_poison]))
    assert result.output == "POISON control is on 111."


async def test_tool_hooks_are_shown_a_models_handoff_and_not_told_twice_of_a_tool_that_hands_off():
    events = []

    class Watcher:
        def before_tool_call(self, ctx, event):
            events.append((event.type, event.tool, event.arguments))

        after_tool_call = before_tool_call

    @tool(effect="none")
    async def route() -> Transfer:
        return Transfer("last")

    billing = agent("billing", call(route), tools=[route], handoffs=[agent("last", "Done.")], hooks=[Watcher()])
    await one_turn(agent("triage", handoff_to(billing), handoffs=[billing], hooks=[Watcher()]))
    calls = [("handoff", {"agent": "billing"}), ("route", {})]
    assert events == [(hook, *each) for each in calls for hook in ("before_tool_call", "after_tool_call")]


@pytest.mark.parametrize(("guards", "kept"), [([], ["POISON"]), ([no_poison], [])])
async def test_a_reply_that_must_be_mended_stays_in_the_history_only_if_it_owed_no_guard_a_look(guards, kept):
    desk = agent("desk", "POISON", '{"order": "A1"}', output=Ticket, output_guards=guards)
    await one_turn(desk, "Hi.")
    assert spoken(shown(desk)) == ["Hi.", *kept]


async def test_a_childs_guard_may_replace_its_input():
    clerk = agent("clerk", "Filed.", input_guards=[masks])
    await one_turn(agent("desk", call("clerk", input="File SECRET."), "Done.", tools=[clerk.as_tool()]))
    assert spoken(shown(clerk)) == ["File ***."]


@pytest.mark.parametrize(
    ("message", "order", "arguments"), [("SECRET", "A1", '{"order":"A1"}'), ("Hi.", "SECRET", "{}")]
)
async def test_a_guard_replaces_only_what_it_objects_to(message, order, arguments):
    def mask(ctx, value):
        return ("***" if isinstance(value, str) else Ticket(order="***")) if "SECRET" in str(value) else None

    billing = agent("billing", "Done.", input=Ticket, input_guards=[mask])
    await one_turn(agent("triage", handoff_to(billing, order=order), handoffs=[billing]), message)
    assert "SECRET" not in seen(billing) and shown(billing)[1].calls[0].arguments == arguments
