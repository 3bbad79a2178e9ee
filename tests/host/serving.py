"""Hosts on loopback, in this process or in one of their own."""

import asyncio
import json
import os
import re
import socket
import sys
from contextlib import asynccontextmanager, nullcontext
from inspect import isawaitable
from pathlib import Path

import httpx
import uvicorn

from handrail import Principal
from handrail.host import Caller, Tokens, create_app, serving
from tests.host.desk import Desk

ROOT = Path(__file__).parents[2]


async def eventually(check):
    async with asyncio.timeout(60):
        while not (found := await value if isawaitable(value := check()) else value):
            await asyncio.sleep(0.02)
    return found


class _Server(uvicorn.Server):
    def capture_signals(self):
        return nullcontext()


@asynccontextmanager
async def listening(app, lifespan="off"):
    """Serves any ASGI app, and gives its address."""
    server = _Server(uvicorn.Config(app, lifespan=lifespan, log_config=None, ws="none", timeout_graceful_shutdown=1))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        url, task = f"http://127.0.0.1:{listener.getsockname()[1]}", asyncio.create_task(server.serve([listener]))
        await eventually(lambda: server.started)
        try:
            yield url
        finally:
            server.should_exit = True
            await task


class Site:
    """A desk at an address. Every request is made as one of the callers that `user` and `staff` give."""

    def __init__(self, desk, http, host=None):
        self.desk, self.runtime, self.http, self.host = desk, desk.runtime, http, host
        self.url = str(http.base_url)

    async def token(self, can="submit,read,approve", subject="ann", tenant="default", agents=("triage",)):
        return await Tokens(self.runtime).create(Caller(Principal(subject, tenant), can.split(","), agents))

    async def user(self, *can, **who):
        return Visitor(self.http, await self.token(*can, **who))

    async def staff(self):
        return await self.user("operate", subject="lead")


class Visitor:
    def __init__(self, http, token):
        self.http, self.token, self.headers = http, token, {"Authorization": f"Bearer {token}"}

    async def ask(self, method, path, body=None, headers=None, **options):
        return await self.http.request(method, path, json=body, headers=self.headers | (headers or {}), **options)

    async def get(self, path):
        return _ok(await self.ask("GET", path)).json()

    async def post(self, path, body=None, **options):
        return _ok(await self.ask("POST", path, body, **options)).json()

    async def run(self, text, **more):
        return await self.post("/v1/runs?wait=true", {"agent": "triage", "input": text, **more})

    async def approve(self, wait):
        return await self.post(f"/v1/waits/{wait['id']}/approve?wait=true", {"digest": wait["digest"]})

    @asynccontextmanager
    async def stream(self, path, body=None, headers=None):
        method, headers = "POST" if body else "GET", self.headers | (headers or {})
        async with self.http.stream(method, path, json=body, headers=headers) as response:
            assert response.status_code == 200, await response.aread()
            stream = Stream(response)
            try:
                yield stream
            finally:
                await stream.lines.aclose()

    async def events(self, path, body=None, headers=None):
        async with self.stream(path, body, headers) as stream:
            return await stream.until(None)


class Stream:
    def __init__(self, response):
        self.lines, self.ids = response.aiter_lines(), []

    async def until(self, kind):
        """The events up to the first of this type, or to the end."""
        events = []
        async for line in self.lines:
            if line.startswith("id: "):
                self.ids.append(int(line[4:]))
            elif line.startswith("data: {"):
                events.append(json.loads(line[6:]))
                if events[-1]["type"] == kind:
                    return events
        assert kind is None, f"the stream ended without {kind}: {events}"
        return events


def _ok(response):
    assert response.status_code == 200, response.text
    return response


def http_to(url):
    return httpx.AsyncClient(base_url=url, timeout=60, verify=False, trust_env=False)


@asynccontextmanager
async def hosted(folder, store=":memory:", **options):
    desk = Desk(store, folder)
    app = create_app(desk.runtime, console=False, **options)
    async with serving(app), listening(app) as url, http_to(url) as http:
        try:
            yield Site(desk, http, app.state.host)
        finally:
            desk.gate.touch()


@asynccontextmanager
async def command(folder, store, *arguments, **environment):
    """`handrail ...` on the desk, as a process that is killed at the end if it still runs."""
    environment = os.environ | {"DESK_STORE": store, "DESK_FOLDER": str(folder)} | environment
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", "handrail.cli", *arguments),
        cwd=ROOT,
        env=environment,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.PIPE,
    )
    try:
        yield process
    finally:
        if process.returncode is None:
            process.kill()
        await process.communicate()


@asynccontextmanager
async def server_process(folder, store, *options, port=0, **environment):
    arguments = ("serve", "tests.host.desk:runtime", "--port", str(port), *options)
    async with command(folder, store, *arguments, **environment) as process:
        said = ""
        while not (address := re.search(r"Serving \S+ at (http://127\.0\.0\.1:(\d+))", said)):
            said += (line := (await process.stderr.readline()).decode())
            assert line, said
        process.url, process.port = address[1], int(address[2])
        yield process
