"""Opening a wait, and deciding whether a call needs a person's approval."""

import time
from typing import Any, Literal

from handrail.definitions.manifest import digest
from handrail.definitions.tool import Approval
from handrail.engine.execution import Execution, Objection, Suspended
from handrail.engine.ids import wait_id
from handrail.journal import entries as e
from handrail.journal.run import Call
from handrail.journal.thread import Thread
from handrail.journal.values import Wait, WaitKind
from handrail.messages import shown_arguments

Approver = Literal["staff", "user"]


def new_wait(thread: Thread, kind: WaitKind, call: Call | None, arguments: dict[str, Any], **details: Any) -> Wait:
    run = thread.run
    assert run is not None
    name = wait_id(run.id, run.progress.waits_opened + 1)
    agent, tool, call_id = (call.lane.agent, call.call.name, call.call.id) if call else (run.agent, None, None)
    bound = digest((name, kind, agent, tool, arguments))
    where = (run.id, thread.id, thread.principal, time.time())
    return Wait(name, kind, agent, tool, arguments, bound, *where, call=call_id, **details)


def ask_a_person(
    x: Execution, kind: WaitKind, call: Call, arguments: dict[str, Any], version: str | None = None, **details: Any
) -> Suspended:
    """Opens an approval or an escalation. The caller raises what this returns."""
    expires_at = time.time() + x.limits.approval_seconds
    x.add(e.Waited(new_wait(x.thread, kind, call, arguments, expires_at=expires_at, **details), version))
    return Suspended()


def unknown_outcome(thread: Thread, call: Call) -> e.Waited:
    assert thread.run is not None
    reason = f"It was interrupted, and may have taken effect. Its idempotency key is {thread.run.id}-{call.call.id}."
    return e.Waited(new_wait(thread, "unknown_outcome", call, shown_arguments(call.call.arguments), reason=reason))


async def approver(x: Execution, rule: Approval, call: Call, value: Any, ceiling_asks: bool) -> Approver | None:
    """Who must approve a call, if anyone. A rule that fails or gives no clear answer asks staff."""
    if ceiling_asks:
        return "staff"
    if callable(rule):
        try:
            rule = await x.consult("an approval rule", rule, x.context(call.lane.agent, call.call.id), value)
        except Objection:
            return "staff"
    return None if rule is False else "user" if rule == "user" else "staff"


def refusal(answer: e.Answered) -> str:
    """What a model is told of an approval that it did not get."""
    if answer.verdict == "expired":
        return "Not done: the approval expired before anyone gave it."
    return f"Not done: a person rejected this. {answer.text}".strip()
