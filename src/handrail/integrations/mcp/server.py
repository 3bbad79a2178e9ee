"""An MCP server, and the tools that an application takes from it."""

import asyncio
import logging
import os
import re
import sys
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, TypedDict, Unpack

import httpx2
from mcp import MCPError, StdioServerParameters, stdio_client
from mcp.client.streamable_http import streamable_http_client
from mcp_types import INVALID_PARAMS, CallToolResult, TextContent
from mcp_types import Tool as Listed

from handrail.definitions.addresses import checked_headers, checked_url
from handrail.definitions.checks import check_name, check_seconds, check_type, listed
from handrail.definitions.context import Context
from handrail.definitions.policy import Limits
from handrail.definitions.tool import Approval, Effect, Tool
from handrail.errors import ToolError, invalid_config, suggestion
from handrail.integrations.mcp.connection import Connections, Transport, Unusable, describe
from handrail.integrations.mcp.values import SchemaArguments, result_text, result_value

log = logging.getLogger("handrail.mcp")

IDEMPOTENCY_KEY = "handrail/idempotencyKey"
# A server that never gets as far as the call must be given up on before the tool's own timeout, which would
# leave a write's outcome unknown.
_SHARE_FOR_CHECKING = 0.8
_MAX_ERROR_CHARACTERS = 4000


class ToolOptions(TypedDict, total=False):
    """As for `@tool`."""

    idempotent: bool | float
    reconcile: Callable[..., Any] | None
    approval: Approval
    capabilities: Sequence[str]
    cost_micros: int
    timeout: float
    version: str


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class _McpTool(Tool):
    connections: Connections

    async def aclose(self) -> None:
        await self.connections.close()


class McpServer:
    """A server that `command` starts, or that answers at `url`.

    Its tools are listed once, when the first is asked for, which blocks for up to `connect_timeout` seconds.
    It is connected again at the first call, and stays so until the runtime closes.
    """

    def __init__(
        self,
        name: str,
        *,
        command: Sequence[str | os.PathLike[str]] | None = None,
        env: Mapping[str, str] | None = None,
        cwd: str | os.PathLike[str] | None = None,
        url: str | None = None,
        headers: Mapping[str, str] | None = None,
        connect_timeout: float = 30,
    ) -> None:
        check_name("MCP server", name)
        self.name = name
        self._owner = owner = f"MCP server {name}"
        check_seconds(owner, "connect_timeout", connect_timeout)
        self._connect_timeout = connect_timeout
        if command and url is None and headers is None:
            self._connections = Connections(_over_stdio(owner, command, env, cwd))
        elif url is not None and command is None and env is None and cwd is None:
            self._connections = Connections(
                partial(_over_http, checked_url(owner, url), checked_headers(owner, headers))
            )
        else:
            raise invalid_config(f"{owner}: give either command= (with env= and cwd=) or url= (with headers=)")

    def tool(
        self,
        server_name: str,
        /,
        *,
        effect: Effect = "write",
        name: str | None = None,
        description: str | None = None,
        atomic: bool = False,
        **options: Unpack[ToolOptions],
    ) -> Tool:
        """One of the server's tools. `atomic` says that a write which reports an error has changed nothing."""
        pinned = self._pinned(server_name)
        errors_are_final = atomic or effect != "write"

        async def call_mcp_tool(ctx: Context, /, **arguments: Any) -> Any:
            return await self._call(pinned, arguments, ctx.idempotency_key, tool.timeout, errors_are_final)

        # The version puts in a run's fingerprint what the function's name cannot.
        options["version"] = f"{options.get('version', '1')} {self.name} {server_name} {errors_are_final}"
        tool = _McpTool(
            name or _as_name(server_name),
            call_mcp_tool,
            description=(pinned.description or "") if description is None else description,
            arguments=SchemaArguments(pinned.input_schema, f"{self._owner}, tool {server_name!r:.130}"),
            effect=effect,
            takes_context=True,
            connections=self._connections,
            **options,
        )
        return tool

    def tools(
        self, *, reads: Sequence[str] = (), prefix: str = "", atomic: bool = False, **options: Unpack[ToolOptions]
    ) -> list[Tool]:
        """All of the server's tools. Those not named in `reads` are writes, whatever the server says of them."""
        reading = {self._pinned(name).name for name in listed(self._owner, "reads", reads)}
        return [
            self.tool(
                name,
                effect="read" if name in reading else "write",
                name=_as_name(prefix + name),
                atomic=atomic,
                **options,
            )
            for name in sorted(self._listing)
        ]

    def __repr__(self) -> str:
        return f"McpServer({self.name!r})"

    def _pinned(self, name: str) -> Listed:
        check_type(self._owner, "a tool's name", name, str, "text")
        if name not in self._listing:
            nearest = suggestion(name, filter(str.isprintable, self._listing))
            raise invalid_config(f"{self._owner} has no tool {name!r}{nearest}")
        return self._listing[name]

    @cached_property
    def _listing(self) -> dict[str, Listed]:
        async def list_and_leave() -> dict[str, Listed]:
            try:
                return await self._list(self._connect_timeout)
            finally:
                await self._connections.close()

        # A thread of its own serves callers with an event loop and without.
        with ThreadPoolExecutor(1) as thread:
            try:
                return thread.submit(asyncio.run, list_and_leave()).result()
            except Unusable as error:
                raise invalid_config(
                    f"{self._owner}: its tools could not be listed ({error}); check its command, or its url and headers"
                ) from None

    async def _list(self, seconds: float) -> dict[str, Listed]:
        async def attempt() -> dict[str, Listed]:
            async with self._connections.borrowed() as connection:
                return await connection.listing()

        try:
            async with asyncio.timeout(seconds):
                if self._connections.is_connected:
                    with suppress(Exception):  # The server may have gone, and come back, since the last call.
                        return await attempt()
                return await attempt()
        except Exception as error:
            raise Unusable(describe(error)) from None

    async def _call(
        self, pinned: Listed, arguments: dict[str, Any], key: str, timeout: float, errors_are_final: bool
    ) -> Any:
        await self._check_unchanged(pinned, min(self._connect_timeout, timeout * _SHARE_FOR_CHECKING))
        try:
            async with self._connections.borrowed() as connection:
                client = await connection.client()
                meta: Any = {IDEMPOTENCY_KEY: key}
                try:
                    result = await client.call_tool(pinned.name, arguments, meta=meta)
                except MCPError as error:
                    if error.code != INVALID_PARAMS:
                        raise
                    # Many servers refuse arguments so. It is an answer, and no reason to end the server.
                    result = CallToolResult(content=[TextContent(text=error.message)], is_error=True)
        except Exception as error:
            raise Unusable(f"{self._owner} gave no result: {describe(error)}") from None
        if not result.is_error:
            return result_value(result)
        said = result_text(result)[:_MAX_ERROR_CHARACTERS] or "The tool failed."
        if errors_are_final:
            raise ToolError(said)
        # Servers report an exception from halfway through a write in the same way as a refusal to begin it.
        raise Unusable(f"{self._owner} reported an error from a write that is not atomic=True: {said!r}")

    async def _check_unchanged(self, pinned: Listed, seconds: float) -> None:
        """Asks before every call, as a server need not announce a change. It also shows that the server is there."""
        try:
            today = (await self._list(seconds)).get(pinned.name)
        except Unusable as error:
            fault = f"is unavailable ({error})"
        else:
            if today and (today.description, today.input_schema) == (pinned.description, pinned.input_schema):
                return
            fault = f"has {'changed' if today else 'removed'} this tool since the application started"
        log.warning("%r was not called: %s %s", pinned.name, self._owner, fault)
        raise ToolError(f"Not run: {self._owner} {fault}.")


