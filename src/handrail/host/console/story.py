"""A page of a conversation as people read it: what was said and done, in order, through moves to new threads."""

import asyncio
from dataclasses import dataclass, field
from typing import Any, ClassVar

from handrail.errors import HandrailError, if_found
from handrail.host.access import Access
from handrail.host.disclosure import public_messages
from handrail.journal.events import AuditRecord, Event
from handrail.journal.values import Wait
from handrail.messages import Media, Message
from handrail.runtime.latest import TurnRecord
from handrail.runtime.records import ThreadInfo
from handrail.runtime.result import Result, Usage

TURNS_PER_PAGE = 20


@dataclass(slots=True)
class Said:
    """`agent` is None for the customer. `by` is the person who wrote, if one did."""

    kind: ClassVar[str] = "said"
    agent: str | None
    text: str
    time: float
    by: str | None = None
    media: tuple[Media, ...] = ()


@dataclass(slots=True)
class Called:
    kind: ClassVar[str] = "called"
    agent: str
    tool: str
    arguments: str
    by_child: bool
    result: str | None = None
    failed: bool = False


@dataclass(slots=True)
class Judged:
    """The gate's verdict. `arguments` is what the source's model wrote: the target's input, or a packet's fields."""

    kind: ClassVar[str] = "judged"
    audit: AuditRecord
    arguments: str | None = None


@dataclass(slots=True)
class Noted:
    """An event that is shown as one line. `wait` is the one that it opens or answers."""

    kind: ClassVar[str] = "noted"
    event: Event
    wait: dict[str, Any] | None = None


Item = Said | Called | Judged | Noted


@dataclass(slots=True)
class Chapter:
    """One turn on one thread."""

    thread: str
    turn: TurnRecord
    items: list[Item]


@dataclass(slots=True)
class Story:
    """`threads` are the one asked for and those that it moved to. `older` is where the page before this one ends."""

    threads: list[ThreadInfo]
    is_latest: bool
    chapters: list[Chapter] = field(default_factory=list)
    older: tuple[str, int] | None = None

    @property
    def last(self) -> Result[Any]:
        return self.chapters[-1].turn.result

    @property
    def waits(self) -> list[Wait]:
        return [wait for result in self._results for wait in result.waiting]

    @property
    def path(self) -> list[str]:
        holders = [agent for result in self._results for agent in result.path]
        return [agent for place, agent in enumerate(holders) if place == 0 or agent != holders[place - 1]]

    @property
    def transfers(self) -> list[AuditRecord]:
        return [record for chapter in self.chapters for record in chapter.turn.audit]

    @property
    def usage(self) -> Usage:
        total = Usage()
        for result in self._results:
            _add(total, result.usage)
            for agent, share in result.usage.by_agent.items():
                _add(total.by_agent.setdefault(agent, Usage()), share)
        return total

    def last_said(self, by_customer: bool = False) -> Said | None:
        said = (item for chapter in self.chapters[::-1] for item in chapter.items[::-1] if isinstance(item, Said))
        return next((item for item in said if item.agent is None or not by_customer), None)

    @property
    def _results(self) -> list[Result[Any]]:
        # A run that moved is on two threads, and its later part counts the earlier one in.
        return list({chapter.turn.result.run: chapter.turn.result for chapter in self.chapters}.values())


async def read_story(
    access: Access, thread: ThreadInfo, on: str | None = None, before: int | None = None, limit: int = TURNS_PER_PAGE
) -> Story:
    """The latest turns, or those before a place `on` one of the story's threads."""
    story = Story(await _with_moves(access, thread), is_latest=on is None)
    ids = [each.id for each in story.threads]
    end, place = (ids[-1], None) if on is None else (on, before)
    found: list[tuple[str, TurnRecord]] = []
    for each in ids[ids.index(end) :: -1] if end in ids else ():
        turns = await access.turns(each, before=place, limit=limit - len(found))
        found[:0] = [(each, turn) for turn in turns]
        if len(found) == limit:
            story.older = (each, turns[0].place) if turns[0].place or each != thread.id else None
            break
        place = None
    if not found:
        raise HandrailError("NOT_FOUND", f"thread {thread.id} has no such page")
    # A new thread begins with the message that led to the move, which the chapter before it has shown.
    story.chapters = [
        Chapter(each, turn, _items(turn, at > 0 and not turn.place)) for at, (each, turn) in enumerate(found)
    ]
    return story


