"""An agent takes up a conversation: it is the holder only once its input guards have passed."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from msgspec import json

from handrail.definitions.graph import Node
from handrail.definitions.shape import Misfit, json_text
from handrail.engine.execution import Execution, Fatal, Objection
from handrail.engine.filtering import plan_crossing
from handrail.errors import HandrailError
from handrail.history.crossing import NOTHING, Crossing
from handrail.history.redaction import merged, redacted_text
from handrail.journal import entries as e
from handrail.journal.run import Lane
from handrail.messages import TURN_SPAN, storable

_PLAIN_ENTRY = e.Entered()


async def enter(x: Execution, lane: Lane) -> None:
    run = x.run
    arrival = run.arrival
    node = x.deployment.graph.nodes[run.agent if arrival else lane.agent]
    if lane.id:
        entry = await _guard_child(x, lane, node)
    elif arrival:
        entry = await _guard_target(x, arrival, node) if node.agent.input_guards else _PLAIN_ENTRY
    else:
        entry = await _guard_entry(x, node)
    if arrival and arrival.to_thread:
        await x.writer.flush()
        x.add(entry)
        # An agent that the conversation can never come back to needs no copy of its view in the new thread.
        stack = {frame.standing.agent for frame in x.thread.facts.stack}
        await x.writer.move(arrival.to_thread, stack.intersection(x.deployment.graph.reachable([node.name])))
    else:
        x.add(entry)


async def guarded(x: Execution, agent: str, guards: Sequence[Callable[..., Any]], value: Any) -> Any:
    """What the guards put in a value's place, or None if they pass it as it is. Raises `Objection`."""
    replacement = None
    for guard in guards:
        given = await x.call(f"a guard of {agent}", guard, x.context(agent), value)
        if isinstance(given, bool) and not isinstance(value, bool):
            raise Objection(f"a guard of {agent} returned {given}; return None to pass, or raise Blocked")
        if given is not None and given != value:
            value = replacement = given
    return replacement


def as_text(value: Any) -> str:
    try:
        return storable(value) if isinstance(value, str) else json_text(value)
    except ValueError:
        raise Objection(f"a guard returned a {type(value).__name__}, which is neither text nor JSON") from None


async def _guard_input(x: Execution, node: Node, text: str, typed: bool) -> str | None:
    value: Any = text
    if typed:
        with suppress(Misfit, ValueError):  # Redaction may have left it unlike its type.
            value = json.decode(text)
            value = node.input.parse(text) if node.input else value
    replacement = await guarded(x, node.name, node.agent.input_guards, value)
    return None if replacement is None else as_text(replacement)


async def _guard_entry(x: Execution, node: Node) -> e.Entered:
    started, thread = x.run.started, x.thread
    assert started is not None
    replaced = None
    if node.agent.input_guards and started.text is not None:
        try:
            text = await _guard_input(x, node, started.text, started.typed)
        except Objection as objection:
            raise Fatal("GUARD_BLOCKED", str(objection)) from None
        replaced = None if text is None else {started.turn * TURN_SPAN + 2: text}
    holder = x.deployment.graph.nodes.get(thread.holder or "") if started.new_stack else None
    if holder and (edge := holder.edges.get(node.name)):
        try:
            crossing = await plan_crossing(x, edge, [], thread.conversation.unseen_from(node.name))
        except Objection:
            crossing = Crossing((*NOTHING, *edge.redactions))
        return e.Entered(replaced=replaced, crossing=crossing)
    takes_over = started.new_stack and thread.holder is not None
    return e.Entered(replaced=replaced, redactions=x.deployment.graph.redactions_for(node.name) if takes_over else ())


async def _guard_target(x: Execution, arrival: e.Transferred, node: Node) -> e.Entered:
    thread, run = x.thread, x.run
    view = thread.view_of(run.holder)
    redactions = merged(view.redactions, arrival.crossing.redactions)
    unguarded = sorted({thread.facts.latest, *run.heard})
    replaced, brief, at = {}, None, None
    try:
        for message in view.since(unguarded[0]):
            if message.at in unguarded and message.role == "user" and message.kind == "said":
                at = message.at
                if (text := await _guard_input(x, node, redacted_text(message.content, redactions), False)) is not None:
                    replaced[at] = redacted_text(text, redactions)
        at = None
        if arrival.brief is not None:
            brief = await _guard_input(x, node, arrival.brief, bool(node.input or arrival.packet))
    except Objection as objection:
        raise Fatal("GUARD_BLOCKED", str(objection)).recording(e.Refused(at)) from None
    return e.Entered(replaced=replaced or None, brief=brief)


async def _guard_child(x: Execution, lane: Lane, node: Node) -> e.Entered:
    try:
        brief = await _guard_input(x, node, x.thread.view_of(lane).transcript[0].content, node.input is not None)
    except Objection as objection:
        raise HandrailError("GUARD_BLOCKED", str(objection)) from None
    return e.Entered(lane.id, brief=brief)
