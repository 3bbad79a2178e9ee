"""Turns on one conversation run one after another, whichever process they come from."""

import asyncio
import time
from contextlib import suppress
from typing import Literal

from msgspec import Struct, json
from msgspec.structs import replace

from handrail.engine.loop import end
from handrail.engine.opening import Turn, check_resumable, choose_agent, no_such_thread, opening_entries
from handrail.engine.writer import Writer
from handrail.errors import HandrailError
from handrail.journal import entries as e
from handrail.journal.thread import Thread
from handrail.journal.values import UNDER_WAY, Failure, Status
from handrail.runtime.driver import Driver
from handrail.runtime.locks import Locks
from handrail.runtime.ticket import Ticket
from handrail.stores.protocol import Commit, RunRecord, Stale

POLL_SECONDS = 0.02

Step = Literal["begin", "claim"]
Outcome = Literal["more", "busy", "idle"]

_UNREADABLE = Failure("INVALID_INPUT", "the stored request of this turn cannot be read; send it again")


class Unbegun(Struct, frozen=True, omit_defaults=True):
    """What a run's record holds in place of a journal: its turn, why that was refused, or the run that stands
    for it."""

    turn: Turn | None = None
    error: Failure | None = None
    same_as: str | None = None
    input_accepted: bool = True

    @classmethod
    def of(cls, record: RunRecord) -> "Unbegun":
        try:
            return json.decode(record.request or b"{}", type=cls)
        except (ValueError, HandrailError):
            return cls(error=_UNREADABLE)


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
            if earlier := await self.earlier_run(turn):
                ticket.accept(earlier.id)
                return await self.work(earlier.id, earlier)
            root = await self.root_of(turn)
            try:
                if await self._begin_if_free(root, turn, ticket):
                    return None
                queued = await self.queue(turn, root, self.store.owner, ticket.streaming)
            except Stale:
                continue
            ticket.accept(turn.run)
            return await self.work(turn.run, queued, ticket)

    async def enqueue(self, turn: Turn, ticket: Ticket) -> None:
        await self._arrivals.acquire(turn.thread)
        ticket.on_accept = lambda: self._arrivals.release(turn.thread)
        while not (record := await self.earlier_run(turn)):
            root = await self.root_of(turn)
            if turn.agent is None or not {turn.agent, turn.default} <= {None, *self.driver.deployment.graph.entries}:
                thread = await self.threads.load(turn.thread, turn.follows_moves)
                if not (thread.moved or await self.store.unfinished(root, 1)):
                    choose_agent(self.driver.deployment, thread, turn)
            with suppress(Stale):
                record = await self.queue(turn, root, None, sync=True)
                break
        assert record is not None
        ticket.accept(record.id)

    async def _begin_on_a_guess(self, turn: Turn, ticket: Ticket) -> bool:
        """Most turns find their thread idle and as this process last saw it, so they begin with no read."""
        thread = self.threads.guess(turn.thread)
        root = thread.facts.root
        if root in self.writers:
            return False
        await self.writers.acquire(root)
        try:
            await self._take(thread, turn, ticket, "begin")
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
            await self._take(thread, turn, ticket, "begin")
            return True
        finally:
            self.writers.release(root)

    async def earlier_run(self, turn: Turn) -> RunRecord | None:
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

    async def root_of(self, turn: Turn) -> str:
        record = await self.threads.record(turn.thread, follow=False)
        if record and (record.tenant, record.subject) != (turn.principal.tenant, turn.principal.subject):
            raise no_such_thread(turn.thread)
        return record.root if record else turn.thread

    async def queue(self, turn: Turn, root: str, owner: str | None, sync: bool) -> RunRecord:
        who, where = (turn.principal.tenant, turn.principal.subject), (root, turn.thread, turn.thread)
        record = RunRecord(turn.run, *where, *who, "queued", owner, request=json.encode(Unbegun(turn)))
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
                raise _UNREADABLE.error()
            if turn and not _must_queue(thread, turn):
                if thread.id != turn.thread and not turn.follows_moves:
                    thread = await self.threads.load(turn.thread, follow=False)
                await self._take(thread, turn, ticket if turn.run == until else None, "claim")
                return "more"
            # The oldest turn stays behind the wait, but the caller's own may be one that will not.
            mine = await self.store.run(until) if turn and until else None
            if mine and (later := Unbegun.of(mine).turn) and later.if_waiting != "queue":
                queued, turn = mine, later
                await self._withdraw(thread, later)
                return "more"
        except HandrailError as error:
            if queued is None or not _is_final(error, queued, turn, thread, asked_for=until is not None):
                raise
            await self.dismiss(queued, "failed", Unbegun(error=Failure.of(error)))
            return "more"
        return "idle"

    async def _continue(self, thread: Thread) -> Outcome:
        assert thread.run is not None
        record = await self.store.run(thread.run.id)
        if record and record.status == "running" and await self.driver.is_live(record):
            return "busy"
        if record and record.status not in UNDER_WAY and await self.store.head(thread.journal) == thread.head:
            raise e.damaged(thread.id, thread.head)  # It ended, so the row that says so is lost.
        await self.resume(thread, expired(thread), None)
        return "more"

    async def _withdraw(self, thread: Thread, turn: Turn) -> None:
        """Ends the run that waits, but only for a turn that may withdraw its waits and will then begin."""
        _check_withdrawable(thread, turn)
        opening_entries(self.driver.deployment, thread, turn)
        await self.cancel_idle(thread)

    async def is_abandoned(self, record: RunRecord) -> bool:
        """Whether an unfinished run may have nobody to take it further."""
        if record.status != "queued":
            return record.status == "running" and not await self.driver.is_live(record)
        turn = Unbegun.of(record).turn
        if record.owner is None:
            return False  # It was enqueued, so it is a worker's.
        is_mine = record.owner == self.store.owner
        return not turn or turn.if_waiting == "queue" or is_mine or not await self.store.is_alive(record.owner)

    async def resume(self, thread: Thread, entries: list[e.Entry], ticket: Ticket | None) -> None:
        await check_resumable(self.driver.deployment, thread, self.store)
        if ticket and self.driver.uses_workers:
            return await self.append(thread, [*entries, e.Resumed()], Commit(dispatch=True))
        return await self.driver.run(thread, [*entries, e.Resumed()], Commit(sync=bool(entries)), ticket)

    async def append(self, thread: Thread, entries: list[e.Entry], first: Commit | None = None) -> None:
        """Commits entries that need no work from a model or a tool."""
        writer = Writer(self.store, thread, first=first)
        for entry in entries:
            writer.add(entry, sync=True)
        await writer.flush()
        assert thread.run is not None
        self.driver.wake(thread.run.id)

    async def cancel_idle(self, thread: Thread) -> None:
        """Ends a run that no process is at work on."""
        assert thread.run is not None
        writer = Writer(self.store, thread)
        end(writer, "cancelled")
        await writer.flush()
        self.driver.wake(thread.run.id)

    async def dismiss(self, queued: RunRecord, status: Status, outcome: Unbegun) -> None:
        """Closes a queued turn that will never begin. If it was refused, its keys may be used again."""
        turn = Unbegun.of(queued).turn
        freed = [key.hash for key in turn.keys] if turn and status != "cancelled" else []
        record = replace(queued, status=status, owner=None, request=json.encode(outcome))
        await self.store.commit(Commit(sync=True, run=record, step="claim", freed_keys=freed))
        self.driver.wake(queued.id)

    async def _take(self, thread: Thread, turn: Turn, ticket: Ticket | None, step: Step) -> None:
        """Runs a turn on a thread that has no run under way."""
        deployment, last = self.driver.deployment, thread.run
        if last and thread.principal != turn.principal:
            raise no_such_thread(turn.thread)
        if last and thread.moved:
            return await self._stand_in(turn, ticket, step, last.id)
        if last and last.waits:
            choose_agent(deployment, thread, turn)
            if turn.proposal is None and any(wait.kind == "person" for wait in last.waits.values()):
                return await self._hear(thread, turn, ticket, step)
            await self._withdraw(thread, turn)
        entries = opening_entries(deployment, thread, turn)
        first = Commit(sync=bool(ticket and ticket.streaming), step=step, keys=turn.keys if step == "begin" else ())
        if turn.budgets:
            first.budget_limits = [(budget.name, budget.max_cost_micros) for budget in turn.budgets]
        if not deployment.is_stored:
            first.documents = (deployment.document,)
        await self.driver.run(thread, entries, first, ticket)
        deployment.is_stored = True
        return None

    async def _stand_in(self, turn: Turn, ticket: Ticket | None, step: Step, moved_run: str) -> None:
        if step == "claim" and (queued := await self.store.run(turn.run)):
            await self.dismiss(queued, "completed", Unbegun(same_as=moved_run, input_accepted=False))
        elif ticket:
            ticket.input_accepted = False
            ticket.accept(moved_run)

    async def _hear(self, thread: Thread, turn: Turn, ticket: Ticket | None, step: Step) -> None:
        """While a person holds the thread, a message joins the run that waits for them."""
        assert thread.run is not None and turn.text is not None
        limit = self.driver.deployment.limits.max_context_bytes
        if thread.conversation.turns.get(thread.facts.turn, (0, 0))[0] + len(turn.text) > limit // 2:
            raise HandrailError("LIMIT_EXCEEDED", f"the messages waiting for a person have passed {limit // 2:,} bytes")
        who, where = (turn.principal.tenant, turn.principal.subject), (thread.facts.root, thread.id, thread.id)
        alias = RunRecord(
            turn.run, *where, *who, "completed", None, request=json.encode(Unbegun(same_as=thread.run.id))
        )
        first = Commit(run=alias, step=step, keys=turn.keys if step == "begin" else ())
        first.budget_limits = [(budget.name, budget.max_cost_micros) for budget in turn.budgets]
        heard = e.Heard(turn.text, turn.media, turn.ceiling, turn.budgets)
        await self.append(thread, [heard, e.Changed(turn.state)] if turn.state else [heard], first)
        self.driver.wake(turn.run)
        if ticket:
            ticket.accept(thread.run.id)


def expired(thread: Thread) -> list[e.Entry]:
    waits = thread.run.waits.values() if thread.run else ()
    return [e.Answered(wait.id, "expired") for wait in waits if wait.expires_at and wait.expires_at <= time.time()]


def _is_final(
    error: HandrailError, queued: RunRecord, turn: Turn | None, thread: Thread | None, asked_for: bool
) -> bool:
    """Whether an error means that a queued turn can never run."""
    if error.code == "STORAGE_UNAVAILABLE":
        return isinstance(error, e.Damaged)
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


def _check_withdrawable(thread: Thread, turn: Turn) -> None:
    assert thread.run is not None
    for wait in thread.run.waits.values():
        may_go = wait.kind in ("approval", "escalation")
        if not (may_go and turn.if_waiting == "withdraw"):
            remedy = 'answer it, or pass if_waiting="withdraw"' if may_go else "it must be answered first"
            raise HandrailError("CONFLICT", f"thread {thread.id} has the open {wait.kind} wait {wait.id}; {remedy}")
