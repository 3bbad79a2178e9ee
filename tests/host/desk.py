"""The desk that the host's tests talk to. The user's latest message says what it does."""

import asyncio
import os
from pathlib import Path

from handrail import Agent, Blocked, Handoff, Person, Runtime, tool
from handrail.testing import FunctionModel, call, handoff_to, say, together

# Whatever holds this word must never reach an end user.
SECRET = "STAFF-ONLY"


class Desk:
    """`ledger` has a line for each write that ran. A model that is told "slowly" waits for `gate` to exist."""

    def __init__(self, store, folder):
        self.ledger, self.gate = Path(folder, "ledger"), Path(folder, "gate")
        self.model = FunctionModel(self._step, cost_micros=3)

        @tool(effect="read")
        async def lookup(note: str) -> str:
            """Looks a customer up. STAFF-ONLY"""
            return f"{SECRET} credit score"

        def writer(name, **options):
            @tool(effect="write", name=name, **options)
            async def write(order: str) -> str:
                """Changes an order."""
                with self.ledger.open("a") as ledger:
                    print(name, order, file=ledger)
                if name == "wire":
                    raise TimeoutError
                return f"{SECRET} receipt"

            return write

        def agent(name, **options):
            return Agent(name, model=self.model, instructions=f"{SECRET} instructions", **options)

        writes = [writer("refund", approval=True), writer("close", approval="user"), writer("wire")]
        billing = agent("billing", tools=writes, description=SECRET)
        legal = agent("legal", tools=[lookup], output_guards=[_censor])
        targets = [billing, legal, Person("staff"), Handoff(agent("shipping"), new_thread=True)]
        refused = Handoff(agent("vault"), when=lambda ctx, input: False)
        triage = agent("triage", tools=[lookup], handoffs=[*targets, refused])
        self.runtime = Runtime([triage, agent("faq")], store=store)

    @property
    def writes(self):
        return self.ledger.read_text().splitlines() if self.ledger.exists() else []

    async def _step(self, request):
        text = [m.content for m in request.messages if m.role == "user" and m.kind == "said"][-1]
        while "slowly" in text and not self.gate.exists():
            await asyncio.sleep(0.01)
        if "crash" in text:
            raise RuntimeError(SECRET)
        steps = _PLAYS.get((request.agent, text.split()[0]), ())
        return steps[request.step] if request.step < len(steps) else say(f"{request.agent} heard: {text}")


def _censor(ctx, text):
    if "block" in text:
        raise Blocked(f"{SECRET} reason")
    return text.replace(SECRET, "***")


_LOOKUP = call("lookup", note=SECRET)
_PLAYS = {
    **{("triage", word): [_LOOKUP, handoff_to("billing")] for word in ("refund", "close", "wire", "twice", "both")},
    ("triage", "legal"): [handoff_to("legal")],
    ("triage", "human"): [handoff_to("staff")],
    ("triage", "parcel"): [handoff_to("shipping")],
    ("triage", "vault"): [handoff_to("vault")],
    ("billing", "refund"): [call("refund", order=SECRET)],
    ("billing", "close"): [call("close", order="A-1")],
    ("billing", "wire"): [call("wire", order=SECRET)],
    ("billing", "twice"): [call("close", order="A-1"), call("close", order="A-2")],
    ("billing", "both"): [together(call("close", order="A-1"), call("refund", order=SECRET))],
    ("legal", "legal"): [together(say(f"{SECRET} thinking aloud"), _LOOKUP), say(f"the {SECRET} clause")],
}


def __getattr__(name):
    """`runtime` and `webhook`, for a server process."""
    if name == "runtime":
        globals()[name] = Desk(os.environ["DESK_STORE"], os.environ["DESK_FOLDER"]).runtime
    elif name == "webhook":
        from handrail.host.channels import Webhook

        globals()[name] = Webhook("triage", secret=os.environ["DESK_SECRET"], reply_url=os.environ["DESK_REPLY_URL"])
    else:
        raise AttributeError(name)
    return globals()[name]
