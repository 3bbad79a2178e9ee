"""Packets at the gate: who writes which field, what counts as evidence, and when a packet is stale."""

import json

import pytest
from pydantic import BaseModel

from handrail import Ceiling, Check, Contract, HandrailError, Limits, tool
from handrail.history import redact
from handrail.messages import ToolCall
from handrail.testing import Step, assert_effects, assert_holder, assert_offered, call, handoff_to, say, together
from tests.contracts.desk import LOOKUP, WHO, Desk, cite, draft, forward, lookup, packet, propose, refund, waive

KNOWN = Check(lookup, passes=lambda customer: customer["known"], after_last_write=True)


async def test_the_receiver_gets_a_stamped_packet_with_recorded_values_and_no_history():
    async with Desk(Contract(require=[lookup], resume_from="the lookup"), on_reject="escalate") as desk:
        await desk.turn(say("An earlier reply."))
        result = await desk.turn(together(say("My own retelling."), LOOKUP), propose())
    said, shown = desk.model.of("billing")[0].messages
    assert (said.role, said.content, shown.role) == ("user", "I was charged twice.", "user")
    value = {"email": "ada@example.com", "known": True}
    assert json.loads(shown.content) == packet(
        on_reject="escalate",
        resume_from="the lookup",
        evidence=[{"kind": "check", "reference": "lookup", "call": "c00000001", "arguments": {}, "value": value}],
        stateVersion="2",
        packetId=f"{result.run}-c00000002",
    )
    assert_offered(desk.model, [refund])


async def test_a_redaction_on_a_contracts_edge_lets_no_history_across():
    async with Desk(history=redact("twice")) as desk:
        await desk.turn(say("An earlier reply."))
        await desk.turn(LOOKUP, propose())
    said, shown = desk.model.of("billing")[0].messages
    assert (said.content, shown.kind) == ("I was charged [redacted].", "input")


async def test_a_model_chooses_from_enums_and_only_among_tools_that_the_receiver_could_use():
    async with Desk(Contract(accept={"refunded": bool}), runtime={"ceiling": Ceiling(deny=["accounts"])}) as desk:
        await desk.turn()
    [spec] = [spec for spec in desk.model.requests[0].tools if spec.name == "handoff.billing"]
    fields = spec.parameters["properties"]
    assert sorted(fields["allowed_tools"]["items"]["enum"]) == ["clerk", "lookup", "refund"]
    assert fields["acceptance"]["items"]["enum"] == ["refunded"]
    assert not {"version", "task_id", "state_version", "packet_id", "recovery"} & set(fields)


async def test_a_contract_that_fixes_the_tools_takes_the_choice_away():
    async with Desk(Contract(allowed_tools=[refund])) as desk:
        await desk.turn(LOOKUP, propose(forbidden_actions=["refund"]), propose(allowed_tools=["close_account"]))
    assert "allowed_tools" not in desk.model.requests[0].tools[-1].parameters["properties"]
    assert "remove it from forbidden_actions" in desk.model.told("triage")
    assert_offered(desk.model, [refund])


@pytest.mark.parametrize(
    ("step", "told"),
    [
        (propose(next_objective=None, acceptance=[]), ["next_objective: is missing", "acceptance: must be a list"]),
        (propose(confirmed_state="done", evidence=[]), ['must be "blocked" or', "lookup is required; cite it"]),
        (propose(allowed_tools=None), ["allowed_tools: is missing"]),
        (propose(forbidden_actions=["tool:refund"]), ["is also in allowed_tools"]),
        (propose(evidence=cite("look")), ['"look" is not on record', 'you can cite are "lookup"']),
        (propose(evidence=[{"kind": "check", "reference": "lookup", "value": "trust me"}]), ["evidence[0].value"]),
        (propose(evidence=[7, None, {}]), ["evidence[0]: must be"]),
        (propose(recovery={"onReject": "repair"}, taskId="x"), ["recovery: no such field", "taskId: no such field"]),
        (propose(next_objective="x" * 70_000), ["too large"]),
        (call("handoff", agent="billing"), ["next_objective: is missing"]),
    ],
)
async def test_a_sender_is_told_every_field_to_mend_in_its_own_words(step, told):
    async with Desk() as desk:
        result = await desk.turn(LOOKUP, step, propose())
        assert await desk.verdicts() == ["invalid", "accepted"]
    assert [text for text in told if text not in desk.model.told("triage")] == []
    assert result.agent == "billing"


