import socket
import subprocess
import sys

import httpx
import pytest
from fastapi import FastAPI

from handrail import HandrailError
from handrail.client import Client
from handrail.host import HostLimits
from tests.host.serving import hosted, listening


async def test_it_observes_and_approves_one_run_through_a_transfer(site):
    async with Client(site.url, await site.token() + "\n") as client:
        run = await client.start("triage", "close it\u2028now\x85", thread="a/b c")
        before = [event async for event in run.events()]
        (wait,) = (await run.result()).waiting
        assert (wait.agent, wait.arguments, [wait]) == ("billing", {"order": "A-1"}, await client.waits())
        assert (await client.approve(wait)).id == run.id
        after = [event async for event in run.events(before[-1].seq)]
        result = await run.result()
        assert result.output == after[-1].data["output"] == "billing heard: close it\u2028now\x85"
        assert [event async for event in run.events(after[-1].seq)] == []
        assert (await (await client.send("a/b c", "thanks", key="clé 1")).result()).agent == "billing"
        assert await client.threads() == [await client.thread("a/b c")]
        assert len(await client.messages("a/b c")) == 4
        assert "agent:billing" in [tool.grant for tool in await client.tools()]


async def test_staff_answer_every_kind_of_wait(site):
    runs = [await site.runtime.run("triage", text, principal="ann") for text in ("refund", "wire", "human", "close")]
    async with Client(site.url, await site.token("operate", subject="lead")) as client:
        refund, wire, person, close = await client.waits()
        await client.reject(refund, "no")
        await client.resolve(wire, done=False)
        await client.reply(person, "Here.")
        await client.release(person, "faq")
        await client.cancel(close.run)
        statuses = [(await client.attach(each.run).result()).status for each in runs]
    assert statuses == ["completed", "completed", "waiting", "cancelled"]


async def test_a_request_whose_answer_was_lost_is_sent_again_and_runs_once(site):
    lost = []

    async def lose_the_first(response):
        if not lost:
            lost.append(await response.aread())
            raise httpx.ReadError("reset")

    async with Client(site.url, await site.token(), event_hooks={"response": [lose_the_first]}) as client:
        run = await client.start("triage", "hi")
        await run.result()
    assert (run.id.encode() in lost[0], len(site.desk.model.requests)) == (True, 1)


async def test_a_key_is_the_same_key_however_it_is_sent(site):
    ann, key = await site.user(), "order:17 of ann@example.com"
    first = await ann.post("/v1/runs", {"agent": "triage", "input": "hi"}, headers={"Idempotency-Key": key})
    async with Client(site.url, ann.token) as client:
        assert (await client.start("triage", "hi", key=key)).id == first["run"]
        assert (await client.start("triage", "hi", key=f"{key} ")).id != first["run"]


async def test_it_waits_out_a_rate_limit(tmp_path):
    limits = HostLimits(requests_per_second=2, burst=1)
    async with hosted(tmp_path, limits=limits) as site, Client(site.url, await site.token()) as client:
        assert [await client.threads(), await client.threads()] == [[], []]


async def test_errors_say_what_is_wrong_and_hold_no_token(site):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        async with listening(FastAPI()) as stranger:
            for url, token, code in (
                (site.url, await site.token(), "NOT_FOUND"),
                (site.url, "hr_wrong", "PERMISSION_DENIED"),
                (stranger, "hr_wrong", "INVALID_CONFIG"),
                (f"http://127.0.0.1:{unused.getsockname()[1]}", "hr_wrong", "TIMEOUT"),
            ):
                async with Client(url, token, retries=1) as client:
                    with pytest.raises(HandrailError) as raised:
                        await client.inspect("run_0")
                assert (raised.value.code, token in str(raised.value)) == (code, False)


def test_it_loads_nothing_of_the_hosts_extra():
    check = "import sys, handrail.client; assert not {'fastapi', 'starlette', 'uvicorn'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", check], check=True)


@pytest.mark.parametrize("ending", ["messages", "timeline", "audit"])
async def test_a_threads_id_may_end_like_a_route(site, ending):
    async with Client(site.url, await site.token()) as client:
        for thread in ("order", f"order/{ending}"):
            await (await client.start("triage", thread, thread=thread)).result()
        assert (await client.thread(f"order/{ending}")).id == f"order/{ending}"
        assert (await client.messages(f"order/{ending}"))[0].content == f"order/{ending}"
