import pytest

from handrail import Agent, Ceiling, Runtime, tool
from handrail.stores import open_store
from handrail.testing import FunctionModel, call, handoff_to, say
from tests.engine.desk import Shop, agent, offered, requests
from tests.runtime.desk import ANN, Desk, refused, shift_clock

TRIAGE = ["model:scripted", "tool:lookup", "effect:read", "agent:billing"]
BILLING = ["model:scripted", "tool:refund", "effect:write"]


@pytest.fixture
def kept():
    return open_store(":memory:")


async def paused(store, desk=None, **options):
    desk = desk or Desk(approval=True)
    async with desk.runtime(store, **options) as runtime:
        return (await desk.ask(runtime)).waiting[0]


def stranger():
    return Agent("stranger", model=FunctionModel(lambda request: say("Hello.")))


def a_guard(ctx, value):
    return None


@pytest.mark.parametrize(
    ("change", "named", "concerns_the_call"),
    [
        ({"billing": {"name": "payments"}}, "billing is gone", True),
        ({"billing": {"tools": []}}, "billing: tool refund is gone", True),
        ({"version": "2"}, "billing: tool refund changed", True),
        ({"idempotent": True}, "billing: tool refund changed", True),
        ({"capabilities": ["payments:refund"]}, "billing: tool refund changed", True),
        ({"billing": {"version": "2"}}, "billing: version changed", False),
        ({"billing": {"instructions": "Be brief."}}, "billing: instructions changed", False),
        ({"billing": {"settings": {"temperature": 0}}}, "billing: settings changed", False),
        ({"billing": {"output_guards": [a_guard]}}, "billing: guards changed", False),
        ({"billing": {"handoffs": ["triage"]}}, "billing: handoff to triage is new", False),
        ({"triage": {"instructions": "Route."}}, "triage: instructions changed", False),
        ({"edge": {"grants": BILLING}}, "triage: handoff to billing changed", False),
    ],
)
async def test_a_changed_definition_is_named_and_leaves_the_run_intact(kept, change, named, concerns_the_call):
    wait, changed = await paused(kept), Desk(approval=True, **change)
    for pin in ("graph", "call") if concerns_the_call else ("graph",):
        async with changed.runtime(kept, pin=pin) as runtime:
            timeline = await runtime.timeline("t")
            with refused("DEFINITION_CHANGED", named):
                await runtime.approve(wait.id, by="sam")
            assert (await runtime.timeline("t"), await runtime.waits()) == (timeline, [wait])
    assert (changed.refunds, changed.model_calls) == ([], 0)
    desk = Desk(approval=True) if concerns_the_call else changed
    async with desk.runtime(kept, pin="call") as runtime:
        assert ((await runtime.approve(wait.id, by="sam")).output, len(desk.refunds)) == ("Refunded 7.", 1)


async def test_a_rename_is_refused_on_every_store(durable_store):
    wait, renamed = await paused(durable_store), Desk(approval=True, billing={"name": "payments"})
    async with renamed.runtime(durable_store) as runtime:
        with refused("DEFINITION_CHANGED", "billing is gone"):
            await runtime.approve(wait.id, by="sam")
    assert (renamed.refunds, renamed.model_calls) == ([], 0)


async def test_pinning_the_call_compares_a_pending_edge(kept):
    wait = await paused(kept, Desk(edge={"approval": True}))
    async with Desk(edge={"approval": True, "history": "none"}).runtime(kept, pin="call") as runtime:
        with refused("DEFINITION_CHANGED", "handoff to billing changed"):
            await runtime.approve(wait.id, by="sam")


async def test_what_the_run_cannot_reach_may_change(kept):
    wait = await paused(kept)
    async with Runtime([Desk(approval=True).triage, stranger()], store=kept) as runtime:
        assert (await runtime.approve(wait.id, by="sam")).output == "Refunded 7."


@pytest.mark.parametrize("pin", ["graph", "call"])
@pytest.mark.parametrize("waits_at", ["edge", "tool"])
async def test_a_removed_agent_grant_is_denied_and_leaves_the_run_intact(kept, waits_at, pin):
    desk = Desk(approval=waits_at == "tool", edge={"grants": BILLING, "approval": waits_at == "edge"})
    wait = await paused(kept, desk, entry_grants={"triage": TRIAGE})
    async with desk.runtime(kept, entry_grants={"triage": TRIAGE[:-1]}, pin=pin) as runtime:
        with refused("PERMISSION_DENIED", "agent:billing"):
            await runtime.approve(wait.id, by="sam")
        assert (await runtime.waits(), desk.refunds) == ([wait], [])
    async with desk.runtime(kept, entry_grants={"triage": [TRIAGE[0], TRIAGE[-1]]}) as runtime:
        assert (await runtime.approve(wait.id, by="sam")).output == "Refunded 7."


async def test_todays_ceiling_binds_a_call_that_is_approved(kept):
    wait, desk = await paused(kept), Desk(approval=True)
    async with desk.runtime(kept, ceiling=Ceiling(deny=["effect:write"])) as runtime:
        assert "Not run" in (await runtime.approve(wait.id, by="sam")).output
    assert desk.refunds == []


async def test_an_interrupted_write_is_not_retried_once_its_grant_is_gone(kept):
    desk = Desk(idempotent=True)
    await desk.crash_in("refund", kept)
    async with desk.runtime(kept, ceiling=Ceiling(deny=["tool:refund"])) as runtime:
        [result] = await runtime.recover()
    assert (result.waiting[0].kind, len(desk.refunds)) == ("unknown_outcome", 1)


