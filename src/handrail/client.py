"""A typed client for a Handrail host."""

import asyncio
import uuid
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from hashlib import sha256
from itertools import count
from typing import Any, Self
from urllib.parse import quote

from msgspec import DecodeError, json

from handrail.definitions.addresses import address_and_login, base_and_query
from handrail.definitions.policy import check_identifier
from handrail.definitions.shape import json_text
from handrail.engine.opening import IfWaiting
from handrail.errors import HandrailError, invalid_config, needs_extra
from handrail.journal.events import Event
from handrail.journal.values import Wait
from handrail.messages import Message
from handrail.runtime.records import ThreadInfo, checked_id
from handrail.wire import Accepted, ErrorBody, RunView, ToolView

with needs_extra("client", "the client"):
    import httpx

__all__ = ["Client", "RemoteRun", "RunView", "ToolView"]


_PASSING = (429, 502, 503, 504)
_LONGEST_PAUSE_SECONDS = 5.0
# Three of the host's heartbeats.
_SILENCE_SECONDS = 45.0


class Client:
    """Raises the host's errors as `HandrailError`. A host that is away or busy is tried `retries` more times,
    which is safe because every turn carries a key."""

    def __init__(self, base_url: str, token: str | None = None, *, retries: int = 8, **http: Any) -> None:
        """`http` goes to `httpx.AsyncClient`, for such things as `auth`, `headers` or `verify`."""
        address, login = address_and_login("Client: base_url", base_url)
        base, self._query = base_and_query(address)
        self._http = httpx.AsyncClient(base_url=base, **{"auth": login, "timeout": _SILENCE_SECONDS, **http})
        if token is not None:
            if not ((token := token.strip()).isascii() and token.isprintable()):
                raise invalid_config("Client: the token has characters that no token has; copy it again")
            self._http.headers["Authorization"] = f"Bearer {token}"
        self._retries = retries

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *raised: object) -> None:
        await self.close()

    async def close(self) -> None:
        await self._http.aclose()

    async def start(
        self,
        agent: str,
        input: Any,
        *,
        thread: str | None = None,
        key: str | None = None,
        if_waiting: IfWaiting = "raise",
    ) -> RemoteRun:
        """Begins a turn with an entry agent, and returns once it is on the host's disk."""
        body = {"agent": agent, "input": input, "thread": thread, "if_waiting": if_waiting}
        return await self._post("/v1/runs", body, key)

    async def send(
        self,
        thread: str,
        input: Any,
        *,
        default: str | None = None,
        key: str | None = None,
        if_waiting: IfWaiting = "raise",
    ) -> RemoteRun:
        """Begins a turn with whoever holds the thread."""
        body = {"input": input, "default": default, "if_waiting": if_waiting}
        return await self._post(_path("threads", thread, "messages"), body, key)

    def attach(self, run: str) -> RemoteRun:
        return RemoteRun(self, run)

    async def approve(self, wait: Wait) -> RemoteRun:
        """Approves the exact call that `wait` shows."""
        return await self._post(_path("waits", wait.id, "approve"), {"digest": wait.digest})

    async def reject(self, wait: Wait, reason: str = "") -> RemoteRun:
        return await self._post(_path("waits", wait.id, "reject"), {"reason": reason})

    async def resolve(self, wait: Wait, *, done: bool, result: Any = None) -> RemoteRun:
        return await self._post(_path("waits", wait.id, "resolve"), {"done": done, "result": result})

    async def reply(self, wait: Wait, text: str) -> None:
        """Writes to the user of a thread that a person holds. It is never retried, since it would be said twice."""
        await self._call(Accepted, "POST", _path("waits", wait.id, "reply"), {"text": text}, retries=0)

    async def release(self, wait: Wait, to: str, *, input: Any = None, packet: Any = None) -> RemoteRun:
        return await self._post(_path("waits", wait.id, "release"), {"to": to, "input": input, "packet": packet})

    async def inspect(self, run: str) -> RunView:
        return await self._call(RunView, "GET", _path("runs", run))

    async def cancel(self, run: str) -> Accepted:
        return await self._call(Accepted, "POST", _path("runs", run, "cancel"))

    async def thread(self, thread: str) -> ThreadInfo:
        return await self._call(ThreadInfo, "GET", _path("threads", thread))

    async def threads(self, *, after: str | None = None, limit: int = 100) -> list[ThreadInfo]:
        return await self._call(list[ThreadInfo], "GET", "/v1/threads", params=_page(after, limit))

    async def messages(self, thread: str) -> list[Message]:
        return await self._call(list[Message], "GET", _path("threads", thread, "messages"))

    async def waits(self, *, after: str | None = None, limit: int = 100) -> list[Wait]:
        return await self._call(list[Wait], "GET", "/v1/waits", params=_page(after, limit))

    async def tools(self) -> list[ToolView]:
        return await self._call(list[ToolView], "GET", "/v1/tools")

    async def events(self, run: str, after: int = 0, *, through_waits: bool = False) -> AsyncGenerator[Event]:
        """The events after a `seq`, until the run ends or, without `through_waits`, waits.

        A broken connection is made again, and no stored event is missed or repeated.
        """
        failures = 0
        while True:
            params = {"after": after, "through_waits": through_waits}
            response = await self._send("GET", _path("runs", run, "events"), params=params, stream=True)
            if response.status_code == httpx.codes.NO_CONTENT:
                await response.aclose()
                return
            try:
                async with aclosing(response):
                    async for line in _lines(response):
                        failures = 0
                        if line == b": waiting":
                            return
                        if line.startswith(b"data: "):
                            event = json.decode(line[6:], type=Event)
                            after = event.seq
                            yield event
                            if event.type == "run.completed":
                                return
            except httpx.TransportError:
                pass
            if (failures := failures + 1) > self._retries:
                raise self._unreachable("its event stream keeps breaking")
            await asyncio.sleep(_pause(failures - 1))

    async def _post(self, path: str, body: dict[str, Any], key: str | None = None) -> RemoteRun:
        headers = {"Idempotency-Key": uuid.uuid4().hex if key is None else _as_header(key)}
        return RemoteRun(self, (await self._call(Accepted, "POST", path, body, headers=headers)).run)

    async def _call[T](self, shape: type[T], method: str, path: str, body: Any = None, **options: Any) -> T:
        if body is not None:
            options["content"] = json_text(body)
            options["headers"] = {"Content-Type": "application/json", **options.get("headers", {})}
        response = await self._send(method, path, **options)
        try:
            return json.decode(response.content, type=shape)
        except DecodeError:
            raise self._foreign(response) from None

    async def _send(
        self, method: str, path: str, *, stream: bool = False, retries: int | None = None, **options: Any
    ) -> httpx.Response:
        for attempt in count():
            is_last, pause = attempt >= (self._retries if retries is None else retries), _pause(attempt)
            request = self._http.build_request(method, path, **options)
            if self._query:
                request.url = httpx.URL(f"{request.url}{'&' if request.url.query else '?'}{self._query}")
            try:
                response = await self._http.send(request, stream=stream)
                if response.is_success:
                    return response
                await response.aread()
            except httpx.TransportError as error:
                if is_last:
                    raise self._unreachable(type(error).__name__) from None
            else:
                if is_last or response.status_code not in _PASSING:
                    break
                if (asked := response.headers.get("retry-after", "")).isdecimal():
                    pause = min(int(asked), _SILENCE_SECONDS)
            await asyncio.sleep(pause)
        try:
            raise json.decode(response.content, type=ErrorBody).error.error()
        except DecodeError:
            raise self._foreign(response) from None

    def _unreachable(self, why: str) -> HandrailError:
        return HandrailError("TIMEOUT", f"the host at {self._http.base_url.netloc.decode()} did not answer ({why})")

    def _foreign(self, response: httpx.Response) -> HandrailError:
        if response.is_server_error:
            return self._unreachable(f"HTTP {response.status_code}")
        where = self._http.base_url.netloc.decode()
        return invalid_config(
            f"{where} did not answer as a Handrail host (HTTP {response.status_code}); check base_url"
        )


