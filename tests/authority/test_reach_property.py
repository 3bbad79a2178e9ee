"""On random graphs, the audit and the runtime agree: all that runs was predicted, and all that is predicted runs."""

import random

import pytest

from handrail import Agent, Ceiling, Context, Contract, Handoff, Limits, Person, tool
from handrail.authority.reach import audit
from handrail.authority.reach_report import strength
from handrail.authority.reach_search import Search, Visit, bits
from handrail.testing import FunctionModel, call, handoff_to, say
from tests.engine.desk import holder, in_memory

MODEL = "model:scripted"
# A packet must cite something, so every agent can always call this.
ALWAYS = [MODEL, "tool:probe"]
EFFECTS = {"look": "read", "pay": "write", "add": "none"}


class World:
    """A random graph, whose agents play `script`, and who ran which tool in it."""

    def __init__(self, seed, functions):
        self.dice, self.functions = random.Random(seed), functions
        self.script, self.ran, self.asked = [], [], ["none"]
        self.model = FunctionModel(lambda request: self.script.pop(0) if self.script else say("Done."), record=False)
        dice, names = self.dice, [f"a{number}" for number in range(self.dice.randint(3, 6))]
        self.grants = [*(f"tool:{name}" for name in (*EFFECTS, "clerk", "runner")), "effect:read", "effect:write"]
        self.grants += ["bank:pay", "agent:delegate", *(f"agent:{name}" for name in names)]
        self.lists_grants = dice.random() < 0.3
        runner = Agent("runner", model=self.model, tools=self.tools(1))
        self.clerk = Agent("clerk", model=self.model, tools=[*self.tools(0.6), runner.as_tool(self.some_grants())])
        self.agents = {}
        for name in reversed(names):
            self.agents[name] = self.agent(name, names)
        entries = [self.agents[name] for name in names[: dice.randint(1, 2)]]
        named = [*self.grants, "agent:clerk"]
        self.runtime = in_memory(
            *entries,
            ceiling=Ceiling(deny=self.some(named, 0.04), ask=self.some(named, 0.07)),
            entry_grants=ALWAYS + self.some(self.grants, 0.8) if self.lists_grants else None,
            limits=Limits(max_handoffs=dice.choice([0, 1, 1, 8, 8, 8, 8, 8])),
        )
        self.routes = audit(self.runtime.graph, self.runtime.deployment.limits).routes

    def some(self, items, share):
        return [item for item in items if self.dice.random() < share]

    def some_grants(self):
        if self.lists_grants or self.dice.random() < 0.7:
            return ALWAYS + self.some(self.grants, 0.75)
        return None

    def rule(self):
        undecided = [lambda ctx, given: self.dice.choice([True, False, "user"])] * self.functions
        return self.dice.choice([False] * 6 + [True, "user", *undecided])

    def tools(self, share):
        def make(name, **options):
            async def record(ctx: Context):
                self.ran.append((ctx.agent, name))

            return tool(name=name, **options)(record)

        chosen = self.some(EFFECTS, share)
        return [make("probe", effect="none")] + [
            make(name, effect=EFFECTS[name], approval=self.rule(), capabilities=["bank:pay"] * (name == "pay"))
            for name in chosen
        ]

    def agent(self, name, names):
        following = names[names.index(name) + 1 :][:1]
        targets = [other for other in names if other != name and (other in following or self.dice.random() < 0.45)]
        edges = [self.edge(self.agents.get(target, target)) for target in targets]
        if name not in names[:2] and self.dice.random() < 0.12:
            return Person(name, handoffs=edges)
        children = [self.clerk.as_tool(self.some_grants())] * (name == "a0" or self.dice.random() < 0.3)
        return Agent(name, model=self.model, tools=self.tools(0.6) + children, handoffs=edges)

    def edge(self, target):
        grants, contract = self.some_grants(), None
        if self.dice.random() < 0.25 and not isinstance(target, Person | str):
            usable = [each.name for each in target.tools[1:] if grants is None or each.needs.issubset(grants)]
            contract = Contract(allowed_tools=["probe", *self.some(usable, 0.6)] if self.dice.random() < 0.6 else None)
        when = (lambda ctx, given: self.dice.random() < 0.7) if self.functions and self.dice.random() < 0.2 else None
        terms = {"approval": self.rule(), "new_thread": self.dice.random() < 0.15, "when": when}
        return Handoff(target, grants=grants, contract=contract, **terms)

    async def settled(self, result):
        """Approves all that is asked, and notes of whom."""
        while approvals := [wait for wait in result.waiting if wait.kind == "approval"]:
            self.asked.append(approvals[0].who)
            result = await self.runtime.approve(approvals[0].id, by="staff")
        self.thread, self.waits = result.to_thread or result.thread, result.waiting
        self.holder = await holder(self.runtime, self.thread)
        return result

    async def begin(self, entry):
        self.script, self.ran, self.asked = [call("probe")], [], ["none"]
        await self.settled(await self.runtime.run(entry, "Hello."))

    async def play(self, *steps):
        self.script = list(steps)
        return await self.settled(await self.runtime.send(self.thread, "Go on."))

    async def hand_to(self, target, by_code=False):
        edge = self.runtime.graph.nodes[self.holder].edges.get(target)
        packet = self.widest_packet(edge) if edge and edge.handoff.contract else None
        self.script = [call("probe")]
        if self.waits:
            result = await self.runtime.release(self.waits[0].id, target, by="staff", packet=packet)
            # A release belongs to the run that reached the person, which may have no handoff left.
            if (await self.settled(result)).status == "failed":
                await self.hand_to(target, by_code=True)
        elif by_code or packet:
            await self.settled(await self.runtime.transfer(self.thread, target, packet=packet))
        else:
            await self.play(handoff_to(target), call("probe"))

    def widest_packet(self, edge):
        graph, handoff = self.runtime.graph, edge.handoff
        tools = [
            name
            for name, each in graph.tools_under(edge.target).items()
            if name in (handoff.contract.allowed_tools or [name])
            and each.needs.issubset(handoff.grants or each.needs)
            and each.needs.isdisjoint(graph.ceiling.deny)
        ]
        return {
            "version": 1,
            "taskId": self.thread,
            "packetId": str(self.dice.random()),
            "nextObjective": "Go on.",
            "confirmedState": "ready",
            "evidence": [{"kind": "check", "reference": "probe"}],
            "authority": {"allowedTools": tools, "forbiddenActions": []},
            "acceptance": ["done"],
            "recovery": {"onReject": "repair", "resumeFrom": None},
        }

    async def use(self, *names):
        """Calls a tool, through any children named before it, and returns who really ran what."""
        self.ran = []
        result = await self.play(*(call(n, input="Go.") if n in ("clerk", "runner") else call(n) for n in names))
        return self.ran, set(result.usage.by_agent)

    @property
    def strongest(self):
        return max(self.asked, key=strength)


