"""The packet that a sender hands to a receiver. These annotations are the one statement of its shape."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from handrail.definitions.agent import OnReject

MAX_PACKET_BYTES = 65_536
"""The most that a packet may take as compact UTF-8 JSON."""
MAX_ITEMS = 1024
"""The most items in any one list of a packet."""

ConfirmedState = Literal["ready", "blocked", "needs-review"]
EvidenceKind = Literal["artifact", "check", "decision"]
Text = Annotated[str, Meta(pattern=r"\S")]
Names = Annotated[tuple[Text, ...], Meta(max_length=MAX_ITEMS)]
_SOME = Meta(min_length=1, max_length=MAX_ITEMS)


class _Part(Struct, frozen=True, rename="camel", forbid_unknown_fields=True, omit_defaults=True, gc=False):
    pass


class Evidence(_Part, frozen=True):
    """A pointer to something that the task has on record."""

    kind: EvidenceKind
    reference: Text


class Authority(_Part, frozen=True):
    """What the receiver may and may not do. It can only narrow what the receiver already holds."""

    allowed_tools: Names
    forbidden_actions: Names


class Recovery(_Part, frozen=True):
    """What happens if the packet is rejected, and where a repair should start."""

    on_reject: OnReject
    resume_from: Text | None


class Packet(_Part, frozen=True):
    """What a receiver needs to take over a task: objective, state, evidence, authority, acceptance and recovery."""

    version: Literal[1]
    task_id: Text
    next_objective: Text
    confirmed_state: ConfirmedState
    evidence: Annotated[tuple[Evidence, ...], _SOME]
    authority: Authority
    acceptance: Annotated[tuple[Text, ...], _SOME]
    recovery: Recovery
    state_version: Text | None = None
    packet_id: Text | None = None

    def to_json(self) -> str:
        """The packet as compact JSON text."""
        return msgspec.json.encode(self).decode()

    def to_dict(self) -> dict[str, Any]:
        """The packet as plain dicts and lists, with its JSON names."""
        return msgspec.json.decode(self.to_json(), type=dict[str, Any])


def packet_schema() -> dict[str, Any]:
    """The JSON Schema of a packet, as published in packet.schema.json."""
    _, parts = msgspec.json.schema_components([Packet])
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **parts.pop("Packet"), "$defs": parts}
