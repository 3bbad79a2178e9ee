"""What is reached without being signed in: signing in and out, and the pages' own files."""

from pathlib import Path
from typing import Annotated

from fastapi import APIRouter, Form, Request, Response
from fastapi.responses import FileResponse

from handrail.host.console.sessions import Session, end_session, new_secret, open_session, spend_link
from handrail.host.console.visit import ConsoleRoute, go_to, render, secret_of
from handrail.host.host import Host

router = APIRouter(route_class=ConsoleRoute)

_FILES = Path(__file__).with_name("static")


@router.get("/console.css")
@router.get("/console.js")
@router.get("/console.svg")
async def static_file(request: Request) -> Response:
    return FileResponse(_FILES / request.scope["path"].rpartition("/")[2], headers={"Cache-Control": "max-age=300"})


@router.get("/sign-in")
async def sign_in_page(request: Request, code: str | None = None, next: str = "./") -> Response:
    if code is None:
        return _form(request, next)
    if session := await spend_link(Host.of(request).runtime.store, code):
        return await _enter(request, session, next)
    return _form(request, next, "That link has been used already, or has expired.")


@router.post("/sign-in")
async def sign_in(request: Request, token: Annotated[str, Form()] = "", next: Annotated[str, Form()] = "") -> Response:
    host, token = Host.of(request), token.strip()
    caller = None if host.authenticate else await host.tokens.verify(token)
    if caller is None:
        return _form(request, next, "That token is unknown, revoked or expired.")
    if not host.admit(request, caller).may_read:
        return _form(request, next, "That token can read nothing. Staff need operate; a chat needs submit and read.")
    return await _enter(request, Session(caller, token_id=host.tokens.id_of(token)), next)


@router.post("/sign-out")
async def sign_out(request: Request) -> Response:
    await end_session(Host.of(request).runtime.store, secret_of(request))
    request.state.secret = new_secret()
    return go_to("sign-in")


async def _enter(request: Request, session: Session, next: str) -> Response:
    store = Host.of(request).runtime.store
    await end_session(store, secret_of(request))
    # Always a new secret: the old one may have been planted.
    request.state.secret = await open_session(store, session)
    return go_to(next)


def _form(request: Request, next: str, problem: str = "") -> Response:
    takes_tokens = Host.of(request).authenticate is None
    return render(request, "sign_in", 401 if problem else 200, problem=problem, next=next, takes_tokens=takes_tokens)
