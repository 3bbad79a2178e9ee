"""The half of the facade that runs no agent: reading runs and threads, ending them and removing them."""

import asyncio
import time
from contextlib import aclosing
from dataclasses import dataclass
from datetime import timedelta
from inspect import isawaitable
from typing import Any

from handrail.definitions.agent import Agent, agent_name
from handrail.definitions.context import Context
from handrail.definitions.policy import Budget, Principal, check_identifier
from handrail.engine.deployment import Deployment
from handrail.engine.ids import run_of_wait
from handrail.engine.packets import version_with
from handrail.engine.workspace import Workspace, decoded
from handrail.engine.writer import Writer, load_thread
from handrail.errors import HandrailError
from handrail.journal.entries import Damaged
from handrail.journal.events import AuditRecord, Event, Replay
from handrail.journal.thread import Thread
from handrail.journal.values import Wait
from handrail.messages import Message
from handrail.runtime.driver import Driver
from handrail.runtime.interventions import Interventions
from handrail.runtime.latest import TurnRecord, latest_turns
from handrail.runtime.reading import Reading
from handrail.runtime.result import Result
from handrail.runtime.scheduler import Scheduler
from handrail.runtime.ticket import Ticket
from handrail.stores import Store
from handrail.stores.protocol import Doomed, Page, ThreadRecord, belongs_to

Who = Principal | str
AnyAgent = Agent[Any] | str

MAX_PAGE = 1000


@dataclass(frozen=True, slots=True)
class ThreadInfo:
    """`holder` and `updated_at` are as they stood when a run last stopped."""

    id: str
    principal: Principal
    holder: str | None
    moved_to: str | None
    created_at: float
    updated_at: float


