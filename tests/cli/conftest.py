import json
import shutil
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from handrail.cli import app


class Shell:
    """Runs commands in a folder that holds `office.py`. Each imports it afresh, as a new process would."""

    def __call__(self, *words, input=None, exits=0):
        for name in ("office", "other"):
            sys.modules.pop(name, None)
        result = CliRunner().invoke(app, list(map(str, words)), input=input, catch_exceptions=False)
        assert result.exit_code == exits, result.output
        return result

    def json(self, *words, **options):
        return json.loads(self(*words, "--json", **options).stdout)

    def chat(self, *lines, options=(), exits=0):
        return self("chat", "office:runtime", "--thread", "t", *options, input="\n".join(lines), exits=exits)

    def waiting(self, line="pay", options=()):
        self.chat(line, options=options)
        return self.json("waits", "office:runtime")[-1]

    @property
    def payments(self):
        return Path("payments").read_text().splitlines() if Path("payments").exists() else []


@pytest.fixture
def shell(tmp_path, monkeypatch):
    shutil.copy(Path(__file__).with_name("office.py"), tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setenv("LOGNAME", "operator")
    return Shell()
