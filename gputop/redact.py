"""Make other people's text safe to show and store: no terminal controls, no secrets."""

import re
import shlex
from collections.abc import Mapping, Sequence

MASK = "***"

# The name's last word decides, so that --max-tokens, --tokenizer and --key-dim stay readable.
_SECRET_NAME = (
    r"(?:(?:token|secret|passw(?:or)?d|passphrase|(?:api|access|secret|private|account)[-_]?keys?|credentials?)"
    r"|(?<![a-z])(?:key|pass|pwd|pw|pat|auth|authorization|cookie|sig|signature|dsn|jwt|webhook))"
    r"(?:[-_](?:id|value|url|\d+))?"
)
_VALUE = r"""(?:"[^"]*"|'[^']*'|[^\s"'&]+)"""
_IS_SECRET_NAME = re.compile(rf"{_SECRET_NAME}$", re.IGNORECASE)
_PLAIN_NAME = re.compile(r"[\w.+-]+")
_IN_TEXT = re.compile(
    "|".join(
        (
            r"(?P<scheme>\b(?:Bearer|Basic)\s+)[\w.~+/=-]{6,}",
            rf"""(?P<assigned>{_SECRET_NAME}["']?\s*[=:]\s*(?:(?:Bearer|Basic|Token)\s+)?){_VALUE}""",
            rf"(?P<flag>(?<!\S)--?[\w.-]{{0,60}}?{_SECRET_NAME}\s+)(?!-){_VALUE}",
            r"(?P<url>://[^\s/:@]*:)[^\s/]+(?=@)",
            r"(?P<bare_url>://)[^\s/:@]{20,}(?=@)",
            r"(?P<hook>hooks\.slack\.com/services/|discord\.com/api/webhooks/)\S+",
            r"(?-i:\b(?:hf_[A-Za-z0-9]{16,}|(?:sk|glpat|xox[a-z]|nvapi)-[\w-]{12,}|(?:gh[pousr]|github_pat)_\w{16,}"
            r"|(?:AKIA|ASIA)[A-Z0-9]{16}|AIza[\w-]{30,}|eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]+))",
        )
    ),
    re.IGNORECASE,
)
_NOT_SECRETS = frozenset({"PWD", "OLDPWD"})


def printable(text: str) -> str:
    """Control, direction and undecodable characters, spelled out as Python would."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else _spelled(char) for char in text)


def _spelled(char: str) -> str:
    undecodable_byte = ord(char) - 0xDC00
    return f"\\x{undecodable_byte:02x}" if 0x80 <= undecodable_byte <= 0xFF else ascii(char)[1:-1]


def mask_text(text: str) -> str:
    return _IN_TEXT.sub(lambda found: (found[found.lastgroup] if found.lastgroup else "") + MASK, text)


def mask_command(argv: Sequence[str]) -> str:
    """A command line as one line of text."""
    words = []
    for previous, word in zip(["", *argv], argv):
        name, equals, _ = word.partition("=")
        if previous.startswith("-") and _names_a_secret(previous) and not word.startswith("--"):
            words.append(MASK)
        elif equals and _names_a_secret(name):
            words.append(f"{name}={MASK}")
        else:
            shown = printable(mask_text(word))
            words.append(shlex.quote(shown) if " " in shown and len(argv) > 1 else shown)
    return " ".join(words).strip()


def mask_environment(environment: Mapping[str, str]) -> dict[str, str]:
    """Stricter than for commands: a variable is masked if any word of its name suggests a secret."""
    return {
        printable(name): MASK
        if name not in _NOT_SECRETS and any(map(_names_a_secret, name.split("_")))
        else printable(mask_text(value))
        for name, value in environment.items()
    }


def _names_a_secret(name: str) -> bool:
    return bool(_PLAIN_NAME.fullmatch(name) and _IS_SECRET_NAME.search(name))
