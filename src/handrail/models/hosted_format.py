"""pydantic-ai's terms: its models, messages and errors. Importing this loads the extra."""

from collections.abc import Iterator
from dataclasses import replace
from traceback import walk_tb
from typing import Any, cast

from pydantic_ai import exceptions
from pydantic_ai import messages as library
from pydantic_ai.direct import model_request, model_request_stream
from pydantic_ai.models import Model, ModelRequestParameters, download_item, infer_model
from pydantic_ai.providers import infer_provider_class
from pydantic_ai.settings import ModelSettings
from pydantic_ai.tools import ToolDefinition

from handrail.errors import HandrailError, invalid_config, needs_extra
from handrail.messages import Media, Message, ToolCall, storable
from handrail.models import failures
from handrail.models.adapter import Relay, Reply, server_of
from handrail.models.failures import Failure
from handrail.models.rendering import Prompt

_IN_THE_EXTRA = ("openai", "anthropic", "google", "mistral", "bedrock")
_URL_KINDS: dict[str, Any] = {"image": library.ImageUrl, "audio": library.AudioUrl, "video": library.VideoUrl}

# Bedrock refuses a history with calls unless some tool is declared.
_NO_TOOL = ToolDefinition(name="no_tool", description="Does nothing. Never call it.")


def build_model(name: str) -> Model:
    provider = name.partition(":")[0]
    try:
        model = infer_model(name)
    except ImportError:
        if provider.startswith(_IN_THE_EXTRA):
            with needs_extra("models", f'model "{name}"'):
                raise
        install = f"pip install 'pydantic-ai-slim[{provider}]'"
        raise invalid_config(f'model "{name}" needs its provider\'s client library: run {install}') from None
    except Exception:  # Each provider's client has its own error for missing credentials.
        raise invalid_config(f'model "{name}" {_missing_from(provider)}') from None
    if model.system == "bedrock":
        # boto3's retries would multiply ours, and ignore Retry-After.
        cast(Any, model).client.meta.events.register_first("needs-retry.bedrock-runtime", lambda **_: False)
    return model


def _missing_from(provider: str) -> str:
    try:
        kind = infer_provider_class(provider)
    except ValueError:
        return 'names an unknown provider; use one of pydantic-ai\'s, such as "openai", "anthropic" or "google"'
    if provider == "bedrock":
        return "needs an AWS region and credentials: set AWS_DEFAULT_REGION, and AWS_PROFILE or your keys"
    if kind.credential_env_vars and not kind.credential_from_env():
        return f"needs an API key: set the environment variable {kind.credential_env_vars[0]}"
    return f"could not be set up: set the environment variables that pydantic-ai's {kind.__name__} reads"


async def ask(model: Model, prompt: Prompt, settings: dict[str, Any], stream: Relay | None) -> Reply:
    messages = _messages(prompt)
    options: dict[str, Any] = {
        "model_settings": cast(ModelSettings, settings),
        "model_request_parameters": _parameters(prompt, model),
    }
    try:
        if stream is None:
            return _reply(await model_request(model, messages, **options))
        async with model_request_stream(model, messages, **options) as events:
            async for event in events:
                if isinstance(event, library.PartStartEvent) and isinstance(event.part, library.TextPart):
                    stream.write(event.part.content)
                elif isinstance(event, library.PartDeltaEvent) and isinstance(event.delta, library.TextPartDelta):
                    stream.write(event.delta.content_delta)
        response = events.get()
        # The library takes some streams that merely stop for whole ones.
        if not response.usage.input_tokens and "finish_reason" not in (response.provider_details or ()):
            raise failures.broken_off()
        return _reply(response)
    except Failure, HandrailError, TimeoutError:
        raise
    except Exception as error:  # Not every client's errors are wrapped, and none may be shown as it is.
        raise _failure(error, model) from None


def _parameters(prompt: Prompt, model: Model) -> ModelRequestParameters:
    tools = [
        ToolDefinition(
            name=tool.name, description=tool.description or None, parameters_json_schema=dict(tool.parameters)
        )
        for tool in prompt.tools
    ]
    if not tools and "bedrock" in model.system and any(message.calls for message in prompt.messages):
        tools = [_NO_TOOL]
    # Unlike tool_choice="required", this falls back to asking where a model cannot be forced.
    return ModelRequestParameters(
        function_tools=tools,
        allow_text_output=not prompt.require_tool,
        instruction_parts=[library.InstructionPart(prompt.instructions)] if prompt.instructions else [],
    )


def _messages(prompt: Prompt) -> list[library.ModelMessage]:
    messages: list[library.ModelMessage] = []
    parts: list[library.ModelRequestPart] = []
    for index, message in enumerate(prompt.messages):
        if message.role == "assistant":
            messages += [library.ModelRequest(parts), _response(message, prompt.replays.get(index))]
            parts = []
        elif message.role == "user":
            content = [message.content, *map(_file, message.media)] if message.media else message.content
            parts.append(library.UserPromptPart(content))
        else:
            result = library.ToolReturnPart(message.tool or "", message.content, message.call_id or "")
            result.outcome = "failed" if message.error else "success"
            parts.append(result)
    return [*messages, library.ModelRequest(parts)]


