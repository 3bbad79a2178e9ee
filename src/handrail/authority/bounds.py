"""Authority is what an agent declares, cut down by everything that bounds it. Nothing here can add a grant."""

from collections.abc import Iterable, Sequence

from msgspec import Struct

from handrail.authority.standing import Standing
from handrail.definitions.manifest import Grants, Manifest
from handrail.definitions.policy import Ceiling

_NOTHING: frozenset[str] = frozenset()


class Bounds(Struct, frozen=True, cache_hash=True):
    """`tools` bounds the `tool:` grants alone, as a packet does."""

    allow: Grants = None
    deny: frozenset[str] = _NOTHING
    ask: frozenset[str] = _NOTHING
    tools: Grants = None

    @classmethod
    def of(cls, ceiling: Ceiling | None) -> Bounds:
        if ceiling is None:
            return UNBOUNDED
        allow = None if ceiling.allow is None else frozenset(ceiling.allow)
        return cls(allow, frozenset(ceiling.deny), frozenset(ceiling.ask))

    def __and__(self, other: Bounds) -> Bounds:
        return Bounds(
            _meet(self.allow, other.allow), self.deny | other.deny, self.ask | other.ask, _meet(self.tools, other.tools)
        )

    def permits(self, grant: str) -> bool:
        if self.tools is not None and grant.startswith("tool:") and grant not in self.tools:
            return False
        return grant not in self.deny and (self.allow is None or grant in self.allow)


UNBOUNDED = Bounds()


class Authority(Struct, frozen=True, cache_hash=True):
    """What one agent holds. `bounds` is kept because it narrows the agent's children too."""

    agent: str
    grants: frozenset[str]
    bounds: Bounds

    def allows(self, needs: frozenset[str]) -> bool:
        return needs <= self.grants

    def must_ask(self, needs: Iterable[str]) -> bool:
        return not self.bounds.ask.isdisjoint(needs)


def holder_authority(
    today: Manifest, standing: Standing, ceilings: Sequence[Ceiling] = (), saved: Manifest | None = None
) -> Authority:
    """`saved` is the deployment under which an unfinished run began, if that is not today's."""
    bounds = _way_in(today, standing) & _packet_bounds(standing)
    for ceiling in ceilings:
        bounds &= Bounds.of(ceiling)
    if saved is not None:
        bounds &= _as_saved(today, saved, standing.agent, _way_in(saved, standing))
    return _authority(today, standing.agent, bounds)


def child_authority(today: Manifest, parent: Authority, child: str, saved: Manifest | None = None) -> Authority:
    bounds = parent.bounds & Bounds(today.agents[parent.agent].children[child])
    if saved is not None:
        children = saved.agents[parent.agent].children if parent.agent in saved.agents else {}
        bounds &= _as_saved(today, saved, child, Bounds(children.get(child, _NOTHING)))
    if f"agent:{child}" in bounds.deny or not parent.allows(frozenset((f"tool:{child}", "agent:delegate"))):
        bounds = Bounds(_NOTHING)
    no_handoffs = frozenset(f"agent:{target}" for target in today.agents[child].edges)
    return Authority(child, _authority(today, child, bounds).grants - no_handoffs, bounds)


def _authority(manifest: Manifest, agent: str, bounds: Bounds) -> Authority:
    return Authority(agent, frozenset(filter(bounds.permits, manifest.agents[agent].declared)), bounds)


def _way_in(manifest: Manifest, standing: Standing) -> Bounds:
    """The grants of the edges that it came by, under the runtime's ceiling. A way that is gone grants nothing."""

    def edge_from(source: str) -> Grants:
        return manifest.agents[source].edges.get(standing.agent, _NOTHING) if source in manifest.agents else _NOTHING

    source = standing.source
    allow = manifest.entry_grants.get(standing.agent, _NOTHING) if source is None else edge_from(source)
    if standing.returned_from is not None:
        allow = _meet(allow, edge_from(standing.returned_from))
    return Bounds(allow) & Bounds.of(manifest.ceiling)


def _packet_bounds(standing: Standing) -> Bounds:
    deny = frozenset((*standing.forbidden, *(f"tool:{name}" for name in standing.forbidden)))
    return Bounds(deny=deny, tools=None if standing.tools is None else frozenset(f"tool:{n}" for n in standing.tools))


def _as_saved(today: Manifest, saved: Manifest, agent: str, bounds: Bounds) -> Bounds:
    # Today's deployment alone picks the model: a run that outlives a model's retirement must be able to finish.
    models = {grant for grant in _declared_under(today, agent) if grant.startswith("model:")}
    return Bounds(frozenset(filter(bounds.permits, _declared_under(saved, agent))) | models, ask=bounds.ask)


def _declared_under(manifest: Manifest, agent: str) -> frozenset[str]:
    found = manifest.agents.get(agent)
    if found is None:
        return _NOTHING
    return found.declared.union(*(_declared_under(manifest, child) for child in found.children))


def _meet(left: Grants, right: Grants) -> Grants:
    return right if left is None else left if right is None else left & right
