"""What a contract costs: on the support turn, on an old thread, and in what the receiver is sent."""

import asyncio
import time
from statistics import median

from benchmarks.peers import workload as c
from benchmarks.report import verdicts
from handrail import Agent, Contract, Handoff, Limits, Runtime, tool
from handrail.testing import FunctionModel, call, handoff_to, say

ROUNDS, TURNS = 41, 100
CONTRACT = Contract(require=["lookup_customer"], allowed_tools=["refund"])
# The first turn must still be in the history at turn 2,000, or its call could not be cited.
ROOMY = Limits(max_context_bytes=8 << 20)
FIRST_MESSAGE = "Who am I?"


@tool(effect="read")
async def identify() -> str:
    """Says who the user is."""
    return "Ada"


class Desk:
    """The support turn. It keeps the time from the sender's asking for the handoff to the receiver's first request."""

    def __init__(self, contract, cited=("lookup_customer",)):
        packet = {
            "next_objective": "Refund the second charge for order A1.",
            "confirmed_state": "ready",
            "evidence": [{"kind": "check", "reference": name} for name in cited],
            "acceptance": ["The refund is issued."],
        }
        self.steps = {
            "lookup_customer": call("lookup_customer", **c.LOOKUP_ARGS),
            "handoff": handoff_to("billing", **(packet if contract else {})),
            "refund": call("refund", **c.REFUND_ARGS),
            "final": say(c.FINAL),
        }
        model = FunctionModel(self.respond, record=False)
        billing = Agent("billing", model=model, instructions="Refund.", tools=[tool(effect="write")(c.refund)])
        tools = [tool(effect="read")(c.lookup_customer), *([identify] if "identify" in cited else [])]
        edges = [Handoff(billing, contract=contract)]
        triage = Agent("triage", model=model, instructions="Route.", tools=tools, handoffs=edges)
        self.runtime = Runtime([triage], store=":memory:", limits=ROOMY)

    async def respond(self, request):
        last = request.messages[-1].content
        if last in (FIRST_MESSAGE, "Ada"):
            return say("You are Ada.") if last == "Ada" else call(identify)
        name, _ = await c.decide(request.agent, last)
        if name == "handoff":
            self.asked_at = time.perf_counter()
        elif name == "refund":
            self.gate_seconds, self.sent_bytes = time.perf_counter() - self.asked_at, request.size
        return self.steps[name]

    async def turn(self, thread, text):
        return (await self.runtime.run("triage", text, thread=thread)).output

    async def seconds_a_turn(self):
        began = time.process_time()
        for _ in range(TURNS):
            await c.checked(self)
        return (time.process_time() - began) / TURNS

    async def thread_of(self, turns):
        thread = c.new_id()
        for _ in range(turns):
            await c.checked(self, thread)
        return thread


async def _overhead():
    plain, bound = Desk(None), Desk(CONTRACT)
    async with plain.runtime, bound.runtime:
        # Rounds alternate, so that a change in the machine's load falls on both alike.
        rounds = [(await plain.seconds_a_turn(), await bound.seconds_a_turn()) for _ in range(ROUNDS)]
    added = median(second / first for first, second in rounds) - 1
    without, within = (median(each) * 1e6 for each in zip(*rounds, strict=True))
    measured = f"{added:+.0%} ({within:.0f} against {without:.0f} µs of CPU)"
    return "A contract on the in-memory support turn", measured, "at most +30%", added <= 0.3


async def _with_age():
    """Each packet cites one call from its own turn and one from the thread's first."""
    desk = Desk(CONTRACT, cited=("identify", "lookup_customer"))

    async def aged(turns):
        thread = c.new_id()
        assert await desk.turn(thread, FIRST_MESSAGE) == "You are Ada."
        for _ in range(turns - 1):
            await c.checked(desk, thread)
        return thread

    async def next_gate(thread):
        await c.checked(desk, thread)
        return desk.gate_seconds * 1e6

    async with desk.runtime:
        old = await aged(1999)
        rounds = [(await next_gate(await aged(19)), await next_gate(old)) for _ in range(ROUNDS)]
    young, aged_on = map(median, zip(*rounds, strict=True))
    measured = f"{aged_on:.0f} µs at turn 2,000; {young:.0f} µs at turn 20"
    return "The gate, resolving new and old evidence", measured, "the same, within 25%", aged_on <= young * 1.25


async def _sent(contract):
    desk = Desk(contract)
    async with desk.runtime:
        await desk.thread_of(50)
    return desk.sent_bytes


async def _rows():
    sent = f"{await _sent(CONTRACT):,} with a contract; {await _sent(None):,} with the full history"
    return [await _overhead(), await _with_age(), ("Bytes in the receiver's first request at turn 50", sent, "", None)]


def measure() -> list[tuple[str, str, str, bool | None]]:
    return asyncio.run(_rows())


if __name__ == "__main__":
    print(verdicts(measure()))
