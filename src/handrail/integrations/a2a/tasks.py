"""A run as an A2A task. Nothing is stored for this: a task is read off the journal each time."""

from itertools import takewhile
from typing import Any

from a2a import types as a2a
from a2a.types import TaskState

from handrail.integrations.a2a import wire
from handrail.messages import Message
from handrail.runtime.result import Result

ANSWER = "answer"

_STATES = {
    "queued": TaskState.TASK_STATE_SUBMITTED,
    "running": TaskState.TASK_STATE_WORKING,
    # A2A's state for work that is held up until someone allows it.
    "waiting": TaskState.TASK_STATE_AUTH_REQUIRED,
    "completed": TaskState.TASK_STATE_COMPLETED,
    "handed_off": TaskState.TASK_STATE_COMPLETED,
    "failed": TaskState.TASK_STATE_FAILED,
    "cancelled": TaskState.TASK_STATE_CANCELED,
}


def as_task(result: Result[Any], context: str) -> a2a.Task:
    """`result` is already cut down to what the caller may see."""
    said = [each for each in result.messages if each.role != "tool" and each.kind == "said" and each.content]
    history = [_message(result, context, str(number), each) for number, each in enumerate(said)]
    task = a2a.Task(id=result.run, context_id=context, history=history)
    task.status.state = state = _state(result)
    if state == TaskState.TASK_STATE_COMPLETED:
        output = result.to_dict()["output"]
        part = a2a.Part(text=output) if isinstance(output, str) else wire.json_part(output)
        task.artifacts.append(a2a.Artifact(artifact_id=ANSWER, parts=[part]))
        said = said[:-1]
    if text := _status_text(result, said):
        name = f"{result.status}-{len(said)}"
        task.status.message.CopyFrom(_message(result, context, name, Message("assistant", text)))
    details: dict[str, Any] = {"agent": result.agent, "waits": [wait.id for wait in result.waiting]}
    if result.error:
        details |= {"code": result.error.code, "reason": result.error.reason}
    task.metadata.update({wire.EXTENSION: details})
    return task


def _state(result: Result[Any]) -> TaskState:
    if result.error and result.error.code == "HANDOFF_REJECTED" and len(result.path) == 1:
        return TaskState.TASK_STATE_REJECTED
    if any(wait.kind == "person" for wait in result.waiting):
        return TaskState.TASK_STATE_INPUT_REQUIRED
    return _STATES[result.status]


def _status_text(result: Result[Any], said: list[Message]) -> str:
    if result.error:
        return result.error.message
    if result.status == "waiting" and all(wait.kind != "person" for wait in result.waiting):
        return "This is waiting for a person's decision."
    replies = [each for each in takewhile(lambda each: each.role != "user", reversed(said)) if not each.calls]
    text = "\n\n".join(each.content for each in reversed(replies))
    return text or ("A person will answer." if result.status == "waiting" else "")


def _message(result: Result[Any], context: str, name: str, message: Message) -> a2a.Message:
    return a2a.Message(
        message_id=f"{result.run}-{name}",
        context_id=context,
        task_id=result.run,
        role="ROLE_USER" if message.role == "user" else "ROLE_AGENT",
        parts=[a2a.Part(text=message.content)],
    )
