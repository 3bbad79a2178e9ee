"""Who is asking, and what they were granted."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, get_args

from handrail.definitions.checks import settle
from handrail.definitions.policy import Principal
from handrail.errors import HandrailError, suggestion

Capability = Literal["submit", "read", "approve", "operate"]
CAPABILITIES: tuple[Capability, ...] = get_args(Capability)


@dataclass(frozen=True, init=False)
class Caller:
    """`agents` are the entry agents that it may start a turn with. None means all of them."""

    principal: Principal
    can: frozenset[str]
    agents: tuple[str, ...] | None

    def __init__(self, principal: Principal | str, can: Iterable[str], agents: Iterable[str] | None = None) -> None:
        if isinstance(can, str) or isinstance(agents, str):
            raise HandrailError("INVALID_INPUT", "Caller: can and agents are lists of names, not one string")
        names = None if agents is None else tuple(dict.fromkeys(agents))
        settle(self, principal=Principal.of(principal), can=frozenset(can), agents=names)
        for name in sorted(self.can.difference(CAPABILITIES)):
            raise HandrailError("INVALID_INPUT", f'"{name}" is not a capability{suggestion(name, CAPABILITIES)}')

    @property
    def is_staff(self) -> bool:
        return "operate" in self.can
