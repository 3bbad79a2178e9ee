"""What crosses an edge, as steps that a journal records and that give the same messages whenever they run."""

from bisect import bisect_left, bisect_right, insort
from collections.abc import Sequence
from itertools import groupby
from operator import attrgetter

from msgspec import Struct
from msgspec.structs import replace

from handrail.definitions.filters import LastTurns, Redact, WithoutTools
from handrail.history.exchange import Exchange, map_text
from handrail.history.redaction import Memo, Redactions, all_redacted, redacted
from handrail.history.reference import as_reference, from_turn, without_calls
from handrail.messages import TURN_SPAN, Message, ToolCall, storable

position = attrgetter("at")


class Selected(Struct, frozen=True, omit_defaults=True, tag_field="filter", tag="selected"):
    """What a filter function returned: the ranges of positions that it kept, and what it wrote itself."""

    kept: tuple[tuple[int, int], ...] = ()
    written: tuple[Message, ...] = ()


Step = LastTurns | WithoutTools | Redact | Selected
NOTHING = (LastTurns(0),)


class Crossing(Struct, frozen=True, omit_defaults=True):
    """`replaced` holds what the target's guards put in place of the user's messages, by position, and
    `emptied_call` is the handoff call whose input they replaced."""

    steps: tuple[Step, ...] = ()
    reference: bool = False
    media: bool = False
    replaced: dict[int, str] | None = None
    emptied_call: str | None = None

    @property
    def redactions(self) -> Redactions:
        return tuple([step for step in self.steps if isinstance(step, Redact)]) if self.steps else ()

    @property
    def changes_nothing(self) -> bool:
        return self.media and not (self.steps or self.reference or self.replaced or self.emptied_call)

    def earliest(self, turn: int, latest: int) -> int:
        """No message before this position can cross, so none need be looked at."""
        if not self.steps or not isinstance(self.steps[0], LastTurns):
            return 0
        first = (turn - self.steps[0].count + 1) * TURN_SPAN
        return min(first, latest) if latest else first

    def apply(
        self, messages: list[Message], start: int, turn: int, latest: int, memo: Memo | None = None
    ) -> list[Message]:
        """What crosses of a view's messages from `start` on. The user's message at `latest` always does."""
        if self.steps == NOTHING:
            said = _find_said(messages, latest)
            messages = [said] if said else []
        elif self.steps:
            messages = self._filtered(messages, start, turn, latest, {} if memo is None else memo)
        if self.replaced or self.emptied_call:
            messages = [self._as_guarded(message) for message in messages]
        if not self.media:
            messages = [_without_media(message) if message.media else message for message in messages]
        if not self.reference:
            return messages
        said = _find_said(messages, latest)
        rest = [message for message in messages if message is not said]
        reference = as_reference(rest, latest - 1 if said else rest[-1].at) if rest else None
        return [message for message in (reference, said) if message]

    def _filtered(self, messages: list[Message], start: int, turn: int, latest: int, memo: Memo) -> list[Message]:
        said = _find_said(messages, latest)
        for step in self.steps:
            messages = _apply_step(step, messages, start, turn, memo)
            said = _find_said(messages, latest) or said  # What one filter took out of it, the next cannot put back.
        if said and not _find_said(messages, latest):
            messages = list(messages)
            insort(messages, redacted(said, self.redactions), key=position)
        return messages

    def _as_guarded(self, message: Message) -> Message:
        if self.replaced and message.at in self.replaced and _is_said(message):
            return replace(message, content=self.replaced[message.at])
        return without_arguments(message, self.emptied_call)


def _apply_step(step: Step, messages: list[Message], start: int, turn: int, memo: Memo) -> list[Message]:
    match step:
        case LastTurns(count):
            first = turn - count + 1
            return from_turn(messages[bisect_right(messages, first * TURN_SPAN - 1, key=position) :], first)
        case WithoutTools(keep_current):
            split = bisect_right(messages, turn * TURN_SPAN - 1, key=position) if keep_current else len(messages)
            spoken = (each for each in messages[:split] if each.role != "tool" and (each.content or each.media))
            earlier = [replace(each, calls=()) if each.calls else each for each in spoken]
            kept = (without_calls(each) if each.kind == "reference" else each for each in earlier + messages[split:])
            return [each for each in kept if each]
        case Redact():
            return all_redacted(messages, step, memo)
        case Selected(kept, written):
            chosen = [
                message
                for first, last in kept
                for message in messages[
                    bisect_right(messages, first - 1, key=position) : bisect_right(messages, last, key=position)
                ]
            ]
            return sorted((*chosen, *(each for each in written if each.at >= start)), key=position)


def selection(given: Sequence[Message], returned: object, redactions: Redactions, now: int) -> Selected:
    """Records a filter function's outcome without storing again what it kept. Raises ValueError on rubbish."""
    if not isinstance(returned, list | tuple) or not all(isinstance(e, Exchange) and e.is_whole() for e in returned):
        raise ValueError("a history filter must return a list of whole exchanges")
    before = {at: list(group) for at, group in groupby(given, position)}
    after: dict[int, list[Message]] = {}
    at = given[0].at if given else now
    for exchange in returned:
        at = exchange.messages[0].at if exchange.messages[0].at in before else at
        after.setdefault(at, []).extend(each if each.at == at else replace(each, at=at) for each in exchange.messages)
    ids = [call.id for group in after.values() for message in group for call in message.calls]
    if len(set(ids)) < len(ids):
        raise ValueError("a history filter returned one call twice")
    runs = [list(group) for same, group in groupby(before, lambda at: before[at] == after.get(at)) if same]
    written = (message for at in sorted(after) if after[at] != before.get(at) for message in after[at])
    return Selected(
        tuple((run[0], run[-1]) for run in runs),
        tuple(redacted(map_text(message, storable), redactions) for message in written),
    )


def without_arguments(message: Message, call_id: str | None) -> Message:
    if not any(call.id == call_id for call in message.calls):
        return message
    return replace(message, calls=tuple(ToolCall(c.name, "{}", c.id) if c.id == call_id else c for c in message.calls))


def _is_said(message: Message) -> bool:
    return message.role == "user" and message.kind == "said"


def _find_said(messages: list[Message], at: int) -> Message | None:
    for index in range(bisect_left(messages, at, key=position), len(messages)):
        if (message := messages[index]).at != at:
            break
        if _is_said(message):
            return message
    return None


def _without_media(message: Message) -> Message:
    kinds = ", ".join(item.media_type for item in message.media)
    return replace(message, content=f"{message.content}\n[Left out at the handoff: {kinds}]".lstrip(), media=())
