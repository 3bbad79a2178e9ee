"""The airline's own site, with its own sign-in and the desk mounted at /desk."""

import argparse
import secrets
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Annotated

import uvicorn
from fastapi import Body, FastAPI, HTTPException, Response
from fastapi.responses import RedirectResponse

from handrail import Runtime
from handrail.host import Caller, create_app, serving

from .bookings import Bookings
from .desk import build_desk
from .stand_in import stand_in


def build_site(folder: Path, staff_key: str, model=stand_in) -> FastAPI:
    folder.mkdir(exist_ok=True)
    bookings = Bookings(folder / "bookings.db")
    runtime = Runtime([build_desk(model)], store=folder / "desk.db", deps=bookings)
    sessions: dict[str, Caller] = {}
    desk = create_app(runtime, authenticate=lambda request: sessions.get(request.cookies.get("session")))

    @asynccontextmanager
    async def lifespan(site: FastAPI):
        async with serving(desk):
            yield

    def begin_session(response: Response, caller: Caller) -> Response:
        session = secrets.token_urlsafe()
        sessions[session] = caller
        response.set_cookie("session", session, httponly=True)
        return response

    site = FastAPI(lifespan=lifespan)
    site.mount("/desk", desk)

    @site.post("/sign-in")
    def passenger_signs_in(booking: Annotated[str, Body()], surname: Annotated[str, Body()]):
        if not bookings.query("SELECT 1 FROM bookings WHERE code = ? AND surname = ?", booking, surname):
            raise HTTPException(401, "No such booking.")
        return begin_session(
            Response(status_code=204), Caller(booking, ["submit", "read", "approve"], agents=["triage"])
        )

    @site.get("/staff")
    def staff_sign_in(key: str):
        if not secrets.compare_digest(key.encode(), staff_key.encode()):
            raise HTTPException(401, "Wrong key.")
        return begin_session(RedirectResponse("/desk/"), Caller("duty-manager", ["operate"]))

    return site


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the two databases are kept")
    parser.add_argument("--model", help="provider:name; without it, keyword rules stand in for a model")
    parser.add_argument("--port", type=int, default=8000)
    options = parser.parse_args()
    key = secrets.token_urlsafe()
    print(f"Model: {options.model or 'none, keyword rules stand in'}")
    print(f"Staff: http://127.0.0.1:{options.port}/staff?key={key}", flush=True)
    site = build_site(options.folder, key, options.model or stand_in)
    uvicorn.run(site, port=options.port, access_log=False, timeout_graceful_shutdown=5)
