"""`SyncRuntime`: the same runtime for blocking code, on an event loop in a thread of its own."""

import asyncio
import atexit
import os
import threading
from collections.abc import Awaitable, Callable, Coroutine, Iterator, Sequence
from functools import wraps
from types import TracebackType
from typing import Any, Concatenate, Self, Unpack, overload

from handrail.definitions.agent import Agent
from handrail.errors import invalid_config
from handrail.journal.events import Event
from handrail.runtime.handle import Handle
from handrail.runtime.result import Result
from handrail.runtime.runtime import Runtime
from handrail.runtime.turns import TurnOptions


def _blocking[**P, T](
    method: Callable[Concatenate[Runtime, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate[SyncRuntime, P], T]:
    @wraps(method)
    def call(self: SyncRuntime, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return self._wait(lambda: method(self.runtime, *args, **kwargs))

    return call


def _handling(method: Callable[..., Coroutine[Any, Any, Any]]) -> Callable[..., Any]:
    """For a method that may return a handle, which must then block too."""

    @wraps(method)
    def call(self: SyncRuntime, /, *args: Any, **kwargs: Any) -> Any:
        outcome = self._wait(lambda: method(self.runtime, *args, **kwargs))
        return SyncHandle(self, outcome) if isinstance(outcome, Handle) else outcome

    return call


class SyncRuntime:
    """Takes what `Runtime` takes, and has its methods without `await`. Any thread may call it.

    Its thread starts on first use, so one that is built before a server forks works in each child.
    """

    def __init__(self, agents: Sequence[Agent[Any]], **options: Any) -> None:
        self.runtime = Runtime(agents, **options)
        self.runtime.deployment.callbacks_block = True
        self._lock = threading.Lock()
        self._running: tuple[asyncio.AbstractEventLoop, threading.Thread, int] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, error: object, trace: TracebackType | None) -> None:
        self.close(interrupt=kind is not None and not issubclass(kind, Exception))

    def close(self, *, interrupt: bool = False) -> None:
        """Waits for runs in hand, as `Runtime.close` does, and stops the thread."""
        with self._lock:
            running, self._running = self._running, None
            if running is None or running[2] != os.getpid():
                return
            loop, thread, _ = running
            atexit.unregister(self.close)
            try:
                asyncio.run_coroutine_threadsafe(self.runtime.close(interrupt=interrupt), loop).result()
            finally:
                loop.call_soon_threadsafe(loop.stop)
                thread.join()

    @overload
    def run[T](
        self, agent: Agent[T], input: Any, *, thread: str | None = None, **options: Unpack[TurnOptions]
    ) -> Result[T]: ...
    @overload
    def run(
        self, agent: str, input: Any, *, thread: str | None = None, **options: Unpack[TurnOptions]
    ) -> Result[Any]: ...
    def run(self, agent: Any, input: Any, *, thread: str | None = None, **options: Unpack[TurnOptions]) -> Result[Any]:
        """One turn, starting with this entry agent."""
        return self._wait(lambda: self.runtime.run(agent, input, thread=thread, **options))

    send = _blocking(Runtime.send)
    transfer = _blocking(Runtime.transfer)
    start = _handling(Runtime.start)
    enqueue = _handling(Runtime.enqueue)
    receive = _handling(Runtime.receive)
    attach = _handling(Runtime.attach)
    approve = _handling(Runtime.approve)
    reject = _handling(Runtime.reject)
    resolve = _handling(Runtime.resolve)
    reply = _blocking(Runtime.reply)
    release = _handling(Runtime.release)
    cancel = _blocking(Runtime.cancel)
    recover = _blocking(Runtime.recover)
    import_thread = _blocking(Runtime.import_thread)
    inspect = _blocking(Runtime.inspect)
    timeline = _blocking(Runtime.timeline)
    messages = _blocking(Runtime.messages)
    turns = _blocking(Runtime.turns)
    holders = _blocking(Runtime.holders)
    audit = _blocking(Runtime.audit)
    state = _blocking(Runtime.state)
    state_version = _blocking(Runtime.state_version)
    thread = _blocking(Runtime.thread)
    threads = _blocking(Runtime.threads)
    waits = _blocking(Runtime.waits)
    wait = _blocking(Runtime.wait)
    owner = _blocking(Runtime.owner)
    spent = _blocking(Runtime.spent)
    delete = _blocking(Runtime.delete)
    erase = _blocking(Runtime.erase)
    purge = _blocking(Runtime.purge)

    def _wait[T](self, work: Callable[[], Awaitable[T]]) -> T:
        async def on_the_loop() -> T:
            return await work()

        loop, thread, pid = self._running or self._start()
        if pid != os.getpid():
            raise invalid_config("this SyncRuntime was in use when the process forked; close() it before forking")
        if thread is threading.current_thread():
            raise invalid_config("an async callback cannot block on its own SyncRuntime; await its .runtime instead")
        future = asyncio.run_coroutine_threadsafe(on_the_loop(), loop)
        try:
            return future.result()
        finally:
            future.cancel()

    def _start(self) -> tuple[asyncio.AbstractEventLoop, threading.Thread, int]:
        with self._lock:
            if self._running is None:
                loop = asyncio.new_event_loop()
                thread = threading.Thread(target=_serve, args=(loop,), name="handrail", daemon=True)
                thread.start()
                self._running = (loop, thread, os.getpid())
                # No new thread can start once the interpreter is exiting, so runs cannot be taken to their end.
                atexit.register(self.close, interrupt=True)
            return self._running


def _serve(loop: asyncio.AbstractEventLoop) -> None:
    with asyncio.Runner(loop_factory=lambda: loop) as runner:
        runner.get_loop().run_forever()


class SyncHandle[Output = Any]:
    """A `Handle` for blocking code."""

    def __init__(self, runtime: SyncRuntime, handle: Handle[Output]) -> None:
        self.id = handle.id
        self._runtime = runtime
        self._handle = handle

    def events(self, after: int = 0, *, through_waits: bool = False) -> Iterator[Event]:
        events = self._handle.events(after, through_waits=through_waits)
        while event := self._runtime._wait(lambda: anext(events, None)):
            yield event

    def result(self) -> Result[Output]:
        return self._runtime._wait(self._handle.result)
