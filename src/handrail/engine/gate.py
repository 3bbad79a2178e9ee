"""The transfer gate. Every handoff passes through `transfer`, whoever asked for it and however the run is driven."""

from typing import Any

from msgspec import Struct

from handrail.contracts.packet import Packet
from handrail.definitions.graph import Edge
from handrail.definitions.shape import Misfit
from handrail.engine import account, packets, prompt, stage, waits
from handrail.engine.deployment import Offer
from handrail.engine.execution import Execution, Objection, Suspended
from handrail.engine.filtering import describe_filters, plan_crossing
from handrail.engine.ids import new_id
from handrail.engine.proposals import check_input, read_call
from handrail.engine.rejection import Rejection, answer_unknown_target, reject
from handrail.history.crossing import Crossing
from handrail.history.redaction import merged, redacted, redacted_text
from handrail.history.view import View
from handrail.journal import entries as e
from handrail.journal.run import CODE_CALL, Call, Lane
from handrail.journal.values import Audit, Proposal
from handrail.messages import Message, text_bytes

_EVERYTHING = Crossing(media=True)


class _Case(Struct):
    """A request for a transfer, and what the gate has established about it so far."""

    call: Call
    proposal: Proposal
    source: Offer
    edge: Edge | None
    version: str | None = None
    value: Any = None
    brief: str | None = None
    packet: Packet | None = None
    checked: e.Checked | None = None

    @property
    def needs_review(self) -> bool:
        return self.packet is not None and self.packet.confirmed_state == "needs-review"

    def audit(self, after: tuple[str, ...] = ()) -> Audit:
        filters = describe_filters(self.edge) if self.edge else ""
        return Audit(self.proposal.target[:200], filters, self.version, self.source.grants, after)


async def transfer(x: Execution, lane: Lane, asks: list[Call]) -> None:
    """Admits the transfer that these calls ask for, rejects it, or raises `Suspended` to wait for a person."""
    call, source = asks[0], x.offer(lane)
    if call.wait:
        raise Suspended
    proposal = read_call(source.node, call)
    case = _Case(call, proposal, source, source.node.edges.get(proposal.target))
    if case.edge is None and len(asks) == 1 and call.proposal is None:
        return answer_unknown_target(x, lane, source, call)
    try:
        edge = _check_edge(x, lane, case, len(asks))
        await _check_payload(x, case, edge)
        await _check_conditions(x, case, edge)
        account.check_transfer(x, edge.target.name, needs_a_step=not edge.target.is_person)
        entry = await _plan(x, lane, case, edge)
        if edge.handoff.approval or case.needs_review or call.answers or source.authority.bounds.ask:
            await _check_approval(x, case, edge)
        return await _admit(x, lane, case, edge, entry)
    except Rejection as rejection:
        return reject(x, lane, asks, case.audit(), rejection)


def _check_edge(x: Execution, lane: Lane, case: _Case, asks: int) -> Edge:
    edge, call = case.edge, case.call
    if (answer := call.answer("escalation")) and answer.verdict != "approved":
        earlier = x.run.rejections[lane.agent][-1]
        raise Rejection(earlier.reason, [*earlier.problems, waits.refusal(answer)], policy="stop")
    if asks > 1:
        raise Rejection("invalid", ["two handoffs were asked for at once; choose one"])
    if edge is None or (edge.back_only and not x.thread.frame_of(edge.target.name)):
        raise Rejection("unauthorized", [f"{lane.agent} has no edge to that agent"], counted=False)
    if edge.grant not in case.source.authority.grants:
        raise Rejection("unauthorized", [f'{lane.agent} is not granted "{edge.grant}"'])
    if len(lane.calls) > 1 and call.proposal is None and not edge.handoff.new_thread:
        raise Rejection("invalid", ["a handoff must be the only call in its response; none of the calls ran"])
    return edge


async def _check_payload(x: Execution, case: _Case, edge: Edge) -> None:
    try:
        case.value, case.brief = check_input(edge.target, case.proposal.input)
    except Misfit as misfit:
        raise Rejection("invalid", misfit.problems) from None
    if edge.handoff.contract or case.proposal.packet is not None:
        current = await packets.state_version(x, edge)
        case.version = case.call.version or current
        case.packet, case.brief = await packets.judge(
            x, edge, case.call, case.proposal, case.version, current, case.value
        )
        case.value = case.packet


