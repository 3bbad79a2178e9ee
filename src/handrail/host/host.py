"""What the routes of one app share, and the work that goes on beside them."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import asynccontextmanager
from inspect import isawaitable, iscoroutinefunction
from typing import Annotated, Any

from fastapi import Depends, Request
from fastapi.concurrency import run_in_threadpool

from handrail.errors import HandrailError, invalid_config
from handrail.host.access import Access
from handrail.host.caller import Caller
from handrail.host.limits import HostLimits, Meter
from handrail.host.refusals import log, log_setback, unauthenticated
from handrail.host.tokens import Tokens
from handrail.runtime.runtime import Runtime

Authenticate = Callable[[Request], Caller | Awaitable[Caller | None] | None]
Chore = Callable[[], Coroutine[Any, Any, None]]

RECOVER_EVERY_SECONDS = 5.0


class Host:
    """Each of `chores` runs for as long as the host is serving."""

    def __init__(self, runtime: Runtime, authenticate: Authenticate | None, limits: HostLimits) -> None:
        self.runtime = runtime
        self.limits = limits
        self.meter = Meter(limits)
        self.tokens = Tokens(runtime)
        self.authenticate = authenticate
        self.chores: list[Chore] = [self._keep_recovering]
        self.is_serving = False
        self.streams: set[asyncio.Task[Any]] = set()
        self._unrecoverable: set[str] = set()

    @staticmethod
    def of(request: Request) -> Host:
        host: Host = request.app.state.host
        return host

    async def identify(self, request: Request) -> Caller | None:
        """The caller, by the application's own function if there is one, or else by bearer token."""
        if self.authenticate is None:
            scheme, _, secret = request.headers.get("authorization", "").partition(" ")
            return await self.tokens.verify(secret.strip()) if scheme.lower() == "bearer" else None
        is_async = iscoroutinefunction(self.authenticate)
        found = self.authenticate(request) if is_async else await run_in_threadpool(self.authenticate, request)
        caller = await found if isawaitable(found) else found
        if not isinstance(caller, Caller | None):
            raise invalid_config(f"authenticate must return a Caller or None, not {type(caller).__name__}")
        return caller

    def admit(self, request: Request, caller: Caller | None) -> Access:
        """Counts the request against the caller's rate. No caller is 401."""
        if caller is None:
            raise unauthenticated("the request has no valid credentials; send Authorization: Bearer <token>")
        self.meter.admit(caller.principal)
        request.state.handrail_caller = caller
        return Access(self.runtime, caller)

    @asynccontextmanager
    async def serving(self) -> AsyncIterator[None]:
        async with self.runtime:
            await self.check_store()
            self.is_serving = True
            chores = [asyncio.create_task(chore()) for chore in self.chores]
            try:
                yield
            finally:
                self.wind_down()
                for chore in chores:
                    chore.cancel()
                await asyncio.wait(chores)

    def wind_down(self) -> None:
        """Fails readiness and ends the open streams, whose readers resume elsewhere. Runs go on."""
        self.is_serving = False
        for stream in self.streams:
            stream.cancel()

    async def check_store(self) -> None:
        await self.runtime.waits(limit=1)

    async def _keep_recovering(self) -> None:
        """Not only at the start: another process may die, or an approval expire, at any time."""
        async with asyncio.TaskGroup() as passes:
            while not self.runtime.driver.uses_workers:
                # A pass lasts as long as the runs that it took up, which must not delay the next.
                passes.create_task(self._recover())
                await asyncio.sleep(RECOVER_EVERY_SECONDS)

    async def _recover(self) -> None:
        try:
            results = await self.runtime.recover()
        except Exception as error:
            log_setback("could not look for runs to recover", error)
            return
        stuck = {result.run: result.error for result in results if result.error and result.status != "failed"}
        for run in stuck.keys() - self._unrecoverable:
            log.warning("run %s cannot be continued: %s", run, stuck[run])
        self._unrecoverable = set(stuck)


def _is_forgeable(request: Request) -> bool:
    """Whether any web page could have sent it, with the cookies that an application's `authenticate` may read."""
    headers = request.headers
    is_from_elsewhere = headers.get("sec-fetch-site") in ("cross-site", "same-site")
    # A browser adds Basic credentials by itself, but never a bearer token.
    has_token = headers.get("authorization", "").lower().startswith("bearer ")
    was_preflighted = has_token or headers.get("content-type", "").startswith("application/json")
    return request.method == "POST" and is_from_elsewhere and not was_preflighted


async def _access(request: Request) -> Access:
    host = Host.of(request)
    if host.authenticate and _is_forgeable(request):
        raise HandrailError("PERMISSION_DENIED", "a request from another site must have Content-Type: application/json")
    return host.admit(request, await host.identify(request))


# A route's parameter of this type authenticates the request, and is the runtime as that caller may use it.
CallerAccess = Annotated[Access, Depends(_access)]
