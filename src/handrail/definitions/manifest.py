"""A deployment in brief: enough to tell what changed under an unfinished run, and what it was allowed."""

from collections.abc import Iterable, Mapping
from hashlib import sha256
from typing import Any

from msgspec import Struct, json

from handrail.definitions.agent import Child
from handrail.definitions.graph import Edge, Graph, Node
from handrail.definitions.policy import Ceiling, Limits
from handrail.definitions.tool import Tool

Grants = frozenset[str] | None


class AgentManifest(Struct, frozen=True):
    """`parts` holds a digest of each part of the definition, by the name that an error gives it."""

    declared: frozenset[str]
    edges: dict[str, Grants]
    children: dict[str, Grants]
    parts: dict[str, str]


class Manifest(Struct, frozen=True):
    agents: dict[str, AgentManifest]
    entry_grants: dict[str, Grants]
    ceiling: Ceiling | None

    @classmethod
    def of(cls, graph: Graph) -> Manifest:
        agents = {name: _agent_manifest(node) for name, node in graph.nodes.items()}
        return cls(agents, {name: _grants(each) for name, each in graph.entry_grants.items()}, graph.ceiling)

    def changes(self, today: Manifest, roots: Iterable[str]) -> list[str]:
        """What differs today in the definitions that these agents reached."""
        found, queue = [], list(dict.fromkeys(roots))
        seen = set(queue)
        for name in queue:
            saved = self.agents.get(name)
            if saved is None:
                continue
            parts = saved.parts | (today.agents[name].parts if name in today.agents else {})
            found += self.changes_in(today, name, parts)
            queue += (each for each in (*saved.edges, *saved.children) if each not in seen)
            seen.update(saved.edges, saved.children)
        return found

    def changes_in(self, today: Manifest, agent: str, parts: Iterable[str]) -> list[str]:
        if agent not in today.agents:
            return [f"agent {agent} is gone"]
        before = self.agents[agent].parts if agent in self.agents else {}
        after = today.agents[agent].parts
        return [
            f"agent {agent}: {part} {'is gone' if part not in after else 'changed' if part in before else 'is new'}"
            for part in parts
            if before.get(part) != after.get(part)
        ]


def digest(value: Any) -> str:
    """A hash of a value that is the same in every process."""
    return sha256(_canonical.encode(value)).hexdigest()[:32]


def qualified_name(value: Any) -> str:
    """A function's or a class's name; for an object, its class's. The module is left out, since it is
    `__main__` in the process that runs a script and something else in one that imports it."""
    value = getattr(value, "func", value)
    return str(getattr(value, "__qualname__", type(value).__qualname__))


def _describe(value: Any) -> Any:
    return dict(value) if isinstance(value, Mapping) else qualified_name(value)


_canonical = json.Encoder(order="sorted", enc_hook=_describe)


def _grants(grants: Iterable[str] | None) -> Grants:
    return None if grants is None else frozenset(grants)


def _agent_manifest(node: Node) -> AgentManifest:
    agent = node.agent
    parts = {
        "version": agent.version,
        "model": node.model_grant,
        "instructions": agent.instructions,
        "description": agent.description,
        "input": node.input and node.input.schema,
        "output": node.output and node.output.schema,
        "settings": agent.settings,
        "must_handoff": agent.must_handoff,
        "guards": (agent.input_guards, agent.output_guards),
        "hooks": [qualified_name(hook) for hook in agent.hooks],
        **{f"tool {name}": _tool_parts(each) for name, each in node.tools.items()},
        **{f"handoff to {name}": _edge_parts(edge) for name, edge in node.edges.items()},
    }
    return AgentManifest(
        node.declared,
        {name: _grants(edge.handoff.grants) for name, edge in node.edges.items()},
        {child.name: _grants(child.grants) for child in node.children},
        {name: digest(part)[:12] for name, part in parts.items()},
    )


def _tool_parts(tool: Tool | Child) -> Any:
    if isinstance(tool, Child):
        return _grants(tool.grants), (tool.limits or Limits()).named()
    behaviour = (tool.effect, tool.idempotent, tool.reconcile, tool.approval, tool.cost_micros, tool.timeout)
    return qualified_name(tool.fn), tool.version, tool.description, tool.arguments.schema, tool.needs, behaviour


def _edge_parts(edge: Edge) -> Any:
    handoff, contract = edge.handoff, edge.handoff.contract
    return (
        (_grants(handoff.grants), handoff.description, edge.filters, handoff.new_thread, handoff.media),
        (handoff.on_reject, handoff.when, handoff.on_handoff, handoff.approval),
        edge.target.input and edge.target.input.schema,
        contract and (contract.checks, contract.accept, contract.tool_names, contract.state, contract.resume_from),
    )
