"""What follows when the gate refuses a transfer: a repair, a person, or the end of the run."""

from handrail.contracts.packet import Recovery
from handrail.definitions.agent import OnReject
from handrail.engine import waits
from handrail.engine.deployment import Offer
from handrail.engine.execution import Execution, Fatal
from handrail.engine.proposals import read_call
from handrail.errors import Reason
from handrail.journal import entries as e
from handrail.journal.run import CODE_CALL, SKIPPED, Call, Lane
from handrail.journal.values import Audit
from handrail.messages import shown_arguments

MAX_REPAIRS = 2
_STRICTNESS: tuple[OnReject, ...] = ("repair", "escalate", "stop")
_NO_RECOVERY = Recovery("repair", None)


class Rejection(Exception):
    """`policy` takes the place of the edge's. `recovery` is the packet's, which can only make it stricter."""

    def __init__(
        self,
        reason: Reason,
        problems: list[str],
        *,
        policy: OnReject | None = None,
        recovery: Recovery | None = None,
        counted: bool = True,
    ) -> None:
        self.reason = reason
        self.problems = problems
        self.policy = policy
        self.recovery = recovery or _NO_RECOVERY
        self.counted = counted


def strictest(*policies: OnReject) -> OnReject:
    return max(policies, key=_STRICTNESS.index)


def answer_unknown_target(x: Execution, lane: Lane, source: Offer, asking: Call) -> None:
    targets = ", ".join(name for name, edge in source.node.edges.items() if edge.grant in source.authority.grants)
    unknown = f"Not handed off: that is not an agent you can hand to. Your targets: {targets or 'none'}."
    for call in lane.calls:
        told = unknown if call is asking else SKIPPED
        x.add(e.Finished(call.call.id, told, True))


def reject(x: Execution, lane: Lane, asks: list[Call], audit: Audit, rejection: Rejection) -> None:
    node, first = x.deployment.graph.nodes[lane.agent], asks[0]
    edges = [edge for call in asks if (edge := node.edges.get(read_call(node, call).target))]
    policy = rejection.policy or strictest(rejection.recovery.on_reject, *(edge.handoff.on_reject for edge in edges))
    then = "repair" if node.is_person else _next_step(x, lane, first, policy, rejection.counted)
    problems = "; ".join(rejection.problems)
    declared = next((edge.handoff.contract.resume_from for edge in edges if edge.handoff.contract), None)
    if resume_from := rejection.recovery.resume_from or declared:
        problems = f"{problems.removesuffix('.')}. Resume from: {resume_from}"
    told = f"Handoff rejected as {rejection.reason}: {problems}"
    calls = tuple(call.call.id for call in asks if call.call.id != CODE_CALL)
    entry = e.Rejected(audit, rejection.reason, tuple(rejection.problems), then, told, calls, rejection.counted)
    if then == "stop":
        message = f"handoff {lane.agent} -> {audit.target} was rejected as {rejection.reason}: {problems}"
        raise Fatal("HANDOFF_REJECTED", message, rejection.reason).recording(entry)
    x.add(entry)
    if then == "escalate":
        asked = first.proposal
        shown = shown_arguments((asked.packet or asked.input or "{}") if asked else first.call.arguments)
        raise waits.ask_a_person(x, "escalation", first, shown, audit.version, reason=told, target=audit.target)


def _next_step(x: Execution, lane: Lane, call: Call, policy: OnReject, counted: bool) -> OnReject:
    earlier = [each.then for each in x.run.rejections.get(lane.agent, ()) if each.counted]
    if policy == "escalate" and not call.answer("escalation"):
        has_had_its_repair = earlier[-2:] == ["escalate", "repair"]
        return "stop" if has_had_its_repair else "escalate"
    # The application's own code is told through the run's error: there is no model to carry on.
    if policy == "stop" or call.call.id == CODE_CALL:
        return "stop"
    return "stop" if policy == "repair" and counted and earlier.count("repair") >= MAX_REPAIRS else "repair"
