"""A desk for workers. Triage hands to billing, which refunds the order that the user names.

A message's first word chooses what happens. Each refund is a line in a ledger, which outlives any process.
"""

import asyncio
import itertools
import os
import sys
import time
from contextlib import asynccontextmanager
from pathlib import Path

from handrail import Agent, Handoff, Runtime, tool
from handrail.testing import FunctionModel, call, handoff_to, say
from handrail.workers import Worker

ROOT = Path(__file__).parents[2]
CALL_MICROS = 10


class Desk:
    def __init__(self, folder, version="1", seconds=0.0):
        self.folder = Path(folder)
        self.version = version
        self.seconds = seconds

    def runtime(self, store, **options):
        @tool(effect="write", approval=lambda ctx, arguments: arguments["order"].startswith("approve"))
        async def refund(order: str) -> str:
            """Refund an order."""
            self.note("refunds", order)
            self.writing(1)
            await self._pause(order, "write")
            self.writing(-1)
            return "refunded"

        model = FunctionModel(self._respond, cost_micros=CALL_MICROS, record=False)
        billing = Agent("billing", model=model, instructions=f"Refund ({self.version}).", tools=[refund])
        claims = Agent("claims", model=model, tools=[refund])
        triage = Agent("triage", model=model, handoffs=[billing, Handoff(claims, new_thread=True)])
        return Runtime([triage], store=store, **options)

    async def _respond(self, request):
        order = next(m.content for m in reversed(request.messages) if m.role == "user").splitlines()[-1]
        self.note("calls", order)
        if request.agent == "triage":
            return handoff_to("claims" if order.startswith("move") else "billing")
        if request.step == 0 or "nothing happened" in request.messages[-1].content:
            return call("refund", order=order)
        await self._pause(order, "think")
        return say(f"Done: {order}")

    async def _pause(self, order, where):
        await asyncio.sleep(self.seconds)
        if order.startswith(where):
            self.note("paused", order)
            await until(lambda: (self.folder / "go").exists())

    def writing(self, change):
        self.note(f"writing-{os.getpid()}", change)

    def is_writing(self, process):
        return sum(map(int, self.lines(f"writing-{process.pid}"))) > 0

    def go_on(self):
        (self.folder / "go").touch()

    def note(self, ledger, line):
        with (self.folder / ledger).open("a") as file:
            file.write(f"{line}\n")

    def lines(self, ledger):
        path = self.folder / ledger
        return path.read_text().splitlines() if path.exists() else []


async def until(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not (found := await result if asyncio.iscoroutine(result := condition()) else result):
        assert time.monotonic() < deadline, "the condition never held"
        await asyncio.sleep(0.02)
    return found


@asynccontextmanager
async def working(runtime, **options):
    """A worker in this process."""
    worker = Worker(runtime, **options)
    task = asyncio.create_task(worker.run())
    try:
        yield worker
    finally:
        worker.stop()
        await task


class Processes:
    """Runs `handrail` commands on this desk, and kills whichever are left at the end."""

    def __init__(self, store, folder, seconds=0.0):
        self._environment = {"DESK_STORE": store, "DESK_FOLDER": str(folder), "DESK_SECONDS": str(seconds)}
        self._folder = Path(folder)
        self._started = []
        self._numbers = itertools.count()

    async def __aenter__(self):
        return self

    async def __aexit__(self, *_):
        for process in self._started:
            if process.returncode is None:
                process.kill()
            await process.wait()

    async def start(self, command, *options, version="1", app=f"{__name__}:runtime"):
        log = self._folder / f"{command}-{next(self._numbers)}.log"
        with log.open("w") as output:
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-m", "handrail.cli", command, app, *map(str, options)),
                cwd=ROOT,
                env=os.environ | self._environment | {"DESK_VERSION": version},
                stdout=output,
                stderr=output,
            )
        process.said = log.read_text
        self._started.append(process)
        return process

    async def worker(self, *options, **more):
        process = await self.start("worker", *options, **more)
        await until(lambda: "is ready" in process.said() or process.returncode is not None)
        assert process.returncode is None, process.said()
        process.owner = process.said().partition("Worker ")[2].split()[0]
        return process


if "DESK_STORE" in os.environ:
    _desk = Desk(os.environ["DESK_FOLDER"], os.environ["DESK_VERSION"], float(os.environ["DESK_SECONDS"]))
    runtime = _desk.runtime(os.environ["DESK_STORE"], pin="call")
