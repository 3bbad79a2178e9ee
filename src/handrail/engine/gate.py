"""The transfer gate. Every handoff passes through it, whoever asked for it and however the run is driven."""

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
from handrail.journal.thread import Thread
from handrail.journal.values import Audit, Proposal
from handrail.messages import Message, message_bytes, shown_arguments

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
        await _check_approval(x, case, edge)
        return await _admit(x, case, edge, entry)
    except Rejection as rejection:
        return reject(x, lane, asks, case.audit(), rejection)


async def retrace(x: Execution, target: str) -> e.Transferred:
    """Admits a transfer that an imported conversation claims to have made. Raises `Rejection`.

    Nobody saw it happen, so it can take only an edge that has nothing to ask.
    """
    source = x.offer(x.run.holder)
    edge = _granted_edge(x, source, target)
    handoff = edge.handoff
    if handoff.contract or handoff.when or handoff.approval or source.authority.must_ask([edge.grant]):
        needs = "a packet" if handoff.contract else "its `when` to agree" if handoff.when else "an approval"
        raise Rejection("unauthorized", [f"it needs {needs}; import to {edge.source}, then transfer"])
    crossing = await _crossing(x, edge, [], _own_view(x.thread, target)[1])
    after = x.offer_for(x.thread.standing_after(target, None)).grants
    return e.Transferred(Audit(target, describe_filters(edge), None, source.grants, after), None, "", crossing)


def _granted_edge(x: Execution, source: Offer, target: str) -> Edge:
    name, edge = source.node.name, source.node.edges.get(target)
    if edge is None or (edge.back_only and not x.thread.frame_of(target)):
        raise Rejection("unauthorized", [f"{name} has no edge to that agent"], counted=False)
    if edge.grant not in source.authority.grants:
        raise Rejection("unauthorized", [f'{name} is not granted "{edge.grant}"'])
    return edge


def _check_edge(x: Execution, lane: Lane, case: _Case, asks: int) -> Edge:
    call = case.call
    if (answer := call.answer("escalation")) and answer.verdict != "approved":
        earlier = x.run.rejections[lane.agent][-1]
        raise Rejection(earlier.reason, [*earlier.problems, waits.refusal(answer)], policy="stop")
    if asks > 1:
        raise Rejection("invalid", ["two handoffs were asked for at once; choose one"])
    edge = _granted_edge(x, case.source, case.proposal.target)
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
    told, hidden = prompt.acknowledgement(target), thread.view_of(lane).redactions
    closing = [redacted(message, hidden) for message in run.exchange(lane, run.acknowledgement(call_id, told))]
    own, start = _own_view(thread, target)
    crossing = await _crossing(x, edge, closing, start)
    crossed = _preview(thread, lane, closing, crossing, start)
    brief = case.brief and redacted_text(case.brief, merged(hidden, crossing.redactions))
    notes = [prompt.announcement(edge.source, target)] if _needs_telling(crossed, own is not None, brief) else []
    if own and (checks := case.checked.results if case.checked else thread.facts.stack[-1].checks):
        notes.append(stage.summary(checks))
    offer = x.offer_for(thread.standing_after(target, case.packet), edge.source if case.packet else None)
    added = sum(message_bytes(Message("user", text)) for text in (*notes, brief) if text is not None)
    account.check_size(x, target, offer.size + (own.size if own else 0) + crossed.size + added)
    to_thread = new_id("thread_") if edge.handoff.new_thread else None
    return e.Transferred(case.audit(offer.grants), call_id, told, crossing, brief, tuple(notes), case.packet, to_thread)


def _own_view(thread: Thread, target: str) -> tuple[View | None, int]:
    """The view that a hand-back returns its target to, and the position from which the rest is new to it."""
    if thread.frame_of(target) is None:
        return None, 0
    return thread.conversation.views[target], thread.conversation.unseen_from(target)


async def _crossing(x: Execution, edge: Edge, closing: list[Message], start: int) -> Crossing:
    try:
        return await plan_crossing(x, edge, closing, start)
    except Objection as objection:
        raise Rejection("invalid", [str(objection)]) from None


def _preview(thread: Thread, lane: Lane, closing: list[Message], crossing: Crossing, start: int) -> View:
    facts = thread.facts
    source = thread.view_of(lane).fork(_EVERYTHING, facts.turn, facts.latest)
    source.extend(closing)
    crossed = source.fork(thread.effective(crossing), facts.turn, facts.latest)
    return View(crossed.since(start)) if start else crossed


def _needs_telling(crossed: View, hands_back: bool, brief: str | None) -> bool:
    """Whether the target's request would not show that it is the one to act."""
    last = crossed.transcript[-1].role if crossed.size else None
    if hands_back:
        return last != "tool"  # Its own view ends with its handing the conversation away.
    return not brief and last in (None, "assistant")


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
        shown = shown_arguments(case.brief) if case.brief else {"agent": edge.target.name}
        raise waits.ask_a_person(x, "approval", call, shown, case.version, who=who, target=edge.target.name)


async def _admit(x: Execution, case: _Case, edge: Edge, entry: e.Transferred) -> None:
    # A tool that asks for a transfer has had its own hooks.
    hooked = case.source.node.agent.hooks and case.call.proposal is None
    if hooked:
        await x.notify_of_call("before_tool_call", case.call)
    if edge.handoff.on_handoff:
        try:
            await x.call(f"`on_handoff` of {edge}", edge.handoff.on_handoff, x.context(edge.source), case.value)
        except Objection as objection:
            x.workspace.discard()
            raise Rejection("unauthorized", [str(objection)]) from None
    if x.fault or x.interruption:
        x.workspace.discard()
        await x.check_in()
    x.keep_changes()
    if x.fault:  # The target may rely on the state that `on_handoff` left, so it does not go on without it.
        raise x.fault
    if case.checked:
        x.add(case.checked)
    if case.packet:
        packets.remember(x, case.call, case.packet, edge.target.name)
    x.add(entry)
    if hooked:
        await x.notify_of_call("after_tool_call", case.call, entry.told)
