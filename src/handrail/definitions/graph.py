"""The agents that an application's entry agents reach, checked as a whole."""

from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from handrail.definitions.agent import Agent, Child, Handoff, Person
from handrail.definitions.checks import MAX_TOOL_NAME, check_type, listed
from handrail.definitions.filters import Filter, Redact
from handrail.definitions.model import model_name
from handrail.definitions.policy import Ceiling
from handrail.definitions.shape import Shape, unaliased
from handrail.definitions.tool import Tool
from handrail.errors import invalid_config, suggestion

MAX_TARGETS = 32
MAX_AGENTS = 256
MAX_DEPTH = 64

HANDOFF_TOOL = "handoff"
FINISH_STAGE_TOOL = "finish_stage"

EntryGrants = Sequence[str] | Mapping[str, Sequence[str]]


@dataclass(eq=False, slots=True)
class Edge:
    """A handoff, resolved. One that is `back_only` is a person's way back to an agent on the stack."""

    source: str
    target: Node
    handoff: Handoff
    filters: tuple[Filter, ...]
    back_only: bool = False

    @property
    def grant(self) -> str:
        return f"agent:{self.target.name}"

    @property
    def tool_name(self) -> str:
        has_own_tool = self.target.input or self.handoff.contract
        return f"{HANDOFF_TOOL}.{self.target.name}" if has_own_tool else HANDOFF_TOOL

    @property
    def redactions(self) -> tuple[Redact, ...]:
        return tuple(each for each in self.filters if isinstance(each, Redact))

    def __str__(self) -> str:
        return f"handoff {self.source} -> {self.target.name}"


@dataclass(eq=False, slots=True)
class Node:
    """An agent, resolved. `input` and `output` are None where they are plain text."""

    name: str
    agent: Agent[Any]
    input: Shape | None
    output: Shape | None
    model_grant: str | None
    tools: dict[str, Tool | Child] = field(default_factory=dict)
    edges: dict[str, Edge] = field(default_factory=dict, repr=False)

    @property
    def is_person(self) -> bool:
        return self.model_grant is None

    @property
    def children(self) -> list[Child]:
        return [each for each in self.tools.values() if isinstance(each, Child)]

    @property
    def declared(self) -> frozenset[str]:
        """The grants that its own definition asks for. A child's are usable only through the child."""
        grants = {edge.grant for edge in self.edges.values()}.union(*(each.needs for each in self.tools.values()))
        return frozenset(grants if self.model_grant is None else grants | {self.model_grant})


