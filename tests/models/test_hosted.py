"""Model strings and pydantic-ai objects."""

import subprocess
import sys

import pytest
from pydantic_ai.messages import ModelResponse, TextPart
from pydantic_ai.models.function import FunctionModel

from handrail.definitions.model import model_name
from handrail.errors import HandrailError
from handrail.models import HostedModel, ModelError, Prices
from tests.models.asking import ask, request
from tests.models.servers import KEY, Raw, StrictServer, library_model, provider

BEDROCK = "bedrock:us.anthropic.claude-sonnet-4-6"


def python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout


@pytest.mark.parametrize("model", ["gpt-5", "", ":gpt-5", "openai:", "openai: gpt-5", None, 5])
def test_a_malformed_model_is_refused_at_once(model):
    with pytest.raises(HandrailError, match=r'INVALID_CONFIG.*"provider:name"'):
        HostedModel(model)


def test_resolving_a_model_loads_no_extra():
    code = """
import sys
from handrail.models import OpenAICompatible, HostedModel
HostedModel("openai:gpt-5"), OpenAICompatible("local", base_url="http://127.0.0.1")
print({"openai", "pydantic_ai", "genai_prices", "httpx2"} & set(sys.modules))
"""
    assert python(code) == "set()\n"


def test_a_missing_extra_gives_the_command_that_installs_it():
    code = """
import asyncio, sys
sys.modules.update(openai=None, pydantic_ai=None, genai_prices=None)
from handrail.models import ModelRequest, OpenAICompatible, HostedModel
for model in HostedModel("openai:gpt-5"), OpenAICompatible("local", base_url="http://127.0.0.1"):
    assert model.context_window is None
    try:
        asyncio.run(model.respond(ModelRequest("desk", "", (), ()), None))
    except Exception as error:
        print(error)
"""
    hosted, compatible = python(code).splitlines()
    assert "-m pip install 'handrail[models]'" in hosted
    assert "-m pip install 'handrail[openai]'" in compatible


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("openai:gpt-5.2", "set the environment variable OPENAI_API_KEY"),
        ("anthropic:claude-sonnet-4-6", "set the environment variable ANTHROPIC_API_KEY"),
        ("mistral:mistral-large-latest", "set the environment variable MISTRAL_API_KEY"),
        ("google:gemini-3.1-pro-preview", "set the environment variable GOOGLE_API_KEY"),
        ("opnai:gpt-5.2", "unknown provider"),
    ],
)
async def test_a_missing_key_or_unknown_provider_is_one_plain_message(name, advice, monkeypatch, tmp_path):
    with StrictServer() as server:
        monkeypatch.setattr("os.environ", {"HOME": str(tmp_path), "HTTPS_PROXY": server.url})
        model = HostedModel(name)
        with pytest.raises(HandrailError, match=f'INVALID_CONFIG: model "{name}" .*{advice}'):
            await model.respond(request(), None)
        await model.aclose()


@pytest.mark.parametrize(
    ("kind", "name", "address", "key"),
    [
        ("responses", "openai:gpt-5.2", "OPENAI_BASE_URL", "OPENAI_API_KEY"),
        ("chat", "openai-chat:gpt-5.2", "OPENAI_BASE_URL", "OPENAI_API_KEY"),
        ("anthropic", "anthropic:claude-sonnet-4-6", "ANTHROPIC_BASE_URL", "ANTHROPIC_API_KEY"),
        ("bedrock", BEDROCK, "AWS_ENDPOINT_URL", "AWS_SECRET_ACCESS_KEY"),
    ],
)
async def test_a_string_takes_its_key_from_the_environment_and_adds_no_retries(kind, name, address, key, monkeypatch):
    with StrictServer(kind) as server:
        variables = {address: server.url, key: KEY, "AWS_ACCESS_KEY_ID": "dummy", "AWS_DEFAULT_REGION": "us-east-1"}
        for variable, value in variables.items():
            monkeypatch.setenv(variable, value)
        server.model = HostedModel(name, retries=1)
        assert (await ask(server)).cost_micros > 0
        server.script(*[Raw(503, headers={"Retry-After": "0"})] * 9)
        with pytest.raises(ModelError, match="tried 2 times"):
            await ask(server)
        await server.model.aclose()
    assert (server.model.name, len(server.requests)) == (name, 3)


async def test_bedrock_without_credentials_is_one_plain_message(monkeypatch, tmp_path):
    with StrictServer("bedrock") as server:
        variables = {"AWS_ENDPOINT_URL": server.url, "AWS_DEFAULT_REGION": "us-east-1", "HOME": str(tmp_path)}
        monkeypatch.setattr("os.environ", variables | {"AWS_EC2_METADATA_DISABLED": "true"})
        server.model = HostedModel(BEDROCK)
        with pytest.raises(ModelError, match="has no credentials") as failed:
            await ask(server)
        await server.model.aclose()
    assert (failed.value.billed, server.requests) == (False, [])