def _as_name(server_name: str) -> str:
    name = re.sub(r"[^A-Za-z0-9_.-]", "_", server_name)
    return name if name[:1].isalpha() else f"tool_{name}"


def _over_stdio(
    owner: str,
    command: Sequence[str | os.PathLike[str]],
    env: Mapping[str, str] | None,
    cwd: str | os.PathLike[str] | None,
) -> Transport:
    program, *arguments = map(os.fspath, listed(owner, "command", command, str | os.PathLike, "words"))
    for variable, value in (env or {}).items():
        check_type(owner, f"env[{variable!r}]", value, str, "text")
    parameters = StdioServerParameters(
        command=program, args=arguments, env=dict(env or {}), cwd=os.path.abspath(cwd or ".")
    )
    # A child needs a real file for its stderr, which a notebook's `sys.stderr` is not.
    return partial(stdio_client, parameters, sys.__stderr__ or sys.stderr)


@asynccontextmanager
async def _over_http(url: str, headers: dict[str, str]) -> AsyncIterator[Any]:
    refusals: list[int] = []

    async def note_refusal(response: httpx2.Response) -> None:
        if response.status_code in (401, 403):
            refusals.append(response.status_code)

    # Each call has its tool's timeout. The SDK's bound on an event is less than a result may rightly take.
    async with httpx2.AsyncClient(headers=headers, timeout=None, event_hooks={"response": [note_refusal]}) as http:
        try:
            async with streamable_http_client(
                url, http_client=http, max_sse_event_size=8 * Limits().max_context_bytes
            ) as streams:
                yield streams
        except Exception:
            if refusals:
                raise Unusable(f"it refused the credentials with HTTP {refusals[0]}") from None
            raise
