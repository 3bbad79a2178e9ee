"""A packet at the gate: stamped by the runtime, judged against the journal, and written out for its receiver."""

import re
from typing import Any

from msgspec import DecodeError, json
from msgspec.structs import replace

from handrail.contracts.packet import Packet, Recovery
from handrail.contracts.verdict import accept, read_packet
from handrail.definitions.contract import Contract
from handrail.definitions.graph import Edge
from handrail.definitions.manifest import digest
from handrail.definitions.policy import Principal
from handrail.definitions.shape import json_text
from handrail.engine.evidence import EvidenceBook
from handrail.engine.execution import Execution, Objection
from handrail.engine.rejection import Rejection, strictest
from handrail.journal.run import Call
from handrail.journal.values import Proposal
from handrail.stores.protocol import Key

_NO_TERMS = Contract()
_PROPOSED = {"next_objective": "nextObjective", "confirmed_state": "confirmedState", "acceptance": "acceptance"}
_JSON_PATH = re.compile(r"\$\.(?:authority\.)?|\b(nextObjective|confirmedState|allowedTools|forbiddenActions)\b")


async def state_version(x: Execution, edge: Edge) -> str:
    contract, version = edge.handoff.contract, str(x.thread.facts.version)
    if contract is None or contract.state is None:
        return version
    try:
        state = await x.call(f"`state` of {edge}", contract.state, x.context(edge.source))
    except Objection as objection:
        raise Rejection("stale", [str(objection)]) from None
    return version_with(version, state)


def version_with(version: str, application_state: Any) -> str:
    return f"{version}-{digest(json.decode(json_text(application_state)))[:12]}"


async def judge(
    x: Execution, edge: Edge, call: Call, proposal: Proposal, stamp: str, current: str, input_value: Any
) -> tuple[Packet, str]:
    """The accepted packet, and the JSON that the receiver is shown. Raises `Rejection`."""
    contract, thread = edge.handoff.contract or _NO_TERMS, x.thread
    usable = x.deployment.usable_tools(x.offer_for(thread.standing_after(edge.target.name, None)).authority)
    if (fixed := contract.tool_names) is not None:
        usable = [name for name in usable if name in fixed]
    given: Any = proposal.packet
    if proposal.fields is not None:
        choice = None if fixed is None and usable else usable
        given = _stamped(x, edge, call, proposal.fields, stamp, choice)
    elif given is None:
        raise Rejection("invalid", ["this edge has a contract, so the transfer needs a packet"])
    book = EvidenceBook(thread, edge.source)
    if proposal.claimed:
        claimed = read_packet(given).packet
        verdict = accept(given, task_id=claimed.task_id if claimed else "", allowed_tools=usable)
    else:
        verdict = accept(given, task_id=thread.id, allowed_tools=usable, state_version=current, evidence=book.standing)
    packet = verdict.packet or read_packet(given).packet
    reason, problems = verdict.reason, list(verdict.problems)
    if packet and packet.confirmed_state != "blocked" and (unmet := await book.unmet(x, contract.checks, packet)):
        reason, problems = "invalid", problems + unmet
    if packet and packet.state_version is None and stamp != current:
        reason = reason or "stale"
        problems.append(f'$.stateVersion: the task changed during the wait; its version is now "{current}"')
    if reason or packet is None:
        problems = [_in_the_models_words(problem) for problem in problems] if proposal.fields else problems
        raise Rejection(reason or "invalid", problems, at_least=packet.recovery.on_reject if packet else "repair")
    if proposal.fields is None:
        recovery = Recovery(strictest(packet.recovery.on_reject, edge.handoff.on_reject), packet.recovery.resume_from)
        version = packet.state_version or stamp
        packet = replace(packet, state_version=version, packet_id=packet_id(packet), recovery=recovery)
    shown = packet.to_dict() | {"evidence": [book.shown(item) for item in packet.evidence]}
    return packet, json_text(shown if input_value is None else shown | {"input": input_value})


def packet_id(packet: Packet) -> str:
    return packet.packet_id or digest(packet)


def key_of(principal: Principal, packet: Packet, target: str, run: str) -> Key:
    """The key under which a packet is remembered once accepted. What the runtime stamps is no part of its content."""
    content = (
        target,
        packet.next_objective,
        packet.confirmed_state,
        packet.evidence,
        packet.authority,
        packet.acceptance,
    )
    return Key(digest((principal, "packet", packet.task_id, packet_id(packet))), digest(content), run)


def _stamped(
    x: Execution, edge: Edge, call: Call, fields: str, version: str, tools: list[str] | None
) -> dict[str, Any]:
    try:
        proposed = json.decode(fields, type=dict[str, Any])
    except (DecodeError, RecursionError):
        raise Rejection("invalid", ["the arguments must be one JSON object"]) from None
    assert edge.handoff.contract is not None
    authority = {"forbiddenActions": proposed.pop("forbidden_actions", None) or []}
    if tools is not None or "allowed_tools" in proposed:
        chosen = proposed.pop("allowed_tools", None)
        authority["allowedTools"] = chosen if tools is None else tools
    packet = {theirs: proposed.pop(ours) for ours, theirs in _PROPOSED.items() if ours in proposed}
    if isinstance(evidence := proposed.pop("evidence", []), list):
        evidence = [{"kind": "check", "reference": item} if isinstance(item, str) else item for item in evidence]
    if unknown := [name[:60] for name in proposed if name != "input"]:
        raise Rejection("invalid", [f"{name}: no such field; remove it" for name in unknown[:20]])
    return packet | {
        "version": 1,
        "taskId": x.thread.id,
        "evidence": evidence,
        "authority": authority,
        "recovery": {"onReject": edge.handoff.on_reject, "resumeFrom": edge.handoff.contract.resume_from},
        "stateVersion": version,
        "packetId": f"{x.run.id}-{call.call.id}",
    }


def _in_the_models_words(problem: str) -> str:
    """A model wrote flat snake_case arguments, not the packet's JSON."""
    if problem.startswith("$.stateVersion"):
        problem = problem.replace("send it with the current version,", "hand off again; the current version is")
    return _JSON_PATH.sub(lambda found: re.sub("[A-Z]", r"_\g<0>", found[1] or "").lower(), problem)
