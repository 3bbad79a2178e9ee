"""The fold of a thread: who holds it, on what terms, and what each agent has seen."""

from collections.abc import Callable, Iterable
from typing import Any

from msgspec import json
from msgspec.structs import replace

from handrail.authority import Standing
from handrail.contracts.packet import Packet
from handrail.definitions.policy import Principal
from handrail.history.crossing import Crossing
from handrail.history.redaction import redacted
from handrail.history.view import View
from handrail.journal import entries as e
from handrail.journal.conversation import PUBLIC, Conversation
from handrail.journal.run import Lane, Run
from handrail.journal.values import Facts, Frame, Sighting
from handrail.messages import Message

TURNS_PER_CHECKPOINT = 32


class Thread:
    """`journal` names this thread's rows in a store, and `head` counts those that have been folded.

    A thread that is deleted and begun again gets a new journal, so that no stale writer can add to it.
    `base` is the row from which a fold gives this same state.
    """

    __slots__ = ("base", "checkpoints", "child_views", "conversation", "facts", "head", "id", "journal", "moved", "run")

    def __init__(self, thread_id: str, journal: str, head: int = 0) -> None:
        self.id = thread_id
        self.journal = journal
        self.head = self.base = head
        self.facts = Facts(thread_id)
        self.conversation = Conversation()
        self.child_views: dict[str, View] = {}
        self.checkpoints: tuple[tuple[int, int], ...] = ()
        self.run: Run | None = None
        self.moved: e.Moved | None = None

    @property
    def principal(self) -> Principal:
        assert self.facts.principal is not None
        return self.facts.principal

    @property
    def holder(self) -> str | None:
        return self.facts.stack[-1].standing.agent if self.facts.stack else None

    def frame_of(self, agent: str) -> Frame | None:
        for frame in self.facts.stack:
            if frame.standing.agent == agent:
                return frame
        return None

    def view_of(self, lane: Lane) -> View:
        return self.child_views[lane.id] if lane.id else self.conversation.views[lane.agent]

    def standing_after(self, target: str, packet: Packet | None) -> Standing:
        frame, source = self.frame_of(target), self.facts.stack[-1].standing
        earlier = frame.standing if frame else None
        if packet is None:
            return source.hand_to(target, earlier)
        no_writes = ("effect:write",) if packet.confirmed_state == "blocked" else ()
        terms = packet.authority
        return source.hand_to(target, earlier, terms.allowed_tools, (*terms.forbidden_actions, *no_writes))

    def effective(self, crossing: Crossing) -> Crossing:
        """Leaving media out needs no pass over a thread that has none."""
        return crossing if crossing.media or self.facts.has_media else replace(crossing, media=True)

    def snapshot(self, with_messages_of: Iterable[str] = (), moving: bool = False) -> e.Snapshot:
        progress = self.run.progress if moving and self.run else None
        return _copy(e.Snapshot(self.facts, self.conversation.saved(with_messages_of), progress))

    def fold(self, body: bytes) -> None:
        """Applies the next stored row."""
        try:
            for entry in e.decode(body, self.id, self.head):
                self.apply(entry)
        except (AssertionError, LookupError) as error:
            raise e.damaged(self.id, self.head) from error
        self.head += 1

    def apply(self, entry: e.Entry) -> None:
        if fold := _BEFORE_THE_RUN.get(type(entry)):
            fold(self, entry)
        if self.run is None:
            assert isinstance(entry, e.Snapshot)
        elif said := self.run.apply(entry):
            lane, messages = said
            if lane.id:
                self.child_views[lane.id].extend(messages)
                return
            public = isinstance(entry, e.Entered | e.Heard | e.Replied | e.Ended) and len(messages) == 1
            self.conversation.add(lane.agent, messages, public)
            if public and messages[0].role == "user":
                self.facts.latest = messages[0].at
                self.facts.version += 1
            self.facts.has_media = self.conversation.media_size > 0 or self.facts.has_media

    @property
    def _run(self) -> Run:
        assert self.run is not None
        return self.run

    def _started(self, entry: e.Started) -> None:
        facts = self.facts
        facts.principal = facts.principal or entry.principal
        assert facts.principal is not None
        facts.turn = entry.turn
        self._bind(entry)
        if entry.floor:
            facts.floor = entry.floor
            self.conversation.drop_before(entry.floor, facts.stack)
            self.base = max((seq for turn, seq in self.checkpoints if turn <= entry.floor), default=self.base)
            self.checkpoints = tuple(each for each in self.checkpoints if each[0] > entry.floor)
        self.child_views.clear()
        self.run = Run.begin(entry, self.id)

    def _bind(self, entry: e.Started | e.Heard) -> None:
        facts = self.facts
        if entry.ceiling and entry.ceiling not in facts.ceilings:
            facts.ceilings = (*facts.ceilings, entry.ceiling)
        for budget in entry.budgets:
            facts.budgets[budget.name] = budget

    def _entered(self, entry: e.Entered) -> None:
        run = self._run
        if entry.lane:
            if entry.brief is not None:
                self._brief_child(entry.lane, entry.brief)
        elif run.arrival:
            self._hand_over(run.arrival, entry)
        elif run.started and run.started.new_stack:
            self._start_stack(run.agent, entry)

    def _start_stack(self, agent: str, entry: e.Entered) -> None:
        views, holder = self.conversation.views, self.holder
        if holder is None:
            views[agent] = View()
        else:
            views[holder].left_at = self._run.progress.position
            if agent in views:
                views[agent] = views[agent].detached()
            source, crossing = (holder, entry.crossing) if entry.crossing else (PUBLIC, Crossing(entry.redactions))
            self.conversation.cross_back(agent, source, self.effective(crossing), self.facts.turn, 0)
        self.facts.stack = [Frame(Standing(agent))]

    def _hand_over(self, transfer: e.Transferred, entry: e.Entered) -> None:
        facts, run, conversation = self.facts, self._run, self.conversation
        source, target = facts.stack[-1].standing.agent, transfer.audit.target
        crossing = self.effective(transfer.crossing)
        if entry.replaced or entry.brief is not None:
            emptied = None if entry.brief is None else transfer.call
            crossing = replace(crossing, replaced=entry.replaced, emptied_call=emptied)
        conversation.views[source].left_at = run.progress.position
        standing = self.standing_after(target, transfer.packet)
        if frame := self.frame_of(target):
            del facts.stack[facts.stack.index(frame) + 1 :]
            frame.standing = standing
            conversation.cross_back(target, source, crossing, facts.turn, facts.latest)
        else:
            facts.stack.append(frame := Frame(standing))
            conversation.views[target] = conversation.views[source].fork(crossing, facts.turn, facts.latest)
        for note in transfer.notes:
            conversation.add(target, [Message("user", note, run.next_position(), kind="note")])
        if transfer.brief is not None:
            text = transfer.brief if entry.brief is None else entry.brief
            brief = Message("user", text, run.next_position(), kind="input")
            frame.brief = redacted(brief, conversation.views[target].redactions)
            conversation.add(target, [frame.brief])
        if transfer.packet:
            frame.packet, frame.stage_from = transfer.packet, source

    def _imported(self, entry: e.Imported) -> None:
        facts = self.facts
        for message in entry.messages:
            self.conversation.add(self._run.agent, [message], public=message.role != "tool" and not message.calls)
            facts.latest = message.at if message.role == "user" else facts.latest
            facts.calls += len(message.calls)
        facts.has_media = self.conversation.media_size > 0

    def _refused(self, entry: e.Refused) -> None:
        arrival = self._run.arrival
        self.conversation.block(entry.at, arrival.call if arrival else None)

    def _responded(self, entry: e.Responded) -> None:
        self.facts.calls += len(entry.calls)

    def _began(self, entry: e.Began) -> None:
        if entry.write_at:
            self.facts.writes += 1
            self.facts.version += 1
        if entry.child:
            self._brief_child(entry.call, entry.input)

    def _brief_child(self, lane: str, text: str) -> None:
        view = self.child_views[lane] = View((), self.view_of(self._run.holder).redactions)
        view.extend([Message("user", text, self._run.progress.position)])

    def _finished(self, entry: e.Finished) -> None:
        run = self._run
        call = run.calls[entry.call]
        self.child_views.pop(entry.call, None)
        if call.attempts and not call.lane.id:
            sighting = Sighting(entry.call, run.progress.position, self.facts.writes, entry.error, entry.is_json)
            self.facts.checks[call.call.name] = sighting

    def _answered(self, entry: e.Answered) -> None:
        wait = self._run.waits[entry.wait]
        if wait.kind == "approval" and wait.tool and wait.call:
            refused = entry.verdict != "approved"
            self.facts.decisions[wait.tool] = Sighting(wait.call, self._run.progress.position, 0, refused, by=entry.by)

    def _changed(self, entry: e.Changed) -> None:
        facts = self.facts
        # A value read from a row would otherwise keep the whole row in memory.
        facts.state |= {key: value.copy() for key, value in (entry.state or {}).items()}
        facts.artifacts |= {key: value.copy() for key, value in (entry.artifacts or {}).items()}
        for key in entry.state_removed:
            del facts.state[key]
        for key in entry.artifacts_removed:
            del facts.artifacts[key]
        for key in (*(entry.artifacts or ()), *entry.artifacts_removed):
            facts.artifact_versions[key] = facts.artifact_versions.get(key, 0) + 1
            facts.version += 1

    def _checked(self, entry: e.Checked) -> None:
        self.facts.stack[-1].checks = entry.results
        if entry.outcome != "failed":
            self.facts.stack[-1].stage_from = None

    def _moved(self, entry: e.Moved) -> None:
        self.moved = entry

    def _snapshot(self, entry: e.Snapshot) -> None:
        if self.facts.principal is not None:
            self.checkpoints = (*self.checkpoints, (entry.facts.turn + 1, self.head))
            return
        self.facts = _copy(entry.facts)
        self.conversation = Conversation(entry.views)
        self.run = Run(_copy(entry.progress)) if entry.progress else None


def _copy[T](value: T) -> T:
    return json.decode(json.encode(value), type=type(value))


# These see the run as it was before the entry.
_BEFORE_THE_RUN: dict[type, Callable[[Thread, Any], None]] = {
    e.Started: Thread._started,
    e.Entered: Thread._entered,
    e.Imported: Thread._imported,
    e.Refused: Thread._refused,
    e.Responded: Thread._responded,
    e.Began: Thread._began,
    e.Finished: Thread._finished,
    e.Answered: Thread._answered,
    e.Heard: Thread._bind,
    e.Changed: Thread._changed,
    e.Checked: Thread._checked,
    e.Moved: Thread._moved,
    e.Snapshot: Thread._snapshot,
}
