"""Working copies of a thread's state and artifacts, and the changes that callbacks have made to them."""

from collections.abc import Mapping
from typing import Any

from msgspec import Raw, json

from handrail.contracts.packet import Packet
from handrail.definitions.shape import json_text
from handrail.engine.writer import Writer
from handrail.errors import Code, HandrailError
from handrail.journal import entries as e
from handrail.messages import storable


class Workspace:
    """Tools that run side by side share the copies, so that none overwrites another's change.

    `users` counts the callbacks and tools that may be holding them.
    """

    __slots__ = ("_artifacts", "_state", "users", "writer")

    def __init__(self, writer: Writer) -> None:
        self.writer = writer
        self.users = 0
        self._state: dict[str, Any] | None = None
        self._artifacts: dict[str, Any] | None = None

    @property
    def state(self) -> dict[str, Any]:
        if self._state is None:
            self._state = decoded(self.writer.thread.facts.state)
        return self._state

    @property
    def artifacts(self) -> dict[str, Any]:
        if self._artifacts is None:
            self._artifacts = decoded(self.writer.thread.facts.artifacts)
        return self._artifacts

    @property
    def packet(self) -> Packet | None:
        thread = self.writer.thread
        if thread.run and thread.run.arrival:
            return thread.run.arrival.packet
        return thread.facts.stack[-1].packet if thread.facts.stack else None

    @property
    def is_touched(self) -> bool:
        return self._state is not None or self._artifacts is not None

    def discard(self) -> None:
        if not self.users:
            self._state = self._artifacts = None

    def changes(self, max_bytes: int) -> e.Changed | None:
        facts, state, artifacts = self.writer.thread.facts, self._state, self._artifacts
        self.discard()
        changed = e.Changed(
            *_difference(facts.state, state, "ctx.state", max_bytes),
            *_difference(facts.artifacts, artifacts, "ctx.artifacts", max_bytes),
        )
        return changed if changed != _NO_CHANGE else None


_NO_CHANGE = e.Changed()


def decoded(values: Mapping[str, Raw]) -> dict[str, Any]:
    return {key: json.decode(value) for key, value in values.items()}


def encoded(values: Mapping[str, Any], name: str, max_bytes: int, code: Code) -> dict[str, Raw]:
    try:
        found = {storable(key): Raw(json_text(value).encode()) for key, value in list(values.items())}
    except ValueError, AttributeError, RecursionError:
        raise HandrailError(code, f"{name} must be a dict with text keys and values that JSON can hold") from None
    if (size := sum(len(key) + len(value) for key, value in found.items())) > max_bytes:
        raise HandrailError("LIMIT_EXCEEDED", f"{name} takes {size:,} bytes, more than max_state_bytes={max_bytes:,}")
    return found


def _difference(
    stored: dict[str, Raw], working: dict[str, Any] | None, name: str, max_bytes: int
) -> tuple[dict[str, Raw] | None, tuple[str, ...]]:
    if working is None:
        return None, ()
    now = encoded(working, name, max_bytes, "INVALID_OUTPUT")
    changed = {key: value for key, value in now.items() if stored.get(key) != value}
    return changed or None, tuple(key for key in stored if key not in now)
