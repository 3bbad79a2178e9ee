"""A caller's side of work that goes on in a task of its own, and so outlives a caller that is cancelled."""

import asyncio
from collections.abc import Callable
from typing import Any

from handrail.engine.feed import Feed
from handrail.runtime.result import Result


class Ticket:
    """`run` is known once the request is accepted. A caller that takes a handle is `streaming`, and is told of
    acceptance only when it is on disk. `result` stays None if the run was left to go on elsewhere."""

    __slots__ = (
        "_waiters",
        "done",
        "error",
        "feed",
        "input_accepted",
        "on_accept",
        "result",
        "run",
        "streaming",
        "was_busy",
    )

    def __init__(self, streaming: bool = False) -> None:
        self.streaming = streaming
        self.run: str | None = None
        self.feed: Feed | None = None
        self.input_accepted = True
        self.on_accept: Callable[[], None] | None = None
        self.done = self.was_busy = False
        self.result: Result[Any] | None = None
        self.error: BaseException | None = None
        self._waiters: list[asyncio.Future[None]] = []

    def accept(self, run: str | None, feed: Feed | None = None) -> None:
        self.run, self.feed = run, feed if self.streaming else None
        if self.on_accept:
            on_accept, self.on_accept = self.on_accept, None
            on_accept()
        if self.streaming:
            self._wake()

    def finish(self, result: Result[Any] | None = None, error: BaseException | None = None) -> None:
        if not self.done:
            self.done, self.result, self.error = True, result, error
            self.accept(self.run, self.feed)
            self._wake()

    async def accepted(self) -> str:
        while self.run is None and not self.done:
            await self._changed()
        if self.run is None:
            assert self.error is not None
            raise self.error
        return self.run

    async def finished(self) -> Result[Any] | None:
        while not self.done:
            await self._changed()
        if self.error:
            raise self.error
        return self.result

    def _changed(self) -> asyncio.Future[None]:
        self._waiters.append(waiter := asyncio.get_running_loop().create_future())
        return waiter

    def _wake(self) -> None:
        for waiter in self._waiters:
            if not waiter.done():
                waiter.set_result(None)
        self._waiters.clear()
