"""Conversations kept elsewhere, in OpenAI's chat or Responses form, read into messages."""

import re
from base64 import b64decode
from collections.abc import Collection, Iterable, Iterator, Mapping
from mimetypes import guess_type
from typing import Any

from msgspec import Struct

from handrail.definitions.shape import json_text
from handrail.engine.ids import call_id
from handrail.errors import HandrailError
from handrail.messages import TURN_SPAN, Media, Message, ToolCall, message_bytes, storable

MAX_MESSAGES = 100_000
MAX_BYTES = 64 * 2**20

_NO_RESULT = "[No result was recorded.]"
_KINDS: dict[type, str] = {str: "text", list: "a list", Mapping: "an object", bool: "true or false"}


class _Call(Struct):
    """Real models reuse ids, so `their_id` only finds the result that follows."""

    their_id: str
    name: str
    arguments: str
    result: tuple[str, tuple[Media, ...]] = (_NO_RESULT, ())
    failed: bool = True


class _Said(Struct):
    role: str
    text: str
    media: tuple[Media, ...] = ()
    calls: list[_Call] = []
    name: str = ""
    is_answered: bool = False


def read_transcript(items: Any, agent: str, known: Collection[str] = ()) -> list[Message]:
    """Instructions and reasoning are left out. Raises INVALID_INPUT, naming the item, if one cannot be read.

    An assistant's message is credited to its `name` if that is a `known` agent, and otherwise to `agent`.
    """
    if isinstance(items, str | bytes | Mapping) or not isinstance(items, Iterable):
        raise HandrailError("INVALID_INPUT", "messages must be a list in OpenAI's chat or Responses form")
    said: list[_Said] = []
    unanswered: dict[str, list[_Call]] = {}
    size = 0
    for index, item in enumerate(items):
        if index >= MAX_MESSAGES:
            raise HandrailError("LIMIT_EXCEEDED", f"an import takes at most {MAX_MESSAGES:,} messages")
        try:
            size += _read_item(item.model_dump() if hasattr(item, "model_dump") else item, said, unanswered)
        except ValueError as error:
            raise HandrailError("INVALID_INPUT", f"messages[{index}]: {error}") from None
        if size > MAX_BYTES:
            raise HandrailError("LIMIT_EXCEEDED", f"an import takes at most {MAX_BYTES:,} bytes")
    messages = list(_numbered(said, agent, known))
    if not messages:
        raise HandrailError("INVALID_INPUT", "there is no user or assistant message to import")
    return messages


def _read_item(item: Any, said: list[_Said], unanswered: dict[str, list[_Call]]) -> int:
    """Returns the bytes that it kept."""
    kind, role = _field(item, "type", str, "") or "message", _field(item, "role", str, "")
    (text, media), calls = _content(None), []
    if kind == "function_call_output" or role == "tool":
        their_id = _field(item, "tool_call_id" if role else "call_id", str)
        if not unanswered.get(their_id):
            raise ValueError("this result answers no call before it")
        answered = unanswered[their_id].pop(0)
        text, media = answered.result = _content(item.get("content" if role else "output"))
        answered.failed = _field(item, "is_error", bool, False)
        said[-1].is_answered = bool(said[-1].calls)
    elif kind == "function_call":
        if not said or said[-1].role != "assistant" or said[-1].is_answered:
            said.append(_Said("assistant", ""))
        calls = [_call(_field(item, "call_id", str), item)]
    elif kind == "message" and role in ("user", "assistant"):
        text, media = _content(item.get("content") or item.get("refusal"))
        if media and role == "assistant":
            raise ValueError("an assistant's message cannot hold an image or a file")
        said.append(_Said(role, text, media, name=_field(item, "name", str, "")))
        listed = _field(item, "tool_calls", list, []) if role == "assistant" else []
        calls = [_call(_field(each, "id", str), _field(each, "function", Mapping)) for each in listed]
    elif kind == "message" and not role:
        raise ValueError('"role" is missing')
    elif kind != "reasoning" and role not in ("system", "developer"):
        raise ValueError(f"{(role if kind == 'message' else kind)!r:.60} is no role or item type that can be imported")
    if calls and not said[-1].calls:
        unanswered.clear()
    for call in calls:
        said[-1].calls.append(call)
        unanswered.setdefault(call.their_id, []).append(call)
    return message_bytes(Message("user", text, calls=tuple(ToolCall(c.name, c.arguments) for c in calls), media=media))


