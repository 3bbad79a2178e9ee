"""An entry agent on the host: its card, and the SDK's two HTTP bindings behind the host's authentication and limits."""

from collections.abc import AsyncGenerator, Awaitable, Callable
from typing import Any

from a2a import types as a2a
from a2a.server.context import ServerCallContext
from a2a.server.request_handlers.response_helpers import build_error_response
from a2a.server.routes import create_agent_card_routes, create_jsonrpc_routes, create_rest_routes
from a2a.server.routes.common import ServerCallContextBuilder
from a2a.utils.constants import AGENT_CARD_WELL_KNOWN_PATH, PROTOCOL_VERSION_1_0, TransportProtocol
from a2a.utils.error_handlers import build_rest_error_payload
from a2a.utils.errors import ContentTypeNotSupportedError
from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse
from sse_starlette import EventSourceResponse
from sse_starlette.event import ensure_bytes
from starlette.routing import Route

from handrail.definitions.addresses import checked_url
from handrail.definitions.agent import Agent, agent_name
from handrail.definitions.graph import Node
from handrail.errors import invalid_config, suggestion
from handrail.host.host import CallerAccess
from handrail.host.sse import EventStream
from handrail.integrations.a2a import wire
from handrail.integrations.a2a.handler import Handler
from handrail.integrations.a2a.receiving import INPUT_MODES, contract_edges
from handrail.runtime.runtime import Runtime

Endpoint = Callable[[Request], Awaitable[Response]]


def publish(runtime: Runtime, agent: Agent[Any] | str, *, url: str | None = None) -> APIRouter:
    """The routes of an entry agent, under `/a2a/<agent>`, for `create_app(runtime, routers=[...])`.

    `url` is that endpoint as callers reach it, for the card. Without it, the card repeats the request's address.
    """
    name, entries = agent_name(agent), runtime.graph.entries
    if name not in entries:
        raise invalid_config(f'publish: "{name}" is not an entry agent{suggestion(name, entries)}')
    entry, path = runtime.graph.nodes[name], f"/a2a/{name}"
    public_url = None if url is None else checked_url(f"publish {name}", url)

    async def card(request: Request) -> Response:
        here = request.url.replace(path=request.scope.get("root_path", "") + path, query="")
        [route] = create_agent_card_routes(_card(entry, public_url or str(here)), cache_control="private, max-age=300")
        response: Response = await route.endpoint(request)
        return response

    handler, contexts = Handler(runtime, entry), _Contexts()
    rpc = [create_jsonrpc_routes(handler, each, contexts)[0] for each in (path, f"{path}/")]
    routes = [
        # The first agent that is published answers for the host as a whole.
        *(Route(f"{prefix}{AGENT_CARD_WELL_KNOWN_PATH}", card) for prefix in (path, "")),
        *rpc,
        *(each for each in create_rest_routes(handler, contexts, path_prefix=path) if isinstance(each, Route)),
    ]
    router = APIRouter(include_in_schema=False)
    for route in routes:
        endpoint = _guarded(route.endpoint, name, is_rpc=route in rpc)
        router.add_api_route(route.path, endpoint, methods=sorted(route.methods or ()))
    return router


def _guarded(endpoint: Endpoint, agent: str, *, is_rpc: bool) -> Callable[..., Awaitable[Response]]:
    async def serve(request: Request, access: CallerAccess) -> Response:
        access.check_entry(agent)
        # Checked before anything begins, as every operation ends by reading a task.
        access.require("read", "operate")
        if not wire.media_type(request.headers.get("content-type", wire.JSON)).endswith("json"):
            error = ContentTypeNotSupportedError(f"the request's Content-Type must be {wire.JSON}")
            if is_rpc:
                return JSONResponse(build_error_response(None, error))
            return JSONResponse({"error": build_rest_error_payload(error)["error"] | {"code": 415}}, 415)
        request.state.access = access
        response = await endpoint(request)
        if isinstance(response, EventSourceResponse):
            return EventStream(request, _frames(response))
        return response

    return serve


async def _frames(response: EventSourceResponse) -> AsyncGenerator[bytes]:
    async for event in response.body_iterator:
        yield ensure_bytes(event, "\n")


class _Contexts(ServerCallContextBuilder):
    def build(self, request: Request) -> ServerCallContext:
        version = {"a2a-version": request.headers.get("a2a-version", "")}
        return ServerCallContext(state={"access": request.state.access, "headers": version})


def _card(entry: Node, url: str) -> a2a.AgentCard:
    edges = contract_edges(entry)
    extension = a2a.AgentExtension(
        uri=wire.EXTENSION, description="Judges handoff packets, and starts nothing for a message id that it has seen."
    )
    extension.params.update({"targets": list(edges)})
    skills = [
        a2a.AgentSkill(id=node.name, name=node.name, description=node.agent.description or node.name, tags=[tag])
        for node, tag in ((entry, "conversation"), *((edge.target, "packet") for edge in edges.values()))
    ]
    return a2a.AgentCard(
        name=entry.name,
        description=skills[0].description,
        version=entry.agent.version,
        supported_interfaces=[
            a2a.AgentInterface(url=url, protocol_binding=binding.value, protocol_version=PROTOCOL_VERSION_1_0)
            for binding in (TransportProtocol.JSONRPC, TransportProtocol.HTTP_JSON)
        ],
        capabilities=a2a.AgentCapabilities(streaming=True, push_notifications=False, extensions=[extension]),
        security_schemes={"bearer": a2a.SecurityScheme(http_auth_security_scheme={"scheme": "Bearer"})},
        security_requirements=[{"schemes": {"bearer": {}}}],
        default_input_modes=INPUT_MODES,
        default_output_modes=["text/plain", wire.JSON],
        skills=skills,
    )
