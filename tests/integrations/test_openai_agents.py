import asyncio
import json
from dataclasses import dataclass, field
from itertools import count

import pytest
from agents import Agent, ModelBehaviorError, RunConfig, Runner, RunState, function_tool, handoff
from agents.testing import ModelStep, ScriptedModel, assistant_message, function_call

from handrail.errors import HandrailError
from handrail.integrations.openai_agents import contract_handoff

OFFLINE = RunConfig(tracing_disabled=True)
FORGIVING = RunConfig(tracing_disabled=True, tool_not_found_behavior="return_error_to_model")
DONE = [assistant_message("done")]
ids = count()


def call(name, arguments="{}"):
    return [function_call(name, arguments, call_id=f"call-{next(ids)}")]


def transfer(*tools, forbidden=(), **changes):
    proposal = {
        "nextObjective": "Refund order 7",
        "confirmedState": "ready",
        "evidence": [{"kind": "check", "reference": "lookup"}],
        "authority": {"allowedTools": tools, "forbiddenActions": forbidden},
        "acceptance": ["refund issued"],
    }
    return call("transfer_to_billing", proposal | changes)


class Desk:
    def __init__(self, triage, billing, *, approval=False, **contract):
        self.effects = []

        @function_tool(needs_approval=approval)
        def refund() -> None:
            self.effects.append("refund")

        @function_tool
        def close_account() -> None:
            self.effects.append("close_account")

        self.billing = Agent("billing", tools=[refund, close_account], model=ScriptedModel(billing))
        edge = contract_handoff(self.billing, **contract)
        self.triage = Agent("triage", handoffs=[edge], model=ScriptedModel(triage))

    def run(self, text="help", config=OFFLINE, **options):
        return Runner.run(self.triage, text, run_config=config, **options)

    def offered(self):
        return [[tool.name for tool in request.tools] for request in self.billing.model.calls]


async def test_the_receiver_holds_only_the_tools_that_the_packet_allows():
    desk = Desk([transfer("refund")], [call("refund"), DONE])
    result = await desk.run()
    assert (result.last_agent.name, desk.effects, desk.offered()) == ("billing", ["refund"], [["refund"]] * 2)
    assert len(desk.billing.tools) == 2


async def test_a_streamed_run_is_narrowed_too():
    desk = Desk([transfer("refund")], [call("close_account"), call("refund"), DONE])
    async for _ in Runner.run_streamed(desk.triage, "help", run_config=FORGIVING).stream_events():
        pass
    assert desk.effects == ["refund"]


async def test_a_tool_that_was_not_offered_is_refused_at_the_call():
    desk = Desk([transfer("refund")], [call("close_account")])
    with pytest.raises(ModelBehaviorError, match="close_account"):
        await desk.run()
    assert desk.effects == []


@pytest.mark.parametrize(
    ("rejected", "reason", "detail"),
    [
        (call("transfer_to_billing", "{"), "invalid", "not JSON"),
        (transfer("refund", stateVersion="2", acceptance=[]), "invalid", "$.acceptance"),
        (transfer("refund", stateVersion="2", taskId="other"), "invalid", 'this task is "t-1"'),
        (transfer(stateVersion="2", evidence=[{"kind": "check", "reference": "x"}]), "invalid", "not on record"),
        (transfer("close_account", stateVersion="2"), "unauthorized", 'only from "refund"'),
        (transfer("refund", stateVersion="1"), "stale", 'current version, "2"'),
        (transfer("refund"), "stale", 'current version, "2"'),
    ],
)
async def test_a_rejected_sender_is_told_what_to_mend_and_can_try_again(rejected, reason, detail):
    async def version(ctx):
        return "2"

    contract = {"allowed_tools": ["refund"], "task_id": "t-1", "state_version": version}
    desk = Desk([rejected, transfer("refund", stateVersion="2")], [DONE], evidence=lambda ctx: {"lookup"}, **contract)
    assert (await desk.run()).last_agent.name == "billing"
    told = desk.triage.model.calls[1].input[-1]["output"]
    assert reason in told and detail in told
    assert desk.offered() == [["refund"]]


