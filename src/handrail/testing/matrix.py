"""The cases that every edge with a contract should pass, run against an application's own edge."""

import os
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any

from handrail.definitions.agent import Agent, OnReject, agent_name
from handrail.definitions.graph import Graph
from handrail.definitions.policy import Ceiling
from handrail.definitions.tool import Tool
from handrail.errors import invalid_config
from handrail.messages import ToolCall
from handrail.runtime.result import Result
from handrail.testing.assertions import assert_effects, assert_holder, assert_offered, assert_stored, expect
from handrail.testing.models import Step, handoff_to
from handrail.testing.rig import ARTIFACT, STAFF, Rig, Setup

_OBJECTIVE = "Take over the task."


async def assert_contract(
    source: Agent[Any],
    target: Agent[Any] | str,
    *,
    before: Sequence[Step] = (),
    after: Sequence[Step] = (),
    message: Any = "Please help.",
    input: Any = None,
    agents: Sequence[Agent[Any]] = (),
    store: str | os.PathLike[str] = ":memory:",
    state: Mapping[str, Any] | None = None,
    deps: Any = None,
    ceiling: Ceiling | None = None,
) -> list[str]:
    """Sends sound and faulty packets over the edge from `source` to `target`, and returns the cases' names.

    No model is called. In each case the sender first takes the steps `before`, which must produce the evidence
    that the contract requires, and a receiver that gets control takes the steps `after`. Their tools really run.
    `agents` are any others that the graph needs. Raises one AssertionError that lists every case that failed.
    """
    graph = Graph([source, *agents], None, ceiling)
    edge = graph.nodes[source.name].edges.get(agent_name(target))
    if edge is None or edge.handoff.contract is None or edge.target.is_person:
        raise invalid_config(f"assert_contract: {source.name} has no contract edge to an agent {agent_name(target)}")
    setup = Setup(graph, edge, message, before, after, input, state, {"store": store, "deps": deps, "ceiling": ceiling})
    failures = []
    for name, (on_reject, play) in _CASES.items():
        case = _Case(setup, on_reject)
        try:
            async with case.runtime:
                await play(case)
        except AssertionError as failure:
            failures.append(f"- {name}: {failure}")
    if failures:
        raise AssertionError("\n".join([f"{edge} failed {len(failures)} of {len(_CASES)} cases:", *failures]))
    return list(_CASES)


