"""The forms that answer a wait or stop a run. Each goes back to the page that it was on."""

from typing import Annotated, Any, Literal

from fastapi import APIRouter, Form, Response
from msgspec import DecodeError, json
from pydantic import BaseModel

from handrail.engine.ids import run_of_wait
from handrail.errors import HandrailError
from handrail.host.console.visit import ConsoleRoute, SignedIn, Typed, go_to

router = APIRouter(route_class=ConsoleRoute)


class Answer(BaseModel):
    wait: str
    verdict: Literal["approve", "reject", "done", "not_done", "reply", "release"]
    digest: str = ""
    text: Typed = ""
    to: str = ""
    input: str = ""
    packet: str = ""
    as_customer: bool = False
    back: str = ""


@router.post("/answer")
async def answer(visit: SignedIn, form: Annotated[Answer, Form()]) -> Response:
    access = visit.customer if form.as_customer else visit.access
    # The runtime takes a second answer in silence, which here would look as if it had counted.
    if all(wait.id != form.wait for wait in (await access.inspect(run_of_wait(form.wait))).waiting):
        raise HandrailError("CONFLICT", "this has been answered already, or has expired; nothing was changed")
    match form.verdict:
        case "approve":
            await access.approve(form.wait, form.digest)
        case "reject":
            await access.reject(form.wait, form.text)
        case "done" | "not_done":
            await access.resolve(form.wait, form.verdict == "done", form.text or None)
        case "reply":
            await access.reply(form.wait, form.text)
        case "release":
            given, packet = _json(form.input, "the input"), _json(form.packet, "the packet")
            await access.release(form.wait, form.to, input=given, packet=packet)
    return go_to(form.back)


@router.post("/cancel")
async def cancel(visit: SignedIn, run: Annotated[str, Form()], back: Annotated[str, Form()] = "") -> Response:
    await visit.access.cancel(run)
    return go_to(back)


def _json(text: str, what: str) -> Any:
    try:
        return json.decode(text) if text.strip() else None
    except (DecodeError, RecursionError) as error:
        raise HandrailError("INVALID_INPUT", f"{what} is not JSON: {error}") from None
