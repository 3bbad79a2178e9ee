"""What waiting runs cost: memory, listing, approving and `recover`, with 100 of them and with 100,000."""

import asyncio
import gc
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from statistics import median
from typing import Any

from handrail import Agent, Runtime, tool
from handrail.testing import FunctionModel, call, say

FEW, MANY = 100, 100_000
PAGE, DEAD = 50, 20
_AT_ONCE = 500

Row = tuple[str, str, str, bool | None]


@tool(effect="write", approval=True)
async def refund(order: int) -> str:
    return "Refunded."


class Desk:
    """A store with `size` waiting runs. Each measure leaves as many as it found, and gives seconds."""

    def __init__(self, path: Path, size: int) -> None:
        self.size = size
        self._stalling = False
        self._middle = ""
        self.runtime = Runtime(
            [Agent("billing", model=FunctionModel(self._respond, record=False), tools=[refund])], store=path
        )

    async def _respond(self, request: Any) -> Any:
        if self._stalling:
            await asyncio.Event().wait()
        asks = request.messages[-1].content == "Refund order 7."
        return call(refund, order=7) if asks else say("Done.")

    async def add(self, count: int) -> str:
        """Gives the id of the last wait."""
        for first in range(0, count, _AT_ONCE):
            turns = (self.runtime.run("billing", "Refund order 7.") for _ in range(min(_AT_ONCE, count - first)))
            results = await asyncio.gather(*turns)
            assert all(result.status == "waiting" for result in results)
        return results[-1].waiting[0].id

    async def fill(self) -> None:
        self._middle = await self.add(self.size // 2 - 10)
        await self.add(self.size // 2 + 10)

    async def list_a_page(self) -> float:
        began = time.perf_counter()
        waits = await self.runtime.waits(after=self._middle, limit=PAGE)
        seconds = time.perf_counter() - began
        assert len(waits) == PAGE
        return seconds

    async def approve_one(self) -> float:
        [wait] = await self.runtime.waits(after=self._middle, limit=1)
        began = time.perf_counter()
        result = await self.runtime.approve(wait.id, by="staff")
        seconds = time.perf_counter() - began
        assert result.output == "Done."
        await self.add(1)
        return seconds

    async def recover(self, dead: int = DEAD) -> float:
        self._stalling = True
        await asyncio.gather(*(self.runtime.start("billing", "Hello.") for _ in range(dead)))
        await self.runtime.close(interrupt=True)
        self._stalling = False
        await self.runtime.waits(limit=1)
        began = time.perf_counter()
        results = await self.runtime.recover()
        seconds = time.perf_counter() - began
        assert [result.output for result in results] == ["Done."] * dead
        return seconds

    async def erase_one(self) -> float:
        await self.runtime.run("billing", "Hello.", principal="leaver")
        began = time.perf_counter()
        assert await self.runtime.erase("leaver") == 1
        return time.perf_counter() - began


def _live_blocks() -> int:
    gc.collect()
    return sys.getallocatedblocks()


async def _compare(what: str, step: Callable[[Desk], Awaitable[float]], times: int, few: Desk, many: Desk) -> Row:
    """The two take turns, so that a busy moment falls on both."""
    pairs = [(await step(few), await step(many)) for _ in range(times)]
    small, large = (median(seconds) * 1000 for seconds in zip(*pairs, strict=True))
    measured = f"{large:.2f} ms with {many.size:,}; {small:.2f} ms with {few.size} ({large / small:.2f}x)"
    return what, measured, "at most 2x", large <= 2 * small


async def _measure(folder: Path, size: int) -> list[Row]:
    few, many = Desk(folder / "few.db", FEW), Desk(folder / "many.db", size)
    async with few.runtime, many.runtime:
        await few.fill()
        before = _live_blocks()
        await many.fill()
        held = _live_blocks() - before
        rows: list[Row] = [
            (
                f"memory held by {size:,} waiting runs",
                f"{held:+,} Python allocations in all",
                "none per run",
                held < size / 20,
            ),
            await _compare(f"listing a page of {PAGE} waits", Desk.list_a_page, 200, few, many),
            await _compare("approving one wait, to the run's end", Desk.approve_one, 100, few, many),
            await _compare(f"recover() of {DEAD} dead runs, by waiting runs", Desk.recover, 9, few, many),
        ]
        costs = [f"{await many.recover(dead) * 1000:.1f} ms for {dead:,}" for dead in (0, 100, 1000)]
        rows.append((f"recover() among {size:,} waiting runs, by dead runs", "; ".join(costs), "", None))
        seconds, megabytes = await many.erase_one(), (folder / "many.db").stat().st_size / 1e6
        return [*rows, (f"erase(), which rewrites a file of {megabytes:.0f} MB", f"{seconds:.1f} s", "", None)]


def measure(size: int = MANY) -> list[Row]:
    with tempfile.TemporaryDirectory() as folder:
        return asyncio.run(_measure(Path(folder), size))


if __name__ == "__main__":
    for row in measure():
        print(*row, sep=" | ")
