"""Turns on one conversation run one after another, whichever process they come from."""

import asyncio
import time
from contextlib import suppress
from typing import Literal

from handrail.engine.opening import OutOfReach, Turn, choose_agent, no_such_thread
from handrail.errors import HandrailError
from handrail.journal import entries as e
from handrail.journal.thread import Thread
from handrail.journal.values import UNDER_WAY, Failure
from handrail.runtime import appending
from handrail.runtime.driver import Driver
from handrail.runtime.locks import Locks
from handrail.runtime.ticket import Ticket
from handrail.runtime.unbegun import UNREADABLE, Unbegun
from handrail.stores.protocol import Commit, RunRecord, Stale, belongs_to

POLL_SECONDS = 0.02
SLOWEST_POLL_SECONDS = 0.25

Outcome = Literal["more", "busy", "idle"]


class Scheduler:
    """`writers` is held, by a conversation's root thread, while this process appends to it. `arrivals` is held
    from when a turn arrives until it has begun or is queued, which keeps turns in their order."""

    def __init__(self, driver: Driver) -> None:
        self.driver = driver
        self.store = driver.store
        self.threads = driver.threads
        self.writers = Locks()
        self._arrivals = Locks()

    async def submit(self, turn: Turn, ticket: Ticket) -> None:
        await self._arrivals.acquire(turn.thread)
        ticket.on_accept = lambda: self._arrivals.release(turn.thread)
        if await self._begin_on_a_guess(turn, ticket):
            return None
        while True:
            if earlier := await self._earlier_run(turn):
                ticket.accept(earlier.id)
                return await self.work(earlier.id, earlier)
            root = await self._root_of(turn)
            try:
                if await self._begin_if_free(root, turn, ticket):
                    return None
                queued = await self._queue(turn, root, self.store.owner, ticket.streaming)
            except Stale:
                continue
            ticket.accept(turn.run)
            return await self.work(turn.run, queued, ticket)

    async def enqueue(self, turn: Turn, ticket: Ticket) -> None:
        await self._arrivals.acquire(turn.thread)
        ticket.on_accept = lambda: self._arrivals.release(turn.thread)
        while not (record := await self._earlier_run(turn)):
            root = await self._root_of(turn)
            await self._check_agent(turn, root)
            with suppress(Stale):
                record = await self._queue(turn, root, None, sync=True)
                break
        assert record is not None
        ticket.accept(record.id)

    async def _check_agent(self, turn: Turn, root: str) -> None:
        """Refuses at once a turn that no agent could take, unless work ahead of it may yet change the holder."""
        deployment = self.driver.deployment
        names_entries = turn.agent and {turn.agent, turn.default} <= {None, *deployment.graph.entries}
        if turn.entry_agents is not None or not names_entries:
            thread = await self.threads.load(turn.thread, turn.follows_moves)
            if not (thread.moved or await self.store.unfinished(root, 1)):
                choose_agent(deployment, thread, turn)
            self.threads.give_back(thread)

    async def _begin_on_a_guess(self, turn: Turn, ticket: Ticket) -> bool:
        """Most turns find their thread idle and as this process last saw it, so they begin with no read."""
        thread = self.threads.guess(turn.thread)
        root = thread.facts.root
        if root in self.writers:
            return False
        await self.writers.acquire(root)
        try:
            await appending.take_turn(self.driver, thread, turn, ticket, "begin")
        except (Stale, HandrailError) as error:
            if ticket.run or getattr(error, "code", None) == "STORAGE_UNAVAILABLE":
                raise
            return False
        finally:
            self.writers.release(root)
        return True

    async def _begin_if_free(self, root: str, turn: Turn, ticket: Ticket) -> bool:
        if await self.store.unfinished(root, 1) or root in self.writers:
            return False
        await self.writers.acquire(root)
        try:
            thread = await self.threads.load(turn.thread, turn.follows_moves)
            if _must_queue(thread, turn):
                return False
            await appending.take_turn(self.driver, thread, turn, ticket, "begin")
            return True
        finally:
            self.writers.release(root)

    async def _earlier_run(self, turn: Turn) -> RunRecord | None:
        """The run that one of the turn's keys already stands for."""
        for key in turn.keys:
            if used := await self.store.key(key.hash):
                record = await self.store.run(used.run)
                if record is None:
                    raise HandrailError("CONFLICT", "this key or packet was used by a run that has since been removed")
                if used.digest != key.digest:
                    raise HandrailError(
                        "CONFLICT", f"this key or packet id was used by run {used.run} with other input"
                    )
                return record
        return None

    async def _root_of(self, turn: Turn) -> str:
        record = await self.threads.record(turn.thread, follow=False)
        if record and not belongs_to(record, turn.principal):
            raise no_such_thread(turn.thread)
        return record.root if record else turn.thread

    async def _queue(self, turn: Turn, root: str, owner: str | None, sync: bool) -> RunRecord:
        record = Unbegun(turn).record(turn, root, turn.thread, "queued", owner)
        await self.store.commit(Commit(sync=sync, run=record, step="queue", keys=turn.keys, dispatch=owner is None))
        return record

    async def work(self, until: str | None, on: RunRecord, ticket: Ticket | None = None, patient: bool = True) -> None:
        """Does a conversation's unfinished work in order, until this run has stopped or nothing can be done.

        While another is at work on it, a patient caller waits its turn. For any other, the ticket says `was_busy`.
        """
        while patient or on.root not in self.writers:
            if until and (record := await self.store.run(until)) and record.status not in ("queued", "running"):
                return
            await self.writers.acquire(on.root)
            try:
                outcome = await self._advance(on, until, ticket)
            except Stale:
                outcome = "more"
            finally:
                self.writers.release(on.root)
            if self.driver.stopping:
                raise asyncio.CancelledError
            if outcome == "idle":
                return
            if outcome == "busy":
                if not patient:
                    break
                await asyncio.sleep(POLL_SECONDS)
        if ticket:
            ticket.was_busy = True

    async def _advance(self, on: RunRecord, until: str | None, ticket: Ticket | None) -> Outcome:
        """Does the oldest piece of work: continues a dead run, lapses a wait, or takes or refuses a queued turn."""
        unfinished = await self.store.unfinished(on.root, 2)
        first = unfinished[0] if unfinished else on
        if until and first.id > until:
            return "idle"
        if unfinished and first.status == "running" and await self.driver.is_live(first):
            return "busy"
        queued = next((record for record in unfinished if record.status == "queued"), None)
        turn, thread = Unbegun.of(queued).turn if queued else None, None
        try:
            thread = await self.threads.load(first.thread, follow=True)
            if thread.run and (thread.run.status == "running" or _must_lapse(thread, turn)):
                return await self._continue(thread)
            if queued and turn is None:
                raise UNREADABLE.error()
            if turn and not _must_queue(thread, turn):
                if thread.id != turn.thread and not turn.follows_moves:
                    thread = await self.threads.load(turn.thread, follow=False)
                await appending.take_turn(self.driver, thread, turn, ticket if turn.run == until else None, "claim")
                return "more"
            # The oldest turn stays behind the wait, but the caller's own may be one that will not.
            mine = await self.store.run(until) if turn and until else None
            if mine and (later := Unbegun.of(mine).turn) and later.if_waiting != "queue":
                queued, turn = mine, later
                await appending.withdraw(self.driver, thread, later)
                return "more"
        except HandrailError as error:
            if queued is None or not _is_final(error, queued, turn, thread, asked_for=until is not None):
                raise
            await appending.dismiss(self.driver, queued, "failed", Unbegun(error=Failure.of(error)))
            return "more"
        self.threads.give_back(thread)
        return "idle"

    async def _continue(self, thread: Thread) -> Outcome:
        assert thread.run is not None
        record = await self.store.run(thread.run.id)
        if record and record.status == "running" and await self.driver.is_live(record):
            return "busy"
        if record and record.status not in UNDER_WAY and await self.store.head(thread.journal) == thread.head:
            raise e.damaged(thread.id, thread.head)  # It ended, so the row that says so is lost.
        await appending.resume(self.driver, thread, expired(thread), None)
        return "more"

    async def is_abandoned(self, record: RunRecord) -> bool:
        """Whether an unfinished run may have nobody to take it further."""
        if record.status != "queued":
            return record.status == "running" and not await self.driver.is_live(record)
        turn = Unbegun.of(record).turn
        if record.owner is None:
            return False  # It was enqueued, so it is a worker's.
        is_mine = record.owner == self.store.owner
        return not turn or turn.if_waiting == "queue" or is_mine or not await self.store.is_alive(record.owner)