@pytest.mark.parametrize(
    "changes", [{"confirmedState": "blocked"}, {"confirmedState": "needs-review"}, {"forbidden": ["effect:write"]}]
)
async def test_a_packet_that_rules_out_writes_permits_no_tool(changes):
    desk = Desk([transfer("refund", **changes)], [call("refund"), DONE])
    await desk.run(config=FORGIVING)
    assert (desk.effects, desk.offered()) == ([], [[], []])


async def test_concurrent_runs_keep_their_own_authority_even_with_one_context():
    names = ["refund", "close_account"] * 5
    everyone = asyncio.Barrier(len(names))

    async def answer(request):
        await everyone.wait()
        return DONE if len(request.input) > 3 else call(request.input[0]["content"])

    propose = ModelStep.respond(lambda request: transfer(request.input[0]["content"]))
    desk = Desk([propose] * len(names), [ModelStep.respond(answer)] * 2 * len(names))
    shared = {}
    await asyncio.gather(*(desk.run(name, context=shared) for name in names))
    assert desk.offered() == [[request.input[0]["content"]] for request in desk.billing.model.calls]
    assert sorted(desk.effects) == sorted(names)


@pytest.mark.parametrize("also_reached_plainly", [False, True])
async def test_narrowing_survives_a_run_that_is_saved_for_approval_and_restored(also_reached_plainly):
    before = Desk([transfer("refund")], [call("refund")], approval=True)
    after = Desk([], [call("close_account"), DONE], approval=True)
    for desk in (before, after) if also_reached_plainly else ():
        desk.triage.handoffs.insert(0, handoff(desk.billing, tool_name_override="plain"))
    saved = json.dumps((await before.run(context={})).to_state().to_json())
    state = await RunState.from_json(after.triage, json.loads(saved))
    state.approve(state.get_interruptions()[0])
    await Runner.run(after.triage, state, run_config=FORGIVING)
    assert (after.effects, after.offered()) == (["refund"], [["refund"]] * 2)


@dataclass
class AppContext:
    handrail_packets: dict = field(default_factory=dict)


@pytest.mark.parametrize(("context", "later"), [({}, ["refund"]), (AppContext(), ["refund"]), (None, [])])
async def test_a_later_turn_has_the_packet_from_its_context_or_no_tools(context, later):
    desk = Desk([transfer("refund")], [DONE, DONE])
    result = await desk.run(context=context)
    await Runner.run(result.last_agent.clone(), "thanks", context=context, run_config=OFFLINE)
    assert desk.offered() == [["refund"], later]


async def test_a_packet_that_another_task_left_in_the_context_permits_nothing():
    desk, context = Desk([transfer("refund")], [DONE, DONE], task_id=lambda ctx: ctx.context["case"]), {"case": "1"}
    result = await desk.run(context=context)
    await Runner.run(result.last_agent, "thanks", context=context | {"case": "2"}, run_config=OFFLINE)
    assert desk.offered() == [["refund"], []]


async def test_a_fault_in_the_application_is_raised_and_not_shown_to_the_model():
    desk = Desk([transfer("refund")], [], state_version=lambda ctx: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        await desk.run()


def test_the_model_chooses_tools_from_an_enum_in_a_strict_schema():
    from agents.strict_schema import ensure_strict_json_schema

    schema = Desk([], []).triage.handoffs[0].input_json_schema
    assert ensure_strict_json_schema(json.loads(json.dumps(schema))) == schema
    assert schema["properties"]["authority"]["properties"]["allowedTools"]["items"]["enum"] == [
        "close_account",
        "refund",
    ]


@pytest.mark.parametrize(
    ("contract", "message"),
    [({"allowed_tools": ["refnud"]}, 'did you mean "refund"'), ({"on_handoff": id}, "on_handoff")],
)
def test_a_mistaken_contract_is_refused_when_it_is_built(contract, message):
    with pytest.raises(HandrailError, match=message):
        Desk([], [], **contract)