async def test_excess_authority_is_named_even_if_the_receiver_may_use_no_tool():
    async with Desk(grants=["model:scripted"]) as desk:
        await desk.turn(LOOKUP, propose(), propose(allowed_tools=None))
        assert await desk.verdicts() == ["unauthorized", "accepted"]
    assert 'may not use "refund"' in desk.model.told("triage")
    assert_offered(desk.model, [])


async def test_a_typed_receiver_gets_its_input_with_the_packet():
    class Order(BaseModel):
        id: int

    async with Desk(receiver={"input": Order}) as desk:
        await desk.turn(LOOKUP, propose(input={"id": "seven"}), propose(input={"id": 7}))
        assert await desk.verdicts() == ["invalid", "accepted"]
    assert desk.model.packet()["input"] == {"id": 7}


async def test_when_and_on_handoff_are_given_the_packet():
    def keep(ctx, packet):
        ctx.state["objective"] = packet.next_objective

    async with Desk(when=lambda ctx, packet: packet.next_objective == "Yes.", on_handoff=keep) as desk:
        await desk.turn(LOOKUP, propose(), propose(next_objective="Yes."))
        assert await desk.verdicts() == ["unauthorized", "accepted"]
        assert await desk.runtime.state("t") == {"objective": "Yes."}


# Evidence


@pytest.mark.parametrize(
    ("steps", "told"),
    [
        ([], "call it, then cite it"),
        ([call(lookup, email="")], "not on record"),
        ([LOOKUP, call(lookup, email="")], "not on record"),
        ([call(lookup, email=7)], "not on record"),
        ([call(lookup, email="eve@example.com")], "does not pass"),
        ([LOOKUP, call(lookup, email="eve@example.com")], "does not pass"),
        ([LOOKUP, call("close_account")], "written after lookup ran"),
    ],
)
async def test_required_evidence_is_the_latest_call_successful_passing_and_after_the_last_write(steps, told):
    async with Desk(Contract(require=[KNOWN])) as desk:
        await desk.turn(*steps, propose(), LOOKUP, propose())
        assert await desk.verdicts() == ["invalid", "accepted"]
    assert told in desk.model.told("triage")


async def test_a_passes_function_that_raises_fails_and_cannot_change_the_record():
    async with Desk(Contract(require=[Check(lookup, passes=lambda found: found["absent"])])) as desk:
        await desk.turn(LOOKUP, propose())
        assert await desk.verdicts() == ["invalid"]
    async with Desk(Contract(require=[Check(lookup, passes=lambda found: found.pop("known"))])) as desk:
        await desk.turn(LOOKUP, propose())
    assert desk.model.packet()["evidence"][0]["value"]["known"] is True


@pytest.mark.parametrize(
    ("state", "verdict"), [("ready", "invalid"), ("needs-review", "invalid"), ("blocked", "accepted")]
)
async def test_only_a_blocked_packet_needs_no_required_evidence(state, verdict):
    async with Desk() as desk:
        await desk.turn(
            call(draft, text="Stuck."), propose(confirmed_state=state, evidence=cite("plan", kind="artifact"))
        )
        assert await desk.verdicts() == [verdict]


@pytest.mark.parametrize(
    ("kind", "reference", "verdict"),
    [
        ("check", "lookup@c00000002", "accepted"),
        ("check", "lookup@c00000001", "stale"),
        ("check", "lookup@c00000003", "invalid"),
        ("check", "lookup@never", "invalid"),
        ("check", "plan", "invalid"),
        ("artifact", "plan", "accepted"),
        ("artifact", "plan@2", "accepted"),
        ("artifact", "plan@1", "stale"),
        ("artifact", "plan@3", "invalid"),
        ("artifact", "lookup", "invalid"),
        ("decision", "lookup", "invalid"),
    ],
)
async def test_replaced_evidence_is_stale_and_what_never_existed_is_invalid(kind, reference, verdict):
    async with Desk() as desk:
        await desk.turn(LOOKUP, LOOKUP, call(draft, text="One."), call(draft, text="Two."))
        evidence = cite(reference, kind=kind) + ([] if reference.startswith("lookup@") else cite("lookup"))
        await desk.transfer(packet(evidence=evidence))
        assert await desk.verdicts() == [verdict]


