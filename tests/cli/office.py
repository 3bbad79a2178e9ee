"""The application that the commands are tried on. The user's message says what its model does."""

import asyncio
import os
from pathlib import Path

from pydantic import BaseModel

from handrail import Agent, Handoff, Runtime, SyncRuntime, tool
from handrail.history import redact
from handrail.testing import FunctionModel, call, handoff_to, say


def record(note):
    with Path("payments").open("a") as payments:
        print(ascii(note), file=payments)


@tool(effect="write", approval=True)
def pay(note: str) -> str:
    record(note)
    return "paid"


@tool(effect="write")
def pay_and_die() -> str:
    record("then died")
    os._exit(9)


@tool(effect="read")
async def linger() -> str:
    await asyncio.Event().wait()


def respond(request):
    said = next(message for message in reversed(request.messages) if message.role == "user" and message.kind == "said")
    word, _, rest = said.content.partition(" ")
    target = {"pay": "billing", "die": "billing", "move": "archive", "barred": "vault"}.get(word, request.agent)
    if request.agent != target and not (word == "barred" and request.step):
        return handoff_to(target)
    if request.step:
        return say(f"The tool said: {request.messages[-1].content}")
    if word == "fail":
        raise RuntimeError("the model broke")
    steps = {"pay": call(pay, note=rest), "die": call(pay_and_die), "linger": call(linger)}
    return steps.get(word) or say(said.content.replace("|", "\n"))


class Total(BaseModel):
    cents: int


model = FunctionModel(respond, cost_micros=1500)
billing = Agent("billing", model=model, tools=[pay, pay_and_die], version=os.environ.get("BILLING_VERSION", "1"))
edges = [
    Handoff(billing, history=redact(r"secret\w+")),
    Handoff(Agent("archive", model=model), new_thread=True),
    Handoff(Agent("vault", model=model), when=lambda ctx, given: False),
]
front = Agent("front", model=model, tools=[linger], handoffs=edges)
store = os.environ.get("OFFICE_STORE", "office.db")

runtime = Runtime([front], store=store)
copy = Runtime([front], store="copy.db")
blocking = SyncRuntime([front], store=store)
unusual = Runtime(
    [
        Agent("typed", model=FunctionModel(lambda request: say(Total(cents=5))), output=Total),
        Agent("guarded", model=model, output_guards=[lambda ctx, text: text.upper()]),
    ],
    store=":memory:",
)