async def _check_conditions(x: Execution, case: _Case, edge: Edge) -> None:
    if stage.is_open(x):
        results = await stage.run_checks(x)
        if x.thread.frame_of(edge.target.name):
            case.checked = e.Checked("handed_back", results)
        elif case.packet and case.packet.confirmed_state == "blocked":
            case.checked = e.Checked("blocked", results)
        elif failed := stage.failures(results):
            x.add(e.Checked("failed", results))
            raise Rejection("invalid", [failed], policy="repair", counted=False)
        else:
            case.checked = e.Checked("done", results)
    if edge.handoff.when:
        try:
            allowed = await x.consult(f"`when` of {edge}", edge.handoff.when, x.context(edge.source), case.value)
        except Objection as objection:
            raise Rejection("unauthorized", [str(objection)]) from None
        if not allowed:
            raise Rejection("unauthorized", ["the application's condition for this handoff is not met"])


async def _plan(x: Execution, lane: Lane, case: _Case, edge: Edge) -> e.Transferred:
    """Works out what would cross, and checks that the target's whole first request would fit."""
    thread, run, target = x.thread, x.run, edge.target.name
    call_id = None if case.call.call.id == CODE_CALL else case.call.call.id
    told, view = prompt.acknowledgement(target), thread.view_of(lane)
    closing = run.exchange(lane, run.acknowledgement(call_id, told))
    if view.redactions:
        closing = [redacted(message, view.redactions) for message in closing]
    own = thread.conversation.views[target] if thread.frame_of(target) else None
    try:
        crossing = await plan_crossing(x, edge, closing, own.left_at + 1 if own else 0)
    except Objection as objection:
        raise Rejection("invalid", [str(objection)]) from None
    size, last = _preview(x, lane, closing, crossing, own.left_at + 1 if own else 0)
    brief = case.brief and redacted_text(case.brief, merged(view.redactions, crossing.redactions))
    notes = []
    if not (last and (last.role == "tool" if own else last.role != "assistant")) and (own or not brief):
        notes.append(prompt.announcement(edge.source, target))
    if own and (checks := case.checked.results if case.checked else thread.facts.stack[-1].checks):
        notes.append(stage.summary(checks))
    offer = x.offer_for(thread.standing_after(target, case.packet), edge.source if case.packet else None)
    size += offer.size + (own.size if own else 0) + text_bytes("".join([*notes, brief or ""]))
    account.check_size(x, target, size)
    to_thread = new_id("thread_") if edge.handoff.new_thread else None
    return e.Transferred(case.audit(offer.grants), call_id, told, crossing, brief, tuple(notes), case.packet, to_thread)


def _preview(
    x: Execution, lane: Lane, closing: list[Message], crossing: Crossing, start: int
) -> tuple[int, Message | None]:
    """The size of what would cross, and its last message."""
    thread, facts = x.thread, x.thread.facts
    source = thread.view_of(lane).fork(_EVERYTHING, facts.turn, facts.latest)
    source.extend(closing)
    crossed = source.fork(thread.effective(crossing), facts.turn, facts.latest)
    if start:
        crossed = View(crossed.since(start))
    transcript = crossed.transcript
    return crossed.size, transcript[-1] if crossed.size else None


async def _check_approval(x: Execution, case: _Case, edge: Edge) -> None:
    """However many rules want an approval, it is asked for once."""
    call = case.call
    if answer := call.answer("approval"):
        if answer.verdict != "approved":
            stops = edge.handoff.on_reject == "stop"
            raise Rejection("unauthorized", [waits.refusal(answer)], policy="stop" if stops else "repair")
        return
    must_ask = case.needs_review or case.source.authority.must_ask([edge.grant])
    if who := await waits.approver(x, edge.handoff.approval, call, case.value, must_ask):
        shown = waits.shown_arguments(case.brief) if case.brief else {"agent": edge.target.name}
        raise waits.ask_a_person(x, "approval", call, shown, case.version, who=who, target=edge.target.name)


async def _admit(x: Execution, lane: Lane, case: _Case, edge: Edge, entry: e.Transferred) -> None:
    hooked = bool(case.source.node.agent.hooks) and case.call.proposal is None
    details: dict[str, Any] = (
        {"tool": case.call.call.name, "arguments": waits.shown_arguments(case.call.call.arguments)} if hooked else {}
    )
    if hooked:
        await x.notify(lane, "before_tool_call", **details)
    if edge.handoff.on_handoff:
        try:
            await x.call(f"`on_handoff` of {edge}", edge.handoff.on_handoff, x.context(edge.source), case.value)
        except Objection as objection:
            x.workspace.discard()
            raise Rejection("unauthorized", [str(objection)]) from None
    if x.fault or x.interruption:
        x.workspace.discard()
        await x.check_in()
    if case.checked:
        x.add(case.checked)
    if case.packet:
        packets.remember(x, case.call, case.packet, edge.target.name)
    x.add(entry)
    if hooked:
        await x.notify(lane, "after_tool_call", result=entry.told, **details)
