"""Three agents mend a Python project. Each hands the next a checked packet, never its transcript."""

import difflib
import hashlib
import os
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from handrail import Agent, Check, Context, Contract, Handoff, ToolError, tool

TEST_SECONDS = 60


class Review(BaseModel):
    approved: bool
    comment: str


def sources(ctx: Context) -> dict[str, Path]:
    """The only files that any tool touches. `ctx.deps` is the project's folder."""
    return {path.name: path for path in sorted(Path(ctx.deps).glob("*.py")) if not path.is_symlink()}


def fingerprint(ctx: Context) -> str:
    contents = [(name, path.read_bytes()) for name, path in sources(ctx).items()]
    return hashlib.sha256(repr(contents).encode()).hexdigest()[:16]


def source(ctx: Context, name: str) -> Path:
    if name not in (files := sources(ctx)):
        raise ToolError(f"There is no such file. The files are {', '.join(files)}.")
    return files[name]


@tool(effect="read")
def read_file(ctx: Context, name: str) -> str:
    """Read one of the project's files."""
    return source(ctx, name).read_text()


@tool(effect="write", idempotent=True)
def write_file(ctx: Context, name: str, text: str) -> str:
    """Replace the whole text of one of the project's files. Tests cannot be changed."""
    path = source(ctx, name)
    if name.startswith("test"):
        raise ToolError("Mend the code, not its tests.")
    original = ctx.state.setdefault("originals", {}).setdefault(name, path.read_text())
    path.write_text(text)
    lines = difflib.unified_diff(original.splitlines(True), text.splitlines(True), name, name)
    ctx.artifacts["patch"] = ctx.artifacts.get("patch", {}) | {name: "".join(lines)}
    return 'Written. The artifact "patch" holds all changes so far.'


@tool(effect="read", timeout=TEST_SECONDS + 5)
def run_tests(ctx: Context) -> dict[str, Any]:
    """Run the project's tests."""
    ctx.state["tested"] = fingerprint(ctx)
    # The code under test is a model's, so it is not given this process's keys.
    environment = {name: os.environ[name] for name in ("PATH", "SYSTEMROOT") if name in os.environ}
    command = [sys.executable, "-B", "-m", "unittest"]
    run = subprocess.run(command, cwd=ctx.deps, env=environment, capture_output=True, timeout=TEST_SECONDS)
    output = run.stderr.decode(errors="replace")
    ran_some = re.search(r"^Ran [1-9]", output, re.MULTILINE) is not None
    return {"passed": run.returncode == 0 and ran_some, "output": output[-2000:]}


def is_as_tested(ctx: Context, packet: Any) -> bool:
    """The journal knows of the agents' writes, but not of a person's edits."""
    return packet.confirmed_state == "blocked" or ctx.state.get("tested") == fingerprint(ctx)


def team(model: Any) -> Agent[Review]:
    """The entry agent."""
    reviewer = Agent(
        "reviewer",
        model=model,
        instructions="Review the patch in your packet. Approve only a sound fix that is ready.",
        tools=[read_file],
        output=Review,
    )
    tested = Check(run_tests, passes=lambda result: result["passed"], after_last_write=True)
    to_review = Contract(require=[tested], allowed_tools=[read_file], state=fingerprint)
    fixer = Agent(
        "fixer",
        model=model,
        instructions='Mend the fault and run the tests. Then hand off, citing the run and the artifact "patch".',
        tools=[read_file, write_file, run_tests],
        handoffs=[Handoff(reviewer, contract=to_review, when=is_as_tested)],
        must_handoff=True,
    )
    to_fix = Contract(require=[run_tests], accept={"code_changed": lambda ctx: "patch" in ctx.artifacts})
    return Agent(
        "investigator",
        model=model,
        instructions="Run the tests, read the code, and hand the cause of the failure to the fixer.",
        tools=[read_file, run_tests],
        handoffs=[Handoff(fixer, contract=to_fix)],
        must_handoff=True,
        output=Review,
    )
