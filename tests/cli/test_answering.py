import subprocess
import sys

import pytest

from tests.cli.terminal import Terminal

OFFICE = "office:runtime"


def test_approve_shows_the_whole_call_and_runs_it_once(shell, durable_store, monkeypatch):
    monkeypatch.setenv("OFFICE_STORE", durable_store)
    wait = shell.waiting(f"pay {'x' * 500}", ["--principal", "c1", "--tenant", "acme"])
    shown = shell("approve", OFFICE, wait["id"], "--digest", wait["digest"]).stdout
    assert f'pay {{"note": "{"x" * 500}"}}' in shown and "billing> The tool said: paid" in shown
    assert "already approved by operator" in shell("approve", OFFICE, wait["id"], "--by", "second").stderr
    assert len(shell.payments) == 1


@pytest.mark.parametrize(
    ("options", "code"),
    [
        (["--digest", "0" * 32], "CONFLICT"),
        (["--digest", ""], "CONFLICT"),
        (["--tenant", "other"], "NOT_FOUND"),
        (["--by", "local"], "PERMISSION_DENIED"),
    ],
)
def test_a_refused_approval_leaves_the_wait_open(shell, options, code):
    wait = shell.waiting()
    assert code in shell("approve", OFFICE, wait["id"], *options, exits=1).stderr
    assert (shell.payments, shell.json("waits", OFFICE)) == ([], [wait])


def test_approve_names_a_changed_definition(shell, monkeypatch):
    wait = shell.waiting()
    monkeypatch.setenv("BILLING_VERSION", "2")
    stderr = shell("approve", OFFICE, wait["id"], exits=1).stderr
    assert "DEFINITION_CHANGED" in stderr and "billing" in stderr and shell.payments == []


def test_at_a_terminal_approve_asks_first(shell):
    wait = shell.waiting()
    for keys, status, payments in (("\x03", 1, 0), ("y\n", 0, 1)):
        with Terminal("approve", OFFICE, wait["id"]) as terminal:
            terminal.answer("Approve this call? [y/N] ", keys)
            assert (terminal.exit_status(), len(shell.payments)) == (status, payments)


def test_reject_tells_the_model_and_a_later_approval_is_told_it_lost(shell):
    wait = shell.waiting()
    assert shell.json("reject", OFFICE, wait["id"], "--reason", "too dear", "--by", "lead")["output"].endswith(
        "too dear"
    )
    assert "too late: the wait was rejected by lead" in shell("approve", OFFICE, wait["id"], exits=1).stderr
    assert shell.payments == []


def test_cancel_closes_the_wait(shell):
    wait = shell.waiting()
    assert shell.json("cancel", OFFICE, wait["run"])["status"] == "cancelled"
    assert "too late" in shell("approve", OFFICE, wait["id"], exits=1).stderr
    assert (shell.payments, shell.json("waits", OFFICE)) == ([], [])


@pytest.mark.parametrize(
    ("options", "told"), [(["--done", "--result", "receipt 7"], "receipt 7"), (["--not-done"], "nothing happened")]
)
def test_a_write_that_died_is_recovered_and_resolved_without_a_repeat(shell, monkeypatch, options, told):
    command = [sys.executable, "-m", "handrail.cli", "chat", OFFICE]
    assert subprocess.run(command, input=b"die", capture_output=True).returncode == 9
    with monkeypatch.context() as deployed:
        deployed.setenv("BILLING_VERSION", "2")
        assert "DEFINITION_CHANGED" in shell("recover", OFFICE, exits=1).stdout
    [result] = shell.json("recover", OFFICE)
    [wait] = result["waiting"]
    assert "resolve it" in shell("approve", OFFICE, wait["id"], exits=1).stderr
    assert "either --done or --not-done" in shell("resolve", OFFICE, wait["id"], exits=1).stderr
    assert told in shell.json("resolve", OFFICE, wait["id"], *options)["output"]
    assert shell.payments == ["'then died'"]
    assert shell("recover", OFFICE).stderr == "Nothing to recover.\n"
