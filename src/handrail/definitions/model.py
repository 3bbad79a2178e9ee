"""The one seam between the loop and a language model."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from msgspec import Struct

from handrail.messages import Message, ToolCall


class ToolSpec(Struct, frozen=True):
    """A tool as a model is shown it. `parameters` is the JSON Schema of an object."""

    name: str
    description: str
    parameters: Mapping[str, Any]


class ModelRequest(Struct, frozen=True):
    """Everything that an agent's model is sent.

    Each call in `messages` is followed by exactly one result. `step` counts the responses that this agent has
    given since the turn began or it took over, and `continuations` holds what the model attached to those
    responses, by their message's `at`. `output` is the JSON Schema of a typed answer. `size` is in bytes.
    """

    agent: str
    instructions: str
    tools: tuple[ToolSpec, ...]
    messages: Sequence[Message]
    step: int = 0
    settings: Mapping[str, Any] = {}
    output: Mapping[str, Any] | None = None
    require_tool: bool = False
    continuations: Mapping[int, str] = {}
    size: int = 0


class ModelResponse(Struct, frozen=True):
    """A model's answer. A typed answer is JSON in `text`. `cost_micros` is None if the price is unknown.

    `continuation` is private to the model, such as signed reasoning. It never reaches another agent.
    """

    text: str = ""
    calls: tuple[ToolCall, ...] = ()
    cost_micros: int | None = None
    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    continuation: str | None = None


class TextStream(Protocol):
    """Where a model sends its text as it arrives."""

    def write(self, text: str) -> None: ...

    def discard(self) -> None:
        """Takes back what was written, before a retry."""


class Model(ABC):
    """A language model. Its grant is `model:<name>`."""

    name: str
    context_window: int | None = None
    accepts_history: bool = True

    @abstractmethod
    async def respond(self, request: ModelRequest, stream: TextStream | None) -> ModelResponse:
        """Answers, with its own timeouts and retries, or raises `ModelError`."""

    def worst_cost(self, request: ModelRequest) -> int | None:
        """The most that this request can cost in micro-dollars, or None if the price is unknown."""
        return None

    async def aclose(self) -> None:
        """Releases connections. The model may be used again afterwards, on another event loop too."""
        return


def model_name(model: Any) -> str | None:
    """The name in a model's grant, for a string, a `Model` or a pydantic-ai model; None for anything else."""
    if isinstance(model, str):
        return model or None
    if isinstance(model, Model):
        return model.name
    if hasattr(model, "system") and hasattr(model, "model_name"):
        return f"{model.system}:{model.model_name}"
    return None
