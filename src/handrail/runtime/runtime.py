"""`Runtime`: the one object that an application calls."""

import asyncio
import os
import time
from collections.abc import Sequence
from contextlib import aclosing
from dataclasses import dataclass
from datetime import timedelta
from inspect import isawaitable
from types import TracebackType
from typing import Any, Literal, Self, TypeVar, Unpack, overload

from handrail.definitions.agent import Agent, agent_name
from handrail.definitions.checks import check_type
from handrail.definitions.context import Context
from handrail.definitions.graph import EntryGrants, Graph
from handrail.definitions.policy import Budget, Ceiling, Limits, Principal, check_identifier
from handrail.engine.deployment import Deployment
from handrail.engine.packets import version_with
from handrail.engine.proposals import packet_text
from handrail.engine.workspace import Workspace, decoded
from handrail.engine.writer import Writer, load_thread
from handrail.errors import HandrailError, invalid_config
from handrail.journal import entries as e
from handrail.journal.events import AuditRecord, Event, Replay
from handrail.journal.values import Proposal, Wait
from handrail.messages import Message, storable, text_bytes
from handrail.runtime.driver import Driver
from handrail.runtime.handle import Handle
from handrail.runtime.interventions import Action, Answer, Interventions
from handrail.runtime.reading import Reading
from handrail.runtime.result import Result
from handrail.runtime.scheduler import Scheduler
from handrail.runtime.ticket import Ticket
from handrail.runtime.turns import TurnOptions, as_json, make_turn
from handrail.stores import Store, open_store
from handrail.stores.protocol import Doomed, Page, ThreadRecord

T = TypeVar("T")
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


