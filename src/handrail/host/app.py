"""Puts the app together."""

from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager

from fastapi import APIRouter, FastAPI

from handrail.host.host import Authenticate, Host
from handrail.host.limits import BoundedBodies, HostLimits
from handrail.host.refusals import handle_errors
from handrail.runtime.runtime import Runtime


def create_app(
    runtime: Runtime,
    *,
    authenticate: Authenticate | None = None,
    limits: HostLimits | None = None,
    routers: Sequence[APIRouter] = (),
    console: bool = True,
) -> FastAPI:
    """The app for a runtime. `authenticate(request)` returns a `Caller` or None, in place of tokens.

    A route in `routers` shares the authentication and the limits by taking a `CallerAccess`.
    """
    # FastAPI's own documentation pages load scripts from a CDN.
    app = FastAPI(title="Handrail", version="1", lifespan=serving, docs_url=None, redoc_url=None)
    app.state.host = host = Host(runtime, authenticate, limits or HostLimits())
    app.add_middleware(BoundedBodies, limits=host.limits)
    handle_errors(app)
    for router in routers:
        app.include_router(router)
    if console:
        from handrail.host.console import router as console_router

        app.include_router(console_router, include_in_schema=False)
    return app


def serving(app: FastAPI) -> AbstractAsyncContextManager[None]:
    """Recovers dead runs and delivers channels' replies while it is open, and drains when it closes.

    It is the app's own lifespan. That of a mounted app never runs, so enter this in the outer app's.
    """
    host: Host = app.state.host
    return host.serving()
