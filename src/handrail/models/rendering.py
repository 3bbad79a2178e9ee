"""Turns a request into a prompt that every provider accepts, and a reply back into Handrail's terms.

A message's rendering depends only on the messages before it. So a longer history renders to a longer prompt with
the same beginning, which is what providers' prompt caches need.
"""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache
from hashlib import sha256
from typing import Any

import msgspec
from msgspec.structs import replace

from handrail.definitions.model import ModelRequest, ToolSpec
from handrail.messages import Media, Message, ToolCall

# A typed answer is asked for as a tool call: the one form that every provider allows beside other tools.
ANSWER_TOOL = "give_final_answer"
_ANSWER_DESCRIPTION = "Give your final answer. Call this alone, once you need no other tool."

_PLAIN_NAME = re.compile(r"[a-zA-Z][a-zA-Z0-9_]{0,63}")
_MAPPED_NAME = re.compile(r".*_x[0-9a-f]{8}")
_IMAGE_TYPES = frozenset({"image/png", "image/jpeg", "image/gif", "image/webp"})

# Said in place of a message that some provider's rules of order demand.
_GO_ON = Message("user", "Continue.")
_UNDERSTOOD = Message("assistant", "Understood.")

_decode_object = msgspec.json.Decoder(dict[str, Any]).decode


@lru_cache(maxsize=4096)
def wire_name(name: str) -> str:
    """A tool's name for providers. It depends on no other name, so it never changes within a conversation."""
    if _PLAIN_NAME.fullmatch(name) and not _MAPPED_NAME.fullmatch(name) and name != ANSWER_TOOL:
        return name
    stem = re.sub(r"[^a-zA-Z0-9_]", "_", name[:54]).lstrip("_0123456789") or "tool"
    return f"{stem}_x{sha256(name.encode(errors='replace')).hexdigest()[:8]}"


def is_image_or_pdf(media: Media) -> bool:
    return media.media_type in _IMAGE_TYPES or media.media_type == "application/pdf"


class Prompt:
    """A request as providers may be sent it. `replays` holds reasoning to send back, by index in `messages`."""

    def __init__(self, request: ModelRequest, model: str, takes: Callable[[Media], bool]) -> None:
        self._request = request
        self._model = model
        self._output = None if request.require_tool and request.tools else request.output
        self.instructions = _unless_blank(request.instructions, "")
        self.tools = [ToolSpec(wire_name(tool.name), tool.description, tool.parameters) for tool in request.tools]
        if self._output is not None:
            self.tools.append(ToolSpec(ANSWER_TOOL, _ANSWER_DESCRIPTION, _answer_schema(self._output)))
        self.require_tool = bool(self.tools) and (request.require_tool or self._output is not None)
        self.messages = _in_legal_order(_with_legal_content(request.messages, takes))
        self.replays: dict[int, str] = {}
        self._digest = self._admit_replays() if request.continuations else None

    def seal(self, reasoning: str) -> str:
        """A continuation that is replayed only after exactly this prompt, since providers sign no other."""
        return f"{self._digest or self._admit_replays()}:{reasoning}"

    def read(self, text: str, calls: Sequence[ToolCall]) -> tuple[str, tuple[ToolCall, ...]]:
        """A reply's text and calls. A typed answer beside other calls was given before their results, and is void."""
        others = [call for call in calls if call.name != ANSWER_TOOL or self._output is None]
        if calls and not others and self._output is not None:
            return _answer_text(self._output, calls[0].arguments), ()
        return text, tuple(ToolCall(self._own_name(call.name), call.arguments.strip() or "{}") for call in others)

    def _own_name(self, name: str) -> str:
        if not _MAPPED_NAME.fullmatch(name):
            return name
        known = [tool.name for tool in self._request.tools]
        known += [call.name for message in self._request.messages for call in message.calls]
        return next((own for own in known if wire_name(own) == name), name)

    def _admit_replays(self) -> str:
        """Keeps each continuation whose prompt is unchanged, and returns the digest of the whole prompt."""
        digest = sha256(msgspec.json.encode((self._model, self.instructions, self.tools), enc_hook=dict))
        for index, message in enumerate(self.messages):
            if message.calls and (continuation := self._request.continuations.get(message.at)):
                sealed_after, _, reasoning = continuation.partition(":")
                if sealed_after == digest.hexdigest():
                    self.replays[index] = reasoning
            sent = (message.role, message.content, message.calls, message.media, self.replays.get(index))
            digest.update(msgspec.json.encode(sent))
        return digest.hexdigest()