class RemoteRun:
    """A run on a host. Its id stays the same through every transfer and wait."""

    def __init__(self, client: Client, run: str) -> None:
        self.id = run
        self._client = client

    def events(self, after: int = 0, *, through_waits: bool = False) -> AsyncGenerator[Event]:
        return self._client.events(self.id, after, through_waits=through_waits)

    async def result(self) -> RunView:
        """Returns when the run has ended or waits."""
        while (view := await self._client.inspect(self.id)).status in ("queued", "running"):
            async for _ in self.events():
                pass
        return view

    def __repr__(self) -> str:
        return f"RemoteRun({self.id!r})"


async def _lines(response: httpx.Response) -> AsyncIterator[bytes]:
    # httpx's own `aiter_lines` also splits at U+2028 and its kin, which may stand inside a JSON string.
    rest = b""
    async for chunk in response.aiter_bytes():
        *lines, rest = (rest + chunk).split(b"\n")
        for line in lines:
            yield line


def _path(*parts: str) -> str:
    # A thread may be called "..", which as it stands would be a step up the path.
    return "/v1/" + "/".join(quote(checked_id(part), safe="").replace(".", "%2E") for part in parts)


def _as_header(key: str) -> str:
    """A header takes only ASCII with no space at either end, and escaping a key could make it too long."""
    check_identifier("a key", key)
    return key if key.isascii() and key == key.strip() else sha256(key.encode()).hexdigest()


def _page(after: str | None, limit: int) -> dict[str, Any]:
    return {"limit": limit} | ({} if after is None else {"after": checked_id(after)})


def _pause(attempt: int) -> float:
    return min(0.1 * 2.0 ** min(attempt, 10), _LONGEST_PAUSE_SECONDS)
