"""Finds credentials in text by their shape.

Every pattern takes linear time: a repeat is bounded, or possessive and entered once for each run of its characters.
Each begins with plain characters, and only then looks behind, which lets `re` skip to the places where it could match.
"""

import re
from collections.abc import Callable
from functools import cache, partial

REDACTED = "[redacted]"
_MAX_PASSES = 4
# Of a credential that follows no name. Most keys and values in JSON are shorter, and need no search.
_SHORTEST = 13

# A word starts here. In JSON text a line break is spelt with a letter, and in a URL "=" with a digit and a letter.
_START = r"(?:(?<![A-Za-z0-9])|(?<=\\[nrt])|(?<=%3D)|(?<=%20))"
# The ways that each kind begins, and what follows.
_TOKENS = {
    "sk-": r"(?=[\w-]{0,64}[A-Z0-9])[\w-]{20,}+",  # OpenAI, Anthropic, OpenRouter, DeepSeek
    "gsk_ xai- pplx- hf_ r8_ npm_ dop_v1_ shpat_ shpca_ shppa_ shpss_": r"[A-Za-z0-9]{30,}+",
    "AKIA ASIA ABIA ACCA": r"[A-Z0-9]{16,}+",  # AWS
    "AIza GOCSPX- ya29.": r"[\w-]{28,}+(?:\.[\w-]{20,}+)*+",  # Google
    "ghp_ gho_ ghu_ ghs_ ghr_ github_pat_": r"\w{30,}+",
    "glpat- gldt- glrt- glptt-": r"[\w-]{20,}+(?:\.\w++)*+",  # GitLab
    "xox": r"[a-z]-[0-9][A-Za-z0-9-]{9,}+",  # Slack
    "xapp-": r"[0-9][A-Za-z0-9-]{9,}+",
    "hooks.slack.com/": r"(?:services|workflows|triggers)/[\w/]{20,}+",
    "sk_live_ sk_test_ rk_live_ rk_test_ whsec_": r"[A-Za-z0-9+/]{10,}+",  # Stripe
    "SG.": r"[\w-]{22}\.[\w-]{43,}+",  # SendGrid
    "pypi-AgE": r"[\w-]{50,}+",
    "eyJ": r"(?<![_-]eyJ)[\w-]{8,}+\.[\w-]*+\.[\w-]*+(?:\.[\w-]++)*+",  # JSON web tokens, signed or encrypted
}
_KEY_LABEL = r"[A-Z0-9 ]{0,30}PRIVATE KEY(?: BLOCK)?-----"
# A key that was cut short has no end line, so it ends with the last character that a key could hold.
_PRIVATE_KEY = (
    rf"-----BEGIN {_KEY_LABEL}"
    rf"(?:(?:[^-]|-(?!----))*+-----END {_KEY_LABEL}|(?:[\w\s+/=:,]|\\[nr/]|-(?!----))*+)"
)
_SECRET_NAME = (
    r"(?:pass(?:word|wd|phrase|(?<=[_-]pass))|pwd|secret|token(?<!(?:page|next)token)(?<!(?:page|next)_token)"
    r"|a(?:pi|ccess|ccount)[_ -]?key|secret[_ -]?key|private[_ -]?key)"
)
_ENDS_IN_SECRET_NAME = re.compile(rf"{_SECRET_NAME}\Z")
_VALUES = (
    r'(?<=\\")(?:[^"\\\n]|\\\\\\"|\\[^"\n])++',  # within quotes that are themselves within a JSON string
    r'(?<=")(?<!\\")(?:[^"\\\n]|\\.)++',
    r"(?<=')(?:[^'\\\n]|\\.)++",
    r"""(?<!["'])(?!(?:null|none|true|false)\b|[=:{]|\[[]"'\\{])(?:[^\s"'\\]|\\(?![nrt"])|["']\b)++""",
)
_EQUALS = r"""(?:\\?["']|\*\*)?[ \t]{0,40}+(?:=>|:=|:\*\*(?= )|[:=])[ \t]{0,40}+"""
# In a sentence, "is" brings a secret only if the next word is quoted or is no plain word.
_IS = r""" is:? (?=\\?["']|[a-z]{0,40}+(?:[0-9@#$%^&*_+]|[!.-]\w{0,40}\d))"""
_ASSIGNMENT = rf"""({_SECRET_NAME}(?:{_EQUALS}|{_IS})(?:\\?["'])?+)"""
_BEARER = r"(bearer[ \t]{1,8})(?=[a-z]{0,19}+(?:[0-9_~+/=]|[.-]\w)|[a-z]{20})[\w.~+/=-]{8,}+"
_AUTHORIZATION = r"""(authorization[\\"']{0,2} ?[:=] ?[\\"']{0,2}(?:basic|bearer|token) {1,8})[\w.~+/=-]++"""
_URL_PASSWORD = r"""(://[^\s:/"?#]{0,256}+:)[^\s/"]{1,2048}(?=@)"""
_CARD = (
    rf"[2-6](?<={_START}(?<!\d\.).)\d{{3}}"
    r"(?:\d{9,15}|(?:[ \xa0-]\d{4}){3}(?:[ \xa0-]\d{3})?|[ \xa0-]\d{6}[ \xa0-]\d{4,5})(?![A-Za-z0-9]|-[0-9a-f]{12})"
)
_DOUBLED = bytes.maketrans(b"0123456789", b"0246813579")
_ISSUED = r"4\d{12}|4\d{15}|4\d{18}|(?:5\d|2[2-7])\d{14}|3[47]\d{13}|3[0689]\d{12}|(?:35|6\d)\d{14,17}"


