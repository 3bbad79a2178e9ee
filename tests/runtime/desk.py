"""A support desk whose every effect is counted, and a store that fails on demand."""

import asyncio
import inspect
import time

import pytest

from handrail import Agent, Context, Handoff, HandrailError, Runtime, tool
from handrail.stores import open_store
from handrail.testing import FunctionModel, call, handoff_to, say

ANN = {"principal": "ann"}


class Desk:
    """Triage looks the customer up and hands to billing, which refunds order 7 and repeats what it was told.

    `on` maps "lookup", "refund", "triage" and "billing" to something that happens inside them, after their effect.
    The models keep no position, so one desk serves any number of runtimes. `tool_options` are the refund's.
    """

    def __init__(self, *, edge=None, billing=None, triage=None, **tool_options):
        self.lookups, self.refunds, self.on = 0, [], {}

        @tool(effect="read")
        async def lookup():
            self.lookups += 1
            await self._happen("lookup")
            return "Ann"

        @tool(effect="write", **tool_options)
        async def refund(ctx: Context, order: int):
            self.refunds.append((order, ctx.idempotency_key))
            ctx.state["refunds"] = ctx.state.get("refunds", 0) + 1
            await self._happen("refund")
            return f"Refunded {order}."

        async def route(request):
            await self._happen("triage")
            return call(lookup) if request.step == 0 else handoff_to(self.billing)

        async def bill(request):
            await self._happen("billing")
            last = request.messages[-1]
            if last.tool == "refund":
                return say(last.content)
            return say(f"Heard {last.content}") if last.content.startswith("Note") else call(refund, order=7)

        self.models = FunctionModel(route, cost_micros=2), FunctionModel(bill, cost_micros=3)
        self.billing = Agent(**{"name": "billing", "model": self.models[1], "tools": [refund], **(billing or {})})
        handoffs = [Handoff(self.billing, **(edge or {}))]
        self.triage = Agent("triage", model=self.models[0], tools=[lookup], handoffs=handoffs, **(triage or {}))

    async def _happen(self, where):
        if where in self.on and inspect.isawaitable(outcome := self.on[where]()):
            await outcome

    @property
    def model_calls(self):
        return sum(len(model.requests) for model in self.models)

    def runtime(self, store, **options):
        return Runtime([self.triage], store=store, **options)

    async def ask(self, runtime, text="I was charged twice.", **options):
        return await runtime.run("triage", text, **{"thread": "t", **ANN, **options})

    async def start(self, runtime, text="I was charged twice.", **options):
        return await runtime.start("triage", text, **{"thread": "t", **ANN, **options})

    def hold(self, where):
        self.on[where] = hold = Hold()
        return hold

    async def crash_in(self, where, store, **options):
        """Leaves a run as a process that died there would, and gives its id."""
        faulty = Faulty(store)
        self.on[where] = faulty.die
        async with self.runtime(faulty) as runtime:
            handle = await self.start(runtime, **options)
            with refused("STORAGE_UNAVAILABLE"):
                await handle.result()
        del self.on[where]
        return handle.id


class Hold:
    """Stops whoever calls it until it is released."""

    def __init__(self):
        self.reached, self._released = asyncio.Event(), asyncio.Event()

    async def __call__(self, *_):
        self.reached.set()
        await self._released.wait()

    def release(self):
        self._released.set()


class Faulty:
    """A real store that fails its `fail_at`th write, before or after it `lands`. If that is `fatal`, as once `die`
    is called, nothing more is written. `before` and `after` are awaited around each commit."""

    def __init__(self, store, fail_at=None, lands=False, fatal=False):
        self._store = open_store(store)
        self.fail_at, self.lands, self.fatal = fail_at, lands, fatal
        self.writes, self.commits, self.dead = 0, [], False
        self.before = self.after = None

    def __getattr__(self, name):
        return getattr(self._store, name)

    def die(self):
        self.dead = True

    async def commit(self, commit):
        if self.before:
            await self.before(commit)
        self.writes += 1
        fails = self.writes == self.fail_at
        if not self.dead and (self.lands or not fails):
            await self._store.commit(commit)
        if self.dead or fails:
            self.dead = self.dead or self.fatal
            raise HandrailError("STORAGE_UNAVAILABLE", "the test failed this write")
        self.commits.append(commit)
        if self.after:
            await self.after(commit)

    async def disown(self, run):
        if not self.dead:
            await self._store.disown(run)


def refused(code, naming=""):
    return pytest.raises(HandrailError, match=f"(?s)^{code}: .*{naming}")


def holds(commit, entry):
    """Whether a commit has an entry of this kind."""
    return any(f'"is":"{entry}"'.encode() in row.body for row in commit.rows)


async def eventually(condition):
    """The condition's first true value."""
    async with asyncio.timeout(60):
        while True:
            value = condition()
            if value := await value if inspect.isawaitable(value) else value:
                return value
            await asyncio.sleep(0.01)


async def reaches(runtime, run, status):
    async def check():
        result = await runtime.inspect(run)
        return result.status == status and result

    return await eventually(check)


def shift_clock(monkeypatch, seconds, clock="time"):
    now = getattr(time, clock)
    monkeypatch.setattr(time, clock, lambda: now() + seconds)


def said(messages):
    return [message.content for message in messages if message.role == "user" and message.kind == "said"]


def assert_every_call_is_answered_once(messages):
    calls = [each.id for message in messages for each in message.calls]
    assert [message.call_id for message in messages if message.role == "tool"] == calls
    assert len(set(calls)) == len(calls)
