"""A packet at the gate: stamped by the runtime, judged against the journal, and written out for its receiver."""

import re
from typing import Any

from msgspec import DecodeError, Raw, json, to_builtins
from msgspec.structs import replace

from handrail.contracts.packet import Packet, Recovery
from handrail.contracts.shape import all_quoted, read_shape
from handrail.contracts.verdict import judge_parts
from handrail.definitions.contract import Contract
from handrail.definitions.graph import Edge
from handrail.definitions.manifest import digest
from handrail.definitions.policy import Principal
from handrail.definitions.shape import json_text
from handrail.engine.evidence import EvidenceBook
from handrail.engine.execution import Execution, Objection
from handrail.engine.rejection import Rejection, strictest
from handrail.errors import suggestion
from handrail.journal.run import Call
from handrail.journal.values import Proposal
from handrail.stores.protocol import Key

_NO_TERMS = Contract()
_PROPOSED = {"next_objective": "nextObjective", "confirmed_state": "confirmedState", "acceptance": "acceptance"}
_FIELDS = frozenset((*_PROPOSED, "evidence", "allowed_tools", "forbidden_actions", "input"))
_decode_fields = json.Decoder(dict[str, Any]).decode
_JSON_PATH = re.compile(r"\$\.(?:authority\.)?|\b(nextObjective|confirmedState|allowedTools|forbiddenActions)\b")


async def state_version(x: Execution, edge: Edge) -> str:
    contract, version = edge.handoff.contract, str(x.thread.facts.version)
    if contract is None or contract.state is None:
        return version
    try:
        return version_with(version, await x.call(f"`state` of {edge}", contract.state, x.context(edge.source)))
    except Objection as objection:
        raise Rejection("stale", [str(objection)]) from None
    except ValueError:
        raise Rejection("stale", [f"`state` of {edge} returned a value that JSON cannot hold"]) from None


def version_with(version: str, application_state: Any) -> str:
    return f"{version}-{digest(json.decode(json_text(application_state)))[:12]}"


async def judge(
    x: Execution, edge: Edge, call: Call, proposal: Proposal, stamp: str, current: str, input_value: Any
) -> tuple[Packet, str]:
    """The accepted packet, and the JSON that the receiver is shown. Raises `Rejection`.

    `stamp` is the state version when the transfer was asked for, and `current` the one now, after any wait.
    """
    contract, book = edge.handoff.contract or _NO_TERMS, EvidenceBook(x)
    usable = _usable_tools(x, edge, contract)
    if proposal.fields is None and proposal.packet is None:
        raise Rejection("invalid", ["this edge has a contract, so the transfer needs a packet"])
    given = proposal.packet if proposal.fields is None else _stamped(x, edge, call, proposal.fields, stamp, usable)
    read, faults = read_shape(given, decoded=proposal.fields is not None)
    if read is None:
        raise Rejection("invalid", faults)
    if not (faults or proposal.fields or _began_the_run(x, call)):
        await _refuse_a_repeat(x, read, edge)
    if proposal.claimed:
        verdict = judge_parts(read, faults, read.task_id, usable, None, None)
    else:
        verdict = judge_parts(read, faults, x.thread.id, usable, current, book.freshness)
    reason, problems = verdict.reason, verdict.problems
    if contract.require and read.confirmed_state != "blocked":
        cited = [item for item in read.evidence or () if item and item.reference] if faults else read.evidence
        if unmet := await book.unmet(contract.checks, cited, proposal.claimed):
            reason, problems = "invalid", problems + unmet
    if stamp != current and (read.state_version is None or proposal.claimed):
        changed = f'$.stateVersion: the task changed during the wait; its version is now "{current}"'
        reason, problems = reason or "stale", [*problems, changed]
    if reason:
        problems = problems if proposal.fields is None else _in_the_models_words(problems, contract, book)
        raise Rejection(reason, problems, recovery=None if faults else read.recovery)
    packet: Packet = read if proposal.fields is not None else _under_the_edges_terms(read, edge, contract, stamp)
    shown = to_builtins(packet)
    shown["evidence"] = [book.shown(item) for item in packet.evidence]
    if input_value is not None:
        shown["input"] = Raw(json_text(input_value))
    return packet, json.encode(shown).decode()


