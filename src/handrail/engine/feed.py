"""What a run commits and what its models say, for readers in the same process."""

import asyncio
from collections.abc import Callable

from msgspec import Struct

from handrail.journal.entries import Entry
from handrail.messages import storable
from handrail.stores.protocol import Row


class Delta(Struct, frozen=True, gc=False):
    """A piece of an answer. None takes back those since the model call began."""

    agent: str
    text: str | None


class Feed:
    """It only grows, and each reader keeps its own place in it, so a slow reader holds up nothing."""

    __slots__ = ("_waiters", "closed", "items", "on_entry", "on_publish", "start", "streaming")

    def __init__(self, journal: str, seq: int, streaming: bool) -> None:
        self.start = (journal, seq)
        self.items: list[Row | Delta] = []
        self.streaming = streaming
        self.closed = False
        # Called with each entry before it is folded, in the task that goes on to do what the entry announces.
        self.on_entry: Callable[[Entry], None] | None = None
        self.on_publish: Callable[[], None] | None = None
        self._waiters: list[asyncio.Future[None]] = []

    def publish(self, item: Row | Delta) -> None:
        self.items.append(item)
        if self.on_publish:
            self.on_publish()
        if self._waiters:
            self._wake()

    def close(self) -> None:
        self.closed = True
        self._wake()

    def place_of(self, journal: str, seq: int) -> int | None:
        """Where a reader goes on that has folded every row before this one."""
        if (journal, seq) == self.start:
            return 0
        rows = ((index, item) for index, item in enumerate(self.items) if isinstance(item, Row))
        return next((index + 1 for index, row in rows if (row.journal, row.seq + 1) == (journal, seq)), None)

    async def changed(self) -> None:
        if not self.closed:
            self._waiters.append(waiter := asyncio.get_running_loop().create_future())
            await waiter

    async def ended(self) -> None:
        while not self.closed:
            await self.changed()

    def _wake(self) -> None:
        waiters, self._waiters = self._waiters, []
        for waiter in waiters:
            if not waiter.done():
                waiter.set_result(None)


class AgentText:
    """The stream that a model writes to."""

    __slots__ = ("_agent", "_feed", "written")

    def __init__(self, feed: Feed, agent: str) -> None:
        self._feed = feed
        self._agent = agent
        self.written = False

    def write(self, text: str) -> None:
        if text:
            self.written = True
            self._feed.publish(Delta(self._agent, storable(text)))

    def discard(self) -> None:
        if self.written:
            self.written = False
            self._feed.publish(Delta(self._agent, None))
