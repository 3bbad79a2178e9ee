"""A reader in one process, and the model in another."""

import asyncio

import pytest

from handrail import Agent, Runtime
from handrail.definitions.model import ModelResponse
from handrail.testing import FunctionModel
from tests.workers.desk import working


class Dictated(FunctionModel):
    """Writes what it is given, takes it back at False, and ends at None."""

    def __init__(self):
        super().__init__(None)
        self.pieces = asyncio.Queue()

    async def respond(self, request, stream):
        text = ""
        while (piece := await self.pieces.get()) is not None:
            stream.write(piece) if piece else stream.discard()
            text = text + piece if piece else ""
        return ModelResponse(text, (), 0)


@pytest.fixture
async def dictation(postgres_url):
    model = Dictated()
    agents = [Agent("scribe", model=model)]
    async with Runtime(agents, store=postgres_url) as front:
        handle = await front.enqueue("scribe", "Write.", principal="ann")
        async with working(Runtime(agents, store=postgres_url), drain_seconds=0):
            events = handle.events()
            assert [(await anext(events)).type for _ in range(2)] == ["run.started", "model.started"]
            yield model.pieces.put_nowait, events, handle
            await events.aclose()


async def read_text(events, length):
    text = ""
    while len(text) < length:
        event = await anext(events)
        assert (event.type, event.agent, event.seq) == ("text.delta", "scribe", 2)
        text += event.data["text"]
    return text


@pytest.mark.parametrize("piece", ["Hello ", "\0\1😀é" * 5000], ids=["short", "long and awkward"])
async def test_text_arrives_while_the_model_is_still_writing(dictation, piece):
    write, events, _ = dictation
    write(piece)
    assert await read_text(events, len(piece)) == piece
    write("there")
    write(None)
    assert await read_text(events, 5) == "there"
    assert [event.type async for event in events] == ["model.completed", "run.completed"]


async def test_text_that_is_taken_back_is_discarded(dictation):
    write, events, _ = dictation
    write("Wrong")
    await read_text(events, 5)
    for piece in (False, "Right", None):
        write(piece)
    assert (await anext(events)).type == "text.discarded"
    assert await read_text(events, 5) == "Right"


async def test_a_reader_that_missed_the_beginning_gets_the_whole_text(dictation, postgres_url):
    write, events, handle = dictation
    write("One ")
    await read_text(events, 4)
    async with Runtime([Agent("scribe", model=Dictated())], store=postgres_url) as late:
        others = (await late.attach(handle.id)).events()
        await anext(others), await anext(others)
        write("two ")
        await read_text(events, 4)
        write(None)
        assert await read_text(others, 8) == "One two "
        await others.aclose()


async def test_a_reader_that_comes_afterwards_gets_only_finished_text(dictation):
    write, _, handle = dictation
    write("Hello")
    write(None)
    await handle.result()
    assert "text.delta" not in [event.type async for event in handle.events()]
