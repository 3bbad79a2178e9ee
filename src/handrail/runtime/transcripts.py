"""Conversations kept elsewhere, in OpenAI's chat or Responses form, read into messages."""

from base64 import b64decode
from collections.abc import Iterable, Iterator, Mapping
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


class _Call(Struct):
    """Real models reuse ids, so `their_id` only finds the result that follows."""

    their_id: object
    name: str
    arguments: str
    result: tuple[str, tuple[Media, ...]] | None = None


class _Said(Struct):
    role: str
    text: str
    media: tuple[Media, ...] = ()
    calls: list[_Call] = []


def read_transcript(items: Any, agent: str) -> list[Message]:
    """Instructions and reasoning are left out. Raises INVALID_INPUT, naming the item, if one cannot be read."""
    if isinstance(items, str | bytes | Mapping) or not isinstance(items, Iterable):
        raise HandrailError("INVALID_INPUT", "messages must be a list in OpenAI's chat or Responses form")
    said: list[_Said] = []
    unanswered: dict[object, list[_Call]] = {}
    for index, item in enumerate(items):
        if index >= MAX_MESSAGES:
            raise HandrailError("LIMIT_EXCEEDED", f"an import takes at most {MAX_MESSAGES:,} messages")
        try:
            _read_item(item.model_dump() if hasattr(item, "model_dump") else item, said, unanswered)
        except (ValueError, HandrailError) as error:
            raise HandrailError("INVALID_INPUT", f"messages[{index}]: {getattr(error, 'message', error)}") from None
        except (KeyError, TypeError, AttributeError, RecursionError) as error:
            fault = f"it has no {error}" if isinstance(error, KeyError) else "a field has the wrong type"
            raise HandrailError("INVALID_INPUT", f"messages[{index}]: {fault}") from None
    messages = list(_numbered(said, agent))
    if not messages:
        raise HandrailError("INVALID_INPUT", "there is no user or assistant message to import")
    if sum(map(message_bytes, messages)) > MAX_BYTES:
        raise HandrailError("LIMIT_EXCEEDED", f"an import takes at most {MAX_BYTES:,} bytes")
    return messages


def _read_item(item: Any, said: list[_Said], unanswered: dict[object, list[_Call]]) -> None:
    if not isinstance(item, Mapping):
        raise ValueError("each message must be an object")
    kind, role = item.get("type") or "message", item.get("role")
    calls = []
    if kind == "function_call_output" or role == "tool":
        their_id, content = (item["tool_call_id"], item.get("content")) if role else (item["call_id"], item["output"])
        if not unanswered.get(their_id):
            raise ValueError("this result answers no call before it")
        unanswered[their_id].pop(0).result = _content(content)
    elif kind == "function_call":
        if not said or said[-1].role != "assistant" or any(call.result for call in said[-1].calls):
            said.append(_Said("assistant", ""))
        calls = [_call(item["call_id"], item)]
    elif kind == "message" and role in ("user", "assistant"):
        said.append(_Said(role, *_content(item.get("content") or item.get("refusal"))))
        calls = [_call(each["id"], each["function"]) for each in item.get("tool_calls") or () if role == "assistant"]
    elif kind != "reasoning" and role not in ("system", "developer"):
        raise ValueError(f"{(role if kind == 'message' else kind)!r:.60} is no role or item type that can be imported")
    if calls and not said[-1].calls:
        unanswered.clear()
    for call in calls:
        said[-1].calls.append(call)
        unanswered.setdefault(call.their_id, []).append(call)


def _call(their_id: object, function: Mapping[str, Any]) -> _Call:
    arguments = function.get("arguments") or "{}"
    text = storable(arguments) if isinstance(arguments, str) else json_text(arguments)
    return _Call(their_id, storable(function["name"]), text)


def _content(content: Any) -> tuple[str, tuple[Media, ...]]:
    if content is None or isinstance(content, str):
        return storable(content or ""), ()
    if not isinstance(content, list):
        raise ValueError("content must be text or a list of parts")
    texts, media = [], []
    for part in content:
        kind = part["type"]
        if kind in ("text", "input_text", "output_text", "refusal"):
            texts.append(storable(part["refusal" if kind == "refusal" else "text"]))
        elif kind in ("image_url", "input_image", "file", "input_file"):
            media.append(_media(part.get("file") or part))
        else:
            raise ValueError(f"a part of type {kind!r:.60} cannot be imported")
    return "\n".join(texts), tuple(media)


def _media(part: Mapping[str, Any]) -> Media:
    image = part.get("image_url")
    url = (image["url"] if isinstance(image, Mapping) else image) or part.get("file_data") or part.get("file_url")
    if not url:
        raise ValueError("a file that only its provider holds cannot be imported; give its data or URL")
    url, name = storable(url), part.get("filename") and storable(part["filename"])
    if url.startswith("data:"):
        header, _, data = url.removeprefix("data:").partition(",")
        return Media(header.partition(";")[0], b64decode(data, validate=True), name=name)
    return Media(guess_type(url)[0] or ("image/jpeg" if image else "application/pdf"), url=url, name=name)


def _numbered(said: list[_Said], agent: str) -> Iterator[Message]:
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
        number += len(calls)
        yield Message("assistant", each.text, at, agent, calls)
        for call, theirs in zip(calls, each.calls, strict=True):
            text, media = theirs.result or (_NO_RESULT, ())
            yield Message("tool", text, at, agent, (), call.id, call.name, theirs.result is None, media)