def _field(owner: object, name: str, kind: type, default: Any = None) -> Any:
    """With no default, it must be there."""
    if not isinstance(owner, Mapping):
        raise ValueError(f'expected an object with "{name}", not {type(owner).__name__}')
    value = default if owner.get(name) is None else owner[name]
    if value is None:
        raise ValueError(f'"{name}" is missing')
    if not isinstance(value, kind):
        raise ValueError(f'"{name}" must be {_KINDS[kind]}, not {type(value).__name__}')
    return storable(value) if isinstance(value, str) else value


def _call(their_id: str, function: Mapping[str, Any]) -> _Call:
    name, arguments = _field(function, "name", str), function.get("arguments") or "{}"
    if not name.strip():
        raise ValueError('the "name" of a call is blank')
    try:
        return _Call(their_id, name, storable(arguments) if isinstance(arguments, str) else json_text(arguments))
    except ValueError, RecursionError:
        raise ValueError('"arguments" must be JSON text, or a value that JSON can hold') from None


def _content(content: Any) -> tuple[str, tuple[Media, ...]]:
    if content is None or isinstance(content, str):
        return storable(content or ""), ()
    if not isinstance(content, list):
        raise ValueError(f"content must be text or a list of parts, not {type(content).__name__}")
    texts, media = [], []
    for part in content:
        kind = _field(part, "type", str)
        if kind in ("text", "input_text", "output_text", "refusal"):
            texts.append(_field(part, "refusal" if kind == "refusal" else "text", str))
        elif kind in ("image_url", "input_image", "file", "input_file"):
            media.append(_media(_field(part, "file", Mapping, part)))
        else:
            raise ValueError(f"a part of type {kind!r:.60} cannot be imported")
    return "\n".join(texts), tuple(media)


def _media(part: Mapping[str, Any]) -> Media:
    is_nested = isinstance(part.get("image_url"), Mapping)
    image = _field(part["image_url"], "url", str) if is_nested else _field(part, "image_url", str, "")
    url = image or _field(part, "file_data", str, "") or _field(part, "file_url", str, "")
    name = _field(part, "filename", str, "") or None
    if found := re.match(r"data:([^;,]+)[^,]*;base64,", url[:256]):
        try:
            return Media(found[1], b64decode(url[found.end() :], validate=True), name=name)
        except ValueError:
            raise ValueError("the data of an image or a file is not base64") from None
    if not re.match(r"[a-zA-Z][a-zA-Z0-9+.-]*://", url):
        raise ValueError("give an image or a file as a URL, or as data:TYPE;base64,DATA; a provider's id will not do")
    return Media(guess_type(url)[0] or ("image/jpeg" if image else "application/pdf"), url=url, name=name)


def _numbered(said: list[_Said], first: str, known: Collection[str]) -> Iterator[Message]:
    """Gives each message its turn and position, and each call an id of the journal's own."""
    at = number = 0
    for each in said:
        if not (each.text.strip() or each.media or each.calls):
            continue
        at = (at // TURN_SPAN + 1) * TURN_SPAN + 2 if each.role == "user" or not at else at + 1
        if each.role == "user":
            yield Message("user", each.text, at, media=each.media)
            continue
        calls = tuple(ToolCall(c.name, c.arguments, call_id(n)) for n, c in enumerate(each.calls, number + 1))
        number, agent = number + len(calls), each.name if each.name in known else first
        yield Message("assistant", each.text, at, agent, calls)
        for call, theirs in zip(calls, each.calls, strict=True):
            text, media = theirs.result
            yield Message("tool", text, at, agent, (), call.id, call.name, theirs.failed, media)
