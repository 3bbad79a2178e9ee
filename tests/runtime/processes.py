"""Real processes that run the desk. Each prints what happens in it, a line at a time."""

import asyncio
import os
import resource
import signal
import sys
from contextlib import asynccontextmanager
from pathlib import Path

from handrail import Budget, HandrailError
from tests.runtime.desk import Desk


class Process:
    def __init__(self, process):
        self._process = process

    async def line(self):
        return (await self._process.stdout.readline()).decode().strip()

    def go_on(self):
        self._process.stdin.write(b"\n")

    def signal(self, number):
        self._process.send_signal(number)

    async def kill(self):
        self._process.kill()
        await self._process.wait()

    async def rest(self):
        """The lines that it prints before it exits."""
        lines = (await self._process.stdout.read()).decode().splitlines()
        await self._process.wait()
        return lines


@asynccontextmanager
async def process(scenario, *arguments):
    """Runs one of this file's scenarios, with a hash seed of its own."""
    started = await asyncio.create_subprocess_exec(
        *(sys.executable, "-u", "-m", __name__, scenario.__name__, *map(str, arguments)),
        cwd=Path(__file__).parents[2],
        env=os.environ | {"PYTHONHASHSEED": "random"},
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
    )
    try:
        yield Process(started)
    finally:
        if started.returncode is None:
            started.kill()
        await started.communicate(b"")


async def _told_to_go_on():
    loop, told = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(0, told.set)
    await told.wait()
    loop.remove_reader(0)
    os.read(0, 1)


async def pause_in(store, where):
    """Prints the run's id once it is inside a tool or a model, and stays there until told to go on."""
    desk, inside = Desk(), asyncio.Event()

    async def pause():
        del desk.on[where]
        inside.set()
        await _told_to_go_on()
        print("went on")

    desk.on[where] = pause
    async with desk.runtime(store) as runtime:
        handle = await desk.start(runtime, key="first")
        await inside.wait()
        print(handle.id)
        try:
            print((await handle.result()).status)
        except asyncio.CancelledError:
            # Printed once the drain has begun, so that a second signal cannot arrive before it.
            asyncio.get_running_loop().call_soon(print, "draining")
            raise


async def queue_a_note(store):
    async with Desk().runtime(store) as runtime:
        print((await runtime.start(None, "Note this.", thread="t", principal="ann")).id)


async def answer(store, wait, verb):
    desk = Desk(approval=True)
    desk.on["refund"] = lambda: print("refunded")
    async with desk.runtime(store) as runtime:
        await runtime.waits()
        print("ready")
        await _told_to_go_on()
        print((await getattr(runtime, verb)(wait, by=verb)).output)


async def spend(store, limit):
    desk, budget = Desk(), Budget("team", max_cost_micros=int(limit))
    async with desk.runtime(store) as runtime:
        await runtime.waits()
        print("ready")
        await _told_to_go_on()
        results = await asyncio.gather(*(desk.ask(runtime, thread=None, budget=budget) for _ in range(10)))
    print(sum(len(model.requests) * model.cost_micros for model in desk.models))
    print(*{result.error.code for result in results if result.error})


async def fill_the_disk(store, where):
    """No file can grow from `where` on, until the turn has failed. Then the turn is sent again."""
    desk, unlimited = Desk(), resource.getrlimit(resource.RLIMIT_FSIZE)
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    desk.on[where] = lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (1, unlimited[1]))
    async with desk.runtime(store) as runtime:
        try:
            await desk.ask(runtime, key="first")
        except HandrailError as error:
            print(error.code, len(desk.refunds))
        resource.setrlimit(resource.RLIMIT_FSIZE, unlimited)
        desk.on.clear()
        print((await desk.ask(runtime, key="first")).status, len(desk.refunds))


async def ask_without_privilege(store):
    desk = Desk()
    async with desk.runtime(store) as runtime:
        if os.geteuid() == 0:
            os.seteuid(65534)
        try:
            await desk.ask(runtime)
        except HandrailError as error:
            print(error)
        print(desk.model_calls)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background jobs inherit it ignored.
    try:
        asyncio.run(globals()[sys.argv[1]](*sys.argv[2:]))
    except KeyboardInterrupt:
        print("interrupted")
