import asyncio
from uuid import uuid4

import pytest
from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.tools import tool
from langchain_core.utils.function_calling import convert_to_openai_tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition

from handrail.errors import HandrailError
from handrail.integrations.langgraph import ContractState, Receiver

DONE = []


@pytest.fixture(autouse=True)
def no_tracing(monkeypatch):
    monkeypatch.setenv("LANGSMITH_TRACING_V2", "false")


def call(name, **arguments):
    return [{"name": name, "args": arguments}]


def transfer(*tools, **changes):
    proposal = {
        "nextObjective": "Refund order 7",
        "confirmedState": "ready",
        "evidence": [{"kind": "check", "reference": "lookup"}],
        "authority": {"allowedTools": list(tools), "forbiddenActions": []},
        "acceptance": ["refund issued"],
    }
    return call("transfer_to_billing", **proposal | changes)


def agent(model, tools):
    graph = StateGraph(ContractState).add_node("model", model).add_node("tools", tools)
    return (
        graph.add_edge(START, "model")
        .add_conditional_edges("model", tools_condition)
        .add_edge("tools", "model")
        .compile()
    )


class Desk:
    """Each thread plays its own script of model responses."""

    def __init__(self, scripts, **contract):
        self.effects, self.offered = [], []

        @tool
        def refund() -> None:
            """Refund."""
            self.effects.append("refund")

        @tool
        def close_account() -> None:
            """Close."""
            self.effects.append("close_account")

        @tool
        def go_back() -> None:
            """Stands for a way onward."""
            self.effects.append("go_back")

        def respond(state, config):
            calls = scripts[config["configurable"]["thread_id"]].pop(0)
            return {"messages": [AIMessage("", tool_calls=[{**c, "id": uuid4().hex} for c in calls])]}

        def respond_as_billing(state, config):
            self.offered.append((config["configurable"]["thread_id"], [t.name for t in self.billing.tools(state)]))
            return respond(state, config)

        self.billing = Receiver("billing", [refund, close_account])
        self.handoff = self.billing.handoff(**contract)
        graph = StateGraph(ContractState)
        graph.add_node("triage", agent(respond, ToolNode([self.handoff])))
        graph.add_node("billing", agent(respond_as_billing, self.billing.tool_node(go_back)))
        graph.add_conditional_edges(START, lambda state: state["messages"][-1].content)
        self.graph = graph.compile(checkpointer=InMemorySaver())

    def run(self, thread="t", start="triage", how="invoke"):
        return getattr(self.graph, how)({"messages": [("user", start)]}, {"configurable": {"thread_id": thread}})


def errors(state):
    return [m.content for m in state["messages"] if isinstance(m, ToolMessage) and m.status == "error"]


def test_the_receiver_is_offered_and_can_run_only_what_the_packet_allows():
    desk = Desk({"t": [transfer("refund"), call("close_account") + call("refund"), call("go_back"), DONE]})
    state = desk.run()
    assert (desk.effects, desk.offered) == (["refund", "go_back"], [("t", ["refund"])] * 3)
    assert errors(state) == ["billing may not use this tool under its packet. Nothing was run."]
    assert desk.billing.packet(state).task_id == "t"
    calls = [c["id"] for m in state["messages"] if isinstance(m, AIMessage) for c in m.tool_calls]
    assert calls == [m.tool_call_id for m in state["messages"] if isinstance(m, ToolMessage)]


@pytest.mark.parametrize(
    ("rejected", "reason", "detail"),
    [
        (transfer("refund", stateVersion="2", acceptance=[]), "invalid", "$.acceptance"),
        (transfer("refund", stateVersion="2", mood="calm"), "invalid", "$.mood"),
        (call("transfer_to_billing"), "invalid", "$.nextObjective"),
        (transfer(stateVersion="2", evidence=[{"kind": "check", "reference": "x"}]), "invalid", "not on record"),
        (transfer("refund", stateVersion="2") * 2, "invalid", "the only call"),
        (transfer("close_account", stateVersion="2"), "unauthorized", 'only from "refund"'),
        (transfer("refund", stateVersion="1"), "stale", 'current version, "2"'),
    ],
)
def test_a_rejected_sender_is_told_what_to_mend_and_can_try_again(rejected, reason, detail):
    script = [rejected, transfer("refund", stateVersion="2"), DONE]
    desk = Desk({"t": script}, allowed_tools=["refund"], state_version=lambda s: "2", evidence=lambda s: {"lookup"})
    told = errors(desk.run())[0]
    assert reason in told and detail in told
    assert desk.offered == [("t", ["refund"])]


def test_a_receiver_reached_without_a_packet_can_run_nothing():
    desk = Desk({"t": [call("refund"), DONE]})
    desk.run(start="billing")
    assert (desk.effects, desk.offered) == ([], [("t", [])] * 2)


def test_narrowing_lasts_into_later_turns_through_the_checkpoint():
    desk = Desk({"t": [transfer("refund"), DONE, call("close_account"), call("refund"), DONE]})
    desk.run()
    desk.run(start="billing")
    assert desk.effects == ["refund"]


async def test_concurrent_threads_keep_their_own_authority():
    allowed = {f"t{n}": name for n, name in enumerate(["refund", "close_account"] * 4)}
    desk = Desk({t: [transfer(name), call("refund") + call("close_account"), DONE] for t, name in allowed.items()})
    states = await asyncio.gather(*(desk.run(thread, how="ainvoke") for thread in allowed))
    for name, state in zip(allowed.values(), states, strict=True):
        assert [m.name for m in state["messages"][-3:-1] if m.status == "success"] == [name]
    assert sorted(desk.effects) == sorted(allowed.values())
    assert all(tools == [allowed[thread]] for thread, tools in desk.offered)


def test_the_model_is_asked_only_for_what_it_proposes():
    parameters = convert_to_openai_tool(Desk({}).handoff)["function"]["parameters"]
    assert list(parameters["properties"]) == ["nextObjective", "confirmedState", "evidence", "authority", "acceptance"]


def test_a_misspelt_tool_is_refused_when_the_handoff_is_built():
    with pytest.raises(HandrailError, match='did you mean "refund"'):
        Desk({}, allowed_tools=["refnud"])
