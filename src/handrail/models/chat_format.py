"""The Chat Completions format: a prompt as its request, and its reply or chunks as a `Reply`."""

from base64 import b64encode
from typing import Any

import msgspec
from genai_prices import Usage
from msgspec import Struct

from handrail.messages import Media, Message, ToolCall, storable
from handrail.models import failures
from handrail.models.adapter import Relay, Reply
from handrail.models.rendering import Prompt

_THINK, _END_THINK = "<think>", "</think>"


def request_fields(prompt: Prompt) -> dict[str, Any]:
    """The messages come last, so that a request's bytes begin with those of the one before."""
    fields: dict[str, Any] = {}
    if prompt.tools:
        fields["tools"] = [{"type": "function", "function": tool} for tool in prompt.tools]
    if prompt.require_tool:
        fields["tool_choice"] = "required"
    messages = [_message(message) for message in prompt.messages]
    for index, reasoning in prompt.replays.items():
        of_message, of_calls = msgspec.json.decode(reasoning)
        messages[index] |= of_message
        for call, signature in zip(messages[index]["tool_calls"], of_calls, strict=False):
            if signature:
                call["extra_content"] = signature
    system = [{"role": "system", "content": prompt.instructions}] if prompt.instructions else []
    fields["messages"] = system + messages
    return fields


def _message(message: Message) -> dict[str, Any]:
    if message.role == "tool":
        return {"role": "tool", "tool_call_id": message.call_id, "content": message.content}
    if message.calls:
        calls = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in message.calls
        ]
        return {"role": "assistant", "content": message.content or None, "tool_calls": calls}
    if message.role == "user" and message.media:
        return {"role": "user", "content": [{"type": "text", "text": message.content}, *map(_part, message.media)]}
    return {"role": message.role, "content": message.content}


def _part(media: Media) -> dict[str, Any]:
    url = media.url if media.data is None else f"data:{media.media_type};base64,{b64encode(media.data).decode()}"
    if media.media_type.startswith("image/"):
        return {"type": "image_url", "image_url": {"url": url}}
    return {"type": "file", "file": {"filename": media.name or "file.pdf", "file_data": url}}


class _Function(Struct):
    name: str | None = None
    arguments: str | dict[str, Any] | None = None


class _Call(Struct):
    function: _Function | None = None
    index: int | None = None
    id: str | None = None
    extra_content: Any = None


class _Part(Struct):
    text: str = ""


class _Delta(Struct):
    content: str | list[_Part] | None = None
    tool_calls: list[_Call] | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None


class _Choice(Struct):
    message: _Delta | None = None
    delta: _Delta | None = None
    finish_reason: str | None = None


class _InputDetails(Struct):
    cached_tokens: int | None = None


class _Usage(Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    total_tokens: int | None = None
    prompt_tokens_details: _InputDetails | None = None


class _Chunk(Struct):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    service_tier: str | None = None


class _OpenCall(Struct):
    id: str | None
    name: str
    arguments: list[str]
    signature: Any = None


class ReplyReader:
    """Gathers a reply from its chunks. One that was not streamed is a single chunk."""

    def __init__(self, stream: Relay | None) -> None:
        self._stream = stream
        self._text: list[str] = []
        self._opening = ""
        self._thinking = False
        self._calls: list[_OpenCall] = []
        self._call_at: dict[int | None, _OpenCall] = {}
        self._reasoning: dict[str, list[str]] = {}
        self._finish: str | None = None
        self._refused = False
        self._usage: _Usage | None = None
        self._service_tier: str | None = None

    def add(self, data: object) -> None:
        chunk = msgspec.convert(data, _Chunk)
        self._usage = chunk.usage or self._usage
        self._service_tier = chunk.service_tier or self._service_tier
        if not chunk.choices:
            return
        choice = chunk.choices[0]
        self._finish = choice.finish_reason or self._finish or ("stop" if choice.message else None)
        if (delta := choice.message or choice.delta) is None:
            return
        if content := delta.content:
            self._add_text(content if isinstance(content, str) else "".join(part.text for part in content))
        for call in delta.tool_calls or ():
            self._add_call(call, whole=choice.message is not None)
        for field, reasoning in (("reasoning_content", delta.reasoning_content), ("reasoning", delta.reasoning)):
            if reasoning:
                self._reasoning.setdefault(field, []).append(reasoning)
        self._refused |= bool(delta.refusal)

    def _add_text(self, text: str) -> None:
        if self._text or (text := self._after_thinking(text)):
            self._write(text)

    def _write(self, text: str) -> None:
        self._text.append(text)
        if self._stream:
            self._stream.write(text)

    def _after_thinking(self, text: str) -> str:
        """A server with no reasoning parser leaves a <think> block in the text, where other agents would see it."""
        text, self._opening = self._opening + text, ""
        start = text.lstrip()
        if self._thinking or start.startswith(_THINK):
            _, ended, rest = text.partition(_END_THINK)
            self._thinking = not ended
            self._opening = "" if ended else text[-len(_END_THINK) :]
            return rest.lstrip()
        if _THINK.startswith(start):
            self._opening = start
            return ""
        return start

    def _add_call(self, delta: _Call, *, whole: bool) -> None:
        function = delta.function or _Function()
        call = self._call_at.get(delta.index)
        # Some servers give every call the same index, or none, and tell them apart by id.
        if call is None or whole or (function.name and delta.id and delta.id != call.id):
            call = self._call_at[delta.index] = _OpenCall(delta.id, "", [])
            self._calls.append(call)
        call.name = function.name or call.name
        call.signature = delta.extra_content or call.signature
        arguments = function.arguments or ""
        call.arguments.append(arguments if isinstance(arguments, str) else msgspec.json.encode(arguments).decode())

    def reply(self) -> Reply:
        if self._refused or self._finish == "content_filter":
            raise failures.refused()
        if self._finish in ("length", "model_length"):
            raise failures.truncated()
        if self._finish in (None, "error", "abort", "insufficient_system_resource"):
            raise failures.broken_off()
        if self._opening and not self._thinking:
            self._write(self._opening)
        calls = [ToolCall(storable(call.name), storable("".join(call.arguments))) for call in self._calls]
        of_message = {field: storable("".join(pieces)) for field, pieces in self._reasoning.items()}
        of_calls = [call.signature for call in self._calls]
        reasoning = msgspec.json.encode((of_message, of_calls)).decode() if of_message or any(of_calls) else None
        served_as = {"service_tier": self._service_tier} if self._service_tier else {}
        return Reply(storable("".join(self._text)), calls, _counted(self._usage), served_as, reasoning)


def _counted(usage: _Usage | None) -> Usage | None:
    if usage is None or not usage.prompt_tokens:
        return None
    # Some servers count reasoning in the total alone, and bill it as output.
    output = max(usage.completion_tokens or 0, (usage.total_tokens or 0) - usage.prompt_tokens)
    cached = (usage.prompt_tokens_details or _InputDetails()).cached_tokens or 0
    return Usage(input_tokens=usage.prompt_tokens, output_tokens=output, cache_read_tokens=cached)
