"""What both adapters share: connections, timeouts, retries and the bill."""

import asyncio
from abc import abstractmethod
from asyncio import sleep
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from random import uniform
from typing import Any, ClassVar
from urllib.parse import urlsplit

from handrail.definitions.addresses import checked_headers
from handrail.definitions.checks import check_count, check_seconds, check_type
from handrail.definitions.model import Model, ModelRequest, ModelResponse, TextStream
from handrail.errors import HandrailError, ModelError, needs_extra
from handrail.messages import Media, ToolCall, media_bytes, storable
from handrail.models.failures import Failure, log
from handrail.models.prices import Prices, Tariff
from handrail.models.rendering import Prompt, with_fewer_files

_FIRST_BACKOFF_SECONDS = 0.5
_LONGEST_WAIT_SECONDS = 60

# A call can be reserved only if its reply is bounded, so a model that costs money always has a `max_tokens`.
_MAX_TOKENS = 8192
_MAX_TOKENS_WITH_REASONING = 32_000

# Allowances for input tokens that a request's size in bytes does not bound.
_PREAMBLE_TOKENS = 1024
_IMAGE_TOKENS = 50_000
_LARGEST_WINDOW = 2_000_000

# The settings that Handrail itself reads.
_CHECKS: dict[str, Callable[[str, str, object], None]] = {
    "max_tokens": partial(check_count, least=1),
    "max_completion_tokens": partial(check_count, least=1),
    "max_retries": check_count,
    "timeout": check_seconds,
    "extra_body": partial(check_type, kind=Mapping, wanted="a dict"),
}


@dataclass
class Reply:
    """One attempt's answer, still in the prompt's names. `usage` has genai-prices' fields, or is None if not sent."""

    text: str
    calls: Sequence[ToolCall]
    usage: Any
    served_as: Mapping[str, Any]
    reasoning: str | None


@dataclass
class _Connection[Client]:
    client: Client | None = None
    opening: asyncio.Lock = field(default_factory=asyncio.Lock)
    users: int = 0


class Relay:
    """Passes text on to the caller's stream, and remembers whether there is any to take back."""

    def __init__(self, stream: TextStream) -> None:
        self._stream = stream
        self._written = False

    def write(self, text: str) -> None:
        if text:
            self._written = True
            self._stream.write(storable(text))

    def discard(self) -> None:
        if self._written:
            self._written = False
            self._stream.discard()


