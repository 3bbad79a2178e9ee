"""A conversation at the command line: lines in, a run's events out, and a question whenever a run waits."""

import asyncio
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, Literal

from handrail import Handle, HandrailError, Principal, Result, Runtime, Wait
from handrail.cli.common import ask, echo, is_terminal, login_name, on_interrupt, read_input, report
from handrail.cli.narration import Narrator, aside, dollars, print_error, print_wait, speak, spent, takes_approval

_HELP = """\
/approve, /reject [REASON]  answer the call that waits
/new                        start a new thread
/quit                       leave, as does Ctrl-D; Ctrl-C cancels a turn"""


class Conversation:
    """One principal's turns. Short answers need a terminal: a piped "yes" was written before the call was known."""

    help = _HELP
    question = "approve? [y/n] "
    if_waiting: Literal["raise", "withdraw"] = "raise"

    def __init__(self, runtime: Runtime, entry: str, principal: Principal, by: str | None = None) -> None:
        self.runtime = runtime
        self.principal = principal
        self.thread: str | None = None
        self.waits: list[Wait] = []
        self.has_failed = False
        self.short_answers = {"y": "/approve", "yes": "/approve", "n": "/reject", "no": "/reject"}
        self.takes_short_answers = is_terminal()
        self.narrator = Narrator()
        self._entry = entry
        self._by = by
        self._costs: dict[str, int | None] = {}

    @property
    def approver(self) -> Principal:
        return Principal(self._by or login_name(), self.principal.tenant)

    @property
    def pending(self) -> Wait | None:
        return next(filter(takes_approval, self.waits), None)

    async def at_terminal(self) -> None:
        with suppress(ImportError):
            import readline  # noqa: F401 (importing it gives `input` editing and history)
        while (line := await ask(self.runtime, self.question if self.pending else "you> ")) is not None:
            try:
                if not await self.take(line, is_typed=True):
                    return
            except HandrailError as error:
                report(error)

    async def play(self, lines: Iterator[str]) -> None:
        """Takes lines that nobody is typing, so it shows each one."""
        while (line := await read_input(self.runtime, lambda: next(lines, None))) is not None:
            if self.pending and self._expanded(line).startswith("/"):
                echo(self.question + line)
            else:
                speak("you", line)
            if not await self.take(line):
                return

    async def take(self, line: str, is_typed: bool = False) -> bool:
        """Acts on a line. False means that it asked to leave."""
        line = self._expanded(line)
        command, _, rest = line.partition(" ")
        if command in ("/quit", "/exit"):
            return False
        if command == "/new":
            self.thread, self.waits = None, []
            aside(f"the next message starts a new thread, with {self._entry}")
        elif command.startswith("/") and command[1:].isalpha():
            await self.obey(command, rest.strip())
        elif line and self.pending and is_typed:
            aside('answer first: "y", "n", or "/reject REASON"')
        elif line:
            await self._send(line)
        return True

    async def obey(self, command: str, rest: str) -> None:
        wait = self.pending
        if command not in ("/approve", "/reject"):
            echo(self.help)
        elif wait is None:
            aside("no call waits for approval")
        elif command == "/approve":
            handle = await self.runtime.approve(wait.id, by=self.approver, digest=wait.digest, wait=False)
            await self.follow(handle, wait.id)
        else:
            await self.follow(await self.runtime.reject(wait.id, by=self.approver, reason=rest, wait=False), wait.id)

    def _expanded(self, line: str) -> str:
        line = line.strip()
        return self.short_answers.get(line.lower(), line) if self.pending and self.takes_short_answers else line

    async def _send(self, text: str) -> None:
        if self.pending and self.if_waiting == "raise":
            raise HandrailError("CONFLICT", f"{self.pending.id} is open, so the next line must be /approve or /reject")
        if self.pending:
            aside("a new message withdraws the call that waited")
        handle: Handle[Any] = await self.runtime.start(
            None, text, thread=self.thread, default=self._entry, principal=self.principal, if_waiting=self.if_waiting
        )
        await self.follow(handle)

    async def follow(self, handle: Handle[Any], answered: str | None = None) -> None:
        """Tells what is new in a run, until it ends or waits. At a terminal, Ctrl-C cancels it."""
        with self._cancellable(handle.id):
            await self.narrator.follow(handle, answered)
            self.conclude(await handle.result())

    def conclude(self, result: Result[Any]) -> None:
        self.thread, self.waits = result.to_thread or result.thread, result.waiting
        self._costs[result.run] = result.usage.cost_micros
        self.has_failed = self.has_failed or result.status == "failed"
        print_error(result)
        for wait in result.waiting:
            print_wait(wait)
        if not self.pending:
            known = [cost for cost in self._costs.values() if cost is not None]
            total = f" ({dollars(sum(known))} in all)" if len(known) == len(self._costs) > 1 and any(known) else ""
            ending = f"{result.status}; " if result.status in ("failed", "cancelled") else ""
            aside(f"[{ending}{result.agent} holds the conversation; {spent(result)}{total}]")

    @contextmanager
    def _cancellable(self, run: str) -> Iterator[None]:
        loop, usual = asyncio.get_running_loop(), signal.getsignal(signal.SIGINT)

        def cancel(*_: object) -> None:
            signal.signal(signal.SIGINT, usual)  # A second Ctrl-C leaves.
            loop.call_soon_threadsafe(self.narrator.break_line)
            asyncio.run_coroutine_threadsafe(self.runtime.cancel(run), loop)

        with on_interrupt(cancel if is_terminal() else usual):
            yield


def piped_lines() -> Iterator[str]:
    """The lines of standard input that are not blank."""
    for number, line in enumerate(sys.stdin.buffer, 1):
        try:
            if text := line.decode("utf-8-sig").strip():
                yield text
        except UnicodeDecodeError:
            raise HandrailError("INVALID_INPUT", f"line {number} of the input is not UTF-8; save it as UTF-8") from None