async def test_all_three_kinds_of_evidence_are_resolved_after_a_restart(durable_store):
    async with Desk(store=durable_store) as desk:
        await desk.approve(await desk.turn(LOOKUP, call(draft, text="Refund one."), call(waive, fee=5)))
    async with Desk(store=durable_store) as desk:
        await desk.turn(
            propose(evidence=cite("lookup") + cite("plan", kind="artifact") + cite("waive", kind="decision"))
        )
    check, artifact, decision = desk.model.packet()["evidence"]
    assert check["value"]["known"] is True
    assert (artifact["version"], artifact["value"]) == (1, "Refund one.")
    assert (decision["arguments"], decision["value"]) == ({"fee": 5}, {"approvedBy": "supervisor"})


async def test_a_refused_approval_is_no_decision_and_no_check():
    async with Desk(Contract()) as desk:
        asking = [propose(evidence=cite("waive", kind=kind)) for kind in ("decision", "check")]
        result = await desk.turn(call(waive, fee=5), *asking)
        await desk.runtime.reject(result.waiting[0].id, by="supervisor")
        assert await desk.verdicts() == ["invalid", "invalid"]


async def test_another_threads_calls_and_imported_results_are_no_evidence():
    asked = {"id": "c00000001", "type": "function", "function": {"name": "lookup", "arguments": "{}"}}
    earlier = [
        {"role": "user", "content": "Hello."},
        {"role": "assistant", "tool_calls": [asked]},
        {"role": "tool", "tool_call_id": "c00000001", "content": '{"known": true}'},
    ]
    async with Desk() as desk:
        await desk.turn(LOOKUP, thread="other")
        await desk.runtime.import_thread(earlier, holder="triage", thread="t", **WHO)
        await desk.turn(propose())
        assert await desk.verdicts() == ["invalid"]


@pytest.mark.parametrize("new_thread", [False, True])
async def test_a_sender_can_cite_what_its_packet_showed_it_and_nothing_that_was_hidden(new_thread):
    async with Desk(onward={"contract": Contract()}, new_thread=new_thread) as desk:
        onward = [propose("audit", evidence=cite(name)) for name in ("draft", "lookup")]
        result = await desk.turn(LOOKUP, call(draft, text="Hidden."), propose(), *onward)
    assert result.path == ["triage", "billing", "audit"]
    assert '"draft" is not on record' in desk.model.told("billing")
    assert desk.model.packet("audit")["evidence"] == desk.model.packet()["evidence"]


async def test_evidence_is_found_beside_a_childs_call():
    async with Desk(None, onward={"contract": Contract(require=[KNOWN])}) as desk:
        beside = [together(LOOKUP, call("clerk", input="Go.")), call("absent"), say("Did.")]
        result = await desk.turn(handoff_to("billing"), *beside, propose("audit"))
    assert result.agent == "audit"


async def test_a_childs_write_counts_as_the_last_write():
    async with Desk(None, onward={"contract": Contract(require=[KNOWN])}) as desk:
        child = [call("clerk", input="Go."), call(refund), say("Did.")]
        await desk.turn(handoff_to("billing"), LOOKUP, *child, propose("audit"))
        assert await desk.verdicts() == ["accepted", "invalid"]


async def test_evidence_that_has_left_the_history_is_stale():
    async with Desk(runtime={"limits": Limits(max_context_bytes=8000)}) as desk:
        await desk.turn(LOOKUP)
        for _ in range(10):
            await desk.turn(say("x" * 1000))
        await desk.turn(propose(), LOOKUP, propose())
        assert await desk.verdicts() == ["stale", "accepted"]


# Packets from code


async def test_a_tools_packet_goes_through_the_gate_and_may_cite_its_own_response():
    async with Desk() as desk:
        await desk.turn(LOOKUP, call(forward, packet=packet(tools=["waive"])))
        assert 'may not use "waive"' in desk.model.told("triage")
        cited = packet(evidence=cite("lookup", "forward"))
        result = await desk.turn(together(LOOKUP, call(forward, packet=cited)), call(refund))
        await assert_effects(desk.runtime, result, [refund])
    assert desk.model.packet()["stateVersion"] == "2"


