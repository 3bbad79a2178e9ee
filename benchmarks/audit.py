"""Auditing the largest graph that a runtime takes: 256 agents with 32 edges each, cycles included."""

import random
import time

from handrail import Agent, Contract, Handoff, Runtime, Tool, tool
from handrail.authority.reach import audit
from handrail.testing import ScriptedModel

AGENTS, EDGES = 256, 32
TARGET_SECONDS = 2


def _tool(number: int) -> Tool:
    return tool(effect="write", name=f"t{number}", approval=number % 2 == 1)(lambda: None)


def _agents(varied: bool) -> list[Agent[str]]:
    """With `varied`, each edge grants another part of its target's edges, and some have approvals or contracts."""
    dice, model = random.Random(0), ScriptedModel([])
    targets = []
    for number in range(AGENTS):
        # The edges of a tree reach every agent by object, and the rest go anywhere by name.
        below = [each for each in range(8 * number + 1, 8 * number + 9) if each < AGENTS]
        others = [each for each in range(AGENTS) if each != number and each not in below]
        targets.append(below + dice.sample(others, EDGES - len(below)))
    made: dict[int, Agent[str]] = {}

    def edge(target: int) -> Handoff:
        to = made.get(target, f"a{target}")
        if not varied:
            return Handoff(to)
        onward = [f"agent:a{each}" for each in dice.sample(targets[target], EDGES // 2)]
        grants = ["model:scripted", "effect:write", *[f"tool:t{target}"] * (dice.random() < 0.5), *onward]
        contract = Contract() if dice.random() < 0.1 else None
        return Handoff(to, grants=grants, contract=contract, approval=dice.choice([False] * 8 + [True, "user"]))

    for number in reversed(range(AGENTS)):
        made[number] = Agent(
            f"a{number}", model=model, tools=[_tool(number)], handoffs=list(map(edge, targets[number]))
        )
    return [made[number] for number in range(AGENTS)]


def _seconds(entries: int, varied: bool) -> float:
    runtime = Runtime(_agents(varied)[:entries], store=":memory:")
    began = time.process_time()
    report = audit(runtime.graph, runtime.deployment.limits)
    seconds = time.process_time() - began
    assert sum(len(node.edges) for node in runtime.graph.nodes.values()) == AGENTS * EDGES
    assert len(report.routes) == entries * AGENTS * 2
    assert all(route.proven for route in report.routes)
    assert (len(report.unapproved("tool:t254")), report.unapproved("tool:t255")) == (entries, [])
    return seconds


def measure() -> list[tuple[str, str, str, bool | None]]:
    cases = {
        "one entry agent": (1, False),
        "one entry agent, different grants on every edge": (1, True),
        "every agent an entry": (AGENTS, False),
        "every agent an entry, different grants on every edge": (AGENTS, True),
    }
    rows: list[tuple[str, str, str, bool | None]] = []
    for name, case in cases.items():
        seconds = _seconds(*case)
        what = f"Audit of {AGENTS} agents with {EDGES} edges each: {name}"
        rows.append((what, f"{seconds:.2f} s of CPU", f"under {TARGET_SECONDS} s", seconds < TARGET_SECONDS))
    return rows


if __name__ == "__main__":
    for row in measure():
        print(*row, sep=" | ")