def redact_credentials(text: str) -> str:
    """Replaces keys, tokens, passwords and payment card numbers with "[redacted]". Doing it again changes nothing."""
    if len(text) < _SHORTEST and not (":" in text or "=" in text or " is " in text.lower()):
        return text
    # Taking one credential out can uncover another that was joined to it.
    for _ in range(_MAX_PASSES):
        before = text
        for redact in _rules():
            text = redact(text)
        if text == before:
            return text
    return REDACTED


def is_secret_name(name: str) -> bool:
    """Whether a field of this name holds a credential, for data whose names and values are redacted apart."""
    return _ENDS_IN_SECRET_NAME.search(name[-32:].lower()) is not None


@cache
def _rules() -> tuple[Callable[[str], str], ...]:
    def replace(pattern: str, replacement: str = REDACTED) -> Callable[[str], str]:
        return partial(re.compile(pattern, re.ASCII).sub, replacement)

    def in_any_case(pattern: str) -> Callable[[str], str]:
        return partial(_redact_after_group, re.compile(pattern.encode()))

    tokens = (
        f"{re.escape(head)}(?<={_START}.{{{len(head)}}}){rest}"
        for heads, rest in _TOKENS.items()
        for head in heads.split()
    )
    return (
        replace(_PRIVATE_KEY),
        replace("|".join(tokens)),
        replace(_URL_PASSWORD, rf"\1{REDACTED}"),
        in_any_case(_AUTHORIZATION),
        in_any_case(_BEARER),
        partial(_redact_cards, re.compile(_CARD, re.ASCII)),
        in_any_case(f"{_ASSIGNMENT}(?:{'|'.join(_VALUES)})"),
    )


def _redact_after_group(pattern: re.Pattern[bytes], text: str) -> str:
    """Searches a lower-cased copy that has a byte for each character, since re.IGNORECASE cannot skip ahead."""
    kept, copied = [], 0
    for found in pattern.finditer(text.encode("ascii", "replace").lower()):
        kept += [text[copied : found.end(1)], REDACTED]
        copied = found.end()
    return "".join(kept) + text[copied:]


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
    digits = written.encode("ascii", "ignore").translate(None, b" -")
    # Luhn's check.
    total = sum(digits[::-2]) + sum(digits[-2::-2].translate(_DOUBLED)) - len(digits) * ord("0")
    return total % 10 == 0 and re.fullmatch(_ISSUED, digits.decode()) is not None
