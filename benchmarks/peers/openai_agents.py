"""OpenAI Agents SDK with SQLiteSession.

The variant `clone` gives each run its own Agent objects, because the
runner's tool-conflict check scans every concurrent run that shares an Agent.
"""

import json
from contextlib import asynccontextmanager

from agents import (
    Agent,
    Model,
    ModelResponse,
    RunConfig,
    Runner,
    SQLiteSession,
    Usage,
    function_tool,
    handoff,
    set_tracing_disabled,
)
from openai.types.responses import ResponseFunctionToolCall, ResponseOutputMessage, ResponseOutputText

from benchmarks.peers import workload as c

set_tracing_disabled(True)
TEXT = [ResponseOutputText(type="output_text", text=c.FINAL, annotations=[])]
USAGE = Usage()


class Fake(Model):
    def __init__(self, agent):
        self.agent = agent

    async def get_response(self, system_instructions, input, *args, **kwargs):
        name, arguments = await c.decide(self.agent, input[-1].get("output"))
        if name == "final":
            item = ResponseOutputMessage(
                id=c.new_id(), type="message", role="assistant", status="completed", content=TEXT
            )
        else:
            item = ResponseFunctionToolCall(
                type="function_call",
                call_id=c.new_id(),
                name="transfer_to_billing" if name == "handoff" else name,
                arguments=json.dumps(arguments),
            )
        return ModelResponse(output=[item], usage=USAGE, response_id=None)

    def stream_response(self, *args, **kwargs):
        raise NotImplementedError


billing = Agent("billing", instructions="Refund.", model=Fake("billing"), tools=[function_tool(c.refund)])
triage = Agent(
    "triage",
    instructions="Route.",
    model=Fake("triage"),
    tools=[function_tool(c.lookup_customer)],
    handoffs=[handoff(billing)],
)
CONFIG = RunConfig(tracing_disabled=True)


class Peer:
    def __init__(self, directory, variant):
        self.path = directory and f"{directory}/s.db"
        self.clone = variant == "clone"

    @asynccontextmanager
    async def session(self, thread):
        session = SQLiteSession(thread, self.path)
        try:
            yield session
        finally:
            session.close()

    async def turn(self, thread, text):
        agent = triage.clone(handoffs=[handoff(billing.clone())]) if self.clone else triage
        if not self.path:
            return (await Runner.run(agent, text, run_config=CONFIG)).final_output
        async with self.session(thread) as session:
            return (await Runner.run(agent, text, run_config=CONFIG, session=session)).final_output


@asynccontextmanager
async def open_peer(directory, variant):
    peer = Peer(directory, variant)
    if not directory:
        yield peer
        return
    # Hold one connection open, or SQLite checkpoints and deletes the WAL after every turn.
    async with peer.session("anchor") as anchor:
        await anchor.get_items()
        yield peer
