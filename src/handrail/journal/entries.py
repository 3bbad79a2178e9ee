"""Everything that can happen on a thread. One commit stores a JSON list of these.

A `lane` is the call that started a child, or "" for the holder.
"""

from typing import Literal

from msgspec import DecodeError, Raw, Struct, json

from handrail.contracts.packet import Packet
from handrail.definitions.agent import OnReject
from handrail.definitions.policy import Budget, Ceiling, Principal
from handrail.errors import HandrailError, Reason
from handrail.history.crossing import Crossing
from handrail.history.redaction import Redactions
from handrail.journal.values import Audit, CheckResult, Facts, Failure, Progress, Proposal, SavedView, Wait, WaitVerdict
from handrail.messages import Media, Message, ToolCall


class _Entry(Struct, frozen=True, omit_defaults=True, tag_field="is", tag=str.lower, forbid_unknown_fields=True):
    pass


class Started(_Entry, frozen=True):
    """A turn began: with a user's message, or with the application's request for a transfer.

    `packet_key` marks its packet as sent. It is freed if the packet is never accepted.
    """

    run: str
    turn: int
    agent: str
    deployment: str
    text: str | None = None
    media: tuple[Media, ...] = ()
    typed: bool = False
    proposal: Proposal | None = None
    principal: Principal | None = None
    limits: dict[str, int | float] | None = None
    ceiling: Ceiling | None = None
    budgets: tuple[Budget, ...] = ()
    floor: int = 0
    new_stack: bool = False
    packet_key: str | None = None


class Entered(_Entry, frozen=True):
    """An agent's input guards passed, so it holds the conversation. They may have replaced what it is shown.

    An entry agent that takes a thread over sees others' turns through the last holder's edge to it, as `crossing`.
    With no such edge it sees only what was said in public, under `redactions`.
    """

    lane: str = ""
    replaced: dict[int, str] | None = None
    brief: str | None = None
    crossing: Crossing | None = None
    redactions: Redactions = ()


class Imported(_Entry, frozen=True):
    """A conversation kept elsewhere. Its tool results are only text: none is evidence."""

    messages: tuple[Message, ...]


class Refused(_Entry, frozen=True):
    """A target's input guard blocked the user's message at this position, or else its input."""

    at: int | None = None


class Reserved(_Entry, frozen=True):
    """The thread's budgets were charged this much for a call that is to follow. If none does, it is given back."""

    micros: int


class Asked(_Entry, frozen=True):
    """A model is about to be called. `reserved` is its worst case, or None if the price is unknown."""

    reserved: int | None = 0
    active_ms: int = 0
    lane: str = ""


class Responded(_Entry, frozen=True):
    """`held` text is not shown until it has been accepted."""

    text: str = ""
    calls: tuple[ToolCall, ...] = ()
    cost: int | None = 0
    tokens: tuple[int, int, int] = (0, 0, 0)
    continuation: str | None = None
    held: bool = False
    lane: str = ""


class Unbilled(_Entry, frozen=True):
    """A model call failed at no cost. One that merely has no response is charged its worst case."""

    lane: str = ""


class Corrected(_Entry, frozen=True):
    """An answer was not accepted, and the model is told why. Only `counted` corrections are bounded.

    The answer stays in the history unless it is `dropped`, as one that output guards have not passed must be.
    """

    note: str
    counted: bool = True
    dropped: bool = False
    lane: str = ""


class Began(_Entry, frozen=True):
    """One attempt at a tool. `write_at` makes it the intent to write; `child` names the agent that it starts."""

    call: str
    cost: int = 0
    write_at: float | None = None
    child: str | None = None
    input: str = ""


class Finished(_Entry, frozen=True):
    call: str
    content: str = ""
    error: bool = False
    is_json: bool = False
    media: tuple[Media, ...] = ()
    proposal: Proposal | None = None


