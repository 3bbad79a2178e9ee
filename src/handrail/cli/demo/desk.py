"""The desk's agents and tools. They are short enough for a small model with a context of 4,096 tokens."""

from pathlib import Path
from typing import Any

from handrail import Agent, Context, Runtime, tool
from handrail.cli.demo.shop import Shop
from handrail.cli.demo.stand_in import stand_in

TRIAGE = "You are the front desk of an online shop. Route each request."
ORDERS = "The customer's orders: 1001 desk lamp, 1002 headphones, 1003 coffee grinder."
BILLING = f"You handle billing for an online shop. Answer in one or two sentences. {ORDERS}"
SHIPPING = f"You handle deliveries for an online shop. Answer in one or two sentences. {ORDERS}"


@tool(effect="read")
def list_charges(ctx: Context) -> Any:
    """List the customer's orders, with their prices, charges and refunds."""
    return ctx.deps.charges()


@tool(effect="read")
def track_orders(ctx: Context) -> Any:
    """List the customer's orders, and where each one is."""
    return ctx.deps.deliveries()


def find_refund(ctx: Context, arguments: dict[str, Any]) -> Any:
    """After a crash inside `refund`, the shop's own table says whether the money went out."""
    return ctx.deps.receipt(ctx.idempotency_key) or False


@tool(effect="write", approval=True, reconcile=find_refund)
def refund(ctx: Context, order_id: int) -> Any:
    """Pay back one charge of an order."""
    return ctx.deps.refund(order_id, ctx.idempotency_key)


def build_desk(folder: Path | str, model: Any = None, *, context_window: int | None = None) -> Runtime:
    """The desk, with its journal and its shop in `folder`. Without a model it uses the stand-in."""
    return desk_of(Shop(Path(folder)), model, context_window)


def desk_of(shop: Shop, model: Any, context_window: int | None) -> Runtime:
    shared: dict[str, Any] = {
        "model": model or stand_in(),
        "settings": {"context_window": context_window} if context_window else None,
    }
    billing = Agent(
        "billing",
        instructions=BILLING,
        description="Money: payments, prices, charges and refunds.",
        tools=[list_charges, refund],
        handoffs=["shipping"],
        **shared,
    )
    shipping = Agent(
        "shipping",
        instructions=SHIPPING,
        description="Deliveries: where an order is, whether it has shipped, and when it will arrive.",
        tools=[track_orders],
        handoffs=["billing"],
        **shared,
    )
    triage = Agent("triage", instructions=TRIAGE, handoffs=[billing, shipping], **shared)
    return Runtime([triage], store=shop.path.with_name("desk.db"), deps=shop)
