"""Taking one message to a remote agent and bringing back what came of it. This is the body of a write."""

import asyncio
import logging
import uuid
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from inspect import isawaitable
from typing import Any, Literal, cast, get_args

import httpx
from a2a import types as a2a
from a2a.client import A2ACardResolver, ClientCallContext
from a2a.client.transports.jsonrpc import JsonRpcTransport
from a2a.types import TaskState
from a2a.utils import errors
from a2a.utils.constants import AGENT_CARD_WELL_KNOWN_PATH, PROTOCOL_VERSION_1_0, TERMINAL_TASK_STATES, VERSION_HEADER
from google.protobuf.json_format import MessageToDict
from msgspec import Struct, convert, json, to_builtins
from msgspec.structs import replace

from handrail.definitions.addresses import base_and_query, checked_headers
from handrail.definitions.context import Context
from handrail.errors import Code, Reason, ToolError
from handrail.integrations.a2a import wire
from handrail.messages import Media

log = logging.getLogger("handrail.a2a")

MAX_RESPONSE_BYTES = 16 * 1024 * 1024
UNFIT = "the message was not taken, for its size or the type of a file in it"
_FIRST_POLL_SECONDS, _SLOWEST_POLL_SECONDS = 0.01, 1.0
# Each of these says that a request was turned away before any work began.
_REFUSALS = (
    errors.InvalidParamsError,
    errors.InvalidRequestError,
    errors.JSONParseError,
    errors.MethodNotFoundError,
    errors.TaskNotFoundError,
    errors.UnsupportedOperationError,
    errors.ContentTypeNotSupportedError,
    errors.ExtensionSupportRequiredError,
    errors.VersionNotSupportedError,
)
_REFUSING_STATUSES = (301, 302, 307, 308, 400, 401, 403, 404, 405, 413, 415, 422, 429)


class Parcel(Struct, frozen=True, omit_defaults=True):
    """What is sent: the user's message, the conversation before it, and what the gate admitted."""

    text: str
    reference: str = ""
    media: tuple[Media, ...] = ()
    packet: dict[str, Any] | None = None
    input: Any = None


class Fault(Struct, frozen=True):
    """The message arrived, and there is no answer. `news` is what an earlier task has said, for the next reply."""

    code: Literal["HANDOFF_REJECTED", "MODEL_FAILED", "TIMEOUT"]
    message: str
    reason: Reason | None = None
    news: str = ""


def fault_in(result: str) -> Fault | None:
    """The fault that `Courier.deliver` returned, if it returned one."""
    with suppress(ValueError, RecursionError):
        if result.startswith('{"remoteFault"'):
            return json.decode(result, type=dict[str, Fault])["remoteFault"]
    return None


class Unanswered(Exception):
    """The message may have arrived. The text holds no address, header or words of the peer's."""


class _Link(Struct, omit_defaults=True):
    """The remote side of a thread, as kept in `ctx.state`. `task` is one that had not ended when last seen."""

    packet: str | None = None
    context: str = ""
    accepted: bool = False
    task: str = ""
    status_seen: str = ""


