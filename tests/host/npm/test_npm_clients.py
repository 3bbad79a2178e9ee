"""The real JavaScript clients, and the React example in a browser, against the host on a socket."""

import asyncio
import json
import os
import re
from contextlib import asynccontextmanager
from subprocess import PIPE

import pytest
from playwright.async_api import expect

from handrail.host import Tokens, create_app
from tests.host.browser import ROOT, chromium_page, npm_project
from tests.host.console.desk import Desk
from tests.host.console.visitor import CUSTOMER
from tests.host.serving import listening

VITE = "node_modules/vite/bin/vite.js"
CASES = [
    ("Please close my account", "approve", "Your account is closed.", ["close"]),
    ("Please close my account", "reject", "Not done: a person rejected this.", []),
    ("I was charged twice", "watch", "I have refunded $49.00 to your card.", ["refund A-1042"]),
]


@pytest.fixture
async def desk():
    desk = Desk()
    async with listening(create_app(desk.runtime), lifespan="on") as desk.url:
        desk.token = await Tokens(desk.runtime).create(CUSTOMER)
        yield desk


@asynccontextmanager
async def node(folder, *arguments, **variables):
    process = await asyncio.create_subprocess_exec(
        "node", *arguments, cwd=npm_project(folder), env=os.environ | variables, stdout=PIPE
    )
    try:
        yield process
    finally:
        if process.returncode is None:
            process.terminate()
        await process.communicate()


async def approve_as_staff(runtime):
    while not (waits := await runtime.waits()):
        await asyncio.sleep(0.02)
    await runtime.approve(waits[0].id, by="lead")


async def converse(desk, script, text, answer):
    async with (
        node("tests/host/npm", script, URL=desk.url, TOKEN=desk.token, TEXT=text, ANSWER=answer) as process,
        asyncio.TaskGroup() as staff,
    ):
        if answer == "watch":
            staff.create_task(approve_as_staff(desk.runtime))
        printed, _ = await process.communicate()
        assert process.returncode == 0
    assert b"for staff only" not in printed
    return json.loads(printed)


@pytest.mark.parametrize(("text", "answer", "reply", "done"), CASES)
async def test_the_ag_ui_client_completes_a_transfer_and_an_approval(desk, text, answer, reply, done):
    seen = await converse(desk, "ag_ui.js", text, answer)
    first, second = seen["first"], seen["second"]
    assert (first["steps"], first["transfers"]) == (["triage", "billing"], ["billing"])
    assert [each["metadata"]["tool"] for each in first["interrupts"]] == [
        "refund" if "twice" in text else "close_account"
    ]
    assert (second["run"], second["interrupts"]) == (first["run"], [])
    said = [each["content"] for each in seen["messages"] if each["role"] != "tool" and each.get("content")]
    assert said == [text, reply, "Thanks", "Billing here: anything else?"]
    assert desk.done == done


@pytest.mark.parametrize(("text", "answer", "reply", "done"), CASES)
async def test_the_ai_sdk_completes_a_transfer_and_an_approval(desk, text, answer, reply, done):
    seen = await converse(desk, "ai_sdk.js", text, answer)
    parts = [part for message in seen["messages"] for part in message["parts"]]
    assert [part["data"]["to_agent"] for part in parts if part["type"] == "data-transfer"] == ["billing"]
    assert (seen["asked"] and seen["asked"]["input"]) == (None if answer == "watch" else {"keep_invoices": True})
    said = [part["text"] for part in parts if part["type"] == "text"]
    assert said == [text, reply, "Thanks", "Billing here: anything else?"]
    assert desk.done == done


async def test_the_react_example_completes_a_transfer_and_both_kinds_of_approval(desk, tmp_path):
    example, built = "examples/react-chat", ("--outDir", str(tmp_path))
    async with node(example, VITE, "build", *built, "--logLevel", "error") as build:
        assert await build.wait() == 0
    serve = (VITE, "preview", *built, "--host", "127.0.0.1", "--port", "0")
    async with node(example, *serve, HANDRAIL_URL=desk.url, NO_COLOR="1") as vite, chromium_page() as page:
        await page.goto(re.search(r"http://\S+", (await vite.stdout.readuntil(b"/\n")).decode())[0])
        await page.get_by_label("Token").fill(desk.token)
        await page.get_by_role("button", name="Start").click()
        log = page.get_by_role("log")

        await page.get_by_label("Message").fill("I was charged twice")
        await page.get_by_role("button", name="Send").click()
        await expect(log).to_contain_text("billing took over")
        await expect(log).to_contain_text("Passed to a member of staff")
        await approve_as_staff(desk.runtime)
        await expect(log).to_contain_text("I have refunded $49.00")

        await page.get_by_label("Message").fill("Now close my account")
        await page.get_by_role("button", name="Send").click()
        await page.get_by_role("button", name="Approve").click()
        await expect(log).to_contain_text("Your account is closed.")
    assert desk.done == ["refund A-1042", "close"]


@pytest.mark.parametrize("folder", ["examples/react-chat", "tests/host/npm"])
def test_a_lock_file_names_no_registry(folder):
    packages = json.loads((ROOT / folder / "package-lock.json").read_text())["packages"]
    assert len(packages) > 1 and not any("resolved" in package for package in packages.values())
