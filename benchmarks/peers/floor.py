"""The limit: the least a Python loop can do and still validate arguments and journal every step.

No grants, limits, events or recovery. Commits from concurrent turns share one transaction, and only the
intent to write and the final answer are synced to disk.
"""

import asyncio
import sqlite3
from contextlib import asynccontextmanager

import msgspec
from pydantic import validate_call

from benchmarks.peers import workload as c

TOOLS = {"lookup_customer": validate_call(c.lookup_customer), "refund": validate_call(c.refund)}


class Peer:
    def __init__(self, directory):
        self.db = directory and sqlite3.connect(f"{directory}/j.db", isolation_level=None)
        self.rows, self.flushed, self.sync = [], None, False
        if self.db:
            self.db.execute("PRAGMA journal_mode=WAL")
            self.db.execute("CREATE TABLE journal(id INTEGER PRIMARY KEY, thread, entry)")
            self.db.execute("CREATE INDEX by_thread ON journal(thread)")

    async def commit(self, thread, entry, sync=False):
        if not self.db:
            return
        self.rows.append((thread, msgspec.json.encode(entry)))
        self.sync |= sync
        if not self.flushed:
            loop = asyncio.get_running_loop()
            self.flushed = loop.create_future()
            loop.call_soon(self.flush)
        await self.flushed

    def flush(self):
        self.db.execute(f"PRAGMA synchronous={'FULL' if self.sync else 'NORMAL'}")
        self.db.execute("BEGIN IMMEDIATE")
        self.db.executemany("INSERT INTO journal(thread, entry) VALUES (?, ?)", self.rows)
        self.db.execute("COMMIT")
        self.flushed.set_result(None)
        self.rows, self.flushed, self.sync = [], None, False

    async def turn(self, thread, text):
        agent, last = "triage", None
        await self.commit(thread, {"user": text})
        while True:
            name, arguments = await c.decide(agent, last)
            await self.commit(thread, {"call": name, "arguments": arguments}, sync=name in ("refund", "final"))
            if name == "final":
                return c.FINAL
            if name == "handoff":
                agent = "billing"
            else:
                last = await TOOLS[name](**arguments)
                await self.commit(thread, {"result": last})


@asynccontextmanager
async def open_peer(directory, variant):
    yield Peer(directory)
