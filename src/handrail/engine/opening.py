"""Whether a turn may begin on a thread, and whether an unfinished run may go on under today's definitions."""

from itertools import pairwise
from typing import Literal

from msgspec import Raw, Struct

from handrail.authority import Standing, holder_authority
from handrail.definitions.graph import Graph
from handrail.definitions.manifest import Manifest
from handrail.definitions.policy import Budget, Ceiling, Principal
from handrail.definitions.shape import Misfit, json_text
from handrail.engine.deployment import Deployment
from handrail.engine.proposals import read_call
from handrail.errors import HandrailError
from handrail.journal import entries as e
from handrail.journal.run import Run
from handrail.journal.thread import TURNS_PER_CHECKPOINT, Thread
from handrail.journal.values import Proposal
from handrail.messages import Media, media_bytes, text_bytes
from handrail.stores.protocol import Key, Store

IfWaiting = Literal["raise", "withdraw", "queue"]


class OutOfReach(HandrailError):
    """The holder is none that a turn's sender may talk to."""


class Turn(Struct, frozen=True, omit_defaults=True):
    """A turn as it was asked for. With no `agent` it goes to the holder, and follows moves unless it is a transfer.

    `text` is JSON if the input was given as a `typed` value. `entry_agents` are those that its sender may use, if
    not all.
    """

    run: str
    thread: str
    principal: Principal
    agent: str | None = None
    default: str | None = None
    text: str | None = None
    media: tuple[Media, ...] = ()
    typed: bool = False
    proposal: Proposal | None = None
    state: dict[str, Raw] | None = None
    limits: dict[str, int | float] | None = None
    ceiling: Ceiling | None = None
    budgets: tuple[Budget, ...] = ()
    keys: tuple[Key, ...] = ()
    packet_key: str | None = None
    if_waiting: IfWaiting = "raise"
    span: str | None = None
    entry_agents: tuple[str, ...] | None = None

    @property
    def follows_moves(self) -> bool:
        return self.agent is None and self.proposal is None

    @property
    def size(self) -> int:
        return text_bytes(self.text or "") + (media_bytes(self.media) if self.media else 0)


def opening_entries(deployment: Deployment, thread: Thread, turn: Turn) -> list[e.Entry]:
    """The entries that begin a turn. Raises if it may not begin."""
    facts = thread.facts
    agent, new_stack = choose_agent(deployment, thread, turn)
    limits = deployment.limits.narrowed(turn.limits)
    if turn.budgets or facts.budgets or limits.max_cost_micros is not None:
        deployment.check_priced(agent)
    text, typed = _checked_input(deployment, agent, turn, is_first=new_stack)
    overhead, window_room = deployment.room(agent)
    media = media_bytes(turn.media) if turn.media else 0
    incoming = text_bytes(text or "") + media
    floor = thread.conversation.floor_to_fit(incoming, media, limits.max_context_bytes - overhead, window_room)
    started = e.Started(
        run=turn.run,
        turn=facts.turn + 1,
        agent=agent,
        deployment=deployment.fingerprint,
        text=text,
        media=turn.media,
        typed=typed,
        proposal=turn.proposal,
        principal=None if facts.principal else turn.principal,
        limits=turn.limits,
        ceiling=turn.ceiling,
        budgets=turn.budgets,
        floor=floor,
        new_stack=new_stack,
        packet_key=turn.packet_key,
    )
    entries: list[e.Entry] = [started]
    if facts.turn and facts.turn % TURNS_PER_CHECKPOINT == 0:
        entries.insert(0, thread.snapshot())
    if turn.state:
        entries.append(e.Changed(turn.state))
    if turn.span:
        entries.append(e.Traced(turn.span))
    return entries


def choose_agent(deployment: Deployment, thread: Thread, turn: Turn) -> tuple[str, bool]:
    """Who takes the turn, and whether it starts a new stack. Only an entry agent or the holder can."""
    holder, entries = thread.holder, deployment.graph.entries
    if turn.entry_agents is not None:
        entries = tuple(name for name in entries if name in turn.entry_agents)
        _check_reach(deployment.graph, thread, turn, entries)
    for name in (turn.agent, turn.default):
        if name is not None and name != holder and name not in entries:
            raise HandrailError(
                "PERMISSION_DENIED",
                f"{name[:200]} is neither the thread's holder nor an entry agent ({', '.join(entries)})",
            )
    obstacle = None
    if holder is not None and turn.agent in (None, holder):
        obstacle = _idle_obstacle(deployment.manifest, thread)
        if obstacle is None:
            return holder, False
    name = turn.agent or turn.default
    if name is not None and name in entries:
        return name, True
    if obstacle:
        raise HandrailError(obstacle.code, f"thread {thread.id}: {obstacle.message}; name an entry agent, or default=")
    if thread.run is None:
        raise no_such_thread(thread.id)
    raise HandrailError("INVALID_INPUT", f"nobody holds thread {thread.id}; name an entry agent as default=")


