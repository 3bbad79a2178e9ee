"""Plays a page's command lines as its reader would, in the current folder.

`handrail` runs in this process, which saves starting Python for each line. Servers get a free port in place of 8000.
What would install something, start the tests again or need PostgreSQL is checked against what defines it, and not run.
"""

import asyncio
import importlib
import json
import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
import time
import tomllib
from importlib.util import find_spec
from pathlib import Path

import pytest
import typer
from typer.testing import CliRunner

from handrail.cli import app
from handrail.cli.common import load_runtime
from tests.docs.pages import ROOT

MODULES = ("app", "desk", "other")
EXTRAS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]


class Shell:
    def __init__(self, page, cleanup):
        self.page, self.cleanup = page, cleanup
        self.folder = Path.cwd()
        self.variables = {}
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        cleanup.callback(forget_modules)

    def run(self, line, exits=0):
        """Returns what the line printed."""
        if assignment := re.fullmatch(r"export (\w+)=\$\((.*)\)", line):
            self.variables[assignment[1]] = self.run(assignment[2]).strip()
            return ""
        line = re.sub(r"\$(\w+)", lambda name: self.variables[name[1]], line.replace("/tmp/", f"{self.folder}/"))
        return self._run(shlex.split(re.sub(r"\b8000\b", str(self.port), line), comments=True), exits)

    def _run(self, words, exits, stdin=None):
        for operator in ("&&", "|"):
            if operator in words:
                at = words.index(operator)
                first = self._run(words[:at], 0)
                return self._run(words[at + 1 :], exits, first if operator == "|" else None)
        match words:
            case [*command, ">", file]:
                Path(file).write_text(self._run(command, exits))
            case ["echo", *text]:
                return " ".join(text) + "\n"
            case ["cd", folder]:
                os.chdir(folder)
            case ["handrail", *arguments] if needs_postgres(arguments):
                parse(arguments)
            case ["handrail", "serve", *arguments]:
                self._serve("-m", "handrail.cli", "serve", *arguments)
            case ["handrail", "demo", *arguments]:  # It looks at its real standard input.
                demo = [sys.executable, "-m", "handrail.cli", "demo", *arguments]
                return subprocess.check_output(demo, input=stdin or "", text=True)
            case ["handrail", *arguments]:
                return handrail(filled_in(arguments), exits, stdin)
            case ["python", "-m", module, *arguments] if module.startswith("benchmarks"):
                check_options(module, arguments)
            case ["python", *arguments] if "--port" in arguments:
                self._serve(*arguments)
            case ["python", *arguments]:
                return subprocess.check_output([sys.executable, *arguments], cwd=ROOT, text=True)
            case ["curl", *arguments]:
                return curl(arguments)
            case _:
                self._check(words)
        return ""

    def _check(self, words):
        match words:
            case ["make", target, *_]:
                subprocess.run(["make", "--dry-run", target], cwd=ROOT, check=True, stdout=subprocess.DEVNULL)
            case ["pip", "install", requirement] if found := re.fullmatch(r"\.(?:\[(.*)\])?", requirement):
                assert set(re.findall(r"[\w-]+", found[1] or "")) <= EXTRAS.keys()
            case ["npm", "ci"]:
                assert self.page.path.with_name("package-lock.json").exists()
            case ["npm", "run", script]:
                assert script in json.loads(self.page.path.with_name("package.json").read_text())["scripts"]
            case [_, *_]:
                raise AssertionError(f"nothing runs or checks `{shlex.join(words)}`; add a case to {__file__}")

    def _serve(self, *arguments):
        server = subprocess.Popen([sys.executable, *arguments], env=os.environ | {"PYTHONPATH": str(ROOT)})
        self.cleanup.enter_context(server)
        self.cleanup.callback(server.kill)
        while True:
            assert server.poll() is None, "the server ended"
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", self.port)) == 0:
                    return
            time.sleep(0.05)


def handrail(arguments, exits=0, stdin=None):
    forget_modules()
    result = CliRunner().invoke(app, arguments, input=stdin, catch_exceptions=False)
    assert result.exit_code == exits, f"handrail {shlex.join(arguments)}\n{result.output}"
    return result.stdout


def curl(arguments):
    if not shutil.which("curl") or b"--json" not in subprocess.check_output(["curl", "--help", "all"]):
        pytest.skip("curl 7.82 or later is missing")
    body = subprocess.check_output(["curl", "--silent", "--fail", "--noproxy", "*", *arguments], text=True)
    assert not body or json.loads(body)["error"] is None
    return body


def forget_modules():
    """Each command imports the application afresh, as a new process would."""
    importlib.invalidate_caches()
    for name in MODULES:
        sys.modules.pop(name, None)


def needs_postgres(arguments):
    return arguments[0] in ("worker", "store") or "--enqueue" in arguments


def parse(arguments):
    command = typer.main.get_command(app)
    while hasattr(command, "commands"):
        command, arguments = command.commands[arguments[0]], arguments[1:]
    command.make_context("handrail", arguments)


def check_options(module, arguments):
    origin = Path(find_spec(module).origin)
    source = (origin.with_name("__main__.py") if origin.name == "__init__.py" else origin).read_text()
    assert all(f'"{word.split("=")[0]}"' in source for word in arguments if word.startswith("--"))


def filled_in(arguments):
    """Puts real ids in place of WAIT and the like, from a run that waits for what the command answers."""
    if not {"WAIT", "THREAD", "RUN"}.intersection(arguments):
        return arguments

    async def open_wait(runtime):
        async with runtime:
            if not await runtime.waits():
                await runtime.run("triage", "Refund the grinder", state={"hang_up": arguments[0] == "resolve"})
            return (await runtime.waits())[0]

    forget_modules()
    wait = asyncio.run(open_wait(load_runtime(arguments[1])))
    ids = {"WAIT": wait.id, "DIGEST": wait.digest, "THREAD": wait.thread, "RUN": wait.run}
    return [ids.get(word, word) for word in arguments]
