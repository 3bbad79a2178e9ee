"""OpenTelemetry spans, read off a run's entries as they are added, in the `gen_ai.*` conventions."""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Literal

from msgspec import json
from msgspec.structs import asdict

from handrail.engine.execution import Execution, log
from handrail.errors import needs_extra
from handrail.journal import entries as e
from handrail.journal.events import audit_record
from handrail.journal.run import Call, Lane
from handrail.messages import Message
from handrail.models import HostedModel
from handrail.runtime.runtime import Runtime

with needs_extra("otel", "tracing"):
    from opentelemetry import context, trace
    from opentelemetry.trace import Link, Span, SpanKind, StatusCode
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

_PROPAGATOR = TraceContextTextMapPropagator()
# Where the conventions' name for a provider is not pydantic-ai's.
_PROVIDERS = {
    "azure": "azure.ai.openai",
    "bedrock": "aws.bedrock",
    "google": "gcp.gemini",
    "google-cloud": "gcp.vertex_ai",
    "mistral": "mistral_ai",
    "openai-chat": "openai",
    "openai-responses": "openai",
    "xai": "x_ai",
}

# A span's kind, and its lane or call.
_Key = tuple[Literal["run", "agent", "model", "tool", "transfer"], str]
_RUN: _Key = ("run", "")
_HOLDER: _Key = ("agent", "")
_TRANSFER: _Key = ("transfer", "")


def instrument(runtime: Runtime, *, tracer_provider: trace.TracerProvider | None = None, content: bool = False) -> None:
    """Traces the runtime's runs, by default through the global provider. Only `content` puts conversation in spans."""
    runtime.driver.tracer = _Tracer(trace.get_tracer("handrail", tracer_provider=tracer_provider), content)


class _Tracer:
    def __init__(self, tracer: trace.Tracer, content: bool) -> None:
        self._tracer = tracer
        self._content = content

    def current_span(self) -> str | None:
        carrier: dict[str, str] = {}
        _PROPAGATOR.inject(carrier)
        return carrier.get("traceparent")

    @contextmanager
    def following(self, x: Execution, resumed: bool) -> Iterator[None]:
        span = self._run_span(x, resumed)
        # The spans within make themselves current without a token of their own; this one undoes them all.
        token = context.attach(trace.set_span_in_context(span))
        spans = _Spans(self._tracer, x, span, self._content)
        try:
            if span.is_recording() and (traceparent := self.current_span()):
                x.writer.add(e.Traced(traceparent))
                spans.follow()
            yield
        finally:
            context.detach(token)
            spans.finish()

    def _run_span(self, x: Execution, resumed: bool) -> Span:
        """A turn is the child of its caller, who may be in another process. A resumed run links to its last span."""
        progress, parent, links = x.run.progress, None, []
        earlier = trace.get_current_span(_PROPAGATOR.extract({"traceparent": progress.span or ""}))
        if resumed and progress.span:
            links.append(Link(earlier.get_span_context()))
        elif not resumed and progress.span != self.current_span():
            parent = trace.set_span_in_context(earlier)
        attributes: dict[str, Any] = {
            "gen_ai.operation.name": "invoke_workflow",
            "gen_ai.workflow.name": progress.path[0],
            "gen_ai.conversation.id": x.thread.facts.root,
            "handrail.run.id": progress.id,
            "handrail.run.resumed": resumed,
        }
        return self._tracer.start_span(
            f"invoke_workflow {progress.path[0]}", parent, attributes=attributes, links=links
        )


