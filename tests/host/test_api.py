import asyncio
import json
from contextlib import asynccontextmanager

import httpx
import pytest
from fastapi import APIRouter, FastAPI

from handrail import Agent, Person, Principal, Runtime, tool
from handrail.host import Caller, CallerAccess, Tokens, create_app, serving, sse
from handrail.testing import FunctionModel, say
from tests.host.desk import SECRET, Desk
from tests.host.serving import Visitor, eventually, hosted, http_to, listening


async def test_one_token_carries_a_run_through_its_transfer_and_staff_approve_it(store, tmp_path):
    async with hosted(tmp_path, store) as site:
        ann, lead = await site.user("submit,read"), await site.staff()
        run = (await ann.post("/v1/runs", {"agent": "triage", "input": "refund it"}))["run"]
        async with ann.stream(f"/v1/runs/{run}/events") as stream:
            events = await stream.until("run.waiting")
            waiting = await ann.get(f"/v1/runs/{run}")
            assert (waiting["status"], waiting["agent"], site.desk.writes) == ("waiting", "billing", [])
            done = await lead.approve(waiting["waiting"][0])
            events += await stream.until(None)
        assert (done["status"], done["path"]) == ("completed", ["triage", "billing"])
        assert done["usage"]["cost_micros"] == 12
        assert events[-1]["data"]["output"] == done["output"] == "billing heard: refund it"
        assert stream.ids == list(range(1, events[-1]["seq"] + 1))
        assert await lead.approve(waiting["waiting"][0]) == done
        assert site.desk.writes == [f"refund {SECRET}"]


async def test_a_stream_resumes_from_any_event_and_tells_a_browser_when_nothing_is_left(site):
    ann = await site.user()
    path = f"/v1/runs/{(await ann.run('parcel late'))['run']}/events"
    whole = await ann.events(path)
    for seen in range(len(whole)):
        assert await ann.events(path, headers={"Last-Event-ID": str(seen)}) == whole[seen:]
    assert (await ann.ask("GET", path, headers={"Last-Event-ID": str(len(whole))})).status_code == 204
    assert (await ann.ask("GET", path, headers={"Last-Event-ID": "latest"})).status_code == 422


async def test_live_text_has_no_id_and_cannot_forge_an_event(site):
    ann, text = await site.user(), 'slowly\n\nid: 99\ndata: {"type": "forged"}\r\n\r\n'
    run = (await ann.post("/v1/runs", {"agent": "triage", "input": text}))["run"]
    async with ann.stream(f"/v1/runs/{run}/events") as stream:
        await stream.until("model.started")
        site.desk.gate.touch()
        events = await stream.until(None)
    assert "".join(e["data"]["text"] for e in events if e["type"] == "text.delta") == f"triage heard: {text}"
    assert stream.ids == [1, 2, 3, 4]


async def test_a_dropped_connection_leaves_the_run_going(site):
    ann = await site.user()
    asking = asyncio.create_task(ann.run("slowly"))
    await eventually(lambda: site.desk.model.requests)
    asking.cancel()
    (thread,) = await ann.get("/v1/threads")
    run = (await ann.get(f"/v1/threads/{thread['id']}/timeline"))[0]["run"]
    async with ann.stream(f"/v1/runs/{run}/events") as stream:
        await stream.until("model.started")
    await eventually(lambda: site.host.meter.open_streams == 0)
    site.desk.gate.touch()
    assert (await ann.events(f"/v1/runs/{run}/events"))[-1]["data"]["status"] == "completed"


async def test_reading_a_run_whose_process_died_does_not_continue_it(tmp_path):
    store = str(tmp_path / "desk.db")
    first, second = Desk(store, tmp_path), Desk(store, tmp_path)
    run = (await first.runtime.start("triage", "slowly", thread="t", principal="ann")).id
    await eventually(lambda: first.model.requests)
    await first.runtime.close(interrupt=True)
    first.gate.touch()
    app = create_app(second.runtime, console=False)
    async with second.runtime, listening(app) as url, http_to(url) as http:
        ann = Visitor(http, await Tokens(second.runtime).create(Caller("ann", ["read"])))
        async with ann.stream(f"/v1/runs/{run}/events") as stream, ann.stream("/v1/ai-sdk/triage/t/stream"):
            await stream.until("model.started")
            for path in ("threads", "threads/t", "threads/t/messages", "threads/t/timeline", "waits"):
                await ann.get(f"/v1/{path}")
            assert (await ann.get(f"/v1/runs/{run}"))["status"] == "running"
            assert second.model.requests == []
            assert (await http.get("/readyz")).status_code == 503
            async with serving(app):
                assert (await stream.until(None))[-1]["data"]["output"] == "triage heard: slowly"


