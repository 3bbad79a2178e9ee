"""The desk's agents and tools. They are short enough for a small model with a context of 4,096 tokens."""

import json
from typing import Any

from handrail import Agent, Context, Runtime, tool
from handrail.cli.demo.shop import Shop
from handrail.cli.demo.stand_in import stand_in

TRIAGE = "You are the front desk of an online shop. Route each request. Questions of where or when are for shipping."
ORDERS = "The customer's orders: 1001 desk lamp, 1002 headphones, 1003 coffee grinder."
BILLING = f"You handle billing for an online shop. Answer in one or two sentences. {ORDERS}"
SHIPPING = f"You handle deliveries for an online shop. Answer in one or two sentences. {ORDERS}"
ANSWER_NOW = "No more function calls are needed. Now answer in plain English: what do you tell the customer?"


def _to_answer_from(result: str) -> str:
    """Without this ending, a small model calls the same tool again and again."""
    return f"{result}\n\n{ANSWER_NOW}"


@tool(effect="read")
def get_charges(ctx: Context, order_id: int | None = None) -> str:
    """Get how much the customer paid for an order, and how often it was charged."""
    return _to_answer_from(json.dumps(ctx.deps.charges(order_id)))


@tool(effect="read")
def track_order(ctx: Context, order_id: int | None = None) -> str:
    """Get the delivery status of an order."""
    return _to_answer_from(json.dumps(ctx.deps.deliveries(order_id)))


def find_refund(ctx: Context, arguments: dict[str, Any]) -> Any:
    """After a crash inside `refund`, the shop's own table says whether the money went out."""
    receipt = ctx.deps.receipt(ctx.idempotency_key)
    return _to_answer_from(receipt) if receipt else False


@tool(effect="write", approval=True, reconcile=find_refund)
def refund(ctx: Context, order_id: int) -> str:
    """Send money back. Only for a customer who asks for a refund or was charged twice."""
    return _to_answer_from(ctx.deps.refund(order_id, ctx.idempotency_key))


def build_desk(shop: Shop, model: Any = None, settings: dict[str, Any] | None = None) -> Runtime:
    """The desk, with its journal beside the shop's file. Without a model it uses the stand-in."""
    shared: dict[str, Any] = {"model": model or stand_in(), "settings": settings}
    billing = Agent(
        "billing",
        instructions=BILLING,
        description="Money: payments, prices, charges and refunds.",
        tools=[get_charges, refund],
        handoffs=["shipping"],
        **shared,
    )
    shipping = Agent(
        "shipping",
        instructions=SHIPPING,
        description="Deliveries: where something is, whether it has shipped, and when it will arrive.",
        tools=[track_order],
        handoffs=["billing"],
        **shared,
    )
    triage = Agent("triage", instructions=TRIAGE, handoffs=[billing, shipping], **shared)
    return Runtime([triage], store=shop.path.with_name("desk.db"), deps=shop)
