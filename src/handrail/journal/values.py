"""The values that entries are made of. Their field names are the stored format."""

from typing import Any, Literal

from msgspec import Raw, Struct

from handrail.authority import Standing
from handrail.contracts.packet import Packet
from handrail.definitions.policy import Budget, Ceiling, Principal
from handrail.errors import Code, HandrailError, Reason
from handrail.history.redaction import Redactions
from handrail.messages import Message

Status = Literal["queued", "running", "waiting", "completed", "handed_off", "failed", "cancelled"]
UNDER_WAY: tuple[Status, ...] = ("running", "waiting")
WaitKind = Literal["approval", "unknown_outcome", "escalation", "person"]
APPROVABLE: tuple[WaitKind, ...] = ("approval", "escalation")
WaitVerdict = Literal["approved", "rejected", "expired", "done", "not_done"]
CheckResult = Literal["passed", "failed", "unchecked"]


class Failure(Struct, frozen=True, omit_defaults=True):
    code: Code
    message: str
    reason: Reason | None = None

    @classmethod
    def of(cls, error: HandrailError) -> Failure:
        return cls(error.code, error.message, error.reason)

    def error(self) -> HandrailError:
        return HandrailError(self.code, self.message, self.reason)


class Wait(Struct, frozen=True, omit_defaults=True):
    """Something that a run needs from a person. `digest` binds an answer to this exact call.

    `who` is "user" if the thread's principal may approve it too. `reason` says why the run waits.
    """

    id: str
    kind: WaitKind
    agent: str
    tool: str | None
    arguments: dict[str, Any]
    digest: str
    run: str
    thread: str
    principal: Principal
    created_at: float
    expires_at: float | None = None
    who: Literal["staff", "user"] = "staff"
    reason: str = ""
    call: str | None = None
    target: str | None = None


class Proposal(Struct, frozen=True, omit_defaults=True):
    """A request for a transfer. `input` and `packet` are JSON, as yet unchecked.

    `fields` holds the part of a packet that a model proposed. `claimed` marks a packet from another service.
    """

    target: str
    input: str | None = None
    packet: str | None = None
    fields: str | None = None
    claimed: bool = False


class Audit(Struct, frozen=True, omit_defaults=True):
    """What the gate saw of one request. `before` and `after` are the source's grants and the target's."""

    target: str
    filter: str = ""
    version: str | None = None
    before: tuple[str, ...] = ()
    after: tuple[str, ...] = ()


class Tally(Struct, omit_defaults=True, gc=False):
    """Spending and counts. `cost` leaves out the `unpriced` calls."""

    cost: int = 0
    unpriced: int = 0
    model_calls: int = 0
    tool_calls: int = 0
    handoffs: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0


class Progress(Struct, omit_defaults=True):
    """The part of a run that follows it to a new thread. `position` is that of its newest message."""

    id: str
    origin: str
    deployment: str
    limits: dict[str, int | float]
    path: list[str]
    output_of: str | None
    position: int
    total: Tally
    by_agent: dict[str, Tally]
    steps: int = 0
    hook_calls: int = 0
    waits_opened: int = 0
    active_ms: int = 0
    span: str | None = None
    to_thread: str | None = None


class Frame(Struct, omit_defaults=True):
    """A holder on the stack. `brief` is the input or packet that it was given, kept however old it grows."""

    standing: Standing
    brief: Message | None = None
    packet: Packet | None = None
    stage_from: str | None = None
    checks: dict[str, CheckResult] | None = None


class Sighting(Struct, omit_defaults=True, gc=False):
    """Where the latest call of a tool, or the latest approval of one, is to be found."""

    call: str
    after: int
    writes: int = 0
    failed: bool = False
    is_json: bool = False
    by: str | None = None


class Facts(Struct, omit_defaults=True):
    """All of a thread's state but its messages and its run.

    `root` is the first thread of the chain of moves, `floor` the oldest turn that is still shown, `latest`
    the position of the user's latest message, and `version` counts the changes that make a packet stale.
    """

    root: str
    principal: Principal | None = None
    turn: int = 0
    floor: int = 0
    latest: int = 0
    calls: int = 0
    version: int = 0
    writes: int = 0
    has_media: bool = False
    stack: list[Frame] = []
    ceilings: tuple[Ceiling, ...] = ()
    budgets: dict[str, Budget] = {}
    state: dict[str, Raw] = {}
    artifacts: dict[str, Raw] = {}
    artifact_versions: dict[str, int] = {}
    checks: dict[str, Sighting] = {}
    decisions: dict[str, Sighting] = {}


class SavedView(Struct, frozen=True, omit_defaults=True):
    messages: tuple[Message, ...] = ()
    redactions: Redactions = ()
    left_at: int = 0
