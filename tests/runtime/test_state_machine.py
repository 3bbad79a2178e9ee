"""Random graphs, grants, responses, crashes and approvals, against the oracle. HANDRAIL_SEEDS=5000 tries more."""

import json
import os
from collections import Counter
from random import Random

from handrail import Agent, Budget, Ceiling, Context, Contract, Handoff, HandrailError, Limits, Runtime, tool
from handrail.testing import FunctionModel, call, handoff_to, say, together
from tests.runtime.desk import ANN, Faulty, assert_every_call_is_answered_once
from tests.runtime.oracle import CHILD, MAX_HANDOFFS, NEEDS, PROBE, Oracle

LIMITS = Limits(max_handoffs=MAX_HANDOFFS, max_steps=200, max_model_calls=400, max_tool_calls=400)
MODEL_MICROS, TOOL_MICROS = 7, 100
TOOLS = {
    PROBE: {"effect": "none"},
    "read": {"effect": "read"},
    "pay": {"effect": "write", "capabilities": ["payments"]},
    "upsert": {"effect": "write", "idempotent": True},
    "refund": {"effect": "write", "capabilities": ["payments"], "approval": True},
}


def entries(commit):
    return [entry for row in commit.rows for entry in json.loads(row.body)]


class World:
    """The oracle's graph as real agents, whose model plays the oracle's script."""

    def __init__(self, seed, store, seen):
        self.random, self.oracle, self.seen = Random(-seed), Oracle(Random(seed)), seen
        self.name = self.thread = f"seed-{seed}"
        self.store, self.spent, self.runtime = Faulty(store), 0, None
        oracle, model = self.oracle, FunctionModel(self._respond, cost_micros=MODEL_MICROS, record=False)
        tools = {name: self._tool(name) for name in TOOLS}
        tools[CHILD] = Agent(CHILD, model=model, tools=[tools[name] for name in sorted(oracle.tools[CHILD])]).as_tool()
        agents = {}
        for name in reversed(oracle.agents):
            handoffs = [self._edge(name, target, agents.get(target, target)) for target in oracle.targets[name]]
            agents[name] = Agent(
                name, model=model, tools=[tools[t] for t in sorted(oracle.tools[name])], handoffs=handoffs
            )
        self.entry = agents["a0"]

    def _edge(self, source, name, target):
        edge = self.oracle.edges[source, name]
        contract, grants = Contract() if edge.contract else None, edge.grants and sorted(edge.grants)
        return Handoff(target, grants=grants, new_thread=edge.new_thread, approval=edge.approval, contract=contract)

    def _tool(self, name):
        @tool(name=name, cost_micros=TOOL_MICROS, **TOOLS[name])
        async def act(ctx: Context):
            self.cost += TOOL_MICROS
            is_repeat = name in ("pay", "refund") and ctx.idempotency_key in self.effects
            self.faults += [f"{name} ran twice"] * is_repeat
            self.effects[ctx.idempotency_key] = (ctx.agent, name)

        return act

    def _respond(self, request):
        """It goes by how many responses are stored, so a lost one is given again and a stored one is not."""
        self.cost += MODEL_MICROS
        position = sum(entry["is"] == "responded" for commit in self.store.commits for entry in entries(commit))
        agent, offered, (kind, *details) = self.turn.script[position]
        self.requests.append(request)
        if (found := (request.agent, {spec.name for spec in request.tools} & set(NEEDS))) != (agent, offered):
            self.faults.append(f"request {position} was for {found}, not {agent, offered}")
        if kind == "call":
            return together(*(call(name, input="Go.") if name == CHILD else call(name) for name in details[0]))
        if kind == "say" or details[1] is None:
            return say("Done.") if kind == "say" else handoff_to(details[0])
        target, (allowed, forbidden) = details
        terms = {"allowed_tools": allowed, "forbidden_actions": forbidden, "acceptance": ["done"]}
        evidence = [{"kind": "check", "reference": PROBE}]
        return handoff_to(target, next_objective="Go on.", confirmed_state="ready", evidence=evidence, **terms)

    async def restart(self):
        if self.runtime:
            await self.runtime.close()
        grants = self.oracle.entry_grants and {"a0": sorted(self.oracle.entry_grants)}
        self.faulty = Faulty(self.store, fatal=True)
        self.runtime = Runtime([self.entry], store=self.faulty, limits=LIMITS, entry_grants=grants)

    async def despite_crashes(self, request):
        while True:
            faulty, crashes = self.faulty, self.crashes_left and self.random.random() < 0.6
            faulty.fail_at = faulty.writes + self.random.randint(1, 14) if crashes else None
            faulty.lands = self.random.random() < 0.5
            try:
                return await request()
            except HandrailError:
                if not faulty.dead:
                    raise
            self.crashes_left -= 1
            self.seen["crash"] += 1
            # A call whose start was stored is charged, though the process died before it could make it.
            last = entries(self.store.commits[-1])[-1] if faulty.lands else {}
            self.cost += last.get({"asked": "reserved", "began": "cost"}.get(last.get("is")), 0)
            await self.restart()
            if self.random.random() < 0.5:
                await self.runtime.recover()

    async def take_turn(self, number):
        self.turn = turn = self.oracle.next_turn()
        self.effects, self.faults, self.requests, self.cost, self.crashes_left = {}, [], [], 0, 2
        self.store.commits.clear()
        options = {"key": f"{self.name}-{number}", "ceiling": Ceiling(deny=turn.deny, ask=turn.ask), **ANN}
        options["budget"] = None if number else Budget(self.name, max_cost_micros=10**9)
        result = await self.despite_crashes(
            lambda: (
                self.runtime.run(turn.entry, "Hello.", thread=self.thread, **options)
                if turn.entry
                else self.runtime.send(self.name, "Hello.", **options)
            )
        )
        answers = iter(turn.answers)
        while result.waiting:
            if self.random.random() < 0.3:
                await self.restart()
            result = await self.answer(result.waiting[0], answers)
        self.thread = result.to_thread or self.thread
        assert (self.faults, list(answers)) == ([], [])
        await self.check(result)

    async def answer(self, wait, answers):
        if wait.kind == "unknown_outcome":
            self.seen[wait.kind] += 1
            done = (key := f"{wait.run}-{wait.call}") in self.effects
            self.effects.setdefault(key, (wait.agent, wait.tool))
            return await self.despite_crashes(lambda: self.runtime.resolve(wait.id, by="sam", done=done))
        what, verb = next(answers)
        assert (wait.kind, wait.target or wait.tool) == ("approval", what)
        self.seen[verb] += 1
        if verb == "cancel":
            return await self.despite_crashes(lambda: self.runtime.cancel(wait.run))
        return await self.despite_crashes(lambda: getattr(self.runtime, verb)(wait.id, by="sam"))

    async def check(self, result):
        turn, runtime = self.turn, self.runtime
        assert (result.error.code if result.error else result.status, result.path) == (turn.ending, turn.path)
        assert list(self.effects.values()) == turn.effects
        assert await runtime.holders(self.thread) == [holder.agent for holder in self.oracle.stack]
        for messages in (await runtime.messages(self.thread), *(request.messages for request in self.requests)):
            assert_every_call_is_answered_once(messages)
        self.spent += self.cost
        assert result.usage.cost_micros == sum(each.cost_micros for each in result.usage.by_agent.values()) == self.cost
        assert await runtime.spent(self.name) == self.spent
        self.seen.update([turn.ending, *(name for _, name in turn.effects), *(a for a, _ in turn.effects)])


async def test_the_runtime_agrees_with_an_independent_model(store):
    seen, seeds = Counter(), int(os.environ.get("HANDRAIL_SEEDS", 150 if store == ":memory:" else 6))
    for seed in range(1, seeds + 1):
        world = World(seed, store, seen)
        await world.restart()
        try:
            for number in range(5):
                await world.take_turn(number)
        except Exception as error:
            error.add_note(f"seed {seed}: {world.turn}")
            raise
        finally:
            await world.runtime.close()
    rare = {"unknown_outcome", "cancelled", "HANDOFF_REJECTED", "LIMIT_EXCEEDED", CHILD} if seeds > 100 else set()
    assert {"crash", "approve", "reject", "completed", "handed_off", *TOOLS, *rare} <= set(seen)
