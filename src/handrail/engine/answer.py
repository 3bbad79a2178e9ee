"""A response with no calls is an attempt at an answer. It is accepted, corrected or refused here."""

import re
from typing import Any

from msgspec import Struct

from handrail.definitions.graph import Node
from handrail.definitions.shape import Misfit, Shape, json_text
from handrail.engine import prompt, stage
from handrail.engine.entering import as_text, guarded
from handrail.engine.execution import Execution, Objection
from handrail.engine.feed import AgentText
from handrail.errors import HandrailError
from handrail.journal import entries as e
from handrail.journal.run import Lane

MAX_CORRECTIONS = 2
_FENCED = re.compile(r"```(?:json)?\s*(.*)```", re.DOTALL)


class Answer(Struct, frozen=True):
    """`replacement` is its text where that is not the reply's own. `typed_by` names the agent whose type it has."""

    value: Any
    text: str
    replacement: str | None
    typed_by: str | None


async def judge_answer(x: Execution, lane: Lane) -> Answer | None:
    """None means that the model has been told what to mend."""
    assert lane.reply is not None
    nodes, said = x.deployment.graph.nodes, lane.reply.text
    node = nodes[lane.agent]
    owed = node if lane.id else nodes[x.run.progress.output_of or node.name]
    typed = node if node.output else owed if owed.output else None
    shape = typed.output if typed else None
    if node.agent.must_handoff:
        return _correct(x, lane, prompt.MUST_HAND_OFF, "answered when it must hand off")
    if not said.strip():
        return _correct(x, lane, prompt.EMPTY_REPLY, "gave an empty reply")
    text = _unfenced(said) if shape else said
    try:
        value = shape.parse(text) if shape else text
    except Misfit as misfit:
        return _correct(x, lane, f"Answer with JSON of the required type only. Mend: {misfit}.", f"answered: {misfit}")
    if node.agent.output_guards:
        value, text = await _pass_guards(x, node, shape, value, text)
    if node.output and owed is not node and not (owed.output.admits(value) if owed.output else isinstance(value, str)):
        raise HandrailError(
            "INVALID_OUTPUT",
            f"{node.name}'s answer is not of the output type of {owed.name}, which began the run;"
            " give them one type, or hand off with new_thread=True",
        )
    if shape and not lane.id and (failed := await stage.finish(x)):
        x.add(e.Corrected(failed, counted=False, dropped=text != said))
        return None
    if lane.reply.held and not lane.id:
        await x.writer.flush()
        AgentText(x.feed, node.name).write(text)
    return Answer(value, text, None if text == said else text, typed.name if typed else None)


def _correct(x: Execution, lane: Lane, note: str, fault: str) -> Answer | None:
    if lane.corrections >= MAX_CORRECTIONS:
        raise HandrailError("INVALID_OUTPUT", f"after {MAX_CORRECTIONS} corrections, {lane.agent} {fault}")
    is_guarded = bool(x.deployment.graph.nodes[lane.agent].agent.output_guards)
    x.add(e.Corrected(note, dropped=is_guarded, lane=lane.id))
    return None


def _unfenced(text: str) -> str:
    fenced = _FENCED.fullmatch(text.strip())
    return fenced[1] if fenced else text


async def _pass_guards(x: Execution, node: Node, shape: Shape | None, value: Any, text: str) -> tuple[Any, str]:
    try:
        replacement = await guarded(x, node.name, node.agent.output_guards, value)
        if replacement is None:
            return value, text
        text = json_text(replacement) if shape else as_text(replacement)
        return shape.parse(text) if shape else text, text
    except Objection as objection:
        raise HandrailError("GUARD_BLOCKED", str(objection)) from None
    except Misfit, ValueError:
        raise HandrailError("INVALID_OUTPUT", f"a guard of {node.name} returned a value of the wrong type") from None
