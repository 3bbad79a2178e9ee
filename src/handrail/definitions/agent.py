"""Agents, and the edges between them."""

from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

from handrail.definitions.checks import check_count, check_function, check_name, check_type, listed, settle
from handrail.definitions.contract import Contract
from handrail.definitions.filters import Filter, History, LastTurns, Redact, WithoutTools
from handrail.definitions.model import model_name
from handrail.definitions.policy import Limits
from handrail.definitions.tool import Approval, Tool, check_approval
from handrail.errors import invalid_config

OnReject = Literal["repair", "escalate", "stop"]

HOOK_NAMES = (
    "before_execution",
    "before_step",
    "before_model_call",
    "before_tool_call",
    "after_tool_call",
    "after_step",
    "on_complete",
    "on_error",
)


@dataclass(frozen=True, eq=False, repr=False)
class Agent[Output = str]:
    """A model with instructions, tools, and the agents to which it may hand a conversation."""

    name: str
    _: KW_ONLY
    model: Any
    instructions: str | Callable[..., Any] = ""
    description: str = ""
    tools: Sequence[Tool | Child] = ()
    handoffs: Sequence[Handoff | Agent[Any] | str] = ()
    input: Any = None
    output: type[Output] = str  # type: ignore[assignment]
    settings: Mapping[str, Any] | None = None
    must_handoff: bool = False
    input_guards: Sequence[Callable[..., Any]] = ()
    output_guards: Sequence[Callable[..., Any]] = ()
    hooks: Sequence[object] = ()
    version: str = "1"

    def __post_init__(self) -> None:
        check_name("agent", self.name)
        owner = f"agent {self.name}"
        if model_name(self.model) is None and not isinstance(self, Person):
            raise invalid_config(f'{owner}: model must be a "provider:name" string or a model object')
        check_type(owner, "instructions", self.instructions, str | Callable, "text or a function")
        check_type(owner, "description", self.description, str, "text")
        check_type(owner, "must_handoff", self.must_handoff, bool, "True or False")
        check_type(owner, "settings", self.settings, Mapping | None, "a dict")
        targets = listed(owner, "handoffs", self.handoffs, Handoff | Agent | str, "agents, their names or Handoffs")
        settle(
            self,
            tools=listed(owner, "tools", self.tools, Tool | Child, "@tool functions or agent.as_tool()"),
            handoffs=tuple(each if isinstance(each, Handoff) else Handoff(each) for each in targets),
            settings=frozendict(deepcopy(dict(self.settings or {}))),
            input_guards=listed(owner, "input_guards", self.input_guards, Callable, "functions"),
            output_guards=listed(owner, "output_guards", self.output_guards, Callable, "functions"),
            hooks=listed(owner, "hooks", self.hooks, object, "hook objects"),
        )
        for setting in ("context_window", "max_tokens"):
            check_count(owner, f"settings[{setting!r}]", (self.settings or {}).get(setting, 1), least=1)
        for hook in self.hooks:
            if not any(hasattr(hook, name) for name in HOOK_NAMES):
                raise invalid_config(f"{owner}: hook {hook!r} needs a method named one of {', '.join(HOOK_NAMES)}")
        if self.must_handoff and not self.handoffs:
            raise invalid_config(f"{owner}: must_handoff needs at least one target in handoffs")

    def as_tool(self, grants: Sequence[str] | None = None, limits: Limits | None = None) -> Child:
        """This agent as a tool of another, which gives it an input and gets its answer."""
        owner = f"child {self.name}"
        check_type(owner, "limits", limits, Limits | None, "Limits")
        return Child(self, None if grants is None else listed(owner, "grants", grants), limits)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r})"


class Person(Agent[str]):
    """People as a handoff target. They may release the thread to an agent that held it, or along `handoffs`."""

    def __init__(
        self, name: str, *, description: str = "", handoffs: Sequence[Handoff | Agent[Any] | str] = ()
    ) -> None:
        super().__init__(name, model=None, description=description, handoffs=handoffs)


@dataclass(frozen=True, eq=False)
class Child:
    """What `Agent.as_tool` makes."""

    agent: Agent[Any]
    grants: tuple[str, ...] | None
    limits: Limits | None

    @property
    def name(self) -> str:
        return self.agent.name

    @property
    def needs(self) -> frozenset[str]:
        return frozenset((f"tool:{self.name}", "agent:delegate"))


@dataclass(frozen=True, eq=False)
class Handoff:
    """An edge: who may be handed the conversation, what crosses, and what they may do with it."""

    target: Agent[Any] | str
    _: KW_ONLY
    grants: Sequence[str] | None = None
    description: str | None = None
    history: History | None = None
    new_thread: bool = False
    contract: Contract | None = None
    on_reject: OnReject = "repair"
    when: Callable[..., Any] | None = None
    on_handoff: Callable[..., Any] | None = None
    approval: Approval = False
    media: bool = False

    def __post_init__(self) -> None:
        check_type("Handoff", "target", self.target, Agent | str, "an agent or its name")
        owner = f"handoff to {self.target_name}"
        if self.on_reject not in ("repair", "escalate", "stop"):
            raise invalid_config(f'{owner}: on_reject must be "repair", "escalate" or "stop", not {self.on_reject!r}')
        check_type(owner, "contract", self.contract, Contract | None, "a Contract")
        check_type(owner, "description", self.description, str | None, "text")
        check_type(owner, "new_thread", self.new_thread, bool, "True or False")
        check_type(owner, "media", self.media, bool, "True or False")
        check_function(owner, "when", self.when)
        check_function(owner, "on_handoff", self.on_handoff)
        check_approval(owner, self.approval)
        if self.grants is not None:
            settle(self, grants=listed(owner, "grants", self.grants))
        if isinstance(self.history, list):
            settle(self, history=tuple(self.history))
        for each in self.filters:
            known = isinstance(each, LastTurns | WithoutTools | Redact) or each in ("full", "reference", "none")
            if getattr(each, "__module__", "") == "handrail.history" or not (known or callable(each)):
                raise invalid_config(
                    f'{owner}: history takes "full", "reference", "none", a function or a filter such as'
                    f" without_tools(), not {getattr(each, '__name__', each)!r}"
                )

    @property
    def target_name(self) -> str:
        return self.target if isinstance(self.target, str) else self.target.name

    @property
    def filters(self) -> tuple[Filter, ...]:
        """`history` as a list. What reaches a new thread is reference material unless it says otherwise."""
        if self.history is None:
            return ("none" if self.contract else "reference" if self.new_thread else "full",)
        given: tuple[Any, ...] = self.history if isinstance(self.history, tuple) else (self.history,)
        if self.contract and all(isinstance(each, Redact) for each in given):
            return ("none", *given)  # Adding a redaction must never let more across.
        if self.new_thread and not any(isinstance(each, str) for each in given):
            return (*given, "reference")
        return given


@dataclass(frozen=True)
class Transfer:
    """Returned by a tool to ask for a handoff. It goes through the same gate as a model's request."""

    to: Agent[Any] | str
    input: Any = None
    _: KW_ONLY
    packet: Any = None


def agent_name(agent: Agent[Any] | str) -> str:
    return agent.name if isinstance(agent, Agent) else agent
