"""What an end user is shown. It lists what may pass, so anything that is added later stays with staff."""

from collections.abc import Iterable
from dataclasses import replace as replace_fields
from itertools import pairwise
from typing import Any

from msgspec import convert, to_builtins
from msgspec.structs import replace

from handrail.errors import Code, HandrailError
from handrail.journal.events import Event
from handrail.journal.values import Wait
from handrail.messages import Message
from handrail.runtime.latest import TurnRecord
from handrail.runtime.result import Result, Usage

# A run's own message may quote a packet, a guard's reason or a provider.
PLAIN_WORDS: dict[Code, str] = {
    "INVALID_CONFIG": "the service is not set up to do this",
    "INVALID_INPUT": "the input is not what this agent takes",
    "INVALID_OUTPUT": "the agent gave no usable answer",
    "PERMISSION_DENIED": "this is not allowed",
    "HANDOFF_REJECTED": "the conversation could not be handed over",
    "GUARD_BLOCKED": "the message or its answer was blocked",
    "BUDGET_EXCEEDED": "the budget has been spent",
    "LIMIT_EXCEEDED": "the turn went past a limit",
    "TIMEOUT": "the turn took too long",
    "MODEL_FAILED": "the model did not answer; try again",
    "DEFINITION_CHANGED": "the service has changed since this conversation last ran",
    "CONFLICT": "the conversation is waiting for something else",
    "NOT_FOUND": "there is no such conversation",
    "STORAGE_UNAVAILABLE": "storage is unavailable; try again shortly",
}

_EVENT_FIELDS: dict[str, tuple[str, ...]] = {
    "run.started": ("thread",),
    "run.waiting": ("waiting",),
    "run.resumed": ("wait", "verdict", "recovered"),
    "run.completed": ("status", "output", "error", "to_thread"),
    "model.started": ("parent_call",),
    "model.completed": ("text", "parent_call"),
    "text.delta": ("text",),
    "tool.started": ("tool", "call_id", "parent_call", "to_agent"),
    "tool.completed": ("tool", "call_id", "parent_call", "error", "from_agent", "to_agent", "handoffs", "to_thread"),
    "message.received": ("text",),
    "person.replied": ("text",),
}


def public_event(event: Event) -> Event:
    """No event is dropped, only emptied, so that `seq` has no gaps for anyone."""
    data = {name: event.data[name] for name in _EVENT_FIELDS.get(event.type, ()) if name in event.data}
    if event.type == "run.waiting":
        data["waiting"] = to_builtins([public_wait(wait) for wait in convert(data["waiting"], list[Wait])])
    elif event.type == "run.completed" and data["error"]:
        data["error"] = {"code": data["error"]["code"], "message": PLAIN_WORDS[data["error"]["code"]]}
    return replace(event, data=data)


def public_wait(wait: Wait) -> Wait:
    """A user sees the exact call only where the approval is theirs to give."""
    return replace(wait, arguments=wait.arguments if wait.who == "user" else {}, reason="")


def public_result(result: Result[Any]) -> Result[Any]:
    error = result.error and HandrailError(result.error.code, PLAIN_WORDS[result.error.code])
    waiting, messages = list(map(public_wait, result.waiting)), public_messages(result.messages)
    return replace_fields(result, error=error, waiting=waiting, messages=messages, usage=Usage(cost_micros=None))


def public_turn(turn: TurnRecord) -> TurnRecord:
    events = list(map(public_event, turn.events))
    return TurnRecord(turn.place, public_result(turn.result), public_messages(turn.messages), events, [])


def public_messages(messages: Iterable[Message]) -> list[Message]:
    """What the user said and was told: no calls, results, packets or notes.

    Text beside a call, or that a note corrected, has passed no output guard, so it is left out too.
    """
    return [
        message
        for message, following in pairwise([*messages, None])
        if message and message.role != "tool" and message.kind == "said" and not message.calls
        if not (message.role == "assistant" and following and following.kind == "note")
    ]