async def test_a_retry_with_the_same_key_is_the_same_run(site):
    ann, bob, key = await site.user(), await site.user(subject="bob"), {"Idempotency-Key": "k"}
    body = {"agent": "triage", "input": "slowly"}
    first, *retries = await asyncio.gather(*(ann.post("/v1/runs", body, headers=key) for _ in range(5)))
    assert retries == [first] * 4
    assert await bob.post("/v1/runs", body, headers=key) != first
    assert (await ann.ask("POST", "/v1/runs", body | {"input": "other"}, key)).status_code == 409


async def test_a_message_goes_to_the_holder_and_follows_a_move(site):
    ann = await site.user()
    moved = await ann.run("parcel late", thread="orders/7")
    answer = await ann.post("/v1/threads/orders%2F7/messages?wait=true", {"input": "thanks"})
    assert (moved["status"], answer["agent"], answer["thread"]) == ("handed_off", "shipping", moved["to_thread"])
    assert (await ann.get("/v1/threads/orders%2F7"))["moved_to"] == moved["to_thread"]
    assert (await ann.ask("POST", "/v1/threads/new/messages", {"input": "hi"})).status_code == 404
    await ann.post("/v1/threads/new/messages", {"input": "hi", "default": "triage"})


async def test_a_token_starts_only_with_the_entry_agents_that_it_names(site):
    ann, narrow = await site.user(), await site.user(agents=["faq"])
    await ann.run("parcel late", thread="t")
    for agent in ("faq", "billing", "nobody"):
        assert (await ann.ask("POST", "/v1/runs", {"agent": agent, "input": "hi"})).status_code == 403
        assert (await ann.ask("POST", "/v1/threads/u/messages", {"default": agent, "input": "hi"})).status_code == 403
    assert (await narrow.ask("POST", "/v1/threads/t/messages", {"input": "hi"})).status_code == 403
    assert await narrow.get("/v1/tools") == []


@pytest.mark.parametrize("way_in", ["a shared person", "a child"])
async def test_a_token_does_not_reach_another_entry_agent_through(way_in):
    @tool(effect="read")
    def salaries() -> str:
        """Lists the salaries."""
        return ""

    model, staff = FunctionModel(lambda request: say("Hello.")), Person("staff")
    if way_in == "a child":
        admin = Agent("admin", model=model, description="Payroll.", tools=[salaries])
        faq = Agent("faq", model=model, tools=[admin.as_tool()])
    else:
        admin = Agent("admin", model=model, tools=[salaries], handoffs=[staff])
        faq = Agent("faq", model=model, handoffs=[staff])
    async with Runtime([admin, faq], store=":memory:") as runtime:
        await runtime.run("admin", "hi", thread="t", principal="ann")
        async with httpx.AsyncClient(transport=httpx.ASGITransport(create_app(runtime)), base_url="http://h") as http:
            narrow = Visitor(http, await Tokens(runtime).create(Caller("ann", ["submit", "read"], ["faq"])))
            assert (await narrow.ask("POST", "/v1/threads/t/messages", {"input": "hi"})).status_code == 403
            assert ("salaries" in [each["name"] for each in await narrow.get("/v1/tools")]) == (way_in == "a child")


@pytest.mark.parametrize("ahead", [["triage"], ["faq", "triage"]])
async def test_a_queued_message_is_judged_by_who_holds_the_thread_when_its_turn_comes(site, ahead):
    narrow = await site.user(agents=["faq"])
    await site.runtime.run("faq", "hi", thread="t", principal="ann")
    for agent in ahead:
        await site.runtime.start(agent, "slowly", thread="t", principal="ann")
    queued = await narrow.post("/v1/threads/t/messages", {"input": "let me in"})
    site.desk.gate.touch()
    result = await (await site.runtime.attach(queued["run"])).result()
    assert (result.status, result.error and result.error.code) == ("failed", "PERMISSION_DENIED")
    assert "let me in" not in repr(site.desk.model.requests)


