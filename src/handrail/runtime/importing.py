"""Taking over a conversation: a run that calls no model, and leaves a holder who came by the declared edges."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from handrail.definitions.graph import Edge
from handrail.definitions.policy import Principal
from handrail.engine.deployment import Deployment
from handrail.engine.execution import Execution, Objection
from handrail.engine.feed import Feed
from handrail.engine.filtering import describe_filters, plan_crossing
from handrail.engine.ids import new_id
from handrail.engine.writer import Writer
from handrail.errors import HandrailError
from handrail.journal import entries as e
from handrail.journal.thread import Thread
from handrail.journal.values import Audit
from handrail.runtime.scheduler import Scheduler
from handrail.runtime.transcripts import read_transcript
from handrail.stores.memory import MemoryStore
from handrail.stores.protocol import Commit, Stale


async def import_thread(scheduler: Scheduler, items: Any, path: Sequence[str], who: Principal, thread_id: str) -> None:
    deployment = scheduler.driver.deployment
    edges = _edges(deployment, path)
    messages = read_transcript(items, path[0], deployment.graph.nodes)
    entries: list[e.Entry] = [
        e.Started(new_id("run_"), messages[-1].turn, path[0], deployment.fingerprint, principal=who, new_stack=True),
        e.Entered(),
        e.Imported(tuple(messages)),
    ]
    # Filter functions need a thread to look at, and a rehearsal keeps the real one to a single commit.
    rehearsal = Writer(MemoryStore(), Thread(thread_id, new_id()), first=Commit(step="begin"))
    for entry in entries:
        rehearsal.add(entry)
    x = Execution(deployment, rehearsal, Feed("", 0, False))
    x.deps = None if deployment.makes_deps else deployment.deps
    for edge in edges:
        for entry in (await _transfer(x, edge), e.Entered()):
            rehearsal.add(entry)
            entries.append(entry)
    try:
        await scheduler.append(Thread(thread_id, new_id()), [*entries, e.Ended("completed")], Commit(step="begin"))
    except Stale:
        raise HandrailError("CONFLICT", f"thread {thread_id} exists already; import under another id") from None


def _edges(deployment: Deployment, path: Sequence[str]) -> list[Edge]:
    graph = deployment.graph
    if not path or path[0] not in graph.entries:
        entries = ", ".join(graph.entries)
        raise HandrailError("PERMISSION_DENIED", f"holder must be an entry agent ({entries}), or a path from one")
    edges = []
    for source, target in pairwise(path):
        edge = graph.nodes[source].edges.get(target)
        if edge is None or edge.back_only:
            raise HandrailError("PERMISSION_DENIED", f"{source} has no edge to {target:.200}")
        if edge.handoff.contract:
            raise HandrailError("PERMISSION_DENIED", f"{edge} needs a packet; import to {source}, then transfer")
        edges.append(edge)
    return edges


async def _transfer(x: Execution, edge: Edge) -> e.Transferred:
    thread, target, source = x.thread, edge.target.name, x.offer(x.run.holder)
    if edge.grant not in source.authority.grants:
        raise HandrailError("PERMISSION_DENIED", f'{edge.source} is not granted "{edge.grant}"')
    start = thread.conversation.views[target].left_at + 1 if thread.frame_of(target) else 0
    try:
        crossing = await plan_crossing(x, edge, [], start)
    except Objection as objection:
        raise HandrailError("HANDOFF_REJECTED", f"{edge}: {objection}", "invalid") from None
    after = x.offer_for(thread.standing_after(target, None)).grants
    return e.Transferred(Audit(target, describe_filters(edge), None, source.grants, after), None, "", crossing)
