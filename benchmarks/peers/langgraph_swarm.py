"""langgraph-swarm over langchain's create_agent.

Variant is a comma-separated set of: `sync` | `exit` (durability; the default is async),
`stateless` (no checkpoints inside an agent), `delta` (beta DeltaChannel), `postgres` (reads PEERS_PG_URL).
"""

import os
from contextlib import asynccontextmanager
from typing import Annotated

from langchain.agents import create_agent
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, HumanMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_core.tools import tool
from langgraph_swarm import SwarmState, create_handoff_tool, create_swarm

from benchmarks.peers import workload as c


class Fake(BaseChatModel):
    agent: str

    @property
    def _llm_type(self):
        return "fake"

    def bind_tools(self, tools, **kwargs):
        return self

    def _generate(self, *args, **kwargs):
        raise NotImplementedError

    async def _agenerate(self, messages, stop=None, run_manager=None, **kwargs):
        name, args = await c.decide(self.agent, messages[-1].content)
        if name == "final":
            message = AIMessage(c.FINAL)
        else:
            name = "transfer_to_billing" if name == "handoff" else name
            message = AIMessage("", tool_calls=[{"name": name, "args": args, "id": c.new_id()}])
        return ChatResult(generations=[ChatGeneration(message=message)])


def swarm_state(options):
    if "delta" not in options:
        return SwarmState
    from langgraph.channels import DeltaChannel
    from langgraph.graph.message import _messages_delta_reducer

    class DeltaState(SwarmState):
        messages: Annotated[list, DeltaChannel(_messages_delta_reducer)]

    return DeltaState


class Peer:
    def __init__(self, saver, options):
        inner = False if "stateless" in options else None
        tools = {
            "triage": [tool(c.lookup_customer), create_handoff_tool(agent_name="billing")],
            "billing": [tool(c.refund)],
        }
        agents = [
            create_agent(Fake(agent=name), tools[name], system_prompt=prompt, name=name, checkpointer=inner)
            for name, prompt in (("triage", "Route."), ("billing", "Refund."))
        ]
        swarm = create_swarm(agents, default_active_agent="triage", state_schema=swarm_state(options))
        self.app = swarm.compile(saver)
        self.durability = next((d for d in ("sync", "exit") if saver and d in options), None)

    async def invoke(self, thread, state):
        state = await self.app.ainvoke(state, {"configurable": {"thread_id": thread}}, durability=self.durability)
        return state["messages"][-1].content

    async def turn(self, thread, text):
        message = HumanMessage(text, id=c.new_id())
        return await self.invoke(thread, {"messages": [message], "active_agent": "triage"})


@asynccontextmanager
async def open_peer(directory, variant):
    options = variant.split(",")
    if not directory:
        yield Peer(None, options)
    elif "postgres" in options:
        from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver
        from psycopg.rows import dict_row
        from psycopg_pool import AsyncConnectionPool

        kwargs = {"autocommit": True, "prepare_threshold": 0, "row_factory": dict_row}
        async with AsyncConnectionPool(os.environ["PEERS_PG_URL"], min_size=10, kwargs=kwargs, open=False) as pool:
            saver = AsyncPostgresSaver(pool)
            await saver.setup()
            yield Peer(saver, options)
    else:
        from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver

        async with AsyncSqliteSaver.from_conn_string(f"{directory}/s.db") as saver:
            yield Peer(saver, options)