async def test_naming_an_entry_agent_does_not_reach_a_person_that_it_does_not_lead_to(site):
    ann, narrow = await site.user(), await site.user(agents=["faq"])
    await ann.run("human please", thread="t")
    assert (await narrow.ask("POST", "/v1/runs", {"agent": "faq", "input": "hi", "thread": "t"})).status_code == 403


async def test_tools_include_direct_transfers_with_their_grant(site):
    tools = {(each["agent"], each["name"]): each for each in await (await site.user()).get("/v1/tools")}
    assert tools["triage", "handoff.billing"]["grant"] == "agent:billing"
    assert (tools["billing", "refund"]["grant"], tools["billing", "refund"]["effect"]) == ("tool:refund", "write")
    assert not [name for agent, name in tools if agent == "staff"]


async def test_an_approval_needs_the_digest_of_the_call(site):
    ann = await site.user()
    (wait,) = (await ann.run("close it"))["waiting"]
    assert wait["arguments"] == {"order": "A-1"}
    assert (await ann.ask("POST", f"/v1/waits/{wait['id']}/approve", {"digest": "other"})).status_code == 409
    assert (await ann.ask("POST", f"/v1/waits/{wait['id']}/approve", {})).status_code == 422
    rejected = await ann.post(f"/v1/waits/{wait['id']}/reject?wait=true")
    assert (rejected["status"], site.desk.writes) == ("completed", [])


async def test_an_operator_cannot_approve_their_own_refund(site):
    ann = await site.user("submit,operate")
    (wait,) = (await ann.run("refund it"))["waiting"]
    assert (await ann.ask("POST", f"/v1/waits/{wait['id']}/approve", {"digest": wait["digest"]})).status_code == 403


async def test_staff_resolve_an_interrupted_write_and_a_user_cancels(site):
    ann, lead = await site.user(), await site.staff()
    (wait,) = (await ann.run("wire it"))["waiting"]
    done = await lead.post(f"/v1/waits/{wait['id']}/resolve?wait=true", {"done": True, "result": {"id": 7}})
    assert (done["status"], len(site.desk.writes)) == ("completed", 1)
    run = (await ann.post("/v1/runs", {"agent": "triage", "input": "slowly"}))["run"]
    assert (await ann.post(f"/v1/runs/{run}/cancel"))["status"] == "cancelled"


async def test_a_person_replies_and_releases_the_thread(site):
    ann, lead = await site.user(), await site.staff()
    held = await ann.run("human please", thread="t")
    wait = f"/v1/waits/{held['waiting'][0]['id']}"
    assert (await ann.post("/v1/threads/t/messages", {"input": "anyone?"}))["run"] == held["run"]
    await lead.post(f"{wait}/reply", {"text": "Here."})
    assert len(site.desk.model.requests) == 1
    refused = await lead.post(f"{wait}/release?wait=true", {"to": "faq"})
    assert (refused["status"], refused["agent"]) == ("waiting", "staff")
    assert (await lead.post(f"{wait}/release?wait=true", {"to": "triage"}))["status"] == "completed"
    said = [message["content"] for message in await ann.get("/v1/threads/t/messages")]
    assert said == ["human please", "anyone?", "Here.", "triage heard: anyone?"]
    assert "lead" not in json.dumps(await ann.events(f"/v1/runs/{held['run']}/events"))


@pytest.mark.parametrize("text", ["refund it", "wire it", "legal advice", "legal block", "vault", "crash", "parcel"])
async def test_an_end_user_is_sent_nothing_that_is_for_staff(site, text):
    ann, lead = await site.user(), await site.staff()
    run = (await ann.post("/v1/runs", {"agent": "triage", "input": f"{text} slowly", "thread": "t"}))["run"]
    async with ann.stream(f"/v1/runs/{run}/events?through_waits=false") as stream:
        site.desk.gate.touch()
        live = await stream.until(None)
    paths = [f"runs/{run}", "waits", "tools", "threads", "threads/t/messages", "threads/t/timeline"]
    if moved := (await ann.get("/v1/threads/t"))["moved_to"]:
        paths += [f"threads/{moved}/messages", f"threads/{moved}/timeline"]
    hers = json.dumps([live, *[await ann.get(f"/v1/{path}") for path in paths]])
    theirs = json.dumps([await lead.get(f"/v1/{path}") for path in paths])
    for hidden in (SECRET, "cost_micros", *(["problems"] if text == "vault" else [])):
        assert hidden in theirs
        assert hidden not in hers


