"""One account and one set of limits cover a run, whoever holds it."""

import asyncio

import pytest

from handrail import Agent, Budget, Handoff, Limits, Runtime, tool
from handrail.definitions.model import ModelResponse
from handrail.testing import ScriptedModel, call, handoff_to, say
from tests.engine.desk import Shop, agent, failure, in_memory, one_turn, refused, repeating, requests, until


@pytest.mark.parametrize("new_thread", [False, True])
async def test_two_and_three_make_five_by_agent_with_a_restart_between(durable_store, new_thread):
    refund = Shop().tool("refund", "write", approval=True, cost_micros=1)
    b = agent("b", call(refund), "Done.", tools=[refund], cost_micros=1)
    a = agent("a", handoff_to(b), handoffs=[Handoff(b, new_thread=new_thread)], cost_micros=2)
    async with Runtime([a], store=durable_store) as runtime:
        (wait,) = (await runtime.run(a, "Hi.", principal="ann")).waiting
    async with Runtime([a], store=durable_store) as runtime:
        usage = (await runtime.approve(wait.id, by="staff")).usage
    counts = [(u.cost_micros, u.model_calls, u.tool_calls, u.handoffs) for u in (usage, *usage.by_agent.values())]
    assert (list(usage.by_agent), counts) == (["a", "b"], [(5, 3, 2, 1), (2, 1, 1, 1), (3, 2, 1, 0)])


class Unpriced(ScriptedModel):
    def worst_cost(self, request):
        return None

    async def respond(self, request, stream):
        return ModelResponse("Hi.", input_tokens=30, output_tokens=2, cached_tokens=20)


async def test_an_unknown_price_is_never_zero_and_cannot_be_limited():
    billing = Agent("billing", model=Unpriced([]))
    triage = agent("triage", handoff_to(billing), handoffs=[billing], cost_micros=2)
    usage = (await one_turn(triage)).usage
    assert [each.cost_micros for each in (usage, *usage.by_agent.values())] == [None, 2, None]
    assert (usage.input_tokens, usage.output_tokens, usage.cached_tokens) == (30, 2, 20)
    with refused("INVALID_CONFIG", "billing", "price"):
        in_memory(triage, limits=Limits(max_cost_micros=10))
    for terms in ({"limits": Limits(max_cost_micros=10)}, {"budget": Budget("team", max_cost_micros=10)}):
        with refused("INVALID_CONFIG", "billing", "price"):
            await in_memory(triage).run(triage, "Hi.", **terms)


@pytest.mark.parametrize("new_thread", [False, True])
@pytest.mark.parametrize(
    ("limit", "code", "lookups"),
    [
        ({"max_steps": 4}, "LIMIT_EXCEEDED", 3),
        ({"max_model_calls": 3}, "LIMIT_EXCEEDED", 2),
        ({"max_tool_calls": 5}, "LIMIT_EXCEEDED", 4),
        ({"max_cost_micros": 39}, "BUDGET_EXCEEDED", 2),
    ],
)
async def test_a_limit_counts_the_source_and_the_target_together(limit, code, lookups, new_thread):
    shop = Shop()
    billing = repeating("billing", call("lookup"), 10, tools=[shop.lookup])
    triage = agent("triage", handoff_to(billing), handoffs=[Handoff(billing, new_thread=new_thread)], cost_micros=10)
    result = await one_turn(triage, limits=Limits(**limit))
    assert (failure(result), len(shop.ran), next(iter(limit)) in result.error.message) == (code, lookups, True)


async def test_a_turns_limits_last_one_run_and_only_narrow():
    desk = repeating("desk", call("lookup"), tools=[Shop().lookup])
    runtime = in_memory(desk, limits=Limits(max_steps=40))
    given = [Limits(max_steps=2), None, Limits(max_steps=50), Limits(max_handoffs=1)]
    steps = [(await runtime.run(desk, "Hi.", thread="t", limits=limits)).usage.model_calls for limits in given]
    assert steps == [2, 40, 40, 40]


async def test_one_deadline_covers_both_agents():
    @tool(effect="read")
    async def slow():
        await asyncio.sleep(0.2)

    billing = agent("billing", call(slow), "Too late.", tools=[slow])
    triage = agent("triage", call(slow), handoff_to(billing), tools=[slow], handoffs=[billing])
    assert failure(await one_turn(triage, limits=Limits(max_active_seconds=0.3))) == "TIMEOUT"


async def test_a_tool_that_the_run_cannot_afford_does_not_run():
    shop = Shop()
    desk = agent("desk", call("refund"), tools=[shop.tool("refund", "write", cost_micros=11)])
    assert (failure(await one_turn(desk, limits=Limits(max_cost_micros=10))), shop.ran) == ("BUDGET_EXCEEDED", [])


async def test_a_budget_stays_with_a_thread_through_a_move_and_a_restart(durable_store):
    billing = repeating("billing", "Done.", 10)
    triage = repeating("triage", handoff_to(billing), 10, handoffs=[Handoff(billing, new_thread=True)])
    async with Runtime([triage], store=durable_store) as runtime:
        await runtime.run(triage, "One.", thread="t", principal="ann", budget=Budget("team", max_cost_micros=35))
    async with Runtime([triage], store=durable_store) as runtime:
        assert (await runtime.send("t", "Two.", principal="ann")).status == "completed"
        assert failure(await runtime.send("t", "Three.", principal="ann")) == "BUDGET_EXCEEDED"
        assert (await runtime.spent("team"), len(requests(billing))) == (30, 2)


async def test_threads_that_share_a_budget_cannot_overspend_it_together(store):
    refusals = []

    async def after_the_refusals(request):
        await until(lambda: len(refusals) >= 5)
        return say("Done.")

    async def turn(runtime):
        result = await runtime.run(desk, "Hi.", principal="ann", budget=Budget("team", max_cost_micros=35))
        refusals.append(result.error and result.error.code)

    desk = repeating("desk", after_the_refusals, 10)
    async with Runtime([desk], store=store) as runtime:
        await asyncio.gather(*(turn(runtime) for _ in range(8)))
        assert (refusals, await runtime.spent("team")) == (["BUDGET_EXCEEDED"] * 5 + [None] * 3, 30)
