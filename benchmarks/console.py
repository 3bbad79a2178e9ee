"""How long the console's pages take with 100 threads in the store and with 100,000, and as one thread grows."""

import asyncio
import statistics
import tempfile
import time
from contextlib import AsyncExitStack
from pathlib import Path

import httpx

from handrail import Agent, Runtime, tool
from handrail.host import Caller, HostLimits, create_app
from handrail.host.console import sign_in_link
from handrail.testing import FunctionModel, call, handoff_to, say

Row = tuple[str, str, str, bool | None]

FEW, MANY = 100, 100_000
SHORT, LONG = 20, 2_000
ROUNDS = 31
# Each page, and something that it must show.
PAGES = {
    "threads": ("./", "Needs approval"),
    "one customer's threads": ("./?q=ada", "Charged twice"),
    "inbox": ("inbox", "A-1042"),
    "timeline": ("thread?id=newest", "Authority after"),
    "an agent's view": ("seen?id=newest&by=billing", "Charged twice"),
    "chat": ("chat?id=newest", "Waiting for a member of staff"),
}


@tool(effect="write", approval=True)
def refund(order_id: str) -> str:
    """Refund an order."""
    return "Refunded."


def _respond(request):
    if request.messages[-1].content.startswith("Hello"):
        return say("Hello to you.")
    return handoff_to("billing") if request.agent == "triage" else call("refund", order_id="A-1042")


def _desk(path: Path) -> Runtime:
    model = FunctionModel(_respond, record=False)
    return Runtime([Agent("triage", model=model, handoffs=[Agent("billing", model=model, tools=[refund])])], store=path)


async def _fill(runtime: Runtime, threads: int) -> None:
    """Every thread comes from a real turn. The newest 30 wait, and so does one in a hundred of the rest."""
    numbers = iter(range(threads - 30))

    async def work() -> None:
        for number in numbers:
            result = await runtime.run("triage", "Hello" if number % 100 else "Charged twice", principal=f"c{number}")
            assert result.status == ("completed" if number % 100 else "waiting")

    await asyncio.gather(*(work() for _ in range(200)))
    for number in range(30):
        await runtime.run("triage", "Charged twice", thread="newest" if number == 29 else None, principal="ada")


async def _signed_in(stack: AsyncExitStack, runtime: Runtime) -> httpx.AsyncClient:
    transport = httpx.ASGITransport(create_app(runtime, limits=HostLimits(burst=100_000)))
    client = await stack.enter_async_context(httpx.AsyncClient(transport=transport, base_url="http://console.test"))
    await client.get(await sign_in_link(runtime, "http://console.test", customer=Caller("ada", ["submit", "read"])))
    return client


async def _compare(what: str, shows: str, *sides: tuple[httpx.AsyncClient, str]) -> Row:
    """The sides take turns, so that a busy machine slows both alike."""
    times: list[list[float]] = [[], []]
    for _ in range(ROUNDS):
        for taken, (client, page) in zip(times, sides, strict=True):
            start = time.perf_counter()
            response = await client.get(page)
            taken.append(time.perf_counter() - start)
            assert response.status_code == 200 and shows in response.text, page
    small, large = (statistics.median(taken) * 1000 for taken in times)
    return what, f"{small:.1f} ms, {large:.1f} ms: {large / small:.2f}x", "at most 2x", large <= 2 * small


async def _measure(folder: Path) -> list[Row]:
    async with AsyncExitStack() as stack:
        runtimes = [await stack.enter_async_context(_desk(folder / f"{size}.db")) for size in (FEW, MANY)]
        for runtime, size in zip(runtimes, (FEW, MANY), strict=True):
            await _fill(runtime, size)
        few, many = [await _signed_in(stack, runtime) for runtime in runtimes]
        rows = [
            await _compare(f"Console, {name}, at {FEW} and {MANY:,} threads", shows, (few, page), (many, page))
            for name, (page, shows) in PAGES.items()
        ]
        for turns in (SHORT, LONG):
            for _ in range(turns):
                await runtimes[0].run("triage", "Hello", thread=f"t{turns}")
        sides = ((few, f"thread?id=t{turns}") for turns in (SHORT, LONG))
        return [*rows, await _compare(f"Console, timeline, at {SHORT} and {LONG:,} turns", "Hello to you.", *sides)]


def measure() -> list[Row]:
    with tempfile.TemporaryDirectory() as folder:
        return asyncio.run(_measure(Path(folder)))


if __name__ == "__main__":
    for row in measure():
        print(*row, sep=" | ")
