"""One call of an agent's model."""

from pydantic_core import from_json

from handrail.definitions.model import ModelRequest, ModelResponse
from handrail.engine import account
from handrail.engine.deployment import Offer, with_guidance
from handrail.engine.execution import Execution, Fatal, Objection, log
from handrail.engine.feed import AgentText
from handrail.engine.ids import call_id
from handrail.errors import HandrailError, ModelError
from handrail.journal import entries as e
from handrail.journal.run import Lane
from handrail.messages import ToolCall, storable, text_bytes

MAX_CALLS_PER_RESPONSE = 1024
# Beside a missing key, these are how a remote agent fails.
_KEPT_CODES = ("INVALID_CONFIG", "HANDOFF_REJECTED", "PERMISSION_DENIED", "TIMEOUT")


async def ask_model(x: Execution, lane: Lane) -> None:
    offer = x.offer(lane)
    agent = offer.node.agent
    if offer.node.model_grant not in offer.authority.grants:
        raise HandrailError("PERMISSION_DENIED", f'agent {agent.name} is not granted "{offer.node.model_grant}"')
    if agent.hooks:
        account.check_count(x, "model")
        if lane.began_ms is None:
            await x.notify(lane, "before_execution")
        await x.notify(lane, "before_step")
    instructions = offer.instructions if isinstance(agent.instructions, str) else await _instructions(x, offer)
    request = _request(x, lane, offer, instructions)
    if agent.hooks:
        await x.notify(lane, "before_model_call", request=request)
    model = x.deployment.models[agent.name]
    worst = model.worst_cost(request)
    await account.admit(x, lane, "model", worst)
    x.add(e.Asked(worst, x.active_ms, lane.id))
    await x.writer.flush()
    held = bool(agent.output_guards or agent.must_handoff)
    stream = AgentText(x.feed, agent.name) if x.feed.streaming and not (held or lane.id) else None
    try:
        response = await model.respond(request, stream)
    except Exception as error:
        if stream:
            stream.discard()
        raise _failure(x, lane, error) from None
    _record(x, lane, response, held)


async def _instructions(x: Execution, offer: Offer) -> str:
    node = offer.node
    assert callable(node.agent.instructions)
    try:
        text = await x.call(f"{node.name}'s instructions", node.agent.instructions, x.context(node.name))
    except Objection as objection:
        raise HandrailError("INVALID_CONFIG", str(objection)) from None
    if not isinstance(text, str):
        raise HandrailError(
            "INVALID_CONFIG", f"agent {node.name}: instructions returned {type(text).__name__}, not text"
        )
    return with_guidance(storable(text), offer.guidance)


def _request(x: Execution, lane: Lane, offer: Offer, instructions: str) -> ModelRequest:
    node, view = offer.node, x.thread.view_of(lane)
    size = offer.size + view.size
    if instructions is not offer.instructions:
        size += text_bytes(instructions) - text_bytes(offer.instructions)
    account.check_size(x, node.name, size)
    output = node.output or (
        None if lane.id else x.deployment.graph.nodes[x.run.progress.output_of or node.name].output
    )
    return ModelRequest(
        node.name,
        instructions,
        offer.tools,
        view.transcript,
        lane.step,
        node.agent.settings or {},
        output.schema if output and not node.agent.must_handoff else None,
        node.agent.must_handoff and bool(offer.tools),
        dict(lane.continuations),
        size,
    )


def _failure(x: Execution, lane: Lane, error: Exception) -> HandrailError:
    if not isinstance(error, HandrailError):
        log.error("%s's model failed in run %s", lane.agent, x.run.id, exc_info=error)
        error = ModelError(f"its model raised {type(error).__name__}; the log says why", billed=True)
    if not (isinstance(error, ModelError) and error.billed):
        x.add(e.Unbilled(lane.id))
    message = f"agent {lane.agent}: {storable(error.message)}"
    if lane.corrections and (last := x.thread.view_of(lane).transcript[-1]).kind == "note":
        return HandrailError(
            "INVALID_OUTPUT", f"{lane.agent} was told: {last.content} Then asking it failed. {message}"
        )
    return HandrailError(error.code if error.code in _KEPT_CODES else "MODEL_FAILED", message, error.reason)


def _record(x: Execution, lane: Lane, response: ModelResponse, held: bool) -> None:
    asked, first = response.calls, x.thread.facts.calls + 1
    if len(asked) > MAX_CALLS_PER_RESPONSE:
        raise Fatal(
            "LIMIT_EXCEEDED", f"{lane.agent} made {len(asked)} calls at once; {MAX_CALLS_PER_RESPONSE} is the most"
        )
    calls = [
        ToolCall(storable(call.name), _arguments(call), call_id(number)) for number, call in enumerate(asked, first)
    ]
    # Guards judge answers. Text beside a call is none, so a guarded agent's could never pass them.
    text = "" if calls and x.deployment.graph.nodes[lane.agent].agent.output_guards else storable(response.text)
    tokens = (response.input_tokens, response.output_tokens, response.cached_tokens)
    x.add(e.Responded(text, tuple(calls), response.cost_micros, tokens, response.continuation, held, lane.id))


def _arguments(call: ToolCall) -> str:
    """Nesting past the 200 levels that pydantic parses is made malformed before anything else meets it."""
    arguments = storable(call.arguments) or "{}"
    if len(arguments) > 200:
        try:
            from_json(arguments)
        except ValueError as error:
            return "(nested too deeply)" if "recursion limit" in str(error) else arguments
    return arguments
