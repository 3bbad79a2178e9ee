import asyncio
import time

import pytest
from fastapi import FastAPI

from handrail import HandrailError, Principal
from handrail.host import Caller, HostLimits, Tokens, create_app, sse
from handrail.host.console import sign_in_link
from tests.host.console.desk import Desk
from tests.host.console.visitor import CUSTOMER, STAFF, Visitor, words
from tests.host.desk import Desk as SlowDesk
from tests.host.serving import eventually


@pytest.fixture
def app(desk):
    return create_app(desk.runtime)


async def is_signed_in(visitor):
    return (await visitor.get("inbox")).url.path.endswith("/inbox")


async def test_a_link_signs_in_only_one_of_the_browsers_that_open_it(store):
    async with Desk(store).runtime as runtime:
        address = await sign_in_link(runtime, "http://console.test/")
        visitors = [Visitor(create_app(runtime)) for _ in range(4)]
        pages = await asyncio.gather(*(visitor.get(address) for visitor in visitors))
        assert sorted([await is_signed_in(visitor) for visitor in visitors]) == [False, False, False, True]
        assert sum("used already" in page.text for page in pages) == 3


async def test_links_and_sessions_expire(desk, app, monkeypatch):
    visitor = await Visitor(app).by_link(desk.runtime)
    address, now = await sign_in_link(desk.runtime, "http://console.test"), time.time()
    monkeypatch.setattr(time, "time", lambda: now + 601)
    assert (await Visitor(app).get(address)).status_code == 401
    assert await is_signed_in(visitor)
    monkeypatch.setattr(time, "time", lambda: now + 12 * 3600 + 1)
    assert not await is_signed_in(visitor)
    with pytest.raises(HandrailError, match="at most"):
        await sign_in_link(desk.runtime, "http://console.test", expires_in=float("inf"))


async def test_a_token_signs_in_until_it_is_revoked_and_leads_to_the_page_asked_for(desk, app):
    visitor, token = Visitor(app), await Tokens(desk.runtime).create(STAFF)
    door = await visitor.get("agents")
    assert (door.url.path, door.url.params["next"]) == ("/sign-in", "agents")
    wrong = await visitor.submit("sign-in", token=token[:-1])
    assert wrong.status_code == 401 and token[:-1] not in wrong.text
    assert (await visitor.submit("sign-in", token=f" {token}\n", next="agents")).url.path == "/agents"
    await Tokens(desk.runtime).revoke(token)
    assert not await is_signed_in(visitor)


@pytest.mark.parametrize("ending", ["revoke", "sign out"])
async def test_live_text_ends_with_the_session(tmp_path, monkeypatch, ending):
    monkeypatch.setattr(sse, "HEARTBEAT_SECONDS", 0.02)
    desk = SlowDesk(":memory:", tmp_path)
    app, token = create_app(desk.runtime), await Tokens(desk.runtime).create(STAFF)
    visitor, run = Visitor(app), await desk.runtime.start("triage", "slowly", principal="ann")
    await visitor.submit("sign-in", token=token)
    text = asyncio.create_task(visitor.get("text", params={"run": run.id}))
    await eventually(lambda: app.state.host.meter.open_streams)
    await (Tokens(desk.runtime).revoke(token) if ending == "revoke" else visitor.submit("sign-out"))
    assert (await text).status_code == 200
    desk.gate.touch()
    await run.result()


async def test_neither_the_cookie_nor_the_store_holds_a_secret_that_would_serve_again(tmp_path):
    async with Desk(tmp_path / "desk.db").runtime as runtime:
        visitor, token = Visitor(create_app(runtime), "https://console.test"), await Tokens(runtime).create(STAFF)
        await visitor.get("sign-in")
        before = visitor.cookies["handrail_console"]
        setting = (await visitor.submit("sign-in", token=token)).history[0].headers["set-cookie"]
        cookie, code = visitor.cookies["handrail_console"], (await sign_in_link(runtime, "")).partition("=")[2]
        assert cookie not in (before, token)
        assert {"HttpOnly", "Secure", "SameSite=lax"} <= set(setting.split("; "))
        stored = b"".join(file.read_bytes() for file in tmp_path.glob("desk.db*") if file.is_file())
        assert b"console-session" in stored
        assert not any(secret.encode() in stored for secret in (token, cookie, code))
        await visitor.submit("sign-out")
        visitor.cookies = {"handrail_console": cookie}
        assert not await is_signed_in(visitor)


@pytest.mark.parametrize("target", ["//other.test", "https://other.test", "/\\other.test", "javascript:1", "a\r\nb: c"])
async def test_signing_in_leads_nowhere_but_the_console(desk, app, target):
    page = await Visitor(app).submit("sign-in", token=await Tokens(desk.runtime).create(STAFF), next=target)
    assert page.history[0].headers["location"] == "./"


