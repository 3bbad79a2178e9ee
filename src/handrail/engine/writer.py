"""A thread's one writer. An entry is folded as it is added, and the store's indexes are derived from the fold."""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable, Iterable, Sequence

from handrail.engine.feed import Feed
from handrail.engine.ids import new_id
from handrail.engine.opening import no_such_thread
from handrail.journal import entries as e
from handrail.journal.thread import Thread
from handrail.stores.protocol import Commit, Row, RunRecord, Stale, Store, ThreadRecord

_ROWS_PER_READ = 1024


async def stored_rows(
    store: Store, thread: str, journal: str, start: int, limit: int = 32
) -> AsyncGenerator[list[Row]]:
    """A journal's rows from `start` on, in pages that grow, so that neither a few nor many cost much."""
    while True:
        rows = await store.rows(journal, start, limit)
        for seq, row in enumerate(rows, start):
            if row.seq != seq:
                raise e.damaged(thread, seq)
        yield rows
        if len(rows) < limit:
            return
        start, limit = start + limit, min(limit * 4, _ROWS_PER_READ)


async def load_thread(store: Store, record: ThreadRecord, known: Thread | None = None) -> Thread:
    """Folds a thread, going on from `known` if that is an earlier state of it."""
    usable = known and known.journal == record.journal and known.head >= record.base
    thread = known if known and usable else Thread(record.id, record.journal, record.base)
    async for rows in stored_rows(store, record.id, record.journal, thread.head, _ROWS_PER_READ):
        for row in rows:
            thread.fold(row.body)
    if thread.run is None:
        now = await store.thread(record.id)
        raise e.damaged(record.id, thread.head) if now and now.journal == record.journal else no_such_thread(record.id)
    return thread


class Writer:
    """`next` is the commit being gathered. After a failed commit the fold is ahead of the store, so the writer
    refuses to go on and its thread must be loaded again. One with no feed is not going to work on the run."""

    __slots__ = (
        "_charged",
        "_entries",
        "_failure",
        "_flying",
        "_indexed",
        "_turnstile",
        "_waits",
        "feed",
        "keeps_run",
        "landed",
        "next",
        "on_landing",
        "store",
        "thread",
        "unheard",
    )

    def __init__(self, store: Store, thread: Thread, feed: Feed | None = None, first: Commit | None = None) -> None:
        self.store = store
        self.thread = thread
        self.feed = feed
        self.next = first or Commit()
        self.landed = False
        self.on_landing: Callable[[], None] | None = None
        self.keeps_run = False
        self.unheard: Sequence[Row] = ()
        self._entries: list[e.Entry] = []
        self._failure: BaseException | None = None
        self._flying = False
        self._turnstile: asyncio.Event | None = None
        self._indexed: str | None = None
        continues = thread.run if self.next.step == "update" or self.next.run else None
        self._charged = continues.committed_micros + continues.earmarked if continues else 0
        self._waits = tuple(continues.waits) if continues else ()

    def add(self, entry: e.Entry, sync: bool = False) -> None:
        if self.feed and self.feed.on_entry:
            self.feed.on_entry(entry)
        self.thread.apply(entry)
        self._entries.append(entry)
        if sync:
            self.next.sync = True

    @property
    def has_failed(self) -> bool:
        return self._failure is not None

    async def flush(self) -> None:
        """Returns once everything added so far is committed."""
        while self._flying:
            self._turnstile = self._turnstile or asyncio.Event()
            await self._turnstile.wait()
        if self._failure:
            raise self._failure
        if self._entries:
            await self._send(self._gather())

    async def reserve(self, micros: int) -> bool:
        """Sets money aside in every budget, unless one cannot cover it. This entry is folded only once it lands."""
        while self._entries or self._flying or self._failure:
            await self.flush()
        thread, entry = self.thread, e.Reserved(micros)
        row = Row(thread.journal, thread.head, time.time(), e.encode([entry]))
        try:
            await self._send(Commit((row,), budgets=tuple(thread.facts.budgets), charge=micros, within_limits=True))
        except Stale:
            # If the cause was another writer, the commit that ends the run is refused too.
            self._failure = None
            return False
        thread.apply(entry)
        thread.head += 1
        self._charged += micros
        return True

    async def move(self, to_thread: str, with_messages_of: Iterable[str]) -> None:
        """Ends this thread and begins the next in one commit, so that no crash can fall between the two."""
        target = Thread(to_thread, new_id())
        self.add(e.Moved(target.id, target.journal))
        snapshot = self.thread.snapshot(with_messages_of, moving=True)
        commit = self._gather()
        source, self.thread = self.thread, target
        target.apply(snapshot)
        now = commit.rows[0].time
        commit.rows = (*commit.rows, Row(target.journal, 0, now, e.encode([snapshot])))
        commit.thread, commit.new_thread = _thread_record(source, now), _thread_record(target, now)
        commit.run = self._run_record()
        target.head = 1
        await self._send(commit)

    def _gather(self) -> Commit:
        thread, commit, now = self.thread, self.next, time.time()
        run = thread.run
        assert run is not None
        commit.rows = (Row(thread.journal, thread.head, now, e.encode(self._entries)),)
        if thread.head == 0:
            commit.new_thread = _thread_record(thread, now)
        if run.status != self._indexed:
            self._indexed = run.status
            commit.run = commit.run or self._run_record()
            if run.status != "running" and thread.head:
                commit.thread = _thread_record(thread, now)
        if run.status in ("failed", "cancelled") and run.started and not run.progress.total.handoffs:
            commit.freed_keys = (run.started.packet_key,) if run.started.packet_key else ()
        if run.waits or self._waits:
            commit.opened = [wait for name, wait in run.waits.items() if name not in self._waits]
            commit.closed = [name for name in self._waits if name not in run.waits]
            self._waits = tuple(run.waits)
        if thread.facts.budgets:
            commit.budgets = tuple(thread.facts.budgets)
            commit.charge = run.committed_micros + run.earmarked - self._charged
            self._charged += commit.charge
        thread.head += 1
        self._entries, self.next = [], Commit()
        return commit

    async def _send(self, commit: Commit) -> None:
        self._flying = True
        try:
            await self.store.commit(commit)
        except BaseException as error:
            self._failure, self.unheard = error, () if isinstance(error, Stale) else commit.rows
            raise
        finally:
            self._flying = False
            if self._turnstile:
                self._turnstile.set()
                self._turnstile = None
        if self.feed:
            for row in commit.rows:
                self.feed.publish(row)
        if not self.landed:
            self.landed = True
            if self.on_landing:
                self.on_landing()

    def _run_record(self) -> RunRecord:
        thread, run, who = self.thread, self.thread.run, self.thread.principal
        assert run is not None
        is_mine = self.keeps_run or (run.status == "running" and self.feed is not None)
        owner = self.store.owner if is_mine else None
        where = (thread.facts.root, run.progress.origin, thread.id)
        return RunRecord(run.id, *where, who.tenant, who.subject, run.status, owner, thread.journal, thread.head)


def _thread_record(thread: Thread, now: float) -> ThreadRecord:
    who, moved_to = thread.principal, thread.moved.thread if thread.moved else None
    return ThreadRecord(
        thread.id,
        thread.journal,
        thread.facts.root,
        who.tenant,
        who.subject,
        thread.holder,
        moved_to,
        thread.base,
        now,
        now,
    )
