"""The desk's tools, its five agents and its supervisor."""

import re
import sqlite3

from handrail import Agent, Check, Context, Contract, Handoff, Person, ToolError, tool

# A passenger's principal is their booking code, so no tool takes a booking from the model.


@tool(effect="read")
def my_booking(ctx: Context) -> dict:
    """Show the passenger's booking, and the status of its flight."""
    return ctx.deps.query(
        "SELECT flight, route, departs, status, seat, cents FROM bookings JOIN flights ON number = flight"
        " WHERE code = ?",
        ctx.principal.subject,
    )[0]


@tool(effect="read")
def other_flights(ctx: Context) -> list[dict]:
    """List the flights that the passenger could move to."""
    booking = my_booking(ctx)
    return ctx.deps.query(
        "SELECT number, departs FROM flights WHERE route = ? AND number != ? AND status != 'cancelled'",
        booking["route"],
        booking["flight"],
    )


@tool(effect="write", idempotent=True)
def change_seat(ctx: Context, seat: str) -> str:
    """Move the passenger to a seat, such as 12A."""
    if not re.fullmatch(r"([1-9]|[12][0-9]|30)[A-F]", seat):
        raise ToolError("Seats run from 1A to 30F.")
    try:
        ctx.deps.query("UPDATE bookings SET seat = ? WHERE code = ?", seat, ctx.principal.subject)
    except sqlite3.IntegrityError:
        raise ToolError(f"Seat {seat} is taken.") from None
    return f"Your seat is now {seat}."


@tool(effect="write", approval="user", idempotent=True)
def change_flight(ctx: Context, flight: str) -> str:
    """Move the passenger to another flight on their route. They lose their seat."""
    if not ctx.deps.query(
        "UPDATE bookings SET flight = ?1, seat = NULL WHERE code = ?2 AND ?1 IN"
        " (SELECT number FROM flights WHERE route = ?3 AND status != 'cancelled') RETURNING code",
        flight,
        ctx.principal.subject,
        my_booking(ctx)["route"],
    ):
        raise ToolError(f"{flight} does not fly your route.")
    return f"You are now on {flight}."


def was_refunded(ctx: Context, arguments) -> str | bool:
    paid = ctx.deps.query("SELECT 1 FROM refunds WHERE request = ?", ctx.idempotency_key)
    return "Your fare is refunded." if paid else False


@tool(effect="write", approval=True, reconcile=was_refunded)
def refund_fare(ctx: Context) -> str:
    """Refund the whole fare."""
    cents = my_booking(ctx)["cents"]
    try:
        ctx.deps.query("INSERT INTO refunds VALUES (?, ?, ?)", ctx.principal.subject, cents, ctx.idempotency_key)
    except sqlite3.IntegrityError:
        raise ToolError("This fare was already refunded.") from None
    return "Your fare is refunded."


def build_desk(model) -> Agent:
    """Return the entry agent, which reaches all the others."""

    def specialist(name, job, tools):
        instructions = f"You work at an airline's desk. Your job: {job} Be brief. Hand anything else back to triage."
        return Agent(name, model=model, description=job, instructions=instructions, tools=tools, handoffs=["triage"])

    status = specialist("status", "Say when the passenger's flight leaves.", [my_booking])
    seats = specialist("seats", "Change seats.", [my_booking, change_seat])
    rebooking = specialist("rebooking", "Move the passenger to another flight.", [other_flights, change_flight])
    refunds = specialist("refunds", "Refund the fare of a cancelled flight.", [refund_fare])
    supervisor = Person("supervisor", description="A person, for complaints and exceptions.")

    # However a model words it, refunds may pay only after a real lookup has shown a cancelled flight.
    cancelled = Check(my_booking, passes=lambda booking: booking["status"] == "cancelled", after_last_write=True)
    to_refunds = Handoff(refunds, contract=Contract(require=[cancelled], allowed_tools=[refund_fare]))

    return Agent(
        "triage",
        model=model,
        instructions="You greet an airline's passengers and hand each request on. Look the booking up before a refund.",
        tools=[my_booking],
        handoffs=[status, seats, rebooking, to_refunds, supervisor],
    )
