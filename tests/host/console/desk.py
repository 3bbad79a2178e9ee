"""A desk with every kind of handoff and wait. What the customer writes picks what happens."""

from handrail import Agent, Contract, Handoff, Person, Runtime, tool
from handrail.history import redact, without_tools
from handrail.testing import FunctionModel, call, handoff_to, say

PACKET = {
    "next_objective": "Decide whether the claim is covered",
    "confirmed_state": "ready",
    "evidence": ["lookup_customer"],
    "acceptance": ["decided"],
}


def latest(request):
    return next(m.content for m in reversed(request.messages) if m.role == "user" and m.kind == "said")


class Desk:
    """`done` lists the writes that ran."""

    def __init__(self, store=":memory:"):
        self.done = []

        @tool(effect="read")
        def lookup_customer() -> dict:
            """Find the customer."""
            return {"name": "Ada", "plan": "Gold", "risk_note": "for staff only"}

        @tool(effect="write", approval=True)
        def refund(order_id: str, amount_cents: int, note: str) -> str:
            """Refund an order."""
            self.done.append(f"refund {order_id}")
            return "I have refunded $49.00 to your card."

        @tool(effect="write", approval="user")
        def close_account(keep_invoices: bool) -> str:
            """Close the account."""
            self.done.append("close")
            return "Your account is closed."

        @tool(effect="write")
        def send_voucher() -> str:
            """Send a voucher."""
            raise ConnectionError

        model = FunctionModel(self._respond, name="scripted", cost_micros=1200, record=False)
        support = Person("support", description="The support team.")
        billing = Agent(
            "billing",
            model=model,
            description="Invoices and refunds.",
            tools=[refund, close_account, send_voucher],
            handoffs=[support],
        )
        shipping = Agent("shipping", model=model, description="Deliveries.")
        claims = Agent("claims", model=model, description="Warranty claims.")
        contract = Contract(require=[lookup_customer], allowed_tools=[])
        edges = [
            Handoff(billing, history=[without_tools(), redact(r"\d{16}")]),
            Handoff(shipping, new_thread=True),
            Handoff(claims, contract=contract, on_reject="escalate"),
            support,
        ]
        self.runtime = Runtime([Agent("triage", model=model, tools=[lookup_customer], handoffs=edges)], store=store)

    def _respond(self, request):
        text, last = latest(request), request.messages[-1]
        if "human" in text:
            return handoff_to("support")
        if request.agent == "triage":
            return self._route(request, text)
        if last.role == "tool" and not last.tool.startswith("handoff"):
            return say(last.content)
        if request.agent != "billing":
            return say(f"{request.agent.title()} here: it is in hand.")
        if "close" in text:
            return call("close_account", keep_invoices=True)
        if "voucher" in text:
            return call("send_voucher")
        if "twice" in text:
            return call("refund", order_id="A-1042", amount_cents=4900, note=text)
        return say("Billing here: anything else?")

    def _route(self, request, text):
        if "unchecked claim" in text:
            return handoff_to("claims", **PACKET)
        if "parcel" in text:
            return handoff_to("shipping")
        if not any(word in text for word in ("twice", "close", "voucher", "claim")):
            return say(f"You said: {text}")
        if request.step == 0:
            return call("lookup_customer")
        return handoff_to("claims", **PACKET) if "claim" in text else handoff_to("billing")