@pytest.mark.parametrize("given", [None, "", "{", b"\xff", [], {"version": 2}, object(), "[" * 100_000], ids=type)
async def test_a_transfer_without_a_sound_packet_is_invalid_and_leaves_the_holder(given):
    async with Desk() as desk:
        await desk.turn(LOOKUP)
        result = await desk.transfer(given)
        assert (result.error.code, result.error.reason) == ("HANDOFF_REJECTED", "invalid")
        await assert_holder(desk.runtime, result, "triage")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
async def test_a_packet_file_as_an_editor_saves_it_is_accepted(encoding):
    async with Desk() as desk:
        await desk.turn(LOOKUP)
        await desk.transfer(json.dumps(packet(), indent=2).replace("\n", "\r\n").encode(encoding))
        assert await desk.verdicts() == ["accepted"]


async def test_a_packet_on_an_edge_without_a_contract_is_judged_and_binds():
    async with Desk(None) as desk:
        await desk.turn(LOOKUP)
        await desk.transfer(packet(taskId="another"))
        await desk.transfer(packet())
        assert await desk.verdicts() == ["invalid", "accepted"]
    assert_offered(desk.model, [refund])


async def test_another_services_evidence_is_a_claim_and_never_meets_a_requirement():
    async def receive(desk):
        await desk.turn(LOOKUP)
        theirs = packet(taskId="theirs", stateVersion="99")
        handle = await desk.runtime.receive("triage", "billing", "Hello.", packet=theirs, thread="t", **WHO)
        return await handle.result()

    async with Desk() as desk:
        assert (await receive(desk)).error.reason == "invalid"
    async with Desk(Contract()) as desk:
        await receive(desk)
    assert desk.model.packet()["evidence"] == [{"kind": "check", "reference": "lookup", "senderClaim": True}]


# State versions


async def test_the_state_version_moves_with_a_message_a_write_or_an_artifact_and_not_with_a_read():
    async with Desk() as desk:
        versions = []
        for steps in ([], [LOOKUP], [call("close_account")], [call(draft, text="One.")], [call(draft, text="One.")]):
            await desk.turn(*steps)
            versions.append(int(await desk.runtime.state_version("t")))
    assert versions == [1, 2, 4, 6, 7]


async def test_the_applications_state_is_part_of_the_version():
    order = {"total": 5}
    async with Desk(Contract(state=lambda ctx: order)) as desk:
        await desk.turn(LOOKUP)
        stated = await desk.runtime.state_version("t", "billing")
        order["total"] = 6
        current = await desk.runtime.state_version("t", "billing")
        assert current in (await desk.transfer(packet(stateVersion=stated))).error.message
        await desk.transfer(packet(stateVersion=current))
        assert await desk.verdicts() == ["stale", "accepted"]


@pytest.mark.parametrize("state", [lambda ctx: 1 / 0, lambda ctx: object()])
async def test_a_state_function_that_fails_refuses_the_transfer(state):
    async with Desk(Contract(state=state)) as desk:
        assert (await desk.turn(LOOKUP, propose())).agent == "triage"
        assert await desk.verdicts() == ["stale"]


@pytest.mark.parametrize("asking", [propose(), call(forward, packet=packet())], ids=["model", "tool"])
@pytest.mark.parametrize("changed", [False, True])
async def test_the_state_is_checked_again_after_a_wait_in_another_runtime(durable_store, asking, changed):
    order = {"total": 5}
    options = {"contract": Contract(state=lambda ctx: order), "approval": True, "store": durable_store}
    async with Desk(**options) as desk:
        result = await desk.turn(LOOKUP, asking)
    order["total"] += changed
    async with Desk(**options) as desk:
        assert (await desk.approve(result)).agent == ("triage" if changed else "billing")
        assert await desk.verdicts() == ["stale" if changed else "accepted"]
        if changed:
            assert await desk.runtime.state_version("t", "billing") in desk.model.told("triage")


# Repeats


@pytest.mark.parametrize("new_thread", [False, True])
@pytest.mark.parametrize("named", [{}, {"packetId": "p1"}])
async def test_a_repeat_after_a_restart_returns_the_same_outcome(durable_store, new_thread, named):
    async with Desk(store=durable_store, new_thread=new_thread) as desk:
        await desk.turn(LOOKUP)
        first = await desk.transfer(packet(**named), call(refund), say("Refunded."))
    async with Desk(store=durable_store, new_thread=new_thread) as desk:
        again = await desk.transfer(json.dumps(packet(**named), sort_keys=True))
        await assert_effects(desk.runtime, again, [refund])
    assert (again.run, again.output, desk.model.requests) == (first.run, "Refunded.", [])