class Adapter[Client](Model):
    """A model behind a client library. Nothing is imported, read or opened before its first use."""

    _extra: ClassVar[str]

    def __init__(
        self, name: str, context_window: int | None, prices: Prices | None, timeout: float, retries: int
    ) -> None:
        self.name = name
        self._owner = owner = f'model "{name}"'
        check_type(owner, "prices=", prices, Prices | None, "a handrail.models.Prices")
        check_seconds(owner, "timeout=", timeout)
        check_count(owner, "retries=", retries)
        if context_window is not None:
            check_count(owner, "context_window=", context_window, least=1)
            self.context_window = context_window
        self._prices = prices
        self._timeout = timeout
        self._retries = retries
        self._connections: dict[asyncio.AbstractEventLoop, _Connection[Client]] = {}

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r})"

    @abstractmethod
    async def _open(self) -> Client: ...

    @abstractmethod
    async def _close(self, client: Client) -> None: ...

    @abstractmethod
    async def _attempt(self, client: Client, prompt: Prompt, settings: dict[str, Any], stream: Relay | None) -> Reply:
        """Asks once, or raises `Failure`."""

    @abstractmethod
    def _takes(self, media: Media) -> bool: ...

    @abstractmethod
    def _look_up(self) -> Tariff | None: ...

    @cached_property
    def _listed(self) -> Tariff | None:
        with needs_extra(self._extra, self._owner):
            return self._look_up()

    @cached_property
    def _tariff(self) -> Tariff | None:
        with needs_extra(self._extra, self._owner):
            return Tariff.given(self._prices) if self._prices else self._listed

    @cached_property
    def _free(self) -> bool:
        return self._tariff is not None and self._tariff.most(1, 1, any_tier=False) == 0

    @cached_property
    def context_window(self) -> int | None:  # type: ignore[override]
        # A missing extra is reported when this model is called, not when another agent's history is fitted.
        with suppress(HandrailError):
            return self._listed.context_window if self._listed else None
        return None

    def _settings(self, request: ModelRequest) -> dict[str, Any]:
        settings = {key: value for key, value in request.settings.items() if value is not None}
        settings.pop("context_window", None)
        for key in settings.keys() & _CHECKS.keys():
            _CHECKS[key](self._owner, f"settings[{key!r}]", settings[key])
        if "extra_headers" in settings:
            settings["extra_headers"] = checked_headers(self._owner, settings["extra_headers"])
        return settings

    def _max_tokens(self, request: ModelRequest, settings: Mapping[str, Any]) -> int:
        if "max_tokens" in settings:
            return int(settings["max_tokens"])
        reasons = any(
            settings[key] not in (False, "none") for key in settings if "reasoning" in key or "thinking" in key
        )
        most = _MAX_TOKENS_WITH_REASONING if reasons else _MAX_TOKENS
        window = request.settings.get("context_window") or self.context_window
        return min(most, window // 4) if window else most

    def worst_cost(self, request: ModelRequest) -> int | None:
        if self._tariff is None:
            return None
        settings = self._settings(request)
        max_tokens = self._max_tokens(request, settings)
        files = tuple(item for message in request.messages for item in message.media if self._takes(item))
        # No token of text is shorter than a byte, but a file's size says nothing of its tokens.
        text = max(0, request.size - media_bytes(files))
        tokens = _PREAMBLE_TOKENS + text + len(str(request.output or "")) + len(request.continuations) * max_tokens
        tokens += sum(_IMAGE_TOKENS if item.media_type.startswith("image/") else _LARGEST_WINDOW for item in files)
        window = max(text, self.context_window or _LARGEST_WINDOW)
        any_tier = any(key.endswith(("service_tier", "speed", "inference_geo")) for key in settings)
        return self._tariff.most(min(tokens, window), max_tokens, any_tier=any_tier)

    async def respond(self, request: ModelRequest, stream: TextStream | None) -> ModelResponse:
        relay = None if stream is None else Relay(stream)
        async with self._connected() as client:
            settings = self._settings(request)
            if self._tariff and not self._free:
                settings["max_tokens"] = self._max_tokens(request, settings)
            prompt, reply, billed_before = await self._persist(client, request, settings, relay)
        text, calls = prompt.read(reply.text, reply.calls)
        if relay and text != reply.text:
            relay.discard()
            relay.write(text)
        usage = reply.usage
        cost = 0 if self._free else None
        if self._tariff and usage is not None and not billed_before:
            cost = self._tariff.cost(usage, reply.served_as)
        sent = written = cached = 0
        if usage is not None:
            sent, written, cached = usage.input_tokens, usage.output_tokens, usage.cache_read_tokens
        # Providers want reasoning back only with the calls that it led to.
        replayable = bool(calls) and len(calls) == len(reply.calls)
        continuation = prompt.seal(reply.reasoning) if reply.reasoning and replayable else None
        return ModelResponse(text, calls, cost, sent, written, cached, continuation)

    async def _persist(
        self, client: Client, request: ModelRequest, settings: dict[str, Any], relay: Relay | None
    ) -> tuple[Prompt, Reply, bool]:
        """The first good reply with its prompt, and whether a failed attempt before it may have been charged."""
        prompt = Prompt(request, self.name, self._takes)
        timeout = settings.pop("timeout", self._timeout)
        retries = settings.pop("max_retries", self._retries)
        attempts, billed = 0, False
        while True:
            try:
                async with asyncio.timeout(timeout):
                    return prompt, await self._attempt(client, prompt, dict(settings), relay), billed
            except TimeoutError:
                failure = Failure(f"did not answer within {timeout:g} seconds", retry=True, billed=True)
            except Failure as failed:
                failure = failed
            attempts += 1
            billed |= failure.billed
            if relay:
                relay.discard()
            problem = f'model "{self.name}" {failure.problem}'
            if not failure.retry or attempts > retries:
                if failure.of_content and (lighter := with_fewer_files(request, self._takes)):
                    log.warning("%s. Asking again without files from earlier turns.", problem)
                    request, prompt = lighter, Prompt(lighter, self.name, self._takes)
                    continue
                raise ModelError(problem + (f" (tried {attempts} times)" if attempts > 1 else ""), billed=billed)
            if failure.wait is not None and failure.wait > _LONGEST_WAIT_SECONDS:
                raise ModelError(f"{problem}; it asks to be tried again in {failure.wait:.0f} seconds", billed=billed)
            backoff = min(_FIRST_BACKOFF_SECONDS * 2 ** (attempts - 1), _LONGEST_WAIT_SECONDS) * uniform(0.5, 1)
            await sleep(backoff if failure.wait is None else failure.wait)

    @asynccontextmanager
    async def _connected(self) -> AsyncIterator[Client]:
        """This event loop's client. Runtimes may share a model, so `aclose` leaves a busy one to its last user."""
        loop = asyncio.get_running_loop()
        connection = self._connections.get(loop) or self._connections.setdefault(loop, _Connection())
        connection.users += 1
        try:
            async with connection.opening:
                if connection.client is None:
                    connection.client = await self._open()
            yield connection.client
        finally:
            connection.users -= 1
            if self._connections.get(loop) is not connection:
                await self._release(connection)

    async def _release(self, connection: _Connection[Client]) -> None:
        if connection.client is not None and not connection.users:
            await self._close(connection.client)

    async def aclose(self) -> None:
        if connection := self._connections.pop(asyncio.get_running_loop(), None):
            await self._release(connection)


def server_of(url: str) -> str:
    """An address without its password, path or query, any of which may hold a key."""
    return urlsplit(url).netloc.rpartition("@")[2]
