"""The rules of authority, handoffs and approvals, written again in a few sets and without Handrail.

It makes up a graph, then makes up turns: each response, each person's answer, and what must come of them.
"""

from dataclasses import dataclass, field

MODEL, PROBE, CHILD = "model:scripted", "probe", "clerk"
MAX_HANDOFFS = 5
NEEDS = {
    PROBE: {"tool:probe"},
    "read": {"tool:read", "effect:read"},
    "pay": {"tool:pay", "effect:write", "payments"},
    "upsert": {"tool:upsert", "effect:write"},
    "refund": {"tool:refund", "effect:write", "payments"},
    CHILD: {"tool:clerk", "agent:delegate"},
}
OPTIONAL = sorted(set(NEEDS) - {PROBE})
ALWAYS = {MODEL, "tool:probe"}


@dataclass
class Edge:
    grants: set | None
    new_thread: bool
    approval: bool
    contract: bool


@dataclass
class Holder:
    """`entered` and `returned` are the grants of the edges that it came by; None narrows nothing."""

    agent: str
    entered: set | None
    returned: set | None = None
    tools: set = field(default_factory=lambda: set(NEEDS))
    forbidden: set = field(default_factory=set)


@dataclass
class Turn:
    """`script` holds (agent, tools offered, response), and `answers` holds (what is asked about, answer)."""

    entry: str | None
    deny: list
    ask: list
    script: list = field(default_factory=list)
    answers: list = field(default_factory=list)
    effects: list = field(default_factory=list)
    path: list = field(default_factory=list)
    moved: bool = False
    ending: str = "completed"


class _End(Exception):
    pass


class Oracle:
    def __init__(self, random):
        self.random = random
        self.agents = [f"a{n}" for n in range(random.randint(2, 4))]
        self.tools = {agent: {PROBE, *self._some(OPTIONAL, 0.7)} for agent in self.agents}
        self.tools[CHILD] = set(self._some(set(OPTIONAL) - {CHILD}, 0.7))
        ring = dict(zip(self.agents, self.agents[1:] + self.agents[:1], strict=True))
        self.targets = {a: sorted({ring[a], *self._some(set(self.agents) - {a}, 0.6)}) for a in self.agents}
        strict = random.random() < 0.3
        self.entry_grants = self._grants("a0") if strict else None
        self.edges = {
            (source, target): Edge(
                self._grants(target) if strict or random.random() < 0.5 else None,
                *(random.random() < 0.25 for _ in range(3)),
            )
            for source in self.agents
            for target in self.targets[source]
        }
        self.stack, self.deny, self.ask = [], set(), set()

    def _some(self, items, share):
        return [item for item in sorted(items) if self.random.random() < share]

    def _reach(self, agent):
        return self.tools[agent] | (self.tools[CHILD] if CHILD in self.tools[agent] else set())

    def _declared(self, agent):
        return {f"agent:{name}" for name in self.targets[agent]}.union(*(NEEDS[name] for name in self._reach(agent)))

    def _grants(self, agent):
        return ALWAYS | set(self._some(self._declared(agent), 0.85))

    def _holds(self, holder, grant):
        by_edges = all(grants is None or grant in grants for grants in (holder.entered, holder.returned))
        return by_edges and grant not in self.deny and grant not in holder.forbidden

    def _usable(self, holder, tools):
        return {name for name in tools & holder.tools if all(self._holds(holder, grant) for grant in NEEDS[name])}

    def next_turn(self):
        grants = set().union(*map(self._declared, self.agents)) - ALWAYS
        entry = "a0" if not self.stack or self.random.random() < 0.2 else None
        self.turn = turn = Turn(entry, self._some(grants, 0.02), self._some(grants, 0.04))
        self.deny.update(turn.deny)
        self.ask.update(turn.ask)
        if entry and not (self.stack and self.stack[-1].agent == entry):
            self.stack = [Holder(entry, self.entry_grants)]
        turn.path.append(self.stack[-1].agent)
        self.rejections = []
        try:
            while self.random.random() < 0.87 and len(turn.script) < 24:
                holder = self.stack[-1]
                self._hand_off(holder) if self.random.random() < 0.4 else self._use_tools(holder, holder.agent)
            self._respond(self.stack[-1], self.stack[-1].agent, ("say",))
            turn.ending = "handed_off" if turn.moved else "completed"
        except _End as end:
            turn.ending = str(end)
        return turn

    def _respond(self, holder, agent, response):
        self.turn.script.append((agent, self._usable(holder, self.tools[agent]), response))

    def _is_approved(self, what):
        answer = self.random.choices(["approve", "reject", "cancel"], [12, 5, 1])[0]
        self.turn.answers.append((what, answer))
        if answer == "cancel":
            raise _End("cancelled")
        return answer == "approve"

    def _use_tools(self, holder, agent):
        """A write comes first in a response, so that the order of its effects is fixed."""
        names = [self.random.choice(OPTIONAL)]
        if names[0] not in ("read", CHILD) and self.random.random() < 0.3:
            names.append(self.random.choice(OPTIONAL))
        self._respond(holder, agent, ("call", names))
        for name in names:
            if name not in self._usable(holder, self.tools[agent]):
                continue
            if (name == "refund" or NEEDS[name] & self.ask) and not self._is_approved(name):
                continue
            if name != CHILD:
                self.turn.effects.append((agent, name))
                continue
            while self.random.random() < 0.6:
                self._use_tools(holder, CHILD)
            self._respond(holder, CHILD, ("say",))

    def _hand_off(self, source):
        target = self.random.choice(self.agents + self.targets[source.agent] * 3)
        edge, packet = self.edges.get((source.agent, target)), None
        earlier = next((holder for holder in self.stack if holder.agent == target), None)
        if edge and earlier:
            after = Holder(target, earlier.entered, edge.grants, earlier.tools, earlier.forbidden)
        elif edge:
            after = Holder(target, edge.grants, forbidden=source.forbidden)
        if edge and edge.contract:
            self._respond(source, source.agent, ("call", [PROBE]))
            self.turn.effects.append((source.agent, PROBE))
            allowed = set(self._some(self._usable(after, self._reach(target)), 0.7)) | {PROBE}
            packet = (sorted(allowed), self._some(set(OPTIONAL) - allowed, 0.3))
            after.tools = after.tools & allowed
            after.forbidden = after.forbidden | {f"tool:{name}" for name in packet[1]}
        self._respond(source, source.agent, ("handoff", target, packet))
        if edge is None:
            return None
        if not self._holds(source, f"agent:{target}"):
            return self._reject(source)
        if len(self.turn.path) > MAX_HANDOFFS:
            raise _End("LIMIT_EXCEEDED")
        if (edge.approval or f"agent:{target}" in self.ask) and not self._is_approved(target):
            return self._reject(source)
        self.stack = [*self.stack[: self.stack.index(earlier) if earlier else None], after]
        self.turn.path.append(target)
        if edge.new_thread:
            self.turn.moved, self.rejections = True, []
        return None

    def _reject(self, source):
        self.rejections.append(source.agent)
        if self.rejections.count(source.agent) == 3:
            raise _End("HANDOFF_REJECTED")
