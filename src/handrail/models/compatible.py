"""Models on any server that speaks OpenAI's Chat Completions, such as Ollama, vLLM and llama.cpp."""

import asyncio
import json
import os
import re
from base64 import b64encode
from importlib import import_module
from typing import Any

import msgspec
lazy import httpx2
lazy import openai

from handrail.definitions.addresses import address_and_login, base_and_query
from handrail.definitions.model import ModelRequest
from handrail.errors import invalid_config, needs_extra
from handrail.messages import Media
from handrail.models import failures
from handrail.models.adapter import Adapter, Relay, Reply, server_of
from handrail.models.prices import Prices, Tariff
from handrail.models.rendering import Prompt, is_image_or_pdf
lazy from handrail.models.chat_format import ReplyReader, request_fields

_CONNECT_SECONDS = 10
_encode = msgspec.json.Encoder(enc_hook=dict).encode


class OpenAICompatible(Adapter["openai.AsyncOpenAI"]):
    """The model called `name` on the server at `base_url`. The environment's OpenAI credentials are never sent."""

    _extra = "openai"

    def __init__(
        self,
        name: str,
        *,
        base_url: str,
        api_key: str | None = None,
        context_window: int | None = None,
        prices: Prices | None = None,
        timeout: float = 300,
        retries: int = 2,
    ) -> None:
        if not isinstance(name, str) or not name.strip():
            raise invalid_config("OpenAICompatible takes the model's name on its server as its first argument")
        address, self._login = address_and_login(f'model "{name}": base_url=', base_url)
        self._base_url, query = base_and_query(address)
        self._path = f"/chat/completions?{query}" if query else "/chat/completions"
        if api_key is not None and not (isinstance(api_key, str) and re.fullmatch(r"[ -~]*", api_key.strip())):
            raise invalid_config(f'model "{name}": api_key= is one line of ASCII text; check how it was copied')
        super().__init__(name, context_window, prices, timeout, retries)
        self._api_key = (api_key or "").strip()

    def _look_up(self) -> Tariff | None:
        # Every listed provider uses TLS, so a local server does not pay for loading the list.
        return Tariff.listed(self.name, url=self._base_url) if self._base_url.startswith("https:") else None

    def _takes(self, media: Media) -> bool:
        return is_image_or_pdf(media) and (media.data is not None or media.media_type.startswith("image/"))

    async def _open(self) -> openai.AsyncOpenAI:
        return await asyncio.to_thread(self._build_client)

    def _build_client(self) -> openai.AsyncOpenAI:
        with needs_extra(self._extra, self._owner):
            # Loaded now, so that it happens off the event loop and a missing extra is named.
            import_module("openai")
            import_module("handrail.models.chat_format")

        # The client fills whatever is left unset from OPENAI_* variables, which are meant for OpenAI alone.
        key = self._api_key or "none"
        ambient = [line.partition(":")[0].strip() for line in os.environ.get("OPENAI_CUSTOM_HEADERS", "").split("\n")]
        omitted = [name for name in ambient if name and name.lower() not in ("authorization", "content-type")]
        headers: dict[str, Any] = dict.fromkeys([*omitted, "OpenAI-Organization", "OpenAI-Project"], openai.omit)
        basic = self._login and f"Basic {b64encode(':'.join(self._login).encode()).decode()}"
        return openai.AsyncOpenAI(
            base_url=self._base_url,
            api_key=key,
            admin_api_key="",
            default_headers=headers | {"Authorization": basic or f"Bearer {key}"},
            max_retries=0,
            timeout=openai.Timeout(None, connect=_CONNECT_SECONDS),
        )

    async def _close(self, client: openai.AsyncOpenAI) -> None:
        await client.close()

    def _settings(self, request: ModelRequest) -> dict[str, Any]:
        settings = super()._settings(request)
        settings |= settings.pop("extra_body", {})
        if isinstance(reasoning := settings.get("reasoning"), bool | str):
            del settings["reasoning"]
            settings["reasoning_effort"] = {True: "medium", False: "none"}.get(reasoning, reasoning)  # type: ignore[arg-type]
        if "stop_sequences" in settings:
            settings["stop"] = settings.pop("stop_sequences")
        if "max_completion_tokens" in settings:
            settings["max_tokens"] = settings["max_completion_tokens"]
        return settings

    def _body(self, fields: dict[str, Any], settings: dict[str, Any], *, streamed: bool) -> bytes:
        # OpenAI's reasoning models refuse the older name, which is the only one that most other servers know.
        newer = "max_completion_tokens" in settings or re.search(r"\bopenai\.(azure\.)?com/", self._base_url)
        if newer and "max_tokens" in settings:
            settings["max_completion_tokens"] = settings.pop("max_tokens")
        if "tools" not in fields:
            settings.pop("parallel_tool_calls", None)
        if streamed:
            settings.setdefault("stream_options", {"include_usage": True})
        try:
            return _encode({**settings, "model": self.name, "stream": streamed, **fields})
        except TypeError, ValueError:
            raise invalid_config(f'model "{self.name}": an agent\'s settings hold a value that is not JSON') from None

    async def _attempt(
        self, client: openai.AsyncOpenAI, prompt: Prompt, settings: dict[str, Any], stream: Relay | None
    ) -> Reply:
        options: openai.RequestOptions = {"headers": settings.pop("extra_headers", {})}
        body = self._body(request_fields(prompt), settings, streamed=stream is not None)
        reader = ReplyReader(stream)
        # The low-level `post` skips the client's typed models, which cost more CPU than the rest of a call.
        try:
            if stream is None:
                reader.add(json.loads(await client.post(self._path, cast_to=bytes, content=body, options=options)))
            else:
                chunks = await client.post(
                    self._path,
                    cast_to=object,
                    content=body,
                    options=options,
                    stream=True,
                    stream_cls=openai.AsyncStream[object],
                )
                async with chunks:
                    async for chunk in chunks:
                        reader.add(chunk)
            return reader.reply()
        except openai.APIStatusError as error:
            wait = failures.retry_after(error.response.headers)
            secret = self._login[1] if self._login else self._api_key
            raise failures.http_failure(error.status_code, wait, error.body, [secret]) from None
        except openai.APIConnectionError as error:
            if isinstance(error.__cause__, httpx2.ConnectError | httpx2.ConnectTimeout | httpx2.ProxyError):
                raise failures.unreachable(server_of(self._base_url)) from None
            raise failures.broken_off() from None
        except openai.APIError:  # An error event in the middle of a stream.
            raise failures.broken_off() from None
        except ValueError, RecursionError:
            raise failures.unreadable() from None
