"""No token, key or password reaches a log, an event, an error or the store, even with logging at its most talkative."""

import asyncio
import json
import logging
from base64 import b64encode
from urllib.parse import urlsplit
from uuid import uuid4

import httpx
import pytest
from fastapi import FastAPI, Request, Response
from mcp.server import MCPServer

from handrail import Agent, HandrailError, Runtime, tool
from handrail.client import Client
from handrail.host import Caller, create_app, serving
from handrail.host.channels import Webhook
from handrail.host.channels import round as rounds
from handrail.integrations.mcp import McpServer
from handrail.models import OpenAICompatible
from handrail.testing import ScriptedModel, call, say
from tests.host.console.visitor import Visitor
from tests.host.serving import eventually, hosted, listening
from tests.integrations.a2a.services import Billing, desk
from tests.integrations.a2a.test_remote import losing_the_first_answer

PASSWORD = "hunter-two-22"


@pytest.fixture(autouse=True)
def everything_is_logged(caplog):
    caplog.set_level(logging.DEBUG)


async def test_a_hosts_tokens_cookies_and_channel_secrets_are_neither_logged_nor_stored(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(rounds, "FIRST_RETRY_SECONDS", 0.01)
    receiver, logins, key = FastAPI(), [], "a signing key of ample length"

    @receiver.post("/")
    async def receive(request: Request):
        logins.append(request.headers["authorization"])
        return Response(status_code=500 if len(logins) == 1 else 200)

    async with listening(receiver) as url:
        webhook = Webhook("triage", secret=key, reply_url=url.replace("//", f"//desk:{PASSWORD}@"))
        async with hosted(tmp_path, str(tmp_path / "desk.db"), channels=[webhook]) as site:
            ann, body = await site.user(), json.dumps({"user": "bo", "conversation": "c", "text": "hi"}).encode()
            await site.http.post("/channels/webhook", content=body, headers=webhook.sign("1", body))
            await eventually(lambda: len(logins) == 2)
            shown = [await ann.events(f"/v1/runs/{(await ann.run('crash'))['run']}/events")]
            async with Client(site.url, ann.token + "x") as mistaken:
                with pytest.raises(HandrailError, match="PERMISSION_DENIED") as refused:
                    await mistaken.threads()
            async with Visitor(create_app(site.runtime)) as browser:
                for token in (ann.token + "x", ann.token):
                    shown.append((await browser.submit("sign-in", token=token)).text)
                (cookie,) = browser.cookies.values()
    assert logins == [f"Basic {b64encode(f'desk:{PASSWORD}'.encode()).decode()}"] * 2
    assert "HTTP 500" in caplog.text
    written = f"{caplog.text} {shown} {refused.value} {[file.read_bytes() for file in tmp_path.glob('desk.db*')]}"
    assert [secret for secret in (PASSWORD, key, ann.token[3:], cookie) if secret in written] == []


async def test_a_password_in_the_clients_address_is_sent_but_never_logged(caplog):
    def proxy(request):
        return httpx.Response(502 if request.headers["authorization"].startswith("Basic ") else 401)

    async with Client(f"http://ann:{PASSWORD}@host", retries=0, transport=httpx.MockTransport(proxy)) as client:
        with pytest.raises(HandrailError, match="HTTP 502") as away:
            await client.threads()
    with pytest.raises(HandrailError, match="whole address") as malformed:
        Client(f"http://ann:{PASSWORD}/x@host")
    assert "GET http://host/v1/threads" in caplog.text
    assert PASSWORD not in f"{caplog.text} {away.value} {malformed.value}"


async def test_a_password_in_a_model_servers_address_is_sent_but_never_logged(caplog):
    server = FastAPI()

    @server.post("/v1/chat/completions")
    async def complete(request: Request):
        message = {"role": "assistant", "content": str(request.headers.getlist("authorization"))}
        return {"choices": [{"message": message, "finish_reason": "stop"}]}

    async with listening(server) as url:
        model = OpenAICompatible("local", base_url=url.replace("//", f"//a%40b:{PASSWORD}@") + "/v1")
        async with Runtime([Agent("desk", model=model)], store=":memory:") as runtime:
            result = await runtime.run("desk", "Hi.")
    assert result.output == str([f"Basic {b64encode(f'a@b:{PASSWORD}'.encode()).decode()}"])
    assert "/v1/chat/completions" in caplog.text and PASSWORD not in caplog.text


@pytest.fixture
def key():
    """A key that was once in an address stays masked in this process, so a shared one would hide later leaks."""
    return f"key-{uuid4().hex[:12]}"


def callers_log(caplog):
    records = caplog.get_records("call")
    return "\n".join(logging.Formatter().format(each) for each in records if each.name != "uvicorn.access")


@pytest.fixture(params=["path", "query"])
def gateway(request, caplog, key):
    """Lets a request through only if its address holds the key, which must then be in no log."""
    prefix, query = (f"/{key}", "") if request.param == "path" else ("", f"key={key}&s=a&s=b%2B%FF&bare")

    class Gateway:
        def address(self, origin, path):
            self.origin = origin
            return f"{origin}{prefix}{path}?{query}".removesuffix("?")

        def before(self, app):
            async def guarded(scope, receive, send):
                if scope["type"] == "http":
                    if not scope["path"].startswith(prefix) or scope["query_string"] != query.encode():
                        return await Response(status_code=403)(scope, receive, send)
                    path = scope["path"].removeprefix(prefix)
                    scope = scope | {"path": path, "raw_path": path.encode(), "query_string": b""}
                return await app(scope, receive, send)

            return guarded

    yield (made := Gateway())
    logged = callers_log(caplog)
    assert f"POST {made.origin}/" in logged and "***" in logged and key not in logged


def model_server():
    server = FastAPI()

    @server.post("/v1/chat/completions")
    async def complete():
        choice = {"index": 0, "message": {"role": "assistant", "content": "Hello."}, "finish_reason": "stop"}
        return {"id": "1", "object": "chat.completion", "created": 1, "model": "house", "choices": [choice]}

    return server


async def test_a_key_in_a_model_servers_address_is_sent_but_never_logged(gateway):
    async with listening(gateway.before(model_server())) as url:
        model = OpenAICompatible("local", base_url=gateway.address(url, "/v1"))
        async with Runtime([Agent("desk", model=model)], store=":memory:") as runtime:
            assert (await runtime.run("desk", "Hi.")).output == "Hello."


PROVIDERS = {
    "openai-chat:house": "OPENAI_BASE_URL",
    "anthropic:house": "ANTHROPIC_BASE_URL",
    "bedrock:house": "AWS_ENDPOINT_URL",
}


@pytest.mark.parametrize("model", PROVIDERS)
async def test_a_key_in_a_providers_address_is_not_logged_with_a_redirect_or_a_refusal(model, key, caplog, monkeypatch):
    server, paths = FastAPI(), []

    @server.post("/{path:path}")
    async def refuse(path: str):
        paths.append(path)
        body = json.dumps({"error": {"message": f"Invalid URL (POST /{path})"}})
        return Response(body, 400, {"location": f"/{path}/"}, "application/json")

    async with listening(server) as url:
        monkeypatch.setenv(PROVIDERS[model], f"{url}/{key}/v1")
        for name in ("OPENAI_API_KEY", "ANTHROPIC_API_KEY", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
            monkeypatch.setenv(name, "unused")
        monkeypatch.setenv("AWS_DEFAULT_REGION", "us-east-1")
        async with Runtime([Agent("desk", model=model)], store=":memory:") as runtime:
            result = await runtime.run("desk", "Hi.")
    assert "HTTP 400" in result.error.message and paths[0].startswith(f"{key}/v1/")
    assert "/***/v1/" in (logged := callers_log(caplog)) and key not in logged + result.error.message


async def test_a_query_in_a_providers_address_is_refused_since_it_would_be_sent_wrongly(key, monkeypatch):
    async with listening(model_server()) as url:
        monkeypatch.setenv("OPENAI_BASE_URL", f"{url}/v1?key={key}")
        monkeypatch.setenv("OPENAI_API_KEY", "unused")
        async with Runtime([Agent("desk", model="openai-chat:house")], store=":memory:") as runtime:
            result = await runtime.run("desk", "Hi.")
    assert "cannot hold a password or a query" in result.error.message and key not in result.error.message


async def test_a_key_is_masked_in_a_traceback_but_your_own_log_and_other_words_are_left_alone(key, caplog):
    address = f"https://orders.test/{key}/accounts"
    McpServer("orders", url=address)

    @tool(effect="read")
    def accounts():
        logging.getLogger("shop").info("calling %s", "/accounts")
        raise ConnectionError(address)

    agent = Agent("desk", model=ScriptedModel([call(accounts), say("Sorry.")]), tools=[accounts])
    async with Runtime([agent], store=":memory:") as runtime:
        await runtime.run(agent, "Hi.")
    assert "ConnectionError: https://orders.test/***/***" in caplog.text and key not in caplog.text
    assert "calling /accounts" in caplog.text and "tool accounts failed" in caplog.text


async def test_a_key_in_a_webhooks_reply_url_is_sent_but_never_logged(gateway, tmp_path):
    receiver, replies = FastAPI(), []

    @receiver.post("/replies")
    async def receive(request: Request):
        replies.append(await request.json())

    async with listening(gateway.before(receiver)) as url:
        webhook = Webhook("triage", secret="a signing key of ample length", reply_url=gateway.address(url, "/replies"))
        async with hosted(tmp_path, ":memory:", channels=[webhook]) as site:
            body = json.dumps({"user": "bo", "conversation": "c", "text": "hi"}).encode()
            await site.http.post("/channels/webhook", content=body, headers=webhook.sign("1", body))
            await eventually(lambda: replies)
    assert replies[0]["user"] == "bo"


async def test_a_key_in_an_mcp_servers_address_is_sent_but_never_logged(gateway):
    server = MCPServer("orders")
    server.add_tool(lambda: "Shipped.", name="lookup")
    async with listening(gateway.before(server.streamable_http_app()), lifespan="on") as url:
        tools = await asyncio.to_thread(McpServer("orders", url=gateway.address(url, "/mcp")).tools)
        agent = Agent("desk", model=ScriptedModel([call("lookup"), say("Done.")]), tools=tools)
        async with Runtime([agent], store=":memory:") as runtime:
            assert (await runtime.run(agent, "Hi.")).messages[2].content == "Shipped."


async def test_a_key_in_a_remote_agents_address_is_sent_but_never_logged(gateway):
    # A lost answer makes the sender fetch the receiver's card too.
    async with (
        Billing().serving(lambda app: gateway.before(losing_the_first_answer(app))) as billing,
        desk(gateway.address(billing.base, "/a2a/front"), billing.headers) as runtime,
    ):
        assert (await runtime.run("triage", "hello")).output == "Billing heard hello"


async def test_a_key_in_the_clients_address_is_sent_but_never_logged(gateway):
    runtime = Runtime([Agent("desk", model=ScriptedModel([say("Hello.")]))], store=":memory:")
    app = create_app(runtime, authenticate=lambda request: Caller("ann", ["submit", "read"]))
    async with listening(gateway.before(app)) as url, Client(gateway.address(url, "")) as client:
        assert (await (await client.start("desk", "Hi.")).result()).output == "Hello."


async def test_a_key_in_deps_or_in_a_tools_exception_reaches_no_model_event_or_entry(tmp_path):
    @tool(effect="write")
    async def charge() -> str:
        raise ConnectionError(f"refused key {PASSWORD}")

    model = ScriptedModel([call(charge), say("It did not go through.")])
    agent = Agent("billing", model=model, tools=[charge])
    async with Runtime([agent], store=tmp_path / "desk.db", deps={"key": PASSWORD}) as runtime:
        waiting = await runtime.run(agent, "Charge me.")
        result = await runtime.resolve(waiting.waiting[0].id, by="sam", done=False)
        shown = f"{waiting} {result} {await runtime.timeline(result.thread)} {model.requests}"
    assert "It did not go through." in (stored := str((tmp_path / "desk.db").read_bytes()))
    assert PASSWORD not in shown + stored


async def test_a_database_password_reaches_no_log_or_answer_of_a_host_whose_database_is_missing(postgres_url, caplog):
    parts = urlsplit(postgres_url)
    url = parts._replace(path="/absent", query=f"{parts.query}&password={PASSWORD}".lstrip("&")).geturl()
    runtime = Runtime([Agent("triage", model=ScriptedModel([]))], store=url)
    app = create_app(runtime, authenticate=lambda request: Caller("lead", ["operate"]))
    with pytest.raises(HandrailError, match="absent") as refused:
        async with serving(app):
            pass
    async with runtime, Visitor(app) as staff:
        answers = [await staff.get(page) for page in ("v1/threads", "inbox")]
    assert [answer.status_code for answer in answers] == [503, 503]
    assert PASSWORD not in f"{caplog.text} {refused.value!r} {runtime.store!r} {[each.text for each in answers]}"
