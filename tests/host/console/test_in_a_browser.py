import asyncio

import pytest
from fastapi import FastAPI
from playwright.async_api import expect

from handrail import Agent, Runtime
from handrail.definitions.model import ModelResponse
from handrail.host import Tokens, create_app, serving
from handrail.host.console import sign_in_link
from handrail.testing import FunctionModel
from tests.host.browser import chromium_page
from tests.host.console.visitor import CUSTOMER, STAFF
from tests.host.serving import listening


@pytest.fixture
async def page():
    async with chromium_page() as page:
        yield page


async def sign_in(page, runtime, url, then):
    await page.goto(await sign_in_link(runtime, url, STAFF, customer=CUSTOMER))
    await page.goto(f"{url}/{then}")


async def write(page, text, label="Message"):
    field = page.get_by_label(label, exact=True)
    await field.fill(text)
    await field.press("Enter")
    await expect(field).to_have_value("")


async def test_a_transfer_and_both_kinds_of_approval_under_a_prefix(desk, page):
    app = create_app(desk.runtime)
    outer, asked = FastAPI(lifespan=lambda _: serving(app)), []
    outer.mount("/tools/desk", app)
    page.context.on("request", lambda request: asked.append(request.url))
    async with listening(outer, lifespan="on") as root:
        url = f"{root}/tools/desk"
        await sign_in(page, desk.runtime, url, "chat")
        inbox = await page.context.new_page()
        await inbox.goto(f"{url}/inbox")
        await write(page, "I was charged twice")
        await expect(page.get_by_role("log")).to_contain_text("billing took over")
        await expect(inbox.get_by_role("article")).to_contain_text('"A-1042"')
        assert desk.done == []
        await page.get_by_label("Message", exact=True).fill("A draft")
        await inbox.get_by_role("button", name="Approve").click()
        await expect(page.get_by_role("log")).to_contain_text("I have refunded $49.00")
        await expect(page.get_by_label("Message", exact=True)).to_have_value("A draft")
        await expect(inbox.get_by_text("Nothing is waiting for you")).to_be_visible()

        await write(page, "Now close my account")
        await page.get_by_role("button", name="Approve").click()
        await expect(page.get_by_role("log")).to_contain_text("Your account is closed.")
        assert desk.done == ["refund A-1042", "close"]
        await page.get_by_role("link", name="See it as staff").click()
        await expect(page.locator(".arc.taken")).to_have_text("triage → billing: taken")
    assert all(address.startswith(f"{url}/") for address in asked)


async def test_a_person_replies_and_releases_and_updates_leave_their_draft_alone(desk, url, page):
    runtime = desk.runtime
    await runtime.run("triage", "A human, please", thread="t", principal="bo")
    await page.goto(f"{url}/thread?id=t")
    await page.get_by_label("Paste your token").fill(await Tokens(runtime).create(STAFF))
    await page.keyboard.press("Enter")
    reply = page.get_by_label("Reply", exact=True)
    await reply.fill("Half a")
    await runtime.send("t", "Anyone there?", principal="bo")
    await expect(page.get_by_role("log")).to_contain_text("Anyone there?")
    await page.keyboard.type(" thought")
    await page.keyboard.press("Enter")
    await expect(page.get_by_role("log")).to_contain_text("Half a thought")
    await expect(reply).to_have_value("")
    await page.get_by_role("button", name="Release").click()
    await expect(page.get_by_role("log")).to_contain_text("You said: Anyone there?")
    await expect(page.locator("#path")).to_have_text("triage → support → triage")
    assert await runtime.waits() == []


async def test_answering_one_wait_never_moves_another_under_the_pointer(desk, url, page):
    waits = [(await desk.runtime.run("triage", "twice", principal=who)).waiting[0] for who in ("bo", "cy", "di")]
    await page.set_viewport_size({"width": 1200, "height": 1400})
    await sign_in(page, desk.runtime, url, "inbox")
    cards = [page.locator(f"#{wait.id}") for wait in waits]
    place = await cards[2].bounding_box()
    await desk.runtime.reject(waits[0].id, by="colleague")
    await cards[1].get_by_role("button", name="Approve").dblclick()
    for card in cards[:2]:
        await expect(card.get_by_text("No longer waiting")).to_be_visible()
    assert await cards[2].bounding_box() == place
    assert await desk.runtime.waits() == waits[2:]


async def test_text_streams_and_a_message_that_cannot_be_sent_is_kept(page):
    go_on = asyncio.Event()

    class Slow(FunctionModel):
        async def respond(self, request, stream):
            stream.write("First words")
            await go_on.wait()
            stream.write(", and the rest.")
            return ModelResponse("First words, and the rest.", (), 0)

    runtime = Runtime([Agent("slow", model=Slow(None))], store=":memory:")
    async with listening(create_app(runtime), lifespan="on") as url:
        await sign_in(page, runtime, url, "chat")
        try:
            await write(page, "Hello")
            await expect(page.locator("#draft")).to_contain_text("First words")
        finally:
            go_on.set()
        await expect(page.get_by_role("log")).to_contain_text("First words, and the rest.")
        await expect(page.get_by_text("First words")).to_have_count(1)
        await page.context.set_offline(True)
        await page.get_by_label("Message", exact=True).fill("Keep me")
        await page.keyboard.press("Enter")
        await expect(page.get_by_role("alert")).to_contain_text("could not be reached")
        await expect(page.get_by_role("status")).to_be_visible()
        await page.context.set_offline(False)
        await page.keyboard.press("Enter")
        await expect(page.get_by_role("log")).to_contain_text("Keep me")
        await expect(page.get_by_role("status")).to_be_hidden()


async def test_markup_stays_text_and_no_page_is_wider_than_a_phone(desk, url, page):
    markup = "\"'></textarea></title><img id=planted src=x><script>document.write(1)</script>{{ 7 * 7 }}"
    await desk.runtime.run("triage", f"twice {markup} {'w' * 300}", thread=markup, principal=markup)
    await page.set_viewport_size({"width": 360, "height": 700})
    await sign_in(page, desk.runtime, url, "chat")
    await write(page, f"{markup} {'w' * 300}")
    for name in ("Chat", "Inbox", "Threads", markup, "As billing saw it", "Agents"):
        if name != "Chat":
            await page.get_by_role("link", name=name).last.click()
            await page.wait_for_load_state()
        await expect(page.get_by_role("main")).to_contain_text("Handoffs" if name == "Agents" else markup)
        assert await page.locator("#planted").count() == 0
        assert await page.evaluate("document.documentElement.scrollWidth") <= 360, name


async def test_the_keys_reach_a_thread(desk, url, page):
    for who in ("bo", "cy"):
        await desk.runtime.run("triage", "Hello", principal=who)
    await sign_in(page, desk.runtime, url, "agents")
    await page.keyboard.type("gt")
    await page.wait_for_url(f"{url}/")
    await page.keyboard.type("jj")
    await page.keyboard.press("Enter")
    await expect(page.get_by_role("heading", level=1)).to_have_text("bo")
    await page.wait_for_load_state()
    await page.keyboard.type("?")
    await expect(page.get_by_role("dialog")).to_be_visible()
