"""Google ADK with SqliteSessionService, switched to WAL, or else InMemorySessionService."""

import sqlite3
from contextlib import asynccontextmanager

from google.adk.agents import LlmAgent
from google.adk.apps import App
from google.adk.models.base_llm import BaseLlm
from google.adk.models.llm_response import LlmResponse
from google.adk.runners import Runner
from google.adk.sessions import InMemorySessionService
from google.genai import types

from benchmarks.peers import workload as c

USAGE = types.GenerateContentResponseUsageMetadata(prompt_token_count=0, candidates_token_count=0)


class Fake(BaseLlm):
    async def generate_content_async(self, llm_request, stream=False):
        last = llm_request.contents[-1].parts[-1].function_response
        name, args = await c.decide(self.model, last and last.response.get("result"))
        if name == "handoff":
            name, args = "transfer_to_agent", {"agent_name": "billing"}
        part = types.Part(text=c.FINAL) if name == "final" else types.Part.from_function_call(name=name, args=args)
        yield LlmResponse(content=types.Content(role="model", parts=[part]), usage_metadata=USAGE)


class Peer:
    def __init__(self, sessions):
        billing = LlmAgent(
            name="billing",
            model=Fake(model="billing"),
            instruction="Refund.",
            tools=[c.refund],
            disallow_transfer_to_parent=True,  # sends the next turn back to triage
        )
        triage = LlmAgent(
            name="triage",
            model=Fake(model="triage"),
            instruction="Route.",
            tools=[c.lookup_customer],
            sub_agents=[billing],
        )
        app = App(name="support", root_agent=triage)
        self.runner = Runner(app=app, session_service=sessions, auto_create_session=True)

    async def run(self, thread, **options):
        text = None
        async for event in self.runner.run_async(user_id="u", session_id=thread, **options):
            text = (event.content and event.content.parts[0].text) or text
        return text

    async def turn(self, thread, text):
        return await self.run(thread, new_message=types.Content(role="user", parts=[types.Part(text=text)]))


@asynccontextmanager
async def open_peer(directory, variant):
    if not directory:
        yield Peer(InMemorySessionService())
        return
    from google.adk.sessions.sqlite_session_service import SqliteSessionService

    anchor = sqlite3.connect(f"{directory}/s.db")  # held open so the WAL outlives ADK's short connections
    anchor.executescript("PRAGMA journal_mode=WAL; SELECT * FROM sqlite_master")
    yield Peer(SqliteSessionService(f"{directory}/s.db"))
    anchor.close()
