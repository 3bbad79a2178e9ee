"""Every interface on every large job, at its size and at a tenth of it, to find what grows faster than the job.

The store is SQLite, but for the worker's. The host, the worker and the commands run in this process, so a figure
holds both sides' work and no start-up. Run as a program, it prints every figure; words choose among the jobs.
"""

import asyncio
import gc
import logging
import sys
import tempfile
import time
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from inspect import isawaitable
from statistics import median

import httpx
import uvicorn
from typer.testing import CliRunner

from benchmarks.peers.workload import new_id
from benchmarks.report import figure, spread, verdicts
from benchmarks.wide_jobs import JOBS, LIMITS
from handrail import Runtime, SyncRuntime
from handrail.cli import app
from handrail.client import Client
from handrail.host import Caller, HostLimits, Tokens, create_app
from handrail.host.console import sign_in_link
from handrail.stores.postgres_link import BEAT_SECONDS
from handrail.testing import call
from tests.postgres import Cluster, fresh_schema
from tests.workers.desk import until, working

ROUNDS = 3
# Ten times the job, with room for noise and for the processor's caches.
MOST_GROWTH = 15
USER = "ada"

clock = time.perf_counter
runtime = None  # What the commands load.


class Desk:
    """One job behind every interface. A step does the work and checks it; some first need a run that has stopped."""

    def __init__(self, job, folder):
        self.job, self.path = job, f"{folder}/{new_id()}.db"
        self.runtime, self.commanded = self.build(), self.build()
        self.kept = new_id()

    def build(self, kind=Runtime, store=None):
        return kind([self.job.entry], store=store or self.path, limits=LIMITS)

    @asynccontextmanager
    async def open(self, postgres):
        async with AsyncExitStack() as stack:
            await stack.enter_async_context(self.runtime)
            for _ in range(self.job.earlier_turns + 1):
                self.answered((await self.runtime.run("a0", "Go.", thread=self.kept, principal=USER)).output)
            self.blocking = stack.enter_context(self.build(SyncRuntime))
            url = await stack.enter_async_context(hosted(self.runtime))
            token = await Tokens(self.runtime).create(customer := Caller(USER, ["submit", "read"]))
            self.client = await stack.enter_async_context(Client(url, token))
            self.http, self.browser = (
                await stack.enter_async_context(httpx.AsyncClient(base_url=url, verify=False, timeout=60)),
                await stack.enter_async_context(httpx.AsyncClient(base_url=url, verify=False, timeout=60)),
            )
            self.http.headers["Authorization"] = f"Bearer {token}"
            await self.browser.get(await sign_in_link(self.runtime, url, customer=customer))
            self.postgres = stack.enter_context(fresh_schema(postgres))
            yield self

    @property
    def thread(self):
        return self.kept if self.job.earlier_turns else new_id()

    def answered(self, text):
        assert text == self.job.answer, text[:200]

    def streamed(self, events):
        self.answered(events[-1].data["output"])
        # Text that guards have held reaches another process only as the output.
        if not self.job.entry.output_guards:
            self.answered("".join(event.data["text"] for event in events if event.type == "text.delta"))

    async def first_turn(self):
        async with self.build() as fresh:
            await self.turn(fresh)

    async def turn(self, on=None):
        self.answered((await (on or self.runtime).run("a0", "Go.", thread=self.thread, principal=USER)).output)

    async def stream(self, start):
        """The answer waits for its reader, who would otherwise come too late for the deltas."""
        self.job.hold, events = asyncio.Event(), []
        async for event in (await start("a0", "Go.", thread=self.thread)).events():
            self.job.hold.set()
            events.append(event)
        self.job.hold = None
        self.streamed(events)

    def blocking_turn(self):
        self.answered(self.blocking.run("a0", "Go.", thread=self.thread, principal=USER).output)

    def blocking_stream(self):
        self.streamed(list(self.blocking.start("a0", "Go.", thread=self.thread, principal=USER).events()))

    async def client_turn(self):
        self.answered((await (await self.client.start("a0", "Go.", thread=self.thread)).result()).output)

    async def post(self):
        body = {"agent": "a0", "input": "Go.", "thread": self.thread}
        self.answered((await self.http.post("/v1/runs?wait=true", json=body)).json()["output"])

    async def chat_protocol(self, name, ending):
        message = {"id": new_id(), "role": "user", "content": "Go.", "parts": [{"type": "text", "text": "Go."}]}
        body = {"id": self.thread, "threadId": self.thread, "runId": new_id(), "messages": [message]}
        response = await self.http.post(f"/v1/{name}/a0", json=body)
        assert ending in response.text and self.job.answer[:4] in response.text, response.text[-500:]

    async def get(self, client, path, shows):
        response = await client.get(path)
        assert response.status_code == 200 and shows in response.text, (path, response.text[:500])

    def command(self, name, *arguments, shows, input=None):
        global runtime
        runtime = self.commanded
        result = CliRunner().invoke(app, [name, f"{__name__}:runtime", *arguments], input=input)
        assert result.exit_code == 0 and shows in result.output, (name, result.output[-500:], result.exception)
        return result.stdout

    async def stop_at(self, tool):
        self.job.detour = call(tool)
        [self.wait] = (await self.runtime.run("a0", "Go.", thread=self.thread, principal=USER)).waiting
        self.job.detour = None

    async def die(self):
        self.job.hold, self.job.is_held, doomed = asyncio.Event(), False, self.build()
        await doomed.start("a0", "Go.", thread=self.thread, principal=USER)
        await until(lambda: self.job.is_held)
        await doomed.close(interrupt=True)
        self.job.hold = None

    def steps(self):
        """By name, the step and what must come before it."""
        kept, said, by, command = self.kept, self.job.answer[:4], ("--by", "staff"), self.command
        page, asking = partial(self.get, self.browser), partial(self.stop_at, "confirm")
        exported = command("export", kept, shows=said)
        plain = {
            "Runtime: building one, and its first turn": self.first_turn,
            "Runtime: run": self.turn,
            "Runtime: streamed": partial(self.stream, partial(self.runtime.start, principal=USER)),
            "SyncRuntime: run": self.blocking_turn,
            "SyncRuntime: streamed": self.blocking_stream,
            "HTTP: one request": self.post,
            "HTTP: AG-UI": partial(self.chat_protocol, "ag-ui", "RUN_FINISHED"),
            "HTTP: AI SDK": partial(self.chat_protocol, "ai-sdk", '"finish"'),
            "HTTP: messages": partial(self.get, self.http, f"/v1/threads/{kept}/messages", said),
            "Client: result": self.client_turn,
            "Client: streamed": partial(self.stream, self.client.start),
            "Console: threads": partial(page, "./", USER),
            "Console: timeline": partial(page, f"thread?id={kept}", said),
            "Console: an agent's view": partial(page, f"seen?id={kept}&by=a0", "a0"),
            "Console: chat": partial(page, f"chat?id={kept}", said),
            "Console: agents": partial(page, "agents", "a0"),
            "Commands: chat": lambda: command(
                "chat", "--thread", self.thread, "--principal", USER, input="Go.\n", shows=said
            ),
            "Commands: threads": partial(command, "threads", shows=USER),
            "Commands: show": partial(command, "show", kept, shows=said),
            "Commands: export": partial(command, "export", kept, shows=said),
            "Commands: import": partial(command, "import", "-", "--holder", "a0", input=exported, shows="thread_"),
            "Commands: audit": partial(command, "audit", shows="confirm"),
            "Commands: graph": partial(command, "graph", shows="a0"),
        }
        return {name: (step, None) for name, step in plain.items()} | {
            "Commands: approve": (lambda: command("approve", self.wait.id, "-y", *by, shows=said), asking),
            "Commands: reject": (lambda: command("reject", self.wait.id, *by, shows=said), asking),
            "Commands: cancel": (lambda: command("cancel", self.wait.run, shows="ancelled"), asking),
            "Commands: resolve": (
                lambda: command("resolve", self.wait.id, "--done", *by, shows=said),
                partial(self.stop_at, "break_down"),
            ),
            "Commands: recover": (partial(command, "recover", "--json", shows=said), self.die),
        }

    def steps_with_a_wait(self):
        return {
            "Commands: waits": (partial(self.command, "waits", shows="confirm"), None),
            "Console: inbox": (partial(self.get, self.browser, "inbox", "confirm"), None),
        }

    @asynccontextmanager
    async def worker(self):
        async with self.build(store=self.postgres) as front:
            for _ in range(self.job.earlier_turns):
                await self.turn(front)
            async with working(self.build(store=self.postgres)):
                yield {"Worker: streamed": (partial(self.stream, partial(front.enqueue, principal=USER)), None)}


