"""The one place that decides what a caller may start, read and answer. Every way in goes through it."""

from collections.abc import AsyncGenerator, Iterator
from typing import Any

from msgspec.structs import replace

from handrail.definitions.agent import Child
from handrail.definitions.graph import Node
from handrail.definitions.policy import Principal
from handrail.engine.opening import IfWaiting
from handrail.errors import HandrailError, if_found
from handrail.host.caller import Caller, Capability
from handrail.host.disclosure import public_event, public_messages, public_result, public_turn, public_wait
from handrail.journal.events import AuditRecord, Event
from handrail.journal.values import UNDER_WAY, Wait
from handrail.messages import Message
from handrail.runtime.handle import Handle
from handrail.runtime.latest import TurnRecord
from handrail.runtime.records import ThreadInfo
from handrail.runtime.result import Result
from handrail.runtime.runtime import Runtime
from handrail.runtime.turns import TurnOptions
from handrail.wire import ToolView

# A channel's thread has an id that can be worked out, so no caller may take it first.
CHANNEL_THREADS = "channel-"


class Access:
    """A runtime as one caller may use it.

    A missing capability is PERMISSION_DENIED, and what belongs to another is NOT_FOUND. Whatever is read comes
    already cut down to what the caller may see. A `Handle` is not: pass it to `events` or `outcome`.
    """

    def __init__(self, runtime: Runtime, caller: Caller) -> None:
        self._runtime = runtime
        self.caller = caller

    def require(self, *any_of: Capability) -> None:
        if self.caller.can.isdisjoint(any_of):
            raise HandrailError("PERMISSION_DENIED", f"this needs the capability {' or '.join(any_of)}")

    @property
    def may_read(self) -> bool:
        return not self.caller.can.isdisjoint(("read", "operate"))

    @property
    def entry_agents(self) -> list[str]:
        named = self.caller.agents
        return [name for name in self._runtime.graph.entries if named is None or name in named]

    # Turns

    async def start(
        self,
        agent: str | None,
        input: Any,
        *,
        thread: str | None = None,
        default: str | None = None,
        key: str | None = None,
        if_waiting: IfWaiting = "raise",
    ) -> Handle[Any]:
        """Begins a turn as the caller, with an entry agent or, given none, with the thread's holder."""
        self.require("submit")
        for name in (agent, default):
            if name is not None:
                self.check_entry(name)
        terms = await self._terms(thread, key) | {"if_waiting": if_waiting}
        return await self._runtime.start(agent, input, thread=thread, default=default, **terms)

    async def receive(
        self,
        via: str,
        to: str,
        input: Any,
        *,
        packet: Any,
        target_input: Any = None,
        thread: str | None = None,
        key: str | None = None,
    ) -> Handle[Any]:
        """Begins a turn with a packet from another service, which the gate judges on the entry agent's edge."""
        self.require("submit")
        self.check_entry(via)
        terms = await self._terms(thread, key)
        return await self._runtime.receive(
            via, to, input, packet=packet, target_input=target_input, thread=thread, **terms
        )

    def check_entry(self, agent: str) -> None:
        if agent not in (allowed := self.entry_agents):
            choices = ", ".join(allowed) or "no agent"
            raise HandrailError("PERMISSION_DENIED", f"you may start a turn with {choices}, not with {agent!r:.130}")

    async def cancel(self, run: str) -> Result[Any]:
        self.require("submit", "operate")
        return self._shown(await self._runtime.cancel(run, principal=await self._owner_of(run)))

    # Reading

    async def inspect(self, run: str) -> Result[Any]:
        self.require("read", "operate")
        return self._shown(await self._runtime.inspect(run, principal=await self._owner_of(run)))

    async def attach(self, run: str) -> Handle[Any]:
        """A handle that only watches: it does not continue a run whose process died."""
        self.require("read", "operate")
        return await self._runtime.attach(run, principal=await self._owner_of(run), resume=False)

    async def events(self, handle: Handle[Any], after: int = 0, *, through_waits: bool = True) -> AsyncGenerator[Event]:
        self.require("read", "operate")
        async for event in handle.events(after, through_waits=through_waits):
            yield event if self.caller.is_staff else public_event(event)

    async def outcome(self, handle: Handle[Any]) -> Result[Any]:
        """The result, once the run has ended or waits."""
        self.require("read", "operate")
        return self._shown(await handle.result())

    async def origin(self, handle: Handle[Any]) -> str:
        """The thread on which a run began."""
        return (await self._runtime.owner(handle.id))[1]

    async def unfinished_run(self, thread: str) -> str | None:
        """The run that is under way or waits in a conversation of the caller's own."""
        self.require("read", "operate")
        last = await self._last_run(thread)
        return last.run if last and last.status in UNDER_WAY else None

    async def thread(self, thread: str) -> ThreadInfo:
        self.require("read", "operate")
        info = await self._runtime.thread(thread)
        if not self._covers(info.principal):
            raise _no_such("thread", thread)
        return info

    async def threads(
        self, *, subject: str | None = None, after: str | None = None, limit: int = 100
    ) -> list[ThreadInfo]:
        self.require("read", "operate")
        tenant, who = self.caller.principal.tenant, self._listed(subject)
        return await self._runtime.threads(tenant=tenant, principal=who, after=after, limit=limit)

    async def timeline(self, thread: str, *, after: int = 0, limit: int | None = None) -> list[Event]:
        owner = (await self.thread(thread)).principal
        events = await self._runtime.timeline(thread, principal=owner, after=after, limit=limit)
        return events if self.caller.is_staff else list(map(public_event, events))

    async def turns(self, thread: str, *, before: int | None = None, limit: int = 20) -> list[TurnRecord]:
        owner = (await self.thread(thread)).principal
        turns = await self._runtime.turns(thread, principal=owner, before=before, limit=limit)
        return turns if self.caller.is_staff else list(map(public_turn, turns))

    async def messages(self, thread: str, as_seen_by: str | None = None) -> list[Message]:
        if as_seen_by is not None:
            self.require("operate")
        messages = await self._runtime.messages(thread, as_seen_by, principal=(await self.thread(thread)).principal)
        return messages if self.caller.is_staff else public_messages(messages)

    async def audit(self, thread: str) -> list[AuditRecord]:
        self.require("operate")
        return await self._runtime.audit(thread, principal=(await self.thread(thread)).principal)

    async def waits(self, *, subject: str | None = None, after: str | None = None, limit: int = 100) -> list[Wait]:
        self.require("read", "operate")
        tenant, who = self.caller.principal.tenant, self._listed(subject)
        waits = await self._runtime.waits(tenant=tenant, principal=who, after=after, limit=limit)
        return waits if self.caller.is_staff else list(map(public_wait, waits))

    async def waits_on(self, thread: str) -> list[Wait]:
        """The open waits in a conversation of the caller's own."""
        self.require("read", "operate")
        last = await self._last_run(thread)
        return self._shown(last).waiting if last else []

    def tools(self) -> list[ToolView]:
        self.require("read", "operate")
        graph, is_staff = self._runtime.graph, self.caller.is_staff
        names = graph.nodes if is_staff else graph.reachable(self.entry_agents, ways_back=False)
        tools = [tool for name in names for tool in _declared_by(graph.nodes[name])]
        return tools if is_staff else [replace(tool, description=None) for tool in tools]

    # Waits

    def may_answer(self, wait: Wait) -> bool:
        if wait.principal == self.caller.principal:
            return wait.who == "user" and not self.caller.can.isdisjoint(("approve", "operate"))
        return self._covers(wait.principal)

    async def approve(self, wait_id: str, digest: str | None) -> Handle[Any]:
        await self._check_answer(wait_id, "approve", "operate")
        return await self._runtime.approve(wait_id, by=self.caller.principal, digest=digest, wait=False)

    async def reject(self, wait_id: str, reason: str = "") -> Handle[Any]:
        await self._check_answer(wait_id, "approve", "operate")
        return await self._runtime.reject(wait_id, by=self.caller.principal, reason=reason, wait=False)

    async def resolve(self, wait_id: str, done: bool, result: Any = None) -> Handle[Any]:
        await self._check_answer(wait_id, "operate")
        return await self._runtime.resolve(wait_id, by=self.caller.principal, done=done, result=result, wait=False)

    async def reply(self, wait_id: str, text: str) -> Result[Any]:
        await self._check_answer(wait_id, "operate")
        return await self._runtime.reply(wait_id, text, by=self.caller.principal)

    async def release(self, wait_id: str, to: str, *, input: Any = None, packet: Any = None) -> Handle[Any]:
        await self._check_answer(wait_id, "operate")
        by = self.caller.principal
        return await self._runtime.release(wait_id, to, by=by, input=input, packet=packet, wait=False)

    async def _check_answer(self, wait_id: str, *any_of: Capability) -> None:
        self.require(*any_of)
        await self._covered_owner("wait", wait_id)
        wait = None if self.caller.is_staff else await self._runtime.wait(wait_id)
        if wait and not self.may_answer(wait):
            raise HandrailError("PERMISSION_DENIED", f"{wait_id} is for staff to answer")

    async def _last_run(self, thread: str) -> Result[Any] | None:
        """That of a conversation of the caller's own, wherever it has moved. None if they have no such thread."""
        who = self.caller.principal
        info = await if_found(self._runtime.thread(thread, principal=who))
        while info and info.moved_to and (later := await if_found(self._runtime.thread(info.moved_to, principal=who))):
            info = later
        turns = await self._runtime.turns(info.id, limit=1) if info else []
        return turns[0].result if turns else None

    async def _terms(self, thread: str | None, key: str | None) -> TurnOptions:
        """The caller's entry agents go with a turn, since a thread may change hands while it is queued."""
        who = self.caller.principal
        if thread is not None and thread.startswith(CHANNEL_THREADS):
            await self._runtime.thread(thread, principal=who)
        return {"principal": who, "key": key, "entry_agents": self.entry_agents}

    async def _owner_of(self, run: str) -> Principal:
        return await self._covered_owner("run", run) if self.caller.is_staff else self.caller.principal

    async def _covered_owner(self, kind: str, name: str) -> Principal:
        """What is another's is refused in the same words as what does not exist."""
        try:
            owner, _ = await self._runtime.owner(name)
        except HandrailError as error:
            raise _no_such(kind, name) if error.code == "NOT_FOUND" else error from None
        if not self._covers(owner):
            raise _no_such(kind, name)
        return owner

    def _covers(self, owner: Principal) -> bool:
        me = self.caller.principal
        return owner.tenant == me.tenant if self.caller.is_staff else owner == me

    def _listed(self, subject: str | None) -> str | None:
        if subject not in (None, self.caller.principal.subject):
            self.require("operate")
        return subject if self.caller.is_staff else self.caller.principal.subject

    def _shown(self, result: Result[Any]) -> Result[Any]:
        return result if self.caller.is_staff else public_result(result)


def _declared_by(node: Node) -> Iterator[ToolView]:
    for name, tool in node.tools.items():
        if isinstance(tool, Child):
            yield ToolView(name, "child", node.name, f"tool:{name}", description=tool.agent.description)
        else:
            yield ToolView(name, "tool", node.name, f"tool:{name}", tool.effect, description=tool.description)
    for target, edge in node.edges.items():
        if not edge.back_only:
            description = edge.handoff.description or edge.target.agent.description
            yield ToolView(
                f"handoff.{target}", "transfer", node.name, edge.grant, target=target, description=description
            )


def _no_such(kind: str, name: str) -> HandrailError:
    return HandrailError("NOT_FOUND", f"there is no {kind} {name}")
