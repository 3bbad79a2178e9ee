"""Support hands a stored conversation to billing, within one run and on one account.

The models are scripted, so this needs no key. For a real one, give `model="provider:name"`.
"""

import asyncio
from pathlib import Path
from tempfile import TemporaryDirectory

from handrail import Agent, Handoff, Runtime, tool
from handrail.testing import ScriptedModel, call, handoff_to, say


@tool(effect="read")
async def find_charges(order: str) -> list[int]:
    """List an order's charges, in cents."""
    return [4900, 4900]


@tool(effect="write")
async def refund(order: str, cents: int) -> str:
    """Refund part of what was charged for an order."""
    return f"Refunded {cents} cents on {order}."


billing = Agent(
    "billing",
    model=ScriptedModel([call(refund, order="A-17", cents=4900), say("I have refunded $49.")], cost_micros=300),
    description="Invoices and refunds.",
    tools=[refund],
)
support = Agent(
    "support",
    model=ScriptedModel([say("Which order?"), call(find_charges, order="A-17"), handoff_to(billing)], cost_micros=100),
    tools=[find_charges],
    handoffs=[Handoff(billing, grants=["model:scripted", "tool:refund", "effect:write"])],
)


async def main(store: Path) -> None:
    async with Runtime([support], store=store) as runtime:
        first = await runtime.run(support, "I was charged twice.", principal="customer-42")

    # A new runtime, as after a restart: the history comes from the file.
    async with Runtime([support], store=store) as runtime:
        result = await runtime.send(first.thread, "Order A-17.", principal="customer-42")
        print("Billing's view of the thread:")
        for message in await runtime.messages(result.thread, as_seen_by=billing):
            print(f"  {message.role}: {message.content or f'calls {message.calls[0].name}'}")

    print(f"{result.status} by {' -> '.join(result.path)}: {result.output}")
    for name, usage in {**result.usage.by_agent, "the run": result.usage}.items():
        print(f"  {name}: {usage.model_calls} model calls, {usage.cost_micros} micro-dollars")


if __name__ == "__main__":
    with TemporaryDirectory() as folder:
        asyncio.run(main(Path(folder, "desk.db")))
