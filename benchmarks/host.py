"""A real `handrail serve` on SQLite: support turns a second over HTTP, and the memory that open streams take.

The load comes from this process, on the same machine. Memory and CPU are read from /proc, so it needs Linux.
"""

import asyncio
import os
import re
import sys
import time
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from statistics import quantiles
from tempfile import TemporaryDirectory

import aiohttp

from benchmarks.peers import workload
from benchmarks.peers.ours import support_desk
from benchmarks.report import figure, verdicts
from handrail import Agent, Runtime, tool
from handrail.host import Caller, Tokens
from handrail.host.server import allow_many_connections
from handrail.testing import FunctionModel, call, say

CLIENTS = 100
TURNS = 3000
STREAMS = 2000
IDLE_SECONDS = 4


@tool(effect="write", approval="user")
async def close_account() -> str:
    """Close the account."""
    return "closed"


def build(store):
    model = FunctionModel(lambda request: say("Closed.") if request.step else call("close_account"), record=False)
    return Runtime([support_desk(), Agent("closer", model=model, tools=[close_account])], store=store)


def __getattr__(name):
    if name != "runtime":
        raise AttributeError(name)
    return build(os.environ["BENCH_STORE"])


@asynccontextmanager
async def server():
    """Gives its process id, and a session for each client with that client's own token."""
    with TemporaryDirectory() as folder:
        async with build(f"{folder}/s.db") as runtime:
            callers = (Caller(f"customer-{number}", ["submit", "read", "approve"]) for number in range(CLIENTS))
            tokens = [await Tokens(runtime).create(caller) for caller in callers]
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", "handrail.cli", "serve", "benchmarks.host:runtime", "--port", "0"),
            cwd=Path(__file__).parents[1],
            env=os.environ | {"BENCH_STORE": f"{folder}/s.db"},
            stderr=asyncio.subprocess.PIPE,
        )
        try:
            url = re.search(r"http://[\d.]+:\d+", (await process.stderr.readline()).decode())[0]
            async with AsyncExitStack() as stack:
                headers = ({"Authorization": f"Bearer {token}"} for token in tokens)
                sessions = (aiohttp.ClientSession(url, headers=each, raise_for_status=True) for each in headers)
                yield process.pid, [await stack.enter_async_context(session) for session in sessions]
        finally:
            process.terminate()
            await process.communicate()


async def post(session, path, body):
    async with session.post(path, json=body) as response:
        return await response.json()


async def awaited_turn(session):
    view = await post(session, "/v1/runs?wait=true", {"agent": "triage", "input": "I was charged twice."})
    assert (view["output"], view["path"]) == (workload.FINAL, ["triage", "billing"]), view


async def streamed_turn(session):
    run = (await post(session, "/v1/runs", {"agent": "triage", "input": "I was charged twice."}))["run"]
    async with session.get(f"/v1/runs/{run}/events") as response:
        last = (await response.text()).split("data: ")[-1]
    assert '"run.completed"' in last and workload.FINAL in last, last


async def turns(sessions, turn, count):
    """Turns a second, and the 99th percentile of a turn's time in milliseconds."""
    times = []

    async def client(session):
        for _ in range(count // len(sessions)):
            began = time.perf_counter()
            await turn(session)
            times.append(time.perf_counter() - began)

    began = time.perf_counter()
    await asyncio.gather(*map(client, sessions))
    return len(times) / (time.perf_counter() - began), quantiles(times, n=100)[98] * 1000


def peak_megabytes(pid):
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) * 1024 / 1e6


def cpu_seconds(pid):
    return sum(map(int, Path(f"/proc/{pid}/stat").read_text().split()[13:15])) / os.sysconf("SC_CLK_TCK")


async def streams(pid, sessions):
    """Each stream is on a waiting run of its own, and is then read to that run's end."""

    async def open_some(session):
        opened = []
        for _ in range(STREAMS // len(sessions)):
            view = await post(session, "/v1/runs?wait=true", {"agent": "closer", "input": "Close it."})
            response = await session.get(f"/v1/runs/{view['run']}/events")
            await response.content.readuntil(b'"run.waiting"')
            opened.append((session, view["waiting"][0], response))
        return opened

    async def finish(opened):
        for session, wait, response in opened:
            await post(session, f"/v1/waits/{wait['id']}/approve", {"digest": wait["digest"]})
            assert b'"output":"Closed."' in await response.content.read()

    opened = await asyncio.gather(*map(open_some, sessions))
    await asyncio.sleep(IDLE_SECONDS)  # A new stream looks at the store more often at first.
    before = cpu_seconds(pid)
    await asyncio.sleep(IDLE_SECONDS)
    load = (cpu_seconds(pid) - before) / IDLE_SECONDS
    await asyncio.gather(*map(finish, opened))
    return peak_megabytes(pid), load


async def rows():
    found = []
    async with server() as (_, sessions):
        await turns(sessions, awaited_turn, CLIENTS * 2)
        for what, turn in (("one request each", awaited_turn), ("a request and an event stream each", streamed_turn)):
            rate, slowest = await turns(sessions, turn, TURNS)
            measured = f"{figure(rate)} a second; p99 {figure(slowest)} ms"
            found.append(
                (f"Support turns over HTTP on SQLite, {CLIENTS} clients, {what}", measured, "300", rate >= 300)
            )
    async with server() as (pid, sessions):
        peak, load = await streams(pid, sessions)
    return [
        *found,
        (f"The host's peak memory with {STREAMS:,} open streams", f"{figure(peak)} MB", "under 300 MB", peak < 300),
        (f"Its CPU while those {STREAMS:,} runs wait", f"{load:.0%} of a core", "", None),
    ]


def measure():
    allow_many_connections()
    return asyncio.run(rows())


if __name__ == "__main__":
    print(verdicts(measure()))
