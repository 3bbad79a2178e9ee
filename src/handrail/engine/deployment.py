"""The definitions that one process runs under, and what follows from them for each agent."""

import inspect
from collections.abc import Callable, Mapping
from functools import lru_cache, partial
from typing import Any, Literal

from msgspec import Struct, json

from handrail.authority import UNBOUNDED, Authority, Standing, child_authority, holder_authority
from handrail.definitions.agent import Child
from handrail.definitions.graph import HANDOFF_TOOL, Graph, Node
from handrail.definitions.manifest import Manifest, digest
from handrail.definitions.model import Model, ModelRequest, ToolSpec
from handrail.definitions.policy import Ceiling, Limits
from handrail.engine import prompt
from handrail.errors import HandrailError, invalid_config
from handrail.messages import text_bytes
from handrail.stores.protocol import Document, Store
lazy from handrail.models import HostedModel  # The adapters would add a fifth to the time of our own imports.

# Few tokenisers give fewer bytes a token on prose or JSON, so a history fitted by this fits the window.
_BYTES_PER_TOKEN = 3


class Offer(Struct, frozen=True):
    """What an agent is shown under one authority. `size` is that of its tools and fixed instructions."""

    node: Node
    authority: Authority
    grants: tuple[str, ...]
    tools: tuple[ToolSpec, ...]
    guidance: str
    instructions: str
    size: int


