import subprocess
import sys
from datetime import datetime
from pathlib import Path

import pytest
import typer
from typer.testing import CliRunner

from handrail.cli import app


def commands(command, words=()):
    if not hasattr(command, "commands"):
        return {words: command}
    return {k: v for name, each in command.commands.items() for k, v in commands(each, (*words, name)).items()}


COMMANDS = commands(typer.main.get_command(app))
ON_A_RUNTIME = {words: c for words, c in COMMANDS.items() if any(p.metavar == "MODULE:RUNTIME" for p in c.params)}


def required(command):
    """Words that fill whatever a command requires after its runtime."""
    needed = [each for each in command.params if each.required and each.metavar != "MODULE:RUNTIME"]
    words = [word for p in needed for word in ([p.opts[0]] if p.param_type_name == "option" else []) + ["office.py"]]
    return words + (["--done"] if command.name == "resolve" else [])


@pytest.mark.parametrize("words", COMMANDS, ids=" ".join)
def test_help_explains_the_command_and_each_parameter(shell, words):
    command, shown = COMMANDS[words], " ".join(shell(*words, "--help").stdout.split())
    assert len(command.help.split()) >= 3
    for parameter in command.params:
        assert parameter.help, f"{parameter.name} has no help"
        assert parameter.hidden or parameter.help.split()[0] in shown


@pytest.mark.parametrize("words", COMMANDS, ids=" ".join)
def test_an_unknown_option_or_a_missing_argument_is_named(shell, words):
    assert "--nonsense" in shell(*words, "--nonsense", exits=2).stderr
    if any(parameter.required for parameter in COMMANDS[words].params):
        assert "Missing" in shell(*words, exits=2).stderr


@pytest.mark.parametrize("words", ON_A_RUNTIME, ids=" ".join)
def test_a_missing_module_is_one_plain_line(shell, words):
    result = shell(*words, "absent:runtime", *required(COMMANDS[words]), exits=1)
    assert result.stderr.startswith("Error: there is no module absent in ")
    assert (result.stdout, result.stderr.count("\n")) == ("", 1)


@pytest.mark.parametrize(
    ("target", "source", "message"),
    [
        ("office", "", "give app:runtime"),
        (":runtime", "", "give app:runtime"),
        ("../office:runtime", "", "give app:runtime"),
        ("office:runtim", "", 'did you mean "runtime"?'),
        ("office:front", "", "is of type Agent"),
        ("other:runtime", "\n1 / 0", "ZeroDivisionError: division by zero (other.py, line 2)"),
        ("other:runtime", "def (", "SyntaxError: invalid syntax (other.py, line 1)"),
        ("other:runtime", "raise SystemExit(0)", "SystemExit: 0 (other.py, line 1)"),
        ("other:runtime", "import absent", "No module named 'absent' (other.py, line 1)"),
        ("other:runtime", "raise OSError('postgresql://u:hunter22@db/x')", "postgresql://u:[redacted]@db"),
        ("other:runtime", "import handrail; handrail.Runtime([], store='x')", "at least one entry agent"),
    ],
)
def test_a_wrong_runtime_argument_names_its_cause(shell, target, source, message):
    Path("other.py").write_text(source)
    assert message in shell("threads", target, exits=1).stderr


@pytest.mark.parametrize("target", ["office:blocking", "office.py:runtime", "./office.py:runtime"])
def test_a_sync_runtime_or_a_file_name_is_accepted(shell, target):
    shell.chat("hello")
    assert [thread["id"] for thread in shell.json("threads", target)] == ["t"]


@pytest.mark.parametrize("name", ["threads", "waits", "show", "export", "approve", "reject", "cancel", "recover"])
def test_a_missing_store_is_reported_and_not_created(shell, name):
    assert "there is no store at" in shell(name, "office:runtime", *required(COMMANDS[name,]), exits=1).stderr
    assert not Path("office.db").exists()


def test_a_database_with_no_store_is_reported_and_left_empty(shell, postgres_url, monkeypatch):
    monkeypatch.setenv("OFFICE_STORE", postgres_url)
    for _ in range(2):
        assert "there is no store in" in shell("threads", "office:runtime", exits=1).stderr
    assert "give --principal" in shell.chat("hello", exits=1).stderr


@pytest.mark.parametrize("name", ["show", "export", "approve", "reject", "resolve", "cancel"])
def test_an_id_that_names_nothing_is_one_plain_line(shell, name):
    shell.chat("hello")
    for wrong in ("absent", "", "\x1b[2J\nError: x", "\udcff", "w" * 999):
        stderr = shell(name, "office:runtime", wrong, *required(COMMANDS[name,])[1:], exits=1).stderr
        assert stderr.startswith("Error: ") and stderr[:-1].isprintable()


