"""Evidence is looked up in the journal, within the sender's view. Nobody's retelling of it counts."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from msgspec import DecodeError, json

from handrail.contracts.packet import Evidence, Packet
from handrail.contracts.verdict import Standing
from handrail.definitions.contract import Check
from handrail.engine.execution import Execution, Objection
from handrail.engine.waits import shown_arguments
from handrail.journal.thread import Thread
from handrail.journal.values import Sighting
from handrail.messages import TURN_SPAN


class EvidenceBook:
    """A reference is a name, or `name@pin` with a call's id or an artifact's version."""

    def __init__(self, thread: Thread, sender: str) -> None:
        self._facts = thread.facts
        self._view = thread.conversation.views[sender]
        self._found: dict[Evidence, dict[str, Any]] = {}

    def standing(self, item: Evidence) -> Standing:
        if item in self._found:
            return "current"
        if item.kind == "artifact":
            return self._artifact(item)
        name, _, pin = item.reference.partition("@")
        sighting = (self._facts.checks if item.kind == "check" else self._facts.decisions).get(name)
        if sighting is None:
            return "missing"
        if pin not in ("", sighting.call) or sighting.after < self._facts.floor * TURN_SPAN:
            return "stale"
        record = None if sighting.failed else self._recorded(sighting, item.kind)
        if record is None:
            return "missing"
        self._found[item] = record
        return "current"

    def shown(self, item: Evidence) -> dict[str, Any]:
        """The item with its recorded value. One that was never looked up is only the sender's claim."""
        return {"kind": item.kind, "reference": item.reference, **self._found.get(item, {"senderClaim": True})}

    async def unmet(self, x: Execution, required: Sequence[Check], packet: Packet) -> list[str]:
        cited = {item.reference.partition("@")[0]: item for item in packet.evidence if item.kind == "check"}
        problems = []
        for check in required:
            name = check.name
            record = self._found.get(cited[name]) if name in cited else None
            if record is None:
                fix = f'call {name} and cite it as {{"kind": "check", "reference": "{name}"}}'
            elif check.after_last_write and self._facts.checks[name].writes != self._facts.writes:
                fix = f"something was written after {name} ran; call it again"
            elif check.passes and not await _passes(x, check, record["value"]):
                fix = f'the result of {name} does not pass; mend that and call it again, or hand off as "blocked"'
            else:
                continue
            problems.append(f"$.evidence: {fix}")
        return problems

    def _artifact(self, item: Evidence) -> Standing:
        versions = self._facts.artifact_versions
        name, _, pin = (item.reference, "", "") if item.reference in versions else item.reference.rpartition("@")
        version = versions.get(name)
        if version is None or (pin and pin not in map(str, range(1, version + 1))):
            return "missing"
        if name not in self._facts.artifacts or pin not in ("", str(version)):
            return "stale"
        self._found[item] = {"version": version, "value": json.decode(self._facts.artifacts[name])}
        return "current"

    def _recorded(self, sighting: Sighting, kind: str) -> dict[str, Any] | None:
        arguments = None
        for message in self._view.since(sighting.after):
            for call in message.calls:
                arguments = shown_arguments(call.arguments) if call.id == sighting.call else arguments
            if message.call_id == sighting.call:
                value: Any = {"approvedBy": sighting.by} if kind == "decision" else message.content
                if sighting.is_json:
                    with suppress(DecodeError):  # Redaction may have left it no longer JSON.
                        value = json.decode(message.content)
                return {"call": sighting.call, "arguments": arguments, "value": value}
        return None


async def _passes(x: Execution, check: Check, value: Any) -> bool:
    assert check.passes is not None
    try:
        return bool(await x.call(f"`passes` of {check.name}", check.passes, json.decode(json.encode(value))))
    except Objection:
        return False
