"""What an edge asks of the packet that crosses it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from handrail.definitions.checks import check_function, check_type, listed, settle
from handrail.definitions.tool import Tool


def _tool_name(tool: Tool | str) -> str:
    return tool if isinstance(tool, str) else tool.name


@dataclass(frozen=True)
class Check:
    """Evidence that a contract requires: the latest call of `tool` succeeded, and `passes(result)` if given."""

    tool: Tool | str
    _: KW_ONLY
    passes: Callable[[Any], Any] | None = None
    after_last_write: bool = False

    def __post_init__(self) -> None:
        check_type("Check", "tool", self.tool, Tool | str, "a tool or its name")
        settle(self, tool=_tool_name(self.tool))
        check_function(f"check of {self.tool}", "passes", self.passes)

    @property
    def name(self) -> str:
        return _tool_name(self.tool)


@dataclass(frozen=True, eq=False)
class Contract:
    """Makes an edge carry a packet.

    `require` lists evidence that the sender must cite. `accept` names checks, `fn(ctx)`, that the receiver
    must pass to end its stage. `allowed_tools` fixes the receiver's tools. `state(ctx)` gives the
    application's own version of the task.
    """

    require: Sequence[Check | Tool | str] = ()
    accept: Mapping[str, Callable[..., Any]] | None = None
    allowed_tools: Sequence[Tool | str] | None = None
    state: Callable[..., Any] | None = None
    resume_from: str | None = None

    def __post_init__(self) -> None:
        required = listed("Contract", "require", self.require, Check | Tool | str, "tool names or Checks")
        check_type("Contract", "accept", self.accept, Mapping | None, "a dict of names to functions")
        for name, check in (self.accept or {}).items():
            check_type("Contract", "each name in accept", name or None, str, "text")
            check_type("Contract", f"accept[{name!r}]", check, Callable, "a function")
        check_function("Contract", "state", self.state)
        check_type("Contract", "resume_from", self.resume_from, str | None, "text")
        settle(
            self,
            require=tuple(each if isinstance(each, Check) else Check(each) for each in required),
            accept=frozendict(self.accept or {}),
        )
        if self.allowed_tools is not None:
            tools = listed("Contract", "allowed_tools", self.allowed_tools, Tool | str, "tool names")
            settle(self, allowed_tools=tuple(map(_tool_name, tools)))

    @property
    def checks(self) -> list[Check]:
        return [each for each in self.require if isinstance(each, Check)]

    @property
    def tool_names(self) -> list[str] | None:
        return None if self.allowed_tools is None else [_tool_name(each) for each in self.allowed_tools]