async def previews(access: Access, threads: list[ThreadInfo]) -> list[Story]:
    """The last turn of each conversation. One that cannot be read has no chapters, and does not hide the others."""

    async def preview(thread: ThreadInfo) -> Story:
        try:
            return await read_story(access, thread, limit=1)
        except HandrailError:
            return Story([thread], is_latest=True)

    continuations = {thread.moved_to for thread in threads}
    return await asyncio.gather(*(preview(thread) for thread in threads if thread.id not in continuations))


async def _with_moves(access: Access, thread: ThreadInfo) -> list[ThreadInfo]:
    threads = [thread]
    # A later thread may have been deleted, and what came before it can still be read.
    while (moved_to := threads[-1].moved_to) and (later := await if_found(access.thread(moved_to))):
        threads.append(later)
    return threads


def _items(turn: TurnRecord, is_opening_shown: bool) -> list[Item]:
    time = turn.events[0].time if turn.events else 0.0
    said = [message for message in turn.messages if message.role == "user" and message.kind == "said"]
    heard = said[len(said) - sum(event.type == "message.received" for event in turn.events) :]
    teller = _Teller(turn, heard)
    if not is_opening_shown:
        teller.items += [
            Said(message.agent if message.role == "assistant" else None, message.content, time, media=message.media)
            for message in _opening(turn, said[: len(said) - len(heard)])
        ]
    for event in turn.events:
        teller.tell(event)
    return teller.items


def _opening(turn: TurnRecord, from_the_user: list[Message]) -> list[Message]:
    """What was said before the turn's first event: the user's message, or an imported conversation."""
    if not any(event.type in ("model.started", "message.received", "person.replied") for event in turn.events):
        return public_messages(turn.messages)
    return from_the_user


class _Teller:
    def __init__(self, turn: TurnRecord, heard: list[Message]) -> None:
        self.items: list[Item] = []
        self._heard = iter(heard)
        self._audit = iter(turn.audit)
        self._arguments = {call.id: call.arguments for message in turn.messages for call in message.calls}
        self._output = turn.messages[-1].content if turn.messages else ""
        self._calls: dict[str, Called] = {}
        self._waits: dict[str, dict[str, Any]] = {}
        self._reply: Said | None = None

    def tell(self, event: Event) -> None:
        data = event.data
        match event.type:
            case "model.completed" if "parent_call" not in data:
                self._reply = Said(event.agent, data["text"], event.time) if data["text"] else None
                self.items += [self._reply] if self._reply else []
            case "text.discarded":
                self.items, self._reply = [item for item in self.items if item is not self._reply], None
            case "message.received":
                self.items.append(Said(None, data["text"], event.time, media=next(self._heard).media))
            case "person.replied":
                self.items.append(Said(event.agent, data["text"], event.time, data.get("by")))
            case "tool.started" | "tool.completed" | "handoff.rejected":
                self._tell_call(event)
            case "run.waiting":
                new = {wait["id"]: wait for wait in data["waiting"] if wait["id"] not in self._waits}
                self._waits |= new
                self.items += [Noted(event, wait) for wait in new.values()]
            case "run.resumed" if data.get("verdict") or data["recovered"]:
                self.items.append(Noted(event, self._waits.get(data.get("wait", ""))))
            case "stage.checked" if data:
                self.items.append(Noted(event))
            case "run.completed" if data["status"] in ("failed", "cancelled"):
                self.items.append(Noted(event))
            case "run.completed" if self._reply is None and data["output"]:
                # Output guards held this text back, so no earlier event had it.
                self.items.append(Said(event.agent, self._output, event.time))

    def _tell_call(self, event: Event) -> None:
        data = event.data
        if "from_agent" in data and (audit := next(self._audit, None)):
            is_own_tool = data.get("tool", "").startswith("handoff.")
            self.items.append(Judged(audit, self._arguments.get(data["call_id"]) if is_own_tool else None))
        elif "from_agent" in data:
            self.items.append(Noted(event))
        elif "arguments" in data:
            call = Called(event.agent, data["tool"], data["arguments"], "parent_call" in data)
            self._calls[data["call_id"]] = call
            self.items.append(call)
        elif "result" in data:
            call = self._calls[data["call_id"]]
            call.result, call.failed = data["result"], data["error"]


def _add(total: Usage, more: Usage) -> None:
    is_priced = total.cost_micros is not None and more.cost_micros is not None
    total.cost_micros = (total.cost_micros or 0) + (more.cost_micros or 0) if is_priced else None
    total.model_calls += more.model_calls
    total.tool_calls += more.tool_calls
    total.input_tokens += more.input_tokens
    total.output_tokens += more.output_tokens