@asynccontextmanager
async def hosted(runtime):
    host = create_app(runtime, limits=HostLimits(burst=100_000))
    server = uvicorn.Server(uvicorn.Config(host, port=0, lifespan="off", log_config=None, access_log=False))
    task = asyncio.create_task(server.serve())
    await until(lambda: server.started)
    yield f"http://127.0.0.1:{server.servers[0].sockets[0].getsockname()[1]}"
    server.should_exit = True
    await task


def milliseconds(run, step, before):
    if before:
        run(before())
    began = clock()
    if isawaitable(outcome := step()):
        run(outcome)
    return 1e3 * (clock() - began)


def interleaved(run, sides):
    """By step, the times of each side. The first round only warms up."""
    found = {}
    for name in sides[0]:
        rounds = [[milliseconds(run, *side[name]) for side in sides] for _ in range(ROUNDS + 1)]
        found[name] = list(zip(*rounds[1:], strict=True))
    return found


def time_job(make, size, folder, postgres):
    # The commands start event loops of their own, so the loop runs only while an async step does.
    with asyncio.Runner() as runner:
        run, stack = runner.get_loop().run_until_complete, AsyncExitStack()
        try:
            desks = [run(stack.enter_async_context(Desk(make(n), folder).open(postgres))) for n in (size // 10, size)]
            gc.collect()
            found = interleaved(run, [desk.steps() for desk in desks])
            for desk in desks:
                run(desk.stop_at("confirm"))
            found |= interleaved(run, [desk.steps_with_a_wait() for desk in desks])
            workers = [run(stack.enter_async_context(desk.worker())) for desk in desks]
            run(asyncio.sleep(BEAT_SECONDS + 0.5))  # Until its first heartbeat, a worker only polls for jobs.
            return found | interleaved(run, workers)
        finally:
            run(stack.aclose())


def figures(jobs):
    """For each job and step, the times at a tenth of the size and at the whole."""
    log = logging.getLogger("handrail")
    log.addFilter(expected := lambda record: "break_down" not in record.getMessage())
    try:
        with Cluster(durable=True) as cluster, tempfile.TemporaryDirectory() as folder:
            timed = {job: time_job(*JOBS[job], folder, cluster.url) for job in jobs}
    finally:
        log.removeFilter(expected)
    return {(job, step): times for job, steps in timed.items() for step, times in steps.items()}


def growth(times):
    return median(times[1]) / median(times[0])


def row(what, times):
    measured = f"{spread(times[1])} ms; {figure(median(times[0]))} ms at a tenth: {growth(times):.1f}x"
    return what, measured, f"at most {MOST_GROWTH}x", growth(times) <= MOST_GROWTH


def summary(found):
    """A turn of each job, and for each interface the step and job that grow the most."""
    rows = [row(f"A turn with {job}", times) for (job, step), times in found.items() if step == "Runtime: run"]
    for interface in dict.fromkeys(step.partition(":")[0] for _, step in found):
        own = [key for key in found if key[1].startswith(f"{interface}:")]
        job, step = max(own, key=lambda key: growth(found[key]))
        rows.append(row(f"{step}, with {job} (the steepest of {len(own)})", found[job, step]))
    return rows


def measure():
    return summary(figures(JOBS))


if __name__ == "__main__":
    everything = figures([job for job in JOBS if all(word in job for word in sys.argv[1:])])
    print(verdicts([row(f"{step}, with {job}", times) for (job, step), times in everything.items()]))
    print(f"\n{verdicts(summary(everything))}")
