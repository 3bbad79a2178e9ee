"""A loopback server that plays the support turn's model, in OpenAI's Chat Completions and Responses forms.

It prints its address. `GET /requests` gives the latest requests' bodies, and forgets them.
"""

import json
import re
import socket
from collections import deque

from aiohttp import web

from benchmarks.peers import workload as c

bodies = deque(maxlen=100)


async def next_step(tools, last_result):
    """A call's name and arguments, or two Nones for the answer."""
    name, arguments = await c.decide("billing" if "refund" in tools else "triage", last_result)
    if name == "handoff":
        name, arguments = (name, {"agent": "billing"}) if name in tools else ("transfer_to_billing", {})
    return (None, None) if name == "final" else (name, json.dumps(arguments))


def pieces(text):
    """About a token each."""
    return re.findall(".{1,4}", text)


async def read(request):
    bodies.append(await request.text())
    return json.loads(bodies[-1])


def event_stream(frames):
    return web.Response(text="".join(f"{frame}\n\n" for frame in frames), content_type="text/event-stream")


async def chat(request):
    body = await read(request)
    tools = [tool["function"]["name"] for tool in body["tools"]]
    name, arguments = await next_step(tools, body["messages"][-1]["content"])
    head = {"id": c.new_id(), "created": 1, "model": body["model"]}
    usage = {"prompt_tokens": 100, "completion_tokens": 10, "total_tokens": 110}
    call = {"id": c.new_id(), "type": "function", "function": {"name": name, "arguments": arguments}}
    ending = {"index": 0, "finish_reason": "tool_calls" if name else "stop"}
    if not body.get("stream"):
        message = {"role": "assistant"} | ({"content": None, "tool_calls": [call]} if name else {"content": c.FINAL})
        choices = [ending | {"message": message}]
        return web.json_response(head | {"object": "chat.completion", "choices": choices, "usage": usage})
    if name:
        deltas = [{"role": "assistant", "tool_calls": [call | {"index": 0, "function": {"name": name}}]}]
        deltas += [{"tool_calls": [{"index": 0, "function": {"arguments": piece}}]} for piece in pieces(arguments)]
    else:
        deltas = [{"role": "assistant", "content": piece} for piece in pieces(c.FINAL)]
    chunks = [{"choices": [{"index": 0, "delta": delta, "finish_reason": None}]} for delta in deltas]
    chunks += [{"choices": [ending | {"delta": {}}]}, {"choices": [], "usage": usage}]
    lines = [json.dumps(head | {"object": "chat.completion.chunk"} | chunk) for chunk in chunks]
    return event_stream(f"data: {line}" for line in [*lines, "[DONE]"])


async def responses(request):
    body = await read(request)
    name, arguments = await next_step([tool["name"] for tool in body["tools"]], body["input"][-1].get("output"))
    item = {"id": c.new_id(), "status": "completed"}
    if name:
        item |= {"type": "function_call", "call_id": c.new_id(), "name": name, "arguments": arguments}
        opened = item | {"arguments": ""}
        middle = [("function_call_arguments.delta", {"delta": piece}) for piece in pieces(arguments)]
        middle.append(("function_call_arguments.done", {"name": name, "arguments": arguments}))
    else:
        part, at = {"type": "output_text", "text": c.FINAL, "annotations": []}, {"content_index": 0, "logprobs": []}
        item |= {"type": "message", "role": "assistant", "content": [part]}
        opened = item | {"content": []}
        middle = [("content_part.added", at | {"part": part | {"text": ""}})]
        middle += [("output_text.delta", at | {"delta": piece}) for piece in pieces(c.FINAL)]
        middle += [("output_text.done", at | {"text": c.FINAL}), ("content_part.done", at | {"part": part})]
    usage = {"input_tokens": 100, "output_tokens": 10, "total_tokens": 110}
    usage |= {"input_tokens_details": {"cached_tokens": 0}, "output_tokens_details": {"reasoning_tokens": 0}}
    whole = {"id": c.new_id(), "object": "response", "created_at": 1, "model": body["model"], "status": "completed"}
    whole |= {"output": [item], "usage": usage, "tools": [], "tool_choice": "auto", "parallel_tool_calls": True}
    if not body.get("stream"):
        return web.json_response(whole)
    events = [
        ("created", {"response": whole | {"status": "in_progress", "output": [], "usage": None}}),
        ("output_item.added", {"output_index": 0, "item": opened}),
        *((kind, data | {"output_index": 0, "item_id": item["id"]}) for kind, data in middle),
        ("output_item.done", {"output_index": 0, "item": item}),
        ("completed", {"response": whole}),
    ]
    numbered = [{"type": f"response.{kind}", "sequence_number": n, **data} for n, (kind, data) in enumerate(events)]
    return event_stream(f"event: {event['type']}\ndata: {json.dumps(event)}" for event in numbered)


async def requests(request):
    found = list(bodies)
    bodies.clear()
    return web.json_response(found)


if __name__ == "__main__":
    app = web.Application()
    app.add_routes([web.post("/chat/completions", chat), web.post("/responses", responses)])
    app.add_routes([web.get("/requests", requests)])
    listener = socket.create_server(("127.0.0.1", 0))
    print(f"http://127.0.0.1:{listener.getsockname()[1]}", flush=True)
    web.run_app(app, sock=listener, print=None, access_log=None)
