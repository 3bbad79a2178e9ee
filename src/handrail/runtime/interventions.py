"""What people and operators do to runs that exist: answer their waits, cancel them, recover them."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Literal

from handrail.definitions.policy import Principal
from handrail.engine import ids
from handrail.errors import HandrailError
from handrail.journal import entries as e
from handrail.journal.thread import Thread
from handrail.journal.values import UNDER_WAY, Wait, WaitKind
from handrail.runtime import appending
from handrail.runtime.reading import Reading
from handrail.runtime.scheduler import POLL_SECONDS, Scheduler, expired
from handrail.runtime.ticket import Ticket
from handrail.runtime.unbegun import Unbegun
from handrail.stores.protocol import Commit, RunRecord, Stale

Answer = e.Answered | e.Replied | e.Released
Action = Literal["approve", "reject", "resolve", "reply", "release"]

_RECOVERIES_AT_ONCE = 64
_ACTIONS: dict[WaitKind, tuple[Action, ...]] = {
    "approval": ("approve", "reject"),
    "escalation": ("approve", "reject"),
    "unknown_outcome": ("resolve",),
    "person": ("reply", "release"),
}


class Interventions:
    def __init__(self, scheduler: Scheduler, reading: Reading) -> None:
        self._reading = reading
        self._scheduler = scheduler
        self._driver = scheduler.driver
        self._store = scheduler.store

    async def answer(
        self, wait_id: str, action: Action, by: Principal, digest: str | None, entry: Answer, ticket: Ticket
    ) -> None:
        """The first answer to reach the journal counts. Any other finds the wait closed, and changes nothing."""
        record = await self._store.run(ids.run_of_wait(wait_id))
        is_open = record is not None and await self._store.wait(wait_id) is not None
        if record is None or record.tenant != by.tenant or not (is_open or await self._once_existed(wait_id, record)):
            raise HandrailError("NOT_FOUND", f"there is no wait {wait_id} in tenant {by.tenant}")

        async def apply(thread: Thread, record: RunRecord) -> None:
            assert thread.run is not None
            if (wait := thread.run.waits.get(wait_id)) is None:
                return _check_repeatable(wait_id, action)
            _check_answer(wait, action, by, digest)
            if action == "resolve" and await self._driver.is_live(record):
                if await self._store.head(thread.journal) != thread.head:
                    raise Stale  # What is at work is the run, since another answer came first.
                raise HandrailError("CONFLICT", f"the call behind {wait_id} is still running; resolve it once it stops")
            lapsed = expired(thread)
            entries = lapsed if any(getattr(each, "wait", None) == wait_id for each in lapsed) else [*lapsed, entry]
            if action == "reply" or thread.run.ended:
                return await appending.append(self._driver, thread, entries)
            return await appending.resume(self._driver, thread, entries, ticket)

        if is_open:
            await self._when_idle(record.id, apply)
        elif action == "reply":
            _check_repeatable(wait_id, action)
        elif record.status == "running" and not self._driver.uses_workers:
            ticket.accept(record.id)
            await self._scheduler.work(record.id, record)
        await self._go_on(record, ticket)

    async def cancel(self, run: str, ticket: Ticket) -> None:
        async def apply(thread: Thread, record: RunRecord) -> None:
            if thread.run and not thread.run.ended:
                await appending.cancel_idle(self._driver, thread)

        asked = False
        while True:
            if x := self._driver.live.get(run):
                x.interrupt("cancel")
                await x.feed.ended()
                continue
            record = await self._record(run)
            if record.status == "queued":
                with suppress(Stale):
                    await appending.dismiss(self._driver, record, "cancelled", Unbegun())
            elif record.status not in UNDER_WAY:
                return await self._go_on(record, ticket)
            elif record.status == "running" and await self._driver.is_live(record):
                if not asked:
                    await self._store.request_cancel(run)
                    asked = True
                await asyncio.sleep(POLL_SECONDS)
            elif record.root in self._scheduler.writers or not await self._if_idle(record, apply):
                await asyncio.sleep(POLL_SECONDS)

    async def recover(self) -> dict[str, HandrailError | None]:
        """Continues what no process is at work on. Gives each run that it took up, and what stopped it if anything."""
        due: dict[str, list[RunRecord]] = {}
        for record in await self._store.unfinished():
            if await self._scheduler.is_abandoned(record):
                due.setdefault(record.root, []).append(record)
        for wait in await self._store.expired_waits(time.time()):
            if (waiting := await self._store.run(wait.run)) and waiting not in due.get(waiting.root, ()):
                due.setdefault(waiting.root, []).insert(0, waiting)
        slots, outcomes = asyncio.Semaphore(_RECOVERIES_AT_ONCE), dict[str, HandrailError | None]()

        async def take_up(records: list[RunRecord]) -> None:
            async with slots:
                outcomes.update({record.id: None for record in records})
                try:
                    await self._driver.spawn(Ticket(), self._scheduler.work(None, records[0], patient=False)).finished()
                except HandrailError as error:
                    outcomes[records[0].id] = error

        await asyncio.gather(*map(take_up, due.values()))
        return outcomes

    async def _once_existed(self, wait: str, record: RunRecord) -> bool:
        opened = (await self._reading.result(record.id))._waits_opened
        return wait in (ids.wait_id(record.id, number + 1) for number in range(opened))

    async def _go_on(self, record: RunRecord, ticket: Ticket) -> None:
        """Lets the caller go, then runs the turns that were queued behind the wait."""
        ticket.accept(record.id, ticket.feed)
        ticket.finish()
        queued = await self._store.unfinished(record.root, 1)
        if queued and queued[0].status == "queued" and self._driver.uses_workers:
            await self._store.commit(Commit(run=queued[0], step="dispatch", dispatch=True))
        elif queued and queued[0].status == "queued":
            await self._scheduler.work(None, queued[0], patient=False)

    async def _record(self, run: str) -> RunRecord:
        return (await self._reading.run_record(run))[0]

    async def _when_idle(self, run: str, apply: Callable[[Thread, RunRecord], Awaitable[None]]) -> None:
        while not await self._if_idle(await self._record(run), apply):
            await asyncio.sleep(POLL_SECONDS)

    async def _if_idle(self, record: RunRecord, apply: Callable[[Thread, RunRecord], Awaitable[None]]) -> bool:
        """Applies a change to the run's thread as its one writer. False means that it must be tried again."""
        await self._scheduler.writers.acquire(record.root)
        try:
            thread = await self._driver.threads.load(record.thread, follow=True)
            if thread.run is None or thread.run.id != record.id:
                return True
            record = await self._record(record.id)
            if thread.run.status == "running" and await self._driver.is_live(record):
                return False
            await apply(thread, record)
        except Stale:
            return False
        finally:
            self._scheduler.writers.release(record.root)
        return True


def _check_repeatable(wait_id: str, action: Action) -> None:
    if action == "reply":
        raise HandrailError("CONFLICT", f"wait {wait_id} is closed, so the reply was not stored")


def _check_answer(wait: Wait, action: Action, by: Principal, digest: str | None) -> None:
    if action not in _ACTIONS[wait.kind]:
        raise HandrailError(
            "INVALID_INPUT", f"{wait.id} is a wait of kind {wait.kind}: {' or '.join(_ACTIONS[wait.kind])} it"
        )
    if digest is not None and digest != wait.digest:
        raise HandrailError("CONFLICT", f"that digest is not of the call behind {wait.id}; read the wait again")
    if by == wait.principal and action != "reject" and wait.who != "user":
        raise HandrailError("PERMISSION_DENIED", f"{wait.id} is for staff to answer, not the thread's own principal")
