"""What a conversation is made of, in no provider's form."""

from typing import Any, Literal

from msgspec import DecodeError, Struct, json
from msgspec.structs import force_setattr

from handrail.errors import HandrailError

# What a provider wraps around each message and call, roughly.
_FRAMING_BYTES = 24


class Media(Struct, frozen=True, omit_defaults=True, gc=False):
    """An image or a file: its bytes, or a URL that the model's provider fetches."""

    media_type: str
    data: bytes | None = None
    url: str | None = None
    name: str | None = None

    def __post_init__(self) -> None:
        for field in ("media_type", "url", "name"):
            if isinstance(text := getattr(self, field), str):
                force_setattr(self, field, storable(text))
            elif text is not None or field == "media_type":
                raise HandrailError("INVALID_INPUT", f"Media takes its {field} as text, not {type(text).__name__}")
        if (self.data is None) == (self.url is None):
            raise HandrailError("INVALID_INPUT", "Media takes either data= or url=")
        if not isinstance(self.data, bytes | None):
            raise HandrailError("INVALID_INPUT", "Media takes its data= as bytes")

    def __repr__(self) -> str:
        return f"Media({self.media_type!r}, name={self.name!r}, url={self.url!r}, bytes={media_bytes((self,))})"


class ToolCall(Struct, frozen=True, gc=False, array_like=True):
    """A model's request for a tool. `arguments` is the JSON text that it wrote, which may be malformed.

    The journal gives each call an `id` of nine letters and digits that is unique in its thread.
    """

    name: str
    arguments: str = "{}"
    id: str = ""


class Message(Struct, frozen=True, omit_defaults=True, repr_omit_defaults=True, gc=False):
    """One message. `at` orders a thread's messages; a response and the results of its calls share one.

    `kind` tells user-role messages apart: what the user `said`, a handoff's `input` or packet, `reference`
    material from another conversation, or a `note` from the runtime. Reference material `quotes` these turns.
    """

    role: Literal["user", "assistant", "tool"]
    content: str = ""
    at: int = 0
    agent: str | None = None
    calls: tuple[ToolCall, ...] = ()
    call_id: str | None = None
    tool: str | None = None
    error: bool = False
    media: tuple[Media, ...] = ()
    kind: Literal["said", "input", "reference", "note"] = "said"
    quotes: tuple[int, ...] = ()

    @property
    def turn(self) -> int:
        return self.at // TURN_SPAN


# Turn n holds the positions from n * TURN_SPAN, so one number gives both a message's order and its turn.
TURN_SPAN = 1 << 24


def text_bytes(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode(errors="replace"))


def media_bytes(media: tuple[Media, ...]) -> int:
    return sum(len(item.data or item.url or "") for item in media)


def message_bytes(message: Message) -> int:
    size = _FRAMING_BYTES + text_bytes(message.content)
    for call in message.calls:
        size += _FRAMING_BYTES + len(call.name) + text_bytes(call.arguments)
    return size + media_bytes(message.media) if message.media else size


def storable(text: str) -> str:
    """The text with any lone surrogate replaced, since neither UTF-8 nor a provider can carry one."""
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def shown_arguments(json_text: str) -> dict[str, Any]:
    """A call's arguments as a person or a hook is shown them, whatever a model wrote."""
    try:
        value = json.decode(json_text)
    except DecodeError, RecursionError:
        value = json_text
    return value if isinstance(value, dict) else {"input": value}