async def test_a_models_packet_sent_again_by_code_starts_nothing():
    accepted = []
    async with Desk(on_handoff=lambda ctx, packet: accepted.append(packet)) as desk:
        first = await desk.turn(LOOKUP, propose())
        assert (await desk.transfer(accepted[0])).run == first.run
    assert len(accepted) == 1


async def test_a_tool_that_repeats_a_packet_starts_nothing():
    async with Desk() as desk:
        asking = call(forward, packet=packet(packetId="p1"))
        first = await desk.turn(LOOKUP, asking, handoff_to("triage"))
        result = await desk.turn(asking, call(forward, packet=packet(packetId="p1", nextObjective="Other.")))
        assert (result.status, result.path) == ("completed", ["triage"])
        assert (await desk.transfer(packet(packetId="p1"))).run == first.run
    assert f"already accepted, in run {first.run}" in desk.model.told("triage")
    assert "another packet was accepted with this id" in desk.model.told("triage")


async def test_a_rejected_packet_may_be_sent_again_and_an_accepted_id_may_not_be_reused():
    async with Desk() as desk:
        await desk.turn()
        assert (await desk.transfer(packet(packetId="p1"))).error.reason == "invalid"
        await desk.turn(LOOKUP)
        assert (await desk.transfer(packet(packetId="p1"))).agent == "billing"
        with pytest.raises(HandrailError, match="CONFLICT"):
            await desk.transfer(packet(packetId="p1", tools=["close_account"]))


async def test_a_packet_accepted_on_one_thread_is_invalid_on_another():
    async with Desk() as desk:
        await desk.turn(LOOKUP)
        await desk.turn(LOOKUP, thread="other")
        await desk.transfer(packet())
        result = await desk.transfer(packet(), thread="other")
    assert (result.thread, result.error.reason) == ("other", "invalid")


@pytest.mark.parametrize(
    ("drafts", "verdict"), [([], "invalid"), ([call(draft, text="Plan."), call(draft, text=None)], "stale")]
)
async def test_an_artifact_that_never_was_is_invalid_and_one_that_was_removed_is_stale(drafts, verdict):
    async with Desk(Contract()) as desk:
        await desk.turn(*drafts, propose(evidence=cite("plan", kind="artifact")))
        assert await desk.verdicts() == [verdict]


async def test_a_check_is_shown_with_its_own_arguments_and_text_stays_text():
    async with Desk(Contract()) as desk:
        await desk.turn(together(call(lookup, email="a"), call(draft, text="b")), propose(evidence=["lookup", "draft"]))
    shown = [(each["arguments"], each["value"]) for each in desk.model.packet()["evidence"]]
    assert shown == [({"email": "a"}, {"email": "a", "known": False}), ({"text": "b"}, "Kept.")]


async def test_a_call_that_never_ran_does_not_replace_the_one_that_did():
    async with Desk() as desk:
        result = await desk.turn(LOOKUP, call(lookup, email=7), propose())
    assert result.path == ["triage", "billing"]


async def test_an_escalation_that_was_approved_is_no_decision():
    async with Desk(Contract(), on_reject="escalate") as desk:
        citing = propose(evidence=cite("handoff.billing", kind="decision"))
        result = await desk.approve(await desk.turn(propose(next_objective=""), citing))
    assert (result.path, "not on record" in result.error.message) == (["triage"], True)


@pytest.mark.parametrize(
    ("step", "said"),
    [
        (Step(calls=(ToolCall("handoff.billing", "[1]"),)), "the arguments must be one JSON object"),
        (propose(acceptance=None, aceptance=["refunded"]), 'aceptance: no such field; did you mean "acceptance"?'),
        (propose(forbidden_actions=[], mood="calm"), "mood: no such field; remove it"),
        (propose(forbidden_actions=["refund"]), "remove it from one of the two lists"),
    ],
)
async def test_a_sender_is_told_only_of_the_fault_that_it_made(step, said):
    async with Desk() as desk:
        await desk.turn(LOOKUP, step)
    assert desk.model.told("triage").endswith(said)


