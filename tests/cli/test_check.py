import json
from pathlib import Path

import pytest

PACKET = {
    "version": 1,
    "taskId": "t-1",
    "nextObjective": "Refund the café's order",
    "confirmedState": "ready",
    "evidence": [{"kind": "check", "reference": "lookup"}],
    "authority": {"allowedTools": ["refund"], "forbiddenActions": []},
    "acceptance": ["refunded"],
    "recovery": {"onReject": "repair", "resumeFrom": None},
    "stateVersion": "3",
}


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        (["--task-id", "t-1", "--allowed-tools", "find, refund", "--state-version", "3", "--evidence", "lookup"], None),
        (["--task-id", "t-2"], "invalid"),
        (["--evidence", "other"], "invalid"),
        (["--state-version", "4"], "stale"),
        (["--allowed-tools", "find"], "unauthorized"),
        (["--allowed-tools", ""], "unauthorized"),
    ],
)
def test_each_option_adds_its_check(shell, options, reason):
    verdict = shell.json("check", "-", *options, input=json.dumps(PACKET), exits=1 if reason else 0)
    assert (verdict["reason"], len(verdict["problems"])) == (reason, 1 if reason else 0)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_sound_packet_is_ok_and_what_was_not_checked_is_said(shell, encoding):
    Path("p.json").write_text(json.dumps(PACKET, indent=2, ensure_ascii=False), encoding, newline="\r\n")
    assert shell("check", "p.json", "--task-id", "t-1").stdout.startswith("ok\n  Not checked: tools, state version, ev")


def test_every_problem_is_listed_with_its_path(shell):
    shown = shell("check", "-", input=json.dumps(PACKET | {"taskId": 7, "authority": None, "x": 1}), exits=1).stdout
    verdict, *problems = shown.splitlines()
    assert verdict == "invalid"
    assert {problem.split(":")[0].strip() for problem in problems} == {"$.taskId", "$.authority", "$.x"}


@pytest.mark.parametrize("data", [b"", b"[]", b"null", b"{", b"\xff\x00\x01", b"[" * 9999, b" " * 2**21], ids=range(7))
def test_a_file_that_is_no_packet_is_invalid(shell, data):
    assert shell("check", "-", input=data, exits=1).stdout.startswith("invalid\n  $")
