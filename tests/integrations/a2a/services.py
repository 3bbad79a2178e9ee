"""A billing service, a desk that hands to it, and the means to serve either on loopback."""

import asyncio
import socket
from contextlib import asynccontextmanager, nullcontext

import uvicorn

from handrail import Agent, Contract, Handoff, Person, Runtime, tool
from handrail.host import Caller, Tokens, create_app
from handrail.integrations.a2a import RemoteAgent, publish
from handrail.testing import FunctionModel, call, handoff_to, say


class _Server(uvicorn.Server):
    capture_signals = staticmethod(nullcontext)


@asynccontextmanager
async def served(app, **options):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = _Server(uvicorn.Config(app, log_config=None, ws="none", timeout_graceful_shutdown=1, **options))
        serving = asyncio.create_task(server.serve([listener]))
        while not (server.started or serving.done()):
            await asyncio.sleep(0.005)
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            await serving


def last_said(request):
    return next(each for each in reversed(request.messages) if each.role == "user" and each.kind == "said").content


class Billing:
    """It acts on the last word that it was told."""

    def __init__(self, *, approval=False, store=":memory:", agent=None, **edge):
        self.refunds = []
        self.may_refund = asyncio.Event()
        self.may_refund.set()

        @tool(effect="write", approval=approval)
        async def refund() -> str:
            await self.may_refund.wait()
            self.refunds.append(7)
            return "Refunded."

        @tool(effect="write")
        def close_account() -> str:
            return "Closed."

        self.model = FunctionModel(self._step)
        self.entry_model = FunctionModel(lambda request: say(f"Front heard {last_said(request)}"))
        billing = Agent(
            "billing", model=self.model, tools=[refund, close_account], handoffs=[Person("staff")], **(agent or {})
        )
        edges = [Handoff(billing, **{"contract": Contract(), **edge}), Agent("vault", model=self.model)]
        self.runtime = Runtime(
            [Agent("front", model=self.entry_model, description="Our front.", handoffs=edges)], store=store
        )

    def _step(self, request):
        word = last_said(request).split()[-1]
        if request.step:
            return say(request.messages[-1].content)
        if request.output:
            return say({"cents": 2**60 + 1})
        return {"refund": call("refund"), "person": handoff_to("staff"), "fail": None}.get(
            word, say(f"Billing heard {word}")
        )

    @asynccontextmanager
    async def serving(self, wrap=None, **options):
        app = create_app(self.runtime, routers=[publish(self.runtime, "front")], console=False, **options)
        async with served(wrap(app) if wrap else app) as self.base:
            self.url, self.headers = f"{self.base}/a2a/front", await self.credentials("desk")
            yield self

    async def credentials(self, subject, can=("submit", "read"), agents=None):
        secret = await Tokens(self.runtime).create(Caller(subject, can, agents), expires_in=3600)
        return {"Authorization": f"Bearer {secret}"}


@tool(effect="read")
def lookup() -> dict:
    return {"paid": "twice", "card": "4111-1111"}


PROPOSAL = {
    "next_objective": "Refund card 4111-1111.",
    "confirmed_state": "ready",
    "evidence": ["lookup"],
    "allowed_tools": ["refund"],
    "acceptance": ["It is refunded."],
}


def desk(url, headers=None, *, proposal=None, remote=None, store=":memory:", output=str, **edge):
    """Triage looks the order up, and hands to the remote agent: with a packet, unless `contract=None`."""
    edge = {"contract": Contract(), **edge}
    options = {"tools": ["refund", "close_account"], "output": output, **(remote or {})}
    steps = [call(lookup), handoff_to("billing", **(PROPOSAL | (proposal or {}) if edge["contract"] else {}))]
    triage = Agent(
        "triage",
        model=FunctionModel(lambda request: steps[request.step]),
        instructions="Private instructions.",
        tools=[lookup],
        output=output,
        handoffs=[Handoff(RemoteAgent("billing", url=url, headers=headers, **options), **edge)],
    )
    return Runtime([triage], store=store)
