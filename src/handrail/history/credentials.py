"""Finds credentials in text by their shape.

Every pattern takes linear time: a repeat is bounded, or possessive and entered once for each run of its characters.
"""

import re
from collections.abc import Callable
from functools import cache, partial

REDACTED = "[redacted]"
_MAX_PASSES = 4

# A word starts here. In JSON text a line break is spelt with a letter, and in a URL "=" with a digit and a letter.
_START = r"(?:(?<![A-Za-z0-9])|(?<=\\[nrt])|(?<=%3D)|(?<=%20))"
_TOKENS = (
    r"sk-(?=[\w-]{0,64}[A-Z0-9])[\w-]{20,}+",  # OpenAI, Anthropic, OpenRouter, DeepSeek
    r"(?:gsk_|xai-|pplx-|hf_|r8_|npm_|dop_v1_|shp(?:at|ca|pa|ss)_)[A-Za-z0-9]{30,}+",
    r"(?:AKIA|ASIA|ABIA|ACCA)[A-Z0-9]{16,}+",  # AWS
    r"(?:AIza|GOCSPX-|ya29\.)[\w-]{28,}+(?:\.[\w-]{20,}+)*+",  # Google
    r"(?:gh[pousr]_|github_pat_)\w{30,}+",
    r"gl(?:pat|dt|rt|ptt)-[\w-]{20,}+(?:\.\w++)*+",  # GitLab
    r"(?:xox[a-z]|xapp)-[0-9][A-Za-z0-9-]{9,}+",  # Slack
    r"hooks\.slack\.com/(?:services|workflows|triggers)/[\w/]{20,}+",
    r"(?:[sr]k_(?:live|test)|whsec)_[A-Za-z0-9+/]{10,}+",  # Stripe
    r"SG\.[\w-]{22}\.[\w-]{43,}+",  # SendGrid
    r"pypi-AgE[\w-]{50,}+",
    r"(?<![_-])eyJ[\w-]{8,}+\.[\w-]*+\.[\w-]*+(?:\.[\w-]++)*+",  # JSON web tokens, signed or encrypted
)
_TOKEN_HINT = r"[_.-][\w+/-]{10}|a[kbsc][ic]a|aiza|eyj"
_KEY_LABEL = r"[A-Z0-9 ]{0,30}PRIVATE KEY(?: BLOCK)?-----"
# A key that was cut short has no end line, so it ends with the last character that a key could hold.
_PRIVATE_KEY = (
    rf"-----BEGIN {_KEY_LABEL}"
    rf"(?:(?:[^-]|-(?!----))*+-----END {_KEY_LABEL}|(?:[\w\s+/=:,]|\\[nr/]|-(?!----))*+)"
)
_SECRET_NAME = (
    r"(?:pass(?:word|wd|phrase)|[_-]pass|pwd|secret|(?:api|access|secret|private|account)[_ -]?key"
    r"|(?<!page)(?<!page_)(?<!next)(?<!next_)token)"
)
_VALUES = (
    r'(?<=\\")(?:[^"\\\n]|\\\\\\"|\\[^"\n])++',  # within quotes that are themselves within a JSON string
    r'(?<=")(?<!\\")(?:[^"\\\n]|\\.)++',
    r"(?<=')(?:[^'\\\n]|\\.)++",
    r"""(?<!["'])(?!(?:null|none|true|false)\b|[=:{]|\[[]"'\\{])(?:[^\s"'\\]|\\(?![nrt"])|["']\b)++""",
)
_EQUALS = r"""(?:\\?["']|\*\*)?[ \t]{0,40}+(?:=>|:=|:\*\*(?= )|[:=])[ \t]{0,40}+"""
# In a sentence, "is" brings a secret only if the next word is quoted or is no plain word.
_IS = r""" is:? (?=\\?["']|[a-z]{0,40}+(?:[0-9@#$%^&*_+]|[!.-]\w{0,40}\d))"""
_ASSIGNMENT = rf"""(?i)({_SECRET_NAME}(?:{_EQUALS}|{_IS})(?:\\?["'])?+)"""
_BEARER = r"(?i)(bearer[ \t]{1,8})(?=[a-z]{0,19}+(?:[0-9_~+/=]|[.-]\w)|[a-z]{20})[\w.~+/=-]{8,}+"
_AUTHORIZATION = r"""(?i)(authorization[\\"']{0,2} ?[:=] ?[\\"']{0,2}(?:basic|bearer|token) {1,8})[\w.~+/=-]++"""
_URL_PASSWORD = r"""(://[^\s:/"?#]{0,256}+:)[^\s/"]{1,2048}(?=@)"""
_CARD_GROUPS = r"[2-6]\d{3}(?:\d{9,15}|(?:[ \xa0-]\d{4}){3}(?:[ \xa0-]\d{3})?|[ \xa0-]\d{6}[ \xa0-]\d{4,5})"
_CARD = rf"{_START}(?<!\d\.){_CARD_GROUPS}(?![A-Za-z0-9]|-[0-9a-f]{{12}})"
_ISSUED = r"4\d{12}|4\d{15}|4\d{18}|(?:5\d|2[2-7])\d{14}|3[47]\d{13}|3[0689]\d{12}|(?:35|6\d)\d{14,17}"


