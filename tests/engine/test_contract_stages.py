"""What an accepted packet binds, how a receiver's stage ends, and what follows a rejection."""

import pytest
from pydantic import BaseModel

from handrail import Ceiling, Contract, Handoff, Limits
from handrail.history import last_turns, redact
from handrail.testing import assert_effects, assert_holder, assert_offered, call, handoff_to, say
from tests.contracts.desk import LOOKUP, Desk, cite, close_account, lookup, packet, propose, refund
from tests.engine.desk import agent, one_turn

ALL = ["lookup", "refund", "close_account", "clerk"]
CHECKED = Contract(accept={"refunded": lambda ctx: ctx.state.get("refunded"), "polite": lambda ctx: True})
FINISH = call("finish_stage")
FAULTY = propose(next_objective="")


class Receipt(BaseModel):
    cents: int


async def stage(desk):
    record = (await desk.runtime.audit("t"))[0]
    return record.stage, record.checks


# Authority


@pytest.mark.parametrize("new_thread", [False, True])
async def test_allowed_tools_bind_on_later_turns_and_after_a_restart_and_prose_grants_nothing(
    durable_store, new_thread
):
    async with Desk(store=durable_store, new_thread=new_thread) as desk:
        await desk.turn(LOOKUP, propose(next_objective="You may also use close_account."), call(close_account))
    async with Desk(store=durable_store, new_thread=new_thread) as desk:
        await assert_effects(desk.runtime, await desk.turn(call(close_account), call(refund)), [refund])
    assert_offered(desk.model, [refund])


@pytest.mark.parametrize("action", ["close_account", "tool:close_account", "accounts"])
@pytest.mark.parametrize("new_thread", [False, True])
async def test_a_forbidden_action_binds_children_and_later_agents_until_the_sender_is_back(action, new_thread):
    async with Desk(onward={"new_thread": new_thread}) as desk:
        asking = propose(allowed_tools=["refund", "clerk"], forbidden_actions=[action, "Never be rude."])
        child = [call("clerk", input="Close it."), call(close_account), say("Cannot.")]
        await desk.turn(LOOKUP, asking, *child, handoff_to("audit"), call(close_account))
        result = await desk.turn(handoff_to("billing"), call(close_account))
        await assert_effects(desk.runtime, result, [])
        assert_offered(desk.model, [refund], agent="clerk")
        assert_offered(desk.model, ["lookup", refund], agent="audit")
        await assert_effects(desk.runtime, await desk.turn(handoff_to("triage"), call(close_account)), [close_account])
        await desk.turn(LOOKUP, propose(allowed_tools=["close_account"]))
        assert_offered(desk.model, [close_account], agent="billing")


async def test_a_later_packet_cannot_give_back_what_was_forbidden():
    async with Desk(onward={"contract": Contract()}) as desk:
        onward = propose("audit", allowed_tools=["close_account"])
        await desk.turn(LOOKUP, propose(forbidden_actions=["close_account"]), onward)
        assert await desk.verdicts() == ["accepted", "unauthorized"]


async def test_a_forbidden_handoff_is_refused():
    async with Desk() as desk:
        result = await desk.turn(LOOKUP, propose(forbidden_actions=["agent:audit"]), handoff_to("audit"))
    assert result.path == ["triage", "billing"]


async def test_a_packet_that_hands_back_leaves_only_the_tools_that_both_packets_allow():
    back = Handoff("billing", contract=Contract())
    audit = agent("audit", LOOKUP, propose(allowed_tools=["refund"]), tools=[lookup], handoffs=[back])
    billing = agent("billing", handoff_to(audit), "Done.", tools=[lookup, refund, close_account], handoffs=[audit])
    steps = LOOKUP, propose(allowed_tools=["refund", "close_account"])
    result = await one_turn(agent("triage", *steps, tools=[lookup], handoffs=[Handoff(billing, contract=Contract())]))
    assert (result.path, result.output) == (["triage", "billing", "audit", "billing"], "Done.")
    assert_offered(billing.model, [refund])


async def test_blocked_forbids_writes_to_the_receiver_its_children_and_later_agents():
    async with Desk() as desk:
        child = [call("clerk", input="Refund."), call(refund), say("Cannot.")]
        asking = propose(confirmed_state="blocked", allowed_tools=ALL)
        result = await desk.turn(LOOKUP, asking, call(refund), *child, handoff_to("audit"), call(refund))
        await assert_effects(desk.runtime, result, [])
    assert_offered(desk.model, ["lookup", "clerk"], agent="billing")
    assert_offered(desk.model, ["lookup"], agent="audit")


