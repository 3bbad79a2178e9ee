"""The fold of one run: its account, its unanswered calls and its waits. It needs no other run's entries."""

from collections.abc import Callable
from typing import Any

from msgspec import Struct

from handrail.journal import entries as e
from handrail.journal.values import Failure, Progress, Proposal, Status, Tally, Wait, WaitKind
from handrail.messages import TURN_SPAN, Message, ToolCall

# A transfer that code asked for has no model's call behind it, so it is given this one.
CODE_CALL = "transfer"

SKIPPED = "Not run: no other call runs in a response that hands off."
_ABANDONED = "Not completed: the run ended first."
_UNKNOWN = "Interrupted: whether this took effect is unknown. A person will check. Do not repeat it."


class Call(Struct):
    """A call that the model has not yet been shown the result of."""

    call: ToolCall
    lane: Lane
    attempts: int = 0
    write_at: float | None = None
    result: e.Finished | None = None
    proposal: Proposal | None = None
    version: str | None = None
    wait: Wait | None = None
    answers: dict[WaitKind, e.Answered] | None = None

    def answer(self, kind: WaitKind) -> e.Answered | None:
        return self.answers.get(kind) if self.answers else None


class Lane(Struct):
    """One agent at work: the holder, or a child. `tallies` are all those that its spending counts towards."""

    id: str
    agent: str
    tallies: tuple[Tally, ...]
    parent: Lane | None = None
    began_ms: int | None = None
    entering: bool = True
    step: int = 0
    asked: e.Asked | None = None
    reply: e.Responded | None = None
    calls: tuple[Call, ...] = ()
    corrections: int = 0
    continuations: dict[int, str] = {}


# Messages that have become part of a lane's conversation.
Said = tuple[Lane, list[Message]] | None


