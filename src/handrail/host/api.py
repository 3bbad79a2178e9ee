"""The JSON API. Each route reads a request, makes one call on the caller's `Access`, and writes the answer."""

import asyncio
from collections.abc import AsyncGenerator
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Header, Query, Request, Response
from fastapi.routing import APIRoute
from pydantic import BaseModel, ConfigDict, Field
from starlette.routing import Match
from starlette.types import Scope

from handrail.engine.opening import IfWaiting
from handrail.host.access import Access
from handrail.host.host import CallerAccess, Host
from handrail.host.openapi import REFUSALS, encoded, sends, streams
from handrail.host.refusals import Refusal
from handrail.host.sse import EventStream, frame
from handrail.journal.events import AuditRecord, Event
from handrail.journal.values import Failure, Wait
from handrail.messages import Message
from handrail.runtime.handle import Handle
from handrail.runtime.records import MAX_PAGE, ThreadInfo
from handrail.runtime.result import Result
from handrail.wire import Accepted, ErrorBody, RunView, ToolView


class _Route(APIRoute):
    """Routes are matched on the unescaped path, where the id "a/messages" would pass for the messages of "a"."""

    def matches(self, scope: Scope) -> tuple[Match, Scope]:
        has_id_in_the_middle = ":path}/" in self.path
        if has_id_in_the_middle and b"%2f" in (scope.get("raw_path") or b"").rpartition(b"/")[2].lower():
            return Match.NONE, {}
        return super().matches(scope)


router = APIRouter(prefix="/v1", responses=REFUSALS, route_class=_Route)
probes = APIRouter()

# A queued turn may not begin for days, and proxies commonly give up on a request after a minute.
PATIENCE_SECONDS = 55.0

Key = Annotated[str | None, Header(alias="Idempotency-Key", description="The same key returns the same run.")]
PageSize = Annotated[int, Query(ge=1, le=MAX_PAGE)]
Seq = Annotated[int, Query(ge=0, description="The seq of the last event that the reader has.")]

_STARTS = sends(RunView, Accepted)


async def _patience(
    access: CallerAccess,
    wait: Annotated[bool, Query(description="Answer with the whole run when it ends or waits, or in 55 s.")] = False,
) -> bool:
    """Refuses, before anything is done, a caller who could not be sent the run."""
    if wait:
        access.require("read", "operate")
    return wait


Patience = Annotated[bool, Depends(_patience)]