async def test_a_run_gains_no_authority_from_a_deployment_but_the_next_turn_does(kept):
    desk = Desk(edge={"approval": True})
    wait = await paused(kept, desk, ceiling=Ceiling(deny=["tool:refund"]))
    async with desk.runtime(kept) as runtime:
        await runtime.approve(wait.id, by="sam")
        assert (desk.models[1].requests[0].tools, desk.refunds) == ((), [])
        assert (await runtime.send("t", "Again.", **ANN)).output == "Refunded 7."


async def test_a_tool_added_under_a_pinned_call_is_not_offered_to_the_run(kept):
    @tool(effect="none")
    def extra(): ...

    wait, desk = await paused(kept, Desk(edge={"approval": True})), Desk(edge={"approval": True})
    desk = Desk(edge={"approval": True}, billing={"tools": [*desk.billing.tools, extra]})
    async with desk.runtime(kept, pin="call") as runtime:
        await runtime.approve(wait.id, by="sam")
    assert [spec.name for spec in desk.models[1].requests[0].tools] == ["refund"]


async def test_recover_reports_a_changed_run_and_goes_on_with_the_others(store):
    old, new, store = Desk(), Desk(version="2"), open_store(store)
    stuck = await old.crash_in("lookup", store, thread="old")
    fine = await new.crash_in("lookup", store, thread="new")
    async with new.runtime(store) as runtime:
        results = {result.run: result for result in await runtime.recover()}
        assert (results[stuck].status, results[stuck].error.code) == ("running", "DEFINITION_CHANGED")
        assert results[fine].output == "Refunded 7."
        with refused("DEFINITION_CHANGED", "refund"):
            await runtime.send("old", "Note this.", **ANN)
        with refused("DEFINITION_CHANGED", "refund"):
            await (await runtime.attach(stuck)).result()
    async with old.runtime(store) as runtime:
        assert [(result.run, result.output) for result in await runtime.recover()] == [(stuck, "Refunded 7.")]


@pytest.mark.parametrize("has_expired", [False, True])
async def test_a_wait_can_be_withdrawn_under_a_new_deployment(kept, monkeypatch, has_expired):
    await paused(kept)
    shift_clock(monkeypatch, 10**6 * has_expired)
    async with Desk(version="2").runtime(kept) as runtime:
        assert (await runtime.send("t", "Note this.", if_waiting="withdraw", **ANN)).output == "Heard Note this."


async def test_an_idle_thread_simply_continues(kept):
    async with (desk := Desk()).runtime(kept) as runtime:
        await desk.ask(runtime)
    async with (desk := Desk(version="2", billing={"instructions": "Be brief."})).runtime(kept) as runtime:
        assert (await runtime.send("t", "Note this.", **ANN)).agent == "billing"
    assert desk.models[1].requests[0].instructions.startswith("Be brief.")


@pytest.mark.parametrize("gone", ["agent billing", "handoff triage -> billing"])
async def test_if_the_holder_or_its_edge_is_gone_send_needs_a_default(kept, gone):
    async with (desk := Desk()).runtime(kept) as runtime:
        await desk.ask(runtime)
    agents = [stranger()] if gone == "agent billing" else [stranger(), desk.billing]
    async with Runtime(agents, store=kept) as runtime:
        with refused("DEFINITION_CHANGED", f"{gone} is gone"):
            await runtime.send("t", "Note this.", **ANN)
        assert (await runtime.send("t", "Note this.", default="stranger", **ANN)).output == "Hello."


@pytest.mark.parametrize("child_is_new", [False, True])
async def test_a_child_gains_nothing_from_a_deployment_during_its_parents_run(kept, child_is_new):
    shop = Shop()
    gated = shop.tool("gated", "none", approval=True)
    clerk = agent("clerk", "Filed.", tools=[shop.lookup, shop.refund])
    before = [] if child_is_new else [clerk.as_tool(grants=["model:scripted", "tool:lookup", "effect:read"])]
    async with Runtime([agent("desk", call(gated), tools=[gated, *before])], store=kept) as runtime:
        [wait] = (await runtime.run("desk", "Hi.")).waiting
    desk = agent("desk", call("clerk", input="File it."), "Done.", tools=[gated, clerk.as_tool()])
    async with Runtime([desk], store=kept, pin="call") as runtime:
        assert (await runtime.approve(wait.id, by="sam")).output == "Done."
    assert [offered(clerk, n) for n, _ in enumerate(requests(clerk))] == ([] if child_is_new else [["lookup"]])


async def test_a_run_cannot_use_agents_that_a_deployment_added_meanwhile(kept):
    shop = Shop()
    gated = shop.tool("gated", "none", approval=True)
    async with Runtime([agent("desk", call(gated), tools=[gated])], store=kept) as runtime:
        [wait] = (await runtime.run("desk", "Hi.")).waiting
    clerk = agent("clerk", tools=[agent("junior", tools=[shop.refund]).as_tool()])
    desk = agent("desk", handoff_to("new"), "Done.", tools=[gated, clerk.as_tool()], handoffs=[agent("new")])
    async with Runtime([desk], store=kept, pin="call") as runtime:
        result = await runtime.approve(wait.id, by="sam")
    assert (result.path, offered(desk)) == (["desk"], ["gated"])
