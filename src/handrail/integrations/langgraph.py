"""A contract on a handoff in LangGraph, between agents that are each a subgraph."""

from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from operator import or_
from typing import Annotated, Any

from handrail.contracts.packet import Packet
from handrail.contracts.verdict import KnownEvidence, Verdict, read_packet
from handrail.errors import invalid_config, needs_extra, suggestion
from handrail.integrations.proposals import describe_handoff, judge, permitted_tools, proposal_schema, repair_message

with needs_extra("langgraph", "A contract in LangGraph"):
    from langchain_core.messages import AIMessage, ToolMessage
    from langchain_core.tools import BaseTool, StructuredTool
    from langgraph.graph import MessagesState
    from langgraph.prebuilt import ToolNode, ToolRuntime
    from langgraph.prebuilt.tool_node import ToolCallRequest
    from langgraph.types import Command

__all__ = ["ContractState", "Receiver"]

State = Mapping[str, Any]


class ContractState(MessagesState):
    """The state of the parent graph and of each agent. It holds the packet that each receiver last accepted."""

    handrail_packets: Annotated[dict[str, dict[str, Any]], or_]


class Receiver:
    """The agent at the node `name`, which holds only those of `tools` that its packet allows: with no packet, none."""

    def __init__(self, name: str, tools: Sequence[BaseTool]) -> None:
        self.name = name
        self._tools = {tool.name: tool for tool in tools}

    def packet(self, state: State) -> Packet | None:
        """The packet that this agent last accepted in the thread."""
        return read_packet(state.get("handrail_packets", {}).get(self.name)).packet

    def tools(self, state: State) -> list[BaseTool]:
        """The tools to bind to this agent's model."""
        permitted = permitted_tools(self.packet(state))
        return [tool for name, tool in self._tools.items() if name in permitted]

    def tool_node(self, *handoffs: BaseTool, **options: Any) -> ToolNode:
        """A `ToolNode` that refuses what the packet does not allow. `handoffs` are the agent's own ways onward."""

        def refusal(request: ToolCallRequest) -> ToolMessage | None:
            name = request.tool_call["name"]
            if any(tool.name == name for tool in (*self.tools(request.state), *handoffs)):
                return None
            text = f"{self.name} may not use this tool under its packet. Nothing was run."
            return ToolMessage(text, name=name, tool_call_id=request.tool_call["id"], status="error")

        def guard(request: ToolCallRequest, execute: Callable[[ToolCallRequest], Any]) -> Any:
            return refusal(request) or execute(request)

        async def guard_async(request: ToolCallRequest, execute: Callable[[ToolCallRequest], Awaitable[Any]]) -> Any:
            return refusal(request) or await execute(request)

        tools = [*self._tools.values(), *handoffs]
        return ToolNode(tools, wrap_tool_call=guard, awrap_tool_call=guard_async, **options)

    def handoff(
        self,
        *,
        allowed_tools: Collection[str] | None = None,
        state_version: Callable[[State], str] | None = None,
        evidence: Callable[[State], KnownEvidence] | None = None,
        description: str = "",
    ) -> BaseTool:
        """The sender's tool, `transfer_to_<name>`. A rejected sender is told what to mend, and keeps the conversation.

        `allowed_tools` is the most that a packet may allow: by default, all of this agent's tools.
        """
        allowed = list(self._tools if allowed_tools is None else allowed_tools)
        for name in allowed:
            if name not in self._tools:
                raise invalid_config(f'handoff to {self.name}: it has no tool "{name}"{suggestion(name, self._tools)}')
        tool_name = f"transfer_to_{self.name}"

        def transfer(runtime: ToolRuntime[Any, Any], **proposal: Any) -> ToolMessage | Command[Any]:
            state = runtime.state
            verdict = judge(
                proposal,
                task_id=str(runtime.config.get("configurable", {}).get("thread_id") or "local"),
                allowed_tools=allowed,
                state_version=state_version(state) if state_version else None,
                evidence=evidence(state) if evidence else None,
            )
            # Leaving the subgraph would drop the answers to any other calls.
            if len(next(m for m in reversed(state["messages"]) if isinstance(m, AIMessage)).tool_calls) > 1:
                verdict = Verdict(
                    None, "invalid", ["$: a handoff must be the only call in its response", *verdict.problems]
                )
            answer = {"name": tool_name, "tool_call_id": runtime.tool_call_id}
            if verdict.packet is None:
                return ToolMessage(repair_message(verdict), status="error", **answer)
            update = {
                "messages": [*state["messages"], ToolMessage(f"Accepted. {self.name} now holds the task.", **answer)],
                "handrail_packets": {self.name: verdict.packet.to_dict()},
            }
            return Command(goto=self.name, graph=Command.PARENT, update=update)

        return StructuredTool(
            name=tool_name,
            description=f"{describe_handoff(self.name)} {description}",
            args_schema=proposal_schema(allowed, versioned=state_version is not None),
            func=transfer,
        )
