import asyncio
from contextlib import AsyncExitStack

import pytest

from handrail import Agent, Budget, Limits, Runtime, tool
from handrail.definitions.model import ModelResponse
from handrail.testing import FunctionModel, call, say
from tests.runtime.desk import ANN, Desk, Faulty, Hold, refused
from tests.runtime.processes import process, spend


class Estimated(FunctionModel):
    """A model that costs less than its worst case."""

    def __init__(self, worst, cost):
        super().__init__(lambda request: say("Hello."))
        self.worst, self.cost, self.hold = worst, cost, Hold()

    def worst_cost(self, request):
        return self.worst

    async def respond(self, request, stream):
        await self.hold()
        return ModelResponse("Hello.", cost_micros=self.cost)


async def test_a_budget_stays_with_its_thread_and_follows_a_move(store):
    desk = Desk(edge={"new_thread": True}, cost_micros=5)
    async with desk.runtime(store) as runtime:
        first = await desk.ask(runtime, budget=Budget("ann", max_cost_micros=20))
        assert (first.status, first.usage.cost_micros, await runtime.spent("ann")) == ("handed_off", 15, 15)
        second = await runtime.send("t", "Again.", **ANN)
        assert (second.error.code, await runtime.spent("ann")) == ("BUDGET_EXCEEDED", 18)
    assert len(desk.refunds) == 1


async def test_every_covering_budget_is_charged_or_none_is(store):
    desk, wide, narrow = Desk(), Budget("a-wide", max_cost_micros=100), Budget("b-narrow", max_cost_micros=5)
    async with desk.runtime(store) as runtime:
        assert (await desk.ask(runtime, budget=[wide, narrow])).error.code == "BUDGET_EXCEEDED"
        assert (await runtime.spent(wide), await runtime.spent(narrow)) == (4, 4)
        assert (await desk.ask(runtime, thread="other", budget=wide)).status == "completed"
        assert (await runtime.spent(wide), await runtime.spent(narrow)) == (14, 4)


async def test_concurrent_runs_cannot_overspend(store):
    desk, budget = Desk(), Budget("team", max_cost_micros=200)
    async with desk.runtime(store) as runtime:
        results = await asyncio.gather(*(desk.ask(runtime, thread=None, budget=budget) for _ in range(40)))
        spent = await runtime.spent(budget)
    assert 197 < spent <= 200
    assert spent == sum(result.usage.cost_micros for result in results)
    assert spent == sum(len(model.requests) * model.cost_micros for model in desk.models)


async def test_processes_cannot_overspend(durable_store):
    async with AsyncExitStack() as stack:
        others = [await stack.enter_async_context(process(spend, durable_store, 95)) for _ in range(3)]
        assert [await other.line() for other in others] == ["ready"] * 3
        for other in others:
            other.go_on()
        reports = [await other.rest() for other in others]
    assert {codes for _, codes in reports} == {"BUDGET_EXCEEDED"}
    async with Desk().runtime(durable_store) as runtime:
        assert 92 < await runtime.spent("team") == sum(int(cost) for cost, _ in reports) <= 95


@pytest.mark.parametrize(("cost", "settled"), [(7, 7), (None, 60)])
async def test_a_call_reserves_its_worst_case_then_settles_and_an_unknown_cost_is_never_zero(store, cost, settled):
    model, budget = Estimated(60, cost), Budget("team", max_cost_micros=100)
    async with Runtime([agent := Agent("clerk", model=model)], store=store) as runtime:
        handle = await runtime.start(agent, "Hi.", budget=budget, **ANN)
        await model.hold.reached.wait()
        assert await runtime.spent(budget) == 60
        assert (await runtime.run(agent, "Hi.", budget=budget, **ANN)).error.code == "BUDGET_EXCEEDED"
        model.hold.release()
        assert (await handle.result()).usage.cost_micros == await runtime.spent(budget) == settled


async def test_a_cancel_at_any_commit_leaves_no_money_set_aside(store):
    desk, slow = Desk(cost_micros=5), Faulty(store)
    async with desk.runtime(slow) as runtime:
        await desk.ask(runtime, budget=Budget("calm", max_cost_micros=100))
        for number in range(2, slow.writes):
            hold, last = Hold(), slow.writes + number
            slow.after = lambda commit, hold=hold, last=last: hold() if slow.writes == last else asyncio.sleep(0)
            handle = await desk.start(runtime, thread=None, budget=Budget(str(number), max_cost_micros=100))
            await hold.reached.wait()
            result = await runtime.cancel(handle.id)
            assert (result.status, await runtime.spent(str(number))) == ("cancelled", result.usage.cost_micros)


async def test_a_limit_on_a_model_of_unknown_price_is_refused():
    model = Estimated(None, None)
    model.hold.release()
    agent = Agent("clerk", model=model)
    with refused("INVALID_CONFIG", "clerk"):
        Runtime([agent], store=":memory:", limits=Limits(max_cost_micros=10))
    async with Runtime([agent], store=":memory:") as runtime:
        for limit in ({"budget": Budget("team", max_cost_micros=10)}, {"limits": Limits(max_cost_micros=10)}):
            with refused("INVALID_CONFIG", "price"):
                await runtime.run(agent, "Hi.", **limit)
        assert (await runtime.run(agent, "Hi.")).usage.cost_micros is None


async def test_a_budget_is_charged_once_for_a_tool_at_every_step(store):
    budget, spent = Budget("b", max_cost_micros=1000), []

    @tool(effect="read", cost_micros=40)
    async def search() -> str:
        spent.append(await runtime.spent(budget))
        return "Found."

    model = FunctionModel(lambda request: say("Done.") if request.step == 2 else call(search), cost_micros=3)
    async with Runtime([Agent("desk", model=model, tools=[search])], store=store) as runtime:
        await runtime.run("desk", "Hi.", budget=budget, **ANN)
        assert [*spent, await runtime.spent(budget)] == [43, 86, 89]