async def test_an_applications_own_authentication_takes_the_place_of_tokens(desk):
    app = create_app(desk.runtime, authenticate=lambda request: STAFF if "own" in request.cookies else None)
    visitor = Visitor(app)
    visitor.cookies = (await Visitor(create_app(desk.runtime)).by_token(desk.runtime, STAFF)).cookies
    assert not await is_signed_in(visitor)
    assert "Sign in to the application" in await visitor.read("sign-in")
    visitor.cookies["own"] = "yes"
    assert await is_signed_in(visitor)


async def test_a_mounted_console_keeps_its_cookie_and_its_redirects_under_its_prefix(desk, app):
    outer = FastAPI()
    outer.mount("/tools/desk", app)
    visitor = await Visitor(outer, "http://console.test/tools/desk/").by_link(desk.runtime)
    assert [cookie.path for cookie in visitor.cookies.jar] == ["/tools/desk"]
    assert "No conversations yet" in words(await visitor.get("http://console.test/tools/desk"))
    assert (await visitor.submit("sign-out")).url.path == "/tools/desk/sign-in"


@pytest.mark.parametrize("page", ["answer", "cancel", "chat", "sign-in", "sign-out"])
async def test_a_form_from_elsewhere_changes_nothing(desk, app, page):
    visitor = await Visitor(app).by_link(desk.runtime, customer=CUSTOMER)
    (wait,) = (await desk.runtime.run("triage", "twice", principal="bo")).waiting
    fields = {"wait": wait.id, "digest": wait.digest, "verdict": "approve", "run": wait.run, "text": "hi"}
    fields |= {"agent": "triage", "token": await Tokens(desk.runtime).create(CUSTOMER)}
    for csrf, site in [
        ("", "same-origin"),
        ("é", "same-origin"),
        (await Visitor(app).csrf(), "same-origin"),
        (await visitor.csrf(), "same-site"),
        (await visitor.csrf(), "cross-site"),
    ]:
        response = await visitor.post(page, data=fields | {"csrf": csrf}, headers={"Sec-Fetch-Site": site})
        assert response.status_code == 403
    assert await desk.runtime.waits() == [wait] and len(await desk.runtime.threads()) == 1
    assert "asks to call" in await visitor.read("inbox")


async def test_the_consoles_cookie_opens_no_route_of_the_api(desk, app):
    visitor = await Visitor(app).by_link(desk.runtime)
    assert (await visitor.get("v1/threads")).status_code == 401


@pytest.mark.parametrize("page", ["", "sign-in", "thread?id=none", "thread", "console.js", "console.svg"])
async def test_every_response_has_the_strict_policy(desk, app, page):
    visitor = await Visitor(app).by_link(desk.runtime)
    policy = (await visitor.get(page)).headers["content-security-policy"]
    assert {"default-src 'none'", "script-src 'self'", "frame-ancestors 'none'"} <= set(policy.split("; "))
    assert "unsafe" not in policy


@pytest.mark.parametrize(
    ("caller", "status"),
    [
        (CUSTOMER, 403),
        (Caller("bo", ["read", "approve"]), 403),
        (Caller(Principal("lead", "other"), ["operate"]), 404),
    ],
)
async def test_only_the_tenants_staff_read_a_timeline_or_approve(desk, app, caller, status):
    (wait,) = (await desk.runtime.run("triage", "twice", thread="t", principal="ada")).waiting
    visitor = await Visitor(app).by_token(desk.runtime, caller)
    for page in ("thread?id=t", "seen?id=t&by=triage"):
        assert (await visitor.get(page)).status_code == status
    assert "A-1042" not in (await visitor.get("inbox")).text
    if caller != CUSTOMER:
        assert "twice" not in (await visitor.get("")).text
        for page in ("chat?id=t", f"text?run={wait.run}"):
            assert (await visitor.get(page)).status_code == 404
    for side in (True, False):
        answer = await visitor.submit("answer", wait=wait.id, digest=wait.digest, verdict="approve", as_customer=side)
        assert answer.status_code == (403 if caller == CUSTOMER else 404)
    assert await desk.runtime.waits() == [wait]


async def test_staff_who_chat_under_their_own_name_cannot_approve_their_own_refund(desk, app):
    visitor = await Visitor(app).by_token(desk.runtime, Caller("lead", ["operate", "submit"]))
    (wait,) = (await desk.runtime.run("triage", "twice", principal="lead")).waiting
    assert "someone else must answer" in await visitor.read("inbox")
    assert (await visitor.submit("answer", wait=wait.id, digest=wait.digest, verdict="approve")).status_code == 403


async def test_pages_count_against_the_hosts_rate(desk):
    app = create_app(desk.runtime, limits=HostLimits(requests_per_second=0.001, burst=1))
    refused = await (await Visitor(app).by_link(desk.runtime)).get("inbox")
    assert refused.status_code == 429 and "retry-after" in refused.headers


async def test_signing_in_counts_against_the_hosts_rate(desk):
    app = create_app(desk.runtime, limits=HostLimits(requests_per_second=0.001, burst=1))
    token, visitor = await Tokens(desk.runtime).create(CUSTOMER), Visitor(app)
    visitor.follow_redirects = False
    assert [(await visitor.submit("sign-in", token=token)).status_code for _ in range(2)] == [303, 429]
