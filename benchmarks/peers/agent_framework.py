"""Microsoft Agent Framework HandoffBuilder. Core has no SQLite store: this uses FileCheckpointStorage.

A workflow holds one conversation, so one is built per thread (the agents are built once) and kept live
between that thread's turns.
"""

from contextlib import asynccontextmanager

from agent_framework import (
    Agent,
    BaseChatClient,
    ChatMiddlewareLayer,
    ChatResponse,
    Content,
    FileCheckpointStorage,
    FunctionInvocationLayer,
    Message,
    tool,
)
from agent_framework.observability import disable_instrumentation
from agent_framework_orchestrations import HandoffAgentUserRequest, HandoffBuilder

from benchmarks.peers import workload as c

disable_instrumentation()


class Fake(FunctionInvocationLayer, ChatMiddlewareLayer, BaseChatClient):
    def __init__(self, agent):
        super().__init__()
        self.agent = agent

    async def _inner_get_response(self, *, messages, stream, options, **kwargs):
        name, args = await c.decide(self.agent, messages[-1].contents[-1].result)
        if name == "final":
            content = Content.from_text(c.FINAL)
        else:
            name = "handoff_to_billing" if name == "handoff" else name
            content = Content.from_function_call(call_id=c.new_id(), name=name, arguments=args)
        return ChatResponse(messages=[Message(role="assistant", contents=[content])])


triage, billing = (
    Agent(
        client=Fake(name),
        name=name,
        id=name,
        instructions=prompt,
        tools=[tool(function)],
        require_per_service_call_history_persistence=True,
    )
    for name, prompt, function in (("triage", "Route.", c.lookup_customer), ("billing", "Refund.", c.refund))
)


class Peer:
    def __init__(self, directory, variant):
        self.directory, self.live = directory, {}

    def storage(self, thread):
        return FileCheckpointStorage(f"{self.directory}/{thread}") if self.directory else None

    def build(self, storage):
        builder = HandoffBuilder(name="support", participants=[triage, billing], checkpoint_storage=storage)
        builder.with_start_agent(triage).add_handoff(triage, [billing]).add_handoff(billing, [triage])
        return builder.enable_return_to_previous(False).build()

    def finish(self, thread, workflow, result):
        request = result.get_request_info_events()[-1]
        if not thread.startswith("id"):  # generated threads get one turn only
            self.live[thread] = workflow, request.request_id
        return request.data.agent_response.text

    async def turn(self, thread, text):
        if thread in self.live:
            workflow, request = self.live[thread]
            result = await workflow.run(responses={request: HandoffAgentUserRequest.create_response(text)})
        else:
            workflow = self.build(self.storage(thread))
            result = await workflow.run(text)
        return self.finish(thread, workflow, result)


@asynccontextmanager
async def open_peer(directory, variant):
    yield Peer(directory, variant)
