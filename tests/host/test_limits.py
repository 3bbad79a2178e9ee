import asyncio
import json
import socket
from contextlib import AsyncExitStack

import pytest
from fastapi import APIRouter, Request

from handrail import HandrailError
from handrail.host import HostLimits, api, limits
from tests.host.serving import eventually, hosted

JSON = {"Content-Type": "application/json"}


async def test_a_large_body_is_413_whether_or_not_it_states_its_length(site):
    async def chunks():
        for _ in range(17):
            yield b" " * 65_536

    ann = await site.user()
    for content in (b" " * 1_048_577, chunks()):
        refused = await ann.ask("POST", "/v1/runs", headers=JSON, content=content)
        assert (refused.status_code, refused.json()["error"]["code"]) == (413, "LIMIT_EXCEEDED")
    assert (await ann.run("a" * 900_000))["status"] == "completed"


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b'{"agent": "triage", "input": ' + b"[" * 400_000 + b"]" * 400_000 + b"}", "nested more than 64"),
        (b'{"agent": "triage", "input": "\\\\", "x": ' + b'{"a":' * 64 + b"1" + b"}" * 65, "nested more than 64"),
        (b'{"agent": "triage", "input": ', "not valid JSON"),
        (b'{"agent": "triage"}', "input"),
        (b'{"agent": "triage", "input": " "}', "blank"),
        (b'{"agent": "triage", "input": null}', "input"),
        (b'{"agent": "triage", "input": "hi", "principal": "bob"}', "principal"),
        (b'{"agent": "triage", "input": "hi", "thread": "a\\r\\nb"}', "printable"),
        (b'{"agent": "triage", "input": "caf\xe9"}', "UTF-8"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_a_malformed_body_is_422_and_names_the_cause(site, body, cause):
    ann = await site.user()
    refused = await ann.ask("POST", "/v1/runs", headers=JSON, content=body)
    assert (refused.status_code, await ann.get("/v1/threads")) == (422, [])
    assert cause in refused.json()["error"]["message"]


async def test_a_body_with_too_many_values_is_413_but_commas_in_text_are_not_values(site):
    ann = await site.user()
    refused = await ann.ask("POST", "/v1/ai-sdk/triage", {"id": "t", "messages": [{}] * 20_000})
    assert (refused.status_code, "20,000 values" in refused.text) == (413, True)
    assert (await ann.run("a," * 30_000))["status"] == "completed"


async def test_json_is_known_by_what_it_holds_and_not_by_its_label(tmp_path):
    router = APIRouter()

    @router.post("/upload")
    async def upload(request: Request) -> int:
        return len(await request.body())

    async with hosted(tmp_path, routers=[router]) as site:
        table = await site.http.post("/upload", content=b"a,b\n" * 30_000, headers={"Content-Type": "text/csv"})
        form = {"Content-Type": "application/x-www-form-urlencoded"}
        deep = [("\n" + "[" * 65).encode(encoding) for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-32-be")]
        refused = {(await site.http.post("/upload", content=body, headers=form)).status_code for body in deep}
    assert (table.status_code, refused) == (200, {422})


async def test_json_that_is_sent_as_a_form_is_told_so(site):
    form = {"Content-Type": "application/x-www-form-urlencoded"}
    refused = await (await site.user()).ask("POST", "/v1/runs", headers=form, content=b'{"agent": "triage"}')
    assert "Content-Type: application/json" in refused.json()["error"]["message"]


@pytest.mark.parametrize("text", ['"' + "[{" * 500, "nul \0 and \U0001f600", "half \ud83d"], ids=ascii)
@pytest.mark.parametrize("mark", [b"", b"\xef\xbb\xbf"], ids=["plain", "bom"])
async def test_odd_text_is_only_text(site, text, mark):
    content = mark + json.dumps({"agent": "triage", "input": text}).encode()
    answer = await (await site.user()).post("/v1/runs?wait=true", headers=JSON, content=content)
    assert answer["output"] == "triage heard: " + text.replace("\ud83d", "\ufffd")


async def test_a_principal_that_asks_too_fast_is_429_and_others_are_served(tmp_path):
    async with hosted(tmp_path, limits=HostLimits(requests_per_second=0.01, burst=3)) as site:
        visitors = [await site.user() for _ in range(4)] + [await site.user(subject="bob")]
        answers = [await visitor.ask("GET", "/v1/threads") for visitor in visitors]
    assert [answer.status_code for answer in answers] == [200, 200, 200, 429, 200]
    assert int(answers[3].headers["retry-after"]) > 0


async def test_a_stream_past_the_limit_is_429_and_starts_nothing(tmp_path):
    chat = {"id": "t", "messages": [{"id": "m", "role": "user", "parts": [{"type": "text", "text": "hi"}]}]}
    async with hosted(tmp_path, limits=HostLimits(max_streams=3, max_streams_per_principal=2)) as site:
        ann, lead = await site.user(), await site.staff()
        path = f"/v1/runs/{(await ann.run('refund it'))['run']}/events"
        async with AsyncExitStack() as streams:
            for visitor, count in ((ann, 2), (lead, 1)):
                for _ in range(count):
                    await streams.enter_async_context(visitor.stream(path))
                assert (await visitor.ask("GET", path)).status_code == 429
            assert (await ann.ask("POST", "/v1/ai-sdk/triage", chat)).status_code == 429
            assert len(await ann.get("/v1/threads")) == 1
        await eventually(lambda: site.host.meter.open_streams == 0)
        async with ann.stream(path) as stream:
            await stream.until("run.waiting")


async def test_a_reader_that_takes_nothing_holds_up_no_run_and_is_not_buffered_for(site):
    ann, loop = await site.user(), asyncio.get_running_loop()
    run = (await ann.post("/v1/runs", {"agent": "triage", "input": "slowly" + " a" * 100_000}))["run"]
    with socket.socket() as stalled:
        stalled.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        stalled.setblocking(False)
        await loop.sock_connect(stalled, ("127.0.0.1", site.http.base_url.port))
        request = f"GET /v1/runs/{run}/events HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {ann.token}\r\n\r\n"
        await loop.sock_sendall(stalled, request.encode())
        await eventually(lambda: site.host.meter.open_streams)
        site.desk.gate.touch()
        assert (await (await site.runtime.attach(run)).result()).status == "completed"
        # The deltas come to some 14 MB, more than a socket holds. A stream that buffered them would have ended.
        for _ in range(300_000):
            await asyncio.sleep(0)
        assert site.host.meter.open_streams == 1
    await eventually(lambda: site.host.meter.open_streams == 0)


async def test_a_body_that_never_ends_is_408(site, monkeypatch):
    monkeypatch.setattr(limits, "BODY_SECONDS", 0.01)
    reader, writer = await asyncio.open_connection("127.0.0.1", site.http.base_url.port)
    writer.write(b"POST /v1/runs HTTP/1.1\r\nHost: x\r\nContent-Length: 9\r\n\r\n{")
    assert (await reader.read()).startswith(b"HTTP/1.1 408")
    writer.close()


async def test_a_request_waits_only_so_long_for_its_run(site, monkeypatch):
    monkeypatch.setattr(api, "PATIENCE_SECONDS", 0.01)
    view = await (await site.user()).run("slowly")
    site.desk.gate.touch()
    assert (view["status"], (await (await site.runtime.attach(view["run"])).result()).status) == (
        "running",
        "completed",
    )


def test_a_limit_must_be_above_zero():
    with pytest.raises(HandrailError, match="max_streams must be a number above 0"):
        HostLimits(max_streams=0)
