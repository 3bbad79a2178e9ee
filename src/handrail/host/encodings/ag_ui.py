"""AG-UI. Each holder is a step, a transfer is a custom event between two steps, and a wait is an interrupt."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ag_ui import core as ag
from ag_ui.encoder import EventEncoder
from fastapi import APIRouter, Request, Response
from msgspec import json, to_builtins

from handrail.errors import HandrailError
from handrail.host.access import Access
from handrail.host.encodings.chat import (
    TEXT_ONLY,
    Frames,
    Place,
    admit_chat,
    call_name,
    only_run,
    respond,
    take_message,
)
from handrail.host.host import CallerAccess
from handrail.host.openapi import REFUSALS, streams
from handrail.journal.values import Wait
from handrail.messages import storable

router = APIRouter(prefix="/v1/ag-ui", responses=REFUSALS)

_ANSWER = {
    "type": "object",
    "properties": {"approved": {"type": "boolean"}, "reason": {"type": "string"}},
    "required": ["approved"],
}
_encode = EventEncoder().encode


@router.post("/{agent}", response_class=Response, responses=streams("AG-UI events."))
async def run_ag_ui(request: Request, access: CallerAccess, agent: str, body: ag.RunAgentInput) -> Response:
    """Takes the last user message, or `resume`. Earlier messages, tools, context and state are ignored."""
    admit_chat(request, access, agent)
    return respond(request, access, await _place(access, agent, body), _AgUi(access, body.thread_id, body.run_id))


async def _place(access: Access, agent: str, body: ag.RunAgentInput) -> Place:
    last, place = body.messages[-1] if body.messages else None, None
    if body.resume:
        place = await _resume(access, body.thread_id, body.resume)
    # The client lets a user write past an interrupt only by cancelling it.
    if isinstance(last, ag.UserMessage) and all(entry.status == "cancelled" for entry in body.resume or ()):
        taken = await take_message(access, agent, body.thread_id, last.id, _text_of(last))
        place = place if place and place.handle.id == taken.handle.id else taken
    if place is None:
        raise HandrailError("INVALID_INPUT", "the last message must be the user's, unless resume answers an interrupt")
    return replace(place, seq=_last_text(body, place.handle.id)) if place.waits else place


async def _resume(access: Access, thread: str, entries: list[ag.ResumeEntry]) -> Place:
    """An entry that neither approves nor rejects only watches, which is all that a user can do while staff decide."""
    named = frozenset(entry.interrupt_id for entry in entries)
    handle = await access.attach(only_run(named))
    theirs = {wait.id for wait in await access.waits_on(thread) if access.may_answer(wait)}
    for entry in entries:
        answer = entry.payload if isinstance(entry.payload, dict) else {"approved": entry.payload}
        if entry.status == "cancelled":
            handle = await access.reject(entry.interrupt_id) if entry.interrupt_id in theirs else handle
        elif answer.get("approved") is True:
            handle = await access.approve(entry.interrupt_id, None)
        elif answer.get("approved") is False:
            handle = await access.reject(entry.interrupt_id, answer.get("reason") or "")
    return Place(handle, named)


def _text_of(message: ag.UserMessage) -> str:
    if isinstance(message.content, str):
        return message.content
    texts = [part.text for part in message.content if isinstance(part, ag.TextPart)]
    if len(texts) < len(message.content):
        raise HandrailError("INVALID_INPUT", TEXT_ONLY)
    return "\n".join(texts)


def _last_text(body: ag.RunAgentInput, run: str) -> int:
    """The seq of the run's last text that the client has, which is in the text's id."""
    pattern = re.compile(rf"{re.escape(run)}\.([0-9]{{1,9}})\.[0-9]+")
    return max((int(found[1]) for each in body.messages if (found := pattern.fullmatch(each.id))), default=0)


def _frames(*events: ag.BaseEvent) -> Frames:
    return [_encode(event).encode() for event in events]


class _AgUi:
    stops_for_staff = True

    def __init__(self, access: Access, thread: str, client_run: str) -> None:
        self._access = access
        self._ids: dict[str, Any] = {"thread_id": storable(thread), "run_id": storable(client_run)}
        self._step: str | None = None

    def begin(self, run: str) -> Frames:
        return _frames(ag.RunStartedEvent(**self._ids, metadata={"run": run}))

    def holder(self, agent: str) -> Frames:
        self._step = agent
        return _frames(ag.StepStartedEvent(step_name=agent))

    def transfer(self, data: dict[str, Any]) -> Frames:
        custom = ag.CustomEvent(name="handrail.transfer", value=data)
        return [*self._leave_step(), *_frames(custom), *self.holder(data["to_agent"])]

    def text_start(self, text: str, agent: str) -> Frames:
        return _frames(ag.TextMessageStartEvent(message_id=text, role="assistant", name=agent))

    def text_delta(self, text: str, delta: str) -> Frames:
        return _frames(ag.TextMessageContentEvent(message_id=text, delta=delta))

    def text_end(self, text: str) -> Frames:
        return _frames(ag.TextMessageEndEvent(message_id=text))

    def text_discarded(self, text: str) -> Frames:
        return _frames(ag.CustomEvent(name="handrail.discarded", value={"messageId": text}))

    def call(self, call: str, tool: str, arguments: dict[str, Any]) -> Frames:
        return _frames(
            ag.ToolCallStartEvent(tool_call_id=call, tool_call_name=tool),
            ag.ToolCallArgsEvent(tool_call_id=call, delta=json.encode(arguments).decode()),
            ag.ToolCallEndEvent(tool_call_id=call),
        )

    def result(self, call: str, content: str, error: bool) -> Frames:
        content = content or ("Not done." if error else "Done.")
        return _frames(ag.ToolCallResultEvent(message_id=f"{call}.result", tool_call_id=call, content=content))

    def denied(self, call: str) -> Frames:
        return self.result(call, "", True)

    def waiting(self, waits: list[Wait], seq: int) -> Frames:
        return _frames(ag.CustomEvent(name="handrail.waiting", value=to_builtins(waits)))

    def interrupt(self, waits: list[Wait], seq: int) -> Frames:
        outcome = ag.RunFinishedInterruptOutcome(interrupts=[self._interrupt(wait) for wait in waits])
        return [*self._leave_step(), *_frames(ag.RunFinishedEvent(**self._ids, outcome=outcome))]

    def finish(self, ending: dict[str, Any], seq: int) -> Iterator[bytes]:
        yield from self._leave_step()
        if error := ending.get("error"):
            yield from _frames(ag.RunErrorEvent(message=error["message"], code=error["code"]))
        elif ending.get("status") == "cancelled":
            yield from _frames(ag.RunFinishedEvent(**self._ids, outcome=ag.RunFinishedCancelledOutcome()))
        else:
            success = ag.RunFinishedSuccessOutcome()
            yield from _frames(ag.RunFinishedEvent(**self._ids, result=ending.get("output"), outcome=success))

    def _interrupt(self, wait: Wait) -> ag.Interrupt:
        details = to_builtins(wait) | {"who": wait.who}
        if not self._access.may_answer(wait):
            return ag.Interrupt(id=wait.id, reason=wait.kind, message="Waiting for staff.", metadata=details)
        return ag.Interrupt(
            id=wait.id,
            reason="tool_call",
            message=f"Allow {wait.tool}?",
            tool_call_id=call_name(wait.run, wait.call),
            response_schema=_ANSWER,
            metadata=details,
        )

    def _leave_step(self) -> Frames:
        step, self._step = self._step, None
        return _frames(ag.StepFinishedEvent(step_name=step)) if step else ()
