"""Each provider's wire format, with the rules by which it refuses a request.

A dialect's `read` raises `Illegal` or returns what the request holds; `whole` and `events` write an answer.
The rules come from the vendors' documentation and client libraries, not from live services.
"""

import json
import re
import struct
from base64 import b64encode, urlsafe_b64decode
from dataclasses import dataclass, field
from hashlib import sha256
from itertools import pairwise
from zlib import crc32

NAME = r"[a-zA-Z0-9_-]{1,64}"


class Illegal(Exception):
    pass


def need(holds, rule):
    if not holds:
        raise Illegal(rule)


@dataclass
class Answer:
    """`calls` are pairs of a tool's name and its arguments. `finish` is "stop", "length" or "refusal"."""

    text: str = ""
    calls: list = field(default_factory=list)
    thinking: str = ""
    finish: str = "stop"
    input_tokens: int = 1000
    output_tokens: int = 100
    cached_tokens: int = 0
    signature: str = ""
    serial: int = 0


@dataclass
class Seen:
    """A legal request. `head` is its instructions and tools; cache markers are taken out of it and `messages`."""

    body: dict
    head: list
    messages: list
    tools: list
    forced: bool
    raw: str = ""
    headers: dict = field(default_factory=dict)

    def signature(self, upto=None):
        return sha256(json.dumps([self.head, self.messages[:upto]]).encode()).hexdigest()

    def extends(self, earlier):
        return self.pieces()[: len(earlier.pieces())] == earlier.pieces()

    def pieces(self):
        """The prompt part by part, since some providers join a speaker's successive messages into one."""
        pieces = [json.dumps(self.head)]
        for message in self.messages:
            key = next((key for key in ("content", "parts") if isinstance(message.get(key), list)), None)
            pieces += [json.dumps(message | {key: part}) for part in message.get(key) or [None]]
        return pieces


def unmarked(value):
    if isinstance(value, dict):
        return {key: unmarked(item) for key, item in value.items() if key != "cache_control"}
    if isinstance(value, list):
        return [unmarked(item) for item in value if not (isinstance(item, dict) and "cachePoint" in item)]
    return value


def need_names(names, pattern=NAME):
    need(all(re.fullmatch(pattern, name) for name in names), f"names and ids match {pattern}")
    need(len(set(names)) == len(names), "names and ids are unique")


def need_object_schema(schema, strict=False):
    need(schema.get("type") == "object" and not {"anyOf", "oneOf", "allOf"} & set(schema), "a schema is an object")
    if strict:
        need(schema.get("additionalProperties") is False, "a strict schema allows no other properties")
        need(set(schema.get("required", ())) == set(schema.get("properties", ())), "a strict schema requires all")


def need_object_text(arguments):
    try:
        need(isinstance(json.loads(arguments), dict), "arguments are an object")
    except ValueError:
        raise Illegal("arguments are JSON") from None


def as_text(arguments):
    return arguments if isinstance(arguments, str) else json.dumps(arguments)


