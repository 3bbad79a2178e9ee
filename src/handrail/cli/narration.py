"""How runs, waits and speech look in a terminal. Every command tells of them in these same words."""

import json
import re
import sys
import time
from shutil import get_terminal_size
from typing import Any

lazy from rich.cells import cell_len

from handrail import Event, Handle, Result, Wait
from handrail.cli.common import echo, one_line, safe
from handrail.journal.values import APPROVABLE

_GLIMPSE = 100
_SPACE_OR_WORD = re.compile(r"\s+|\S+")
# Room for the rest of a word whose first part has arrived.
_SLACK = 10
_WAITS_FOR = {
    "approval": "approval",
    "escalation": "a decision on a rejected handoff",
    "unknown_outcome": "someone to say whether a write took effect",
    "person": "a person",
}


def dollars(micros: int | None) -> str:
    if micros is None:
        return "cost unknown"
    fraction = f"{micros % 1_000_000:06}".rstrip("0")
    return f"${micros // 1_000_000:,}.{fraction:0<2}"


def moment(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(seconds))


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def takes_approval(wait: Wait) -> bool:
    return wait.kind in APPROVABLE


def call_of(wait: Wait) -> str:
    """The whole call behind a wait."""
    if wait.tool is None:
        return ""
    return f"{f'handoff to {wait.target}' if wait.target else wait.tool} {as_text(wait.arguments)}"


def aside(text: str, width: int | None = None, **style: Any) -> None:
    """A line about what happens, as opposed to what is said."""
    echo(f"  {one_line(text, width)}", **(style or {"dim": True}))


def speak(speaker: str, text: str) -> None:
    speech = Speech(speaker)
    speech.add(text)
    speech.end()


class Speech:
    """Text under its speaker's name. Later lines have a margin, so that none can pass for another's or for an aside."""

    def __init__(self, speaker: str) -> None:
        name = one_line(speaker)
        self._margin = f"\n{' ' * len(name)}| "
        self._room = max(get_terminal_size().columns - len(self._margin), 20) if sys.stdout.isatty() else None
        self._column = 0
        self._space: str | None = None
        echo(f"{name}> ", nl=False, bold=True, fg="green" if speaker in ("you", "user") else "cyan")

    def add(self, text: str) -> None:
        # Space is held back until a word follows it, since models often begin and end with blank lines.
        shown = []
        for piece in _SPACE_OR_WORD.findall(text):
            if not piece.isspace():
                shown.append(self._placed(safe((self._space or "").replace("\r\n", "\n")), safe(piece)))
                self._space = ""
            elif self._space is not None:
                self._space += piece
        echo("".join(shown).replace("\n", self._margin), nl=False)

    def end(self) -> None:
        echo()

    def _placed(self, space: str, word: str) -> str:
        """Wraps at a terminal, whose own wrapping would split words and skip the margin."""
        if self._room is None:
            return space + word
        space = space.expandtabs(4)
        if space and "\n" not in space and self._column + len(space) + max(cell_len(word), _SLACK) > self._room:
            space = "\n"
        placed = []
        for character in space + word:
            self._column = 0 if character == "\n" else self._column + cell_len(character)
            if self._column > self._room:
                placed.append("\n")
                self._column = cell_len(character)
            placed.append(character)
        return "".join(placed)


