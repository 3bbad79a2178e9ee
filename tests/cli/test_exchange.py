import json
from pathlib import Path

import pytest

CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Un café"},
    {
        "role": "assistant",
        "content": None,
        "tool_calls": [{"id": "a", "function": {"name": "brew", "arguments": "{}"}}],
    },
    {"role": "tool", "tool_call_id": "a", "content": "ready"},
    {"role": "assistant", "content": "Voilà"},
]
RESPONSES = [
    {"role": "user", "content": [{"type": "input_text", "text": "Un café"}]},
    {"type": "function_call", "call_id": "a", "name": "brew", "arguments": "{}"},
    {"type": "function_call_output", "call_id": "a", "output": "ready"},
    {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Voilà"}]},
]
LINE = json.dumps({"task": 1, "messages": CHAT}, ensure_ascii=False)


def exported(shell, thread, runtime="office:runtime"):
    return json.loads(shell("export", runtime, thread).stdout)


def test_an_exported_thread_goes_on_in_another_store_under_its_edges(shell):
    shell.chat("it is secretword", "pay rent", "/approve", options=["--principal", "c1", "--tenant", "acme"])
    shell("export", "office:runtime", "t", "-o", "t.json")
    assert Path("t.json").stat().st_mode & 0o777 == 0o600
    assert "File exists" in shell("export", "office:runtime", "t", "-o", "t.json", exits=1).stderr
    shell("import", "office:copy", "t.json", "--thread", "t")
    before, after = exported(shell, "t"), exported(shell, "t", "office:copy")
    assert after == before
    assert (after["holder"], after["principal"]) == (["front", "billing"], {"subject": "c1", "tenant": "acme"})
    assert "billing> more" in shell("chat", "office:copy", "--thread", "t", input="more").stdout
    assert "secretword" not in shell("show", "office:copy", "t", "--seen-by", "billing").stdout
    assert len(shell.payments) == 1


def test_a_failed_call_is_still_failed_after_the_round_trip(shell):
    failed = [*CHAT[:3], CHAT[3] | {"content": "no beans", "is_error": True}, *CHAT[1:], *CHAT[1:3]]
    [first] = shell.json("import", "office:runtime", "-", input=json.dumps(failed))
    [second] = shell.json("import", "office:runtime", "-", input=json.dumps(exported(shell, first)))
    results = [each for each in exported(shell, second)["messages"] if each["role"] == "tool"]
    assert [(each["content"], each.get("is_error")) for each in results] == [
        ("no beans", True),
        ("ready", None),
        ("[No result was recorded.]", True),
    ]


def test_a_dash_is_standard_output(shell):
    shell.chat("hello")
    assert json.loads(shell("export", "office:runtime", "t", "-o", "-").stdout) == exported(shell, "t")


def test_images_and_files_survive_the_round_trip(shell):
    parts = [
        {"type": "text", "text": "See these"},
        {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAEC"}},
        {"type": "file", "file": {"filename": "a.pdf", "file_data": "data:application/pdf;base64,AwQF"}},
    ]
    [thread] = shell.json("import", "office:runtime", "-", input=json.dumps([{"role": "user", "content": parts}]))
    assert exported(shell, thread)["messages"] == [{"role": "user", "content": parts}]


@pytest.mark.parametrize(
    ("data", "count"),
    [
        (json.dumps(CHAT, indent=2).encode(), 1),
        (json.dumps(RESPONSES).encode(), 1),
        (f"{LINE}\n{json.dumps(CHAT)}\n".encode(), 2),
        (f"{LINE}\r\n\r\n{LINE}".encode("utf-8-sig"), 2),
        (f"{LINE}\r\n".encode("utf-16"), 1),
        (f"[{LINE}, {LINE}]".encode(), 2),
    ],
    ids=["chat", "responses", "jsonl", "windows", "utf-16", "array"],
)
def test_each_form_of_file_gives_the_same_conversation(shell, data, count):
    Path("in.json").write_bytes(data)
    threads = shell(
        "import", "office:runtime", "in.json", "--holder", "front,billing", "--tenant", "acme"
    ).stdout.split()
    assert len(threads) == count
    for found in (exported(shell, thread) for thread in threads):
        assert [message["content"] for message in found["messages"]] == ["Un café", "", "ready", "Voilà"]
        assert (found["holder"], found["principal"]["tenant"]) == (["front", "billing"], "acme")


@pytest.mark.parametrize(
    ("last", "cause"),
    [
        (b'{"messages": [oops]}', "not JSON: Expecting value at line 3, column 15"),
        (b'{"messages": [{"role": "wizard"}]}', "line 3: messages[0]: 'wizard' is no role"),
        (b'{"role": "user", "content": "hi"}', "line 3: Object missing required field `messages`"),
        (b"[]", "line 3: there is no user or assistant message"),
        (json.dumps({"messages": CHAT, "principal": {"subject": ""}}).encode(), "line 3: a principal's subject"),
        (b"[" * 100_000, "line 3: it is nested too deeply"),
        (b'"caf\xe9"', "not UTF-8"),
    ],
    ids=range(7),
)
def test_a_file_with_a_bad_line_imports_nothing(shell, last, cause):
    Path("in.jsonl").write_bytes(f"{LINE}\n\n".encode() + last)
    assert cause in shell("import", "office:runtime", "in.jsonl", exits=1).stderr
    assert not Path("office.db").exists()


def test_a_refused_holder_takes_back_the_lines_before_it(shell):
    lines = f"{LINE}\n{json.dumps({'messages': CHAT, 'holder': 'billing'})}"
    assert (
        "line 2: holder must be an entry agent" in shell("import", "office:runtime", "-", input=lines, exits=1).stderr
    )
    assert shell.json("threads", "office:runtime") == []


def test_what_import_cannot_know_it_asks_for(shell):
    assert "--holder: one of typed, guarded" in shell("import", "office:unusual", "-", input=LINE, exits=1).stderr
    assert "holds 2" in shell("import", "office:runtime", "-", "--thread", "t", input=LINE * 2, exits=1).stderr
    assert "no conversation" in shell("import", "office:runtime", "-", input="\n", exits=1).stderr
