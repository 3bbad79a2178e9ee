"""What `import handrail` offers, loads and tells a type checker."""

import re
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest

EXPORTS = {
    "handrail": "Agent AuditRecord Blocked Budget Ceiling Check Context Contract Event Handle Handoff HandrailError"
    " HookEvent Limits Media Message Person Principal Result Runtime SyncHandle SyncRuntime ThreadInfo Tool"
    " ToolError Transfer TurnRecord Usage Wait tool",
    "handrail.history": "Exchange last_turns redact without_tools",
    "handrail.testing": "FunctionModel ScriptedModel Step assert_contract assert_effects assert_holder"
    " assert_never_sent assert_offered assert_stored call handoff_to say together",
}
EXTRAS = (
    "a2a ag_ui agents aiohttp anthropic boto3 fastapi genai_prices httpx jinja2 langgraph mcp openai opentelemetry"
    " procrastinate psycopg pydantic_ai slack_sdk starlette uvicorn"
)


@pytest.mark.parametrize("name", EXPORTS)
def test_the_export_list(name):
    module = import_module(name)
    assert sorted(module.__all__) == EXPORTS[name].split()
    assert all(hasattr(module, each) for each in module.__all__)


def test_importing_and_running_a_turn_loads_no_extra():
    program = """
import asyncio, sys
import handrail, handrail.contracts, handrail.history
from handrail.testing import ScriptedModel, say

desk = handrail.Agent("desk", model=ScriptedModel([say("Hello.")]))
print(asyncio.run(handrail.Runtime([desk], store=":memory:").run(desk, "Hi.")).output, *sys.modules)
"""
    answer, *loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert (answer, set(loaded).intersection(EXTRAS.split())) == ("Hello.", set())


def test_a_checker_infers_the_output_from_the_entry_agent(tmp_path):
    (tmp_path / "desk.py").write_text("""
from pydantic import BaseModel
from handrail import Agent, Runtime, SyncRuntime

class Invoice(BaseModel):
    cents: int

billing = Agent("billing", model="openai:gpt-5-mini", output=Invoice)
lister = Agent("lister", model="openai:gpt-5-mini", output=list[int])
triage = Agent("triage", model="openai:gpt-5-mini", handoffs=[billing, "lister"])

async def main(runtime: Runtime, blocking: SyncRuntime) -> None:
    reveal_type((await runtime.run(billing, "Hi.")).output)
    reveal_type((await runtime.run(triage, "Hi.", principal="ann")).output)
    reveal_type((await (await runtime.start(lister, "Hi.")).result()).output)
    reveal_type(blocking.run(billing, "Hi.").output)
""")
    cache = Path(__file__).parents[1] / ".mypy_cache" / "inference"
    command = [sys.executable, "-m", "mypy", "--strict", f"--cache-dir={cache}", "desk.py"]
    checked = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert checked.returncode == 0, checked.stdout
    revealed = re.findall(r'Revealed type is "(.*)"', checked.stdout.replace("builtins.", ""))
    assert revealed == ["desk.Invoice", "str", "list[int]", "desk.Invoice"]
