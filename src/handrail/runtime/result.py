"""How a run stands, as a caller sees it."""

from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from msgspec import json, to_builtins

from handrail.definitions.graph import Graph
from handrail.definitions.shape import Misfit
from handrail.errors import HandrailError
from handrail.journal.run import Run
from handrail.journal.values import Status, Tally, Wait
from handrail.messages import Message


@dataclass(slots=True)
class Usage:
    """`cost_micros` is None if any call's price is unknown. A transfer counts as a tool call too."""

    cost_micros: int | None = 0
    model_calls: int = 0
    tool_calls: int = 0
    handoffs: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    by_agent: dict[str, Usage] = field(default_factory=dict)

    @classmethod
    def of(cls, tally: Tally, by_agent: dict[str, Tally]) -> Usage:
        counts = (tally.model_calls, tally.tool_calls, tally.handoffs)
        tokens = (tally.input_tokens, tally.output_tokens, tally.cached_tokens)
        shares = {agent: cls.of(share, {}) for agent, share in by_agent.items()}
        return cls(None if tally.unpriced else tally.cost, *counts, *tokens, shares)


@dataclass(slots=True, repr=False)
class Result[Output = Any]:
    """`thread` is where the run began, `agent` who holds it now, and `messages` what was said in it."""

    run: str
    thread: str
    status: Status
    agent: str
    path: list[str] = field(default_factory=list)
    usage: Usage = field(default_factory=Usage)
    error: HandrailError | None = None
    waiting: list[Wait] = field(default_factory=list)
    to_thread: str | None = None
    messages: list[Message] = field(default_factory=list)
    input_accepted: bool = True
    _output: Any = None
    _output_json: Any = field(default=None, compare=False)
    _waits_opened: int = 0

    @classmethod
    def of(cls, run: Run, graph: Graph) -> Result[Any]:
        progress, failure = run.progress, run.error
        output = plain = run.output
        if run.ended and run.ended.typed_by and run.output:
            output = plain = json.decode(run.output)
            # A process with other definitions, or none, still gets the JSON.
            if (node := graph.nodes.get(run.ended.typed_by)) and node.output:
                with suppress(Misfit):
                    output = node.output.parse(run.output)
        usage = Usage.of(progress.total, progress.by_agent)
        where = (run.id, progress.origin, run.status, run.agent, list(progress.path))
        waiting, error = list(run.waits.values()), failure.error() if failure else None
        return cls(
            *where,
            usage,
            error,
            waiting,
            progress.to_thread,
            list(run.messages),
            True,
            output,
            plain,
            progress.waits_opened,
        )

    @property
    def output(self) -> Output:
        """The answer. Raises if the run has none."""
        if self.status in ("completed", "handed_off"):
            return self._output  # type: ignore[no-any-return]
        if self.error:
            raise HandrailError(
                self.error.code, f"run {self.run} has no output: {self.error.message}", self.error.reason
            )
        waits = "".join(f"; answer the {wait.kind} wait {wait.id}" for wait in self.waiting)
        raise HandrailError("CONFLICT", f"run {self.run} has no output: it is {self.status}{waits}")

    def to_dict(self) -> dict[str, Any]:
        """As JSON values, without `messages`."""
        error = self.error and {"code": self.error.code, "message": self.error.message, "reason": self.error.reason}
        names = ("run", "thread", "status", "agent", "path", "usage", "waiting", "to_thread", "input_accepted")
        return {name: to_builtins(getattr(self, name)) for name in names} | {
            "output": self._output_json,
            "error": error,
        }

    def __repr__(self) -> str:
        outcome = f"error={self.error!r}" if self.error else f"output={self._output!r}"
        return f"Result(status={self.status!r}, agent={self.agent!r}, {outcome}, run={self.run!r})"