class Graph:
    """Raises INVALID_CONFIG unless every name resolves, every grant names something and every bound holds."""

    def __init__(self, agents: Sequence[Agent[Any]], entry_grants: EntryGrants | None, ceiling: Ceiling | None) -> None:
        entries = listed("Runtime", "agents", agents, Agent, "agents")
        if not entries:
            raise invalid_config("Runtime: give at least one entry agent")
        self.entries = tuple(dict.fromkeys(agent.name for agent in entries))
        self.nodes = {agent.name: _node(agent) for agent in _collect(entries)}
        for node in self.nodes.values():
            self._connect(node)
        self._add_ways_back()
        self.known_grants = frozenset(
            ("effect:read", "effect:write", "agent:delegate", *(f"agent:{name}" for name in self.nodes))
        ).union(*(node.declared for node in self.nodes.values()))
        self.entry_grants = self._read_entry_grants(entry_grants)
        self.ceiling = self.checked_ceiling(ceiling)
        self._check_depth()
        for node in self.nodes.values():
            for edge in node.edges.values():
                self._check_edge(edge, must_list_grants=entry_grants is not None)
            for child in node.children:
                self._check_grants_for(f"child {child.name} of {node.name}", child.grants, self.nodes[child.name])

    def redactions_for(self, agent: str) -> tuple[Redact, ...]:
        """All that any edge hides from an agent."""
        edges = (node.edges[agent] for node in self.nodes.values() if agent in node.edges)
        return tuple(dict.fromkeys(each for edge in edges for each in edge.redactions))

    def reachable(self, names: Iterable[str], *, children: bool = True, ways_back: bool = True) -> dict[str, int]:
        """Every agent that these reach by edges and children, themselves included, with its distance.

        A person's ways back lead to every agent that can reach that person, whichever of them did.
        """
        distances = dict.fromkeys(names, 0)
        queue = deque(distances)
        while queue:
            node = self.nodes[queue.popleft()]
            onward = [name for name, edge in node.edges.items() if ways_back or not edge.back_only]
            for name in onward + [child.name for child in node.children if children]:
                if name not in distances:
                    distances[name] = distances[node.name] + 1
                    queue.append(name)
        return distances

    def tools_under(self, node: Node) -> dict[str, Tool | Child]:
        """An agent's tools, and those that it can use through its children."""
        tools = dict(node.tools)
        for child in node.children:
            tools = self.tools_under(self.nodes[child.name]) | tools
        return tools

    def checked_ceiling(self, ceiling: Ceiling | None) -> Ceiling | None:
        check_type("Runtime", "ceiling", ceiling, Ceiling | None, "a Ceiling")
        if ceiling:
            self._check_grants("ceiling", (*(ceiling.allow or ()), *ceiling.deny, *ceiling.ask))
            for grant in ceiling.ask:
                if grant.startswith("model:"):
                    raise invalid_config(f'ceiling: ask covers tools and handoffs; put "{grant}" in allow or deny')
        return ceiling

    def _connect(self, node: Node) -> None:
        handoffs = [each for each in node.agent.handoffs if isinstance(each, Handoff)]
        if len(handoffs) > MAX_TARGETS:
            raise invalid_config(
                f"agent {node.name}: {len(handoffs)} targets is more than {MAX_TARGETS}; route through another agent"
            )
        for handoff in handoffs:
            name = handoff.target_name
            owner = f"handoff {node.name} -> {name}"
            if name not in self.nodes:
                raise invalid_config(
                    f'{owner}: "{name}" is not an entry agent, nor reached by one{suggestion(name, self.nodes)}'
                )
            if name in node.edges:
                raise invalid_config(f"{owner} is declared twice; keep one")
            if name == node.name:
                raise invalid_config(f"{owner}: an agent cannot hand a conversation to itself; remove the edge")
            node.edges[name] = edge = Edge(node.name, self.nodes[name], handoff, handoff.filters)
            if len(edge.tool_name) > MAX_TOOL_NAME:
                raise invalid_config(
                    f"{owner}: its tool's name passes {MAX_TOOL_NAME} characters; shorten the target's"
                )
            for reserved in (HANDOFF_TOOL, f"{HANDOFF_TOOL}.{name}"):
                if reserved in node.tools:
                    raise invalid_config(f'{owner} collides with the tool "{reserved}"; rename the tool')

    def _add_ways_back(self) -> None:
        for person in (node for node in self.nodes.values() if node.is_person):
            for node in self.nodes.values():
                if node.name not in person.edges and node is not person and person.name in self.reachable([node.name]):
                    person.edges[node.name] = Edge(person.name, node, Handoff(node.name), ("full",), back_only=True)

    def _read_entry_grants(self, given: EntryGrants | None) -> dict[str, tuple[str, ...] | None]:
        if given is None:
            return dict.fromkeys(self.entries)
        by_agent = given if isinstance(given, Mapping) else dict.fromkeys(self.entries, given)
        if set(by_agent) != set(self.entries):
            raise invalid_config(
                f"entry_grants: give a list for each entry agent and no other: {', '.join(self.entries)}"
            )
        grants = {name: listed("Runtime", "entry_grants", each) for name, each in by_agent.items()}
        for each in grants.values():
            self._check_grants("entry_grants", each)
        return dict(grants)

    def _check_depth(self) -> None:
        for name, distance in self.reachable(self.entries).items():
            if distance > MAX_DEPTH:
                raise invalid_config(f"agent {name} is more than {MAX_DEPTH} edges from an entry; shorten the chain")

    def _check_edge(self, edge: Edge, must_list_grants: bool) -> None:
        handoff, target = edge.handoff, edge.target
        if handoff.grants is None and must_list_grants and not (edge.back_only or target.is_person):
            raise invalid_config(f"{edge}: once entry_grants is given, every edge must list its grants")
        self._check_grants_for(str(edge), handoff.grants, target)
        if not getattr(target.agent.model, "accepts_history", True):
            raise invalid_config(f"{edge}: {target.name}'s model cannot take a history; use another model")
        if handoff.contract is None:
            return
        if FINISH_STAGE_TOOL in target.tools:
            raise invalid_config(f'{edge}: a contract collides with the tool "{FINISH_STAGE_TOOL}"; rename the tool')
        if handoff.contract.require:
            self._check_grants(f"{edge}, require", [f"tool:{check.name}" for check in handoff.contract.checks])
        usable = self.tools_under(target)
        for name in handoff.contract.tool_names or ():
            if name not in usable:
                raise invalid_config(f'{edge}: allowed tool "{name}" is not {target.name}\'s{suggestion(name, usable)}')
            if handoff.grants is not None and (missing := usable[name].needs.difference(handoff.grants)):
                raise invalid_config(f'{edge}: allowed tool "{name}" also needs the grants {sorted(missing)}')

    def _check_grants_for(self, owner: str, grants: Sequence[str] | None, node: Node) -> None:
        if grants is not None:
            self._check_grants(owner, grants)
            if node.model_grant is not None and node.model_grant not in grants:
                raise invalid_config(f'{owner}: a list of grants is exhaustive, so add "{node.model_grant}"')

    def _check_grants(self, owner: str, grants: Iterable[str]) -> None:
        for grant in grants:
            if grant not in self.known_grants:
                raise invalid_config(f'{owner}: grant "{grant}" names nothing{suggestion(grant, self.known_grants)}')


