import json
import os
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from tests.cli.terminal import Terminal
from tests.models.servers import KEY, StrictServer
from tests.models.wire import Answer

HANDRAIL = [sys.executable, "-m", "handrail.cli"]


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TMPDIR", str(tmp_path))


def handrail(*words, input="", exits=0, **options):
    ran = subprocess.run([*HANDRAIL, *words], input=input, capture_output=True, text=True, **options)
    assert ran.returncode == exits and "Traceback" not in ran.stderr, ran.stdout + ran.stderr
    return ran.stdout + ran.stderr


def refunds():
    with closing(sqlite3.connect("kept/shop.db")) as shop:
        return shop.execute("SELECT order_id, cents FROM refunds").fetchall()


def test_the_sample_kills_a_process_inside_the_refund_and_pays_once():
    shown = handrail("demo", "--keep", "kept")
    assert "keyword rules stand in" in shown and "handoff: triage -> shipping" in shown
    assert shown.index("killed process") < shown.index("billing> Refunded $39.00 on order 1001.")
    assert refunds() == [(1001, 3900)]
    [thread] = json.loads(handrail("threads", "desk:runtime", "--json", cwd="kept"))
    assert thread["holder"] == "billing"


def test_input_that_never_comes_gives_the_sample_and_leaves_no_file():
    silent, held_open = os.pipe()
    try:
        assert "The shop made 1 refund" in handrail("demo", input=None, stdin=silent)
    finally:
        os.close(silent)
        os.close(held_open)
    assert os.listdir() == []


def test_piped_lines_are_chatted():
    lines = "refund the grinder\nn\nrefund the headphones\nwhere are they?\nrefund them\ny\nrefund them\nk\n"
    shown = handrail("demo", "--keep", "kept", input=lines)
    assert "sample" not in shown and "withdraws the call" in shown and "no refund to die in" in shown
    assert refunds() == [(1002, 8900)]


def test_ctrl_c_at_the_prompt_leaves_no_file():
    with Terminal("demo") as terminal:
        terminal.answer("you> ", "I was charged twice\n")
        terminal.answer("inside the refund: ", "\x03")
        assert terminal.exit_status() == 0
    assert os.listdir() == []


def test_closing_the_terminal_at_the_prompt_ends_the_demo():
    with Terminal("demo") as terminal:
        terminal.answer("you> ", "")
        assert terminal.hang_up() == signal.SIGHUP


def test_keep_writes_over_nothing_of_the_users():
    Path("desk.py").write_text("mine")
    assert "not the demo's" in handrail("demo", "--keep", ".", exits=1)
    assert Path("desk.py").read_text() == "mine"


def test_keep_writes_no_password():
    with StrictServer() as server:
        url = server.url.replace("//", "//ann:hunter2@")
        shown = handrail("demo", "--model", "m", "--base-url", url, "--keep", "kept", input="Hello", exits=1)
    assert "hunter2" not in shown + "".join(path.read_text() for path in Path().rglob("*.py"))


def test_a_wrong_model_option_is_one_plain_message():
    assert "needs --model" in handrail("demo", "--base-url", "http://127.0.0.1/v1", exits=1)
    assert "base_url= must be a whole address" in handrail("demo", "--model", "m", "--base-url", "nonsense", exits=1)


def test_a_model_on_a_server_is_used_through_the_crash(monkeypatch):
    monkeypatch.setenv("HANDRAIL_API_KEY", KEY)
    with StrictServer() as server:
        calls = [("handoff", {"agent": "billing"}), ("refund", {"order_id": 1001})]
        server.script(*(Answer(calls=[each]) for each in calls), Answer("It is on its way back."))
        options = ["--model", "small", "--base-url", server.url, "--context-window", "4096", "--keep", "kept"]
        shown = handrail("demo", *options, input="Twice!\nk\n")
    assert "killed process" in shown and "billing> It is on its way back." in shown and "keyword" not in shown
    assert (refunds(), server.refusals, len(server.requests)) == ([(1001, 3900)], [], 3)
    assert server.requests[0].headers["authorization"] == f"Bearer {KEY}"
    assert KEY not in shown + Path("kept/desk.py").read_text()
