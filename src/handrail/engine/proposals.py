"""Every way of asking for a transfer, read into the one form that the gate judges."""

from json import detect_encoding
from typing import Any

from msgspec import DecodeError, json

from handrail.contracts.packet import Packet
from handrail.definitions.agent import Transfer, agent_name
from handrail.definitions.graph import HANDOFF_TOOL, Node
from handrail.definitions.shape import Misfit, json_text
from handrail.journal.run import Call
from handrail.journal.values import Proposal
from handrail.messages import storable


def proposal_of(transfer: Transfer) -> Proposal:
    """Raises ValueError if its input is not JSON. A packet that is not is the gate's to reject."""
    target = storable(str(agent_name(transfer.to)))
    return Proposal(target, None if transfer.input is None else json_text(transfer.input), packet_text(transfer.packet))


def packet_text(packet: Any) -> str | None:
    if packet is None or isinstance(packet, str):
        return packet and storable(packet)
    try:
        if isinstance(packet, bytes):
            return packet.decode(detect_encoding(packet))
        return packet.to_json() if isinstance(packet, Packet) else json_text(packet)
    except ValueError, TypeError, RecursionError:
        return ""


def read_call(node: Node, call: Call) -> Proposal:
    """What a model's handoff call asks for. Its target is "" if it names none."""
    if call.proposal:
        return call.proposal
    name, arguments = call.call.name, call.call.arguments
    if name == HANDOFF_TOOL:
        fields = _fields(arguments) or {}
        target = fields.pop("agent", "")
        target = target if isinstance(target, str) else ""
        arguments = json_text(fields) if fields else "{}"
    else:
        target = name.partition(".")[2]
    edge = node.edges.get(target)
    if edge and edge.handoff.contract:
        return Proposal(target, _wrapped(arguments) if edge.target.input else None, fields=arguments)
    if edge and edge.target.input:
        return Proposal(target, arguments if edge.target.input.is_record else _wrapped(arguments))
    return Proposal(target)


def read_input(node: Node, arguments: str) -> tuple[Any, str]:
    """A child's input from the arguments of its call: the value, and the text that it is shown."""
    given = arguments if node.input and node.input.is_record else _wrapped(arguments)
    value, text = check_input(node, given)
    if not text:
        raise Misfit(["input: Field required"])
    return value, text


def check_input(node: Node, given: str | None) -> tuple[Any, str | None]:
    """An agent's input from JSON: the value, and the text that it is shown. Raises `Misfit`."""
    if node.input is None:
        value = None if given is None else json.decode(given)
        return value, value if isinstance(value, str) else given
    if given is None and not node.input.is_record:
        raise Misfit(["input: Field required"])
    value = node.input.parse(given or "{}")
    return value, json_text(value)


def _fields(arguments: str) -> dict[str, Any] | None:
    try:
        return json.decode(arguments, type=dict[str, Any])
    except DecodeError, RecursionError:
        return None


def _wrapped(arguments: str) -> str | None:
    fields = _fields(arguments) or {}
    return json_text(fields["input"]) if "input" in fields else None
