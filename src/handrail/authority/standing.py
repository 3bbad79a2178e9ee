"""How a holder came by the conversation, which is all that its authority depends on."""

from collections.abc import Sequence

from msgspec import Struct


class Standing(Struct, frozen=True, omit_defaults=True, cache_hash=True, gc=False):
    """`source` is None for an entry agent. `tools` and `forbidden` come from packets."""

    agent: str
    source: str | None = None
    returned_from: str | None = None
    tools: tuple[str, ...] | None = None
    forbidden: tuple[str, ...] = ()

    def hand_to(
        self,
        target: str,
        earlier: Standing | None,
        tools: Sequence[str] | None = None,
        forbidden: Sequence[str] = (),
    ) -> Standing:
        """The target's standing after a transfer. `earlier` is the one it has on the stack, if it is there."""
        if earlier is None:
            return Standing(target, self.agent, None, _both(None, tools), _either(self.forbidden, forbidden))
        # Narrowing accumulates, or a round trip through a third agent would undo it.
        return Standing(
            target, earlier.source, self.agent, _both(earlier.tools, tools), _either(earlier.forbidden, forbidden)
        )


def _both(held: tuple[str, ...] | None, given: Sequence[str] | None) -> tuple[str, ...] | None:
    if given is None:
        return held
    return tuple(sorted(name for name in set(given) if held is None or name in held))


def _either(held: tuple[str, ...], given: Sequence[str]) -> tuple[str, ...]:
    return tuple(sorted({*held, *given})) if given else held