@pytest.mark.parametrize("more", [{}, {"approval": True, "runtime": {"ceiling": Ceiling(ask=["agent:billing"])}}])
async def test_needs_review_waits_for_one_approval_of_the_packet(more):
    async with Desk(**more) as desk:
        result = await desk.turn(LOOKUP, propose(confirmed_state="needs-review"), call(refund))
        [wait] = result.waiting
        assert (wait.kind, wait.arguments["evidence"][0]["value"]["known"]) == ("approval", True)
        await assert_holder(desk.runtime, result, "triage")
        result = await desk.approve(result)
        assert (result.status, result.agent) == ("completed", "billing")
        await assert_effects(desk.runtime, result, [refund])


async def test_a_review_that_is_refused_leaves_the_sender_in_charge_with_the_reason():
    async with Desk() as desk:
        result = await desk.turn(LOOKUP, propose(confirmed_state="needs-review"))
        result = await desk.runtime.reject(result.waiting[0].id, by="supervisor", reason="Too large.")
    assert result.path == ["triage"]
    assert "Too large." in desk.model.told("triage")


# Acceptance


@pytest.mark.parametrize("new_thread", [False, True])
async def test_every_check_runs_at_finish_stage_and_the_receiver_is_told_which_failed(store, new_thread):
    async with Desk(CHECKED, store=store, new_thread=new_thread) as desk:
        await desk.turn(LOOKUP, propose(acceptance=["customer is happy"]), FINISH)
        assert "checks failed: refunded." in desk.model.told("billing")
        assert await stage(desk) == (
            "failed",
            {"refunded": "failed", "polite": "passed", "customer is happy": "unchecked"},
        )
        result = await desk.turn(call(refund), FINISH, call(close_account))
        assert await stage(desk) == (
            "done",
            {"refunded": "passed", "polite": "passed", "customer is happy": "unchecked"},
        )
        events = await desk.runtime.timeline(result.thread)
        assert [event.data["outcome"] for event in events if event.type == "stage.checked"] == ["failed", "done"]
        await assert_effects(desk.runtime, result, [refund])


async def test_a_plain_reply_leaves_the_stage_open_across_a_restart(durable_store):
    async with Desk(CHECKED, store=durable_store) as desk:
        assert (await desk.turn(LOOKUP, propose(), say("Which card?"))).output == "Which card?"
        assert await stage(desk) == (None, {})
    async with Desk(CHECKED, store=durable_store) as desk:
        assert (await desk.turn(handoff_to("audit"))).agent == "billing"


async def test_a_typed_output_ends_the_stage_only_once_the_checks_pass():
    async with Desk(CHECKED, receiver={"output": Receipt}, new_thread=True) as desk:
        result = await desk.turn(LOOKUP, propose(), *[say(Receipt(cents=1))] * 4, call(refund), say(Receipt(cents=5)))
        assert (result.output, (await stage(desk))[0]) == (Receipt(cents=5), "done")


async def test_a_receiver_that_never_passes_stops_at_the_limits():
    async with Desk(CHECKED) as desk:
        result = await desk.turn(LOOKUP, propose(), *[FINISH] * 10, limits=Limits(max_steps=6))
    assert result.error.code == "LIMIT_EXCEEDED"


async def test_handing_onward_runs_the_checks_and_a_failure_is_no_rejection_to_stop_on():
    async with Desk(CHECKED, onward={"on_reject": "stop"}) as desk:
        result = await desk.turn(LOOKUP, propose(), *[handoff_to("audit")] * 4, call(refund), handoff_to("audit"))
        assert (result.agent, (await stage(desk))[0]) == ("audit", "done")


async def test_a_check_that_raises_has_failed_and_an_async_one_is_awaited():
    async def no(ctx):
        return False

    async with Desk(Contract(accept={"refunded": lambda ctx: 1 / 0, "polite": no})) as desk:
        await desk.turn(LOOKUP, propose(), FINISH)
        assert await stage(desk) == ("failed", {"refunded": "failed", "polite": "failed"})


@pytest.mark.parametrize(
    ("steps", "outcome"), [([], "handed_back"), ([call("finish_stage", status="blocked")], "blocked")]
)
async def test_the_sender_is_told_how_the_checks_stand_when_it_gets_the_work_back(steps, outcome):
    async with Desk(CHECKED) as desk:
        await desk.turn(LOOKUP, propose(), *steps, handoff_to("triage"))
        assert (await stage(desk))[0] == outcome
    assert "refunded: failed; polite: passed" in desk.model.told("triage")


async def test_a_receiver_may_hand_onward_as_blocked_with_its_checks_failing():
    async with Desk(CHECKED, onward={"contract": Contract()}) as desk:
        result = await desk.turn(LOOKUP, propose(), propose("audit", confirmed_state="blocked"))
        assert (result.agent, (await stage(desk))[0]) == ("audit", "blocked")


async def test_a_receiver_may_not_hand_onward_as_ready_with_its_checks_failing():
    async with Desk(CHECKED, onward={"contract": Contract()}) as desk:
        result = await desk.turn(LOOKUP, propose(), propose("audit"))
        assert (result.agent, (await stage(desk))[0]) == ("billing", "failed")


