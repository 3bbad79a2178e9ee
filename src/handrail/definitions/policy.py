"""Who a thread belongs to, and the bounds that an application puts on it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Self

from handrail.definitions.checks import check_count, check_seconds, listed, settle
from handrail.errors import Code, HandrailError

MAX_IDENTIFIER = 256


def check_identifier(what: str, value: object, code: Code = "INVALID_INPUT") -> None:
    if not isinstance(value, str) or not 0 < len(value) <= MAX_IDENTIFIER or not value.isprintable():
        raise HandrailError(code, f"{what} must be 1 to {MAX_IDENTIFIER} printable characters, not {value!r:.60}")


@dataclass(frozen=True, slots=True)
class Principal:
    """On whose behalf a thread runs."""

    subject: str
    tenant: str = "default"

    def __post_init__(self) -> None:
        check_identifier("a principal's subject", self.subject)
        check_identifier("a principal's tenant", self.tenant)

    @classmethod
    def of(cls, principal: Principal | str) -> Principal:
        return principal if isinstance(principal, Principal) else cls(principal)


@dataclass(frozen=True, kw_only=True)
class Limits:
    """Bounds on one run. Given to a turn or a child, only the fields that were named narrow the runtime's."""

    max_handoffs: int = 8
    max_steps: int = 32
    max_model_calls: int = 64
    max_tool_calls: int = 128
    max_hook_calls: int = 1024
    max_concurrency: int = 16
    max_cost_micros: int | None = None
    max_active_seconds: float = 600
    max_context_bytes: int = 2_097_152
    max_state_bytes: int = 1_048_576
    approval_seconds: float = 604_800

    def __new__(cls, **named: Any) -> Self:
        limits = super().__new__(cls)
        settle(limits, _named=named)
        return limits

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if field.name.endswith("_seconds"):
                check_seconds("Limits", field.name, value)
            elif field.name == "max_handoffs":
                check_count("Limits", field.name, value, most=64)
            elif value is not None or field.name != "max_cost_micros":
                may_be_zero = field.name in ("max_tool_calls", "max_hook_calls", "max_cost_micros")
                check_count("Limits", field.name, value, least=0 if may_be_zero else 1)

    def named(self) -> dict[str, int | float]:
        return {name: value for name, value in vars(self)["_named"].items() if value is not None}

    def narrowed(self, named: Mapping[str, int | float] | None) -> Limits:
        if not named:
            return self
        own = vars(self)
        lower: dict[str, Any] = {name: value for name, value in named.items() if own[name] is None or value < own[name]}
        return replace(self, **lower)


@dataclass(frozen=True, slots=True)
class Ceiling:
    """Grants that bound every agent: only those in `allow`, none in `deny`, and those in `ask` once approved."""

    allow: Sequence[str] | None = None
    deny: Sequence[str] = ()
    ask: Sequence[str] = ()

    def __post_init__(self) -> None:
        settle(
            self,
            allow=None if self.allow is None else listed("Ceiling", "allow", self.allow),
            deny=listed("Ceiling", "deny", self.deny),
            ask=listed("Ceiling", "ask", self.ask),
        )


@dataclass(frozen=True, slots=True, init=False)
class Budget:
    """A stored allowance, shared by every thread that is given a budget of this name."""

    name: str
    max_cost_micros: int

    def __init__(self, name: str, *, max_cost_micros: int) -> None:
        check_identifier("a budget's name", name, "INVALID_CONFIG")
        check_count(f"budget {name}", "max_cost_micros", max_cost_micros)
        settle(self, name=name, max_cost_micros=max_cost_micros)