def expired(thread: Thread) -> list[e.Entry]:
    waits = thread.run.waits.values() if thread.run else ()
    return [e.Answered(wait.id, "expired") for wait in waits if wait.expires_at and wait.expires_at <= time.time()]


def _is_final(
    error: HandrailError, queued: RunRecord, turn: Turn | None, thread: Thread | None, asked_for: bool
) -> bool:
    """Whether an error means that a queued turn can never run."""
    if error.code == "STORAGE_UNAVAILABLE":
        return isinstance(error, e.Damaged)
    if isinstance(error, OutOfReach):
        return True
    if thread and thread.run and not thread.run.ended and turn and turn.if_waiting == "queue":
        return False
    # This process's definitions may not be those that the turn was meant for, if it merely came across it.
    return asked_for or queued.owner is None or error.code not in ("DEFINITION_CHANGED", "PERMISSION_DENIED")


def _must_lapse(thread: Thread, turn: Turn | None) -> bool:
    """Whether a run must first be told that its wait expired. A turn that withdraws the wait spares it that."""
    return bool(expired(thread)) and not (turn and turn.if_waiting == "withdraw")


def _must_queue(thread: Thread, turn: Turn) -> bool:
    run = thread.run
    if run is None or thread.moved:
        return False
    if run.status == "running" or _must_lapse(thread, turn):
        return True
    kinds = {wait.kind for wait in run.waits.values()}
    return turn.if_waiting == "queue" and bool(kinds) and "person" not in kinds
