"""A desk with a contract on its edge, and one model whose next steps a test can set."""

import json
from collections import deque

from handrail import Agent, Context, Contract, Handoff, Runtime, ToolError, Transfer, tool
from handrail.testing import FunctionModel, call, handoff_to, say

WHO = {"principal": "ada"}


@tool(effect="read")
async def lookup(email: str = "ada@example.com") -> dict:
    """Finds a customer."""
    if not email:
        raise ToolError("No such customer.")
    return {"email": email, "known": email == "ada@example.com"}


@tool(effect="write")
async def refund(ctx: Context) -> str:
    """Refunds the order."""
    ctx.state["refunded"] = True
    return "Refunded."


@tool(effect="write", capabilities=["accounts"])
async def close_account() -> str:
    """Closes the account."""
    return "Closed."


@tool(effect="write", approval=True)
async def waive(fee: int) -> str:
    """Waives a fee."""
    return "Waived."


@tool(effect="none")
async def draft(ctx: Context, text: str | None) -> str:
    """Keeps a plan, or with no text drops it."""
    if text is None:
        del ctx.artifacts["plan"]
    else:
        ctx.artifacts["plan"] = text
    return "Kept."


@tool(effect="none")
async def forward(packet: dict) -> Transfer:
    """Hands to billing with a packet."""
    return Transfer("billing", packet=packet)


LOOKUP = call(lookup)
CONTRACT = Contract(require=[lookup])


def cite(*references, kind="check"):
    return [{"kind": kind, "reference": reference} for reference in references]


def propose(to="billing", **changes):
    fields = {
        "next_objective": "Refund the second charge.",
        "confirmed_state": "ready",
        "evidence": cite("lookup"),
        "allowed_tools": ["refund"],
        "acceptance": ["refunded"],
    }
    return handoff_to(to, **{name: value for name, value in (fields | changes).items() if value is not None})


def packet(tools=("refund",), on_reject="repair", resume_from=None, **changes):
    return {
        "version": 1,
        "taskId": "t",
        "nextObjective": "Refund the second charge.",
        "confirmedState": "ready",
        "evidence": cite("lookup"),
        "authority": {"allowedTools": list(tools), "forbiddenActions": []},
        "acceptance": ["refunded"],
        "recovery": {"onReject": on_reject, "resumeFrom": resume_from},
    } | changes


class Script(FunctionModel):
    """Plays the steps that it is given, for whichever agent asks, and then says "Done."."""

    def __init__(self):
        super().__init__(lambda request: self.steps.popleft() if self.steps else say("Done."))
        self.steps = deque()

    def of(self, agent):
        return [request for request in self.requests if request.agent == agent]

    def told(self, agent):
        """All that tools and the runtime have told an agent."""
        return "\n".join(m.content for m in self.of(agent)[-1].messages if m.role == "tool" or m.kind == "note")

    def packet(self, agent="billing"):
        return json.loads([m for m in self.of(agent)[-1].messages if m.kind == "input"][-1].content)


class Desk:
    """triage -> billing -> audit, each with a way back to triage. billing has a child, clerk."""

    def __init__(self, contract=CONTRACT, *, store=":memory:", onward=None, receiver=None, runtime=None, **edge):
        self.model = model = Script()
        clerk = Agent("clerk", model=model, tools=[refund, close_account])
        audit = Agent("audit", model=model, tools=[lookup, refund, close_account], handoffs=["triage", "billing"])
        tools = [lookup, refund, close_account, clerk.as_tool()]
        handoffs = ["triage", Handoff(audit, **(onward or {}))]
        billing = Agent("billing", model=model, **{"tools": tools, "handoffs": handoffs} | (receiver or {}))
        tools = [lookup, close_account, waive, draft, forward]
        triage = Agent("triage", model=model, tools=tools, handoffs=[Handoff(billing, contract=contract, **edge)])
        self.runtime = Runtime([triage], store=store, **(runtime or {}))

    async def __aenter__(self):
        return self

    async def __aexit__(self, *error):
        await self.runtime.close()

    async def turn(self, *steps, thread="t", **options):
        self.model.steps = deque(steps)
        return await self.runtime.send(thread, "I was charged twice.", default="triage", **WHO, **options)

    async def transfer(self, packet, *steps, thread="t", input=None):
        self.model.steps = deque(steps)
        return await self.runtime.transfer(thread, "billing", input=input, packet=packet, **WHO)

    async def approve(self, result):
        return await self.runtime.approve(result.waiting[0].id, by="supervisor")

    async def verdicts(self, thread="t"):
        return [record.reason or record.verdict for record in await self.runtime.audit(thread)]