class Narrator:
    """Prints runs' events as they come, each of them once."""

    def __init__(self) -> None:
        self._speech: Speech | None = None
        self._has_spoken = False
        self._told: dict[str, int] = {}
        self._calls: dict[str, str | None] = {}
        self._refused: str | None = None

    async def follow(self, handle: Handle[Any], answered: str | None = None) -> None:
        """Goes on until the run ends or waits. With `answered`, it begins at the answer to that wait."""
        try:
            async for event in handle.events(self._told.get(handle.id, 0)):
                self._calls |= {wait["id"]: wait.get("call") for wait in event.data.get("waiting", ())}
                if answered in (None, event.data.get("wait")):
                    answered = None
                    self._tell(event)
        finally:
            self._end_speech()

    def catch_up(self, events: list[Event]) -> None:
        """For a run that cannot be followed, since its process is dead."""
        for event in events:
            if event.seq > self._told.get(event.run, 0):
                self._tell(event)

    def break_line(self) -> None:
        if not self._speech:
            echo()
        self._end_speech()

    def _tell(self, event: Event) -> None:
        data, self._told[event.run] = event.data, event.seq
        if event.type == "text.delta":
            return self._say(event.agent, data["text"])
        self._end_speech()
        match event.type:
            case "model.started" | "text.discarded":
                if event.type == "text.discarded" and self._has_spoken:
                    aside(f"{event.agent}'s reply was taken back")
                self._has_spoken = False
            case "model.completed" | "run.completed" if not self._has_spoken:
                if (text := data.get("text", data.get("output"))) is not None:
                    self._say(event.agent, as_text(text))
                    self._end_speech()
            case "person.replied":
                speak(event.agent, data["text"])
            case "run.resumed" if "verdict" in data:
                aside(answer_in(event))
                self._refused = self._calls.get(data["wait"]) if data["verdict"] in ("rejected", "expired") else None
            case "tool.started" | "tool.completed" if data["call_id"] == self._refused:
                # These only carry the refusal to the model, and would read as if the call had run.
                self._refused = None if event.type == "tool.completed" else self._refused
            case _:
                _tell_of_work(event)
        return None

    def _say(self, agent: str, text: str) -> None:
        if self._speech is None and text.strip():
            self._speech, self._has_spoken = Speech(agent), True
        if self._speech:
            self._speech.add(text)

    def _end_speech(self) -> None:
        if self._speech:
            self._speech.end()
            self._speech = None


def _tell_of_work(event: Event) -> None:
    data = event.data
    match event.type:
        case "tool.completed" if "to_agent" in data:
            where = f", in the new thread {data['to_thread']}" if data["to_thread"] else ""
            aside(f"handoff: {data['from_agent']} -> {data['to_agent']}{where}", fg="magenta")
        case "tool.started" if "to_agent" not in data:
            aside(f"{event.agent} calls {data['tool']} {data['arguments']}", _GLIMPSE)
        case "tool.completed" if data["error"]:
            aside(f"{data['tool']}: {data['result']}", 2 * _GLIMPSE, fg="yellow")
        case "handoff.rejected":
            sides = f"{data['from_agent']} -> {data['to_agent']}"
            aside(f"handoff {sides} rejected as {data['reason']}: {'; '.join(data['problems'])}", fg="yellow")
        case "stage.checked":
            aside(f"{event.agent}'s stage: {stage_of(data['outcome'], data['checks'])}")


def stage_of(outcome: str, checks: dict[str, Any]) -> str:
    return outcome + "".join(f"; {name} {result}" for name, result in checks.items())


def answer_in(resumed: Event) -> str:
    verdict, by = resumed.data["verdict"], resumed.data["by"]
    words = {"done": "resolved as done", "not_done": "resolved as not done"}.get(verdict, verdict)
    return f"{words} by {by}" if by else str(words)


def print_wait(wait: Wait) -> None:
    """The exact call is never cut short: it is what a person approves."""
    aside(f"{wait.agent} waits for {_WAITS_FOR[wait.kind]}", fg="yellow", bold=True)
    details = {
        "call": call_of(wait),
        "reason": wait.reason,
        "for": f"{wait.principal.subject} (tenant {wait.principal.tenant})",
        "wait": wait.id,
        "digest": wait.digest if takes_approval(wait) else "",
        "next": "check what happened, then run `handrail resolve`" if wait.kind == "unknown_outcome" else "",
        "expires": moment(wait.expires_at) if wait.expires_at else "",
    }
    for name, value in details.items():
        if value:
            aside(f"  {name:<8}{value}", **({"bold": True} if name == "call" else {}))


def spent(result: Result[Any]) -> str:
    return f"{counted(result.usage.model_calls, 'model call')}, {dollars(result.usage.cost_micros)}"


def print_error(result: Result[Any]) -> None:
    if result.error:
        aside(f"{result.error.message} ({result.error.code})", fg="red")


def print_outcome(result: Result[Any]) -> None:
    echo(f"{result.run} {result.status}: {' -> '.join(result.path) or result.agent or 'never began'}; {spent(result)}")
    print_error(result)
    for wait in result.waiting:
        print_wait(wait)
