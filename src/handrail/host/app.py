"""Puts the app together."""

from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager

from fastapi import APIRouter, FastAPI, Request, Response

from handrail.definitions.checks import check_function, check_type
from handrail.errors import invalid_config, suggestion
from handrail.host import api
from handrail.host.channels.channel import Channel
from handrail.host.channels.courier import Courier
from handrail.host.encodings import ag_ui, ai_sdk
from handrail.host.host import Authenticate, Host
from handrail.host.limits import BoundedBodies, HostLimits
from handrail.host.openapi import describe
from handrail.host.refusals import handle_errors
from handrail.runtime.runtime import Runtime
lazy from handrail.host.console import router as console_router


def create_app(
    runtime: Runtime,
    *,
    authenticate: Authenticate | None = None,
    limits: HostLimits | None = None,
    routers: Sequence[APIRouter] = (),
    channels: Sequence[Channel] = (),
    console: bool = True,
) -> FastAPI:
    """The app for a runtime. `authenticate(request)` returns a `Caller` or None, in place of tokens.

    A route in `routers` shares the authentication and the limits by taking a `CallerAccess`.
    """
    check_type("create_app", "runtime", runtime, Runtime, "a Runtime")
    check_type("create_app", "limits", limits, HostLimits | None, "HostLimits")
    check_function("create_app", "authenticate", authenticate)
    # FastAPI's own documentation pages load scripts from a CDN.
    app = FastAPI(title="Handrail", version="1", lifespan=serving, docs_url=None, redoc_url=None)
    app.state.host = host = Host(runtime, authenticate, limits or HostLimits())
    app.add_middleware(BoundedBodies, limits=host.limits)
    handle_errors(app)
    describe(app)
    for router in (api.router, api.probes, ag_ui.router, ai_sdk.router, *routers):
        app.include_router(router)
    for channel in channels:
        _add_channel(app, host, channel)
    if console:
        app.include_router(console_router, include_in_schema=False)
    return app


def _add_channel(app: FastAPI, host: Host, channel: Channel) -> None:
    check_type("create_app", "channels", channel, Channel, "channels")
    path, entries = f"/channels/{channel.name}", host.runtime.graph.entries
    if channel.agent not in entries:
        problem = f'"{channel.agent}" is not an entry agent{suggestion(channel.agent, entries)}'
        raise invalid_config(f"channel {channel.name}: {problem}")
    if any(getattr(route, "path", None) == path for route in app.routes):
        raise invalid_config(f'two channels are named "{channel.name}"; give one another name=')
    courier = Courier(host, channel)
    host.chores.append(courier.run)

    @app.post(path, include_in_schema=False)
    async def receive(request: Request) -> Response:
        return await channel.receive(request, courier)


def serving(app: FastAPI) -> AbstractAsyncContextManager[None]:
    """Recovers dead runs and delivers channels' replies while it is open, and drains when it closes.

    It is the app's own lifespan. That of a mounted app never runs, so enter this in the outer app's.
    """
    host: Host = app.state.host
    return host.serving()
