"""`handrail serve`: a runtime on the network."""

from types import FunctionType
from typing import Annotated, Any

import typer

from handrail import Runtime
from handrail.cli.common import RuntimeArgument, echo, load, load_runtime, note, text_option
lazy from handrail.host import Caller, HostLimits, create_app, server
lazy from handrail.host.channels import Channel
lazy from handrail.host.console import sign_in_link
lazy from handrail.integrations.a2a import publish

LOOPBACK = "127.0.0.1"


def _named(help: str) -> Any:
    return text_option("MODULE:NAME", help)


def serve(
    runtime: RuntimeArgument,
    port: Annotated[int, typer.Option(min=0, max=65535, metavar="N", help="0 picks a free one.")] = 8000,
    host: Annotated[str, typer.Option(metavar="ADDRESS", help="The address to listen on.")] = LOOPBACK,
    channel: Annotated[list[str] | None, _named("A Slack or Webhook channel. May be repeated.")] = None,
    authenticate: Annotated[str | None, _named("Your own function from a request to a Caller.")] = None,
    limits: Annotated[str | None, _named("A HostLimits.")] = None,
    a2a: Annotated[
        list[str] | None,
        typer.Option("--a2a", metavar="AGENT", help="Publish this entry agent over A2A. May be repeated."),
    ] = None,
    enqueue: Annotated[bool, typer.Option("--enqueue", help="Leave every turn to `handrail worker`.")] = False,
    console: Annotated[bool, typer.Option(help="Serve the console at /.")] = True,
) -> None:
    """Serve the HTTP API, the console and any channels."""
    loaded = load_runtime(runtime)
    if enqueue:
        loaded.use_workers()
    app = create_app(
        loaded,
        authenticate=load(authenticate, "authenticate", FunctionType) if authenticate else None,
        limits=load(limits, "limits", HostLimits) if limits else None,
        channels=[load(name, "slack", Channel) for name in channel or ()],
        routers=[publish(loaded, name) for name in a2a or ()],
        console=console,
    )

    async def announce(url: str) -> None:
        note(f"Serving {runtime} at {url}. Press Ctrl-C to stop.")

    server.run(app, host, port, announce)


def serve_demo(runtime: Runtime, port: int) -> None:
    """Serves the demo on loopback, and prints a link that signs in to its console."""

    async def announce(url: str) -> None:
        link = await sign_in_link(runtime, url, customer=Caller("customer", ["submit", "read", "approve"]))
        echo(f"Open the console: {link}")
        note("Press Ctrl-C to stop.")

    server.run(create_app(runtime), LOOPBACK, port, announce)
