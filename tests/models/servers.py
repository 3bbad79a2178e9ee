"""Loopback servers that refuse whatever breaks a provider's wire rules, and real clients pointed at them.

async with provider("anthropic") as server:
    server.script(Answer(calls=[("handoff", {"agent": "billing"})]), Answer("Done."))
    agent = Agent("triage", model=server.model, ...)
"""

import json
import threading
from collections import deque
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from handrail.models import HostedModel, OpenAICompatible, Prices
from tests.models import wire
from tests.models.wire import Answer

KEY = "dummy-key-0123456789"
DIALECTS = {
    "compatible": wire.ChatAndMistral,
    "chat": wire.Chat,
    "responses": wire.Responses,
    "anthropic": wire.Anthropic,
    "gemini": wire.Gemini,
    "mistral": wire.Mistral,
    "bedrock": wire.Bedrock,
}
PROVIDERS = list(DIALECTS)


@dataclass
class Raw:
    """A reply given as it is, such as an error."""

    status: int
    body: object = field(default_factory=lambda: {"error": {"message": "No."}})
    headers: dict = field(default_factory=dict)


@dataclass
class Cut:
    """A stream that stops half way through its text: the connection drops or, if `cleanly`, the body ends."""

    answer: Answer
    cleanly: bool = False


class Silence:
    """No reply at all."""


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def handle(self):
        with suppress(ConnectionError):
            super().handle()

    def do_POST(self):
        raw = self.rfile.read(int(self.headers["Content-Length"])).decode()
        body, dialect = json.loads(raw), self.server.speaks
        step = self.server.next_step(body, raw, {name.lower(): value for name, value in self.headers.items()})
        if isinstance(step, Silence):
            self.server.stopping.wait()
            self.close_connection = True
        elif isinstance(step, Raw):
            content = step.body if isinstance(step.body, bytes) else json.dumps(step.body).encode()
            self.reply(step.status, content, {"Content-Type": "application/json", **step.headers})
        elif isinstance(step, Cut):
            events = list(dialect.events(step.answer))
            first = next(n for n, event in enumerate(events) if wire.halves(step.answer.text)[0].encode() in event)
            content = b"".join(events[: first + 1])
            missing = 0 if step.cleanly else 99
            self.reply(200, content, {"Content-Type": dialect.stream_type, "Content-Length": len(content) + missing})
            self.close_connection = not step.cleanly
        elif body.get("stream") or "stream" in self.path.lower():
            self.reply(200, b"".join(dialect.events(step)), {"Content-Type": dialect.stream_type})
        else:
            self.reply(200, json.dumps(dialect.whole(step)).encode(), {"Content-Type": "application/json"})

    def reply(self, status, content, headers):
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(content)


class StrictServer(ThreadingHTTPServer):
    """Plays its script, then says "OK.". `requests` holds the legal requests, `refusals` the rules broken."""

    def __init__(self, kind="compatible"):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.checks = DIALECTS[kind]()
        self.speaks = wire.Chat() if kind == "compatible" else self.checks
        self.steps, self.requests, self.refusals = deque(), [], []
        self.stopping = threading.Event()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.005,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.stopping.set()
        self.shutdown()
        self.server_close()

    def script(self, *steps):
        """A step is an Answer, Raw, Cut or Silence, or a function from the request to one of them."""
        self.steps.extend(steps)

    def next_step(self, body, raw, headers):
        try:
            seen = replace(self.checks.read(body), raw=raw, headers=headers)
        except wire.Illegal as broken:
            self.refusals.append(f"{broken}: {raw}")
            return Raw(400, {"error": {"message": str(broken)}})
        previous = self.requests[-1] if self.requests else None
        self.requests.append(seen)
        step = self.steps.popleft() if self.steps else Answer("OK.")
        step = step(seen) if callable(step) else step
        if not isinstance(step, Answer):
            return step
        # As a prompt cache does, and Anthropic's and Bedrock's only if they are asked to.
        asked = (
            not isinstance(self.checks, wire.Anthropic | wire.Bedrock) or "cache_control" in raw or "cachePoint" in raw
        )
        cached = 600 if asked and previous and seen.extends(previous) else 0
        return replace(step, signature=seen.signature(), serial=len(self.requests), cached_tokens=cached)


def library_model(kind, url):
    """A pydantic-ai model whose client has this address and dummy credentials, so that it looks for no others."""
    if kind in ("chat", "responses"):
        from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
        from pydantic_ai.providers.openai import OpenAIProvider

        model, name = (OpenAIChatModel, "gpt-5.2") if kind == "chat" else (OpenAIResponsesModel, "gpt-5.4-mini")
        return model(name, provider=OpenAIProvider(base_url=url, api_key=KEY))
    if kind == "anthropic":
        from pydantic_ai.models.anthropic import AnthropicModel
        from pydantic_ai.providers.anthropic import AnthropicProvider

        return AnthropicModel("claude-sonnet-4-6", provider=AnthropicProvider(base_url=url, api_key=KEY))
    if kind == "gemini":
        from pydantic_ai.models.google import GoogleModel
        from pydantic_ai.providers.google import GoogleProvider

        return GoogleModel("gemini-3.1-pro-preview", provider=GoogleProvider(base_url=url, api_key=KEY))
    if kind == "mistral":
        from pydantic_ai.models.mistral import MistralModel
        from pydantic_ai.providers.mistral import MistralProvider

        return MistralModel("mistral-large-latest", provider=MistralProvider(base_url=url, api_key=KEY))

    from botocore.config import Config
    from pydantic_ai.models.bedrock import BedrockConverseModel
    from pydantic_ai.providers.bedrock import BedrockProvider

    config = Config(retries={"total_max_attempts": 1}, defaults_mode="legacy")
    client = aws_session().client("bedrock-runtime", endpoint_url=url, config=config)
    return BedrockConverseModel("us.anthropic.claude-sonnet-4-6", provider=BedrockProvider(bedrock_client=client))


@cache
def aws_session():
    import boto3

    return boto3.Session(aws_access_key_id="dummy", aws_secret_access_key=KEY, region_name="us-east-1")


@asynccontextmanager
async def provider(kind):
    """A running server whose `model` is a real client of it. Fails if the server had to refuse anything."""
    with StrictServer(kind) as server:
        if kind == "compatible":
            server.model = OpenAICompatible("local", base_url=server.url, api_key=KEY, prices=Prices(1, 2, 0.1))
        else:
            library = library_model(kind, server.url)
            server.model = HostedModel(library)
        try:
            yield server
        finally:
            await server.model.aclose()
            if kind == "bedrock":
                library.client.close()
            assert not server.refusals, server.refusals[0]
