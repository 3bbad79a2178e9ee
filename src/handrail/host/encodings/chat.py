"""What the encodings share: taking a chat's newest message, and telling a run as one response."""

from collections.abc import AsyncGenerator, Iterable, Iterator, Mapping
from contextlib import aclosing
from dataclasses import dataclass
from hashlib import sha256
from typing import Any, Protocol

from fastapi import Request
from msgspec import convert, json

from handrail.engine.ids import run_of_wait
from handrail.engine.opening import IfWaiting
from handrail.errors import HandrailError
from handrail.host.access import Access
from handrail.host.host import Host
from handrail.host.refusals import message_of
from handrail.host.sse import EventStream
from handrail.journal.events import Event
from handrail.journal.values import Wait
from handrail.messages import shown_arguments
from handrail.runtime.handle import Handle

Frames = Iterable[bytes]

_TRANSFER = ("from_agent", "to_agent", "handoffs", "to_thread")
TEXT_ONLY = "this host takes only text; send the message without its attachment"


class Encoding(Protocol):
    # Whether a wait that only staff can answer ends the response, which otherwise stays open.
    stops_for_staff: bool

    def begin(self, run: str) -> Frames: ...
    def holder(self, agent: str) -> Frames: ...
    def transfer(self, data: dict[str, Any]) -> Frames: ...
    def text_start(self, text: str, agent: str) -> Frames: ...
    def text_delta(self, text: str, delta: str) -> Frames: ...
    def text_end(self, text: str) -> Frames: ...
    def text_discarded(self, text: str) -> Frames: ...
    def call(self, call: str, tool: str, arguments: dict[str, Any]) -> Frames: ...
    def result(self, call: str, content: str, error: bool) -> Frames: ...
    def denied(self, call: str) -> Frames: ...
    def waiting(self, waits: list[Wait], seq: int) -> Frames: ...
    def interrupt(self, waits: list[Wait], seq: int) -> Frames: ...
    def finish(self, ending: dict[str, Any], seq: int) -> Frames: ...


@dataclass(frozen=True)
class Place:
    """Where a response takes up a run: after `seq`, and after the run first waited on all of `waits`."""

    handle: Handle[Any]
    waits: frozenset[str] = frozenset()
    seq: int = 0


def admit_chat(request: Request, access: Access, agent: str) -> None:
    """Refuses, before anything is started, a request whose answer could not be streamed."""
    access.require("submit")
    access.require("read", "operate")
    access.check_entry(agent)
    Host.of(request).meter.check_stream(access.caller.principal)


def only_run(waits: Iterable[str]) -> str:
    run, *others = set(map(run_of_wait, waits))
    if others or not run:
        raise HandrailError("INVALID_INPUT", "the answers must name waits of one run")
    return run


async def take_message(access: Access, agent: str, thread: str, message_id: str, text: str) -> Place:
    """Only this message is read from what the browser sent. The same one sent again starts nothing."""
    if not text.strip():
        raise HandrailError("INVALID_INPUT", "the last message has no text")
    waits = await access.waits_on(thread)
    # A user who writes instead of confirming has moved on, but must not undo by accident what staff are deciding.
    if_waiting: IfWaiting = "withdraw" if waits and all(map(access.may_answer, waits)) else "queue"
    key = sha256(repr((thread, message_id, text)).encode()).hexdigest()
    handle = await access.start(None, text, thread=thread, default=agent, key=key, if_waiting=if_waiting)
    return Place(handle, frozenset(wait.id for wait in waits if wait.kind == "person" and wait.run == handle.id))


def call_name(run: str, call: str | None) -> str:
    return f"{run}.{call}"


def respond(
    request: Request, access: Access, place: Place, encoding: Encoding, headers: Mapping[str, str] | None = None
) -> EventStream:
    telling = _Telling(access, place, encoding)
    return EventStream(request, telling.frames(), headers, last_words=telling.last_words)


