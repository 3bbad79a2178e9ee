"""Folded threads, kept between turns so that a turn does not cost more as its thread ages."""

from collections import OrderedDict

from handrail.engine.ids import new_id
from handrail.engine.writer import load_thread
from handrail.errors import HandrailError
from handrail.journal.thread import Thread
from handrail.stores.protocol import Store, ThreadRecord

MAX_THREADS = 512
MAX_BYTES = 64 * 2**20


class Threads:
    """A thread is taken out while it is worked on, and given back only if all its entries were committed.

    What is kept may be out of date. That is safe, since the store refuses a row that does not follow its last.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self._idle: OrderedDict[str, tuple[Thread, int]] = OrderedDict()
        self._bytes = 0

    def guess(self, thread_id: str) -> Thread:
        """The thread as it was last seen here, or else as if it were new."""
        return self._take(thread_id) or Thread(thread_id, new_id())

    async def record(self, thread_id: str, follow: bool) -> ThreadRecord | None:
        record = await self._store.thread(thread_id)
        while follow and record and record.moved_to:
            moved_to = record.moved_to
            if (record := await self._store.thread(moved_to)) is None:
                raise HandrailError("NOT_FOUND", f"thread {thread_id} moved to {moved_to}, which has been deleted")
        return record

    async def load(self, thread_id: str, follow: bool) -> Thread:
        while True:
            record = await self.record(thread_id, follow)
            if record is None:
                return Thread(thread_id, new_id())
            thread = await load_thread(self._store, record, self._take(record.id))
            if not (follow and thread.moved):
                return thread

    def give_back(self, thread: Thread) -> None:
        self._take(thread.id)
        run = thread.run
        if run is None or run.status == "running" or run.waits:
            return
        run.messages = []
        size = thread.conversation.size + sum(
            map(len, (*thread.facts.state.values(), *thread.facts.artifacts.values()))
        )
        self._idle[thread.id] = (thread, size)
        self._bytes += size
        while len(self._idle) > MAX_THREADS or self._bytes > MAX_BYTES:
            self._bytes -= self._idle.popitem(last=False)[1][1]

    def forget(self) -> None:
        self._idle.clear()
        self._bytes = 0

    def _take(self, thread_id: str) -> Thread | None:
        thread, size = self._idle.pop(thread_id, (None, 0))
        self._bytes -= size
        return thread
