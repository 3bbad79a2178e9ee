"""`Runtime`: the one object that an application calls."""

import os
from collections.abc import Iterable, Sequence
from functools import partial
from types import TracebackType
from typing import Any, Literal, Self, Unpack, overload

from msgspec.structs import replace

from handrail.definitions.agent import Agent, agent_name
from handrail.definitions.checks import check_type
from handrail.definitions.graph import EntryGrants, Graph
from handrail.definitions.policy import Ceiling, Limits, Principal, check_identifier
from handrail.definitions.tool import Tool
from handrail.engine.deployment import Deployment
from handrail.engine.ids import new_id
from handrail.engine.opening import Turn
from handrail.engine.proposals import packet_text
from handrail.errors import HandrailError, invalid_config
from handrail.journal import entries as e
from handrail.journal.values import Proposal
from handrail.messages import storable, text_bytes
from handrail.runtime.handle import Handle
from handrail.runtime.importing import import_thread
from handrail.runtime.interventions import Action, Answer
from handrail.runtime.records import AnyAgent, Records, Who, as_principal, checked_id
from handrail.runtime.result import Result
from handrail.runtime.ticket import Ticket
from handrail.runtime.turns import TurnOptions, as_json, make_turn
from handrail.stores import Store, open_store


class Runtime(Records):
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
        super().__init__(
            Deployment(Graph(agents, entry_grants, ceiling), limits or Limits(), deps, pin), open_store(store)
        )
        self._turn = partial(make_turn, self.deployment, self.store.needs_principal)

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
            for tool in {each for node in self.graph.nodes.values() for each in node.agent.tools}:
                if isinstance(tool, Tool):
                    await tool.aclose()

    # Turns

    @overload
    async def run[T](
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
        return await self._outcome(self._submit(self._turn(options, thread, input, agent=agent)))

    async def send(
        self, thread: str, input: Any, *, default: AnyAgent | None = None, **options: Unpack[TurnOptions]
    ) -> Result[Any]:
        """One turn, starting with the holder, or with `default` if there is none. It follows moves."""
        check_identifier("a thread's id", thread)
        return await self._outcome(self._submit(self._turn(options, thread, input, default=default)))

    async def start[T](
        self,
        agent: Agent[T] | str | None,
        input: Any,
        *,
        thread: str | None = None,
        default: AnyAgent | None = None,
        **options: Unpack[TurnOptions],
    ) -> Handle[T]:
        """Like `run`, or with no agent like `send`, but returns as soon as the turn is on disk."""
        turn = self._turn(options, thread, input, agent=agent, default=default)
        return await self._handle(self._submit(turn, streaming=True))

    async def enqueue[T](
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
        turn = self._turn(options, thread, input, agent=agent, default=default)
        return await self._handle(self._submit(turn, streaming=True, queued=True), resumes=False)

    def use_workers(self) -> None:
        """From now on this process runs nothing itself: turns, and runs whose wait it answers, go to workers."""
        self._check_has_workers()
        self.driver.uses_workers = True

    async def work(self, run: str) -> bool:
        """A worker's job: does the unfinished work of this run's conversation. False if another is at it."""
        ticket = Ticket()
        if record := await self.store.run(run):
            await self.driver.spawn(ticket, self._scheduler.work(None, record, ticket, patient=False)).finished()
        return not ticket.was_busy

    async def transfer(
        self, thread: str, to: AnyAgent, *, input: Any = None, packet: Any = None, **options: Unpack[TurnOptions]
    ) -> Result[Any]:
        """Asks the gate to hand the thread from its holder to `to`, who then answers."""
        check_identifier("a thread's id", thread)
        turn = self._turn(options, thread, None, proposal=_proposal(to, input, packet))
        return await self._outcome(self._submit(turn))

    async def receive(
        self,
        via: AnyAgent,
        to: AnyAgent,
        input: Any,
        *,
        packet: Any,
        target_input: Any = None,
        thread: str | None = None,
        **options: Unpack[TurnOptions],
    ) -> Handle[Any]:
        """Takes a message and a packet from another service, through the gate on the entry agent's edge to `to`.

        The packet's task, version and evidence are only the sender's claims.
        """
        proposal = replace(_proposal(to, target_input, packet), claimed=True)
        turn = self._turn(options, thread, input, agent=via, proposal=proposal)
        return await self._handle(self._submit(turn, streaming=True))

    async def import_thread(
        self,
        messages: Iterable[Any],
        *,
        holder: AnyAgent | Sequence[AnyAgent],
        principal: Who,
        thread: str | None = None,
    ) -> str:
        """Takes over a conversation in OpenAI's chat or Responses form, and returns its thread's id.

        `holder` is an entry agent, or a path from one, whose edges' grants and history filters then apply.
        """
        path = [str(agent_name(each)) for each in ([holder] if isinstance(holder, Agent | str) else holder)]
        thread = new_id("thread_") if thread is None else checked_id(thread)
        await import_thread(self.driver, messages, path, Principal.of(principal), thread)
        return thread

    async def attach(self, run: str, *, principal: Who | None = None, resume: bool = True) -> Handle[Any]:
        """A handle on any run. If its process has died this one continues it, unless `resume` is False."""
        record, _ = await self._reading.run_record(checked_id(run), as_principal(principal))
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

    def _check_has_workers(self) -> None:
        if not self.store.has_workers:
            raise invalid_config("workers need a postgresql:// store; on this one, use start()")

    def _submit(self, turn: Turn, *, streaming: bool = False, queued: bool = False) -> Ticket:
        if self.driver.tracer:
            turn = replace(turn, span=self.driver.tracer.current_span())
        ticket = Ticket(streaming)
        submit = self._scheduler.enqueue if queued or self.driver.uses_workers else self._scheduler.submit
        return self.driver.spawn(ticket, submit(turn, ticket))

    async def _answer(
        self, wait_id: str, action: Action, by: Principal, entry: Answer, wait: bool, digest: str | None = None
    ) -> Any:
        ticket = Ticket(streaming=not wait)
        self.driver.spawn(ticket, self._interventions.answer(checked_id(wait_id), action, by, digest, entry, ticket))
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

    def _text(self, text: str, what: str) -> str:
        if not isinstance(text, str):
            raise HandrailError("INVALID_INPUT", f"{what} must be text")
        if text_bytes(text) > (limit := self.deployment.limits.max_context_bytes // 4):
            raise HandrailError("LIMIT_EXCEEDED", f"{what} takes more than {limit:,} bytes")
        return storable(text)


def _proposal(to: AnyAgent, given: Any, packet: Any) -> Proposal:
    return Proposal(
        checked_id(agent_name(to)), None if given is None else as_json(given, "the input"), packet_text(packet)
    )
