from typing import Literal

import pytest

from handrail import Agent, Context, Handoff, Runtime, ToolError, tool
from handrail.testing import (
    ScriptedModel,
    assert_effects,
    assert_holder,
    assert_never_sent,
    assert_offered,
    assert_stored,
    call,
    handoff_to,
    say,
)


@tool(effect="write")
async def refund(ctx: Context, note: str) -> str:
    """Refunds the order."""
    if not note:
        raise ToolError("Give a note.")
    ctx.state["refunded"] = True
    ctx.artifacts["receipt"] = 7
    return "Refunded."


@pytest.fixture
async def played(store):
    """A write, a move, and then a write that does nothing, one that is refused and one by a child."""
    steps = [call(refund, note='say "hi"'), handoff_to("billing"), call(refund, note=""), call("wire")]
    model = ScriptedModel([*steps, call("clerk", input="Go."), call(refund, note="x"), say("Did."), say("Done.")])
    clerk = Agent("clerk", model=model, tools=[refund])
    billing = Agent("billing", model=model, tools=[refund, clerk.as_tool()], handoffs=["triage"])
    triage = Agent("triage", model=model, tools=[refund], handoffs=[Handoff(billing, new_thread=True)])
    async with Runtime([triage], store=store) as runtime:
        yield runtime, await runtime.run(triage, "Refund me.", principal="ada"), model


async def test_assertions_pass_on_what_happened(played):
    runtime, result, model = played
    await assert_holder(runtime, result, "billing")
    assert_offered(model, [refund, "clerk"])
    assert_offered(model, [refund], agent="triage")
    await assert_stored(runtime, result, transfers=["accepted"], state={"refunded": True}, artifacts={"receipt": 7})
    await assert_effects(runtime, result, [refund, refund])
    assert_never_sent(model, "Refund me.", agent="clerk")


async def test_assertions_fail_on_what_did_not_and_say_what_they_found(played):
    runtime, result, model = played
    with pytest.raises(AssertionError, match="the holder: expected 'triage', found 'billing'"):
        await assert_holder(runtime, result, "triage")
    with pytest.raises(AssertionError, match=r"found \['clerk', 'refund'\]"):
        assert_offered(model, [refund])
    with pytest.raises(AssertionError, match=r"found \['refund', 'refund'\]"):
        await assert_effects(runtime, result, [refund])
    for wrong in ({"transfers": []}, {"state": {}}, {"artifacts": {"receipt": 8}}):
        with pytest.raises(AssertionError, match="expected"):
            await assert_stored(runtime, result, **wrong)
    with pytest.raises(AssertionError, match=r"billing was sent .* in request 1, in messages\[0\]"):
        assert_never_sent(model, 'say "hi"', agent="billing")


@pytest.mark.parametrize("text", ["Refunds the order.", "note", "platinum"])
async def test_the_tools_and_the_answers_type_count_as_sent(text):
    model = ScriptedModel([say('"platinum"')])
    triage = Agent("triage", model=model, tools=[refund], output=Literal["platinum"])
    async with Runtime([triage], store=":memory:") as runtime:
        await runtime.run(triage, "Hello.")
    with pytest.raises(AssertionError, match="triage was sent"):
        assert_never_sent(model, text)


async def test_an_assertion_with_nothing_to_look_at_does_not_pass(played):
    runtime, result, model = played
    with pytest.raises(AssertionError, match="no request from biling"):
        assert_never_sent(model, "secret", agent="biling")
    with pytest.raises(TypeError, match="at least one"):
        await assert_stored(runtime, result)