class Runtime:
    """Runs conversations between `agents`, the entry agents, and all that they reach.

    Building one checks the graph and touches nothing. Leaving `async with` waits for the work in hand.
    """

    def __init__(
        self,
        agents: Sequence[Agent[Any]],
        *,
        store: str | os.PathLike[str] | Store,
        limits: Limits | None = None,
        ceiling: Ceiling | None = None,
        entry_grants: EntryGrants | None = None,
        deps: Any = None,
        pin: Literal["graph", "call"] = "graph",
    ) -> None:
        check_type("Runtime", "limits", limits, Limits | None, "Limits")
        if pin not in ("graph", "call"):
            raise invalid_config(f'Runtime: pin must be "graph" or "call", not {pin!r}')
        self.graph = Graph(agents, entry_grants, ceiling)
        self.deployment = Deployment(self.graph, limits or Limits(), deps, pin)
        self.store = open_store(store)
        self.driver = Driver(self.store, self.deployment)
        self._scheduler = Scheduler(self.driver)
        self._interventions = Interventions(self._scheduler)
        self._reading = Reading(self.driver)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: type[BaseException] | None, error: object, trace: TracebackType | None) -> None:
        await self.close(interrupt=kind is not None and not issubclass(kind, Exception))

    async def close(self, *, interrupt: bool = False) -> None:
        """Waits for runs in hand, then frees the store and the models; the runtime may be used again afterwards.

        With `interrupt`, as on Ctrl-C, only writes in flight finish, and `recover` continues the rest.
        """
        try:
            await self.driver.drain(interrupt)
        finally:
            self.driver.threads.forget()
            self.deployment.is_stored = False
            await self.store.close()
            for model in {id(model): model for model in self.deployment.models.values()}.values():
                await model.aclose()

    # Turns

    @overload
    async def run(
        self, agent: Agent[T], input: Any, *, thread: str | None = None, **options: Unpack[TurnOptions]
    ) -> Result[T]: ...
    @overload
    async def run(
        self, agent: str, input: Any, *, thread: str | None = None, **options: Unpack[TurnOptions]
    ) -> Result[Any]: ...
    async def run(
        self, agent: AnyAgent, input: Any, *, thread: str | None = None, **options: Unpack[TurnOptions]
    ) -> Result[Any]:
        """One turn, starting with this entry agent. A thread id not seen before creates that thread."""
        return await self._outcome(self._submit(False, options, thread, agent, None, input))

    async def send(
        self, thread: str, input: Any, *, default: AnyAgent | None = None, **options: Unpack[TurnOptions]
    ) -> Result[Any]:
        """One turn, starting with the holder, or with `default` if there is none. It follows moves."""
        check_identifier("a thread's id", thread)
        return await self._outcome(self._submit(False, options, thread, None, default, input))

    async def start(
        self,
        agent: Agent[T] | str | None,
        input: Any,
        *,
        thread: str | None = None,
        default: AnyAgent | None = None,
        **options: Unpack[TurnOptions],
    ) -> Handle[T]:
        """Like `run`, or with no agent like `send`, but returns as soon as the turn is on disk."""
        return await self._handle(self._submit(True, options, thread, agent, default, input))

    async def enqueue(
        self,
        agent: Agent[T] | str | None,
        input: Any,
        *,
        thread: str | None = None,
        default: AnyAgent | None = None,
        **options: Unpack[TurnOptions],
    ) -> Handle[T]:
        """Like `start`, but a worker runs the turn, and by default it queues behind any wait."""
        self._check_has_workers()
        options.setdefault("if_waiting", "queue")
        return await self._handle(self._submit(True, options, thread, agent, default, input, queued=True), False)

    def use_workers(self) -> None:
        """From now on this process runs nothing itself: turns, and runs whose wait it answers, go to workers."""
        self._check_has_workers()
        self.driver.uses_workers = True

    async def work(self, run: str) -> None:
        """A worker's job: does the unfinished work of this run's conversation, unless another process is at it."""
        if record := await self.store.run(run):
            await self.driver.spawn(Ticket(), self._scheduler.work(None, record, patient=False)).finished()

    async def transfer(
        self, thread: str, to: AnyAgent, *, input: Any = None, packet: Any = None, **options: Unpack[TurnOptions]
    ) -> Result[Any]:
        """Asks the gate to hand the thread from its holder to `to`, who then answers."""
        check_identifier("a thread's id", thread)
        return await self._outcome(self._submit(False, options, thread, None, None, None, _proposal(to, input, packet)))

    async def attach(self, run: str, *, principal: Who | None = None, resume: bool = True) -> Handle[Any]:
        """A handle on any run. If its process has died this one continues it, unless `resume` is False."""
        record, _ = await self._reading.run_record(_id(run), _who(principal))
        resume = resume and not self.driver.uses_workers
        if not resume or record.status not in ("queued", "running") or await self.driver.is_live(record):
            return Handle(run, self._scheduler, self._reading, None, resume)
        ticket = Ticket()
        ticket.accept(run)
        self.driver.spawn(ticket, self._scheduler.work(record.id, record))
        return await self._handle(ticket)

    # Waits

    @overload
    async def approve(
        self, wait_id: str, *, by: Who, digest: str | None = None, wait: Literal[True] = True
    ) -> Result[Any]: ...
    @overload
    async def approve(
        self, wait_id: str, *, by: Who, digest: str | None = None, wait: Literal[False]
    ) -> Handle[Any]: ...
    async def approve(self, wait_id: str, *, by: Who, digest: str | None = None, wait: bool = True) -> Any:
        """Lets the exact call run, once. With `digest`, only if it is the call that the approver saw."""
        by = Principal.of(by)
        return await self._answer(wait_id, "approve", by, e.Answered(wait_id, "approved", by.subject), wait, digest)

    @overload
    async def reject(self, wait_id: str, *, by: Who, reason: str = "", wait: Literal[True] = True) -> Result[Any]: ...
    @overload
    async def reject(self, wait_id: str, *, by: Who, reason: str = "", wait: Literal[False]) -> Handle[Any]: ...
    async def reject(self, wait_id: str, *, by: Who, reason: str = "", wait: bool = True) -> Any:
        """Refuses the call. The model is told the reason."""
        by = Principal.of(by)
        entry = e.Answered(wait_id, "rejected", by.subject, self._text(reason, "the reason"))
        return await self._answer(wait_id, "reject", by, entry, wait)

    @overload
    async def resolve(
        self, wait_id: str, *, by: Who, done: bool, result: Any = None, wait: Literal[True] = True
    ) -> Result[Any]: ...
    @overload
    async def resolve(
        self, wait_id: str, *, by: Who, done: bool, result: Any = None, wait: Literal[False]
    ) -> Handle[Any]: ...
    async def resolve(self, wait_id: str, *, by: Who, done: bool, result: Any = None, wait: bool = True) -> Any:
        """Says whether an interrupted write took effect. Nothing runs again either way."""
        if not isinstance(done, bool):
            raise HandrailError("INVALID_INPUT", f"done must be True or False, not {done!r:.40}")
        by, is_json = Principal.of(by), not isinstance(result, str | None)
        text = self._text(as_json(result, "the result") if is_json else result or "", "the result")
        entry = e.Answered(wait_id, "done" if done else "not_done", by.subject, text, is_json)
        return await self._answer(wait_id, "resolve", by, entry, wait)

    async def reply(self, wait_id: str, text: str, *, by: Who) -> Result[Any]:
        """A person who holds a thread writes to its user. The wait stays open."""
        by, text = Principal.of(by), self._text(text, "the reply")
        if not text.strip():
            raise HandrailError("INVALID_INPUT", "the reply is blank")
        result: Result[Any] = await self._answer(wait_id, "reply", by, e.Replied(text, by.subject), True)
        return result

    @overload
    async def release(
        self, wait_id: str, to: AnyAgent, *, by: Who, input: Any = None, packet: Any = None, wait: Literal[True] = True
    ) -> Result[Any]: ...
    @overload
    async def release(
        self, wait_id: str, to: AnyAgent, *, by: Who, input: Any = None, packet: Any = None, wait: Literal[False]
    ) -> Handle[Any]: ...
    async def release(
        self, wait_id: str, to: AnyAgent, *, by: Who, input: Any = None, packet: Any = None, wait: bool = True
    ) -> Any:
        """A person asks the gate to hand their thread to an agent. If it refuses, the wait stays open."""
        by = Principal.of(by)
        return await self._answer(wait_id, "release", by, e.Released(_proposal(to, input, packet), by.subject), wait)

    # Runs

    async def cancel(self, run: str, *, principal: Who | None = None) -> Result[Any]:
        """Ends a run, whichever process has it. A write that it interrupts keeps an `unknown_outcome` wait."""
        record, _ = await self._reading.run_record(_id(run), _who(principal))
        ticket = Ticket()
        await self.driver.spawn(ticket, self._interventions.cancel(record.id, ticket)).finished()
        return await self._reading.result(run)

    async def recover(self) -> list[Result[Any]]:
        """Continues every run whose process died, and those whose approval expired.

        One that cannot go on is left as it is, and reported with an `error`.
        """
        results = []
        for run, error in (await self._interventions.recover()).items():
            try:
                result = await self._reading.result(run)
            except HandrailError as unreadable:
                record = await self.store.run(run)
                result, error = Result(run, record.origin if record else "", "running", ""), unreadable
            result.error = error or result.error
            results += [result] if result.status != "queued" or error else []
        return results

    # Reading

    async def inspect(self, run: str, *, principal: Who | None = None) -> Result[Any]:
        """How a run stands now. With `principal`, as for every read, another's is NOT_FOUND."""
        return await self._reading.result(_id(run), _who(principal))

    async def timeline(
        self, thread: str, *, principal: Who | None = None, after: int = 0, limit: int | None = None
    ) -> list[Event]:
        """A thread's stored events, with `seq` counting through all of its runs."""
        record, found = await self._reading.thread_record(_id(thread), _who(principal)), list[Event]()
        async with aclosing(self._reading.replay(record, Replay(thread))) as pages:
            async for events in pages:
                found += (event for event in events if event.seq > after)
                if limit is not None and len(found) >= limit:
                    break
        return found[:limit]

    async def messages(
        self, thread: str, as_seen_by: AnyAgent | None = None, *, principal: Who | None = None
    ) -> list[Message]:
        """All that was said on a thread, or the history that one agent is, or was last, shown."""
        if as_seen_by is None:
            return (await self._replayed(thread, principal)).messages
        record = await self._reading.thread_record(_id(thread), _who(principal))
        view = (await load_thread(self.store, record)).conversation.views.get(agent_name(as_seen_by))
        return list(view.transcript) if view else []

    async def audit(self, thread: str, *, principal: Who | None = None) -> list[AuditRecord]:
        """The gate's decision on each transfer asked for on a thread."""
        return (await self._replayed(thread, principal)).audit

    async def state(self, thread: str, *, principal: Who | None = None) -> dict[str, Any]:
        """A copy of the thread's `ctx.state`."""
        record = await self._reading.thread_record(_id(thread), _who(principal))
        return decoded((await load_thread(self.store, record)).facts.state)

    async def state_version(self, thread: str, to: AnyAgent | None = None, *, principal: Who | None = None) -> str:
        """The version that a packet must state now. Name `to` if its contract has a `state` function."""
        folded = await load_thread(self.store, await self._reading.thread_record(_id(thread), _who(principal)))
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
        return _info(await self._reading.thread_record(_id(thread), _who(principal)))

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

    async def spent(self, budget: Budget | str) -> int:
        """The micro-dollars that a budget has spent or reserved."""
        found = await self.store.budget(_id(budget.name if isinstance(budget, Budget) else budget))
        return found[0] if found else 0

    # Removing

    async def delete(self, thread: str, *, principal: Who | None = None) -> None:
        """Removes a thread for good. One with an unfinished run or an open wait is a CONFLICT."""
        await self._reading.thread_record(_id(thread), _who(principal))
        if not await self._remove(Doomed(thread=thread)):
            raise HandrailError("CONFLICT", f"thread {thread} has an unfinished run or an open wait; end that first")

    async def erase(self, principal: Who) -> int:
        """Removes all of a principal's threads for good, stopping their runs. Returns how many there were."""
        who = Principal.of(principal)
        running = [
            run for run in await self.store.unfinished() if (run.tenant, run.subject) == (who.tenant, who.subject)
        ]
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

    def _check_has_workers(self) -> None:
        if not self.store.has_workers:
            raise invalid_config("workers need a postgresql:// store; on this one, use start()")

    async def _remove(self, doomed: Doomed) -> int:
        try:
            return await self.store.remove(doomed)
        finally:
            self.driver.threads.forget()

    def _submit(self, streaming: bool, options: TurnOptions, *what: Any, queued: bool = False) -> Ticket:
        turn = make_turn(self.deployment, self.store.needs_principal, options, *what)
        ticket = Ticket(streaming)
        submit = self._scheduler.enqueue if queued or self.driver.uses_workers else self._scheduler.submit
        return self.driver.spawn(ticket, submit(turn, ticket))

    async def _answer(
        self, wait_id: str, action: Action, by: Principal, entry: Answer, wait: bool, digest: str | None = None
    ) -> Any:
        ticket = Ticket(streaming=not wait)
        self.driver.spawn(ticket, self._interventions.answer(_id(wait_id), action, by, digest, entry, ticket))
        return await (self._outcome(ticket) if wait else self._handle(ticket))

    async def _handle(self, ticket: Ticket, resumes: bool = True) -> Handle[Any]:
        resumes = resumes and not self.driver.uses_workers
        return Handle(await ticket.accepted(), self._scheduler, self._reading, ticket, resumes)

    async def _outcome(self, ticket: Ticket) -> Result[Any]:
        if result := await ticket.finished():
            return result
        result = await (await self._handle(ticket)).result()
        if result.error and not result.path:
            raise result.error  # The turn was refused once it reached the head of its queue.
        return result

    async def _replayed(self, thread: str, principal: Who | None) -> Replay:
        replay = Replay(thread, narrated=False)
        async for _ in self._reading.replay(await self._reading.thread_record(_id(thread), _who(principal)), replay):
            pass
        return replay

    def _text(self, text: str, what: str) -> str:
        if not isinstance(text, str):
            raise HandrailError("INVALID_INPUT", f"{what} must be text")
        if text_bytes(text) > (limit := self.deployment.limits.max_context_bytes // 4):
            raise HandrailError("LIMIT_EXCEEDED", f"{what} takes more than {limit:,} bytes")
        return storable(text)


def _id(value: str) -> str:
    check_identifier("an id", value)
    return value


def _who(principal: Who | None) -> Principal | None:
    return None if principal is None else Principal.of(principal)


def _proposal(to: AnyAgent, given: Any, packet: Any) -> Proposal:
    return Proposal(_id(agent_name(to)), None if given is None else as_json(given, "the input"), packet_text(packet))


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
        None if tenant is None else _id(tenant),
        who.subject if who else None,
        None if after is None else _id(after),
        limit,
    )