def _check_reach(graph: Graph, thread: Thread, turn: Turn, entries: tuple[str, ...]) -> None:
    """A turn goes only to a holder that one of its sender's entry agents could have led to."""
    holder = graph.nodes.get(thread.holder or "")
    # A person who holds a thread is given every message, whichever agent it names.
    if holder is None or not (turn.agent in (None, holder.name) or holder.is_person):
        return
    if holder.name not in graph.reachable(entries, children=False, ways_back=False):
        raise OutOfReach("PERMISSION_DENIED", f"thread {thread.id} is held by an agent that you may not talk to")


def no_such_thread(thread: str) -> HandrailError:
    return HandrailError("NOT_FOUND", f"there is no thread {thread}")


async def check_resumable(deployment: Deployment, thread: Thread, store: Store) -> None:
    """Raises unless the thread's unfinished run may go on. Either way the run is left as it is."""
    run, today = thread.run, deployment.manifest
    assert run is not None
    saved = await deployment.manifest_of(run.progress.deployment, store)
    if saved is today:
        return
    on_stack = [] if run.holder.entering and run.started and run.started.new_stack else thread.facts.stack
    standings = [frame.standing for frame in on_stack]
    if deployment.pin == "graph":
        changes = saved.changes(today, [*run.progress.path, *(standing.agent for standing in standings[-1:])])
    else:
        changes = _pending_changes(deployment, saved, run)
    if standings and (gone := _missing_way_in(today, standings[-1])):
        changes.append(gone)
    if changes:
        listed = "; ".join(list(dict.fromkeys(changes))[:10])
        raise HandrailError(
            "DEFINITION_CHANGED", f"run {run.id} began under other definitions ({listed}); restore them, or cancel it"
        )
    pending = [wait.target for wait in run.waits.values() if wait.target] + ([run.agent] if run.arrival else [])
    hops = [(source, target.agent) for source, target in pairwise(standings)]
    for source, target in hops + [(standings[-1], name) for name in pending]:
        if _was_revoked(today, source, target) and not _was_revoked(saved, source, target):
            raise HandrailError("PERMISSION_DENIED", f"run {run.id}: {_revoked(source, target)}; grant it, or cancel")


def _pending_changes(deployment: Deployment, saved: Manifest, run: Run) -> list[str]:
    today, changes = deployment.manifest, []
    for agent in {run.agent, run.progress.output_of or run.agent, *(lane.agent for lane in run.lanes.values())}:
        changes += saved.changes_in(today, agent, ())
    for call in [] if changes else run.calls.values():
        if call.result is None or call.proposal:
            target = read_call(deployment.graph.nodes[call.lane.agent], call).target
            changes += saved.changes_in(today, call.lane.agent, (f"tool {call.call.name}", f"handoff to {target}"))
    return changes


def _idle_obstacle(today: Manifest, thread: Thread) -> HandrailError | None:
    stack = thread.facts.stack
    if gone := _missing_way_in(today, stack[-1].standing):
        return HandrailError("DEFINITION_CHANGED", gone)
    if len(stack) > 1 and _was_revoked(today, stack[-2].standing, stack[-1].standing.agent):
        return HandrailError("PERMISSION_DENIED", _revoked(stack[-2].standing, stack[-1].standing.agent))
    return None


def _missing_way_in(today: Manifest, standing: Standing) -> str | None:
    agent = standing.agent
    if agent not in today.agents:
        return f"agent {agent} is gone"
    if standing.source is None and agent not in today.entry_grants:
        return f"{agent} is no longer an entry agent"
    for source in (standing.source, standing.returned_from):
        if source is not None and (source not in today.agents or agent not in today.agents[source].edges):
            return f"handoff {source} -> {agent} is gone"
    return None


def _was_revoked(manifest: Manifest, source: Standing, target: str) -> bool:
    """Whether a deployment keeps the source's way in, but not its grant to hand to the target."""
    if _missing_way_in(manifest, source):
        return False
    return f"agent:{target}" not in holder_authority(manifest, Standing(source.agent, source.source)).grants


def _revoked(source: Standing, target: str) -> str:
    return f'{source.agent} is no longer granted "agent:{target}"'


def _checked_input(deployment: Deployment, agent: str, turn: Turn, is_first: bool) -> tuple[str | None, bool]:
    shape = deployment.graph.nodes[agent].input
    if turn.text is None or shape is None or not (turn.typed or is_first):
        return turn.text, turn.typed
    try:
        is_json = turn.typed or (shape.is_record and turn.text.lstrip().startswith("{"))
        return json_text(shape.parse(turn.text if is_json else json_text(turn.text))), True
    except Misfit as misfit:
        raise HandrailError("INVALID_INPUT", f"the input does not have {agent}'s input type: {misfit}") from None
