import subprocess
import sys


def test_lists_are_paged_and_filtered(shell):
    for thread, tenant in (("a", "acme"), ("b", "other"), ("c", "acme")):
        shell("chat", "office:runtime", "--thread", thread, "--tenant", tenant, "--principal", thread, input="pay")

    def ids(*options):
        return [thread["id"] for thread in shell.json("threads", "office:runtime", *options)]

    assert (ids(), ids("--tenant", "acme"), ids("--tenant", "acme", "--principal", "a")) == ([*"cba"], [*"ca"], ["a"])
    assert "--after b" in shell("threads", "office:runtime", "--limit", 2).stderr
    assert shell("threads", "office:runtime", "--limit", 3).stderr == ""
    assert ids("--after", "b") == ["a"]
    _, row = shell("waits", "office:runtime", "--tenant", "other").stdout.splitlines()
    assert row.split()[1:4] == ["approval", "other", "b"] and row.endswith('pay {"note": ""}')


def test_show_gives_each_turn_with_its_audit_records_and_waits(shell):
    shell.chat("barred")
    wait = shell.waiting("pay rent")
    shown = shell("show", "office:runtime", "t").stdout
    assert "Holders    front -> billing" in shown and wait["digest"] in shown
    assert "handoff front -> vault: rejected as unauthorized, then repair" in shown
    assert "handoff front -> billing: accepted" in shown and "filter  redact" in shown and "tool:pay" in shown
    assert shell("show", "office:runtime", wait["id"]).stdout == shell("show", "office:runtime", wait["run"]).stdout
    data = shell.json("show", "office:runtime", "t")
    assert [(each["target"], each["verdict"]) for each in data["audit"]] == [
        ("vault", "rejected"),
        ("billing", "accepted"),
    ]
    assert data["waits"] == [wait]
    assert [run["run"] for run in shell.json("show", "office:runtime", "t", "--last", 1)["runs"]] == [wait["run"]]


def test_show_gives_what_an_agent_was_shown(shell):
    shell.chat("it is secretword", "pay rent")
    shown = shell("show", "office:runtime", "t", "--seen-by", "billing").stdout
    assert "it is [redacted]" in shown and "secretword" not in shown
    assert 'did you mean "billing"' in shell("show", "office:runtime", "t", "--seen-by", "biling", exits=1).stderr


def test_show_says_how_a_run_that_moved_ended(shell):
    shell.chat("move")
    shown = shell("show", "office:runtime", "t").stdout
    assert "Moved to   thread_" in shown and "handed_off: front -> archive" in shown


def test_reading_does_not_continue_a_dead_run(shell):
    command = [sys.executable, "-m", "handrail.cli", "chat", "office:runtime", "--thread", "t"]
    assert subprocess.run(command, input=b"die", capture_output=True).returncode == 9
    for words in (["threads"], ["waits"], ["show", "t"], ["export", "t"]):
        shell(words[0], "office:runtime", *words[1:])
    assert shell.json("show", "office:runtime", "t")["runs"][0]["status"] == "running"