def with_fewer_files(request: ModelRequest, takes: Callable[[Media], bool]) -> ModelRequest | None:
    """The request without its earlier turns' links or, if it has none, their files. None if it has neither.

    A link that has expired, or a file that the provider cannot open, would otherwise fail every later turn.
    """
    now = max((message.turn for message in request.messages), default=0)
    earlier = [item for message in request.messages if message.turn < now for item in message.media if takes(item)]
    suspects = [item for item in earlier if item.url] or earlier

    def without_them(message: Message) -> Message:
        gone = [item for item in message.media if message.turn < now and item in suspects]
        notes = [f"[Attached file {_label(item)} was left out: it could not be sent again.]" for item in gone]
        kept = tuple(item for item in message.media if item not in gone)
        return replace(message, content="\n\n".join([message.content, *notes]), media=kept) if gone else message

    return replace(request, messages=list(map(without_them, request.messages))) if suspects else None


def _label(item: Media) -> str:
    return f"{item.name or item.url or 'unnamed'} ({item.media_type})"


def _is_plain_object(schema: Mapping[str, Any]) -> bool:
    return "properties" in schema and schema.keys().isdisjoint(("anyOf", "oneOf", "allOf", "$ref"))


def _answer_schema(output: Mapping[str, Any]) -> Mapping[str, Any]:
    if _is_plain_object(output):
        return output
    value = dict(output)
    definitions = {"$defs": value.pop("$defs")} if "$defs" in value else {}
    return {"type": "object", "properties": {"value": value}, "required": ["value"], **definitions}


class _Wrapped(msgspec.Struct):
    value: msgspec.Raw


def _answer_text(output: Mapping[str, Any], arguments: str) -> str:
    if _is_plain_object(output):
        return arguments
    try:
        return bytes(msgspec.json.decode(arguments, type=_Wrapped).value).decode()
    except ValueError, RecursionError:
        return arguments  # The engine validates it, and tells the model what is wrong.


def _unless_blank(text: str, otherwise: str) -> str:
    return text if text and not text.isspace() else otherwise


def _legal_call(call: ToolCall) -> ToolCall:
    arguments = call.arguments
    try:
        _decode_object(arguments)
    except ValueError, RecursionError:
        arguments = msgspec.json.encode({"malformed_arguments": arguments}).decode()
    return ToolCall(wire_name(call.name), arguments, call.id)


def _legal_user_message(text: str, media: Sequence[Media], takes: Callable[[Media], bool]) -> Message:
    """A file that the provider would refuse is described instead, or it would fail every later turn too."""
    texts = [text] if _unless_blank(text, "") else []
    for item in media:
        if takes(item):
            continue
        label = _label(item)
        if item.data is not None and (item.media_type.startswith("text/") or item.media_type == "application/json"):
            texts.append(f"Attached file {label}:\n{item.data.decode('utf-8-sig', 'replace')}")
        else:
            texts.append(f"[Attached file {label} was left out: this model cannot read it.]")
    taken = tuple(filter(takes, media))
    return Message("user", "\n\n".join(texts) or ("(attached)" if taken else "(empty message)"), media=taken)


def _with_legal_content(messages: Sequence[Message], takes: Callable[[Media], bool]) -> Iterator[Message]:
    """No blank text, no malformed call, and media only in user messages."""
    unanswered: dict[str | None, str] = {}
    returned: list[Media] = []
    for message in messages:
        text = _unless_blank(message.content, "")
        if message.role == "user":
            yield message if text and not message.media else _legal_user_message(text, message.media, takes)
        elif message.role == "tool":
            yield replace(message, content=text or "(no output)", tool=unanswered.pop(message.call_id), media=())
            returned += message.media
            if returned and not unanswered:
                yield _legal_user_message("The tool results above came with these files.", returned, takes)
                returned = []
        elif message.calls:
            calls = tuple(map(_legal_call, message.calls))
            unanswered = {call.id: call.name for call in calls}
            yield replace(message, content=text, calls=calls)
        elif text:
            yield message


def _in_legal_order(messages: Iterator[Message]) -> list[Message]:
    """The assistant speaks neither first, last nor twice in a row, and the user never straight after a tool."""
    ordered: list[Message] = []
    previous = "assistant"
    for message in messages:
        if message.role == "assistant" == previous:
            ordered.append(_GO_ON)
        elif message.role == "user" and previous == "tool":
            ordered.append(_UNDERSTOOD)
        ordered.append(message)
        previous = message.role
    if previous == "assistant":
        ordered.append(_GO_ON)
    return ordered
