"""`handrail serve` and `handrail token`, as real processes."""

import asyncio
import json
import signal
from contextlib import closing, suppress

import httpx
import pytest
from typer.testing import CliRunner

from handrail.cli import app
from handrail.client import Client
from tests.host import desk as desk_module
from tests.host.desk import SECRET, Desk
from tests.host.serving import Site, Visitor, command, eventually, http_to, server_process

RUNTIME = "tests.host.desk:runtime"


@pytest.fixture
def handrail(tmp_path, monkeypatch):
    monkeypatch.setitem(vars(desk_module), "runtime", Desk(str(tmp_path / "desk.db"), tmp_path).runtime)
    return lambda *arguments: CliRunner().invoke(app, arguments)


async def test_a_killed_server_loses_nothing_and_the_write_runs_once(durable_store, tmp_path):
    desk = Desk(durable_store, tmp_path)
    create = ("token", "create", RUNTIME, "--principal", "ann", "--agents", "triage", "--can", "submit,read")
    async with command(tmp_path, durable_store, *create) as process:
        (token,) = (await process.stdout.read()).decode().splitlines()
    async with desk.runtime:
        async with server_process(tmp_path, durable_store) as server, http_to(server.url) as http:
            ann = Visitor(http, token)
            run = (await ann.post("/v1/runs", {"agent": "triage", "input": "refund it"}))["run"]
            busy = (await ann.post("/v1/runs", {"agent": "triage", "input": "slowly"}))["run"]
            async with ann.stream(f"/v1/runs/{run}/events") as first:
                events = await first.until("run.waiting")
                server.kill()
                with pytest.raises(httpx.TransportError):
                    await first.until(None)
        desk.gate.touch()
        async with server_process(tmp_path, durable_store) as server, http_to(server.url) as http:
            ann, lead = Visitor(http, token), await Site(desk, http).staff()
            async with ann.stream(f"/v1/runs/{run}/events", headers={"Last-Event-ID": str(first.ids[-1])}) as second:
                (wait,) = (await ann.get(f"/v1/runs/{run}"))["waiting"]
                await asyncio.gather(lead.approve(wait), lead.approve(wait))
                events += await second.until(None)
            assert first.ids + second.ids == list(range(1, events[-1]["seq"] + 1))
            assert [e for e in events if e["type"] != "text.delta"] == await ann.events(f"/v1/runs/{run}/events")
            assert (await ann.events(f"/v1/runs/{busy}/events"))[-1]["data"]["status"] == "completed"
    assert events[-1]["data"]["output"] == "billing heard: refund it"
    assert desk.writes == [f"refund {SECRET}"]


async def test_sigterm_ends_streams_and_drains_runs_and_a_client_goes_on_with_the_next_server(tmp_path):
    store = str(tmp_path / "desk.db")
    desk, seen = Desk(store, tmp_path), []

    async def watch(run):
        async for event in run.events():
            seen.append(event)

    async with desk.runtime, server_process(tmp_path, store) as server, http_to(server.url) as http:
        token = await Site(desk, http).token()
        async with Client(server.url, token, retries=60) as client:
            run = await client.start("triage", "slowly")
            watching = asyncio.create_task(watch(run))
            await eventually(lambda: len(seen) == 2)
            server.send_signal(signal.SIGTERM)
            with suppress(httpx.TransportError):
                while True:
                    await http.get("/healthz")
            desk.gate.touch()
            assert await server.wait() == 0
            assert (await desk.runtime.inspect(run.id)).usage.model_calls == 1
            assert (await desk.runtime.inspect(run.id)).status == "completed"
            async with server_process(tmp_path, store, port=server.port):
                await watching
    assert [event.seq for event in seen if event.type != "text.delta"] == [1, 2, 3, 4]


async def test_a_server_takes_large_headers_and_bodies_but_hangs_up_on_a_header_that_never_ends(tmp_path):
    async with server_process(tmp_path, ":memory:") as server, http_to(server.url) as http:
        for _ in range(2):
            answer = await http.post("/v1/tools", headers={"Cookie": "a" * 60_000}, content=b" " * 1_000_000)
            assert answer.status_code == 405
        _, writer = await asyncio.open_connection("127.0.0.1", server.port)
        writer.write(b"GET /healthz HTTP/1.1\r\nCookie: ")
        with closing(writer), pytest.raises(ConnectionError):
            for _ in range(50):
                writer.write(b"a" * 2**20)
                await writer.drain()


async def test_a_host_that_enqueues_leaves_the_turn_to_a_worker(postgres_url, tmp_path):
    desk = Desk(postgres_url, tmp_path)
    async with desk.runtime, server_process(tmp_path, postgres_url, "--enqueue") as server, http_to(server.url) as http:
        ann = await Site(desk, http).user()
        assert (await http.get("/readyz")).status_code == 200
        run = (await ann.post("/v1/runs", {"agent": "triage", "input": "close it"}))["run"]
        async with ann.stream(f"/v1/runs/{run}/events") as stream:
            assert (await ann.get(f"/v1/runs/{run}"))["status"] == "queued"
            async with command(tmp_path, postgres_url, "worker", RUNTIME):
                (wait,) = (await stream.until("run.waiting"))[-1]["data"]["waiting"]
                assert (await ann.approve(wait))["status"] == "completed"
                await stream.until("run.completed")
    assert desk.writes == ["close A-1"]


def test_tokens_are_listed_and_revoked_and_never_stored_or_shown_again(handrail, tmp_path):
    created = handrail("token", "create", RUNTIME, "--principal", "ann", "--can", "submit, read", "--expires-in", "2h")
    token = created.stdout.removesuffix("\n")
    (listed,) = json.loads(handrail("token", "list", RUNTIME, "--json").stdout)
    assert (listed["can"], listed["agents"]) == (["read", "submit"], ["triage", "faq"])
    assert listed["expires_at"] - listed["created_at"] == pytest.approx(7200)
    table = handrail("token", "list", RUNTIME).stdout
    assert listed["id"] in table
    assert token[3:].encode() not in table.encode()
    assert token[3:].encode() not in (tmp_path / "desk.db").read_bytes()
    assert handrail("token", "revoke", RUNTIME, listed["id"]).exit_code == 0
    again = handrail("token", "revoke", RUNTIME, token)
    assert (again.exit_code, token in again.output) == (1, False)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("token", "create", RUNTIME, "--principal", "ann", "--can", "raed"), 'did you mean "read"'),
        (("token", "create", RUNTIME, "--principal", "ann", "--agents", "billing"), "not an entry agent"),
        (("token", "create", RUNTIME, "--principal", "ann", "--expires-in", "soon"), "such as 90s"),
        (("token", "create", RUNTIME, "--principal", "ann", "--expires-in", "0"), "above 0"),
        (("serve", RUNTIME, "--host", ""), "the address to listen on"),
        (("serve", RUNTIME, "--enqueue"), "postgresql://"),
        (("serve", RUNTIME, "--channel", "tests.host.desk:nothing"), 'has no "nothing"'),
        (("serve", RUNTIME, "--channel", RUNTIME), "channels"),
    ],
)
def test_a_mistaken_command_says_what_is_wrong(handrail, arguments, cause):
    result = handrail(*arguments)
    assert (result.exit_code, result.stdout) == (1, "")
    assert cause in result.stderr