class _Telling:
    """One response: a run's events from a place, until it ends or it is the user's turn to speak."""

    def __init__(self, access: Access, place: Place, encoding: Encoding) -> None:
        self._access = access
        self._place = place
        self._out = encoding
        self._run = place.handle.id
        self._seq = 0
        self._has_reached_waits = not place.waits
        self._has_begun = False
        self._waits: list[Wait] = []
        self._calls: dict[str, bool] = {}  # Each call that was shown, and whether it has had its result.
        self._text: str | None = None
        self._texts = 0
        self._written: list[str] = []
        self._answer: str | None = None
        self._person_has_replied = False
        self._ending: dict[str, Any] | None = None
        self._has_finished = False
        self._trouble = HandrailError("CONFLICT", "the response was cut short, but the run goes on; try again")

    async def frames(self) -> AsyncGenerator[bytes]:
        yield b"".join(self._out.begin(self._run))
        try:
            async for told in self._until_the_users_turn():
                yield told
        except HandrailError as error:
            self._trouble = error

    def last_words(self) -> bytes:
        """These clients take a stream that merely stops for a finished answer."""
        if self._has_finished:
            return b""
        failure = {"code": self._trouble.code, "message": message_of(self._trouble, self._access.caller.is_staff)}
        return b"".join((*self._close_text(), *self._out.finish({"error": failure}, self._seq)))

    async def _until_the_users_turn(self) -> AsyncGenerator[bytes]:
        while True:
            async for event in self._access.events(self._place.handle, self._seq, through_waits=False):
                if told := self._take(event):
                    yield told
            if not self._has_reached_waits:
                raise HandrailError("NOT_FOUND", f"run {self._run} never had the waits that were answered")
            if self._ending is not None or self._person_has_replied:
                self._has_finished = True
                yield b"".join((*self._settle_calls(), *self._out.finish(self._ending or {}, self._seq)))
                return
            if any(map(self._is_news_for_the_user, self._waits)):
                self._has_finished = True
                yield b"".join(self._interrupt())
                return
            yield b"".join(self._out.waiting(self._waits, self._seq))
            async with aclosing(self._access.events(self._place.handle, self._seq)) as events:
                yield self._take(await anext(events))

    def _is_news_for_the_user(self, wait: Wait) -> bool:
        is_unseen = wait.kind != "person" and wait.id not in self._place.waits
        return self._access.may_answer(wait) or (self._out.stops_for_staff and is_unseen)

    def _take(self, event: Event) -> bytes:
        """Events that the client already has are followed all the same, for what they leave open."""
        is_known = event.seq <= self._place.seq or not self._has_reached_waits
        self._seq = event.seq
        # Of a child's work, only a call that the user was asked to approve is shown.
        if "parent_call" in event.data and call_name(self._run, event.data.get("call_id")) not in self._calls:
            return b""
        opening: Frames = ()
        if event.agent and not (is_known or self._has_begun):
            self._has_begun, opening = True, self._out.holder(event.agent)
        told = b"".join((*opening, *self._tell(event)))
        if is_known:
            self._person_has_replied = False
            asked = (wait for wait in self._asked_of_the_user() if wait.id in self._place.waits)
            self._calls.update({call_name(self._run, wait.call): False for wait in asked})
            self._has_reached_waits |= self._place.waits <= {wait.id for wait in self._waits}
            return b""
        return told

    def _tell(self, event: Event) -> Iterator[bytes]:
        data = event.data
        match event.type:
            case "model.started":
                yield from self._discard_text()  # Only a crash leaves text open here.
            case "text.delta":
                yield from self._write(event.agent, data["text"])
            case "text.discarded":
                yield from self._discard_text(finished_too=True)
            case "model.completed":
                yield from self._finish_text(event.agent, data["text"])
            case "person.replied":
                yield from self._finish_text(event.agent, data["text"])
                self._person_has_replied = True
            case "message.received":
                self._person_has_replied = False
            case "tool.started" | "tool.completed":
                yield from self._tell_call(event)
            case "run.waiting":
                self._waits = convert(data["waiting"], list[Wait])
            case "run.resumed":
                yield from self._resume(data)
            case "run.completed":
                yield from self._end(event)

    def _tell_call(self, event: Event) -> Iterator[bytes]:
        data, call = event.data, call_name(self._run, event.data["call_id"])
        if event.type == "tool.started" and "to_agent" not in data and call not in self._calls:
            self._calls[call] = False
            yield from self._out.call(call, data["tool"], shown_arguments(data.get("arguments", "{}")))
        elif event.type == "tool.completed" and self._calls.get(call) is False:
            self._calls[call] = True
            yield from self._out.result(call, data.get("result", ""), data.get("error", False))
        if "from_agent" in data and self._has_begun:
            yield from self._out.transfer({name: data[name] for name in _TRANSFER})

    def _resume(self, data: dict[str, Any]) -> Iterator[bytes]:
        refused = data.get("wait") if data.get("verdict") in ("rejected", "expired") else None
        for call in [call_name(self._run, wait.call) for wait in self._waits if wait.id == refused]:
            if self._calls.get(call) is False:
                self._calls[call] = True
                yield from self._out.denied(call)
        self._waits, self._person_has_replied = [], False

    def _end(self, event: Event) -> Iterator[bytes]:
        self._ending, output = event.data, event.data["output"]
        if output is None:
            yield from self._discard_text()
        elif self._answer is None:  # An output guard held it until now.
            text = output if isinstance(output, str) else "".join(self._written) or json.encode(output).decode()
            yield from self._finish_text(event.agent, text)

    def _asked_of_the_user(self) -> list[Wait]:
        return list(filter(self._access.may_answer, self._waits))

    def _interrupt(self) -> Iterator[bytes]:
        for wait in self._asked_of_the_user():
            if (call := call_name(self._run, wait.call)) not in self._calls:
                yield from self._out.call(call, wait.tool or "", wait.arguments)
        yield from self._out.interrupt(self._waits, self._seq)

    def _settle_calls(self) -> Iterator[bytes]:
        """A client keeps asking about a call until it has a result."""
        for call, has_result in self._calls.items():
            if not has_result:
                yield from self._out.result(call, "", True)

    def _write(self, agent: str, delta: str) -> Iterator[bytes]:
        if self._text is None:
            self._texts += 1
            self._text = f"{self._run}.{self._seq}.{self._texts}"
            yield from self._out.text_start(self._text, agent)
        self._written.append(delta)
        yield from self._out.text_delta(self._text, delta)

    def _finish_text(self, agent: str, whole: str) -> Iterator[bytes]:
        """A late reader has had none of the deltas, and one on another host may have missed some."""
        if not whole.startswith("".join(self._written)):
            yield from self._discard_text()
        if rest := whole[sum(map(len, self._written)) :]:
            yield from self._write(agent, rest)
        self._answer = self._text
        yield from self._close_text()

    def _discard_text(self, finished_too: bool = False) -> Iterator[bytes]:
        text, self._answer = self._text or (self._answer if finished_too else None), None
        yield from self._close_text()
        if text:
            yield from self._out.text_discarded(text)

    def _close_text(self) -> Iterator[bytes]:
        text, self._text, self._written = self._text, None, []
        if text:
            yield from self._out.text_end(text)
