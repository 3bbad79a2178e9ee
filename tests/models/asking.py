"""Short ways to put a request to a model."""

import pytest

from handrail.messages import Message, ToolCall
from handrail.models import ModelRequest, ToolSpec

LOOKUP = ToolSpec("lookup", "Finds an order.", {"type": "object", "properties": {"order": {"type": "string"}}})
HELLO = Message("user", "Hello.")
both_ways = pytest.mark.parametrize("streamed", [False, True], ids=["whole", "streamed"])


class Screen:
    """What a reader of the stream has in front of them."""

    def __init__(self):
        self.pieces, self.discards = [], 0

    def write(self, text):
        self.pieces.append(text)

    def discard(self):
        self.pieces.clear()
        self.discards += 1


def request(*messages, tools=(LOOKUP,), instructions="Be brief.", **fields):
    return ModelRequest("desk", instructions, tuple(tools), messages or (HELLO,), **fields)


async def ask(server, *messages, streamed=False, **fields):
    screen = Screen() if streamed else None
    response = await server.model.respond(request(*messages, **fields), screen)
    assert screen is None or "".join(screen.pieces) == response.text
    return response


def exchange(at, name="lookup", arguments="{}", result="Found.", text="", **fields):
    call = ToolCall(name, arguments, f"call{at:05}")
    return (
        Message("assistant", text, at=at, calls=(call,)),
        Message("tool", result, at=at, call_id=call.id, tool=name, **fields),
    )