class Changed(_Entry, frozen=True):
    """New values in `ctx.state` and `ctx.artifacts`, and the number of hooks called since the last commit."""

    state: dict[str, Raw] | None = None
    state_removed: tuple[str, ...] = ()
    artifacts: dict[str, Raw] | None = None
    artifacts_removed: tuple[str, ...] = ()
    hook_calls: int = 0


class Rejected(_Entry, frozen=True):
    """The gate refused a transfer. `told` is the answer to the calls that asked for it."""

    audit: Audit
    reason: Reason
    problems: tuple[str, ...]
    then: OnReject
    told: str
    calls: tuple[str, ...] = ()
    counted: bool = True


class Transferred(_Entry, frozen=True):
    """The gate admitted a transfer. This fixes what crosses, and the new thread if there is to be one."""

    audit: Audit
    call: str | None
    told: str
    crossing: Crossing
    brief: str | None = None
    notes: tuple[str, ...] = ()
    packet: Packet | None = None
    to_thread: str | None = None


class Moved(_Entry, frozen=True):
    """The last entry of a thread. It is committed together with the first of the next."""

    thread: str
    journal: str


class Checked(_Entry, frozen=True):
    """A receiver tried to end its stage. It stays open only if the outcome is "failed"."""

    outcome: Literal["done", "failed", "blocked", "handed_back"]
    results: dict[str, CheckResult]


class Waited(_Entry, frozen=True):
    """`version` is the state version stamped on the packet that waits."""

    wait: Wait
    version: str | None = None


class Answered(_Entry, frozen=True):
    wait: str
    verdict: WaitVerdict
    by: str | None = None
    text: str = ""
    is_json: bool = False


class Heard(_Entry, frozen=True):
    """The user wrote while a person held the conversation."""

    text: str
    media: tuple[Media, ...] = ()
    ceiling: Ceiling | None = None
    budgets: tuple[Budget, ...] = ()


class Replied(_Entry, frozen=True):
    text: str
    by: str


class Released(_Entry, frozen=True):
    """A person asked to hand the conversation to an agent."""

    proposal: Proposal
    by: str


class Traced(_Entry, frozen=True):
    """The W3C `traceparent` of the span that last touched the run, for whichever process goes on with it."""

    span: str


class Paused(_Entry, frozen=True):
    active_ms: int = 0


class Resumed(_Entry, frozen=True):
    """A writer took over: after a wait, or from one that died."""


class Ended(_Entry, frozen=True):
    """`output` is stored only if a guard replaced the reply. `typed_by` names the agent whose type it has."""

    status: Literal["completed", "failed", "cancelled"]
    output: str | None = None
    typed_by: str | None = None
    error: Failure | None = None


class Snapshot(_Entry, frozen=True):
    """Where a fold may start: at the head of a thread that a run moved to, or at a checkpoint.

    A checkpoint holds no messages, so it is used only once every turn before it has left the history.
    """

    facts: Facts
    views: dict[str, SavedView]
    progress: Progress | None = None


Entry = (
    Started
    | Entered
    | Imported
    | Refused
    | Reserved
    | Asked
    | Responded
    | Unbilled
    | Corrected
    | Began
    | Finished
    | Changed
    | Rejected
    | Transferred
    | Moved
    | Checked
    | Waited
    | Answered
    | Heard
    | Replied
    | Released
    | Traced
    | Paused
    | Resumed
    | Ended
    | Snapshot
)

encode = json.Encoder().encode
_decoder = json.Decoder(list[Entry])


def decode(body: bytes, thread: str, seq: int) -> list[Entry]:
    try:
        return _decoder.decode(body)
    except (DecodeError, HandrailError, ValueError, TypeError, RecursionError) as error:
        raise damaged(thread, seq) from error


class Damaged(HandrailError):
    pass


def damaged(thread: str, seq: int) -> Damaged:
    return Damaged(
        "STORAGE_UNAVAILABLE", f"thread {thread}: journal entry {seq} is damaged; restore it, or delete the thread"
    )
