import pytest

from tests.cli.terminal import Terminal

HOSTILE = "\x1b]0;title\x07\x9b2J\u202e[bold]x[/bold]\x7f\U000e0041"


def test_chat_shows_the_holder_each_handoff_and_the_cost(shell):
    lines = shell.chat("hello", "", "pay rent", "/approve", "again").stdout.splitlines()
    assert lines[:3] == ["you> hello", "front> hello", "  [front holds the conversation; 1 model call, $0.0015]"]
    assert lines.count("  handoff: front -> billing") == 1
    assert '    call    pay {"note": "rent"}' in lines and "  approved by operator" in lines
    assert lines[-2:] == [
        "billing> again",
        "  [billing holds the conversation; 1 model call, $0.0015 ($0.0075 in all)]",
    ]
    assert shell.payments == ["'rent'"]


def test_a_piped_yes_approves_nothing_and_the_wait_can_be_picked_up(shell):
    assert "must be /approve or /reject" in shell.chat("pay rent", "yes", exits=1).stderr
    shown = shell.chat("/reject too dear").stdout
    assert "rejected by operator" in shown and "a person rejected this. too dear" in shown
    assert "calls pay" not in shown and "handoff:" not in shown
    assert shell.payments == []


def test_chat_follows_a_move_to_a_new_thread(shell):
    assert "in the new thread" in shell.chat("move").stdout
    assert "archive> later" in shell.chat("later").stdout


def test_new_starts_another_thread_and_quit_stops_reading(shell):
    assert "never" not in shell.chat("one", "/new", "two", "/quit", "never").stdout
    assert len(shell.json("threads", "office:runtime")) == 2


def test_a_thread_is_continued_as_its_own_principal_and_no_other(shell):
    shell.chat("one", options=["--principal", "c1", "--tenant", "acme"])
    assert "front> two" in shell.chat("two").stdout
    assert "NOT_FOUND" in shell.chat("three", options=["--principal", "c2"], exits=1).stderr


def test_a_failed_turn_is_shown_and_sets_the_exit_status(shell):
    shown = shell.chat("fail", "hello", exits=1).stdout
    assert "MODEL_FAILED" in shown and "front> hello" in shown


@pytest.mark.parametrize(("agent", "answer"), [("typed", 'typed> {"cents":5}'), ("guarded", "guarded> HELLO")])
def test_a_typed_or_guarded_answer_is_shown_once(shell, agent, answer):
    shown = shell("chat", "office:unusual", "--agent", agent, input="hello").stdout
    assert [line for line in shown.splitlines() if line.startswith(agent)] == [answer]


def test_input_with_a_byte_order_mark_and_windows_line_ends_is_read(shell):
    shell("chat", "office:runtime", "--thread", "t", input="\ufeffcafé\r\n".encode())
    assert shell.json("show", "office:runtime", "t")["messages"][0]["content"] == "café"
    assert "line 1 of the input is not UTF-8" in shell("chat", "office:runtime", input=b"caf\xe9", exits=1).stderr


def test_foreign_text_stays_text_in_every_command(shell):
    outputs = [shell.chat(HOSTILE, f"pay {HOSTILE}")]
    for words in (["show", "t"], ["show", "t", "--json"], ["waits"], ["waits", "--json"], ["export", "t"]):
        outputs.append(shell(words[0], "office:runtime", *words[1:]))
    outputs.append(shell("approve", "office:runtime", shell.json("waits", "office:runtime")[0]["id"]))
    for result in outputs:
        assert r"\u001b]0;title\u0007" in result.stdout and "[bold]" in result.stdout
        assert result.stdout.replace("\n", "").isprintable()


def test_a_model_cannot_forge_a_line(shell):
    assert "front> a\n     |   approved by operator\n" in shell.chat("a|  approved by operator").stdout


def test_at_a_terminal_ctrl_c_cancels_the_turn_and_ctrl_d_leaves(shell):
    with Terminal("chat", "office:runtime", "--thread", "t") as terminal:
        terminal.answer("you> ", "linger\n")
        terminal.answer("calls linger", "\x03")
        terminal.answer("[cancelled; front holds", "")
        terminal.answer("you> ", "pay rent\n")
        terminal.answer("approve? [y/n] ", "perhaps\n")
        terminal.answer("approve? [y/n] ", "y\n")
        terminal.answer("you> ", "\x04")
        assert terminal.exit_status() == 0
    assert [run["status"] for run in shell.json("show", "office:runtime", "t")["runs"]] == ["cancelled", "completed"]
    assert shell.payments == ["'rent'"]
