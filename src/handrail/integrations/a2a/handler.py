"""A2A's operations on a runtime's runs, as the authenticated caller may use them."""

from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NoReturn

from a2a import types as a2a
from a2a.server.context import ServerCallContext
from a2a.server.events import Event
from a2a.server.request_handlers.request_handler import RequestHandler, validate_request_params
from a2a.utils import errors
from a2a.utils.constants import DEFAULT_LIST_TASKS_PAGE_SIZE, TERMINAL_TASK_STATES
from a2a.utils.task import apply_history_length, validate_history_length, validate_page_size

from handrail.definitions.graph import Node
from handrail.definitions.policy import check_identifier
from handrail.errors import HandrailError
from handrail.host.access import Access
from handrail.host.disclosure import PLAIN_WORDS, public_result
from handrail.host.refusals import log, message_of
from handrail.integrations.a2a import receiving
from handrail.integrations.a2a.tasks import ANSWER, as_task
from handrail.runtime.handle import Handle
from handrail.runtime.runtime import Runtime
from handrail.stores.protocol import Page, ThreadRecord, belongs_to

MAX_LISTED_TASKS = 500
_CHANGES_STATUS = ("run.started", "run.waiting", "run.resumed", "person.replied", "run.completed")


@contextmanager
def _in_a2a_terms(refusing: bool = True) -> Iterator[None]:
    """The SDK would show a caller any exception's text. A sender takes a refusal to mean that nothing began."""
    try:
        yield
    except errors.A2AError:
        raise
    except HandrailError as error:
        message = f"{error.code}: {message_of(error, is_staff=False)}"
        if not refusing or error.code == "STORAGE_UNAVAILABLE":
            raise errors.InternalError(message) from None
        kinds = {"NOT_FOUND": errors.TaskNotFoundError, "CONFLICT": errors.UnsupportedOperationError}
        raise kinds.get(error.code, errors.InvalidParamsError)(message) from None
    except Exception:
        log.exception("an A2A request failed")
        raise errors.InternalError from None