class Records:
    def __init__(self, deployment: Deployment, store: Store) -> None:
        self.graph = deployment.graph
        self.deployment = deployment
        self.store = store
        self.driver = Driver(store, deployment)
        self._scheduler = Scheduler(self.driver)
        self._reading = Reading(self.driver)
        self._interventions = Interventions(self._scheduler, self._reading)

    async def inspect(self, run: str, *, principal: Who | None = None) -> Result[Any]:
        """How a run stands now. With `principal`, as for every read, another's is NOT_FOUND."""
        return await self._reading.result(checked_id(run), as_principal(principal))

    async def timeline(
        self, thread: str, *, principal: Who | None = None, after: int = 0, limit: int | None = None
    ) -> list[Event]:
        """A thread's stored events, with `seq` counting through all of its runs."""
        record, found = await self._reading.thread_record(checked_id(thread), as_principal(principal)), list[Event]()
        async with aclosing(self._reading.replay(record, Replay(thread))) as pages:
            async for events in pages:
                found += (event for event in events if event.seq > after)
                if limit is not None and len(found) >= limit:
                    break
        return found[:limit]

    async def turns(
        self, thread: str, *, principal: Who | None = None, before: int | None = None, limit: int = 20
    ) -> list[TurnRecord]:
        """A thread's last turns, oldest first, at a cost that its age does not change. `before` is a turn's `place`."""
        record = await self._reading.thread_record(checked_id(thread), as_principal(principal))
        return await latest_turns(self.store, self.graph, record, before, _page(None, None, None, limit).limit)

    async def messages(
        self, thread: str, as_seen_by: AnyAgent | None = None, *, principal: Who | None = None
    ) -> list[Message]:
        """All that was said on a thread, or the history that one agent is, or was last, shown."""
        if as_seen_by is None:
            return (await self._replayed(thread, principal)).messages
        view = (await self._folded(thread, principal)).conversation.views.get(agent_name(as_seen_by))
        return list(view.transcript) if view else []

    async def audit(self, thread: str, *, principal: Who | None = None) -> list[AuditRecord]:
        """The gate's decision on each transfer asked for on a thread."""
        replay = await self._replayed(thread, principal)
        if replay.moved and replay.audit[-1].packet_id and (moved := await self.store.thread(replay.moved.thread)):
            # The receiver's stage ends on the thread that the transfer began.
            onward = Replay(moved.id, narrated=False)
            onward.audit.append(replay.audit[-1])
            async for _ in self._reading.replay(moved, onward):
                pass
        return replay.audit

    async def holders(self, thread: str, *, principal: Who | None = None) -> list[str]:
        """The stack of holders, from the entry agent to the one who has the thread now."""
        return [frame.standing.agent for frame in (await self._folded(thread, principal)).facts.stack]

    async def state(self, thread: str, *, principal: Who | None = None) -> dict[str, Any]:
        """A copy of the thread's `ctx.state`."""
        return decoded((await self._folded(thread, principal)).facts.state)

    async def state_version(self, thread: str, to: AnyAgent | None = None, *, principal: Who | None = None) -> str:
        """The version that a packet must state now. Name `to` if its contract has a `state` function."""
        folded = await self._folded(thread, principal)
        holder = self.graph.nodes.get(folded.holder or "")
        edge = holder.edges.get(agent_name(to)) if holder and to else None
        if not (folded.run and edge and edge.handoff.contract and edge.handoff.contract.state):
            return str(folded.facts.version)
        deps = None if self.deployment.makes_deps else self.deployment.deps
        workspace = Workspace(Writer(self.store, folded))
        state = edge.handoff.contract.state(
            Context(folded.principal, thread, folded.run.id, edge.source, deps, "", workspace)
        )
        return version_with(str(folded.facts.version), await state if isawaitable(state) else state)

    async def thread(self, thread: str, *, principal: Who | None = None) -> ThreadInfo:
        return _info(await self._reading.thread_record(checked_id(thread), as_principal(principal)))

    async def threads(
        self, *, tenant: str | None = None, principal: Who | None = None, after: str | None = None, limit: int = 100
    ) -> list[ThreadInfo]:
        """A page of threads, newest first. `after` is the id of the last one on the page before."""
        return [_info(record) for record in await self.store.threads(_page(tenant, principal, after, limit))]

    async def waits(
        self, *, tenant: str | None = None, principal: Who | None = None, after: str | None = None, limit: int = 100
    ) -> list[Wait]:
        """A page of open waits, oldest first."""
        return await self.store.waits(_page(tenant, principal, after, limit))

    async def wait(self, wait_id: str) -> Wait | None:
        """The wait, if it is open."""
        return await self.store.wait(checked_id(wait_id))

    async def owner(self, run_or_wait: str) -> tuple[Principal, str]:
        """Whose a run is, queued or not, and the thread that it began on. A wait's id stands for its run."""
        record, _ = await self._reading.run_record(run_of_wait(checked_id(run_or_wait)) or run_or_wait)
        return Principal(record.subject, record.tenant), record.origin

    async def spent(self, budget: Budget | str) -> int:
        """The micro-dollars that a budget has spent or reserved."""
        found = await self.store.budget(checked_id(budget.name if isinstance(budget, Budget) else budget))
        return found[0] if found else 0

    async def cancel(self, run: str, *, principal: Who | None = None) -> Result[Any]:
        """Ends a run, whichever process has it. A write that it interrupts keeps an `unknown_outcome` wait."""
        record, _ = await self._reading.run_record(checked_id(run), as_principal(principal))
        ticket = Ticket()
        await self.driver.spawn(ticket, self._interventions.cancel(record.id, ticket)).finished()
        return await self._reading.result(run)

    async def delete(self, thread: str, *, principal: Who | None = None) -> None:
        """Removes a thread for good. One with an unfinished run or an open wait is a CONFLICT."""
        try:
            await self._folded(thread, principal)
            doomed = Doomed(thread=thread)
        except Damaged:
            doomed = Doomed(thread=thread, even_if_unfinished=True)  # Its run can never be ended any other way.
        if not await self._remove(doomed):
            raise HandrailError("CONFLICT", f"thread {thread} has an unfinished run or an open wait; end that first")

    async def erase(self, principal: Who) -> int:
        """Removes all of a principal's threads for good, stopping their runs. Returns how many there were."""
        who = Principal.of(principal)
        running = [run for run in await self.store.unfinished() if belongs_to(run, who)]
        for status in ("queued", "running"):
            await asyncio.gather(
                *(self.cancel(run.id) for run in running if run.status == status), return_exceptions=True
            )
        return await self._remove(Doomed(principal=who))

    async def purge(self, older_than: timedelta | float) -> int:
        """Removes the threads that have been idle for this long, in seconds if a number. Returns how many."""
        seconds = older_than.total_seconds() if isinstance(older_than, timedelta) else older_than
        if not isinstance(seconds, int | float) or not seconds >= 0:
            raise HandrailError("INVALID_INPUT", "older_than must be a timedelta or a number of seconds, from 0 up")
        return await self._remove(Doomed(before=time.time() - seconds))

    async def _remove(self, doomed: Doomed) -> int:
        try:
            return await self.store.remove(doomed)
        finally:
            self.driver.threads.forget()

    async def _folded(self, thread: str, principal: Who | None) -> Thread:
        record = await self._reading.thread_record(checked_id(thread), as_principal(principal))
        return await load_thread(self.store, record)

    async def _replayed(self, thread: str, principal: Who | None) -> Replay:
        replay = Replay(thread, narrated=False)
        async for _ in self._reading.replay(
            await self._reading.thread_record(checked_id(thread), as_principal(principal)), replay
        ):
            pass
        return replay


def checked_id(value: str) -> str:
    check_identifier("an id", value)
    return value


def as_principal(principal: Who | None) -> Principal | None:
    return None if principal is None else Principal.of(principal)


def _info(record: ThreadRecord) -> ThreadInfo:
    principal = Principal(record.subject, record.tenant)
    return ThreadInfo(record.id, principal, record.holder, record.moved_to, record.created_at, record.updated_at)


def _page(tenant: str | None, principal: Who | None, after: str | None, limit: int) -> Page:
    if not isinstance(limit, int) or not 1 <= limit <= MAX_PAGE:
        raise HandrailError("INVALID_INPUT", f"limit must be from 1 to {MAX_PAGE}")
    who = Principal(principal, tenant or "default") if isinstance(principal, str) else principal
    if who and tenant not in (None, who.tenant):
        raise HandrailError("INVALID_INPUT", f"principal {who.subject} is not of tenant {tenant}")
    tenant = who.tenant if who else tenant
    return Page(
        None if tenant is None else checked_id(tenant),
        who.subject if who else None,
        None if after is None else checked_id(after),
        limit,
    )
