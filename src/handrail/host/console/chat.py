"""The chat: a customer's side of their own conversations, and a run's text as it is written."""

from collections.abc import AsyncGenerator
from typing import Annotated

from fastapi import APIRouter, Form, Response

from handrail.host.console.rendering import address
from handrail.host.console.staff import Place
from handrail.host.console.story import previews, read_story
from handrail.host.console.visit import ConsoleRoute, SignedIn, Typed, go_to
from handrail.host.sse import EventStream, frame

router = APIRouter(route_class=ConsoleRoute)

_RECENT_CHATS = 10


@router.get("/chat")
async def chat(visit: SignedIn, id: str | None = None, on: str | None = None, before: Place = None) -> Response:
    customer = visit.customer
    story = None if id is None else await read_story(customer, await customer.thread(id), on, before)
    recent = await previews(customer, await customer.threads(limit=_RECENT_CHATS))
    return await visit.page("chat", story=story, recent=recent)


@router.post("/chat")
async def send(
    visit: SignedIn,
    text: Annotated[Typed, Form()] = "",
    agent: Annotated[str | None, Form()] = None,
    id: Annotated[str | None, Form()] = None,
    key: Annotated[str | None, Form()] = None,
) -> Response:
    customer = visit.customer
    customer.require("read")
    handle = await customer.start(None, text, thread=id, default=agent, key=key, if_waiting="queue")
    return go_to(address("chat", id=id or (await customer.inspect(handle.id)).thread))


@router.get("/text")
async def live_text(visit: SignedIn, run: str, after: Place = None, as_customer: bool = False) -> Response:
    """Each piece of text, and an empty frame for any other event, upon which the page is read again."""
    access = visit.customer if as_customer else visit.access
    handle = await access.attach(run)

    async def frames() -> AsyncGenerator[bytes, None]:
        async for event in access.events(handle, after or 0, through_waits=False):
            yield frame({"agent": event.agent, "text": event.data["text"]} if event.type == "text.delta" else {})

    return EventStream(visit.host, access.caller.principal, frames())
