"""Everything that the runtime itself says to a model. Nothing here varies within a stint, so prompt caches hold."""

from collections.abc import Sequence
from typing import Any

from handrail.definitions.agent import Child
from handrail.definitions.contract import Contract
from handrail.definitions.graph import FINISH_STAGE_TOOL, HANDOFF_TOOL, Edge, Node
from handrail.definitions.model import ToolSpec
from handrail.definitions.shape import Shape
from handrail.definitions.tool import Tool

EMPTY_REPLY = "Your reply was empty. Answer the user, or call a tool."
MUST_HAND_OFF = "You may not answer this yourself. Hand the conversation to one of the agents listed."

FINISH_STAGE = ToolSpec(
    FINISH_STAGE_TOOL,
    "Call this when the objective that you were handed is met, to have its acceptance checks run."
    ' If it cannot be met, give the status "blocked".',
    {"type": "object", "properties": {"status": {"type": "string", "enum": ["done", "blocked"]}}},
)


def guidance(node: Node, was_handed: bool, edges: Sequence[Edge]) -> str:
    """What follows an agent's own instructions."""
    parts = []
    if was_handed:
        parts.append(f"You are {node.name}. This conversation is now yours: work on the user's request yourself.")
    if shared := [edge for edge in edges if edge.tool_name == HANDOFF_TOOL]:
        lines = "\n".join(f"- {edge.target.name}: {_description(edge)}".rstrip(": ") for edge in shared)
        parts.append(
            f"If the request is for one of these agents, call the {HANDOFF_TOOL} function with its name:\n{lines}"
        )
    for edge in edges:
        if edge.handoff.contract and (checks := edge.handoff.contract.checks):
            names = ", ".join(check.name for check in checks)
            parts.append(f"First call {names}. Only when you have the result, call {edge.tool_name}.")
    return "\n\n".join(parts)


def acknowledgement(target: str) -> str:
    """Small models echo a sentence here, or announce it, but act on data. Later agents read it too, so no "you"."""
    return f'{{"holder": "{target}", "next": "work on the user\'s request"}}'


def announcement(source: str, target: str) -> str:
    return f"{source} handed this conversation to you, {target}. Deal with the user's request."


def tool_spec(tool: Tool) -> ToolSpec:
    return ToolSpec(tool.name, tool.description, tool.arguments.schema)


def child_spec(child: Child, node: Node) -> ToolSpec:
    description = child.agent.description or f"Asks {child.name} to do a task, and returns its answer."
    return ToolSpec(child.name, description, _as_arguments(node.input))


def handoff_spec(edges: Sequence[Edge]) -> ToolSpec:
    agent = {"type": "string", "enum": [edge.target.name for edge in edges]}
    return ToolSpec(HANDOFF_TOOL, "Hands the conversation to another agent.", _record({"agent": agent}))


def edge_spec(edge: Edge, receiver_tools: Sequence[str]) -> ToolSpec:
    description = f"Hands the conversation to {edge.target.name}. {_description(edge)}".strip()
    contract, shape = edge.handoff.contract, edge.target.input
    if contract is None:
        return ToolSpec(edge.tool_name, description, _as_arguments(shape))
    schema = _record(_packet_fields(contract, receiver_tools), shape)
    schema["required"].remove("forbidden_actions")
    return ToolSpec(edge.tool_name, description, schema)


def _description(edge: Edge) -> str:
    return edge.target.agent.description if edge.handoff.description is None else edge.handoff.description


def _packet_fields(contract: Contract, receiver_tools: Sequence[str]) -> dict[str, Any]:
    citation = {
        "kind": {"type": "string", "enum": ["check", "artifact", "decision"]},
        "reference": {"type": "string", "description": "For a check, the name of a tool that you called."},
    }
    fields: dict[str, Any] = {
        "next_objective": {"type": "string", "description": "What the receiver must do."},
        "confirmed_state": {
            "type": "string",
            "enum": ["ready", "blocked", "needs-review"],
            "description": '"ready", unless the receiver must not act yet.',
        },
        "evidence": {"type": "array", "minItems": 1, "items": _record(citation)},
        "allowed_tools": _list_of(receiver_tools, "The tools that the receiver needs."),
        "forbidden_actions": _list_of((), "Tools that nobody may use from here on. Usually empty."),
        "acceptance": _list_of(list(contract.accept or ()), "What must be true when it is done.") | {"minItems": 1},
    }
    if contract.checks:
        # The example makes a small model less likely to make a reference up.
        required = [{"kind": "check", "reference": check.name} for check in contract.checks]
        fields["evidence"]["examples"] = [required]
    if contract.allowed_tools is not None or not receiver_tools:
        del fields["allowed_tools"]
    return fields


def _list_of(choices: Sequence[str], description: str) -> dict[str, Any]:
    items = {"type": "string", "enum": list(choices)} if choices else {"type": "string"}
    return {"type": "array", "items": items, "description": description}


def _as_arguments(shape: Shape | None) -> dict[str, Any]:
    if shape is None:
        return _record({"input": {"type": "string", "description": "The task, with all that it needs to know."}})
    return shape.schema if shape.is_record else _record({}, shape)


def _record(fields: dict[str, Any], input_shape: Shape | None = None) -> dict[str, Any]:
    shared = {}
    if input_shape:
        schema = dict(input_shape.schema)
        shared = {"$defs": schema.pop("$defs")} if "$defs" in schema else {}
        fields = {**fields, "input": schema}
    return {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False, **shared}
