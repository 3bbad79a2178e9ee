"""The bodies that the HTTP API sends. The host encodes them, the client decodes them, and OpenAPI describes them."""

from typing import Any, Literal

from msgspec import Struct

from handrail.journal.values import Failure, Status, Wait
from handrail.runtime.result import Usage


class Accepted(Struct, frozen=True):
    """A request that is on disk. `thread` is where its run began."""

    run: str
    thread: str


class RunView(Accepted, frozen=True):
    """How a run stands. `output` is null unless it has completed or handed off, and `usage` is for staff."""

    status: Status
    agent: str
    path: list[str]
    output: Any
    error: Failure | None
    waiting: list[Wait]
    to_thread: str | None
    input_accepted: bool
    usage: Usage | None


class ToolView(Struct, frozen=True):
    """A tool, a child or a direct transfer that `agent` declares. `description` is for staff."""

    name: str
    kind: Literal["tool", "child", "transfer"]
    agent: str
    grant: str
    effect: str | None = None
    target: str | None = None
    description: str | None = None


class ErrorBody(Struct, frozen=True):
    error: Failure
