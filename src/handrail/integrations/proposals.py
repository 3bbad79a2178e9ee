"""What the adapters for other frameworks share: the part of a packet that a model proposes, and what it permits."""

from collections.abc import Collection
from typing import Any

from handrail.contracts.packet import Packet, packet_schema
from handrail.contracts.shape import parse_json
from handrail.contracts.verdict import KnownEvidence, Verdict, accept

_PROPOSED = ("nextObjective", "confirmedState", "evidence", "authority", "acceptance")


def proposal_schema(tools: Collection[str], *, versioned: bool) -> dict[str, Any]:
    """The arguments of a handoff tool, in the subset of JSON Schema that providers take."""
    schema = packet_schema()

    def inline(node: dict[str, Any]) -> dict[str, Any]:
        if "$ref" in node:
            return inline(schema["$defs"][node["$ref"].rpartition("/")[2]])
        if "properties" in node:
            return _object({name: inline(part) for name, part in node["properties"].items()})
        if "items" in node:
            return {"type": "array", "items": inline(node["items"])}
        return {"type": "string", "enum": node["enum"]} if "enum" in node else {"type": "string"}

    proposal = inline(_object({name: schema["properties"][name] for name in _PROPOSED + ("stateVersion",) * versioned}))
    if tools:
        proposal["properties"]["authority"]["properties"]["allowedTools"]["items"]["enum"] = sorted(tools)
    return proposal


def describe_handoff(target: str) -> str:
    return (
        f"Hand the task to {target}. Say what it should do next, cite your evidence, allow only the tools "
        "that it needs, and list at least one thing that will be true when it is done."
    )


def judge(
    proposal: object,
    *,
    task_id: str,
    allowed_tools: Collection[str],
    state_version: str | None,
    evidence: KnownEvidence | None,
) -> Verdict:
    """Completes a model's proposal with the fields that are the application's to state, and judges the packet."""
    if isinstance(proposal, str):
        proposal, problems = parse_json(proposal)
        if problems:
            return Verdict(None, "invalid", problems)
    if isinstance(proposal, dict):
        proposal = {"version": 1, "taskId": task_id, **proposal, "recovery": {"onReject": "repair", "resumeFrom": None}}
        if state_version is not None and proposal.get("stateVersion") is None:
            proposal["stateVersion"] = "not given"  # Leaving it out must not get round the check.
    return accept(
        proposal, task_id=task_id, allowed_tools=allowed_tools, state_version=state_version, evidence=evidence
    )


def repair_message(verdict: Verdict) -> str:
    return "\n- ".join([f"The handoff was rejected as {verdict.reason}. Mend these and call again:", *verdict.problems])


def permitted_tools(packet: Packet | None) -> Collection[str]:
    """The names of the tools that a receiver may use under a packet.

    Other frameworks do not say which tools write, so a packet that rules out an effect, or is not ready, permits none.
    """
    if packet is None or packet.confirmed_state != "ready":
        return ()
    if not {"effect:read", "effect:write"}.isdisjoint(packet.authority.forbidden_actions):
        return ()
    return packet.authority.allowed_tools


def _object(properties: dict[str, Any]) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}
