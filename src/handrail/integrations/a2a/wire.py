"""What both sides agree on: how values become a message's parts, and the extension that carries a packet."""

from collections.abc import Iterable
from typing import Any

from a2a.types import Part, TaskState
from google.protobuf.json_format import MessageToDict, ParseDict
from google.protobuf.struct_pb2 import Value
from msgspec import json

from handrail.messages import Media

# An agent whose card lists this judges packets, and starts nothing for a message id that it has seen.
EXTENSION = "urn:handrail:handoff:1"
PACKET = "application/vnd.handrail.packet+json"
JSON = "application/json"

UNDER_WAY = (TaskState.TASK_STATE_SUBMITTED, TaskState.TASK_STATE_WORKING)

# Protobuf nests three messages for each level of JSON, and refuses more than a hundred.
_MAX_DATA_DEPTH = 24


def json_part(value: Any) -> Part:
    """Data, unless protobuf could not carry it exactly; then the same JSON as text."""
    if _fits_protobuf(value, _MAX_DATA_DEPTH):
        return Part(data=ParseDict(value, Value()), media_type=JSON)
    return Part(text=json.encode(value).decode(), media_type=JSON)


def _fits_protobuf(value: Any, depth: int) -> bool:
    if isinstance(value, dict | list):
        items = value.values() if isinstance(value, dict) else value
        return depth > 0 and all(_fits_protobuf(item, depth - 1) for item in items)
    return not isinstance(value, int) or abs(value) <= 2**53


def media_part(media: Media) -> Part:
    return Part(raw=media.data, url=media.url, media_type=media.media_type, filename=media.name)


def media_type(written: str) -> str:
    """The type alone: neither its case nor its parameters make it another."""
    return written.partition(";")[0].strip().lower()


def is_json(part: Part) -> bool:
    return part.HasField("data") or (part.HasField("text") and media_type(part.media_type) in (JSON, PACKET))


def text_of(parts: Iterable[Part]) -> str:
    """Data is given as JSON, and a file by its address or its name."""
    return "\n\n".join(filter(None, map(_text, parts)))


def _text(part: Part) -> str:
    if part.HasField("data"):
        return json.encode(_with_integers(MessageToDict(part.data))).decode()
    return f"[A file was left out: {part.filename or part.media_type}]" if part.raw else part.text or part.url


def _with_integers(value: Any) -> Any:
    """Protobuf has only doubles, and a packet's version 1.0 would not be 1."""
    if isinstance(value, dict):
        return {key: _with_integers(value[key]) for key in sorted(value)}
    if isinstance(value, list):
        return [_with_integers(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value
