"""Adapters for real models. Importing this loads no extra."""

from typing import Any

from handrail.definitions.model import Model, ModelRequest, ModelResponse, TextStream, ToolSpec
from handrail.errors import ModelError
from handrail.models.compatible import OpenAICompatible
from handrail.models.hosted import HostedModel
from handrail.models.prices import Prices

__all__ = [
    "HostedModel",
    "Model",
    "ModelError",
    "ModelRequest",
    "ModelResponse",
    "OpenAICompatible",
    "Prices",
    "TextStream",
    "ToolSpec",
    "resolve_model",
]


def resolve_model(model: Any) -> Model:
    """The `Model` for what an agent was given: itself, a "provider:name" string or a pydantic-ai model."""
    return model if isinstance(model, Model) else HostedModel(model)
