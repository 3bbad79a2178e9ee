"""An agent in another service. Here it is an ordinary agent, whose model is code that sends and then repeats."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

from msgspec import DecodeError, json

from handrail.definitions.addresses import checked_headers, checked_url
from handrail.definitions.agent import Agent
from handrail.definitions.checks import check_name, check_seconds, check_type, listed, settle
from handrail.definitions.graph import HANDOFF_TOOL
from handrail.definitions.manifest import digest
from handrail.definitions.model import Model, ModelRequest, ModelResponse, TextStream
from handrail.definitions.shape import Shape
from handrail.definitions.tool import Tool
from handrail.errors import HandrailError, ModelError, ToolError, invalid_config
from handrail.history.reference import as_reference
from handrail.integrations.a2a.courier import UNFIT, Courier, Parcel, fault_in
from handrail.messages import Message, ToolCall

# The courier keeps to the timeout itself, since it knows whether the message has arrived.
_TIMEOUT_MARGIN_SECONDS = 5


class RemoteAgent(Agent[Any]):
    """A handoff target that answers at `url`, an A2A JSON-RPC endpoint.

    `tools` names those of its tools that a packet may allow. `target` is its name behind the entry agent that
    is published there. `headers` may be `fn(ctx)`. `deduplicates` overrules what its card says of repeats.
    """

    def __init__(
        self,
        name: str,
        *,
        url: str,
        headers: Mapping[str, str] | Callable[..., Any] | None = None,
        description: str = "",
        tools: Sequence[str] = (),
        target: str | None = None,
        input: Any = None,
        output: Any = str,
        input_guards: Sequence[Callable[..., Any]] = (),
        output_guards: Sequence[Callable[..., Any]] = (),
        timeout: float = 120,
        deduplicates: bool | None = None,
        version: str = "1",
    ) -> None:
        check_name("agent", name)
        owner = f"remote agent {name}"
        check_name(f"{owner}: target", target := name if target is None else target)
        check_seconds(owner, "timeout", timeout)
        check_type(owner, "deduplicates", deduplicates, bool | None, "True, False or None")
        names = listed(owner, "tools", tools, str, "the names of its tools")
        headers = headers if callable(headers) else checked_headers(owner, headers)
        courier = Courier(name, checked_url(owner, url), headers, target, timeout, deduplicates)
        send = Tool(
            f"a2a.{name}",
            courier.deliver,
            description=f"Sends the conversation to {target}, in another service.",
            arguments=_ParcelArguments(),
            effect="write",
            takes_context=True,
            reconcile=courier.deliver_again,
            timeout=timeout + _TIMEOUT_MARGIN_SECONDS,
            # Another service would not know a repeat, so an unfinished run is pinned to this one.
            version=digest((url, target)),
        )
        # A packet lists the tools that its receiver may use there, and must not take away the means to reach it.
        settle(send, needs=frozenset({"effect:write"}))
        super().__init__(
            name,
            model=_Relay(name, send.name, names, courier),
            description=description,
            tools=[send, *map(_stand_in, names)],
            input=input,
            output=output,
            input_guards=input_guards,
            output_guards=output_guards,
            version=version,
        )

    def as_tool(self, grants: Any = None, limits: Any = None) -> NoReturn:
        raise invalid_config(f"remote agent {self.name} keeps a conversation, so make it a handoff, not a tool")


class _ParcelArguments:
    def __init__(self) -> None:
        self.schema: dict[str, Any] = {"type": "object", "properties": {}}

    def parse(self, json_text: str) -> dict[str, Any]:
        return {"parcel": json.decode(json_text, type=Parcel)}


def _stand_in(name: str) -> Tool:
    """Gives a remote tool a name here, for contracts, ceilings and the audit to use."""
    arguments = Shape(dict[str, Any], name)
    return Tool(name, _runs_elsewhere, description="Runs in another service.", arguments=arguments, effect="write")


def _runs_elsewhere(**arguments: Any) -> NoReturn:
    raise ToolError("This tool runs in another service.")


class _Relay(Model):
    """It works from the request alone, so only what the edge let across, as redacted, can be sent."""

    def __init__(self, agent: str, send: str, remote_tools: Sequence[str], courier: Courier) -> None:
        self.name = f"a2a:{agent}"
        self._send = send
        self._remote_tools = remote_tools
        self._courier = courier

    def worst_cost(self, request: ModelRequest) -> int:
        return 0

    async def aclose(self) -> None:
        await self._courier.aclose()

    async def respond(self, request: ModelRequest, stream: TextStream | None) -> ModelResponse:
        if request.step == 0:
            return ModelResponse(
                calls=(ToolCall(self._send, json.encode(self._parcel(request)).decode()),), cost_micros=0
            )
        result = request.messages[-1]
        if result.role != "tool":
            raise ModelError("a remote agent cannot be asked to mend its answer")
        if result.error:
            raise ModelError(result.content)
        if fault := fault_in(result.content):
            raise HandrailError(fault.code, fault.message, fault.reason)
        text = "\n\n".join([*self._untold(request.messages[:-1]), result.content])
        if stream:
            stream.write(text)
        return ModelResponse(text, cost_micros=0)

    def _untold(self, messages: Sequence[Message]) -> list[str]:
        """The news that came, since the last reply, in turns that failed."""
        untold: list[str] = []
        for result in messages:
            if result.tool == self._send and not result.error:
                untold = [*untold, fault.news] if (fault := fault_in(result.content)) else []
        return list(filter(None, untold))

    def _parcel(self, request: ModelRequest) -> Parcel:
        """Whatever the other service has not yet been sent."""
        messages = list(request.messages)
        brief = next((each for each in reversed(messages) if each.kind == "input"), None)
        packet, given = _read_brief(brief)
        self._check_authority(request, packet)
        delivered = max((each.at for each in messages if self._was_delivered(each)), default=-1)
        is_new = brief is not None and brief.at > delivered
        if not (is_new and packet):  # A packet opens a conversation of its own.
            messages = [
                each for each in messages if each.at > delivered and (each.agent != request.agent or delivered < 0)
            ]
        # Were these sent along with the next message, that would be refused too, and so on for good.
        unfit = {each.turn for each in request.messages if each.tool == self._send and each.content == UNFIT}
        messages = [each for each in messages if each.role != "user" or each.turn not in unfit]
        latest = next((each for each in reversed(messages) if each.role == "user" and each.kind == "said"), None)
        earlier = [each for each in messages if each is not latest and self._is_conversation(each)]
        if is_new and packet:
            claims = json.encode(packet["evidence"]).decode()
            earlier.append(Message("user", f"What the sender says its evidence shows: {claims}", kind="note"))
            packet["evidence"] = [{name: item[name] for name in ("kind", "reference")} for item in packet["evidence"]]
        reference = as_reference(earlier, 0) or Message("user")
        return Parcel(
            latest.content if latest else "The conversation is yours again.",
            reference.content,
            (*reference.media, *(latest.media if latest else ())),
            packet if is_new else None,
            given if is_new else None,
        )

    def _check_authority(self, request: ModelRequest, packet: dict[str, Any] | None) -> None:
        """The other service knows only of the packet, so nothing is sent that lets it do what is withheld here."""
        offered = {spec.name for spec in request.tools}
        if self._send not in offered:
            raise HandrailError("PERMISSION_DENIED", 'sending to another service needs the grant "effect:write"')
        terms = packet["authority"] if packet else {"allowedTools": self._remote_tools, "forbiddenActions": ()}
        for name in terms["allowedTools"]:
            if name not in offered and not {name, f"tool:{name}"}.intersection(terms["forbiddenActions"]):
                raise HandrailError(
                    "PERMISSION_DENIED",
                    f'"tool:{name}" is not granted, and no packet keeps the other service from using it;'
                    " hand off with a contract that leaves it out",
                )

    def _was_delivered(self, message: Message) -> bool:
        if message.tool != self._send or message.error:
            return False
        fault = fault_in(message.content)
        return fault is None or fault.code != "HANDOFF_REJECTED"

    def _is_conversation(self, message: Message) -> bool:
        tools = [message.tool] if message.tool else [call.name for call in message.calls]
        is_plumbing = any(name == self._send or name.partition(".")[0] == HANDOFF_TOOL for name in tools)
        return message.kind in ("said", "reference") and not is_plumbing


def _read_brief(brief: Message | None) -> tuple[dict[str, Any] | None, Any]:
    """The packet and the input that the gate admitted."""
    if brief is None:
        return None, None
    try:
        value = json.decode(brief.content)
    except DecodeError:
        return None, brief.content
    if isinstance(value, dict) and {"taskId", "authority", "evidence"} <= value.keys():
        return value, value.pop("input", None)
    return None, value