class _Body(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class _Turn(_Body):
    input: Any = Field(description="Text, or a JSON value for an agent with an input type.", examples=["Hello"])
    if_waiting: IfWaiting = "raise"


class NewRun(_Turn):
    agent: str
    thread: str | None = Field(None, description="A thread to go on with. An id not seen before creates it.")


class NewMessage(_Turn):
    default: str | None = Field(None, description="The entry agent to start with if the thread has no holder.")


class Approval(_Body):
    digest: str


class Rejection(_Body):
    reason: str = ""


class Resolution(_Body):
    done: bool
    result: Any = None


class Reply(_Body):
    text: str


class Release(_Body):
    to: str
    input: Any = None
    packet: Any = None


@router.post("/runs", responses=_STARTS)
async def start_run(access: CallerAccess, body: NewRun, wait: Patience, key: Key = None) -> Response:
    """Begins a turn with an entry agent. Needs submit."""
    handle = await access.start(body.agent, body.input, thread=body.thread, key=key, if_waiting=body.if_waiting)
    return await _answer(access, handle, wait)


@router.get("/runs/{run}", responses=sends(RunView))
async def get_run(access: CallerAccess, run: str) -> Response:
    return encoded(_view(access, await access.inspect(run)))


@router.get(
    "/runs/{run}/events",
    response_class=Response,
    responses=streams("Each data line is an Event.") | {204: {"description": "The run has ended; nothing is left."}},
)
async def stream_events(
    request: Request,
    access: CallerAccess,
    run: str,
    after: Seq = 0,
    through_waits: bool = True,
    last_event_id: Annotated[int, Header(alias="Last-Event-ID", ge=0)] = 0,
) -> Response:
    """The run's events until it ends. Without `through_waits`, a wait ends it too, with the comment `waiting`."""
    handle, after = await access.attach(run), max(after, last_event_id)
    # A browser's EventSource reconnects for ever, unless it is answered with 204.
    has_ended = after > 0 and (await access.inspect(run)).status not in ("queued", "running", "waiting")
    if has_ended and not [event async for event in access.events(handle, after)]:
        return Response(status_code=204)
    frames = _frames(access, handle, after, through_waits)
    return EventStream(request, frames)


@router.post("/runs/{run}/cancel", responses=_STARTS)
async def cancel_run(access: CallerAccess, run: str) -> Response:
    """Needs submit, or operate. A caller who may read is sent the whole run."""
    result = await access.cancel(run)
    return encoded(_view(access, result) if access.may_read else Accepted(result.run, result.thread))


@router.get("/threads", responses=sends(list[ThreadInfo]))
async def list_threads(
    access: CallerAccess, principal: str | None = None, after: str | None = None, limit: PageSize = 100
) -> Response:
    """Newest first. `after` is the id of the last one on the page before."""
    return encoded(await access.threads(subject=principal, after=after, limit=limit))


@router.post("/threads/{thread:path}/messages", responses=_STARTS)
async def send_message(
    access: CallerAccess, thread: str, body: NewMessage, wait: Patience, key: Key = None
) -> Response:
    """Begins a turn with whoever holds the thread, following any move. Needs submit."""
    handle = await access.start(
        None, body.input, thread=thread, default=body.default, key=key, if_waiting=body.if_waiting
    )
    return await _answer(access, handle, wait)


@router.get("/threads/{thread:path}/messages", responses=sends(list[Message]))
async def list_messages(access: CallerAccess, thread: str, as_seen_by: str | None = None) -> Response:
    """`as_seen_by` gives one agent's view, and needs operate."""
    return encoded(await access.messages(thread, as_seen_by))


@router.get("/threads/{thread:path}/timeline", responses=sends(list[Event]))
async def get_timeline(access: CallerAccess, thread: str, after: Seq = 0, limit: PageSize = 1000) -> Response:
    """Stored events, with `seq` counting through all of the thread's runs."""
    return encoded(await access.timeline(thread, after=after, limit=limit))


@router.get("/threads/{thread:path}/audit", responses=sends(list[AuditRecord]))
async def get_audit(access: CallerAccess, thread: str) -> Response:
    """The gate's decision on each transfer. Needs operate."""
    return encoded(await access.audit(thread))


@router.get("/threads/{thread:path}", responses=sends(ThreadInfo))
async def get_thread(access: CallerAccess, thread: str) -> Response:
    return encoded(await access.thread(thread))


@router.get("/waits", responses=sends(list[Wait]))
async def list_waits(
    access: CallerAccess, principal: str | None = None, after: str | None = None, limit: PageSize = 100
) -> Response:
    """The open waits, oldest first."""
    return encoded(await access.waits(subject=principal, after=after, limit=limit))


@router.post("/waits/{wait_id}/approve", responses=_STARTS)
async def approve(access: CallerAccess, wait_id: str, body: Approval, wait: Patience) -> Response:
    """Needs operate, or approve for the caller's own approval that was declared `approval="user"`."""
    return await _answer(access, await access.approve(wait_id, body.digest), wait)


@router.post("/waits/{wait_id}/reject", responses=_STARTS)
async def reject(access: CallerAccess, wait_id: str, wait: Patience, body: Rejection | None = None) -> Response:
    """Needs what approving needs. The model is told the reason."""
    return await _answer(access, await access.reject(wait_id, body.reason if body else ""), wait)


@router.post("/waits/{wait_id}/resolve", responses=_STARTS)
async def resolve(access: CallerAccess, wait_id: str, body: Resolution, wait: Patience) -> Response:
    """Says whether an interrupted write took effect. Needs operate."""
    return await _answer(access, await access.resolve(wait_id, body.done, body.result), wait)


@router.post("/waits/{wait_id}/reply", responses=sends(RunView))
async def reply(access: CallerAccess, wait_id: str, body: Reply) -> Response:
    """A person who holds a thread writes to its user. Needs operate."""
    return encoded(_view(access, await access.reply(wait_id, body.text)))


@router.post("/waits/{wait_id}/release", responses=_STARTS)
async def release(access: CallerAccess, wait_id: str, body: Release, wait: Patience) -> Response:
    """A person asks the gate to hand their thread to an agent. Needs operate."""
    return await _answer(access, await access.release(wait_id, body.to, input=body.input, packet=body.packet), wait)


@router.get("/tools", responses=sends(list[ToolView]))
async def list_tools(access: CallerAccess) -> Response:
    """The tools, children and direct transfers of the agents that the caller's entry agents reach."""
    return encoded(access.tools())


@probes.get("/healthz", openapi_extra={"security": []})
async def health() -> dict[str, str]:
    """The process is up."""
    return {"status": "ok"}


@probes.get("/readyz", responses={503: sends(ErrorBody)[200] | {"description": "No."}}, openapi_extra={"security": []})
async def readiness(request: Request) -> dict[str, str]:
    """The host has started, is not draining, and can reach its store."""
    host = Host.of(request)
    if not host.is_serving:
        raise Refusal(503, "CONFLICT", "the host is draining or has not started; a mounted app needs serving(app)")
    await host.check_store()
    return {"status": "ready"}


async def _answer(access: Access, handle: Handle[Any], wait: bool) -> Response:
    if not wait:
        return encoded(Accepted(handle.id, await access.origin(handle)))
    try:
        async with asyncio.timeout(PATIENCE_SECONDS):
            return encoded(_view(access, await access.outcome(handle)))
    except TimeoutError:
        return encoded(_view(access, await access.inspect(handle.id)))


def _view(access: Access, result: Result[Any]) -> RunView:
    return RunView(
        run=result.run,
        thread=result.thread,
        status=result.status,
        agent=result.agent,
        path=result.path,
        output=result.to_dict()["output"],
        error=Failure.of(result.error) if result.error else None,
        waiting=result.waiting,
        to_thread=result.to_thread,
        input_accepted=result.input_accepted,
        usage=result.usage if access.caller.is_staff else None,
    )


async def _frames(access: Access, handle: Handle[Any], after: int, through_waits: bool) -> AsyncGenerator[bytes]:
    has_ended = False
    async for event in access.events(handle, after, through_waits=through_waits):
        # What is not stored repeats the seq before it, and has no id to resume from.
        yield frame(event, id=event.seq if event.seq > after and event.type != "text.delta" else None)
        after, has_ended = event.seq, event.type == "run.completed"
    if not (has_ended or through_waits):
        yield b": waiting\n\n"
