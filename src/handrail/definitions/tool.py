"""Tools: functions that a model may call, each with a declared effect."""

import inspect
from annotationlib import Format
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Annotated, Any, Literal, NotRequired, Protocol, TypedDict, get_type_hints

from pydantic import ConfigDict, Field, with_config
from pydantic.fields import FieldInfo

from handrail.definitions.checks import check_count, check_function, check_name, check_seconds, listed, settle
from handrail.definitions.context import Context
from handrail.definitions.shape import Shape, unaliased
from handrail.errors import invalid_config

Effect = Literal["none", "read", "write"]
Approval = bool | Literal["user"] | Callable[..., Any]

_DEFAULT_RETRY_SECONDS = 3600


class Arguments(Protocol):
    """A tool's parameters. `parse` gives keyword arguments, or raises `Misfit`."""

    schema: dict[str, Any]

    def parse(self, json_text: str) -> Any: ...


def check_approval(owner: str, approval: object) -> None:
    if not (isinstance(approval, bool) or approval == "user" or callable(approval)):
        raise invalid_config(f'{owner}: approval must be True, False, "user" or a function, not {approval!r}')


@dataclass(frozen=True, eq=False, repr=False)
class Tool:
    """What `@tool` makes. Calling it calls the function, with no checks."""

    name: str
    fn: Callable[..., Any]
    _: KW_ONLY
    description: str
    arguments: Arguments
    effect: Effect
    takes_context: bool = False
    idempotent: bool | float = False
    reconcile: Callable[..., Any] | None = None
    approval: Approval = False
    capabilities: Sequence[str] = ()
    cost_micros: int = 0
    timeout: float = 30
    version: str = "1"
    needs: frozenset[str] = field(init=False)
    is_async: bool = field(init=False)

    def __post_init__(self) -> None:
        check_name("tool", self.name)
        owner = f"tool {self.name}"
        if self.effect not in ("none", "read", "write"):
            raise invalid_config(f'{owner}: effect must be "none", "read" or "write", not {self.effect!r}')
        if not isinstance(self.idempotent, bool):
            check_seconds(owner, "idempotent", self.idempotent)
        check_function(owner, "reconcile", self.reconcile)
        check_approval(owner, self.approval)
        check_count(owner, "cost_micros", self.cost_micros)
        check_seconds(owner, "timeout", self.timeout)
        capabilities = listed(owner, "capabilities", self.capabilities)
        for capability in capabilities:
            if not capability or capability.startswith(("model:", "tool:", "effect:", "agent:")):
                raise invalid_config(f'{owner}: capability "{capability}" is reserved; use one like "payments:refund"')
        effect = () if self.effect == "none" else (f"effect:{self.effect}",)
        needs = frozenset((f"tool:{self.name}", *effect, *capabilities))
        settle(self, capabilities=capabilities, needs=needs, is_async=inspect.iscoroutinefunction(self.fn))

    @property
    def retry_seconds(self) -> float:
        """For how long after its first attempt a write may be tried again with the same key."""
        return _DEFAULT_RETRY_SECONDS if self.idempotent is True else self.idempotent

    async def aclose(self) -> None:
        """Frees what a subclass holds open, when a runtime closes. The tool may be used again afterwards."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.fn(*args, **kwargs)

    def __repr__(self) -> str:
        return f"Tool({self.name!r}, effect={self.effect!r})"


def tool(
    fn: None = None,
    /,
    *,
    effect: Effect | None = None,
    name: str | None = None,
    idempotent: bool | float = False,
    reconcile: Callable[..., Any] | None = None,
    approval: Approval = False,
    capabilities: Sequence[str] = (),
    cost_micros: int = 0,
    timeout: float = 30,
    version: str = "1",
) -> Callable[[Callable[..., Any]], Tool]:
    """Makes a function a tool. Its docstring and annotations are what the model is shown.

    `effect` is required, because it decides what happens after a crash inside the tool.
    """
    if fn is not None or effect is None:
        owner = f"tool {getattr(fn, '__name__', name or '')}".strip()
        raise invalid_config(f'{owner}: say what it does, with @tool(effect="none"), "read" or "write"')

    def decorate(function: Callable[..., Any]) -> Tool:
        tool_name = name or getattr(function, "__name__", "")
        takes_context, arguments = _read_signature(function, f"tool {tool_name}")
        return Tool(
            tool_name,
            function,
            description=inspect.getdoc(function) or "",
            arguments=arguments,
            effect=effect,
            takes_context=takes_context,
            idempotent=idempotent,
            reconcile=reconcile,
            approval=approval,
            capabilities=capabilities,
            cost_micros=cost_micros,
            timeout=timeout,
            version=version,
        )

    return decorate


def _read_signature(function: Callable[..., Any], owner: str) -> tuple[bool, Shape]:
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise invalid_config(f"{owner}: a tool returns its result; it cannot be a generator")
    parameters = list(inspect.signature(function, annotation_format=Format.FORWARDREF).parameters.values())
    hints = _parameter_types(function, parameters, owner)
    contexts = {name for name, hint in hints.items() if unaliased(hint) is Context}
    first = parameters[0].name if parameters else None
    takes_context = first in contexts or (first == "ctx" and first not in hints)
    fields: dict[str, Any] = {}
    for parameter in parameters[takes_context:]:
        annotation = hints.get(parameter.name, Any)
        if parameter.name in contexts:
            raise invalid_config(f"{owner}: make {parameter.name}, the Context, the first parameter")
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise invalid_config(f"{owner}: a model passes arguments by name, so it cannot fill {parameter}")
        if isinstance(parameter.default, FieldInfo):
            annotation = Annotated[annotation, parameter.default]
        elif parameter.default is not parameter.empty:
            annotation = NotRequired[Annotated[annotation, Field(default=parameter.default)]]
        fields[parameter.name] = annotation
    record = TypedDict("Arguments", fields)  # type: ignore[misc]
    return takes_context, Shape(with_config(ConfigDict(extra="forbid", allow_inf_nan=False))(record), owner)


def _parameter_types(function: Callable[..., Any], parameters: list[inspect.Parameter], owner: str) -> dict[str, Any]:
    # The return type is left out: it is never used, so it need not be importable at run time.
    def annotated() -> None: ...

    annotated.__annotations__ = {each.name: each.annotation for each in parameters if each.annotation is not each.empty}
    scope = getattr(inspect.unwrap(getattr(function, "func", function)), "__globals__", {})
    try:
        return get_type_hints(annotated, scope, include_extras=True)
    except NameError as error:
        raise invalid_config(f"{owner}: {error}; define the type at the top level of the tool's module") from error
