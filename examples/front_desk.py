"""A front desk moves a customer to a new thread, and the customer goes on there.

The models are scripted, so this needs no key. For a real one, give `model="provider:name"`.
"""

import asyncio

from handrail import Agent, Handoff, Runtime
from handrail.testing import ScriptedModel, handoff_to, say

repairs = Agent(
    "repairs",
    model=ScriptedModel([say("Is Tuesday good for an engineer?"), say("Booked for Tuesday.")]),
    description="Books repairs.",
)
front_desk = Agent(
    "front_desk",
    model=ScriptedModel([handoff_to(repairs)]),
    handoffs=[Handoff(repairs, new_thread=True)],
    must_handoff=True,
)


async def main() -> None:
    async with Runtime([front_desk], store=":memory:") as runtime:
        moved = await runtime.run(front_desk, "My boiler is leaking.", thread="lobby", principal="customer-7")
        print(f"{moved.status} from {moved.thread} to {moved.to_thread}")
        print(f"{moved.agent}: {moved.output}")

        # `send` follows the move, so a client may keep the first thread's id.
        answer = await runtime.send("lobby", "Yes, Tuesday.", principal="customer-7")
        print(f"{answer.status} on {answer.thread}")
        print(f"{answer.agent}: {answer.output}")


if __name__ == "__main__":
    asyncio.run(main())