class Handler(RequestHandler):
    """A context is a thread, with those that it moved to, and a task is a run."""

    def __init__(self, runtime: Runtime, entry: Node) -> None:
        self._runtime = runtime
        self._entry = entry

    @validate_request_params
    async def on_message_send(self, params: a2a.SendMessageRequest, context: ServerCallContext) -> a2a.Task:
        access = context.state["access"]
        handle = await self._begin(params, access)
        with _in_a2a_terms(refusing=False):
            if not params.configuration.return_immediately:
                await access.outcome(handle)
            return apply_history_length(await self._task(access, handle.id), params.configuration)

    @validate_request_params
    async def on_message_send_stream(
        self, params: a2a.SendMessageRequest, context: ServerCallContext
    ) -> AsyncGenerator[Event]:
        access = context.state["access"]
        handle = await self._begin(params, access)
        with _in_a2a_terms(refusing=False):
            task = await self._task(access, handle.id)
            yield apply_history_length(task, params.configuration)
            async for update in self._updates(access, handle, task, through_waits=False):
                yield update

    @validate_request_params
    async def on_subscribe_to_task(
        self, params: a2a.SubscribeToTaskRequest, context: ServerCallContext
    ) -> AsyncGenerator[Event]:
        access = context.state["access"]
        with _in_a2a_terms():
            yield (task := await self._open_task(access, params.id, errors.UnsupportedOperationError))
            async for update in self._updates(access, await access.attach(task.id), task, through_waits=True):
                yield update

    @validate_request_params
    async def on_get_task(self, params: a2a.GetTaskRequest, context: ServerCallContext) -> a2a.Task:
        validate_history_length(params)
        with _in_a2a_terms():
            return apply_history_length(await self._task(context.state["access"], params.id), params)

    @validate_request_params
    async def on_cancel_task(self, params: a2a.CancelTaskRequest, context: ServerCallContext) -> a2a.Task:
        access = context.state["access"]
        with _in_a2a_terms():
            await self._open_task(access, params.id, errors.TaskNotCancelableError)
            await access.cancel(params.id)
            return await self._task(access, params.id)

    async def on_list_tasks(self, params: a2a.ListTasksRequest, context: ServerCallContext) -> a2a.ListTasksResponse:
        validate_history_length(params)
        validate_page_size(size := params.page_size if params.HasField("page_size") else DEFAULT_LIST_TASKS_PAGE_SIZE)
        with _in_a2a_terms():
            recent = await self._recent_tasks(context.state["access"], params.context_id)
        since = params.status_timestamp_after.ToNanoseconds()
        tasks = [task for task in recent if params.status in (0, task.status.state) and _changed_at(task) >= since]
        ids = ["", *(task.id for task in tasks)]
        if params.page_token not in ids:
            raise errors.InvalidParamsError("the page token is not one of this list's; start again without it")
        start = ids.index(params.page_token)
        page = [apply_history_length(task, params) for task in tasks[start : start + size]]
        token = page[-1].id if start + size < len(tasks) else ""
        return a2a.ListTasksResponse(tasks=page, next_page_token=token, page_size=size, total_size=len(tasks))

    async def on_get_extended_agent_card(self, params: Any, context: ServerCallContext) -> NoReturn:
        raise errors.UnsupportedOperationError("there is no extended card")

    async def _refuse_push(self, params: Any, context: ServerCallContext) -> NoReturn:
        raise errors.PushNotificationNotSupportedError

    # A caller's address is never called.
    on_create_task_push_notification_config = on_get_task_push_notification_config = _refuse_push
    on_list_task_push_notification_configs = on_delete_task_push_notification_config = _refuse_push

    async def _begin(self, params: a2a.SendMessageRequest, access: Access) -> Handle[Any]:
        validate_history_length(params.configuration)
        if params.configuration.HasField("task_push_notification_config"):
            raise errors.PushNotificationNotSupportedError
        message, thread = params.message, params.message.context_id or None
        with _in_a2a_terms():
            if message.task_id:
                task = await self._open_task(access, message.task_id, errors.UnsupportedOperationError)
                if thread not in (None, task.context_id):
                    raise errors.InvalidParamsError(f"task {task.id} belongs to another context")
                thread = task.context_id
            return await receiving.begin(self._runtime, access, self._entry, message, thread)

    async def _task(self, access: Access, run: str) -> a2a.Task:
        result = await access.inspect(run)
        if result.error and result.error.code == "HANDOFF_REJECTED" and not access.caller.is_staff:
            # A sender needs the gate's one word. Its problems may quote the application's own reasons.
            reason = getattr((await self._runtime.inspect(run)).error, "reason", None)
            result = replace(result, error=HandrailError("HANDOFF_REJECTED", PLAIN_WORDS["HANDOFF_REJECTED"], reason))
        record = await self._runtime.store.run(result.run)
        return as_task(result, record.root if record else result.thread)

    async def _open_task(self, access: Access, run: str, refusal: type[errors.A2AError]) -> a2a.Task:
        task = await self._task(access, run)
        if task.status.state in TERMINAL_TASK_STATES:
            raise refusal(f"task {task.id} has ended")
        return task

    async def _updates(
        self, access: Access, handle: Handle[Any], task: a2a.Task, through_waits: bool
    ) -> AsyncIterator[Event]:
        """Text streams into the answer's artifact, which starts again with each model call."""
        is_appending = False

        def answer(artifact: a2a.Artifact, **flags: Any) -> Event:
            return a2a.TaskArtifactUpdateEvent(task_id=task.id, context_id=task.context_id, artifact=artifact, **flags)

        if task.status.state in TERMINAL_TASK_STATES:
            return
        async for event in access.events(handle, through_waits=through_waits):
            if event.type == "text.delta" or (event.type == "text.discarded" and is_appending):
                part, is_delta = a2a.Part(text=event.data.get("text", "")), event.type == "text.delta"
                yield answer(a2a.Artifact(artifact_id=ANSWER, parts=[part]), append=is_appending and is_delta)
                is_appending = is_delta
            elif event.type == "model.started":
                is_appending = False
            elif event.type in _CHANGES_STATUS and (now := await self._task(access, task.id)).status != task.status:
                task = now
                for artifact in task.artifacts:
                    yield answer(artifact, last_chunk=True)
                yield a2a.TaskStatusUpdateEvent(
                    task_id=task.id, context_id=task.context_id, status=task.status, metadata=task.metadata
                )
                if task.status.state in TERMINAL_TASK_STATES:
                    return

    async def _recent_tasks(self, access: Access, context: str) -> list[a2a.Task]:
        """The caller's own, last changed first, from its newest threads."""
        found: dict[str, a2a.Task] = {}
        for record in await self._threads(access, context):
            if len(found) >= MAX_LISTED_TASKS:
                break
            for turn in await self._runtime.turns(record.id, limit=MAX_LISTED_TASKS - len(found)):
                # A run that moved was met on its newer thread first.
                if turn.events and turn.result.run not in found:
                    found[turn.result.run] = task = as_task(public_result(turn.result), record.root)
                    task.status.timestamp.FromMicroseconds(int(turn.events[-1].time * 1e6))
        return sorted(found.values(), key=lambda task: (_changed_at(task), task.id), reverse=True)

    async def _threads(self, access: Access, context: str) -> list[ThreadRecord]:
        store, who = self._runtime.store, access.caller.principal
        if not context:
            return await store.threads(Page(who.tenant, who.subject, limit=MAX_LISTED_TASKS))
        check_identifier("a context's id", context)
        chain: list[ThreadRecord] = []
        while context and (record := await store.thread(context)):
            chain.insert(0, record)
            context = record.moved_to or ""
        return [record for record in chain if belongs_to(record, who)]


def _changed_at(task: a2a.Task) -> int:
    return task.status.timestamp.ToNanoseconds()
