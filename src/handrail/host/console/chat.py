"""The chat: a customer's side of their own conversations, and a run's text as it is written."""

from collections.abc import AsyncGenerator
from typing import Annotated

from fastapi import APIRouter, Form, Response

from handrail.errors import HandrailError
from handrail.host.console.rendering import address
from handrail.host.console.staff import Place
from handrail.host.console.story import previews, read_story
from handrail.host.console.visit import ConsoleRoute, SignedIn, Typed, go_to, identify
from handrail.host.sse import EventStream, frame

router = APIRouter(route_class=ConsoleRoute)

_RECENT_CHATS = 10


@router.get("/chat")
async def chat(
    visit: SignedIn, id: str | None = None, on: str | None = None, before: Place = None, sent: str | None = None
) -> Response:
    """`sent` is a run that was queued. Until it begins, its message is in no thread, and its thread may not exist."""
    customer, story = visit.customer, None
    result = await customer.inspect(sent) if sent else None
    unbegun = result if result and not result.path else None
    try:
        story = None if id is None else await read_story(customer, await customer.thread(id), on, before)
    except HandrailError as error:
        if not (unbegun and error.code == "NOT_FOUND"):
            raise
    recent = await previews(customer, await customer.threads(limit=_RECENT_CHATS))
    return await visit.page("chat", id=id, story=story, recent=recent, unbegun=unbegun)


@router.post("/chat")
async def send(
    visit: SignedIn,
    text: Annotated[Typed, Form()] = "",
    agent: Annotated[str | None, Form()] = None,
    thread: Annotated[str | None, Form()] = None,
    key: Annotated[str | None, Form()] = None,
) -> Response:
    customer = visit.customer
    customer.require("read")
    handle = await customer.start(None, text, thread=thread, default=agent, key=key, if_waiting="queue")
    result = await customer.inspect(handle.id)
    return go_to(address("chat", id=thread or result.thread, sent=None if result.path else result.run))


@router.get("/text")
async def live_text(visit: SignedIn, run: str, after: Place = None, as_customer: bool = False) -> Response:
    """Each piece of text, and an empty frame for any other event, upon which the page is read again."""
    access = visit.customer if as_customer else visit.access
    handle = await access.attach(run)

    async def frames() -> AsyncGenerator[bytes]:
        async for event in access.events(handle, after or 0, through_waits=False):
            yield frame({"agent": event.agent, "text": event.data["text"]} if event.type == "text.delta" else {})

    return EventStream(visit.request, frames(), identify=identify)
