"""A message from another service becomes a turn. A packet in it goes to the gate, which alone judges it."""

from fnmatch import fnmatchcase
from typing import Any

from a2a import types as a2a
from a2a.utils.errors import ContentTypeNotSupportedError, InvalidParamsError
from google.protobuf.json_format import MessageToDict
from msgspec import DecodeError, json

from handrail.definitions.graph import Edge, Node
from handrail.errors import HandrailError
from handrail.host.access import Access
from handrail.integrations.a2a import wire
from handrail.messages import Media
from handrail.runtime.handle import Handle
from handrail.runtime.runtime import Runtime

INPUT_MODES = ("text/*", wire.JSON, wire.PACKET, "image/*", "audio/*", "application/pdf")


def contract_edges(entry: Node) -> dict[str, Edge]:
    """The ways by which a packet may enter."""
    return {name: edge for name, edge in entry.edges.items() if edge.handoff.contract}


async def begin(runtime: Runtime, access: Access, entry: Node, message: a2a.Message, thread: str | None) -> Handle[Any]:
    """The message's id is the turn's key, so a repeat gets the same run."""
    for part in message.parts:
        _check_part(part)
    packets = [part for part in message.parts if wire.media_type(part.media_type) == wire.PACKET]
    parts = [part for part in message.parts if wire.media_type(part.media_type) != wire.PACKET]
    key, terms = f"a2a {message.message_id}", MessageToDict(message.metadata).get(wire.EXTENSION)
    if not packets:
        if terms is not None:
            await _check_handed_over(runtime, access, entry, thread)
        return await access.start(None, _input(parts), thread=thread, default=entry.name, key=key)
    if len(packets) > 1:
        raise InvalidParamsError("a message carries one packet at most")
    target = _target(entry, terms.get("target") if isinstance(terms, dict) else None)
    typed = next(filter(wire.is_json, parts), None) if target.input else None
    return await access.receive(
        entry.name,
        target.name,
        _input([part for part in parts if part is not typed] or [a2a.Part(text="Take over this task.")]),
        packet=wire.text_of(packets),
        target_input=None if typed is None else _value(typed),
        thread=thread,
        key=key,
    )


def _check_part(part: a2a.Part) -> None:
    kind = part.WhichOneof("content")
    if kind is None:
        raise InvalidParamsError("each part needs text, data or raw bytes")
    if kind == "url":
        raise ContentTypeNotSupportedError("no address in a message is fetched; send the file's bytes")
    media_type = wire.media_type(part.media_type)
    if (media_type or kind == "raw") and not any(fnmatchcase(media_type, mode) for mode in INPUT_MODES):
        raise ContentTypeNotSupportedError(f"a part's media type must be one of {', '.join(INPUT_MODES)}")


def _target(entry: Node, named: Any) -> Node:
    edges = contract_edges(entry)
    for name, edge in edges.items():
        if name == named or (named is None and len(edges) == 1):
            return edge.target
    choices = f"name one of {', '.join(edges)} as its target" if edges else "it has no edge with a contract"
    raise InvalidParamsError(f"a packet cannot enter {entry.name} that way: {choices}")


async def _check_handed_over(runtime: Runtime, access: Access, entry: Node, thread: str | None) -> None:
    """A message that follows a packet must not reach the entry agent, which the packet does not bind, in its stead."""
    if thread is not None:
        who = access.caller.principal
        info = await runtime.thread(thread, principal=who)
        if info.holder != entry.name or info.moved_to:
            return
        decisions = await runtime.audit(thread, principal=who)
        if any(each.target == entry.name and each.verdict == "accepted" for each in decisions):
            return
    raise HandrailError("HANDOFF_REJECTED", "this message follows a packet that was not accepted; hand off again")


def _input(parts: list[a2a.Part]) -> Any:
    if len(parts) == 1 and wire.is_json(parts[0]):
        return _value(parts[0])
    files = (part for part in parts if part.HasField("raw"))
    media = [Media(wire.media_type(part.media_type), part.raw, name=part.filename or None) for part in files]
    text = wire.text_of(part for part in parts if not part.HasField("raw"))
    return [text, *media] if media else text


def _value(part: a2a.Part) -> Any:
    try:
        return json.decode(wire.text_of([part]))
    except DecodeError, RecursionError:
        raise InvalidParamsError(f"a part of type {wire.JSON} does not hold JSON") from None
