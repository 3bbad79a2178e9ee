"""Models that play steps in place of a real one."""

import re
from collections.abc import Callable, Iterable
from inspect import isawaitable
from typing import Any

from msgspec import Struct

from handrail.definitions.agent import Agent, agent_name
from handrail.definitions.graph import HANDOFF_TOOL
from handrail.definitions.model import Model, ModelRequest, ModelResponse, TextStream
from handrail.definitions.shape import json_text
from handrail.definitions.tool import Tool
from handrail.errors import ModelError
from handrail.messages import ToolCall

_WORD = re.compile(r"\s*\S+|\s+")


class _HandoffTo(Struct, frozen=True):
    agent: str
    arguments: str

    def as_call(self, request: ModelRequest) -> ToolCall:
        own_tool = f"{HANDOFF_TOOL}.{self.agent}"
        if self.arguments != "{}" or any(spec.name == own_tool for spec in request.tools):
            return ToolCall(own_tool, self.arguments)
        return ToolCall(HANDOFF_TOOL, json_text({"agent": self.agent}))


class Step(Struct, frozen=True):
    """One model response."""

    text: str = ""
    calls: tuple[ToolCall | _HandoffTo, ...] = ()


def say(output: Any) -> Step:
    """An answer: text, or a value of the agent's output type."""
    return Step(output if isinstance(output, str) else json_text(output))


def call(tool: Tool | Agent[Any] | str, /, **arguments: Any) -> Step:
    """A call of a tool, or of a child."""
    return Step("", (ToolCall(tool if isinstance(tool, str) else tool.name, json_text(arguments)),))


def handoff_to(agent: Agent[Any] | str, /, **input: Any) -> Step:
    """A request for a handoff, with the target's input or the fields of a packet."""
    return Step("", (_HandoffTo(agent_name(agent), json_text(input)),))


def together(*steps: Step) -> Step:
    """Several steps as one response."""
    return Step("".join(step.text for step in steps), tuple(each for step in steps for each in step.calls))


class FunctionModel(Model):
    """`fn(request)` gives each step. It keeps no position, so it serves restarts and load."""

    def __init__(
        self, fn: Callable[[ModelRequest], Any], *, name: str = "scripted", cost_micros: int = 0, record: bool = True
    ) -> None:
        self.name = name
        self.cost_micros = cost_micros
        self.requests: list[ModelRequest] = []
        self._fn = fn
        self._record = record

    def worst_cost(self, request: ModelRequest) -> int:
        return self.cost_micros

    async def respond(self, request: ModelRequest, stream: TextStream | None) -> ModelResponse:
        if self._record:
            self.requests.append(request)
        step = self._fn(request)
        if not isinstance(step, Step):
            step = await step if isawaitable(step) else step
            if not isinstance(step, Step):
                raise ModelError(
                    f"its model gave a {type(step).__name__}; use say(), call(), handoff_to() or together()"
                )
        if stream:
            for word in _WORD.findall(step.text):
                stream.write(word)
        calls = [each if isinstance(each, ToolCall) else each.as_call(request) for each in step.calls]
        return ModelResponse(step.text, tuple(calls), self.cost_micros)


class ScriptedModel(FunctionModel):
    """Plays the steps in order. Running out fails the run."""

    def __init__(
        self, steps: Iterable[Step], *, name: str = "scripted", cost_micros: int = 0, record: bool = True
    ) -> None:
        super().__init__(self._next_step, name=name, cost_micros=cost_micros, record=record)
        self._steps = iter(list(steps))

    def _next_step(self, request: ModelRequest) -> Step:
        step = next(self._steps, None)
        if step is None:
            raise ModelError("its model's script has run out of steps")
        return step
