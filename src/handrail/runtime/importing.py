"""Taking over a conversation: a run that calls no model, and leaves a holder who came by the declared edges."""

from collections.abc import Sequence
from typing import Any

from handrail.definitions.policy import Principal
from handrail.engine import gate
from handrail.engine.execution import Execution
from handrail.engine.feed import Feed
from handrail.engine.ids import new_id
from handrail.engine.rejection import Rejection
from handrail.engine.writer import Writer
from handrail.errors import HandrailError
from handrail.journal import entries as e
from handrail.journal.thread import Thread
from handrail.runtime import appending
from handrail.runtime.driver import Driver
from handrail.runtime.transcripts import read_transcript
from handrail.stores.memory import MemoryStore
from handrail.stores.protocol import Commit, Stale


async def import_thread(driver: Driver, items: Any, path: Sequence[str], who: Principal, thread_id: str) -> None:
    deployment = driver.deployment
    if not path or path[0] not in deployment.graph.entries:
        names = ", ".join(deployment.graph.entries)
        raise HandrailError("PERMISSION_DENIED", f"holder must be an entry agent ({names}), or a path from one")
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
    for target in path[1:]:
        for entry in (await _retraced(x, target), e.Entered()):
            rehearsal.add(entry)
            entries.append(entry)
    try:
        await appending.append(
            driver, Thread(thread_id, new_id()), [*entries, e.Ended("completed")], Commit(step="begin")
        )
    except Stale:
        raise HandrailError("CONFLICT", f"thread {thread_id} exists already; import under another id") from None


async def _retraced(x: Execution, target: str) -> e.Transferred:
    try:
        return await gate.retrace(x, target)
    except Rejection as rejection:
        message = f"handoff {x.run.agent} -> {target:.200}: {'; '.join(rejection.problems)}"
        if rejection.reason == "unauthorized":
            raise HandrailError("PERMISSION_DENIED", message) from None
        raise HandrailError("HANDOFF_REJECTED", message, rejection.reason) from None
