"""The runs that this process is working on: starting them, stopping them, and knowing whose a run is."""

import asyncio
from collections.abc import Callable, Coroutine, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any, Protocol

from handrail.engine.deployment import Deployment
from handrail.engine.execution import Execution, log
from handrail.engine.feed import Feed
from handrail.engine.loop import drive
from handrail.engine.writer import Writer
from handrail.errors import HandrailError
from handrail.journal import entries as e
from handrail.journal.thread import Thread
from handrail.runtime.result import Result
from handrail.runtime.threads import Threads
from handrail.runtime.ticket import Ticket
from handrail.stores.protocol import Commit, RunRecord, Stale, Store

_CANCEL_POLL_SECONDS = 0.1
_DISOWN_RETRY_SECONDS = 0.5


class Tracer(Protocol):
    def current_span(self) -> str | None:
        """The caller's span, which goes with a turn to whichever process runs it."""

    def following(self, x: Execution, resumed: bool) -> AbstractContextManager[None]:
        """Open for as long as this process works on the run."""


class Driver:
    """`observers` are told of each run as work on it starts, and can follow its feed."""

    def __init__(self, store: Store, deployment: Deployment) -> None:
        self.store = store
        self.deployment = deployment
        self.threads = Threads(store)
        self.live: dict[str, Execution] = {}
        self.observers: list[Callable[[Execution], None]] = []
        self.tracer: Tracer | None = None
        self.uses_workers = False
        self.stopping = False
        self._straggling: set[str] = set()
        self._work: set[asyncio.Task[None]] = set()
        self._chores: set[asyncio.Task[None]] = set()
        self._cancel_watch: asyncio.Task[None] | None = None
        self._watchers: dict[str, set[asyncio.Future[None]]] = {}

    def spawn(self, ticket: Ticket, work: Coroutine[Any, Any, None]) -> Ticket:
        task = asyncio.get_running_loop().create_task(self._serve(ticket, work))
        self._work.add(task)
        return ticket

    async def _serve(self, ticket: Ticket, work: Coroutine[Any, Any, None]) -> None:
        try:
            await work
            ticket.finish()
        except asyncio.CancelledError:
            ticket.finish(error=HandrailError("CONFLICT", "the runtime stopped first; recover() continues the run"))
        except BaseException as error:
            if ticket.done or (ticket.streaming and ticket.run):
                log.error(
                    "work on run %s stopped: %s", ticket.run, error, exc_info=not isinstance(error, HandrailError)
                )
            ticket.finish(error=error)
            if isinstance(error, KeyboardInterrupt | SystemExit):
                raise
        finally:
            self._work.discard(asyncio.current_task())

    async def run(self, thread: Thread, entries: Sequence[e.Entry], first: Commit, ticket: Ticket | None) -> None:
        """Adds the entries that begin or resume a run, and drives it. Raises `Stale` if they are refused."""
        feed = Feed(thread.journal, thread.head, ticket is not None and ticket.streaming)
        writer = Writer(self.store, thread, feed, first)
        for entry in entries:
            writer.add(entry)
        x = Execution(self.deployment, writer, feed)
        run = x.run.id
        if self.stopping:
            raise asyncio.CancelledError
        if ticket:
            writer.on_landing = lambda: ticket.accept(run, feed)
        self.live[run] = x
        self.wake(run)
        for observe in self.observers:
            observe(x)
        if self._cancel_watch is None or self._cancel_watch.done():
            self._cancel_watch = self._chore(self._watch_for_cancels())
        try:
            with self.tracer.following(x, isinstance(entries[-1], e.Resumed)) if self.tracer else nullcontext():
                await drive(x)
        except Stale:
            if x.writer.landed:
                return
            raise
        except BaseException:
            self._chore(self._let_go(x))
            raise
        finally:
            del self.live[run]
            feed.close()
            if x.stragglers:
                self._straggling.add(run)
                self._chore(self._let_go(x))
        if ticket and x.run.started and x.run.status != "running":
            ticket.finish(Result.of(x.run, self.deployment.graph))
        self.threads.give_back(x.thread)

    async def is_live(self, run: RunRecord) -> bool:
        """Whether some process is known to be at work on the run."""
        if run.owner == self.store.owner:
            return run.id in self.live or run.id in self._straggling
        return run.owner is not None and await self.store.is_alive(run.owner)

    async def next_change(self, run: str, seconds: float) -> None:
        """Returns when this process touches the run, or else after a time, since another may have."""
        loop = asyncio.get_running_loop()
        watchers = self._watchers.setdefault(run, set())
        watchers.add(watcher := loop.create_future())
        try:
            await asyncio.wait((watcher,), timeout=seconds)
        finally:
            watchers.discard(watcher)
            if not watchers and self._watchers.get(run) is watchers:
                del self._watchers[run]

    def wake(self, run: str) -> None:
        for watcher in self._watchers.pop(run, ()):
            watcher.set_result(None)

    async def drain(self, interrupt: bool) -> None:
        """Waits for the work in hand. With `interrupt`, only writes in flight are waited for."""
        try:
            if not interrupt:
                await self._until_idle()
        finally:
            try:
                self.stopping = True
                for x in self.live.values():
                    x.interrupt("drain")
                await self._until_idle()
            finally:
                for task in (*self._work, *self._chores):
                    task.cancel()
                await asyncio.gather(*self._work, *self._chores, return_exceptions=True)
                self._work.clear()
                self.stopping = False

    async def _until_idle(self) -> None:
        while pending := [task for task in self._work if not task.done()]:
            await asyncio.wait(pending)

    def _chore(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.get_running_loop().create_task(work)
        self._chores.add(task)
        task.add_done_callback(self._chores.discard)
        return task

    async def _watch_for_cancels(self) -> None:
        while True:
            await asyncio.sleep(_CANCEL_POLL_SECONDS)
            if not self.live:
                return
            with suppress(HandrailError):
                for run in await self.store.cancel_requests():
                    if x := self.live.get(run):
                        x.interrupt("cancel")

    async def _let_go(self, x: Execution) -> None:
        """Tells other processes that this one, though alive, is no longer at work on a run."""
        run = x.run.id
        await asyncio.gather(*map(asyncio.wrap_future, x.stragglers), return_exceptions=True)
        self._straggling.discard(run)
        while run not in self.live:
            try:
                await self.store.disown(run)
                return
            except HandrailError:
                await asyncio.sleep(_DISOWN_RETRY_SECONDS)
