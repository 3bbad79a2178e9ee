"""Handrail, with its defaults."""

from contextlib import asynccontextmanager

from benchmarks.peers import workload as c
from handrail import Agent, Runtime, tool
from handrail.testing import FunctionModel, call, handoff_to, say


async def respond(request):
    name, arguments = await c.decide(request.agent, request.messages[-1].content)
    return say(c.FINAL) if name == "final" else handoff_to("billing") if name == "handoff" else call(name, **arguments)


def support_desk(model=None, **shared):
    """The entry agent. `shared` goes to both agents."""
    model = model or FunctionModel(respond, record=False)
    billing = Agent("billing", model=model, instructions="Refund.", tools=[tool(effect="write")(c.refund)], **shared)
    lookup = tool(effect="read")(c.lookup_customer)
    return Agent("triage", model=model, instructions="Route.", tools=[lookup], handoffs=[billing], **shared)


class Peer:
    def __init__(self, runtime):
        self.runtime = runtime

    async def turn(self, thread, text):
        return (await self.runtime.run("triage", text, thread=thread, principal="customer")).output


@asynccontextmanager
async def open_peer(directory, variant="", **shared):
    async with Runtime([support_desk(**shared)], store=f"{directory}/s.db" if directory else ":memory:") as runtime:
        yield Peer(runtime)
