"""The support turn: triage looks a customer up and hands off; billing refunds and answers.

That is four model calls, two tools and one handoff. The models take no time, so what is timed is the framework.
Import this before any peer, since it switches their telemetry off.
"""

import asyncio
import contextvars
import itertools
import os
import time

os.environ.update(
    OPENAI_AGENTS_DISABLE_TRACING="1",
    LANGSMITH_TRACING="false",
    LANGCHAIN_TRACING_V2="false",
    OTEL_SDK_DISABLED="true",
    AUTOGEN_DISABLE_RUNTIME_TRACING="true",
    AGENT_FRAMEWORK_USER_AGENT_DISABLED="true",
    ENABLE_INSTRUMENTATION="false",
    PYDANTIC_AI_NO_BANNER="1",
    DO_NOT_TRACK="1",
)

USER = "I was charged twice for order A1. My email is ada@example.com."
FINAL = "Refunded 42.0 for order A1."
LOOKUP_ARGS = {"email": "ada@example.com"}
REFUND_ARGS = {"order_id": "A1", "amount": 42.0}
CUSTOMER, RECEIPT = "customer c1", "refund r1"
EXPECTED = ["triage", "lookup ada@example.com", "triage", "billing", "refund A1 42.0", "billing"]

trace = contextvars.ContextVar("trace")
# While this is set, every model call waits on it.
model_hook = None
_ids = itertools.count()
_pid = os.getpid()


def new_id():
    return f"id{_pid}_{next(_ids)}"


async def lookup_customer(email: str) -> str:
    """Find a customer by email."""
    trace.get([]).append(f"lookup {email}")
    return CUSTOMER


async def refund(order_id: str, amount: float) -> str:
    """Refund an order."""
    trace.get([]).append(f"refund {order_id} {amount}")
    return RECEIPT


async def decide(agent, last_tool_result):
    """What every fake model does: (a tool's name, its arguments), ("handoff", {}) or ("final", {})."""
    trace.get([]).append(agent)
    if model_hook:
        await model_hook()
    if agent == "triage":
        return ("handoff", {}) if last_tool_result == CUSTOMER else ("lookup_customer", LOOKUP_ARGS)
    return ("final", {}) if last_tool_result == RECEIPT else ("refund", REFUND_ARGS)


async def checked(peer, thread=None):
    """One turn, which must make exactly the expected calls and give the expected answer."""
    trace.set(steps := [])
    text = await peer.turn(thread or new_id(), USER)
    assert text == FINAL and steps == EXPECTED, (text, steps)


async def timed(call):
    start = time.perf_counter()
    await call()
    return time.perf_counter() - start


async def per_call(call, seconds=0.3, clock=time.perf_counter):
    """Seconds a call, over one batch."""
    start, count = clock(), 0
    while (elapsed := clock() - start) < seconds:
        await call()
        count += 1
    return elapsed / count


async def per_second(call, width=100):
    """Calls a second, in waves of `width` at once."""
    return width / await per_call(lambda: asyncio.gather(*(call() for _ in range(width))))


def status_kib(field):
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith(field))
