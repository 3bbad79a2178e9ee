"""Events and audit records are read off the entries, so every reader sees the same ones, live or years later."""

from collections.abc import Iterator
from typing import Any, Literal

from msgspec import Struct, json, to_builtins

from handrail.errors import Reason
from handrail.journal import entries as e
from handrail.journal.run import CODE_CALL, Lane, Run
from handrail.journal.values import CheckResult
from handrail.messages import Message


class Event(Struct, frozen=True):
    """`seq` counts from 1 with no gap. A live `text.delta` is not stored, and repeats the `seq` before it.

    `time` is when it was committed, in seconds since the epoch.
    """

    seq: int
    type: str
    agent: str
    data: dict[str, Any]
    run: str = ""
    time: float = 0.0


class AuditRecord(Struct):
    """The gate's decision on one transfer. It holds no conversation. `version` is the task's state version.

    `stage` and `checks` say how the receiver's stage last stood, on an edge with a contract.
    """

    run: str
    task: str
    time: float
    version: str | None
    source: str
    target: str
    filter: str
    verdict: Literal["accepted", "rejected"]
    reason: Reason | None = None
    problems: tuple[str, ...] = ()
    then: str | None = None
    authority_before: tuple[str, ...] = ()
    authority_after: tuple[str, ...] = ()
    packet_id: str | None = None
    to_thread: str | None = None
    stage: str | None = None
    checks: dict[str, CheckResult] = {}


def audit_record(run: Run, thread: str, entry: e.Transferred | e.Rejected, time: float) -> AuditRecord:
    """`run` is as it stood before the entry."""
    audit = entry.audit
    known = (run.id, thread, time, audit.version, run.agent, audit.target, audit.filter)
    if isinstance(entry, e.Rejected):
        return AuditRecord(*known, "rejected", entry.reason, entry.problems, entry.then, audit.before, audit.after)
    packet_id = entry.packet.packet_id if entry.packet else None
    return AuditRecord(*known, "accepted", None, (), None, audit.before, audit.after, packet_id, entry.to_thread)


_Draft = tuple[str, str, dict[str, Any]]


class Replay:
    """Folds the runs in a stretch of rows, without the cost of anyone's view."""

    def __init__(self, thread: str, narrated: bool = True) -> None:
        self.thread = thread
        self.run: Run | None = None
        self.moved: e.Moved | None = None
        self.messages: list[Message] = []
        self.audit: list[AuditRecord] = []
        self.seq = 0
        self._narrated = narrated
        self._answer: dict[str, Any] = {}

    def fold(self, entries: list[e.Entry], row: int, time: float) -> list[Event]:
        events = []
        try:
            for entry in entries:
                for kind, agent, data in self._apply(entry, time):
                    self.seq += 1
                    events.append(Event(self.seq, kind, agent, data, self.run.id if self.run else "", time))
        except (AssertionError, LookupError) as error:
            raise e.damaged(self.thread, row) from error
        return events

    def _apply(self, entry: e.Entry, time: float) -> list[_Draft]:
        if isinstance(entry, e.Started):
            self.run = Run.begin(entry, self.thread)
        elif isinstance(entry, e.Snapshot):
            if self.run is None:
                self.run = Run(entry.progress) if entry.progress else None
                holder = entry.facts.stack[-1].standing.agent if entry.facts.stack else ""
                self.messages += entry.views[holder].messages if holder in entry.views else ()
            return []
        elif isinstance(entry, e.Moved):
            self.moved = entry
        run = self.run
        assert run is not None
        self._record(run, entry, time)
        drafts = list(self._narrate(run, entry)) if self._narrated else []
        known = len(run.messages)
        run.apply(entry)
        self.messages += run.messages[known:]
        if isinstance(entry, e.Ended) and self._narrated:
            drafts.append(("run.completed", run.agent, _ending(run, entry)))
        return drafts

    def _record(self, run: Run, entry: e.Entry, time: float) -> None:
        if isinstance(entry, e.Transferred | e.Rejected):
            self.audit.append(audit_record(run, self.thread, entry, time))
        elif isinstance(entry, e.Checked):
            for earlier in reversed(self.audit):
                if earlier.target == run.agent and earlier.packet_id:
                    earlier.stage, earlier.checks = entry.outcome, entry.results
                    break

    def _narrate(self, run: Run, entry: e.Entry) -> Iterator[_Draft]:
        match entry:
            case e.Started():
                yield "run.started", entry.agent, {"thread": self.thread}
            case e.Asked() | e.Responded() | e.Corrected():
                yield from _model_events(run.lanes[entry.lane], entry)
            case e.Began() | e.Finished():
                yield from _tool_events(run, entry)
            case e.Transferred():
                yield from _transfer_events(run, entry, self.audit[-1])
            case e.Rejected():
                sides = {"from_agent": run.agent, "to_agent": entry.audit.target}
                verdict = {"reason": entry.reason, "problems": list(entry.problems), "then": entry.then}
                yield "handoff.rejected", run.agent, sides | verdict
            case e.Checked():
                yield "stage.checked", run.agent, {"outcome": entry.outcome, "checks": entry.results}
            case e.Heard():
                yield "message.received", run.agent, {"text": entry.text}
            case e.Replied():
                yield "person.replied", run.agent, {"text": entry.text, "by": entry.by}
            case e.Answered():
                self._answer = {"wait": entry.wait, "verdict": entry.verdict, "by": entry.by}
            case e.Paused():
                yield "run.waiting", run.agent, {"waiting": to_builtins(list(run.waits.values()))}
            case e.Resumed():
                yield "run.resumed", run.agent, self._answer | {"recovered": run.status == "running"}
                self._answer = {}
            case e.Ended() if entry.status != "completed" and _is_shown_answer(run.holder):
                yield "text.discarded", run.agent, {}