def redact_credentials(text: str) -> str:
    """Replaces keys, tokens, passwords and payment card numbers with "[redacted]". Doing it again changes nothing."""
    # Taking one credential out can uncover another that was joined to it.
    for _ in range(_MAX_PASSES):
        before = text
        lowered = text.lower()
        for hint, redact in _rules():
            if hint(lowered):
                text = redact(text)
        if text == before:
            return text
    return REDACTED


def is_secret_name(name: str) -> bool:
    """Whether a field of this name holds a credential, for data whose names and values are redacted apart."""
    return re.search(rf"(?i){_SECRET_NAME}\Z", name[-32:]) is not None


@cache
def _rules() -> tuple[tuple[Callable[[str], object], Callable[[str], str]], ...]:
    """Each rule, behind a far cheaper test of the lower-cased text that clean text nearly always fails."""

    def replace(pattern: str, replacement: str = rf"\1{REDACTED}") -> Callable[[str], str]:
        return partial(re.compile(pattern, re.ASCII).sub, replacement)

    def has_assignment(text: str) -> bool:
        return ("pass" in text or "key" in text or "token" in text or "secret" in text or "pwd" in text) and (
            ":" in text or "=" in text or " is " in text
        )

    return (
        (lambda text: "private key" in text, replace(_PRIVATE_KEY, REDACTED)),
        (
            re.compile(_TOKEN_HINT).search,
            replace(f"{_START}(?:{'|'.join(_TOKENS)})", REDACTED),
        ),
        (lambda text: "://" in text and "@" in text, replace(_URL_PASSWORD)),
        (lambda text: "authorization" in text, replace(_AUTHORIZATION)),
        (lambda text: "bearer" in text, replace(_BEARER)),
        (re.compile(_CARD_GROUPS, re.ASCII).search, partial(_redact_cards, re.compile(_CARD, re.ASCII))),
        (has_assignment, replace(f"{_ASSIGNMENT}(?:{'|'.join(_VALUES)})")),
    )


def _redact_cards(candidates: re.Pattern[str], text: str) -> str:
    kept, copied, position = [], 0, 0
    while found := candidates.search(text, position):
        # Three digits after four groups are either the end of a long number or a security code.
        readings = (found[0], found[0][:19]) if len(found[0]) == 23 else (found[0],)
        if any(map(_is_card, readings)):
            kept += [text[copied : found.start()], REDACTED]
            copied = position = found.end()
        else:
            position = found.start() + 1  # The card may start at the next group of digits.
    return "".join(kept) + text[copied:]


def _is_card(written: str) -> bool:
    digits = "".join(filter(str.isdigit, written))
    if not re.fullmatch(_ISSUED, digits):
        return False
    doubled = (sum(divmod(2 * int(digit), 10)) for digit in digits[-2::-2])
    return (sum(map(int, digits[::-2])) + sum(doubled)) % 10 == 0