def _collect(entries: Sequence[Agent[Any]]) -> list[Agent[Any]]:
    found: dict[str, Agent[Any]] = {}
    queue = deque(entries)
    while queue:
        agent = queue.popleft()
        if agent.name in found:
            if found[agent.name] is not agent:
                raise invalid_config(f'two different agents are named "{agent.name}"; rename one')
            continue
        if agent.name == "delegate":
            raise invalid_config('agent delegate: "agent:delegate" is the grant for children; rename the agent')
        found[agent.name] = agent
        if len(found) > MAX_AGENTS:
            raise invalid_config(f"Runtime: more than {MAX_AGENTS} agents are reachable; split them between runtimes")
        targets = (each.target for each in agent.handoffs if isinstance(each, Handoff))
        queue.extend(target for target in targets if isinstance(target, Agent))
        queue.extend(each.agent for each in agent.tools if isinstance(each, Child))
    return list(found.values())


def _node(agent: Agent[Any]) -> Node:
    owner = f"agent {agent.name}"
    node = Node(
        agent.name,
        agent,
        None if agent.input is None else Shape(agent.input, f"{owner}, input"),
        None if unaliased(agent.output) is str else Shape(agent.output, f"{owner}, output"),
        None if isinstance(agent, Person) else f"model:{model_name(agent.model)}",
    )
    for each in agent.tools:
        if each.name in node.tools:
            raise invalid_config(f'{owner}: two tools are named "{each.name}"; rename one')
        if isinstance(each, Child) and (each.agent.must_handoff or isinstance(each.agent, Person)):
            raise invalid_config(f"{owner}: {each.name} gives no answer of its own, so make it a handoff, not a tool")
        node.tools[each.name] = each
    return node