class _Spans:
    """The open spans of one stretch of work on a run, each with its parent's key."""

    def __init__(self, tracer: trace.Tracer, x: Execution, run_span: Span, content: bool) -> None:
        self._tracer = tracer
        self._x = x
        self._content = content
        self._open: dict[_Key, tuple[Span, _Key | None]] = {_RUN: (run_span, None)}
        self._unconfirmed: list[tuple[Span, int]] = []
        self._last_entry_at = time.time_ns()

    def follow(self) -> None:
        self._x.feed.on_entry = self._on_entry
        self._enter(self._agent(self._x.run.holder))

    def finish(self) -> None:
        run = self._x.run
        self._x.feed.on_entry = None
        self._set(_RUN, {"handrail.run.status": run.status, "handrail.run.path": run.progress.path})
        fault = run.error.code if run.error else {"running": "interrupted", "cancelled": "cancelled"}.get(run.status)
        self._close(_RUN, fault)

    def _on_entry(self, entry: e.Entry) -> None:
        try:
            self._record(entry)
        except Exception:
            log.exception("tracing run %s failed", self._x.run.id)
        self._last_entry_at = time.time_ns()

    def _record(self, entry: e.Entry) -> None:
        run = self._x.run
        match entry:
            case e.Asked():
                self._asked(run.lanes[entry.lane])
            case e.Responded():
                self._responded(entry)
            case e.Unbilled():
                self._close(("model", entry.lane), "MODEL_FAILED")
            case e.Began():
                self._close(("tool", entry.call), "retried")
                self._enter(self._tool(run.calls[entry.call], attempt=run.calls[entry.call].attempts + 1))
            case e.Finished():
                if self._content:
                    self._set(("tool", entry.call), {"gen_ai.tool.call.result": entry.content})
                self._close(("tool", entry.call), "tool_error" if entry.error else None)
                self._enter(self._agent(run.calls[entry.call].lane))
            case e.Transferred() | e.Rejected():
                self._transfer(entry)
            case e.Waited(wait):
                self._close(("tool", wait.call or ""), wait.kind if wait.kind == "unknown_outcome" else None)
                self._open[_RUN][0].add_event(
                    "handrail.wait", {"handrail.wait.id": wait.id, "handrail.wait.kind": wait.kind}
                )

    def _agent(self, lane: Lane, name: str | None = None) -> _Key:
        """The lane's span, opened if need be: a run may be resumed in the middle of a child."""
        key: _Key = ("agent", lane.id)
        if key not in self._open:
            run = self._x.run
            name = name or (lane.agent if lane.id else run.agent)
            parent = self._tool(run.calls[lane.id]) if lane.id else _RUN
            version = self._x.deployment.graph.nodes[name].agent.version
            self._start(key, parent, "invoke_agent", name, {"gen_ai.agent.name": name, "gen_ai.agent.version": version})
        return key

    def _tool(self, call: Call, attempt: int = 1) -> _Key:
        key: _Key = ("tool", call.call.id)
        if key not in self._open:
            name, lane = call.call.name, call.lane
            attributes = {
                "gen_ai.agent.name": lane.agent,
                "gen_ai.tool.name": name,
                "gen_ai.tool.call.id": call.call.id,
                "gen_ai.tool.call.arguments": call.call.arguments if self._content else None,
                "handrail.tool.effect": getattr(self._x.deployment.graph.nodes[lane.agent].tools[name], "effect", None),
                "handrail.tool.attempt": attempt,
            }
            self._start(key, self._agent(lane), "execute_tool", name, attributes)
        return key

    def _asked(self, lane: Lane) -> None:
        x = self._x
        asked, settings = x.deployment.models[lane.agent], x.deployment.graph.nodes[lane.agent].agent.settings or {}
        # In another model's name, such as Ollama's "qwen3:8b", a colon does not follow a provider.
        provider, _, model = asked.name.partition(":") if isinstance(asked, HostedModel) else ("", "", asked.name)
        attributes = {
            "gen_ai.agent.name": lane.agent,
            "gen_ai.provider.name": _PROVIDERS.get(provider, provider) or None,
            "gen_ai.request.model": model,
            "gen_ai.request.temperature": settings.get("temperature"),
            "gen_ai.request.max_tokens": settings.get("max_tokens"),
            "gen_ai.input.messages": _as_json(x.thread.view_of(lane).transcript) if self._content else None,
        }
        self._start(("model", lane.id), self._agent(lane), "chat", model, attributes, kind=SpanKind.CLIENT)
        self._enter(("model", lane.id))

    def _responded(self, entry: e.Responded) -> None:
        reply, reason = Message("assistant", entry.text, calls=entry.calls), "tool_call" if entry.calls else "stop"
        attributes = {
            "gen_ai.usage.input_tokens": entry.tokens[0],
            "gen_ai.usage.output_tokens": entry.tokens[1],
            "gen_ai.usage.cache_read.input_tokens": entry.tokens[2],
            "gen_ai.output.messages": _as_json([reply], finish_reason=reason) if self._content else None,
            "handrail.cost_micros": entry.cost,
        }
        self._set(("model", entry.lane), attributes)
        self._close(("model", entry.lane))
        self._enter(("agent", entry.lane))

    def _transfer(self, entry: e.Transferred | e.Rejected) -> None:
        x = self._x
        record = audit_record(x.run, x.thread.id, entry, time.time())
        # These are known only later, and a problem may quote what a model or a person wrote.
        left_out = ("time", "stage", "checks") if self._content else ("time", "stage", "checks", "problems")
        facts = {f"handrail.transfer.{name}": value for name, value in asdict(record).items() if name not in left_out}
        if record.target not in x.deployment.graph.nodes and not self._content:
            facts["handrail.transfer.target"] = ""
        name = f"{record.source} -> {facts['handrail.transfer.target']}"
        self._start(_TRANSFER, _HOLDER, "transfer", name, facts, start_time=self._last_entry_at)
        self._close(_TRANSFER, record.reason)
        if isinstance(entry, e.Transferred):
            self._close(_HOLDER)
            self._enter(self._agent(x.run.holder, record.target))

    def _start(self, key: _Key, parent: _Key, operation: str, name: str, facts: dict[str, Any], **options: Any) -> None:
        attributes = {"gen_ai.operation.name": operation, "gen_ai.conversation.id": self._x.thread.facts.root}
        within = trace.set_span_in_context(self._open[parent][0])
        span = self._tracer.start_span(f"{operation} {name}", within, attributes=attributes | _known(facts), **options)
        self._open[key] = span, parent

    def _enter(self, key: _Key) -> None:
        """Makes a span current in this task, so that a tool's or a model client's own spans are its children."""
        context.attach(trace.set_span_in_context(self._open[key][0]))

    def _set(self, key: _Key, attributes: dict[str, Any]) -> None:
        if key in self._open:
            self._open[key][0].set_attributes(_known(attributes))

    def _close(self, key: _Key, fault: str | None = None) -> None:
        if key not in self._open:
            return
        for child in [child for child, (_, parent) in self._open.items() if parent == key]:
            self._close(child, fault)
        span, _ = self._open.pop(key)
        if fault:
            span.set_attribute("error.type", fault)
            span.set_status(StatusCode.ERROR)
        # Work whose first commit is refused never happened, and a span that is not ended is not exported.
        self._unconfirmed.append((span, time.time_ns()))
        while self._unconfirmed and self._x.writer.landed:
            span, ended_at = self._unconfirmed.pop(0)
            span.end(ended_at)


def _known(attributes: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in attributes.items() if value is not None}


def _as_json(messages: Iterable[Message], **more: str) -> str:
    return json.encode([{"role": each.role, "parts": _parts(each), **more} for each in messages]).decode()


def _parts(message: Message) -> list[dict[str, Any]]:
    if message.role == "tool":
        return [{"type": "tool_call_response", "id": message.call_id, "response": message.content}]
    calls = [
        {"type": "tool_call", "id": each.id, "name": each.name, "arguments": each.arguments} for each in message.calls
    ]
    return [{"type": "text", "content": message.content}, *calls] if message.content else [*calls]
