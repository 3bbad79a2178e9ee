"""Every route, tried by every kind of caller."""

from typing import NamedTuple

import pytest

from tests.host.serving import Visitor

CAPABILITIES = ("submit", "read", "approve", "operate")
READ, SUBMIT, STAFF = ["read", "operate"], ["submit"], ["operate"]
ANSWER = ["approve", "operate"]


class Route(NamedTuple):
    """It is tried on a thread of Ann's that began with `text`. Each of `allowed` is a set of capabilities that
    lets Ann in. `foreign` is what another principal gets with all but operate, and `staff` what an operator gets."""

    method: str
    path: str
    allowed: list
    body: object = None
    text: str = "close it"
    foreign: int = 404
    staff: int = 200


def ag_ui(**more):
    return {"threadId": "{thread}", "runId": "r", "messages": [{"id": "m", "role": "user", "content": "hi"}], **more}


def ai_sdk(role, part):
    return {"id": "{thread}", "messages": [{"id": "m", "role": role, "parts": [part]}]}


DIGEST = {"digest": "{digest}"}
CHAT = {"allowed": ["submit,read", "submit,operate"], "text": "hi", "staff": 403}
CONFIRM = {"allowed": ["submit,read,approve", "submit,operate"], "staff": 403}
RESUME = [{"interruptId": "{wait_id}", "status": "resolved", "payload": {"approved": True}}]
RESPONDED = {"type": "dynamic-tool", "state": "approval-responded", "approval": {"id": "{wait_id}", "approved": True}}
ROUTES = [
    Route("POST", "/v1/runs", SUBMIT, {"agent": "triage", "input": "hi", "thread": "{thread}"}, "hi", staff=403),
    Route("GET", "/v1/runs/{run}", READ),
    Route("GET", "/v1/runs/{run}/events", READ, text="hi"),
    Route("POST", "/v1/runs/{run}/cancel", ["submit", "operate"]),
    Route("GET", "/v1/threads", READ, foreign=200),
    Route("GET", "/v1/threads?principal=ann", READ, foreign=403),
    Route("GET", "/v1/threads/{thread}", READ),
    Route("POST", "/v1/threads/{thread}/messages", SUBMIT, {"input": "hi", "default": "triage"}, "hi", staff=403),
    Route("GET", "/v1/threads/{thread}/messages", READ),
    Route("GET", "/v1/threads/{thread}/messages?as_seen_by=triage", STAFF, foreign=403),
    Route("GET", "/v1/threads/{thread}/timeline", READ),
    Route("GET", "/v1/threads/{thread}/audit", STAFF, foreign=403),
    Route("GET", "/v1/waits", READ, foreign=200),
    Route("GET", "/v1/waits?principal=ann", READ, foreign=403),
    Route("POST", "/v1/waits/{wait_id}/approve", ANSWER, DIGEST),
    Route("POST", "/v1/waits/{wait_id}/approve?wait=true", ["approve,read", "operate"], DIGEST),
    Route("POST", "/v1/waits/{wait_id}/approve", [], DIGEST, "refund it"),
    Route("POST", "/v1/waits/{wait_id}/reject", ANSWER),
    Route("POST", "/v1/waits/{wait_id}/reject", STAFF, text="refund it"),
    Route("POST", "/v1/waits/{wait_id}/resolve", [], {"done": True}, "wire it", foreign=403),
    Route("POST", "/v1/waits/{wait_id}/reply", [], {"text": "hi"}, "human", foreign=403),
    Route("POST", "/v1/waits/{wait_id}/release", [], {"to": "faq"}, "human", foreign=403),
    Route("GET", "/v1/tools", READ, foreign=200),
    Route("POST", "/v1/ag-ui/{agent}", body=ag_ui(), **CHAT),
    Route("POST", "/v1/ag-ui/{agent}", body=ag_ui(resume=RESUME), **CONFIRM),
    Route("POST", "/v1/ag-ui/{agent}", [], ag_ui(resume=RESUME), "refund it", staff=403),
    Route("POST", "/v1/ai-sdk/{agent}", body=ai_sdk("user", {"type": "text", "text": "hi"}), **CHAT),
    Route("POST", "/v1/ai-sdk/{agent}", body=ai_sdk("assistant", RESPONDED), **CONFIRM),
    Route("POST", "/v1/ai-sdk/{agent}", [], ai_sdk("assistant", RESPONDED), "refund it", staff=403),
    # To anyone else, Ann's thread is like a new chat, which has nothing to resume.
    Route("GET", "/v1/ai-sdk/{agent}/{thread}/stream", READ, foreign=204, staff=204),
]


def filled(value, names):
    if isinstance(value, dict):
        return {key: filled(each, names) for key, each in value.items()}
    if isinstance(value, list):
        return [filled(each, names) for each in value]
    return value.format(**names) if isinstance(value, str) else value


async def test_the_table_has_every_route(site):
    paths = (await site.http.get("/openapi.json")).json()["paths"]
    served = {(method.upper(), path) for path, methods in paths.items() for method in methods}
    tried = {(route.method, route.path.partition("?")[0]) for route in ROUTES}
    assert served == tried | {("GET", "/healthz"), ("GET", "/readyz")}


@pytest.mark.parametrize("route", ROUTES, ids=lambda route: f"{route.method} {route.path} on {route.text}")
async def test_a_route_lets_in_only_those_whom_it_should(site, route):
    async def status(visitor, sees_ann=True):
        result = await site.runtime.run("triage", route.text, principal="ann")
        names = {"run": result.run, "thread": result.thread, "agent": "triage"}
        for wait in result.waiting:
            names |= {"wait_id": wait.id, "digest": wait.digest}
        before = await site.runtime.timeline(result.thread)
        path, body = filled(route.path, names), filled(route.body, names)
        async with site.http.stream(route.method, path, json=body, headers=visitor.headers) as response:
            if not (response.is_success and sees_ann):
                assert result.thread.encode() not in await response.aread() or response.is_error
                assert await site.runtime.timeline(result.thread) == before
        return response.status_code

    assert await status(Visitor(site.http, "hr_unknown")) == 401
    nobody = Visitor(site.http, "")
    nobody.headers = {}
    assert await status(nobody) == 401
    for can in dict.fromkeys((*CAPABILITIES, *route.allowed, "submit,read", "submit,read,approve")):
        is_allowed = any(set(needs.split(",")) <= set(can.split(",")) for needs in route.allowed)
        assert await status(await site.user(can)) == (200 if is_allowed else 403), can
    assert await status(await site.staff()) == route.staff
    assert await status(await site.user(subject="bob"), sees_ann=False) == route.foreign
    for subject in ("ann", "lead"):
        stranger = await site.user(",".join(CAPABILITIES), subject=subject, tenant="other")
        names_an_object = "{thread}" in route.path or route.method == "POST" or "{run}" in route.path
        expected = 204 if route.foreign == 204 else 404 if names_an_object else 200
        assert await status(stranger, sees_ann=False) == expected
