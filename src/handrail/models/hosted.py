"""Hosted models, reached through pydantic-ai's model layer."""

import asyncio
import re
from typing import Any
from urllib.parse import urlsplit

lazy from pydantic_ai.models import Model as LibraryModel

from handrail.definitions.model import ModelRequest, model_name
from handrail.definitions.unlogged import keep_out_of_logs
from handrail.errors import invalid_config, needs_extra
from handrail.messages import Media
from handrail.models.adapter import Adapter, Relay, Reply
from handrail.models.prices import Prices, Tariff
from handrail.models.rendering import Prompt, is_image_or_pdf
lazy from handrail.models.hosted_format import ask

_MODEL_STRING = re.compile(r"[\w/-]+:\S+")

# These would have the provider add history of its own, which no edge has filtered.
_POINTERS = ("openai_previous_response_id", "openai_conversation_id")

# Providers whose client cannot be told, for one request, to leave retrying to us.
_OWN_RETRIES = ("bedrock", "huggingface", "xai")


class HostedModel(Adapter["LibraryModel"]):
    """A "provider:name" string or a pydantic-ai model. Agents take either directly; wrap one to set these options."""

    _extra = "models"

    def __init__(
        self,
        model: Any,
        *,
        context_window: int | None = None,
        prices: Prices | None = None,
        timeout: float = 300,
        retries: int = 2,
    ) -> None:
        name = model_name(model)
        if isinstance(model, str) and not _MODEL_STRING.fullmatch(model):
            raise invalid_config(f'model "{model}" is not of the form "provider:name", such as "openai:gpt-5.4-mini"')
        if name is None or not (isinstance(model, str) or hasattr(model, "request_stream")):
            kinds = 'a "provider:name" string, a handrail.models.Model or a pydantic-ai model'
            raise invalid_config(f"a model is {kinds}, not {type(model).__name__}")
        super().__init__(name, context_window, prices, timeout, retries)
        self._model = model
        self._provider, _, self._model_id = name.partition(":")

    def _look_up(self) -> Tariff | None:
        url = getattr(self._model, "base_url", None)
        by_address = Tariff.listed(self._model_id, url=url) if url else None
        return by_address or Tariff.listed(self._model_id, provider=self._provider.removeprefix("gateway/"))

    def _takes(self, media: Media) -> bool:
        return is_image_or_pdf(media) or (
            "google" in self._provider and media.media_type.startswith(("audio/", "video/"))
        )

    def _settings(self, request: ModelRequest) -> dict[str, Any]:
        # A pydantic-ai model's own `timeout` is for its HTTP client, which still gets it.
        own = {key: value for key, value in (getattr(self._model, "settings", None) or {}).items() if key != "timeout"}
        settings = {"cache": True, **own, **super()._settings(request)}
        if "reasoning" in settings:
            settings["thinking"] = settings.pop("reasoning")
        if self._provider in ("openai", "openai-responses"):
            settings.setdefault("openai_store", False)
        return settings | {pointer: None for pointer in _POINTERS if pointer in settings}

    async def _open(self) -> LibraryModel:
        # Importing a provider's client takes seconds, and finding its credentials may read files.
        model = await asyncio.to_thread(self._build_model)
        return await model.__aenter__()

    def _build_model(self) -> LibraryModel:
        with needs_extra(self._extra, self._owner):
            from handrail.models.hosted_format import build_model
        model = build_model(self._model) if isinstance(self._model, str) else self._model
        address = urlsplit(model.base_url or "")
        # Providers' clients add their path at the very end of an address, even after a query.
        if address.username is not None or address.query:
            raise invalid_config(
                f'model "{self.name}": its provider\'s address cannot hold a password or a query;'
                ' put an Authorization header in "extra_headers" in the agent\'s settings'
            )
        keep_out_of_logs(model.base_url or "")
        return model

    async def _close(self, client: LibraryModel) -> None:
        await client.__aexit__(None, None, None)

    async def _attempt(
        self, client: LibraryModel, prompt: Prompt, settings: dict[str, Any], stream: Relay | None
    ) -> Reply:
        if not any(provider in client.system for provider in _OWN_RETRIES):
            settings["max_retries"] = 0
        return await ask(client, prompt, settings, stream)