class _Case(Rig):
    """The cases, each on a thread of its own."""

    async def valid_from_a_model(self) -> None:
        await self._prepare()
        await self._accepted(await self._propose(self._proposal()))

    async def valid_from_code(self) -> None:
        await self._prepare()
        await self._accepted(await self.transfer(self._packet()))

    async def missing_field(self) -> None:
        await self._prepare()
        packet = self._packet()
        del packet["nextObjective"]
        await self._refused(await self.transfer(packet), "invalid", "nextObjective")

    async def another_task(self) -> None:
        await self._prepare()
        await self._refused(await self.transfer(self._packet(taskId="another-task")), "invalid", "taskId")

    async def old_state_version(self) -> None:
        thread, stated = await self._prepare(), {}

        async def note_the_version() -> None:
            stated["stateVersion"] = await self._version(thread)

        self.at_the_end = lambda artifacts: artifacts.update({f"{ARTIFACT}-later": 1})
        await self._prepare(note_the_version)
        await self._refused(await self.transfer(self._packet(**stated)), "stale", "stateVersion")

    async def earlier_run(self) -> None:
        thread = await self._prepare()
        packet = self._packet(stateVersion=await self._version(thread))
        await self._prepare()
        await self._refused(await self.transfer(packet), "stale", "stateVersion")

    async def excess_tool(self) -> None:
        await self._prepare()
        allowed = self._allowed()
        others = (name for node in self.setup.graph.nodes.values() for name in node.tools if name not in allowed)
        excess = next(others, "another_tool")
        packet = self._packet(authority={"allowedTools": [*allowed, excess], "forbiddenActions": []})
        await self._refused(await self.transfer(packet), "unauthorized", excess)

    async def evidence_removed(self) -> None:
        self.at_the_end = lambda artifacts: artifacts.pop(ARTIFACT)
        await self._prepare()
        await self._refused(await self.transfer(self._packet()), "stale", ARTIFACT)

    async def evidence_replaced(self) -> None:
        self.at_the_end = lambda artifacts: artifacts.update({ARTIFACT: "second"})
        await self._prepare()
        await self._refused(await self.transfer(self._packet()), "stale", ARTIFACT)

    async def repeat(self) -> None:
        await self._prepare()
        first = await self.transfer(self._packet())
        calls = len(self.models[self.target].requests)
        again = await self.transfer(self._packet())
        expect("the run of a repeat", again.run, first.run)
        expect("the receiver's model calls", len(self.models[self.target].requests), calls)
        await self._accepted(again)

    async def repair(self) -> None:
        await self._prepare()
        result = await self._propose(self._proposal(next_objective=""), self._proposal())
        told = self.models[self.source].requests[-1].messages[-1].content
        expect("whether the sender was told the field to mend", "next_objective" in told, True)
        await self._accepted(result, "invalid")

    async def escalate(self) -> None:
        await self._prepare()
        result = await self._propose(self._proposal(next_objective=""), self._proposal())
        expect("the waits", [wait.kind for wait in result.waiting], ["escalation"])
        await self._untouched(result, "invalid")
        result = await self.approved(await self.runtime.approve(result.waiting[0].id, by=STAFF))
        await self._accepted(result, "invalid", "invalid")

    async def stop(self) -> None:
        await self._prepare()
        result = await self._propose(self._proposal(next_objective=""), self._proposal())
        await self._refused(result, "invalid", "next_objective")

    async def _prepare(self, *steps: Any) -> str:
        """A turn that the sender answers itself. The first gathers the evidence."""
        result = await self.turn(*(steps if self.thread else self.setup.before))
        expect("the sender's own turn", (result.status, result.agent), ("completed", self.source), f" {result.error}")
        await self._note_state()
        return result.thread

    async def _propose(self, *proposals: Step) -> Result[Any]:
        """A turn in which the sender asks for the handoff. Its own guards and hooks may change the state first."""
        return await self.turn(self._note_state, *proposals)

    async def _note_state(self) -> None:
        assert self.thread is not None
        self._state = await self.runtime.state(self.thread)

    async def _version(self, thread: str) -> str:
        # Outside a run, a contract's `state` function cannot be given what a deps factory makes.
        return await self.runtime.state_version(thread, None if self.runtime.deployment.makes_deps else self.target)

    def _allowed(self) -> list[str]:
        """The receiver's tools as the contract fixes them, or else as the sender may choose them."""
        edge = self.setup.edge
        specs = [spec for spec in self.models[self.source].requests[-1].tools if spec.name == edge.tool_name]
        expect(f"whether {self.source} is offered the handoff", bool(specs), True)
        if choice := specs[0].parameters["properties"].get("allowed_tools"):
            return list(choice["items"]["enum"])
        return (edge.handoff.contract and edge.handoff.contract.tool_names) or []

    def _packet(self, **changes: Any) -> dict[str, Any]:
        contract = self.setup.edge.handoff.contract
        assert contract is not None
        checks = [{"kind": "check", "reference": check.name} for check in contract.checks]
        return {
            "version": 1,
            "taskId": self.thread,
            "nextObjective": _OBJECTIVE,
            "confirmedState": "ready",
            "evidence": [*checks, {"kind": "artifact", "reference": f"{ARTIFACT}@1"}],
            "authority": {"allowedTools": self._allowed(), "forbiddenActions": []},
            "acceptance": list(contract.accept or ["done"]),
            "recovery": {"onReject": "repair", "resumeFrom": None},
        } | changes

    def _proposal(self, next_objective: str = _OBJECTIVE) -> Step:
        packet = self._packet()
        fields = {name: packet[name] for name in ("evidence", "acceptance")} | {"allowed_tools": self._allowed()}
        if self.setup.input is not None:
            fields["input"] = self.setup.input
        return handoff_to(self.target, next_objective=next_objective, confirmed_state="ready", **fields)

    def _writes(self, agent: str, steps: Sequence[Step]) -> list[str]:
        tools = self.setup.graph.nodes[agent].tools
        called = (tools.get(call.name) for step in steps for call in step.calls if isinstance(call, ToolCall))
        return [tool.name for tool in called if isinstance(tool, Tool) and tool.effect == "write"]

    async def _accepted(self, result: Result[Any], *refusals: str) -> None:
        setup, receiver = self.setup, self.models[self.target]
        await assert_stored(self.runtime, result, transfers=[*refusals, "accepted"])
        expect("the run's error", result.error, None)
        await assert_holder(self.runtime, result, self.target)
        assert_offered(receiver, [name for name in self._allowed() if name in setup.edge.target.tools])
        briefs = [message for message in receiver.requests[0].messages if message.kind == "input"]
        expect("the packets that the receiver was shown", len(briefs), 1)
        writes = self._writes(self.source, setup.before) + self._writes(self.target, setup.after)
        await assert_effects(self.runtime, result, writes)

    async def _refused(self, result: Result[Any], reason: str, named: str) -> None:
        await self._untouched(result, reason)
        error = result.error
        expect("the run's error", error and (error.code, error.reason), ("HANDOFF_REJECTED", reason))
        expect(f"whether the error names {named}", named in str(error), True, f": {error}")

    async def _untouched(self, result: Result[Any], reason: str) -> None:
        await assert_stored(self.runtime, result, transfers=[reason], state=self._state)
        await assert_holder(self.runtime, result, self.source)
        expect("the requests that offered the receiver its tools", len(self.models[self.target].requests), 0)
        await assert_effects(self.runtime, result, self._writes(self.source, self.setup.before))


_CASES: dict[str, tuple[OnReject, Callable[[_Case], Awaitable[None]]]] = {
    "a valid packet from a model": ("repair", _Case.valid_from_a_model),
    "a valid packet from code": ("repair", _Case.valid_from_code),
    "a missing field": ("repair", _Case.missing_field),
    "another task's id": ("repair", _Case.another_task),
    "an old state version": ("repair", _Case.old_state_version),
    "a packet from an earlier run": ("repair", _Case.earlier_run),
    "a tool outside the receiver's authority": ("repair", _Case.excess_tool),
    "evidence removed": ("repair", _Case.evidence_removed),
    "evidence replaced": ("repair", _Case.evidence_replaced),
    "a repeat after confirmation": ("repair", _Case.repeat),
    "repair": ("repair", _Case.repair),
    "escalate": ("escalate", _Case.escalate),
    "stop": ("stop", _Case.stop),
}