class Courier:
    def __init__(
        self,
        agent: str,
        url: str,
        headers: dict[str, str] | Callable[..., Any],
        target: str,
        timeout: float,
        deduplicates: bool | None,
    ) -> None:
        self._agent = agent
        self._url = url
        self._headers = headers
        self._target = target
        self._timeout = timeout
        self._deduplicates = deduplicates
        self._clients: dict[asyncio.AbstractEventLoop, httpx.AsyncClient] = {}
        self._time_left: dict[str, float] = {}

    async def aclose(self) -> None:
        if http := self._clients.pop(asyncio.get_running_loop(), None):
            await http.aclose()

    async def deliver(self, ctx: Context, parcel: Parcel) -> Any:
        deadline = asyncio.get_running_loop().time() + self._timeout
        try:
            return await self._exchange(ctx, parcel, deadline)
        except Unanswered:
            self._time_left[ctx.idempotency_key] = deadline - asyncio.get_running_loop().time()
            raise

    async def deliver_again(self, ctx: Context, arguments: dict[str, Any]) -> Any:
        """After a crash or a lost answer. Only a receiver that knows a repeat by its id is sent one."""
        seconds = self._time_left.pop(ctx.idempotency_key, self._timeout)
        if self._deduplicates is False or seconds <= 0:
            return None
        deadline, pause = asyncio.get_running_loop().time() + seconds, _FIRST_POLL_SECONDS
        try:
            async with asyncio.timeout_at(deadline):
                while (card := await self._card(ctx)) is None:
                    await asyncio.sleep(pause := _slower(pause))
            if self._deduplicates or any(each.uri == wire.EXTENSION for each in card.capabilities.extensions):
                return await self._exchange(ctx, arguments["parcel"], deadline)
        except (ToolError, Unanswered, TimeoutError) as error:
            # That this attempt did nothing says nothing of the one before it.
            log.warning("remote agent %s: what came of a message is unknown: %r", self._agent, error)
        return None

    async def _card(self, ctx: Context) -> a2a.AgentCard | None:
        """None while the service is down, as in a restart. No address in a card is ever used."""
        base, query = base_and_query(self._url)
        try:
            return await A2ACardResolver(self._http, base).get_agent_card(
                f"{AGENT_CARD_WELL_KNOWN_PATH}?{query}" if query else None,
                http_kwargs={"headers": (await self._call_context(ctx)).service_parameters},
            )
        except Exception as error:
            is_down = isinstance(error.__cause__, httpx.TransportError) or _status(error) in (502, 503, 504)
            return None if is_down else a2a.AgentCard()

    async def _exchange(self, ctx: Context, parcel: Parcel, deadline: float) -> Any:
        transport, link, news = JsonRpcTransport(self._http, a2a.AgentCard(), self._url), self._link(ctx), ""
        try:
            async with asyncio.timeout_at(deadline):
                call = await self._call_context(ctx)
                earlier_task = link.task
                news = await self._catch_up(transport, call, link) if earlier_task else ""
                request = self._request(ctx, parcel, link)
        except ToolError:
            raise
        except Exception as error:
            raise ToolError(f"nothing was sent: {_describe(error)}") from None
        try:
            async with asyncio.timeout_at(deadline):
                response = await transport.send_message(request, context=call)
        except Exception as error:
            if not _was_refused(error):
                raise Unanswered(f"remote agent {self._agent}: {_describe(error)}") from None
            log.warning("remote agent %s took no message: %.500r", self._agent, _its_words(error))
            is_unfit = isinstance(error, errors.ContentTypeNotSupportedError) or _status(error) in (413, 415)
            raise ToolError(UNFIT if is_unfit else f"the message was not taken: {_describe(error)}") from None
        task = await self._settled(transport, call, _task_in(response, self._agent), deadline)
        is_open = task.status.state not in TERMINAL_TASK_STATES
        link.context = task.context_id or link.context
        link.accepted = link.accepted or task.status.state != TaskState.TASK_STATE_REJECTED
        link.task, link.status_seen = (task.id, task.status.message.message_id) if is_open else ("", "")
        ctx.state[f"a2a.{self._agent}"] = to_builtins(link)
        answer = wire.text_of(part for artifact in task.artifacts for part in artifact.parts)
        said = wire.text_of(task.status.message.parts)
        answer = (said or answer) if is_open else (answer or said)
        if fault := self._fault(task, answer):
            return {"remoteFault": to_builtins(replace(fault, news=news))}
        reply = f"{news}\n\n{answer}" if news and news != answer else answer
        # The peer's words must not pass for a fault, whose message is shown as our own.
        return f" {reply}" if fault_in(reply) else reply

    def _link(self, ctx: Context) -> _Link:
        packet = ctx.packet.packet_id if ctx.packet else None
        link = convert(ctx.state.get(f"a2a.{self._agent}", {}), _Link)
        if link.packet == packet:
            return link
        # Worked out, not handed out, so that later messages find the packet's conversation even if its answer is lost.
        context = uuid.uuid5(uuid.NAMESPACE_URL, f"{ctx.thread} {self._agent} {packet}") if packet else ""
        return _Link(packet, str(context))

    async def _catch_up(self, transport: JsonRpcTransport, call: ClientCallContext, link: _Link) -> str:
        """What the task that was left open has said since."""
        try:
            task = await transport.get_task(a2a.GetTaskRequest(id=link.task, history_length=0), context=call)
        except errors.TaskNotFoundError:
            link.task = ""
            return ""
        if task.status.state in wire.UNDER_WAY:
            raise ToolError("nothing was sent: it is still at work on the message before")
        status = task.status.message
        parts = [] if status.message_id == link.status_seen else list(status.parts)
        if task.status.state in TERMINAL_TASK_STATES:
            link.task = ""
            parts += (part for artifact in task.artifacts for part in artifact.parts)
        return wire.text_of(parts)

    def _request(self, ctx: Context, parcel: Parcel, link: _Link) -> a2a.SendMessageRequest:
        parts = [a2a.Part(text=text) for text in (parcel.reference, parcel.text) if text]
        parts += map(wire.media_part, parcel.media)
        if parcel.packet is not None and link.packet is None:
            raise ToolError("nothing was sent: its input has the form of a packet, but no contract admitted one")
        sends_packet = parcel.packet is not None and not link.accepted
        if parcel.input is not None and (sends_packet or link.packet is None):
            parts.append(wire.json_part(parcel.input))
        if sends_packet:
            parts.append(packet := wire.json_part(parcel.packet))
            packet.media_type = wire.PACKET
        message = a2a.Message(
            message_id=ctx.idempotency_key, context_id=link.context, task_id=link.task, role="ROLE_USER", parts=parts
        )
        if link.packet:
            message.extensions.append(wire.EXTENSION)
            message.metadata.update({wire.EXTENSION: {"target": self._target}})
        configuration = a2a.SendMessageConfiguration(return_immediately=True, history_length=0)
        return a2a.SendMessageRequest(message=message, configuration=configuration)

    async def _settled(
        self, transport: JsonRpcTransport, call: ClientCallContext, task: a2a.Task, deadline: float
    ) -> a2a.Task:
        """The task once it has ended or waits, or else as it last stood. Asking is safe, so failures are ridden out."""
        pause, request = _FIRST_POLL_SECONDS, a2a.GetTaskRequest(id=task.id, history_length=0)
        with suppress(TimeoutError):
            async with asyncio.timeout_at(deadline):
                while task.status.state in wire.UNDER_WAY:
                    await asyncio.sleep(pause := _slower(pause))
                    try:
                        found = await transport.get_task(request, context=call)
                    except Exception as error:
                        log.info("remote agent %s gave no status: %s", self._agent, _describe(error))
                    else:
                        task = found if found.id == task.id and found.status.state else task
        return task

    def _fault(self, task: a2a.Task, answer: str) -> Fault | None:
        state = task.status.state
        if state in wire.UNDER_WAY:
            return Fault("TIMEOUT", f"it has the message, but gave no answer within timeout={self._timeout:g} seconds")
        if state not in (TaskState.TASK_STATE_REJECTED, TaskState.TASK_STATE_FAILED, TaskState.TASK_STATE_CANCELED):
            return None if answer.strip() else Fault("MODEL_FAILED", "its answer was empty")
        log.warning("remote agent %s did not complete task %.200r: %.500r", self._agent, task.id, answer)
        details = MessageToDict(task.metadata).get(wire.EXTENSION)
        code, reason = (details.get("code"), details.get("reason")) if isinstance(details, dict) else (None, None)
        if state == TaskState.TASK_STATE_REJECTED:
            reason = next((each for each in get_args(Reason) if each == reason), "unauthorized")
            return Fault(
                "HANDOFF_REJECTED", f"the other service rejected the handoff as {reason}", cast(Reason, reason)
            )
        ending = "was cancelled" if state == TaskState.TASK_STATE_CANCELED else "failed"
        return Fault("MODEL_FAILED", f"its task {ending}" + (f" with {code}" if code in get_args(Code) else ""))

    async def _call_context(self, ctx: Context) -> ClientCallContext:
        headers: Any = self._headers
        if callable(headers):
            given = headers(ctx)
            headers = checked_headers(f"remote agent {self._agent}", await given if isawaitable(given) else given)
        return ClientCallContext(
            service_parameters=headers | ({"A2A-Extensions": wire.EXTENSION} if ctx.packet else {})
        )

    @property
    def _http(self) -> httpx.AsyncClient:
        loop = asyncio.get_running_loop()
        if loop not in self._clients:
            self._clients[loop] = httpx.AsyncClient(
                headers={VERSION_HEADER: PROTOCOL_VERSION_1_0, "Accept-Encoding": "identity"},
                timeout=httpx.Timeout(None, connect=self._timeout / 2),
                limits=httpx.Limits(max_connections=None, keepalive_expiry=2),
                event_hooks={"response": [_bound]},
            )
        return self._clients[loop]