def remember(x: Execution, call: Call, packet: Packet, target: str) -> None:
    """Marks an admitted packet as accepted, in the commit that holds its transfer."""
    if not _began_the_run(x, call):
        x.writer.next.keys = (*x.writer.next.keys, key_of(x.thread.principal, packet, target, x.run.id))


def _began_the_run(x: Execution, call: Call) -> bool:
    """Such a packet was looked up, and marked, before its turn began."""
    return call.proposal is not None and x.run.started is not None and call.proposal is x.run.started.proposal


async def _refuse_a_repeat(x: Execution, packet: Packet, edge: Edge) -> None:
    await x.writer.flush()
    key = key_of(x.thread.principal, packet, edge.target.name, x.run.id)
    if packet.task_id == x.thread.id and (used := await x.writer.store.key(key.hash)):
        if used.digest != key.digest:
            raise Rejection("invalid", ["$.packetId: another packet was accepted with this id; give this one its own"])
        repeat = f"this packet was already accepted, in run {used.run}; nothing was started again"
        raise Rejection("stale", [repeat], policy="repair", counted=False)


def _usable_tools(x: Execution, edge: Edge, contract: Contract) -> list[str]:
    usable = x.deployment.usable_tools(x.offer_for(x.thread.standing_after(edge.target.name, None)).authority)
    return usable if contract.allowed_tools is None else [name for name in usable if name in contract.allowed_tools]


def _under_the_edges_terms(packet: Packet, edge: Edge, contract: Contract, stamp: str) -> Packet:
    asked = packet.recovery
    resume_from = asked.resume_from or contract.resume_from or None
    recovery = Recovery(strictest(asked.on_reject, edge.handoff.on_reject), resume_from)
    return replace(packet, state_version=packet.state_version or stamp, packet_id=packet_id(packet), recovery=recovery)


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


def _stamped(x: Execution, edge: Edge, call: Call, fields: str, version: str, usable: list[str]) -> dict[str, Any]:
    """A model's fields as a packet, with all that the model has no say in."""
    try:
        proposed = _decode_fields(fields)
    except DecodeError, RecursionError:
        raise Rejection("invalid", ["the arguments must be one JSON object"]) from None
    contract = edge.handoff.contract
    assert contract is not None
    if not proposed.keys() <= _FIELDS:
        unknown = [name[:60] for name in proposed if name not in _FIELDS][:20]
        absent = _FIELDS.difference(proposed, ("input",))
        raise Rejection(
            "invalid", [f"{name}: no such field{suggestion(name, absent) or '; remove it'}" for name in unknown]
        )
    authority = {"forbiddenActions": proposed.get("forbidden_actions") or []}
    if contract.allowed_tools is not None or not (usable or proposed.get("allowed_tools")):
        authority["allowedTools"] = usable
    elif "allowed_tools" in proposed:
        authority["allowedTools"] = proposed["allowed_tools"]
    packet = {theirs: proposed[ours] for ours, theirs in _PROPOSED.items() if ours in proposed}
    if isinstance(evidence := proposed.get("evidence", []), list):
        evidence = [{"kind": "check", "reference": item} if isinstance(item, str) else item for item in evidence]
    return packet | {
        "version": 1,
        "taskId": x.thread.id,
        "evidence": evidence,
        "authority": authority,
        "recovery": {"onReject": edge.handoff.on_reject, "resumeFrom": (contract.resume_from or "").strip() or None},
        "stateVersion": version,
        "packetId": f"{x.run.id}-{call.call.id}",
    }


def _in_the_models_words(problems: list[str], contract: Contract, book: EvidenceBook) -> list[str]:
    """A model wrote flat snake_case arguments, not the packet's JSON, and can mend only those."""
    reworded = []
    for problem in problems:
        if problem.startswith("$.stateVersion"):
            problem = problem.replace("send it with the current version,", "hand off again; the current version is")
        elif contract.allowed_tools is not None:
            problem = problem.replace("remove it from one of the two lists", "remove it from forbiddenActions")
        reworded.append(_JSON_PATH.sub(lambda found: re.sub("[A-Z]", r"_\g<0>", found[1] or "").lower(), problem))
    if any(problem.startswith("$.evidence[") for problem in problems) and (checks := book.checks()):
        reworded.append(f"the checks that you can cite are {all_quoted(checks)}")
    return reworded
