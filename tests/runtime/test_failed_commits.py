"""Every write to the store fails in turn, before and after it lands, and the client sends its request again."""

from itertools import count, product

import pytest

from handrail import Budget, HandrailError
from handrail.stores import open_store
from tests.runtime.desk import Desk, Faulty, assert_every_call_is_answered_once


def passes(ctx, value):
    return None


def count_handoff(ctx, value):
    ctx.state["handoffs"] = ctx.state.get("handoffs", 0) + 1


class Hooks:
    """Whatever came before a callback is committed first, so these split the turn into many more commits."""

    before_execution = before_step = before_tool_call = after_tool_call = after_step = staticmethod(passes)


async def client(desk, runtime, name):
    budget = Budget(name, max_cost_micros=1000)
    result = await desk.ask(runtime, thread=name, key=name, budget=budget)
    while result.waiting and result.waiting[0].kind == "approval":
        result = await runtime.approve(result.waiting[0].id, by="sam", digest=result.waiting[0].digest)
    return result


async def ending(runtime, result):
    """All that a caller or a model can see of how the turn went."""
    threads = [result.thread, *filter(None, [result.to_thread])]
    transcripts = [await runtime.messages(thread) for thread in threads]
    for messages in transcripts:
        assert_every_call_is_answered_once(messages)
    counts = (result.usage.tool_calls, result.usage.handoffs, sum([len(await runtime.audit(t)) for t in threads]))
    holder = (await runtime.thread(threads[-1])).holder
    return result.status, result.output, result.path, counts, holder, transcripts, await runtime.state(threads[-1])


@pytest.mark.parametrize("lands", [False, True], ids=["before", "after"])
@pytest.mark.parametrize(
    ("store", "handoff", "approval", "callbacks"),
    # PostgreSQL takes long to connect to, so it gets only the case that has every kind of commit.
    [
        *product(["memory", "sqlite"], ["same", "new"], [False, True], [False]),
        *product(["memory"], ["same", "new"], [False, True], [True]),
        ("postgres", "new", True, False),
    ],
    indirect=["store"],
)
async def test_the_turn_ends_as_if_undisturbed_or_at_an_unknown_outcome(store, handoff, approval, callbacks, lands):
    new_thread = handoff == "new"

    def new_desk():
        edge = {"new_thread": new_thread, "approval": approval, "on_handoff": count_handoff if callbacks else None}
        agent = {"hooks": [Hooks()], "input_guards": [passes], "output_guards": [passes]} if callbacks else {}
        return Desk(edge=edge, billing=agent, triage=agent, approval=approval, cost_micros=5)

    store, calm, unknown = open_store(store), new_desk(), 0
    async with calm.runtime(counted := Faulty(store)) as runtime:
        undisturbed = await ending(runtime, await client(calm, runtime, "calm"))
        assert undisturbed[:3] == ("handed_off" if new_thread else "completed", "Refunded 7.", ["triage", "billing"])

    names = map(str, count())
    for failing in range(1, counted.writes + 1):
        for fatal in (False, True):
            desk, name, faulty = new_desk(), next(names), Faulty(store, failing, lands, fatal)
            async with desk.runtime(faulty) as runtime:
                with pytest.raises(HandrailError, match="the test failed this write"):
                    await client(desk, runtime, name)
                intents = sum(b'"write_at"' in row.body for commit in faulty.commits for row in commit.rows)
                assert len(desk.refunds) == intents
                if not fatal:
                    await client(desk, runtime, name)
            async with desk.runtime(store) as runtime:
                result = await client(desk, runtime, name)
                assert len(desk.refunds) <= 1
                assert await runtime.spent(name) == result.usage.cost_micros
                assert desk.model_calls <= calm.model_calls + (not lands)
                assert desk.lookups <= 1 + (not lands)
                if result.waiting:
                    unknown += 1
                    [wait] = result.waiting
                    assert (wait.kind, wait.tool) == ("unknown_outcome", "refund")
                    result = await runtime.resolve(wait.id, by="sam", done=bool(desk.refunds), result="Refunded 7.")
                    assert (result.output == "Refunded 7.") == (len(desk.refunds) == 1)
                    assert_every_call_is_answered_once(result.messages)
                else:
                    assert (await ending(runtime, result), len(desk.refunds)) == (undisturbed, 1)
                assert (await runtime.waits(), await runtime.recover()) == ([], [])

    # Only one write in the turn can leave a doubt: the intent if it lands, or the result if it does not.
    assert unknown == 2
    async with calm.runtime(store) as runtime:
        assert len(await runtime.threads(limit=1000)) == (1 + 2 * counted.writes) * (1 + new_thread)