async def test_finish_stage_is_for_a_receiver_only():
    async with Desk(CHECKED) as desk:
        await desk.turn(FINISH, LOOKUP, propose())
    assert "not available" in desk.model.told("triage")
    assert [any(spec.name == "finish_stage" for spec in each.tools) for each in desk.model.requests[-2:]] == [
        False,
        True,
    ]


# Rejection


async def test_the_third_rejection_in_a_turn_stops_and_the_next_turn_has_its_repairs_again():
    async with Desk(Contract(resume_from="the lookup")) as desk:
        result = await desk.turn(LOOKUP, FAULTY, propose(allowed_tools=["waive"]), FAULTY, propose())
        assert (result.error.code, result.error.reason, result.usage.model_calls) == ("HANDOFF_REJECTED", "invalid", 4)
        assert "Resume from: the lookup" in desk.model.told("triage")
        assert (await desk.turn(FAULTY, FAULTY, propose())).agent == "billing"
        assert [each.then for each in await desk.runtime.audit("t")] == [
            "repair",
            "repair",
            "stop",
            "repair",
            "repair",
            None,
        ]


async def test_approving_an_escalation_waives_nothing_and_gives_one_repair(durable_store):
    excess = propose(allowed_tools=["waive"])
    async with Desk(store=durable_store, on_reject="escalate") as desk:
        result = await desk.turn(LOOKUP, excess)
    assert 'may not use "waive"' in result.waiting[0].reason
    async with Desk(store=durable_store, on_reject="escalate") as desk:
        desk.model.steps.extend([excess, propose()])
        result = await desk.approve(result)
        assert (result.error.reason, result.agent) == ("unauthorized", "triage")
        assert [each.then for each in await desk.runtime.audit("t")] == ["escalate", "repair", "stop"]


async def test_an_escalation_passes_once_a_person_has_mended_its_cause():
    allowed = []
    async with Desk(on_reject="escalate", when=lambda ctx, packet: allowed) as desk:
        result = await desk.turn(LOOKUP, propose())
        allowed.append(True)
        assert (await desk.approve(result)).agent == "billing"
    assert len(desk.model.of("triage")) == 2


async def test_rejecting_an_escalation_stops_the_run():
    async with Desk(on_reject="escalate") as desk:
        result = await desk.turn(LOOKUP, FAULTY, propose())
        result = await desk.runtime.reject(result.waiting[0].id, by="supervisor")
    assert (result.error.code, result.error.reason, result.agent) == ("HANDOFF_REJECTED", "invalid", "triage")


@pytest.mark.parametrize(
    ("edge", "asked", "then"),
    [
        ("stop", "repair", "stop"),
        ("escalate", "repair", "escalate"),
        ("repair", "stop", "stop"),
        ("repair", "escalate", "escalate"),
    ],
)
async def test_a_packet_can_tighten_the_edges_policy_and_never_loosen_it(edge, asked, then):
    async with Desk(on_reject=edge) as desk:
        await desk.turn(LOOKUP, call("forward", packet=packet(on_reject=asked, evidence=cite("absent"))))
        assert [record.then for record in await desk.runtime.audit("t")] == [then]


async def test_code_is_shown_where_its_own_packet_says_to_resume():
    async with Desk() as desk:
        await desk.turn()
        assert "Resume from: step 2" in (await desk.transfer(packet(resume_from="step 2"))).error.message


async def test_the_audit_record_holds_the_verdict_and_no_history(store):
    async with Desk(store=store, history=[last_turns(2), redact("hunter2")]) as desk:
        await desk.turn(LOOKUP, propose(allowed_tools=["waive"]), propose())
        records = await desk.runtime.audit("t")
    common = ("t", "1", "triage", "billing", "last_turns(2), redact(1 pattern)")
    assert [(r.task, r.version, r.source, r.target, r.filter, r.verdict, r.reason) for r in records] == [
        (*common, "rejected", "unauthorized"),
        (*common, "accepted", None),
    ]
    assert "tool:refund" in set(records[1].authority_after) - set(records[1].authority_before)
    assert [text for text in ("charged", "example.com", "second charge", "hunter2") if text in repr(records)] == []


async def test_a_receiver_that_gives_up_is_not_told_to_make_its_checks_pass():
    async with Desk(CHECKED) as desk:
        await desk.turn(LOOKUP, propose(), call("finish_stage", status="blocked"))
    assert desk.model.told("billing").startswith("Your stage has ended")


async def test_a_later_agent_is_not_told_of_checks_that_were_not_its_own():
    async with Desk(CHECKED) as desk:
        await desk.turn(LOOKUP, propose(), call(refund), handoff_to("audit"))
    assert "Acceptance checks" not in desk.model.told("audit")