def _response(message: Message, replay: str | None) -> library.ModelMessage:
    if replay is None:
        text = [library.TextPart(message.content)] if message.content else []
        calls = [library.ToolCallPart(call.name, call.arguments, call.id) for call in message.calls]
        return library.ModelResponse([*text, *calls])
    [response] = library.ModelMessagesTypeAdapter.validate_json(replay)
    own_calls = iter(message.calls)
    for part in response.parts:
        if isinstance(part, library.ToolCallPart):
            call = next(own_calls)
            part.tool_name, part.args, part.tool_call_id = call.name, call.arguments, call.id
    return response


def _file(media: Media) -> Any:
    if media.data is not None:
        return library.BinaryContent(media.data, media_type=media.media_type)
    kind = _URL_KINDS.get(media.media_type.partition("/")[0], library.DocumentUrl)
    return kind(media.url, media_type=media.media_type)


def _reply(response: library.ModelResponse) -> Reply:
    if response.finish_reason == "content_filter":
        raise failures.refused()
    if response.finish_reason == "length":
        raise failures.truncated()
    # Gemini's "OTHER" is a stop that the model did not choose, and the library gives it no reason.
    was_stopped = (response.provider_details or {}).get("finish_reason") == "OTHER"
    if was_stopped or response.finish_reason == "error" or response.state != "complete":
        raise failures.broken_off()
    text = "".join(part.content for part in response.parts if isinstance(part, library.TextPart))
    calls = [ToolCall(call.tool_name, storable(call.args_as_json_str())) for call in response.tool_calls]
    usage = response.usage if response.usage.input_tokens else None
    return Reply(storable(text), calls, usage, response.provider_details or {}, _reasoning(response) if calls else None)


def _reasoning(response: library.ModelResponse) -> str | None:
    """The response as its provider wants it back, if it has thinking or signed calls. Its own id is left out."""
    if not any(isinstance(part, library.ThinkingPart) or _is_signed(part) for part in response.parts):
        return None
    parts = [part for part in response.parts if not isinstance(part, library.TextPart) or part.content.strip()]
    kept = replace(response, parts=parts, provider_response_id=None, provider_details=None, conversation_id=None)
    return library.ModelMessagesTypeAdapter.dump_json([kept]).decode()


def _is_signed(part: library.ModelResponsePart) -> bool:
    return "thought_signature" in (getattr(part, "provider_details", None) or ())


def _failure(error: Exception, model: Model) -> Failure:
    # The library fetches some links itself, and its errors for those have no type of their own. A link may be secret.
    if any(frame.f_code is download_item.__code__ for frame, _ in walk_tb(error.__traceback__)):
        problem = f"was not asked: a linked file could not be downloaded ({type(error).__name__})"
        return Failure(f"{problem}; give a public address that works, or the file's bytes", of_content=True)
    if isinstance(error, exceptions.ModelHTTPError):
        return replace(_http_failure(error, model), billed=error.in_stream)
    # boto3's error comes through unwrapped, and boto3 may not be installed.
    if isinstance(error, exceptions.ModelAuthenticationError) or type(error).__name__ == "NoCredentialsError":
        return Failure("has no credentials that its provider accepts; check the API key or cloud profile")
    # The HTTP library will not send such a header, and the clients report that as a broken connection.
    if any(type(cause).__name__ == "LocalProtocolError" for cause in _causes(error)):
        return Failure("was not asked: its API key or a header holds a line end or a space; check how it was copied")
    if isinstance(error, exceptions.ModelConnectionError) and error.phase in ("pool", "connect"):
        return failures.unreachable(server_of(model.base_url or "") or "its provider")
    if isinstance(error, exceptions.ContentFilterError):
        return failures.refused()
    if isinstance(error, exceptions.OutputTokenLimitExceeded):
        return failures.truncated()
    if isinstance(error, exceptions.UnexpectedModelBehavior):
        return failures.unreadable()
    if isinstance(error, exceptions.ModelAPIError) and not isinstance(error, exceptions.ModelRequestRejectedError):
        return failures.broken_off()
    failures.log_explanation(f"{type(error).__name__}: {error}", _keys(model))
    problem = f'failed in its client library ({type(error).__name__}); the log "handrail.models" has the reason'
    unsent = isinstance(error, exceptions.UserError | exceptions.ModelRequestRejectedError)
    return Failure(problem, billed=not unsent, of_content=True)


def _http_failure(error: exceptions.ModelHTTPError, model: Model) -> Failure:
    """The library knows what each provider means, which its status does not always say."""
    status = error.status_code
    if isinstance(error, exceptions.ModelQuotaExceededError):
        return failures.out_of_credit(status)
    if isinstance(error, exceptions.ModelContextWindowExceededError):
        return failures.too_long(status)
    if isinstance(error, exceptions.ModelAuthenticationError):
        return failures.denied(status)
    if isinstance(error, exceptions.ModelUnavailableError | exceptions.ModelRateLimitError):
        return failures.busy(status, error.retry_after)
    return failures.http_failure(status, error.retry_after, error.body, _keys(model))


def _causes(error: BaseException) -> Iterator[BaseException]:
    yield error
    if error.__cause__:
        yield from _causes(error.__cause__)


def _keys(model: Model) -> Iterator[object]:
    if (provider := model.provider) is not None:
        yield provider.credential_from_env()
        yield getattr(provider.client, "api_key", None)