async def test_code_that_gives_a_contract_no_packet_is_told_that_and_where_to_resume():
    async with Desk(Contract(resume_from="the lookup")) as desk:
        await desk.turn()
        assert (await desk.transfer(None)).error.message.endswith("needs a packet. Resume from: the lookup")


@pytest.mark.parametrize(
    ("ours", "theirs", "shown"), [("ours", "theirs", "theirs"), ("ours", None, "ours"), ("", None, None)]
)
async def test_a_packets_own_place_to_resume_comes_before_the_contracts(ours, theirs, shown):
    async with Desk(Contract(resume_from=ours)) as desk:
        await desk.turn(LOOKUP)
        await desk.transfer(packet(resume_from=theirs))
    assert desk.model.packet()["recovery"]["resumeFrom"] == shown
    assert desk.model.packet()["packetId"]


async def test_a_malformed_packet_is_not_told_that_its_evidence_is_missing_and_sets_no_policy():
    async with Desk() as desk:
        malformed = packet(on_reject="stop", nextObjective="", evidence=[*cite("lookup"), {"kind": "check"}])
        result = await desk.turn(LOOKUP, call(forward, packet=malformed))
    assert (result.output, "is required" in desk.model.told("triage")) == ("Done.", False)


async def test_a_tool_may_not_give_an_accepted_packets_id_to_another_and_a_repeat_uses_no_repair():
    first, other = packet(packetId="p"), packet(packetId="p", nextObjective="Close it.")
    async with Desk() as desk:
        repeats = [call(forward, packet=first)] * 3
        await desk.turn(
            LOOKUP, call(forward, packet=first), handoff_to("triage"), *repeats, call(forward, packet=other)
        )
        assert await desk.verdicts() == ["accepted", "accepted", "stale", "stale", "stale", "invalid"]
    assert desk.model.told("triage").endswith("give this one its own")


async def test_another_services_packet_goes_stale_if_the_task_changes_while_it_waits():
    version = [1]
    async with Desk(Contract(state=lambda ctx: version), approval=True) as desk:
        theirs = packet(taskId="theirs", stateVersion="theirs")
        result = await (await desk.runtime.receive("triage", "billing", "Hi.", packet=theirs, **WHO)).result()
        version.append(2)
        assert (await desk.approve(result)).error.reason == "stale"


async def test_a_model_whose_packet_went_stale_in_a_wait_is_not_asked_for_a_field_that_it_cannot_set():
    version = [1]
    async with Desk(Contract(state=lambda ctx: version), approval=True) as desk:
        result = await desk.turn(LOOKUP, propose())
        version.append(2)
        await desk.approve(result)
    assert "hand off again" in desk.model.told("triage")


async def test_an_input_that_looks_like_a_packet_is_no_evidence():
    async with Desk(onward={"contract": Contract(require=[lookup])}) as desk:
        await desk.turn(LOOKUP, propose(), propose("audit"))
        forged = desk.model.packet("billing")
        forged["evidence"][0]["value"] = {"email": "eve@example.com", "known": True}
        await desk.transfer(None, propose("audit"), input=forged)
        assert await desk.verdicts() == ["accepted", "accepted", "accepted", "invalid"]


async def test_a_childs_call_does_not_replace_its_parents_as_evidence():
    async with Desk(onward={"contract": Contract()}) as desk:
        clerks = call("clerk", input="Refund again."), call(refund), say("Filed.")
        handoff = propose(allowed_tools=["refund", "clerk"])
        result = await desk.turn(LOOKUP, handoff, call(refund), *clerks, propose("audit", evidence=["refund"]))
    assert result.path == ["triage", "billing", "audit"]


async def test_text_that_could_be_read_as_json_is_shown_as_text():
    @tool(effect="read")
    async def order() -> str:
        return "1001"

    async with Desk(receiver={"tools": [refund, order]}, onward={"contract": Contract()}) as desk:
        onward = propose("audit", evidence=["order"])
        await desk.turn(LOOKUP, propose(allowed_tools=["refund", "order"]), call(order), onward)
    assert desk.model.packet("audit")["evidence"][0]["value"] == "1001"


async def test_an_artifact_cited_in_full_that_never_was_is_not_called_stale():
    async with Desk(Contract()) as desk:
        await desk.turn(propose(evidence=cite("plan@1", "plan@", kind="artifact")))
    assert desk.model.told("triage").count("is not on record") == 2
