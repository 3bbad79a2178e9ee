"""AutoGen Swarm. It has no store: save_state() goes to a SQLite table at the end of each turn.

A team holds one conversation, so idle teams are reset and reused.
"""

import json
from contextlib import asynccontextmanager

from autogen_agentchat.agents import AssistantAgent
from autogen_agentchat.conditions import TextMessageTermination
from autogen_agentchat.messages import HandoffMessage
from autogen_agentchat.teams import Swarm
from autogen_core import FunctionCall
from autogen_core.models import ChatCompletionClient, CreateResult, FunctionExecutionResultMessage, RequestUsage
from autogen_core.tools import FunctionTool

from benchmarks.peers import workload as c
from benchmarks.peers.state_store import Store

USAGE = RequestUsage(0, 0)
LOOKUP, REFUND = (FunctionTool(f, f.__doc__) for f in (c.lookup_customer, c.refund))


class Fake(ChatCompletionClient):
    model_info = capabilities = dict(  # noqa: C408, RUF012
        vision=False, function_calling=True, json_output=False, family="unknown", structured_output=False
    )
    create_stream = close = actual_usage = total_usage = count_tokens = remaining_tokens = None

    def __init__(self, agent):
        self.agent = agent

    async def create(self, messages, **kwargs):
        last = messages[-1]
        result = last.content[0].content if isinstance(last, FunctionExecutionResultMessage) else None
        name, args = await c.decide(self.agent, result)
        if name == "final":
            return CreateResult(finish_reason="stop", content=c.FINAL, usage=USAGE, cached=False)
        call = FunctionCall(c.new_id(), json.dumps(args), "transfer_to_billing" if name == "handoff" else name)
        return CreateResult(finish_reason="function_calls", content=[call], usage=USAGE, cached=False)


def build():
    triage = AssistantAgent(
        "triage", Fake("triage"), tools=[LOOKUP], handoffs=["billing"], system_message="Route.", max_tool_iterations=5
    )
    billing = AssistantAgent(
        "billing", Fake("billing"), tools=[REFUND], system_message="Refund.", max_tool_iterations=5
    )
    return Swarm([triage, billing], termination_condition=TextMessageTermination("billing"))


class Peer:
    def __init__(self, directory, variant):
        self.store, self.idle = directory and Store(directory), []

    async def turn(self, thread, text):
        team = self.idle.pop() if self.idle else build()
        if self.store and (state := await self.store.load(thread)):
            await team.load_state(json.loads(state))
        result = await team.run(task=HandoffMessage(source="user", target="triage", content=text))
        if self.store:
            await self.store.save(thread, json.dumps(await team.save_state(), default=str))
        await team.reset()
        self.idle.append(team)
        return result.messages[-1].content


@asynccontextmanager
async def open_peer(directory, variant):
    yield Peer(directory, variant)
