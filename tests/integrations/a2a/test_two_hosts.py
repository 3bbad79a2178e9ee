import asyncio
import os
import re
import subprocess
import sys
from contextlib import contextmanager

import httpx

from handrail import Agent, Runtime
from handrail.host import Caller, Tokens
from handrail.testing import ScriptedModel


def onlooker(path):
    return Runtime([Agent(name, model=ScriptedModel([])) for name in ("front", "triage")], store=path)


async def authorization(path):
    async with onlooker(path) as runtime:
        return "Bearer " + await Tokens(runtime).create(Caller("caller", ["submit", "read"]), expires_in=3600)


@contextmanager
def host(folder, env, name, *options):
    command = [sys.executable, "-m", "handrail.cli", "serve", f"tests.integrations.a2a.two_hosts:{name}", "--port", "0"]
    with subprocess.Popen([*command, *options], cwd=folder, env=env, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield next(found[0] for line in process.stderr if (found := re.search(r"http://[\d.]+:\d+", line)))
        finally:
            process.kill()


async def test_the_receiver_runs_once_though_the_sender_is_killed_midway(tmp_path, pytestconfig):
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(pytestconfig.rootpath), *sys.path])}
    env["BILLING_AUTHORIZATION"] = await authorization(tmp_path / "billing.db")
    customer = {"Authorization": await authorization(tmp_path / "desk.db")}

    with host(tmp_path, env, "billing", "--a2a", "front") as billing_url:
        env["BILLING_URL"] = f"{billing_url}/a2a/front"
        async with httpx.AsyncClient(headers=customer, timeout=150) as http:
            with host(tmp_path, env, "desk") as url:
                accepted = await http.post(f"{url}/v1/runs", json={"agent": "triage", "input": "Refund me."})
                assert accepted.is_success, accepted.text
                run = accepted.json()
                while not (tmp_path / "refunds").exists():
                    await asyncio.sleep(0.01)
            (tmp_path / "sender-was-killed").touch()

            with host(tmp_path, env, "desk") as url:
                await http.get(f"{url}/v1/runs/{run['run']}/events")
                recovered = (await http.get(f"{url}/v1/runs/{run['run']}")).json()
                later = await http.post(
                    f"{url}/v1/threads/{run['thread']}/messages?wait=true", json={"input": "Thanks."}
                )

    assert (recovered["status"], recovered["agent"], recovered["output"]) == ("completed", "billing", "Refunded.")
    assert later.json()["output"] == "You are welcome."
    assert (tmp_path / "refunds").read_text() == "refund\n"
    async with onlooker(tmp_path / "billing.db") as billing, onlooker(tmp_path / "desk.db") as desk:
        [thread] = await billing.threads()
        assert [turn.result.path for turn in await billing.turns(thread.id)] == [["front", "billing"], ["billing"]]
        assert "run.resumed" in [event.type for event in await desk.timeline(run["thread"])]
