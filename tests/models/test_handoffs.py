"""Conversations that change hands, as providers see them."""

import json
from itertools import pairwise

import pytest
from pydantic import BaseModel

from handrail import Agent, Handoff, Limits, Runtime, tool
from tests.models.asking import both_ways
from tests.models.servers import PROVIDERS, provider
from tests.models.wire import Answer

LOOK = [("lookup", {"order": "7"})]


class Refund(BaseModel):
    cents: int


@tool(effect="read")
async def lookup(order: str) -> str:
    """Finds an order."""
    return f"Order {order} was charged twice."


def hand_to(agent, **fields):
    return Answer(calls=[("handoff", {"agent": agent})], **fields)


def hand_over(**arguments):
    return lambda seen: Answer(calls=[(next(name for name in seen.tools if "billing" in name), arguments)])


async def turn(entry, **options):
    async with Runtime([entry], store=":memory:") as runtime:
        return await runtime.run(entry, "I was charged twice.", **options)


def desk(first, second, **fields):
    billing = Agent("billing", model=second.model, instructions="Refund.", description="Refunds.", **fields)
    return Agent("triage", model=first.model, instructions="Route.", tools=[lookup], handoffs=[billing])


@both_ways
async def test_a_target_with_no_tools_gets_the_history_and_none_of_the_reasoning(server, streamed):
    server.script(Answer(calls=LOOK, thinking="Private."), hand_to("billing", thinking="Private."), Answer("Refunded."))
    triage = desk(server, server)
    async with Runtime([triage], store=":memory:") as runtime:
        if streamed:
            run = await runtime.start(triage, "I was charged twice.")
            deltas = [event async for event in run.events() if event.type == "text.delta"]
            result = await run.result()
            assert [(event.agent, event.data["text"]) for event in deltas] == [
                ("billing", "Refu"),
                ("billing", "nded."),
            ]
        else:
            result = await runtime.run(triage, "I was charged twice.")
        assert "Private" not in repr(await runtime.messages(result.thread))
    assert (result.agent, result.output) == ("billing", "Refunded.")
    assert ["Private" in seen.raw for seen in server.requests] == [False, True, False]
    assert "Order 7 was charged twice." in server.requests[2].raw
    assert "lookup" not in server.requests[2].tools


@pytest.mark.parametrize("source", PROVIDERS)
async def test_a_conversation_passes_between_any_two_providers(source, server):
    async with provider(source) as first:
        first.script(Answer("Looking.", LOOK, thinking="Private."), hand_to("billing", thinking="Private."))
        server.script(Answer(calls=LOOK), Answer("Refunded."))
        result = await turn(desk(first, server, tools=[lookup]))
    assert (result.output, result.usage.model_calls) == ("Refunded.", 4)
    for foreign in ("Private", "rs_1", "fc_1_0", "msg_1", "msg_anthropic", "toolu_", "tooluse_"):
        assert foreign not in server.requests[0].raw


async def test_signed_thinking_is_not_replayed_after_a_hand_back(server):
    server.script(
        Answer(calls=LOOK, thinking="First stint."),
        hand_to("billing", thinking="First stint."),
        hand_to("triage", thinking="Billing's."),
        Answer(calls=LOOK, thinking="Second stint."),
        Answer("Done."),
    )
    result = await turn(desk(server, server, handoffs=["triage"]))
    assert (list(result.path), result.output) == (["triage", "billing", "triage"], "Done.")
    thoughts = [
        [each for each in ("First stint", "Billing's", "Second stint") if each in seen.raw] for seen in server.requests
    ]
    assert thoughts == [[], ["First stint"], [], [], ["Second stint"]]


@pytest.mark.parametrize("kind", ["responses"])
async def test_no_pointer_to_state_at_the_provider_is_ever_sent(server):
    server.script(Answer(calls=LOOK, thinking="Hm."), hand_to("billing"), hand_to("triage"), Answer("Done."))
    billing = Agent("billing", model=server.model, handoffs=["triage"], settings={"openai_conversation_id": "conv_1"})
    settings = {"openai_previous_response_id": "auto"}
    triage = Agent("triage", model=server.model, tools=[lookup], handoffs=[billing], settings=settings)
    assert (await turn(triage)).output == "Done."
    for seen in server.requests:
        assert not {"previous_response_id", "conversation"} & seen.body.keys()
        assert (seen.body["store"], "I was charged twice." in seen.raw) == (False, True)


async def test_a_targets_input_may_follow_the_handoffs_result_and_typed_output_works_too(server):
    server.script(hand_over(cents=1250), Answer(calls=[("give_final_answer", {"cents": 1250})]))
    billing = Agent("billing", model=server.model, input=Refund, output=Refund)
    result = await turn(Agent("triage", model=server.model, handoffs=[Handoff(billing)], output=Refund))
    assert (result.agent, result.output) == ("billing", Refund(cents=1250))
    assert "1250" in json.dumps(server.requests[1].messages[-1])


async def test_empty_replies_end_in_a_typed_failure_and_the_thread_goes_on(server):
    server.script(*[Answer()] * 20)
    agent = Agent("desk", model=server.model)
    async with Runtime([agent], store=":memory:") as runtime:
        failed = await runtime.run(agent, "Hello?")
        assert failed.error.code in ("MODEL_FAILED", "INVALID_OUTPUT")
        assert 1 < len(server.requests) <= 4
        server.steps.clear()
        assert (await runtime.send(failed.thread, "Anyone?", default=agent)).output == "OK."


async def test_an_agents_requests_extend_each_other_across_turns_and_report_cached_tokens(server):
    server.script(Answer("Looking.", LOOK), Answer("Found."), Answer(calls=LOOK), Answer("Found again."))
    agent = Agent("desk", model=server.model, instructions="Help.", tools=[lookup])
    async with Runtime([agent], store=":memory:") as runtime:
        first = await runtime.run(agent, "Where is order 7?")
        second = await runtime.send(first.thread, "And now?")
    assert all(later.extends(earlier) for earlier, later in pairwise(server.requests))
    assert (first.usage.cached_tokens, second.usage.cached_tokens) == (600, 1200)


async def test_a_call_that_could_pass_the_cost_limit_is_not_made(local):
    agent = Agent("desk", model=local.model, settings={"max_tokens": 1000})
    assert (await turn(agent, limits=Limits(max_cost_micros=2000))).error.code == "BUDGET_EXCEEDED"
    assert not local.requests
    assert (await turn(agent, limits=Limits(max_cost_micros=4000))).usage.cost_micros == 1200
