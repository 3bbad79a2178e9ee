"""The unit that a filter function keeps, drops or rewrites."""

from collections.abc import Callable, Iterable
from typing import Any

from msgspec import Struct, json
from msgspec.structs import replace

from handrail.messages import Message, ToolCall


class Exchange(Struct, frozen=True):
    """A user's message, or a response with the results of all its calls."""

    messages: tuple[Message, ...]

    @classmethod
    def note(cls, text: str) -> Exchange:
        """A new user-role exchange, such as a summary of those that the filter drops."""
        return cls((Message("user", text, kind="note"),))

    @property
    def role(self) -> str:
        return self.messages[0].role

    @property
    def turn(self) -> int:
        return self.messages[0].turn

    @property
    def tools(self) -> tuple[str, ...]:
        return tuple(call.name for call in self.messages[0].calls)

    @property
    def text(self) -> str:
        return "\n".join(message.content for message in self.messages if message.content)

    def map_text(self, change: Callable[[str], str]) -> Exchange:
        """A copy with `change` applied once to each text, each result and each string among the arguments."""
        return Exchange(tuple(map_text(message, change) for message in self.messages))

    def is_whole(self) -> bool:
        if not self.messages:
            return False
        first, *results = self.messages
        answers = [(result.role, result.call_id) for result in results]
        may_lead = first.role == "assistant" or (first.role == "user" and not first.calls)
        return may_lead and answers == [("tool", call.id) for call in first.calls]


def exchanges_of(messages: Iterable[Message]) -> list[Exchange]:
    groups: list[list[Message]] = []
    for message in messages:
        if message.role == "tool":
            groups[-1].append(message)
        else:
            groups.append([message])
    return [Exchange(tuple(group)) for group in groups]


def map_text(message: Message, change: Callable[[str], str]) -> Message:
    calls = tuple(ToolCall(call.name, _map_arguments(call.arguments, change), call.id) for call in message.calls)
    return replace(message, content=message.content and change(message.content), calls=calls)


def _map_arguments(arguments: str, change: Callable[[str], str]) -> str:
    try:
        value = json.decode(arguments)
    except ValueError, RecursionError:
        return change(arguments)
    changed = _map_strings(value, change)
    return arguments if changed == value else json.encode(changed).decode()


def _map_strings(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {key: _map_strings(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [_map_strings(item, change) for item in value]
    return change(value) if isinstance(value, str) else value
