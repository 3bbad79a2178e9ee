"""Real hosts and workers, started from the command line."""

import json
import re
import signal
import subprocess
import sys

import httpx
import pytest

from benchmarks.soak_postgres import soak
from handrail.host import Caller
from handrail.host.tokens import Tokens
from tests.postgres import free_port
from tests.workers.desk import Processes, until


@pytest.fixture
async def processes(postgres_url, tmp_path):
    async with Processes(postgres_url, tmp_path) as processes:
        yield processes


async def test_sigterm_lets_the_turn_finish_and_a_second_signal_leaves_it_to_another_worker(desk, front, processes):
    first = await processes.worker()
    handle = await front.enqueue("triage", "think", principal="ann")
    await until(lambda: desk.lines("paused"))
    first.terminate()
    await until(lambda: "Draining" in first.said())
    second = await processes.worker()
    assert (first.returncode, desk.lines("paused")) == (None, ["think"])
    first.terminate()
    assert await first.wait() == -signal.SIGTERM
    await until(lambda: len(desk.lines("paused")) == 2)
    second.terminate()
    await until(lambda: "Draining" in second.said())
    desk.go_on()
    assert await second.wait() == 0
    assert ((await front.inspect(handle.id)).status, desk.lines("refunds")) == ("completed", ["think"])


async def test_a_worker_that_cannot_reach_its_store_says_so_and_ends(tmp_path):
    async with Processes(f"postgresql://ann:hunter2@127.0.0.1:{free_port()}/desk", tmp_path) as processes:
        worker = await processes.start("worker")
        assert await worker.wait() == 1
    assert re.fullmatch(r"Error: cannot use the store postgresql://127.0.0.1:\d+/desk: .*refused.*\n", worker.said())


async def test_one_host_takes_a_turn_and_another_streams_it_and_takes_its_approval(front, processes):
    hosts = [await processes.start("serve", "--enqueue", "--port", 0) for _ in range(2)]
    one, other = [(await until(lambda host=host: re.search(r"http://[\d.:]+\d", host.said())))[0] for host in hosts]
    ann, sam = [
        {"Authorization": f"Bearer {await Tokens(front).create(Caller(name, can))}"}
        for name, can in (("ann", ["submit", "read"]), ("sam", ["operate", "read"]))
    ]
    text, last = "", None
    async with httpx.AsyncClient(timeout=60, trust_env=False) as client:
        assert (await client.get(f"{other}/readyz")).status_code == 200
        started = await client.post(f"{one}/v1/runs", json={"agent": "triage", "input": "approve A1"}, headers=ann)
        run = started.json()["run"]
        async with client.stream("GET", f"{other}/v1/runs/{run}/events", headers=ann) as stream:
            assert (await front.inspect(run)).status == "queued"
            await processes.worker()
            async for line in stream.aiter_lines():
                if line.startswith("data:"):
                    last = json.loads(line[5:])
                    text += last["data"]["text"] if last["type"] == "text.delta" else ""
                    if last["type"] == "run.waiting":
                        [wait] = (await client.get(f"{one}/v1/waits", headers=sam)).json()
                        approve, seen = f"{other}/v1/waits/{wait['id']}/approve", {"digest": wait["digest"]}
                        (await client.post(approve, json=seen, headers=sam)).raise_for_status()
    assert (text, last["data"]["status"]) == ("Done: approve A1", "completed")


def test_a_process_that_never_enqueues_does_not_import_procrastinate(postgres_url, tmp_path):
    program = f"""
import asyncio, logging, sys
from handrail import Agent, Runtime
from handrail.testing import ScriptedModel, say
logging.getLogger("psycopg.pool").disabled = True  # It warns if a loop ends while it is still connecting.
runtime = Runtime([Agent("a", model=ScriptedModel([say("hi")]))], store={postgres_url!r})
for attempt in (runtime.run("a", "hello", principal="ann"), runtime.threads()):
    asyncio.run(attempt)  # Each loop ends with the runtime still open.
print("procrastinate" in sys.modules)"""
    done = subprocess.run([sys.executable, "-W", "error", "-c", program], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("False\n", "")


async def test_a_short_soak_repeats_no_write_loses_no_turn_and_overspends_nothing(needs_program):
    needs_program("initdb")
    figures = await soak(250)
    assert figures["turns answered"] + figures["turns over budget"] == 250