class Run:
    """`arrival` is a transfer that has been admitted, but whose target has not yet passed its guards."""

    __slots__ = (
        "arrival",
        "calls",
        "code_call",
        "earmarked",
        "ended",
        "heard",
        "holder",
        "lanes",
        "messages",
        "output",
        "progress",
        "rejections",
        "reserved",
        "started",
        "status",
        "waits",
    )

    def __init__(self, progress: Progress, started: e.Started | None = None) -> None:
        self.progress = progress
        self.started = started
        self.status: Status = "running"
        self.lanes: dict[str, Lane] = {}
        self.holder = self._open_lane("", progress.path[-1], None)
        self.holder.entering = started is not None
        self.calls: dict[str, Call] = {}
        self.code_call: Call | None = None
        self.arrival: e.Transferred | None = None
        self.rejections: dict[str, list[e.Rejected]] = {}
        self.waits: dict[str, Wait] = {}
        self.heard: tuple[int, ...] = ()
        self.reserved = self.earmarked = 0
        self.messages: list[Message] = []
        self.output: str | None = None
        self.ended: e.Ended | None = None

    @classmethod
    def begin(cls, started: e.Started, thread: str) -> Run:
        output_of = started.agent if started.proposal is None else None
        position = started.turn * TURN_SPAN
        limits = started.limits or {}
        progress = Progress(
            started.run, thread, started.deployment, limits, [started.agent], output_of, position, Tally(), {}
        )
        run = cls(progress, started)
        if started.proposal:
            run._ask_by_code(started.proposal)
        return run

    @property
    def id(self) -> str:
        return self.progress.id

    @property
    def agent(self) -> str:
        return self.progress.path[-1]

    @property
    def error(self) -> Failure | None:
        return self.ended.error if self.ended else None

    @property
    def committed_micros(self) -> int:
        """What has been spent, and what calls in flight may yet spend."""
        return self.progress.total.cost + self.reserved

    def apply(self, entry: e.Entry) -> Said:
        fold = _FOLDS.get(type(entry))
        return fold(self, entry) if fold else None

    def exchange(self, lane: Lane, told: dict[str, e.Finished], otherwise: str = SKIPPED) -> list[Message]:
        """The lane's response with a result for each call, as it would stand if it were closed now."""
        reply, at = lane.reply, self.progress.position + 1
        if reply is None or not reply.calls:
            return []
        messages = [Message("assistant", reply.text, at, lane.agent, reply.calls)]
        for each in lane.calls:
            call = each.call
            result = (
                told.get(call.id) or each.result or e.Finished(call.id, _UNKNOWN if each.write_at else otherwise, True)
            )
            messages.append(
                Message("tool", result.content, at, lane.agent, (), call.id, call.name, result.error, result.media)
            )
        return messages

    def acknowledgement(self, call_id: str | None, told: str) -> dict[str, e.Finished]:
        return {} if call_id is None else {call_id: self._told(call_id, told, False)}

    def next_position(self) -> int:
        self.progress.position += 1
        return self.progress.position

    def _told(self, call_id: str, told: str, error: bool) -> e.Finished:
        # A tool that asks for a transfer has run, whatever the gate says, and the model must know that.
        result = self.calls[call_id].result
        return e.Finished(call_id, f"{result.content} {told}", False) if result else e.Finished(call_id, told, error)

    def _open_lane(self, lane_id: str, agent: str, parent: Lane | None) -> Lane:
        by_agent = self.progress.by_agent
        own = by_agent.get(agent) or by_agent.setdefault(agent, Tally())
        # The first tally is the one that the lane's own limits bound; the last is its agent's.
        tallies = (Tally(), *parent.tallies[:-1], own) if parent else (self.progress.total, own)
        self.lanes[lane_id] = lane = Lane(lane_id, agent, tallies, parent)
        return lane

    def _ask_by_code(self, proposal: Proposal) -> None:
        self.code_call = self.calls[CODE_CALL] = Call(ToolCall("handoff", id=CODE_CALL), self.holder, proposal=proposal)

    def _close(self, lane: Lane, told: dict[str, e.Finished], otherwise: str = SKIPPED) -> Said:
        messages = self.exchange(lane, told, otherwise)
        for each in lane.calls:
            self._forget(each)
        if self.code_call and lane is self.holder:
            self._forget(self.code_call)
            self.code_call = None
        reply, lane.reply, lane.calls = lane.reply, None, ()
        if not (messages and reply):
            return None
        at = self.next_position()
        if reply.continuation:
            lane.continuations[at] = reply.continuation
        return self._say(lane, messages)

    def _forget(self, call: Call) -> None:
        del self.calls[call.call.id]
        if call.wait and call.wait.kind != "unknown_outcome":
            self.waits.pop(call.wait.id, None)
        self._close_child(call)

    def _close_child(self, call: Call) -> None:
        if child := self.lanes.pop(call.call.id, None):
            self._charge_lost_call(child)
            for each in child.calls:
                self._forget(each)

    def _say(self, lane: Lane, messages: list[Message]) -> Said:
        if lane.parent is None:
            self.messages += messages
        return lane, messages

    def _settle(self, lane: Lane, cost: int | None, tokens: tuple[int, int, int] = (0, 0, 0)) -> None:
        assert lane.asked is not None
        self.reserved -= lane.asked.reserved or 0
        cost = lane.asked.reserved if cost is None else cost
        lane.asked = None
        for tally in lane.tallies:
            if cost is None:
                tally.unpriced += 1
            else:
                tally.cost += cost
            tally.input_tokens += tokens[0]
            tally.output_tokens += tokens[1]
            tally.cached_tokens += tokens[2]

    def _charge_lost_call(self, lane: Lane) -> None:
        if lane.asked:
            self._settle(lane, None)

    def _entered(self, entry: e.Entered) -> Said:
        if entry.lane:
            self.lanes[entry.lane].entering = False
            return None
        if self.arrival:
            self.holder = self._open_lane("", self.agent, None)
            self.holder.entering, self.arrival, self.heard = False, None, ()
            return None
        self.holder.entering = False
        started = self.started
        if started is None or started.text is None:
            return None
        self.next_position()  # Reference material goes here, before the message, if the turn moves.
        at = self.next_position()
        text = entry.replaced[at] if entry.replaced else started.text
        return self._say(self.holder, [Message("user", text, at, media=started.media)])

    def _imported(self, entry: e.Imported) -> Said:
        self.progress.position = entry.messages[-1].at
        self.messages += entry.messages
        return None

    def _refused(self, entry: e.Refused) -> Said:
        self.arrival = None
        self.progress.path.pop()
        return None

    def _reserved(self, entry: e.Reserved) -> Said:
        self.earmarked += entry.micros
        return None

    def _asked(self, entry: e.Asked) -> Said:
        lane = self.lanes[entry.lane]
        lane.asked = entry
        lane.began_ms = entry.active_ms if lane.began_ms is None else lane.began_ms
        self.reserved += entry.reserved or 0
        self.earmarked = self.earmarked and self.earmarked - (entry.reserved or 0)
        self.progress.active_ms = entry.active_ms
        for tally in lane.tallies:
            tally.model_calls += 1
        return None

    def _responded(self, entry: e.Responded) -> Said:
        lane = self.lanes[entry.lane]
        self._settle(lane, entry.cost, entry.tokens)
        lane.reply = entry
        lane.step += 1
        self.progress.steps += lane.parent is None
        if entry.calls:
            lane.calls = tuple([Call(call, lane) for call in entry.calls])
            for each in lane.calls:
                self.calls[each.call.id] = each
        return None

    def _unbilled(self, entry: e.Unbilled) -> Said:
        self._settle(self.lanes[entry.lane], 0)
        return None

    def _corrected(self, entry: e.Corrected) -> Said:
        lane = self.lanes[entry.lane]
        reply, lane.reply = lane.reply, None
        lane.corrections += entry.counted
        text = reply.text if reply and not entry.dropped else ""
        kept = [Message("assistant", text, self.next_position(), lane.agent)] if text.strip() else []
        return lane, [*kept, Message("user", entry.note, self.next_position(), kind="note")]

    def _began(self, entry: e.Began) -> Said:
        call = self.calls[entry.call]
        for tally in call.lane.tallies:
            tally.tool_calls += not call.attempts
            tally.cost += entry.cost
        self.earmarked = self.earmarked and self.earmarked - entry.cost
        call.attempts += 1
        call.write_at = call.write_at or entry.write_at
        if entry.child:
            self._open_lane(entry.call, entry.child, call.lane)
        return None

    def _finished(self, entry: e.Finished) -> Said:
        call = self.calls[entry.call]
        call.result, call.proposal = entry, entry.proposal
        self._close_child(call)
        if entry.proposal:
            # What was approved was the tool's call, not the transfer that it now asks for.
            call.answers = None
        for each in call.lane.calls:
            if each.result is None or each.proposal:
                return None
        return self._close(call.lane, {})

    def _changed(self, entry: e.Changed) -> Said:
        self.progress.hook_calls += entry.hook_calls
        return None

    def _rejected(self, entry: e.Rejected) -> Said:
        self.rejections.setdefault(self.agent, []).append(entry)
        if entry.then == "escalate":
            return None
        return self._close(self.holder, {call: self._told(call, entry.told, True) for call in entry.calls})

    def _transferred(self, entry: e.Transferred) -> Said:
        for tally in self.holder.tallies:
            tally.handoffs += 1
            tally.tool_calls += 1
        self.progress.path.append(entry.audit.target)
        self.progress.output_of = self.progress.output_of or entry.audit.target
        self.arrival = entry
        self.waits.clear()
        return self._close(self.holder, self.acknowledgement(entry.call, entry.told))

    def _moved(self, entry: e.Moved) -> Said:
        self.progress.to_thread, self.progress.output_of = entry.thread, self.agent
        return None

    def _waited(self, entry: e.Waited) -> Said:
        wait = entry.wait
        self.waits[wait.id] = wait
        self.progress.waits_opened += 1
        if wait.call:
            call = self.calls[wait.call]
            call.wait, call.version = wait, entry.version
        return None

    def _answered(self, entry: e.Answered) -> Said:
        wait = self.waits.pop(entry.wait)
        if call := self.calls.get(wait.call or ""):
            call.wait, call.answers = None, {**(call.answers or {}), wait.kind: entry}
            return None
        outcome = f"took effect. {entry.text}".strip() if entry.verdict == "done" else "did not take effect."
        note = f"A person checked: the interrupted call of {wait.tool} {outcome}"
        return self._say(self.holder, [Message("user", note, self.next_position(), kind="note")])

    def _heard(self, entry: e.Heard) -> Said:
        at = self.next_position()
        self.heard = (*self.heard, at)
        return self._say(self.holder, [Message("user", entry.text, at, media=entry.media)])

    def _replied(self, entry: e.Replied) -> Said:
        return self._say(self.holder, [Message("assistant", entry.text, self.next_position(), self.agent)])

    def _released(self, entry: e.Released) -> Said:
        self._ask_by_code(entry.proposal)
        return None

    def _traced(self, entry: e.Traced) -> Said:
        self.progress.span = entry.span
        return None

    def _paused(self, entry: e.Paused) -> Said:
        self.status, self.progress.active_ms, self.earmarked = "waiting", entry.active_ms, 0
        return None

    def _resumed(self, entry: e.Resumed) -> Said:
        self.status, self.earmarked = "running", 0
        for lane in self.lanes.values():
            self._charge_lost_call(lane)
        return None

    def _ended(self, entry: e.Ended) -> Said:
        self.ended, self.arrival, self.earmarked = entry, None, 0
        self.status = "handed_off" if entry.status == "completed" and self.progress.to_thread else entry.status
        lane = self.holder
        if entry.status != "completed":
            self._charge_lost_call(lane)
            said = self._close(lane, {}, _ABANDONED)
            self.waits = {key: wait for key, wait in self.waits.items() if wait.kind == "unknown_outcome"}
            return said
        if lane.reply is None:
            self.output = ""
            return None
        self.output, lane.reply = lane.reply.text if entry.output is None else entry.output, None
        return self._say(lane, [Message("assistant", self.output, self.next_position(), lane.agent)])


_FOLDS: dict[type, Callable[[Run, Any], Said]] = {
    e.Entered: Run._entered,
    e.Imported: Run._imported,
    e.Refused: Run._refused,
    e.Reserved: Run._reserved,
    e.Asked: Run._asked,
    e.Responded: Run._responded,
    e.Unbilled: Run._unbilled,
    e.Corrected: Run._corrected,
    e.Began: Run._began,
    e.Finished: Run._finished,
    e.Changed: Run._changed,
    e.Rejected: Run._rejected,
    e.Transferred: Run._transferred,
    e.Moved: Run._moved,
    e.Waited: Run._waited,
    e.Answered: Run._answered,
    e.Heard: Run._heard,
    e.Replied: Run._replied,
    e.Released: Run._released,
    e.Traced: Run._traced,
    e.Paused: Run._paused,
    e.Resumed: Run._resumed,
    e.Ended: Run._ended,
}