def _is_shown_answer(lane: Lane) -> bool:
    reply = lane.reply
    return reply is not None and bool(reply.text) and not (reply.held or reply.calls or lane.id)


def _model_events(lane: Lane, entry: e.Asked | e.Responded | e.Corrected) -> Iterator[_Draft]:
    child = {"parent_call": lane.id} if lane.id else {}
    if isinstance(entry, e.Asked):
        yield "model.started", lane.agent, {"step": lane.step, **child}
    elif isinstance(entry, e.Responded):
        tokens = dict(zip(("input_tokens", "output_tokens", "cached_tokens"), entry.tokens, strict=True))
        text = "" if entry.held or lane.id else entry.text
        yield "model.completed", lane.agent, {"text": text, "cost_micros": entry.cost, **tokens, **child}
    elif _is_shown_answer(lane):
        yield "text.discarded", lane.agent, {}


def _tool_events(run: Run, entry: e.Began | e.Finished) -> Iterator[_Draft]:
    call = run.calls[entry.call]
    lane = call.lane
    which = {"tool": call.call.name, "call_id": entry.call} | ({"parent_call": lane.id} if lane.id else {})
    if not call.attempts:
        yield "tool.started", lane.agent, {**which, "arguments": call.call.arguments}
    if isinstance(entry, e.Finished):
        yield "tool.completed", lane.agent, {**which, "result": entry.content, "error": entry.error}


def _transfer_events(run: Run, entry: e.Transferred, record: AuditRecord) -> Iterator[_Draft]:
    call = run.calls.get(entry.call or "")
    if call and call.result is None:
        which = {"tool": call.call.name, "call_id": call.call.id}
    else:
        which = {"tool": "handoff", "call_id": f"{CODE_CALL}{run.progress.total.handoffs + 1}"}
    sides = {"from_agent": run.agent, "to_agent": entry.audit.target}
    yield "tool.started", run.agent, {**which, "to_agent": entry.audit.target}
    outcome = {"handoffs": run.progress.total.handoffs + 1, "to_thread": record.to_thread}
    yield "tool.completed", run.agent, {**which, **sides, **outcome}


def _ending(run: Run, entry: e.Ended) -> dict[str, Any]:
    total = run.progress.total
    return {
        "status": run.status,
        "output": json.decode(run.output) if entry.typed_by and run.output else run.output,
        "error": to_builtins(entry.error),
        "to_thread": run.progress.to_thread,
        "cost_micros": None if total.unpriced else total.cost,
    }