def halves(text):
    return [half for half in (text[: len(text) // 2], text[len(text) // 2 :]) if half]


def sse(data, named=False):
    return ((f"event: {data['type']}\n" if named else "") + f"data: {json.dumps(data)}\n\n").encode()


class Chat:
    stream_type = "text/event-stream"
    call_id = r".{1,40}"
    allows_empty_lists = False

    def read(self, body):
        functions = [tool["function"] for tool in body.get("tools", ())]
        need(body.get("tools") != [] and len(functions) <= 128, "1 to 128 tools")
        need(functions or not body.get("tool_choice"), "tool_choice needs tools")
        need_names([function["name"] for function in functions])
        for function in functions:
            need_object_schema(function["parameters"], function.get("strict"))
        system = [message for message in body["messages"] if message["role"] in ("system", "developer")]
        messages = body["messages"][len(system) :]
        need(messages, "at least one message")
        unanswered = []
        for message in messages:
            if message["role"] == "tool":
                need(message["tool_call_id"] in unanswered, "a tool message answers a call just before it")
                unanswered.remove(message["tool_call_id"])
                continue
            need(not unanswered, "every call is answered")
            need(self.allows_empty_lists or [] not in message.values(), "no empty tool_calls or content")
            need(message.get("content") or message.get("tool_calls"), "no empty message")
            unanswered = [call["id"] for call in message.get("tool_calls", ())]
            need_names(unanswered, self.call_id)
            for call in message.get("tool_calls", ()):
                need_names([call["function"]["name"]])
                need_object_text(call["function"]["arguments"])
        need(not unanswered, "every call is answered")
        forced = body.get("tool_choice") in ("required", "any")
        return Seen(body, [system, functions], messages, [function["name"] for function in functions], forced)

    def envelope(self, kind, choices, answer=None):
        data = {"id": "chatcmpl-1", "object": kind, "created": 1, "model": "m", "choices": choices}
        if answer:
            data["usage"] = {
                "prompt_tokens": answer.input_tokens,
                "completion_tokens": answer.output_tokens,
                "total_tokens": answer.input_tokens + answer.output_tokens,
                "prompt_tokens_details": {"cached_tokens": answer.cached_tokens},
            }
        return data

    def finish(self, answer):
        usual = "tool_calls" if answer.calls else "stop"
        return {"stop": usual, "length": "length", "refusal": "content_filter"}[answer.finish]

    def calls(self, answer):
        return [
            {"index": n, "id": f"call_{n}", "type": "function", "function": {"name": name, "arguments": as_text(args)}}
            for n, (name, args) in enumerate(answer.calls)
        ]

    def thinking(self, answer):
        return {"reasoning_content": answer.thinking} if answer.thinking else {}

    def whole(self, answer):
        message = {"role": "assistant", "content": answer.text or None, **self.thinking(answer)}
        if answer.calls:
            message["tool_calls"] = self.calls(answer)
        choice = {"index": 0, "message": message, "finish_reason": self.finish(answer)}
        return self.envelope("chat.completion", [choice], answer)

    def call_deltas(self, call):
        yield call | {"function": call["function"] | {"arguments": ""}}
        for half in halves(call["function"]["arguments"]):
            yield {"index": call["index"], "function": {"arguments": half}}

    def events(self, answer):
        deltas = [{"role": "assistant", **self.thinking(answer)}, *({"content": half} for half in halves(answer.text))]
        deltas += [{"tool_calls": [delta]} for call in self.calls(answer) for delta in self.call_deltas(call)]
        kind = "chat.completion.chunk"
        for delta in deltas:
            yield sse(self.envelope(kind, [{"index": 0, "delta": delta, "finish_reason": None}]))
        yield sse(self.envelope(kind, [{"index": 0, "delta": {}, "finish_reason": self.finish(answer)}]))
        yield sse(self.envelope(kind, [], answer))
        yield b"data: [DONE]\n\n"


class Mistral(Chat):
    call_id = r"[a-zA-Z0-9]{9}"
    allows_empty_lists = True

    def read(self, body):
        seen = super().read(body)
        roles = [message["role"] for message in seen.messages]
        need(("tool", "user") not in pairwise(roles), "no user message directly after a tool result")
        need(roles[-1] in ("user", "tool"), "ends on a user or tool message")
        return seen

    def thinking(self, answer):
        if not answer.thinking:
            return {}
        return {"content": [{"type": "thinking", "thinking": [{"type": "text", "text": answer.thinking}]}]}

    def whole(self, answer):
        whole = super().whole(answer)
        if answer.thinking and answer.text:
            whole["choices"][0]["message"]["content"].append({"type": "text", "text": answer.text})
        return whole

    def call_deltas(self, call):
        yield call


class ChatAndMistral(Mistral):
    """For a client that may meet any server that speaks Chat Completions."""

    allows_empty_lists = False


class Responses:
    stream_type = "text/event-stream"

    def __init__(self):
        self.reasoning_of = {}

    def read(self, body):
        tools, items = body.get("tools", []), body["input"]
        need_names([tool["name"] for tool in tools])
        for tool in tools:
            need_object_schema(tool["parameters"], tool.get("strict"))
        ids = [item["id"] for item in items if item.get("id")]
        need(len(set(ids)) == len(ids), "no repeated item id")
        need(set(ids) <= set(self.reasoning_of), "no foreign or invented item id")
        for issued, reasoning in self.reasoning_of.items():
            need(not reasoning or (issued in ids) == (reasoning in ids), "reasoning and its items go together")
        unanswered = []
        for item in items:
            if item.get("type") == "reasoning":
                need(body.get("store", True) or item.get("encrypted_content"), "unstored reasoning is sent encrypted")
            elif item.get("type") == "function_call":
                need_names([item["name"]])
                need_object_text(item["arguments"])
                need(1 <= len(item["call_id"]) <= 64, "a call id has 1 to 64 characters")
                unanswered.append(item["call_id"])
            elif item.get("type") == "function_call_output":
                need(item["call_id"] in unanswered, "an output answers a call")
                unanswered.remove(item["call_id"])
            else:
                need(item["content"], "no empty message")
        need(items and not unanswered, "every call is answered")
        names = [tool["name"] for tool in tools]
        return Seen(body, [body.get("instructions"), tools], items, names, body.get("tool_choice") == "required")

    def items(self, answer):
        items, serial = [], answer.serial
        if answer.thinking:
            summary = [{"type": "summary_text", "text": answer.thinking}]
            items.append({"type": "reasoning", "id": f"rs_{serial}", "summary": summary, "encrypted_content": "sealed"})
        if answer.text:
            content = [{"type": "output_text", "text": answer.text, "annotations": []}]
            message = {"type": "message", "id": f"msg_{serial}", "role": "assistant", "status": "completed"}
            items.append(message | {"content": content})
        for n, (name, arguments) in enumerate(answer.calls):
            call = {"type": "function_call", "id": f"fc_{serial}_{n}", "call_id": f"call_{n}", "name": name}
            items.append(call | {"arguments": as_text(arguments), "status": "completed"})
        self.reasoning_of |= {item["id"]: answer.thinking and f"rs_{serial}" for item in items}
        return items

    def whole(self, answer):
        reason = {"stop": None, "length": "max_output_tokens", "refusal": "content_filter"}[answer.finish]
        return {
            "id": f"resp_{answer.serial}",
            "object": "response",
            "created_at": 1,
            "model": "gpt-5.4-mini",
            "status": "incomplete" if reason else "completed",
            "incomplete_details": reason and {"reason": reason},
            "output": self.items(answer),
            "parallel_tool_calls": True,
            "tool_choice": "auto",
            "tools": [],
            "usage": {
                "input_tokens": answer.input_tokens,
                "output_tokens": answer.output_tokens,
                "total_tokens": answer.input_tokens + answer.output_tokens,
                "input_tokens_details": {"cached_tokens": answer.cached_tokens},
                "output_tokens_details": {"reasoning_tokens": 0},
            },
        }

    def events(self, answer):
        whole = self.whole(answer)
        begun = whole | {"output": [], "status": "in_progress", "usage": None, "incomplete_details": None}
        events = [("created", {"response": begun})]
        for index, item in enumerate(whole["output"]):
            at = {"output_index": index, "item_id": item["id"]}
            empty = {"reasoning": {"summary": []}, "message": {"content": []}, "function_call": {"arguments": ""}}
            events.append(("output_item.added", at | {"item": item | empty[item["type"]]}))
            if item["type"] == "reasoning":
                events.append(("reasoning_summary_part.added", at | {"summary_index": 0, "part": item["summary"][0]}))
            elif item["type"] == "message":
                at |= {"content_index": 0, "logprobs": []}
                events += [("output_text.delta", at | {"delta": half}) for half in halves(answer.text)]
            else:
                events += [
                    ("function_call_arguments.delta", at | {"delta": half}) for half in halves(item["arguments"])
                ]
            events.append(("output_item.done", at | {"item": item}))
        events.append((whole["status"], {"response": whole}))
        for number, (kind, data) in enumerate(events):
            yield sse({"type": f"response.{kind}", "sequence_number": number, **data}, named=True)


class Anthropic:
    stream_type = "text/event-stream"

    def read(self, body):
        tools, messages = unmarked(body.get("tools", [])), unmarked(body["messages"])
        forced = body.get("tool_choice", {}).get("type") in ("any", "tool")
        seen = Seen(body, [unmarked(body.get("system")), tools], messages, [tool["name"] for tool in tools], forced)
        need_names(seen.tools, r"[a-zA-Z0-9_-]{1,128}")
        need(not (forced and body.get("thinking", {}).get("type") == "enabled"), "thinking rules out forced tools")
        need(json.dumps(body).count('"cache_control"') <= 4, "at most four cache markers")
        for tool in tools:
            need_object_schema(tool["input_schema"])
        need(messages[0]["role"] == messages[-1]["role"] == "user", "begins and ends with the user")
        ids, unanswered = [], []
        for index, message in enumerate(messages):
            blocks = message["content"]
            need(blocks, "no empty message")
            need([block.get("tool_use_id") for block in blocks[: len(unanswered)]] == unanswered, "results come next")
            need(sum(block["type"] == "tool_result" for block in blocks) == len(unanswered), "a result has a call")
            unanswered = [block["id"] for block in blocks if block["type"] == "tool_use"]
            ids += unanswered
            for block in blocks:
                for part in block["content"] if isinstance(block.get("content"), list) else [block]:
                    need(part["type"] != "text" or part["text"].strip(), "no empty text")
                if block["type"] == "thinking":
                    need(block["signature"] == seen.signature(index), "thinking is tied to all that came before")
                if block["type"] == "tool_use":
                    need_names([block["name"]], r"[a-zA-Z0-9_-]{1,128}")
                    need(isinstance(block["input"], dict), "input is an object")
        need_names(ids, r"[a-zA-Z0-9_-]+")
        return seen

    def whole(self, answer):
        blocks = [{"type": "thinking", "thinking": answer.thinking, "signature": answer.signature}] * bool(
            answer.thinking
        )
        blocks += [{"type": "text", "text": answer.text}] * bool(answer.text)
        blocks += [
            {"type": "tool_use", "id": f"toolu_{n}", "name": name, "input": arguments}
            for n, (name, arguments) in enumerate(answer.calls)
        ]
        usual = "tool_use" if answer.calls else "end_turn"
        return {
            "id": f"msg_anthropic_{answer.serial}",
            "type": "message",
            "role": "assistant",
            "model": "claude-sonnet-4-5",
            "content": blocks,
            "stop_reason": {"stop": usual, "length": "max_tokens", "refusal": "refusal"}[answer.finish],
            "usage": {
                "input_tokens": answer.input_tokens - answer.cached_tokens,
                "cache_read_input_tokens": answer.cached_tokens,
                "output_tokens": answer.output_tokens,
            },
        }

    def events(self, answer):
        whole = self.whole(answer)
        events = [{"type": "message_start", "message": whole | {"content": [], "stop_reason": None}}]
        for index, block in enumerate(whole["content"]):
            if block["type"] == "thinking":
                empty = {"thinking": "", "signature": ""}
                deltas = [{"type": f"{key}_delta", key: block[key]} for key in empty]
            elif block["type"] == "text":
                empty, deltas = {"text": ""}, [{"type": "text_delta", "text": half} for half in halves(block["text"])]
            else:
                pieces = halves(as_text(block["input"]))
                empty, deltas = {"input": {}}, [{"type": "input_json_delta", "partial_json": half} for half in pieces]
            events.append({"type": "content_block_start", "index": index, "content_block": block | empty})
            events += [{"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas]
            events.append({"type": "content_block_stop", "index": index})
        events.append(
            {"type": "message_delta", "delta": {"stop_reason": whole["stop_reason"]}, "usage": whole["usage"]}
        )
        return [sse(event, named=True) for event in (*events, {"type": "message_stop"})]


class Gemini:
    stream_type = "text/event-stream"
    name = r"[a-zA-Z_][a-zA-Z0-9_.:-]{0,63}"

    def read(self, body):
        tools = [function for tool in body.get("tools", ()) for function in tool["functionDeclarations"]]
        turns = body["contents"]
        forced = body.get("toolConfig", {}).get("functionCallingConfig", {}).get("mode") == "ANY"
        seen = Seen(body, [body.get("systemInstruction"), tools], turns, [tool["name"] for tool in tools], forced)
        need_names(seen.tools, self.name)
        unanswered, previous = [], None
        for index, turn in enumerate(turns):
            parts = turn["parts"]
            need(parts and all(part and part.get("text") != "" for part in parts), "no empty parts")
            results = [part["functionResponse"]["name"] for part in parts if "functionResponse" in part]
            need(results == unanswered, "results follow their calls")
            need(not results or len(results) == len(parts), "no text beside results")
            calls = [part for part in parts if "functionCall" in part]
            unanswered = [call["functionCall"]["name"] for call in calls]
            if calls:
                need(previous == "user", "a call follows a user or result turn")
                need_names(set(unanswered), self.name)
                signatures = {urlsafe_b64decode(part.get("thoughtSignature", "")).decode() for part in calls}
                accepted = {seen.signature(index), "skip_thought_signature_validator"}
                need(signatures & accepted and signatures <= {"", *accepted}, "calls have their signature")
            previous = turn["role"]
        need(previous == "user" and not unanswered, "ends with the user")
        return seen

    def parts(self, answer, texts):
        calls = [{"functionCall": {"name": name, "args": arguments}} for name, arguments in answer.calls]
        if calls and answer.thinking:
            calls[0]["thoughtSignature"] = b64encode(answer.signature.encode()).decode()
        thoughts = [{"text": answer.thinking, "thought": True}] * bool(answer.thinking)
        return [*thoughts, *({"text": text} for text in texts if text), *calls]

    def envelope(self, parts, answer=None):
        data = {"candidates": [{"content": {"role": "model", "parts": parts}}], "modelVersion": "gemini-3-pro-preview"}
        if answer:
            reasons = {"stop": "STOP", "length": "MAX_TOKENS", "refusal": "SAFETY"}
            data["candidates"][0]["finishReason"] = reasons[answer.finish]
            data["usageMetadata"] = {
                "promptTokenCount": answer.input_tokens,
                "candidatesTokenCount": answer.output_tokens,
                "cachedContentTokenCount": answer.cached_tokens,
            }
        return data

    def whole(self, answer):
        return self.envelope(self.parts(answer, [answer.text]), answer)

    def events(self, answer):
        parts = self.parts(answer, halves(answer.text))
        return [*(sse(self.envelope([part])) for part in parts), sse(self.envelope([], answer))]


class Bedrock:
    stream_type = "application/vnd.amazon.eventstream"

    def read(self, body):
        configuration = unmarked(body.get("toolConfig", {}))
        tools, messages = [tool["toolSpec"] for tool in configuration.get("tools", ())], unmarked(body["messages"])
        forced = "any" in configuration.get("toolChoice", {})
        seen = Seen(body, [unmarked(body.get("system")), tools], messages, [tool["name"] for tool in tools], forced)
        need_names(seen.tools)
        for tool in tools:
            need_object_schema(tool["inputSchema"]["json"])
            need(tool.get("description") != "", "no empty description")
        roles = [message["role"] for message in messages]
        need(roles == ["user", "assistant"] * (len(roles) // 2) + ["user"], "roles alternate")
        unanswered = []
        for index, message in enumerate(messages):
            blocks = message["content"]
            results = [block["toolResult"] for block in blocks if "toolResult" in block]
            need([result["toolUseId"] for result in results] == unanswered, "results follow their calls")
            parts = [*blocks, *(part for result in results for part in result["content"])]
            need(blocks and all(part.get("text", "x").strip() for part in parts), "no blank text")
            calls = [block["toolUse"] for block in blocks if "toolUse" in block]
            need(tools or not calls, "tool history needs a tool configuration")
            need(all(isinstance(call["input"], dict) for call in calls), "input is an object")
            need_names({call["name"] for call in calls})
            need_names(unanswered := [call["toolUseId"] for call in calls])
            for thought in (block["reasoningContent"] for block in blocks if "reasoningContent" in block):
                need(thought["reasoningText"]["signature"] == seen.signature(index), "thinking is tied to its prompt")
        return seen

    def whole(self, answer):
        thought = {"reasoningContent": {"reasoningText": {"text": answer.thinking, "signature": answer.signature}}}
        blocks = [thought] * bool(answer.thinking) + [{"text": answer.text}] * bool(answer.text)
        blocks += [
            {"toolUse": {"toolUseId": f"tooluse_{n}", "name": name, "input": arguments}}
            for n, (name, arguments) in enumerate(answer.calls)
        ]
        usual = "tool_use" if answer.calls else "end_turn"
        return {
            "output": {"message": {"role": "assistant", "content": blocks}},
            "stopReason": {"stop": usual, "length": "max_tokens", "refusal": "content_filtered"}[answer.finish],
            "usage": {
                "inputTokens": answer.input_tokens - answer.cached_tokens,
                "cacheReadInputTokens": answer.cached_tokens,
                "outputTokens": answer.output_tokens,
                "totalTokens": answer.input_tokens + answer.output_tokens,
            },
            "metrics": {"latencyMs": 1},
        }

    def frame(self, kind, data):
        fields = {":event-type": kind, ":content-type": "application/json", ":message-type": "event"}
        headers = b"".join(
            struct.pack(f">B{len(key)}sBH{len(value)}s", len(key), key.encode(), 7, len(value), value.encode())
            for key, value in fields.items()
        )
        payload = json.dumps(data).encode()
        prelude = struct.pack(">II", 16 + len(headers) + len(payload), len(headers))
        frame = prelude + struct.pack(">I", crc32(prelude)) + headers + payload
        return frame + struct.pack(">I", crc32(frame))

    def events(self, answer):
        whole = self.whole(answer)
        yield self.frame("messageStart", {"role": "assistant"})
        for index, block in enumerate(whole["output"]["message"]["content"]):
            at = {"contentBlockIndex": index}
            if "text" in block:
                deltas = [{"text": half} for half in halves(block["text"])]
            elif call := block.get("toolUse"):
                start = {"toolUse": {"toolUseId": call["toolUseId"], "name": call["name"]}}
                yield self.frame("contentBlockStart", at | {"start": start})
                deltas = [{"toolUse": {"input": half}} for half in halves(as_text(call["input"]))]
            else:
                thought = block["reasoningContent"]["reasoningText"]
                deltas = [{"reasoningContent": {key: value}} for key, value in thought.items()]
            yield from (self.frame("contentBlockDelta", at | {"delta": delta}) for delta in deltas)
            yield self.frame("contentBlockStop", at)
        yield self.frame("messageStop", {"stopReason": whole["stopReason"]})
        yield self.frame("metadata", {"usage": whole["usage"], "metrics": whole["metrics"]})