@pytest.mark.parametrize("seed", range(60))
async def test_whatever_a_run_executes_the_audit_predicted(seed):
    world = World(seed, functions=seed % 2)
    dice, graph = world.dice, world.runtime.graph
    for entry in graph.entries * 3:
        predicted = {}
        for route in world.routes:
            if route.entry == entry:
                predicted.setdefault((route.path[-1], route.agent, route.tool), []).append(route)
        await world.begin(entry)
        for _ in range(10):
            await world.hand_to(dice.choice([*graph.nodes[world.holder].edges, "a0"]), by_code=dice.random() < 0.3)
            on_the_way, happened = list(world.asked), [(world.holder, None, world.strongest)]
            for _ in range(0 if world.waits else 3):
                ran, _ = await world.use(*["clerk", "runner"][: dice.choice([0, 0, 1, 2])], dice.choice(list(EFFECTS)))
                happened += [(agent, name, world.strongest) for agent, name in ran]
                world.asked = list(on_the_way)
            for agent, name, approval in happened:
                routes = predicted[world.holder, agent, name]
                assert min(strength(route.approval) for route in routes) <= strength(approval), routes


@pytest.mark.parametrize("seed", range(60))
async def test_without_functions_every_route_can_be_driven_past_just_the_approvals_reported(seed):
    world = World(seed, functions=0)
    for route in world.routes:
        await world.begin(route.entry)
        for target in route.path[1:]:
            await world.hand_to(target)
            assert world.holder == target, route
        if route.tool:
            ran, agents = await world.use(*route.children, route.tool)
            assert (route.agent, route.tool) in ran or route.tool in agents, route
        assert (world.strongest, route.proven) == (route.approval, True), route


def test_the_search_finds_just_what_trying_every_way_finds():
    dice, ruled_out = random.Random(0), 0
    for _ in range(1500):
        visits = [Visit(agent, deeds=1 << number) for number, agent in enumerate("abbccddeeffgg")]
        for visit in visits:
            visit.onward = sum(1 << number for number in dice.sample(range(len(visits)), 2))

        def reached(number, entered, visits=visits):
            onward = (each for each in bits(visits[number].onward) if visits[each].agent not in entered)
            return {number}.union(*(reached(each, entered + visits[each].agent) for each in onward))

        found = dict(Search(visits).find(0, dict.fromkeys("abcdefg", -1), (1 << len(visits)) - 1))
        assert set(found) == reached(0, "a")
        assert all(trail.repeats is None and len(set(trail.path)) == len(trail.path) for trail in found.values())
        ruled_out += any(set(bits(visits[number].onward)) - {0, *found} for number in found)
    assert ruled_out > 100
