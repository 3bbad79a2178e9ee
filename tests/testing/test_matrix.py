from contextlib import contextmanager

import pytest
from pydantic import BaseModel

from handrail import Agent, Ceiling, Check, Context, Contract, Handoff, HandrailError, Person, tool
from handrail.engine import packets
from handrail.integrations.a2a import RemoteAgent
from handrail.testing import assert_contract, call


@tool(effect="read")
async def lookup(email: str) -> dict:
    """Finds a customer."""
    return {"known": email == "ada@example.com"}


@tool(effect="write", approval=True)
async def refund(ctx: Context) -> str:
    """Refunds the order."""
    ctx.deps.append(ctx.thread)
    return "Refunded."


@tool(effect="write")
async def close_account() -> str:
    """Closes the account."""
    return "Closed."


LOOKUP = [call(lookup, email="ada@example.com")]
KNOWN = Check(lookup, passes=lambda customer: customer["known"])


def count_handoff(ctx, packet):
    ctx.state["handoffs"] = ctx.state.get("handoffs", 0) + 1


def desk(contract, **edge):
    billing = Agent("billing", model="anthropic:never-called", tools=[refund, close_account], handoffs=["triage"])
    handoff = Handoff(billing, contract=contract, on_handoff=count_handoff, **edge)
    return Agent("triage", model="openai:never-called", tools=[lookup], handoffs=[handoff, Person("staff")])


@pytest.mark.parametrize("new_thread", [False, True])
async def test_the_matrix_passes_on_every_store_and_both_kinds_of_edge(store, new_thread):
    triage, refunds = desk(Contract(require=[KNOWN], allowed_tools=[refund]), new_thread=new_thread), []
    cases = await assert_contract(triage, "billing", before=LOOKUP, after=[call(refund)], store=store, deps=refunds)
    assert len(cases) == 13
    # Two valid packets, the repeat, and the repairs of two policies: one refund each.
    assert len(set(refunds)) == len(refunds) == 5


async def test_the_matrix_takes_grants_approval_a_ceiling_and_a_state_function():
    @contextmanager
    def connect(principal, state):
        yield [state["order"]]

    grants = ["model:anthropic:never-called", "tool:refund", "tool:close_account", "effect:write"]
    triage = desk(Contract(state=lambda ctx: ctx.deps[0], accept={"ok": bool}), grants=grants, approval=True)
    options = {"deps": connect, "state": {"order": 7}, "ceiling": Ceiling(deny=["tool:close_account"])}
    assert await assert_contract(triage, "billing", after=[call(refund)], **options)


async def test_the_matrix_takes_a_router_a_typed_receiver_and_children():
    class Order(BaseModel):
        id: int

    clerk = Agent("clerk", model="openai:never-called", tools=[lookup])
    billing = Agent("billing", model="openai:never-called", input=Order, output=Order, tools=[clerk.as_tool()])
    edge = Handoff(billing, contract=Contract())
    router = Agent("router", model="openai:never-called", must_handoff=True, handoffs=[edge, "front"])
    front = Agent("front", model="openai:never-called", handoffs=[router])
    assert await assert_contract(router, billing, input=Order(id=1), agents=[front])


async def test_the_matrix_takes_a_graph_with_a_remote_agent():
    remote = RemoteAgent("travel", url="http://127.0.0.1/never-called")
    billing = Agent("billing", model="openai:never-called", handoffs=[remote])
    triage = Agent("triage", model="openai:never-called", handoffs=[Handoff(billing, contract=Contract())])
    assert await assert_contract(triage, billing)


async def test_steps_that_give_no_passing_evidence_fail_with_the_gates_own_words():
    with pytest.raises(AssertionError, match=r"a valid packet from code: .*\n.*result of lookup does not pass"):
        await assert_contract(desk(Contract(require=[KNOWN])), "billing", before=[call(lookup, email="x")])


async def test_a_receiver_that_cannot_do_its_work_fails_the_matrix():
    with pytest.raises(AssertionError, match=r"writes that ran: expected \['close_account'\], found \[\]"):
        await assert_contract(desk(Contract(allowed_tools=[refund])), "billing", after=[call(close_account)])


async def test_a_gate_that_lets_faulty_packets_through_fails_the_matrix(monkeypatch):
    judge = packets.judge_parts
    lax = lambda read, faults, task, tools, version, evidence: judge(read, faults, read.task_id, tools, None, None)  # noqa: E731
    monkeypatch.setattr(packets, "judge_parts", lax)
    with pytest.raises(AssertionError, match="failed 5 of 13 cases") as failure:
        await assert_contract(desk(Contract()), "billing")
    assert "another task's id: the transfers: expected ['invalid'], found ['accepted']" in str(failure.value)


async def test_an_edge_without_a_contract_is_named():
    with pytest.raises(HandrailError, match="triage has no contract edge to an agent billing"):
        await assert_contract(desk(None), "billing")
