"""Adapters for real models. Importing this loads no extra."""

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
]