class _BoundedBody(httpx.AsyncByteStream):
    def __init__(self, body: Any) -> None:
        self._body = body

    async def __aiter__(self) -> AsyncIterator[bytes]:
        size = 0
        async for chunk in self._body:
            if (size := size + len(chunk)) > MAX_RESPONSE_BYTES:
                raise Unanswered(f"its response is larger than {MAX_RESPONSE_BYTES:,} bytes")
            yield chunk

    async def aclose(self) -> None:
        await self._body.aclose()


async def _bound(response: httpx.Response) -> None:
    if response.headers.get("content-encoding", "identity") != "identity":
        raise Unanswered("its response is compressed, which was not asked for")
    response.stream = _BoundedBody(response.stream)


def _task_in(response: a2a.SendMessageResponse, agent: str) -> a2a.Task:
    """A direct reply counts as a task that has ended."""
    if response.HasField("message"):
        status = a2a.TaskStatus(state=TaskState.TASK_STATE_COMPLETED, message=response.message)
        return a2a.Task(context_id=response.message.context_id, status=status)
    if not (response.task.id and response.task.status.state):
        raise Unanswered(f"remote agent {agent}: its response holds neither a task nor a message")
    return response.task


def _slower(pause: float) -> float:
    return min(pause * 1.5, _SLOWEST_POLL_SECONDS)


def _status(error: Exception) -> int | None:
    return error.__cause__.response.status_code if isinstance(error.__cause__, httpx.HTTPStatusError) else None


def _was_refused(error: Exception) -> bool:
    never_connected = isinstance(error.__cause__, httpx.ConnectError | httpx.ConnectTimeout)
    return never_connected or isinstance(error, _REFUSALS) or _status(error) in _REFUSING_STATUSES


def _its_words(error: Exception) -> str:
    return str(error) if isinstance(error, _REFUSALS) else _describe(error)


def _describe(error: Exception) -> str:
    if isinstance(error, Unanswered):
        return str(error)
    if isinstance(error, TimeoutError):
        return "it did not answer in time"
    if isinstance(error, _REFUSALS):
        return f"it answered {type(error).__name__}; the log says why"
    return f"it answered HTTP {status}" if (status := _status(error)) else type(error.__cause__ or error).__name__
