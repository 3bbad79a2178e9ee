"""The Vercel AI SDK's UI message stream. A transfer is a data part, and a user's approval is a tool approval."""

from dataclasses import replace
from typing import Any

from fastapi import APIRouter, Request, Response
from msgspec import to_builtins
from pydantic import BaseModel, Field, StrictBool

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
from handrail.host.sse import frame
from handrail.journal.values import Wait

router = APIRouter(prefix="/v1/ai-sdk", responses=REFUSALS)

_STREAM = streams("A UI message stream.")
# The call runs on the host, and its name is not among the tools that the front end declares.
_ON_THE_HOST = {"dynamic": True, "providerExecuted": True}
_DONE = b"data: [DONE]\n\n"


class UIApproval(BaseModel):
    id: str
    approved: StrictBool | None = None
    reason: str | None = None


class UIPart(BaseModel):
    type: str
    text: str = ""
    state: str | None = None
    approval: UIApproval | None = None


class UIMessage(BaseModel):
    id: str
    role: str
    parts: list[UIPart]
    metadata: Any = None


class UIChat(BaseModel):
    id: str = Field(description="The thread.")
    messages: list[UIMessage] = Field(min_length=1)


@router.post("/{agent}", response_class=Response, responses=_STREAM)
async def run_ai_sdk(request: Request, access: CallerAccess, agent: str, body: UIChat) -> Response:
    """Takes the last message: the user's text, or an assistant's with approval responses. The rest are ignored."""
    admit_chat(request, access, agent)
    last = body.messages[-1]
    if last.role != "user":
        return _stream(request, access, await _answer(access, last), None)
    if any(part.type == "file" for part in last.parts):
        raise HandrailError("INVALID_INPUT", TEXT_ONLY)
    text = "\n".join(part.text for part in last.parts if part.type == "text")
    place = await take_message(access, agent, body.id, last.id, text)
    if not place.waits:
        return _stream(request, access, place, place.handle.id)
    place = replace(place, seq=_last_seq(body, place.handle.id))
    return _stream(request, access, place, f"{place.handle.id}.{len(body.messages)}")


@router.get(
    "/{agent}/{thread:path}/stream",
    response_class=Response,
    responses=_STREAM | {204: {"description": "No run is under way."}},
)
async def resume_ai_sdk(request: Request, access: CallerAccess, agent: str, thread: str) -> Response:
    """Tells the thread's unfinished run again from its start, for `useChat({resume: true})`."""
    run = await access.unfinished_run(thread)
    return _stream(request, access, Place(await access.attach(run)), run) if run else Response(status_code=204)


async def _answer(access: Access, message: UIMessage) -> Place:
    answers = [part.approval for part in message.parts if part.state == "approval-responded" and part.approval]
    if not answers:
        raise HandrailError("INVALID_INPUT", "the last message must be the user's, or answer an approval")
    named = frozenset(answer.id for answer in answers)
    only_run(named)
    for answer in answers:
        handle = await (
            access.approve(answer.id, None) if answer.approved else access.reject(answer.id, answer.reason or "")
        )
    return Place(handle, named)


def _last_seq(body: UIChat, run: str) -> int:
    marks = (each.metadata for each in body.messages if isinstance(each.metadata, dict))
    return max((mark["seq"] for mark in marks if mark.get("run") == run and type(mark.get("seq")) is int), default=0)


def _stream(request: Request, access: Access, place: Place, message: str | None) -> Response:
    return respond(request, access, place, _UIMessageStream(access, message), {"x-vercel-ai-ui-message-stream": "v1"})


def _chunk(kind: str, **fields: Any) -> Frames:
    return [frame({"type": kind, **fields})]


class _UIMessageStream:
    """With no `message` id, it goes on with the message that the client has."""

    stops_for_staff = False

    def __init__(self, access: Access, message: str | None) -> None:
        self._access = access
        self._message = message
        self._open_waits: dict[str, Wait] = {}

    def begin(self, run: str) -> Frames:
        return _chunk("start", messageMetadata={"run": run}, **({"messageId": self._message} if self._message else {}))

    def holder(self, agent: str) -> Frames:
        return _chunk("message-metadata", messageMetadata={"agent": agent})

    def transfer(self, data: dict[str, Any]) -> Frames:
        return [*_chunk("data-transfer", data=data), *self.holder(data["to_agent"])]

    def text_start(self, text: str, agent: str) -> Frames:
        return _chunk("text-start", id=text, providerMetadata={"handrail": {"agent": agent, "id": text}})

    def text_delta(self, text: str, delta: str) -> Frames:
        return _chunk("text-delta", id=text, delta=delta)

    def text_end(self, text: str) -> Frames:
        return _chunk("text-end", id=text)

    def text_discarded(self, text: str) -> Frames:
        return _chunk("data-discarded", data={"id": text})

    def call(self, call: str, tool: str, arguments: dict[str, Any]) -> Frames:
        return _chunk("tool-input-available", toolCallId=call, toolName=tool, input=arguments, **_ON_THE_HOST)

    def result(self, call: str, content: str, error: bool) -> Frames:
        if error:
            return _chunk("tool-output-error", toolCallId=call, errorText=content or "Not done.", **_ON_THE_HOST)
        return _chunk("tool-output-available", toolCallId=call, output=content or "Done.", **_ON_THE_HOST)

    def denied(self, call: str) -> Frames:
        return _chunk("tool-output-denied", toolCallId=call)

    def waiting(self, waits: list[Wait], seq: int) -> Frames:
        """A part that is sent again under the same id replaces the one before."""
        now = {wait.id: wait for wait in waits if not self._access.may_answer(wait)}
        changed, self._open_waits = self._open_waits | now, now
        parts = [
            frame({"type": "data-wait", "id": name, "data": to_builtins(wait) | {"open": name in now}})
            for name, wait in changed.items()
        ]
        return [*parts, *_chunk("message-metadata", messageMetadata={"seq": seq})]

    def interrupt(self, waits: list[Wait], seq: int) -> Frames:
        frames = list(self.waiting(waits, seq))
        for wait in filter(self._access.may_answer, waits):
            frames += _chunk("tool-approval-request", approvalId=wait.id, toolCallId=call_name(wait.run, wait.call))
        return [*frames, *_chunk("finish", finishReason="tool-calls"), _DONE]

    def finish(self, ending: dict[str, Any], seq: int) -> Frames:
        frames = self.waiting([] if ending else list(self._open_waits.values()), seq)
        if error := ending.get("error"):
            return [*frames, *_chunk("error", errorText=f"{error['code']}: {error['message']}"), _DONE]
        if ending.get("status") == "cancelled":
            return [*frames, *_chunk("abort", reason="cancelled"), _DONE]
        return [*frames, *_chunk("finish", finishReason="stop"), _DONE]
