"""Evidence is looked up in the journal, within the sender's view. Nobody's retelling of it counts."""

from collections.abc import Iterable, Sequence
from typing import Any

from msgspec import DecodeError, json

from handrail.contracts.packet import Evidence
from handrail.contracts.verdict import Freshness
from handrail.definitions.contract import Check
from handrail.engine.execution import Execution, Objection
from handrail.history.redaction import redacted
from handrail.journal.values import Sighting
from handrail.messages import TURN_SPAN, Message, shown_arguments

Record = dict[str, Any]


class EvidenceBook:
    """What the holder can cite. A reference is a name, or `name@pin` with a call's id or an artifact's version."""

    __slots__ = ("_facts", "_found", "_view", "_x")

    def __init__(self, x: Execution) -> None:
        self._x = x
        thread = x.thread
        self._facts = thread.facts
        self._view = thread.conversation.views[thread.facts.stack[-1].standing.agent]
        self._found: dict[Evidence, Record] = {}

    def freshness(self, item: Evidence) -> Freshness:
        if item in self._found:
            return "current"
        if item.kind == "artifact":
            return self._artifact(item)
        name, _, pin = item.reference.partition("@")
        sighting = (self._facts.checks if item.kind == "check" else self._facts.decisions).get(name)
        if sighting is None:
            return "missing"
        if pin and pin != sighting.call:
            was_made = any(each.call_id == pin and each.tool == name for each in self._view.transcript)
            return "stale" if was_made else "missing"
        record = None if sighting.failed else self._recorded(sighting, item.kind)
        if record is None:
            return "stale" if sighting.after < self._facts.floor * TURN_SPAN else "missing"
        self._found[item] = record
        return "current"

    def shown(self, item: Evidence) -> Record:
        """The item with its recorded value. One that was never looked up is only the sender's claim."""
        return {"kind": item.kind, "reference": item.reference, **self._found.get(item, {"senderClaim": True})}

    def checks(self) -> list[str]:
        """The tools whose latest call could be cited now."""
        return [name for name in self._facts.checks if self.freshness(Evidence("check", name)) == "current"]

    async def unmet(self, required: Sequence[Check], cited: Iterable[Evidence], claimed: bool) -> list[str]:
        """What keeps the cited evidence from meeting a contract's `require`. Stale evidence is reported as that."""
        by_name = {item.reference.partition("@")[0]: item for item in cited if item.kind == "check"}
        problems = []
        for check in required:
            name = check.name
            item = by_name.get(name)
            if claimed:
                fix = f"this edge requires a call of {name} on this thread, and another service's claim is not one"
            elif item and self.freshness(item) == "stale":
                continue
            elif item is None or item not in self._found:
                action = "cite it" if name in self.checks() else "call it, then cite it"
                fix = f'{name} is required; {action} as {{"kind": "check", "reference": "{name}"}}'
            elif check.after_last_write and self._facts.checks[name].writes != self._facts.writes:
                fix = f"something was written after {name} ran; call it again"
            elif check.passes and not await self._passes(check, self._found[item]["value"]):
                fix = f'the result of {name} does not pass; mend that and call it again, or hand off as "blocked"'
            else:
                continue
            problems.append(f"$.evidence: {fix}")
        return problems

    async def _passes(self, check: Check, value: Any) -> bool:
        assert check.passes is not None
        try:
            # It gets a copy, so that it cannot change what the receiver is shown.
            return bool(await self._x.call(f"`passes` of {check.name}", check.passes, json.decode(json.encode(value))))
        except Objection:
            return False

    def _artifact(self, item: Evidence) -> Freshness:
        versions = self._facts.artifact_versions
        name, _, pin = (item.reference, "", "") if item.reference in versions else item.reference.rpartition("@")
        version = versions.get(name)
        if version is None or (pin and pin not in map(str, range(version, 0, -1))):
            return "missing"
        if name not in self._facts.artifacts or pin not in ("", str(version)):
            return "stale"
        self._found[item] = {"version": version, "value": json.decode(self._facts.artifacts[name])}
        return "current"

    def _recorded(self, sighting: Sighting, kind: str) -> Record | None:
        arguments = None
        for message in self._exchange(sighting):
            for call in message.calls:
                if call.id == sighting.call:
                    arguments = shown_arguments(call.arguments)
            if message.call_id == sighting.call:
                value = {"approvedBy": sighting.by} if kind == "decision" else _result(message, sighting)
                return {"call": sighting.call, "arguments": arguments, "value": value}
        return self._received(sighting, kind)

    def _exchange(self, sighting: Sighting) -> Iterable[Message]:
        """Messages among which a call and its result are, if the sender can see them."""
        run = self._x.run
        if sighting.call in run.calls:  # A tool of the same response is asking for the transfer.
            return [redacted(each, self._view.redactions) for each in run.exchange(run.holder, {})]
        return self._view.rest_of_turn(sighting.after + 1)

    def _received(self, sighting: Sighting, kind: str) -> Record | None:
        """The sender may pass on the evidence that its own packet showed it."""
        frame = self._facts.stack[-1]
        # After a hand-back the brief may be an input, which anyone could have written to look like a packet.
        if frame.packet is None or frame.brief is None or frame.standing.returned_from:
            return None
        try:
            for item in json.decode(redacted(frame.brief, self._view.redactions).content)["evidence"]:
                if item["kind"] == kind and item.get("call") == sighting.call:
                    return {name: item[name] for name in ("call", "arguments", "value")}
        except DecodeError, LookupError, TypeError:  # A guard or a redaction has left it no packet.
            pass
        return None


def _result(message: Message, sighting: Sighting) -> Any:
    try:
        return json.decode(message.content) if sighting.is_json else message.content
    except DecodeError:  # Redaction may have left it no longer JSON.
        return message.content
