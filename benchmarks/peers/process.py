"""One peer in a process of its own. It reads the name of a measurement on each line, and answers with a number."""

import asyncio
import gc
import importlib
import itertools
import sqlite3
import sys
import tempfile
from contextlib import AsyncExitStack, closing
from pathlib import Path

import uvloop

from benchmarks.peers import workload
from benchmarks.peers.workload import checked, per_call, per_second, status_kib, timed


def disk_bytes(directory):
    """Bytes stored, with any write-ahead log folded into its database first."""
    for path in Path(directory).glob("*.db"):
        with closing(sqlite3.connect(path)) as db:
            db.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    return sum(
        path.stat().st_size for path in Path(directory).rglob("*") if path.is_file() and path.suffix != ".db-shm"
    )


class Measurements:
    def __init__(self, module, variant, stack):
        self.open_peer = lambda directory: stack.enter_async_context(module.open_peer(directory, variant))
        self.directory = stack.enter_context(tempfile.TemporaryDirectory())
        self.peer = None

    async def open_in_memory(self):
        self.peer = await self.open_peer(None)
        return await self.turn_ms()

    async def open_on_disk(self):
        self.peer = await self.open_peer(self.directory)
        return await self.turn_ms()

    async def turn_ms(self):
        return 1e3 * await per_call(lambda: checked(self.peer))

    async def turns_a_second(self):
        return await per_second(lambda: checked(self.peer))

    async def age_a_thread(self):
        """Takes one thread to turn 197, and gives the bytes that a turn added."""
        before = disk_bytes(self.directory)
        for _ in range(197):
            await checked(self.peer, "long")
        return (disk_bytes(self.directory) - before) / 197

    async def old_turn_ms(self):
        return 1e3 * await timed(lambda: checked(self.peer, "long"))

    async def kib_in_flight(self, runs=1000):
        self.peer = await self.open_peer(None)
        parked, all_parked, release = itertools.count(1), asyncio.Event(), asyncio.Event()

        async def park():
            if next(parked) == runs:
                all_parked.set()
            await release.wait()

        for _ in range(20):
            await checked(self.peer)
        gc.collect()
        before, workload.model_hook = status_kib("VmRSS"), park
        tasks = [asyncio.create_task(checked(self.peer)) for _ in range(runs)]
        await all_parked.wait()
        gc.collect()
        grown = status_kib("VmRSS") - before
        release.set()
        await asyncio.gather(*tasks)
        return grown / runs

    async def first_turn(self):
        await checked(await self.open_peer(None))
        return 0


async def serve(name, variant):
    async with AsyncExitStack() as stack:
        measurements = Measurements(importlib.import_module(f"benchmarks.peers.{name}"), variant, stack)
        for line in sys.stdin:
            print(await getattr(measurements, line.strip())(), flush=True)


if __name__ == "__main__":
    uvloop.run(serve(*sys.argv[1:]))
