"""Runs an app on uvicorn until it is told to stop."""

import asyncio
import os
import signal
import socket
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress

import uvicorn
from fastapi import FastAPI
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from handrail.definitions.policy import check_identifier
from handrail.errors import invalid_config
from handrail.host.app import serving
from handrail.host.refusals import log

MAX_HEAD_BYTES = 65_536
# How long a request may take to finish at shutdown. The runs themselves are always waited for.
_GRACE_SECONDS = 10
# Longer than clients and proxies commonly keep an idle connection, so that they never reuse one as it closes.
_KEEP_ALIVE_SECONDS = 75
_BACKLOG = 4096


class _BoundedHeads(HttpToolsProtocol):
    """uvicorn's fast parser keeps an address or a header of any size, from anyone."""

    _unfinished_bytes = 0

    def data_received(self, data: bytes | memoryview) -> None:
        self._unfinished_bytes += len(data)
        super().data_received(data)
        if self._unfinished_bytes > MAX_HEAD_BYTES and not self.transport.is_closing():
            self.send_400_response(f"The address and headers take more than {MAX_HEAD_BYTES:,} bytes.")

    def on_headers_complete(self) -> None:
        self._unfinished_bytes = 0
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._unfinished_bytes = 0
        super().on_body(body)


class _Server(uvicorn.Server):
    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        # uvicorn waits for open responses, and a stream may stay open for days.
        self.config.app.state.host.wind_down()  # type: ignore[union-attr]
        await super().shutdown(sockets)

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        # uvicorn's own raises the signal again as it stops, which would end the process before the runs drain.
        yield


def run(app: FastAPI, address: str, port: int, on_start: Callable[[str], Awaitable[None]]) -> None:
    """Serves until SIGINT or SIGTERM, then drains. A second signal waits only for the writes in flight."""
    # An access log would record sign-in links.
    config = uvicorn.Config(
        app,
        http=_BoundedHeads,
        lifespan="off",
        log_config=None,
        access_log=False,
        server_header=False,
        backlog=_BACKLOG,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=_GRACE_SECONDS,
    )
    allow_many_connections()
    loop = asyncio.Runner(loop_factory=config.get_loop_factory())
    with _listening(address, port) as listener, loop, suppress(asyncio.CancelledError):
        loop.run(_serve(app, _Server(config), listener, on_start))


async def _serve(
    app: FastAPI, server: _Server, listener: socket.socket, on_start: Callable[[str], Awaitable[None]]
) -> None:
    loop, task = asyncio.get_running_loop(), asyncio.current_task()

    def stop() -> None:
        if server.should_exit and task:
            task.cancel()
        else:
            log.warning("Stopping once the runs in hand have ended. Press Ctrl-C again to leave them for recovery.")
        server.should_exit = True

    for number in uvicorn.server.HANDLED_SIGNALS:
        signal.signal(number, lambda *_: loop.call_soon_threadsafe(stop))
    async with serving(app):
        address, port = listener.getsockname()[:2]
        await on_start(f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}")
        await server.serve([listener])


def _listening(address: str, port: int) -> socket.socket:
    # An empty address, as an unset variable gives, would listen on every network.
    check_identifier("the address to listen on", address, "INVALID_CONFIG")
    try:
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        listener = socket.create_server((address, port), family=family, backlog=_BACKLOG)
    except (OSError, TypeError) as error:
        number = getattr(error, "errno", None) or 0
        reason = os.strerror(number) if number > 0 else "there is no such address"
        raise invalid_config(f"cannot listen on {address} port {port}: {reason}; choose another") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def allow_many_connections() -> None:
    """The usual soft limit of 1,024 open files is far below `max_streams`."""
    with suppress(ImportError, ValueError, OSError):
        import resource

        _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