async def test_a_token_stops_working_when_it_expires_is_revoked_or_its_principal_is_erased(site, monkeypatch):
    monkeypatch.setattr(sse, "HEARTBEAT_SECONDS", 0.02)
    tokens, ann, bob = Tokens(site.runtime), await site.user(), await site.user(subject="bob")
    brief = Visitor(site.http, await tokens.create(Caller("cy", ["read"]), expires_in=1e-6))
    async with ann.stream(f"/v1/runs/{(await ann.run('refund it'))['run']}/events") as stream:
        await stream.until("run.waiting")
        assert await tokens.revoke(ann.token)
        assert await stream.until(None) == []
    await bob.get("/v1/threads")
    await site.runtime.erase("bob")
    for visitor in (ann, bob, brief, Visitor(site.http, tokens.id_of(brief.token))):
        refused = await visitor.ask("GET", "/v1/threads")
        assert (refused.status_code, refused.headers["www-authenticate"]) == (401, "Bearer")


@pytest.mark.parametrize(
    "later", [Caller("lead", ["read"]), Caller("another", ["operate"])], ids=["demoted", "replaced"]
)
async def test_a_stream_ends_once_its_reader_is_no_longer_who_they_were(tmp_path, monkeypatch, later):
    monkeypatch.setattr(sse, "HEARTBEAT_SECONDS", 0.02)
    callers = [Caller("lead", ["operate"])]
    async with hosted(tmp_path, authenticate=lambda request: callers[-1]) as site:
        result = await site.runtime.run("triage", "refund it", principal="ann")
        async with Visitor(site.http, "unused").stream(f"/v1/runs/{result.run}/events") as stream:
            await stream.until("run.waiting")
            callers.append(later)
            assert await stream.until(None) == []


async def test_it_mounts_in_another_app_with_that_apps_authentication_and_routes(tmp_path):
    def authenticate(request):
        name = request.headers.get("x-user")
        return Caller(Principal(name, "acme"), ["submit", "read"]) if name else None

    extra = APIRouter()

    @extra.get("/me")
    async def me(access: CallerAccess) -> str:
        return access.caller.principal.subject

    @asynccontextmanager
    async def lifespan(app):
        async with serving(inner):
            yield

    desk = Desk(str(tmp_path / "desk.db"), tmp_path)
    inner, outer = create_app(desk.runtime, authenticate=authenticate, routers=[extra]), FastAPI(lifespan=lifespan)
    outer.mount("/support", inner)
    async with listening(outer, lifespan="on") as url, http_to(f"{url}/support") as http:
        assert [(await http.get(path)).status_code for path in ("/me", "/healthz", "/readyz")] == [401, 200, 200]
        http.headers["x-user"] = "ann"
        assert (await http.get("/me")).json() == "ann"
        run = (await http.post("/v1/runs", json={"agent": "faq", "input": "slowly"})).json()["run"]
        for login in ({}, {"Authorization": "Basic YW5uOnB3"}):
            forged = await http.post(f"/v1/runs/{run}/cancel", headers={"Sec-Fetch-Site": "cross-site", **login})
            assert forged.status_code == 403
        asyncio.get_running_loop().call_later(0.3, desk.gate.touch)
    async with desk.runtime:
        assert (await desk.runtime.inspect(run, principal=Principal("ann", "acme"))).status == "completed"


async def test_a_store_that_cannot_be_reached_is_503_and_is_not_named(tmp_path):
    (tmp_path / "private.db").mkdir()
    runtime = Desk(str(tmp_path / "private.db"), tmp_path).runtime
    async with runtime, listening(create_app(runtime, console=False)) as url, http_to(url) as http:
        refused = await Visitor(http, "hr_x").ask("GET", "/v1/threads")
    assert (refused.status_code, refused.json()["error"]["code"]) == (503, "STORAGE_UNAVAILABLE")
    assert "private" not in refused.text
