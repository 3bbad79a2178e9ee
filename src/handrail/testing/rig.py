"""One edge of an application's graph, with its real tools and callbacks and a script in place of every model."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

from handrail.definitions.agent import Agent, Child, Handoff, OnReject, Person
from handrail.definitions.context import Context
from handrail.definitions.graph import Edge, Graph
from handrail.definitions.model import ModelRequest, model_name
from handrail.definitions.policy import Principal
from handrail.runtime.result import Result
from handrail.runtime.runtime import Runtime
from handrail.testing.models import FunctionModel, Step, say

ARTIFACT = "matrix"
_USER = Principal("matrix-user")
STAFF = Principal("matrix-staff")


@dataclass(frozen=True)
class Setup:
    """What `assert_contract` was given."""

    graph: Graph
    edge: Edge
    message: Any
    before: Sequence[Step]
    after: Sequence[Step]
    input: Any
    state: Any
    runtime_options: dict[str, Any]


class Rig:
    """It is a hook of the sender too, which is how it keeps an artifact for packets to cite."""

    def __init__(self, setup: Setup, on_reject: OnReject) -> None:
        self.setup = setup
        self.source, self.target = setup.edge.source, setup.edge.target.name
        self.models: dict[str, FunctionModel] = {}
        self.at_the_end: Callable[[dict[str, Any]], object] | None = None
        self._on_reject = on_reject
        self._scripts: dict[str, deque[Any]] = {self.source: deque(), self.target: deque(setup.after)}
        self._copies: dict[str, Agent[Any]] = {}
        agents = [self._copy(node.agent) for node in setup.graph.nodes.values()]
        self.runtime = Runtime(agents, **setup.runtime_options)
        self.thread: str | None = None

    async def turn(self, *steps: Any) -> Result[Any]:
        """A turn in which the sender takes these steps, and then answers. A step may be an async function."""
        self._scripts[self.source] = deque(steps)
        state = None if self.thread else self.setup.state
        result = await self.runtime.run(
            self.source, self.setup.message, thread=self.thread, principal=_USER, state=state
        )
        self.thread = result.thread
        return await self.approved(result)

    async def transfer(self, packet: Any) -> Result[Any]:
        assert self.thread is not None
        given = self.setup.input
        return await self.approved(
            await self.runtime.transfer(self.thread, self.target, input=given, packet=packet, principal=_USER)
        )

    async def approved(self, result: Result[Any]) -> Result[Any]:
        """The result once every approval on the way has been given."""
        while result.status == "waiting" and result.waiting[0].kind == "approval":
            result = await self.runtime.approve(result.waiting[0].id, by=STAFF)
        return result

    def before_execution(self, ctx: Context, event: object) -> None:
        ctx.artifacts.setdefault(ARTIFACT, "first")

    def on_complete(self, ctx: Context, event: object) -> None:
        if self.at_the_end:
            self.at_the_end(ctx.artifacts)

    async def _respond(self, request: ModelRequest) -> Step:
        script = self._scripts.get(request.agent)
        while script:
            step = script.popleft()
            if isinstance(step, Step):
                return step
            await step()
        return say("Done.")

    def _copy(self, agent: Agent[Any]) -> Agent[Any]:
        name = agent.name
        if name not in self._copies:
            edges = [self._copy_edge(name, each) for each in agent.handoffs if isinstance(each, Handoff)]
            if isinstance(agent, Person):
                self._copies[name] = Person(name, description=agent.description, handoffs=edges)
                return self._copies[name]
            # The model keeps its name, since grants hold it. The script's answers are plain text.
            self.models[name] = model = FunctionModel(self._respond, name=model_name(agent.model) or "")
            tools = [replace(t, agent=self._copy(t.agent)) if isinstance(t, Child) else t for t in agent.tools]
            # A subclass, such as `RemoteAgent`, has a constructor of its own.
            plain = Agent(**{field.name: getattr(agent, field.name) for field in fields(Agent)})
            copy = replace(
                plain, model=model, tools=tools, handoffs=edges, output=str, must_handoff=False, output_guards=()
            )
            self._copies[name] = replace(copy, input=None, hooks=[*agent.hooks, self]) if name == self.source else copy
        return self._copies[name]

    def _copy_edge(self, source: str, handoff: Handoff) -> Handoff:
        is_tested = (source, handoff.target_name) == (self.source, self.target)
        return replace(
            handoff, target=handoff.target_name, on_reject=self._on_reject if is_tested else handoff.on_reject
        )
