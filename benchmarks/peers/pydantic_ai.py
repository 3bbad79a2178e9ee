"""Pydantic AI, programmatic handoff through message_history; history goes to a SQLite table after each turn."""

from contextlib import asynccontextmanager

from pydantic import BaseModel
from pydantic_ai import Agent, ToolOutput
from pydantic_ai.messages import ModelMessagesTypeAdapter, ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models import Model

from benchmarks.peers import workload as c
from benchmarks.peers.state_store import Store


class Fake(Model):
    model_name = system = "fake"

    def __init__(self, agent):
        super().__init__()
        self.agent = agent

    async def request(self, messages, model_settings, model_request_parameters):
        name, args = await c.decide(self.agent, messages[-1].parts[-1].content)
        return ModelResponse(parts=[TextPart(c.FINAL) if name == "final" else ToolCallPart(name, args, c.new_id())])


class ToBilling(BaseModel):
    """Hand the conversation to billing."""


def agent(name, function, **options):
    return Agent(Fake(name), name=name, tools=[function], **options)


triage = agent("triage", c.lookup_customer, instructions="Route.", output_type=ToolOutput(ToBilling, name="handoff"))
billing = agent("billing", c.refund, instructions="Refund.")
store = None


async def load(thread):
    body = store and await store.load(thread)
    return ModelMessagesTypeAdapter.validate_json(body) if body else None


async def support(thread, text):
    routed = await triage.run(text, message_history=await load(thread))
    result = await billing.run(message_history=routed.all_messages())
    if store:
        await store.save(thread, result.all_messages_json())
    return result.output


class Peer:
    async def turn(self, thread, text):
        return await support(thread, text)


@asynccontextmanager
async def open_peer(directory, variant):
    global store
    store = directory and Store(directory)
    yield Peer()
