"""Judges a packet against a task, with no runtime and no effect."""

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, Literal

from msgspec import Struct

from handrail.contracts.packet import Evidence, Packet
from handrail.contracts.shape import all_quoted, quoted, read_shape
from handrail.errors import Reason

Freshness = Literal["current", "stale", "missing"]
type KnownEvidence = (
    Callable[[Evidence], Freshness | bool]
    | Mapping[Any, Freshness | bool]
    | Collection[str | tuple[str, str] | Evidence]
)


class Verdict(Struct, frozen=True):
    """Either the accepted `packet`, or the `reason` for rejecting it and every one of its `problems`."""

    packet: Packet | None = None
    reason: Reason | None = None
    problems: list[str] = []

    @property
    def ok(self) -> bool:
        return self.reason is None

    def __bool__(self) -> bool:
        # Otherwise `if accept(...)` would let every packet through.
        return self.ok


def read_packet(packet: object) -> Verdict:
    """Checks only the shape of a dict, JSON text, the bytes of a file, or a `Packet`."""
    read, problems = read_shape(packet)
    return Verdict(None, "invalid", problems) if problems else Verdict(read)


def accept(
    packet: object,
    *,
    task_id: str,
    allowed_tools: Iterable[str],
    state_version: str | None = None,
    evidence: KnownEvidence | None = None,
) -> Verdict:
    """Judges a packet for the task `task_id` and a receiver that may hold `allowed_tools`. It never raises.

    `state_version` is the task's current one; it is compared only if the packet states one too. `evidence` says
    what exists: a function from an `Evidence` to "current", "stale" or "missing"; a mapping from references to those
    words or to bools; or a collection of references. A `(kind, reference)` pair may stand for a reference.

    Every problem is listed. The reason is the first that applies of invalid, unauthorized and stale.
    """
    read, faults = read_shape(packet)
    if read is None:
        return Verdict(None, "invalid", faults)
    return judge_parts(read, faults, task_id, allowed_tools, state_version, evidence)


def judge_parts(
    read: Any,
    faults: list[str],
    task_id: str,
    allowed_tools: Iterable[str],
    state_version: str | None,
    evidence: KnownEvidence | None,
) -> Verdict:
    """Judges what `read_shape` gave. The sound parts of a faulty packet count, so that one repair can mend all."""
    invalid = list(faults)
    unauthorized: list[str] = []
    stale: list[str] = []
    if read.task_id not in (None, task_id):
        invalid.append(f"$.taskId: {quoted(read.task_id)} is another task; this task is {quoted(task_id)}")
    if read.authority and read.authority.allowed_tools:
        if read.authority.forbidden_actions:
            invalid += _contradictions(read.authority.allowed_tools, read.authority.forbidden_actions)
        unauthorized += _excess(read.authority.allowed_tools, allowed_tools)
    if state_version is not None and read.state_version not in (None, str(state_version)):
        stale.append(
            f"$.stateVersion: the task has changed since {quoted(read.state_version)}; check that the packet "
            f"still holds, and send it with the current version, {quoted(state_version)}"
        )
    if evidence is not None:
        _check_evidence(read.evidence or (), evidence, invalid, stale)
    if not (invalid or unauthorized or stale):
        return Verdict(read)
    reason: Reason = "invalid" if invalid else "unauthorized" if unauthorized else "stale"
    return Verdict(None, reason, invalid + unauthorized + stale)


def _contradictions(tools: Collection[str | None], forbidden: Collection[str | None]) -> list[str]:
    return [
        f"$.authority.forbiddenActions[{index}]: {quoted(action)} is also in allowedTools; "
        "remove it from one of the two lists"
        for index, action in enumerate(forbidden)
        if action and action.removeprefix("tool:") in tools
    ]


def _excess(tools: Iterable[str | None], allowed_tools: Iterable[str]) -> list[str]:
    allowed = {allowed_tools} if isinstance(allowed_tools, str) else set(allowed_tools)
    excess = [tool for tool in tools if tool and tool not in allowed]
    if not excess:
        return []
    remedy = f"choose only from {all_quoted(sorted(allowed))}" if allowed else "it may use no tools, so send []"
    return [f"$.authority.allowedTools: the receiver may not use {all_quoted(dict.fromkeys(excess))}; {remedy}"]


def _check_evidence(
    cited: Iterable[Evidence | None], known: KnownEvidence, invalid: list[str], stale: list[str]
) -> None:
    for index, item in enumerate(cited):
        if not (item and item.kind and item.reference):
            continue
        try:
            freshness = _freshness(item, known)
        except Exception as error:  # The sender chose the reference, and must not be able to crash the receiver.
            freshness = error
        if freshness is True or freshness == "current":
            continue
        subject = f"$.evidence[{index}]: the {item.kind} {quoted(item.reference)}"
        if freshness == "stale":
            stale.append(f"{subject} has since been replaced or removed; produce it again, or cite current evidence")
        elif isinstance(freshness, Exception):
            invalid.append(f"{subject} could not be checked: `evidence` raised {type(freshness).__name__}")
        elif not freshness or freshness == "missing":
            invalid.append(f"{subject} is not on record for this task; produce it first, or cite evidence that exists")
        else:
            invalid.append(f'{subject} could not be checked: `evidence` must answer "current", "stale" or "missing"')


def _freshness(item: Evidence, known: KnownEvidence) -> object:
    if callable(known):
        return known(item)
    if isinstance(known, str):
        return known == item.reference
    for key in ((item.kind, item.reference), item, item.reference):
        if key in known:
            return known[key] if isinstance(known, Mapping) else True
    return False
