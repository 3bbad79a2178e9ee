"""The runtimes of two services, for `handrail serve`. They keep their files in the working directory."""

import asyncio
import os
from pathlib import Path

from handrail import Agent, Contract, Handoff, Runtime, tool
from handrail.testing import FunctionModel, call, say
from tests.integrations.a2a import services


@tool(effect="write", timeout=150)
async def refund() -> str:
    with Path("refunds").open("a") as ledger:
        print("refund", file=ledger)
    while not Path("sender-was-killed").exists():
        await asyncio.sleep(0.01)
    return "Refunded."


def step(request):
    if request.step:
        return say(request.messages[-1].content)
    return say("You are welcome.") if services.last_said(request) == "Thanks." else call(refund)


edge = Handoff(Agent("billing", model=FunctionModel(step), tools=[refund]), contract=Contract())
billing = Runtime([Agent("front", model=FunctionModel(step), handoffs=[edge])], store="billing.db")

if url := os.environ.get("BILLING_URL"):
    desk = services.desk(url, {"Authorization": os.environ["BILLING_AUTHORIZATION"]}, store="desk.db")
