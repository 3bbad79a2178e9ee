"""Hosted models, reached through pydantic-ai's model layer."""

from typing import Any

from handrail.definitions.model import Model, ModelRequest, ModelResponse, TextStream, model_name
from handrail.errors import invalid_config


class HostedModel(Model):
    def __init__(self, model: Any) -> None:
        name = model_name(model)
        if name is None or not all(name.partition(":")):
            raise invalid_config('a model is a "provider:name" string, a handrail Model or a pydantic-ai model')
        self.name = name

    async def respond(self, request: ModelRequest, stream: TextStream | None) -> ModelResponse:
        raise NotImplementedError
