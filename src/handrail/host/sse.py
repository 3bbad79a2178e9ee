"""Server-sent events. A stream pulls its next frame only once the last is sent, so a slow reader queues nothing."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from contextlib import aclosing
from typing import Any

from msgspec import json
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from handrail.errors import HandrailError
from handrail.host.caller import Caller
from handrail.host.host import Host
from handrail.host.refusals import log

HEARTBEAT_SECONDS = 15.0
_HEADERS = {"Cache-Control": "no-store", "X-Accel-Buffering": "no"}


def frame(data: Any, *, id: int | None = None) -> bytes:
    """JSON has no raw line breaks, so no text can end a frame early."""
    return b"%sdata: %s\n\n" % (b"" if id is None else b"id: %d\n" % id, json.encode(data))


class EventStream(Response):
    """Sends `frames` until they end, the reader leaves or the host winds down. Past the limits it is 429.

    It also ends at the first heartbeat at which `identify`, by default the host's, no longer finds the caller that
    the request was admitted as. However it ends, `last_words` gives what is sent last.
    """

    media_type = "text/event-stream"

    def __init__(
        self,
        request: Request,
        frames: AsyncGenerator[bytes],
        headers: Mapping[str, str] | None = None,
        *,
        identify: Callable[[Request], Awaitable[Caller | None]] | None = None,
        last_words: Callable[[], bytes] = bytes,
    ) -> None:
        self.status_code, self.background = 200, None
        self.init_headers({**_HEADERS, **(headers or {})})
        self._host = Host.of(request)
        self._caller: Caller = request.state.handrail_caller
        self._frames = frames
        self._request = request
        self._identify = identify or self._host.identify
        self._last_words = last_words

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._host.meter.stream(self._caller.principal):
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            pump, departure = asyncio.create_task(self._pump(send)), asyncio.create_task(_departure(receive))
            self._host.streams.add(pump)
            try:
                tasks = (pump, departure)
                while not (await asyncio.wait(tasks, timeout=HEARTBEAT_SECONDS, return_when="FIRST_COMPLETED"))[0]:
                    if not await self._is_still_allowed():
                        break
                    await _write(send, b": still here\n\n")
            finally:
                self._host.streams.discard(pump)
                pump.cancel()
                departure.cancel()
            if pump.done() and not pump.cancelled():
                pump.result()
            await send({"type": "http.response.body", "body": self._last_words()})

    async def _is_still_allowed(self) -> bool:
        try:
            now = await self._identify(self._request)
        except HandrailError, HTTPException:
            return False
        return now is not None and now.principal == self._caller.principal and now.can >= self._caller.can

    async def _pump(self, send: Send) -> None:
        try:
            async with aclosing(self._frames) as frames:
                async for each in frames:
                    await _write(send, each)
                    # Sending yields only to a full socket, and a long replay must not keep others waiting.
                    await asyncio.sleep(0)
        except HandrailError as error:
            # The status has been sent. A reader that reconnects is told what is wrong.
            log.warning("a stream ended early: %s", error)


async def _write(send: Send, body: bytes) -> None:
    await send({"type": "http.response.body", "body": body, "more_body": True})


async def _departure(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
