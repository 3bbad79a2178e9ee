"""One process's stretch of work on a run: what the loop, the gate and the broker share."""

import asyncio
import logging
import time
from collections.abc import Callable
from concurrent.futures import Future
from inspect import isawaitable, iscoroutinefunction
from typing import Any, Literal

from msgspec import Struct

from handrail.authority import Standing
from handrail.definitions.context import Context
from handrail.definitions.model import ModelRequest
from handrail.engine.deployment import Deployment, Offer
from handrail.engine.feed import Feed
from handrail.engine.workspace import Workspace
from handrail.engine.writer import Writer
from handrail.errors import Blocked, HandrailError
from handrail.journal import entries as e
from handrail.journal.run import Call, Lane, Run
from handrail.journal.thread import Thread
from handrail.messages import shown_arguments, storable

log = logging.getLogger("handrail")

Interruption = Literal["cancel", "deadline", "drain", "fault"]


class Suspended(Exception):
    """The run can go no further until a wait is answered."""


class Fatal(HandrailError):
    """An error that ends the run even if a child met it. `entries` are committed together with the ending."""

    entries: tuple[e.Entry, ...] = ()

    def recording(self, *entries: e.Entry) -> Fatal:
        self.entries = entries
        return self


class Objection(Exception):
    """A callback raised. The text is its `Blocked` reason, or says only that it failed."""


class HookEvent(Struct, frozen=True, repr_omit_defaults=True):
    """What a hook is told. `type` is the hook's name; a field that does not apply to it is None."""

    type: str
    agent: str
    step: int
    request: ModelRequest | None = None
    tool: str | None = None
    arguments: Any = None
    result: str | None = None
    output: Any = None
    error: HandrailError | None = None


class Execution:
    """`fault` is an error that is held back until the step in hand has been recorded.

    `writes` counts the writes in flight, and `stragglers` are blocking ones that outlived their wait.
    """

    __slots__ = (
        "_clock_origin",
        "_hook_calls",
        "deployment",
        "deps",
        "fault",
        "feed",
        "interruption",
        "limits",
        "stragglers",
        "task",
        "workspace",
        "writer",
        "writes",
    )

    def __init__(self, deployment: Deployment, writer: Writer, feed: Feed) -> None:
        self.deployment = deployment
        self.writer = writer
        self.feed = feed
        self.workspace = Workspace(writer)
        self.limits = deployment.limits.narrowed(self.run.progress.limits)
        self.deps: Any = None
        self.task: asyncio.Task[Any] | None = None
        self.interruption: Interruption | None = None
        self.fault: HandrailError | None = None
        self.writes = 0
        self.stragglers: tuple[Future[Any], ...] = ()
        self._hook_calls = 0
        self._clock_origin = time.monotonic() - self.run.progress.active_ms / 1000

    @property
    def thread(self) -> Thread:
        return self.writer.thread

    @property
    def run(self) -> Run:
        return self.writer.thread.run  # type: ignore[return-value]

    @property
    def active_ms(self) -> int:
        return int((time.monotonic() - self._clock_origin) * 1000)

    def offer(self, lane: Lane) -> Offer:
        if lane.parent:
            return self.deployment.child_offer(
                self.offer(lane.parent).authority, lane.agent, self.run.progress.deployment
            )
        frame = self.writer.thread.facts.stack[-1]
        return self.offer_for(frame.standing, frame.stage_from)

    def offer_for(self, standing: Standing, stage_from: str | None = None) -> Offer:
        staged = stage_from is not None and bool(self.deployment.acceptance(stage_from, standing.agent))
        ceilings, began_under = self.writer.thread.facts.ceilings, self.run.progress.deployment
        return self.deployment.holder_offer(standing, ceilings, began_under, staged, self.limits.max_handoffs > 0)

    def context(self, agent: str, call: str = "") -> Context:
        thread, run = self.thread, self.run
        moving_to = run.arrival.to_thread if run.arrival and agent == run.agent else None
        key = f"{run.id}-{call}" if call else run.id
        return Context(thread.principal, moving_to or thread.id, run.id, agent, self.deps, key, self.workspace)

    def add(self, entry: e.Entry, sync: bool = False) -> None:
        """Adds an entry, together with whatever the step that led to it changed."""
        if self._hook_calls or self.workspace.is_touched:
            self.keep_changes()
        self.writer.add(entry, sync)

    def keep_changes(self) -> None:
        if self._hook_calls:
            self.writer.add(e.Changed(hook_calls=self._hook_calls))
            self._hook_calls = 0
        try:
            if self.workspace.is_touched and (changed := self.workspace.changes(self.limits.max_state_bytes)):
                self.writer.add(changed)
        except HandrailError as error:
            self.fault = Fatal(error.code, error.message)

    def interrupt(self, why: Interruption) -> None:
        """Stops the run where it is. A drain lets a write in flight finish first."""
        if self.task and self.interruption in (None, "drain"):
            self.interruption = why
            if why != "drain" or not self.writes:
                self.task.cancel()

    async def check_in(self) -> None:
        """Called before work begins that a stopped run must not begin."""
        if self.fault:
            raise self.fault
        if self.interruption:
            await self.writer.flush()
            raise asyncio.CancelledError

    async def call(self, what: str, callback: Callable[..., Any], *arguments: Any) -> Any:
        """Runs an application's callback. It may be slow, so everything before it is committed first."""
        if self.workspace.is_touched:
            self.keep_changes()
        await self.writer.flush()
        self.workspace.users += 1
        try:
            try:
                if self.deployment.callbacks_block and not iscoroutinefunction(callback):
                    result = await asyncio.to_thread(callback, *arguments)
                else:
                    result = callback(*arguments)
                return await result if isawaitable(result) else result
            finally:
                self.workspace.users -= 1
        except Blocked as blocked:
            raise Objection(storable(blocked.message)) from None
        except Exception:
            log.exception("%s failed in run %s", what, self.run.id)
            self.workspace.discard()
            raise Objection(f"{what} failed; the log says why") from None

    async def consult(self, what: str, callback: Callable[..., Any], *arguments: Any) -> Any:
        """Runs a callback that only gives an opinion: whatever it changes is dropped."""
        try:
            return await self.call(what, callback, *arguments)
        finally:
            self.workspace.discard()

    async def notify(self, lane: Lane, name: str, agent: str | None = None, **details: Any) -> None:
        """Calls the hooks of the lane's agent. Only a `before_` hook can stop the run."""
        agent = agent or lane.agent
        for hook in self.deployment.graph.nodes[agent].agent.hooks:
            if (method := getattr(hook, name, None)) is None:
                continue
            if (
                not name.startswith("on_")
                and self.run.progress.hook_calls + self._hook_calls >= self.limits.max_hook_calls
            ):
                raise Fatal("LIMIT_EXCEEDED", f"the run reached max_hook_calls={self.limits.max_hook_calls}")
            self._hook_calls += 1
            event = HookEvent(name, agent, lane.step if agent == lane.agent else 0, **details)
            try:
                await self.call(f"{agent}'s {name} hook", method, self.context(agent), event)
            except Objection as objection:
                if name.startswith("before_"):
                    raise HandrailError("GUARD_BLOCKED", str(objection)) from None

    async def notify_of_call(self, name: str, call: Call, result: str | None = None) -> None:
        arguments = shown_arguments(call.call.arguments)
        await self.notify(call.lane, name, tool=call.call.name, arguments=arguments, result=result)
