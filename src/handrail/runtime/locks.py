"""First-come locks by name, which take no memory while they are free."""

import asyncio
from collections import deque


class Locks:
    def __init__(self) -> None:
        self._held: dict[str, deque[asyncio.Future[None]] | None] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._held

    async def acquire(self, name: str) -> None:
        if name not in self._held:
            self._held[name] = None
            return
        line = self._held[name] = self._held[name] or deque()
        line.append(turn := asyncio.get_running_loop().create_future())
        try:
            await turn
        except asyncio.CancelledError:
            if not turn.cancelled():
                self.release(name)
            raise

    def release(self, name: str) -> None:
        line = self._held[name]
        while line:
            if not (turn := line.popleft()).done():
                turn.set_result(None)
                return
        del self._held[name]
