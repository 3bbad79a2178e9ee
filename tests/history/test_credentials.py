import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from handrail.history.credentials import is_secret_name, redact_credentials

# Built from parts, so that no scanner takes this file for a leak.
BODY = "aB3dE6gH9j" * 4
PREFIXES = "sk- sk-proj- sk-ant-api03- gsk_ xai- hf_ npm_ AIza ya29. ghp_ github_pat_ glpat- xoxb-12- sk_live_ whsec_"
BEGIN, END = (f"-----{edge} RSA PRIVATE KEY-----" for edge in ("BEGIN", "END"))
CREDENTIALS = [
    *(prefix + BODY for prefix in PREFIXES.split()),
    "AKIA" + "ABCD2345" * 2,
    f"eyJ{BODY}.eyJ{BODY}.{BODY}",
    f"SG.{BODY[:22]}.{BODY}abc",
    f"hooks.slack.com/services/T01/B02/{BODY}",
    f"{BEGIN}\nProc-Type: 4,ENCRYPTED\n\n{BODY}\n{BODY}==\n{END}",
    "4111111111111111",
    "4111 1111 1111 1111",
    "4111\xa01111\xa01111\xa01111",
    "5555-5555-5555-4444",
    "3782 822463 10005",
]


@pytest.mark.parametrize("credential", CREDENTIALS)
@pytest.mark.parametrize("around", ["{}", "Use {}. Thanks", "line\n{}\nline", "密钥{}です", "({})"])
def test_a_credential_is_replaced_and_the_text_around_it_is_kept(credential, around):
    text, expected = around.format(credential), around.format("[redacted]")
    assert redact_credentials(text) == expected
    as_json = json.dumps(text, ensure_ascii=False)
    assert json.loads(redact_credentials(as_json)) == expected


@pytest.mark.parametrize(
    ("template", "secret"),
    [
        ("password={} next", "hunter2"),
        ("DB_PASSWORD = {}\nPORT=1", "p@ss;w'rd&1"),
        ("My password: {}", "[x]y"),
        ("My password is {} thanks", "hunter2"),
        ("**Password:** {}", "hunter2"),
        ('{{"apiKey": "{}", "n": 1}}', 'two "words'.replace('"', '\\"')),
        ("client_secret='{}' next", "two words"),
        ("aws_secret_access_key={}", "abc/DEF+123"),
        ("X-Api-Key: {}", "abc"),
        ("postgresql://app:{}@db:5432/desk", "p@ss:word"),
        ("redis://:{}@cache", "hunter2"),
        ("Authorization: Basic {}", "dXNlcjpwYXNz"),
        ("authorization: bearer {}", "abc"),
        ("send Bearer {} with it", "abc123.def"),
        ("order 2024 {} 12/27", "4111 1111 1111 1111"),
        ("key: {}", f"{BEGIN}\n{BODY}\n{BODY[:9]}"),
    ],
)
def test_a_secret_known_by_its_setting_is_replaced(template, secret):
    text, expected = template.format(secret), template.format("[redacted]")
    assert redact_credentials(text) == expected
    assert redact_credentials(json.dumps(text)) == json.dumps(expected)


@pytest.mark.parametrize(
    "text",
    [
        "I forgot my password. The password is wrong, and the bearer of bad news is me.",
        "task-1234567890123456789012345 and sk-learn-is-a-library-for-python",
        "max_tokens=4096, next_page_token=abc, password == other",
        '{"password": null, "secret": "", "token": {"a": 1}}',
        "https://example.com:8080/a@b and ada@example.com",
        "4111 1111 1111 1112 at 1700000000004, p=0.4111111111111111",
        "41111111-1111-1111-8111-111111111111",
        "-----BEGIN PUBLIC KEY-----",
    ],
)
def test_text_that_only_resembles_a_credential_is_kept(text):
    assert redact_credentials(text) == text


def test_a_field_is_known_to_be_secret_by_its_name():
    names = ["password", "apiKey", "AUTH_TOKEN", "max_tokens", "password_hint", "compass", "nextPageToken"]
    assert [name for name in names if is_secret_name(name)] == names[:3]


PIECES = ["password", "=", ":", '"', "'", "\\", " ", "\n", "://", "@", "Bearer ", "[redacted]", "a", "1", BEGIN, END]


@settings(max_examples=400, derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from(PIECES) | st.sampled_from(CREDENTIALS), max_size=12).map("".join))
def test_redacting_twice_is_the_same_as_once(text):
    once = redact_credentials(text)
    assert redact_credentials(once) == once


@pytest.mark.parametrize(
    "unit", ["eyJ", "-eyJ", "\\neyJ", "sk-", "://a:", "4111 ", "password ", 'pwd="', "bearer ", BEGIN]
)
def test_a_megabyte_of_near_misses_ends_and_hides_no_credential(unit):
    """A pattern that is quadratic here would outlast the suite's timeout."""
    assert BODY not in redact_credentials(unit * (1_000_000 // len(unit)) + f"\n@ ghp_{BODY}")
