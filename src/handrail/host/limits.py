"""The bounds on what one request, one principal and all callers together may cost a host process."""

import asyncio
import json
import math
import re
import time
from collections import Counter, OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields
from itertools import accumulate

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from handrail.definitions.policy import Principal
from handrail.errors import invalid_config
from handrail.host.refusals import Refusal, response_to

BODY_SECONDS = 60.0

_NOT_STRUCTURE = re.compile(r'"(?:[^"\\]++|\\.)*+"?|[^"\[\]{},]++', re.DOTALL)


@dataclass(frozen=True, kw_only=True)
class HostLimits:
    """A principal may make `burst` requests at once, and earns them back at `requests_per_second`."""

    max_body_bytes: int = 1_048_576
    max_nesting: int = 64
    max_values: int = 20_000
    requests_per_second: float = 100
    burst: int = 1000
    max_streams: int = 10_000
    max_streams_per_principal: int = 100

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if not isinstance(value, int | float) or not value > 0:
                raise invalid_config(f"HostLimits: {field.name} must be a number above 0, not {value!r}")


class Meter:
    """Counts each principal's requests and open streams."""

    def __init__(self, limits: HostLimits) -> None:
        self._limits = limits
        self._repaid_at: OrderedDict[Principal, float] = OrderedDict()
        self._streams: Counter[Principal] = Counter()
        self.open_streams = 0

    def admit(self, principal: Principal) -> None:
        """Charges one request, or raises 429."""
        now, rate = time.monotonic(), self._limits.requests_per_second
        while self._repaid_at and next(iter(self._repaid_at.values())) <= now:
            self._repaid_at.popitem(last=False)
        debt = max(self._repaid_at.get(principal, now) - now, 0)
        if (early := debt - (self._limits.burst - 1) / rate) > 0:
            raise _too_many(f"more than {rate:g} requests a second; slow down", early)
        self._repaid_at[principal] = now + debt + 1 / rate
        self._repaid_at.move_to_end(principal)

    def check_stream(self, principal: Principal) -> None:
        if self._streams[principal] >= (most := self._limits.max_streams_per_principal):
            raise _too_many(f"this principal already has {most:,} streams open; close one")
        if self.open_streams >= (most := self._limits.max_streams):
            raise _too_many(f"this host already has {most:,} streams open; try again shortly")

    @contextmanager
    def stream(self, principal: Principal) -> Iterator[None]:
        """Holds a place for one open stream, or raises 429."""
        self.check_stream(principal)
        self._streams[principal] += 1
        self.open_streams += 1
        try:
            yield
        finally:
            self.open_streams -= 1
            self._streams[principal] -= 1
            if not self._streams[principal]:
                del self._streams[principal]


class BoundedBodies:
    """Middleware that refuses a body that is too large, deep or slow before anything parses it."""

    def __init__(self, app: ASGIApp, limits: HostLimits) -> None:
        self._app = app
        self._limits = limits

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["method"] in ("GET", "HEAD"):
            return await self._app(scope, receive, send)
        try:
            async with asyncio.timeout(BODY_SECONDS):
                unread = [await self._read(Headers(scope=scope), receive)]
        except TimeoutError:
            late = Refusal(408, "TIMEOUT", f"the body took more than {BODY_SECONDS:g} seconds", {"Connection": "close"})
            return await response_to(late)(scope, receive, send)
        except Refusal as refusal:
            return await response_to(refusal)(scope, receive, send)

        async def replay() -> Message:
            return unread.pop() if unread else await receive()

        return await self._app(scope, replay, send)

    async def _read(self, headers: Headers, receive: Receive) -> Message:
        self._check_size(int(headers.get("content-length", 0)))
        body, more = bytearray(), True
        while more:
            message = await receive()
            if message["type"] != "http.request":
                return message
            body += message.get("body", b"")
            self._check_size(len(body))
            more = message.get("more_body", False)
        # A route may parse JSON whatever the Content-Type says, and may take uploads that are not JSON at all.
        if (text := body.decode(json.detect_encoding(body), "replace").lstrip()).startswith(("[", "{")):
            self._check_structure(text)
        return {"type": "http.request", "body": bytes(body)}

    def _check_size(self, size: int) -> None:
        if size > (most := self._limits.max_body_bytes):
            raise Refusal(413, "LIMIT_EXCEEDED", f"the body is larger than {most:,} bytes")

    def _check_structure(self, body: str) -> None:
        structure = _NOT_STRUCTURE.sub("", body)
        # Validation makes an error of each bad value, which costs a thousand times the bytes that were sent.
        if structure.count(",") >= (most := self._limits.max_values):
            raise Refusal(413, "LIMIT_EXCEEDED", f"the body has more than {most:,} values")
        depths = accumulate(1 if bracket in "[{" else -1 for bracket in structure.replace(",", ""))
        if any(depth > self._limits.max_nesting for depth in depths):
            raise Refusal(422, "INVALID_INPUT", f"the body is nested more than {self._limits.max_nesting} deep")


def _too_many(message: str, seconds: float = 1) -> Refusal:
    return Refusal(429, "LIMIT_EXCEEDED", message, {"Retry-After": str(math.ceil(seconds))})
