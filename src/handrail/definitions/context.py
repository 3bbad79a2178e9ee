"""What an application's callbacks and tools are given."""

from typing import Any, Protocol

from handrail.definitions.policy import Principal


class Workspace(Protocol):
    @property
    def state(self) -> dict[str, Any]: ...

    @property
    def artifacts(self) -> dict[str, Any]: ...

    @property
    def packet(self) -> Any: ...


class Context:
    """Who is acting, for whom and where. `idempotency_key` is the same on every attempt at one tool call."""

    __slots__ = ("_workspace", "agent", "deps", "idempotency_key", "principal", "run", "thread")

    def __init__(
        self,
        principal: Principal,
        thread: str,
        run: str,
        agent: str,
        deps: Any,
        idempotency_key: str,
        workspace: Workspace,
    ) -> None:
        self.principal = principal
        self.thread = thread
        self.run = run
        self.agent = agent
        self.deps = deps
        self.idempotency_key = idempotency_key
        self._workspace = workspace

    @property
    def state(self) -> dict[str, Any]:
        """The thread's JSON dict. Models never see it; a change is committed with the step that made it."""
        return self._workspace.state

    @property
    def artifacts(self) -> dict[str, Any]:
        """Named JSON values that a packet may cite. Each change makes a new version."""
        return self._workspace.artifacts

    @property
    def packet(self) -> Any:
        """The `Packet` that the holder accepted, or None."""
        return self._workspace.packet

    def __repr__(self) -> str:
        return f"Context(agent={self.agent!r}, thread={self.thread!r}, run={self.run!r})"
