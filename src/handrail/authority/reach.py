"""All that a graph allows, worked out before anything runs, by the rules that bind a run.

A fresh holder's authority depends only on the edge that it came by. Whatever a packet, a pop back or a
thread's ceiling adds can only narrow it, so the audit takes the widest case of each.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise

from msgspec import Struct

from handrail.authority.bounds import Authority, Bounds, child_authority, holder_authority
from handrail.authority.reach_report import APPROVERS, Approver, Report, Route, approver, strength
from handrail.authority.reach_search import Search, Trail, Visit, bits
from handrail.authority.standing import Standing
from handrail.definitions.agent import Child
from handrail.definitions.graph import Edge, Graph
from handrail.definitions.manifest import Manifest
from handrail.definitions.policy import Limits
from handrail.errors import invalid_config, suggestion


class _Deed(Struct, frozen=True):
    """Something that a holder may do: hold the conversation, or call a tool, itself or through `children`."""

    holder: str
    children: tuple[str, ...]
    tool: str | None
    grants: tuple[str, ...]
    approval: Approver = "none"
    call_approval: Approver = "none"
    past: tuple[str, ...] = ()


class _Hop(Struct, frozen=True):
    visit: int
    approval: Approver
    has_contract: bool
    past: tuple[str, ...]


# An approval, whether contracts may be passed, and the visits that each agent may then hand to.
_Round = tuple[Approver, bool, dict[str, int]]


def audit(graph: Graph, limits: Limits, entries: Sequence[str] = ()) -> Report:
    """Every route from these entry agents, or from all of them."""
    for name in entries:
        if name not in graph.entries:
            raise invalid_config(f'audit: "{name}" is not an entry agent{suggestion(name, graph.entries)}')
    # `send` starts a new count of handoffs with the holder, so any allowance above none goes any distance.
    survey = _Survey(graph, may_hand_off=limits.max_handoffs > 0)
    routes = [route for entry in dict.fromkeys(entries or graph.entries) for route in survey.routes_from(entry)]
    return Report(1, routes, list(_unreachable(graph, routes)))


class _Survey:
    """Every authority that an agent can enter with, numbered for the search, and every deed."""

    def __init__(self, graph: Graph, may_hand_off: bool) -> None:
        self._graph = graph
        self._manifest = Manifest.of(graph)
        self._asks = Bounds.of(graph.ceiling).ask
        self._visits: dict[Authority, int] = {}
        self._deeds: dict[_Deed, int] = {}
        self._starts = {name: self._visit(Standing(name)) for name in graph.entries}
        self._hops = {
            name: {
                target: self._hop(edge) for target, edge in node.edges.items() if may_hand_off and not edge.back_only
            }
            for name, node in graph.nodes.items()
        }
        self._search = Search([self._describe(authority) for authority in self._visits])
        self._rounds = list(self._plan_rounds())

    def routes_from(self, entry: str) -> Iterator[Route]:
        deeds = list(self._deeds)
        found: dict[int, tuple[Trail, Approver]] = {}
        unreached = only_past_contracts = (1 << len(deeds)) - 1
        for approval, passes_contracts, usable in self._rounds:
            wanted = unreached if passes_contracts else only_past_contracts
            for number, trail in self._search.find(self._starts[entry], usable, wanted) if wanted else ():
                found.setdefault(number, (trail, approval))
                unreached &= ~(1 << number)
                if not passes_contracts:
                    only_past_contracts ^= 1 << number
        needs_contract = set(bits(only_past_contracts & ~unreached))
        for number, (trail, approval) in found.items():
            deed = deeds[number]
            past = [note for source, target in pairwise(trail.path) for note in self._hops[source][target].past]
            yield Route(
                trail.path,
                deed.children,
                deed.tool,
                deed.grants,
                _stronger(approval, deed.approval),
                deed.call_approval,
                number in needs_contract,
                (*past, *deed.past),
                trail.repeats is None,
            )

    def _visit(self, standing: Standing) -> int:
        return self._visits.setdefault(holder_authority(self._manifest, standing), len(self._visits))

    def _hop(self, edge: Edge) -> _Hop:
        handoff, contract = edge.handoff, edge.handoff.contract
        standing = Standing(edge.source).hand_to(edge.target.name, None, contract.tool_names if contract else None)
        approval = approver(handoff.approval, edge.grant in self._asks)
        terms = {
            "a person's release": self._graph.nodes[edge.source].is_person,
            "a contract": contract,
            "a condition": handoff.when or (approval == "none" and handoff.approval),
            f"{approval} approval": approval != "none",
        }
        past = tuple(f"{term} at {edge.source} -> {edge.target.name}" for term, applies in terms.items() if applies)
        return _Hop(self._visit(standing), approval, contract is not None, past)

    def _describe(self, authority: Authority) -> Visit:
        node, visit = self._graph.nodes[authority.agent], Visit(authority.agent)
        # Code may transfer a thread whose holder has no model, so its edges count all the same.
        for target, hop in self._hops[node.name].items():
            if node.edges[target].grant in authority.grants:
                visit.onward |= 1 << hop.visit
        model = [node.model_grant] if node.model_grant in authority.grants else []
        holding = _Deed(node.name, (), None, (f"agent:{node.name}", *filter(None, model)))
        for deed in (holding, *(self._calls(authority) if model else ())):
            visit.deeds |= 1 << self._deeds.setdefault(deed, len(self._deeds))
        return visit

    def _calls(self, holder: Authority) -> Iterator[_Deed]:
        callers: list[tuple[Authority, tuple[str, ...], _Deed]] = [(holder, (), _Deed(holder.agent, (), None, ()))]
        seen = set()
        for authority, children, way in callers:
            for tool in self._graph.nodes[authority.agent].tools.values():
                if not isinstance(tool, Child):
                    if authority.allows(tool.needs):
                        asked = approver(tool.approval, authority.must_ask(tool.needs))
                        yield _call(way, children, tool.name, tool.needs, asked, callable(tool.approval))
                    continue
                child, model = child_authority(self._manifest, authority, tool.name), self._graph.nodes[tool.name]
                if model.model_grant and model.model_grant in child.grants:
                    needs = tool.needs | {f"agent:{tool.name}"}
                    asked = approver(False, authority.must_ask(needs))
                    yield (deed := _call(way, children, tool.name, needs | {model.model_grant}, asked))
                    if (child, deed.approval) not in seen:
                        seen.add((child, deed.approval))
                        callers.append((child, (*children, tool.name), deed))

    def _plan_rounds(self) -> Iterator[_Round]:
        """The searches to make, the least guarded first. One that would admit no new edge is left out."""
        made = []
        for approval in APPROVERS:
            for passes_contracts in (False, True):
                usable = {
                    name: sum(
                        1 << hop.visit
                        for hop in hops.values()
                        if strength(hop.approval) <= strength(approval) and hop.has_contract <= passes_contracts
                    )
                    for name, hops in self._hops.items()
                }
                if usable not in made:
                    made.append(usable)
                    yield approval, passes_contracts, usable


def _call(
    way: _Deed, children: tuple[str, ...], tool: str, needs: frozenset[str], asked: Approver, has_rule: bool = False
) -> _Deed:
    term = f"{asked} approval" if asked != "none" else "a condition" if has_rule else None
    past = (*way.past, f"{term} of each {tool} call") if term else way.past
    return _Deed(way.holder, children, tool, tuple(sorted(needs)), _stronger(way.approval, asked), asked, past)


def _stronger(one: Approver, other: Approver) -> Approver:
    return one if strength(one) > strength(other) else other


def _unreachable(graph: Graph, routes: list[Route]) -> Iterator[str]:
    reached = {(route.agent, route.tool) for route in routes}
    agents = {agent for agent, _ in reached}
    agents.update(tool for agent, tool in reached if tool and isinstance(graph.nodes[agent].tools[tool], Child))
    for name, node in graph.nodes.items():
        if name in agents:
            yield from (f"{name}'s {tool}" for tool in node.tools if (name, tool) not in reached)
        else:
            yield name