class Deployment:
    def __init__(self, graph: Graph, limits: Limits, deps: Any, pin: Literal["graph", "call"]) -> None:
        self.graph = graph
        self.limits = limits
        self.deps = deps
        self.makes_deps = inspect.isroutine(deps) or isinstance(deps, type | partial)
        # Whether plain functions may block, as those of a Django application do, and so must run in a thread.
        self.callbacks_block = False
        self.pin = pin
        self.manifest = Manifest.of(graph)
        self.fingerprint = digest(self.manifest)[:16]
        self.is_stored = False
        self.models: dict[str, Model] = {}
        shared: dict[Any, Model] = {}
        for name, node in graph.nodes.items():
            if not node.is_person:
                model = node.agent.model
                key = model if isinstance(model, str) else id(model)
                self.models[name] = shared[key] = shared.get(key) or _resolved(model)
        self._earlier: dict[str, Manifest] = {}
        self.holder_offer = lru_cache(maxsize=4096)(self._holder_offer)
        self.child_offer = lru_cache(maxsize=1024)(self._child_offer)
        self.usable_tools = lru_cache(maxsize=4096)(self._usable_tools)
        self.room = lru_cache(maxsize=None)(self._room)
        self.check_priced = lru_cache(maxsize=None)(self._check_priced)
        if limits.max_cost_micros is not None:
            self._check_priced(*graph.entries)

    @property
    def document(self) -> Document:
        return Document("deployment", self.fingerprint, json.encode(self.manifest))

    async def manifest_of(self, fingerprint: str, store: Store) -> Manifest:
        """The manifest of the deployment under which a run began."""
        if fingerprint == self.fingerprint:
            return self.manifest
        if fingerprint not in self._earlier:
            document = await store.document("deployment", fingerprint)
            if document is None:
                raise HandrailError(
                    "DEFINITION_CHANGED", f"the store has lost deployment {fingerprint}; cancel the run"
                )
            self._earlier[fingerprint] = json.decode(document.body, type=Manifest)
        return self._earlier[fingerprint]

    def _usable_tools(self, authority: Authority) -> list[str]:
        """The names of the tools that an agent may use, itself or through a child."""
        tools = self.graph.tools_under(self.graph.nodes[authority.agent])
        # A remote agent's way of sending needs no `tool:` grant, so that a packet neither names it nor takes it away.
        named = {name: tool for name, tool in tools.items() if f"tool:{name}" in tool.needs}
        return [name for name, tool in named.items() if all(map(authority.bounds.permits, tool.needs))]

    def acceptance(self, sender: str, receiver: str) -> Mapping[str, Callable[..., Any]]:
        """The checks that the contract between two agents puts on the receiver's stage."""
        edge = self.graph.nodes[sender].edges.get(receiver) if sender in self.graph.nodes else None
        contract = edge.handoff.contract if edge else None
        return (contract.accept if contract else None) or {}

    def _holder_offer(
        self, standing: Standing, ceilings: tuple[Ceiling, ...], began_under: str, staged: bool, may_hand_off: bool
    ) -> Offer:
        saved = self._earlier.get(began_under)
        node = self.graph.nodes[standing.agent]
        authority = holder_authority(self.manifest, standing, ceilings, saved)
        edges = [edge for edge in node.edges.values() if may_hand_off and edge.grant in authority.grants]
        tools = self._tool_specs(node, authority, began_under)
        if shared := [edge for edge in edges if edge.tool_name == HANDOFF_TOOL]:
            tools.append(prompt.handoff_spec(shared))
        for edge in edges:
            if edge.tool_name != HANDOFF_TOOL:
                receiver = holder_authority(self.manifest, standing.hand_to(edge.target.name, None), ceilings, saved)
                tools.append(prompt.edge_spec(edge, self.usable_tools(receiver)))
        if staged:
            tools.append(prompt.FINISH_STAGE)
        return _offer(node, authority, tools, prompt.guidance(node, standing.source is not None, edges))

    def _child_offer(self, parent: Authority, child: str, began_under: str) -> Offer:
        node = self.graph.nodes[child]
        authority = child_authority(self.manifest, parent, child, self._earlier.get(began_under))
        return _offer(node, authority, self._tool_specs(node, authority, began_under), "")

    def _tool_specs(self, node: Node, authority: Authority, began_under: str) -> list[ToolSpec]:
        specs = []
        for tool in node.tools.values():
            if not isinstance(tool, Child):
                specs += [prompt.tool_spec(tool)] if authority.allows(tool.needs) else []
            elif (offer := self.child_offer(authority, tool.name, began_under)).node.model_grant in offer.grants:
                specs.append(prompt.child_spec(tool, offer.node))
        return specs

    def _room(self, agent: str) -> tuple[int, int]:
        """Of the agents that may come to hold a turn: the most bytes that any needs beside the history,
        and the fewest that any model's window leaves for it."""
        overhead, window_room = 0, 2**62
        for name in self.graph.reachable([agent], children=False):
            size = self._widest_offer(self.graph.nodes[name]).size
            overhead = max(overhead, size)
            settings: Mapping[str, Any] = self.graph.nodes[name].agent.settings or {}
            if name in self.models and (window := settings.get("context_window") or self.models[name].context_window):
                tokens = max(window - settings.get("max_tokens", 0), window // 4)
                window_room = min(window_room, tokens * _BYTES_PER_TOKEN - size)
        return overhead, window_room

    def _widest_offer(self, node: Node) -> Offer:
        edges = list(node.edges.values())
        tools = [
            prompt.child_spec(each, self.graph.nodes[name]) if isinstance(each, Child) else prompt.tool_spec(each)
            for name, each in node.tools.items()
        ]
        tools += [prompt.edge_spec(edge, list(edge.target.tools)) for edge in edges if edge.tool_name != HANDOFF_TOOL]
        tools += [prompt.handoff_spec(edges)] if edges else []
        return _offer(node, Authority(node.name, frozenset(), UNBOUNDED), tools, prompt.guidance(node, True, edges))

    def _check_priced(self, *agents: str) -> None:
        for name in self.graph.reachable(agents):
            model = self.models.get(name)
            if model and model.worst_cost(ModelRequest(name, "", (), ())) is None:
                raise unpriced(name, model)


def unpriced(agent: str, model: Model) -> HandrailError:
    return invalid_config(f"agent {agent}: a cost limit needs the price of {model.name}; give the model its prices")


def with_guidance(instructions: str, guidance: str) -> str:
    return f"{instructions}\n\n{guidance}" if instructions and guidance else instructions or guidance


def _offer(node: Node, authority: Authority, tools: list[ToolSpec], guidance: str) -> Offer:
    own = node.agent.instructions
    instructions = with_guidance(own if isinstance(own, str) else "", guidance)
    size = text_bytes(instructions) + len(json.encode((tools, node.output and node.output.schema)))
    return Offer(node, authority, tuple(sorted(authority.grants)), tuple(tools), guidance, instructions, size)


def _resolved(model: Any) -> Model:
    if isinstance(model, Model):
        return model
    return HostedModel(model)