@pytest.mark.parametrize("option", ["--limits", "--channel", "--authenticate"])
def test_a_module_that_fails_is_one_plain_line_whichever_option_names_it(shell, option):
    Path("other.py").write_text("1 / 0")
    assert "(other.py, line 1)" in shell("serve", "office:runtime", option, "other:name", exits=1).stderr


@pytest.mark.parametrize("words", [words for words in COMMANDS if words[0] not in ("demo", "serve")], ids=" ".join)
def test_an_odd_value_for_any_parameter_gives_no_traceback_and_no_terminal_escape(shell, words):
    shell.chat("hello")
    usual = {"MODULE:RUNTIME": "office:runtime", "THREAD": "t", "TO": f"postgresql:///x?host={Path.cwd()}"}
    parameters = [each for each in COMMANDS[words].params if not getattr(each, "is_flag", False)]
    for odd in parameters:
        given = []
        for each in parameters:
            value = "~\x1b[2J\udcff" if each is odd else usual.get(each.metavar, "office.py")
            if each is odd or each.required:
                given.append(f"{each.opts[0]}={value}" if each.param_type_name == "option" else value)
        result = CliRunner().invoke(app, [*words, *given], input="hello", catch_exceptions=False, color=True)
        assert "\x1b[2J" not in result.output, odd.name


@pytest.mark.parametrize(
    "words",
    [
        "chat office:runtime --principal",
        "chat office:runtime --tenant",
        "import office:runtime - --principal",
        "import office:runtime - --tenant",
        "import office:runtime - --holder",
        "approve office:runtime w --by",
        "serve office:runtime --a2a absent --authenticate",
        "serve office:runtime --a2a absent --limits",
    ],
)
def test_an_unset_shell_variable_does_not_pass_for_the_default(shell, words):
    result = shell(*words.split(), "", input='[{"role": "user", "content": "Hi"}]', exits=2)
    assert f"'{words.split()[-1]}': it is empty" in result.stderr
    assert not Path("office.db").exists()


@pytest.mark.parametrize(
    ("line", "status"),
    [("graph office:runtime >&-", 0), ("check - <&-", 1), ("--help 1</dev/null", 1)],
    ids=["no output", "no input", "unwritable output"],
)
def test_a_stream_that_cannot_be_used_gives_no_traceback(shell, line, status):
    ran = subprocess.run(["sh", "-c", f'"$0" -m handrail.cli {line}', sys.executable], capture_output=True, text=True)
    assert "Traceback" not in ran.stderr and ran.returncode == status


def test_no_summary_in_the_list_of_commands_is_cut_short(shell):
    for group in ([], ["store"], ["token"]):
        assert "..." not in shell(*group, "--help").stdout.partition("Commands:")[2]


def test_a_tokens_expiry_is_in_local_time_like_every_other(shell):
    shell("token", "create", "office:runtime", "--principal", "ann", "--expires-in", "1d")
    [token] = shell.json("token", "list", "office:runtime")
    assert f"{datetime.fromtimestamp(int(token['expires_at']))}\n" in shell("token", "list", "office:runtime").stdout


def test_every_command_is_in_the_manual():
    page = Path(__file__).parents[2].joinpath("docs/commands.md").read_text()
    table = page[page.index("| Command |") :].partition("\n\n")[0]
    assert {"serve", "token", "worker", "store", "audit", "graph"} <= {words[0] for words in COMMANDS}
    assert [words for words in COMMANDS if f"`{' '.join(words)}" not in table] == []


def test_a_file_that_is_no_store_is_left_alone(shell):
    Path("office.db").write_text("my notes")
    assert "STORAGE_UNAVAILABLE" in shell("threads", "office:runtime", exits=1).stderr
    assert Path("office.db").read_text() == "my notes"


def test_help_loads_no_extra():
    ran = subprocess.run([sys.executable, "-X", "importtime", "-m", "handrail.cli", "--help"], capture_output=True)
    loaded = {line.split("|")[-1].strip().split(".")[0] for line in ran.stderr.decode().splitlines()}
    assert ran.returncode == 0 and "typer" in loaded
    assert not loaded & {"rich", "fastapi", "uvicorn", "psycopg", "openai", "pydantic_ai", "httpx", "mcp", "a2a"}
