"""A minimal SQLite store, for peers that only export their state (WAL, synchronous=FULL)."""

import asyncio
import sqlite3
from concurrent.futures import ThreadPoolExecutor


class Store:
    def __init__(self, directory):
        self.worker = ThreadPoolExecutor(1)
        self.db = sqlite3.connect(f"{directory}/s.db", check_same_thread=False)
        self.db.executescript("PRAGMA journal_mode=WAL; CREATE TABLE IF NOT EXISTS state(thread PRIMARY KEY, body)")

    async def load(self, thread):
        def read():
            row = self.db.execute("SELECT body FROM state WHERE thread=?", (thread,)).fetchone()
            return row and row[0]

        return await asyncio.get_running_loop().run_in_executor(self.worker, read)

    async def save(self, thread, body):
        def write():
            self.db.execute("INSERT OR REPLACE INTO state VALUES (?, ?)", (thread, body))
            self.db.commit()

        await asyncio.get_running_loop().run_in_executor(self.worker, write)