def test_the_price_list_gives_the_window_and_a_modest_worst_cost():
    model = HostedModel("openai:gpt-4o")
    assert model.context_window == 128_000
    assert model.worst_cost(request(size=976, settings={"max_tokens": 100})) == 2000 * 2.5 + 100 * 10
    assert model.worst_cost(request(settings={"service_tier": "priority"})) > model.worst_cost(request())
    assert HostedModel("openai:not-a-model").worst_cost(request()) is None


async def test_any_pydantic_ai_model_works_and_can_be_given_a_price():
    library = FunctionModel(lambda messages, info: ModelResponse([TextPart(info.instructions)]))
    model = HostedModel(library, prices=Prices(0, 1000))
    response = await model.respond(request(), None)
    await model.aclose()
    assert (model.name, response.text) == (model_name(library), "Be brief.")
    assert response.cost_micros == response.output_tokens * 1000 > 0


def google_error(code, status, message, kind="ErrorInfo", **detail):
    details = [{"@type": f"type.googleapis.com/google.rpc.{kind}", **detail}]
    return Raw(code, {"error": {"code": code, "status": status, "message": message, "details": details}})


DAILY = [{"quotaId": "GenerateRequestsPerDayPerProjectPerModel"}]
TOO_MANY = "The input token count (1200000) exceeds the maximum number of tokens allowed (1048576)."
NO_CREDIT = {"type": "invalid_request_error", "message": "Your credit balance is too low to access the Anthropic API."}


@pytest.mark.parametrize(
    ("kind", "error", "cause"),
    [
        ("gemini", google_error(429, "RESOURCE_EXHAUSTED", "", "RetryInfo", retryDelay="90s"), "again in 90 seconds"),
        ("gemini", google_error(429, "RESOURCE_EXHAUSTED", "", "QuotaFailure", violations=DAILY), "quota left"),
        ("gemini", google_error(400, "INVALID_ARGUMENT", "API key not valid.", reason="API_KEY_INVALID"), "API key"),
        ("gemini", google_error(400, "INVALID_ARGUMENT", TOO_MANY), "context window"),
        ("anthropic", Raw(400, {"type": "error", "error": NO_CREDIT}), "no credit"),
    ],
)
async def test_a_cause_that_only_the_errors_body_gives_is_named_and_not_retried(kind, error, cause):
    async with provider(kind) as server:
        server.script(error)
        with pytest.raises(ModelError, match=cause):
            await ask(server)
    assert len(server.requests) == 1


async def test_a_reply_that_gemini_stopped_for_no_stated_reason_is_not_an_answer(waits):
    candidate = {"content": {"role": "model", "parts": [{"text": "The first half"}]}, "finishReason": "OTHER"}
    async with provider("gemini") as server:
        server.script(Raw(200, {"candidates": [candidate]}))
        assert (await ask(server)).text == "OK."


@pytest.mark.parametrize(
    ("kind", "name", "prefix"),
    [
        ("responses", "openai:gpt-5.2", "OPENAI"),
        ("anthropic", "anthropic:claude-sonnet-4-6", "ANTHROPIC"),
        ("gemini", None, None),
    ],
)
async def test_a_password_in_a_providers_address_is_refused_and_never_logged(kind, name, prefix, monkeypatch, caplog):
    caplog.set_level("INFO")
    with StrictServer(kind) as server:
        url = server.url.replace("//", "//ann:hunter2@")
        if name:
            monkeypatch.setenv(f"{prefix}_BASE_URL", url)
            monkeypatch.setenv(f"{prefix}_API_KEY", KEY)
        server.model = HostedModel(name or library_model(kind, url))
        with pytest.raises(HandrailError, match=r"INVALID_CONFIG.*cannot hold a password.*extra_headers") as refused:
            await ask(server)
        await server.model.aclose()
    assert "hunter2" not in f"{caplog.text} {refused.value}" and not server.requests


async def test_a_key_with_a_line_end_is_named_and_not_billed(monkeypatch, caplog):
    with StrictServer("responses") as server:
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        monkeypatch.setenv("OPENAI_API_KEY", "hunter2\r")
        server.model = HostedModel("openai:gpt-5.2", retries=0)
        with pytest.raises(ModelError, match="API key") as failed:
            await ask(server)
        await server.model.aclose()
    assert not failed.value.billed and "hunter2" not in f"{caplog.text} {failed.value}"
