"""A contract on a handoff in the OpenAI Agents SDK."""

import inspect
from collections.abc import Awaitable, Callable, Collection, Mapping, MutableMapping
from typing import Any

from handrail.contracts.packet import Packet
from handrail.contracts.verdict import KnownEvidence, read_packet
from handrail.errors import HandrailError, invalid_config, needs_extra, suggestion
from handrail.integrations.proposals import describe_handoff, judge, permitted_tools, proposal_schema, repair_message

with needs_extra("openai-agents", "A contract in the OpenAI Agents SDK"):
    from agents import Agent, Handoff, RunContextWrapper, Tool, handoff

__all__ = ["contract_handoff"]

type FromContext[T] = Callable[[RunContextWrapper[Any]], T | Awaitable[T]]
_PACKETS = "handrail_packets"


class _Rejected(HandrailError):
    """The one failure of a handoff that the model is told of."""


def contract_handoff(
    agent: Agent[Any],
    *,
    allowed_tools: Collection[str] | None = None,
    task_id: str | FromContext[str] = "local",
    state_version: FromContext[str] | None = None,
    evidence: FromContext[KnownEvidence] | None = None,
    **options: Any,
) -> Handoff[Any, Agent[Any]]:
    """A handoff to `agent` that needs an acceptable packet, and leaves it only the tools that the packet allows.

    A rejected sender is told what to mend, and keeps the conversation. `allowed_tools` is the most that a packet
    may allow: by default, all of the agent's tools. `options` go to the SDK's `handoff`, such as `input_filter`.
    """
    if taken := options.keys() & {"on_handoff", "input_type", "failure_error_function"}:
        raise invalid_config(f"handoff to {agent.name}: a contract takes the place of {min(taken)}; remove it")
    names = [_name(tool) for tool in agent.tools]
    # An MCP server's tools are known only once a run asks for them.
    for name in () if agent.mcp_servers else allowed_tools or ():
        if name not in names:
            raise invalid_config(f'handoff to {agent.name}: it has no tool "{name}"{suggestion(name, names)}')
    choices = allowed_tools if allowed_tools is not None else () if agent.mcp_servers else names
    receiver = _narrowed(agent, task_id)

    async def admit(ctx: RunContextWrapper[Any], arguments: str) -> Agent[Any]:
        held = [_name(tool) for tool in await agent.get_all_tools(ctx)]
        verdict = judge(
            arguments,
            task_id=await _value(task_id, ctx),
            allowed_tools=[name for name in held if allowed_tools is None or name in allowed_tools],
            state_version=await _value(state_version, ctx),
            evidence=await _value(evidence, ctx),
        )
        if verdict.packet is None:
            raise _Rejected("HANDOFF_REJECTED", repair_message(verdict), verdict.reason)
        _remember(ctx, agent.name, verdict.packet)
        return receiver

    options.setdefault("tool_description_override", f"{describe_handoff(agent.name)} {agent.handoff_description or ''}")
    edge = handoff(receiver, failure_error_function=_tell_sender, **options)
    # Set in place: a copy would lose the edge's link to its agent, which restoring a saved run needs.
    edge.input_json_schema = proposal_schema(choices, versioned=state_version is not None)
    edge.on_invoke_handoff = admit
    return edge


def _narrowed(agent: Agent[Any], task_id: str | FromContext[str]) -> Agent[Any]:
    """A copy of the agent whose tools, in each run, are those that the run's packet permits.

    There is one copy for each edge, not for each transfer: the SDK restores a saved run by looking its agent up in
    the graph, and would find the unnarrowed one. The SDK both offers and runs only what `get_all_tools` returns.
    """

    async def get_all_tools(self: Agent[Any], run_context: RunContextWrapper[Any]) -> list[Tool]:
        packet = _recall(run_context, agent.name)
        # Conversations that share a context would otherwise lend each other their packets.
        permitted = permitted_tools(packet) if packet and packet.task_id == await _value(task_id, run_context) else ()
        return [tool for tool in await type(agent).get_all_tools(self, run_context) if _name(tool) in permitted]

    receiver = agent.clone()
    # A subclass, so that a clone of the receiver is narrowed too.
    receiver.__class__ = type(f"Narrowed{type(agent).__name__}", (type(agent),), {"get_all_tools": get_all_tools})
    return receiver


def _remember(ctx: RunContextWrapper[Any], receiver: str, packet: Packet) -> None:
    # The wrapper is this run's alone. The application's context is what outlives the run, but runs may share one.
    vars(ctx).setdefault(_PACKETS, {})[receiver] = packet
    if isinstance(ctx.context, MutableMapping):
        ctx.context.setdefault(_PACKETS, {})[receiver] = packet.to_dict()
    elif hasattr(ctx.context, _PACKETS):
        getattr(ctx.context, _PACKETS)[receiver] = packet.to_dict()


def _recall(ctx: RunContextWrapper[Any], receiver: str) -> Packet | None:
    of_run: dict[str, Packet | None] = vars(ctx).setdefault(_PACKETS, {})
    if receiver not in of_run:
        kept = ctx.context.get(_PACKETS, {}) if isinstance(ctx.context, Mapping) else getattr(ctx.context, _PACKETS, {})
        of_run[receiver] = read_packet(kept.get(receiver)).packet
    return of_run[receiver]


def _tell_sender(_: RunContextWrapper[Any], error: Exception) -> str:
    if isinstance(error, _Rejected):
        return error.message
    raise error


def _name(tool: Tool) -> str:
    return getattr(tool, "qualified_name", tool.name)


async def _value(source: Any, ctx: RunContextWrapper[Any]) -> Any:
    value = source(ctx) if callable(source) else source
    return await value if inspect.isawaitable(value) else value
