"""Make other people's text safe to show and store: no terminal controls, and no secrets that can be recognised.

Masking is for the terminal, JSON and snapshots. It cannot find every secret, so what is meant for sharing uses
`command_summary` instead. Every pattern here takes time in proportion to the text: each is bounded, or can start
only at the beginning of a run of characters.
"""

import os
import re
import shlex
from collections.abc import Mapping, Sequence
from functools import lru_cache

from gputop.privacy.secret_signs import ends_like_a_secret, is_harmless, looks_random, names_a_secret

MASK = "***"

# Each pattern's named group is the part that stays.
_KNOWN_FORMS = re.compile(
    "|".join(
        (
            r"(?P<scheme>\b(?:Bearer|Basic) +)[\w.~+/=-]{6,}",
            r"(?P<url_user>://[^\s/:@]{0,200}:)\S{1,500}(?=@)",
            r"(?P<url_token>://)[^\s/:@]{1,500}(?=@)",
            r"(?P<user>(?<![^\s='\"])\w[\w.-]{0,100}:)(?!//)[^\s@]{1,200}(?=@\w)",  # user:password@host
            r"(?P<oracle>(?<![^\s='\"])\w{1,100}/)[^\s@/]{1,200}(?=@[\w.-]{1,200}[:/])",  # user/password@host:1521
            r"(?P<curl>(?<!\S)(?:-u|--user|--proxy-user)[ =][^\s:]{1,200}:)(?!\d{1,10}(?:\s|$))\S+",
            r"(?P<query>[?&][\w.%-]{1,100}=)(?!\d{1,5}(?:[&\s]|$))[^\s&\"']+",
            r"(?P<hook>://[\w.-]{0,200}?(?:hook|discord|telegram|ntfy)[\w.:-]{0,200}/|/(?:web)?hooks?/)[^\s\"']+",
            r"\b(?:hf_[A-Za-z0-9]{16,}|(?:sk|glpat|xox[a-z]|nvapi|xai)-[\w-]{12,}|AIza[\w-]{30,}|eyJ[\w.-]{16,}"
            r"|(?:gh[pousr]|github_pat|sk_live|gsk|r8|wandb_v1)_\w{8,}|(?:AKIA|ASIA)[A-Z0-9]{16})",
            r"(?<![^\s='\"])[\da-f]{8}(?:-[\da-f]{4}){3}-[\da-f]{12}\b",  # some services' keys are UUIDs
        )
    )
)
_ALPHANUMERIC_RUN = re.compile(r"[A-Za-z0-9]{8,}")
# A name, and what stands between it and its value: key=, "key": or os.environ["KEY"] = or login(
_ASSIGNMENT = re.compile(r"""(?<![\w.-])([\w.-]{1,100})(?:\\?["']?\]? {0,4}(=|:(?![/:])) {0,4}|(\())""")
_VALUE_START = re.compile(r"""["']?([^\s,;&"')}]{0,200})""")
_WHOLE_VALUE = re.compile(r"""(?:"(?:[^"\\]|\\.)*"?|'[^']*'?|\[[^\]]*\]?|\{[^}]*\}?|\\.|\S)+""")
_REST_OF_HEADER = re.compile(r"""[^"'\[{\n][^"'\n]*""")
_SCRIPT_FLAG = re.compile(r"-[a-z]{0,3}c")  # of a shell or of Python: the next word is a script
_OPTION = re.compile(r"--[A-Za-z][\w.-]*(?:=|$)|-[A-Za-z]$|(?:--|&&|\|\|?|;)$")
_PASSWORD_FLAGS = ("-p", "-P", "-k")
_PASSWORD_FLAGS_OF = {"redis-cli": ("-a",), "ldapsearch": ("-w",), "openssl": ("-passin", "-passout")}
_PORT_OR_PATH = re.compile(r"\d{1,5}(?:[.:]\d{1,5})?$|~?/|\.\.?/")
_GLUED_PASSWORD = re.compile(r"-p(?![a-z_-]*$|\d{1,5}$).+")  # but not ffmpeg's -pix_fmt
_GLUES_PASSWORDS = ("mysql", "mariadb", "sshpass", "7z")
_NOT_SECRETS = frozenset({"PWD", "OLDPWD"})


def printable(text: str) -> str:
    """Return the text with control, direction and undecodable characters written as escapes, such as `\\x1b`."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else _escape(char) for char in text)


def _escape(char: str) -> str:
    """Return a character's escape. U+DC80 to U+DCFF are how Python holds undecodable bytes."""
    undecodable_byte = ord(char) - 0xDC00
    return f"\\x{undecodable_byte:02x}" if 0x80 <= undecodable_byte <= 0xFF else ascii(char)[1:-1]


def _mask_by_appearance(text: str) -> str:
    """Mask what looks like a secret whatever it is called: credentials in URLs, well-known tokens, and random text."""
    # A pattern's named group, if it has one, is the prefix that stays, such as "Bearer ".
    text = _KNOWN_FORMS.sub(lambda match: (match[match.lastgroup] if match.lastgroup else "") + MASK, text)
    return _ALPHANUMERIC_RUN.sub(lambda match: MASK if looks_random(match[0]) else match[0], text)


def _mask_assignments(text: str, to_the_end: bool) -> str:
    """Mask the value of each `name=value` or `name: value` whose name says that it is a secret.

    `to_the_end` masks all the text after such a name. It is for a single command-line argument, in which a space does
    not end the value.
    """
    pieces, copied_to = [], 0
    for assignment in _ASSIGNMENT.finditer(text):
        if assignment.start() >= copied_to and (value := _secret_value(assignment)):
            pieces += [text[copied_to : value.start()], MASK]
            copied_to = len(text) if to_the_end else value.end()
    return "".join([*pieces, text[copied_to:]])


def _secret_value(assignment: re.Match[str]) -> re.Match[str] | None:
    """Return the match of the value that follows an assignment or a call, if its name says that it is a secret."""
    name, separator, call_bracket = assignment.groups()
    if not (ends_like_a_secret(name) if call_bracket else names_a_secret(name)):
        return None
    text, position = assignment.string, assignment.end()
    first_word = _VALUE_START.match(text, position)
    if first_word and first_word[1] and is_harmless(name, first_word[1]):
        return None
    http_header_value = _REST_OF_HEADER.match(text, position) if separator == ":" else None  # it may have spaces
    return http_header_value or _WHOLE_VALUE.match(text, position)


class _OptionValueMasker:
    """Goes through words in order, and masks the values of each option whose name says that it is a secret.

    In a command, a secret may also follow a flag such as -p, or a name with no dashes. In a sentence, such as "Host
    key verification failed", it may not.
    """

    def __init__(self, is_command: bool) -> None:
        self._is_command = is_command
        self._option = ""  # the secret option whose values come next, if any
        self._has_had_value = False
        self._password_flags = set(_PASSWORD_FLAGS)
        self._program_joins_password = False  # as mysql does, in -psecret

    def masked(self, word: str) -> str:
        """Take the next word of the text, and return it as it is, or masked if it is a secret option's value.

        Any other word is remembered if a secret is likely to follow it, or if it names a program with password flags of
        its own.
        """
        bare_word = word.strip("\"',[]()")
        if self._option and self._is_value(bare_word):
            return word if self._value_is_harmless(bare_word) else MASK
        program = os.path.basename(bare_word)
        self._password_flags.update(_PASSWORD_FLAGS_OF.get(program, ()))
        self._program_joins_password |= program.startswith(_GLUES_PASSWORDS)
        self._option = bare_word if self._takes_secret(bare_word) else ""
        self._has_had_value = False
        return f"-p{MASK}" if self._is_command and self._has_joined_password(bare_word) else word

    def _is_value(self, word: str) -> bool:
        """Return whether the word is a value of the secret option before it.

        A short option has one value. A long option's values go on until the next option or a Python script.
        """
        if _OPTION.match(word):
            return False
        return not self._has_had_value or (self._option.startswith("--") and not word.endswith(".py"))

    def _value_is_harmless(self, value: str) -> bool:
        """Return whether a value of the secret-sounding option is plainly no secret, such as a port or a path.

        If its first value is harmless, the option takes no secret after all, and is forgotten.
        """
        if self._option in self._password_flags:
            harmless = bool(_PORT_OR_PATH.match(value))
        else:
            harmless = is_harmless(self._option, value)
        if harmless and not self._has_had_value:
            self._option = ""
        self._has_had_value = True
        return harmless

    def _takes_secret(self, word: str) -> bool:
        """Return whether a secret is likely to follow this word."""
        if word.startswith("-") and names_a_secret(word):
            return True
        return self._is_command and (word in self._password_flags or ends_like_a_secret(word))

    def _has_joined_password(self, word: str) -> bool:
        """Return whether the word is -p with a password directly behind it."""
        if self._program_joins_password and word.startswith("-p") and word != "-p":
            return True
        return bool(_GLUED_PASSWORD.fullmatch(word))


@lru_cache(maxsize=256)  # the commands of a sweep, or of a job's ranks, differ in a word or two
def _mask(text: str, is_command: bool = True, is_one_value: bool = False) -> str:
    """Mask a text's secret assignments, then its secret options' values, and then whatever looks like a secret.

    `is_command` says that it is a command line and not prose. `is_one_value` says that it is a single argument or
    variable, so that a secret in it runs to its end.
    """
    words_and_spaces = re.split(r"(\s+)", _mask_assignments(text, to_the_end=is_one_value))
    words_and_spaces[::2] = map(_OptionValueMasker(is_command).masked, words_and_spaces[::2])
    return _mask_by_appearance("".join(words_and_spaces))


def mask_text(text: str) -> str:
    """Mask the secrets in a message, such as another program's error."""
    return _mask(text, is_command=False)


def mask_words(argv: Sequence[str]) -> list[str]:
    """Return a command's words with their secrets masked."""
    masked: list[str] = []
    for word in map(_OptionValueMasker(is_command=True).masked, argv):
        previous = masked[-1] if masked else ""
        # The word after `sh -c` is a whole command, and so is the first word of a process that has retitled itself.
        is_script = not masked or bool(_SCRIPT_FLAG.fullmatch(previous))
        if previous in ("-u", "--user", "--proxy-user"):  # curl takes user:password here
            word = _mask_by_appearance(f"-u {word}").removeprefix("-u ")
        masked.append(_mask(word, is_one_value=not is_script))
    return masked


def mask_command(argv: Sequence[str]) -> str:
    """Return a command as one line of printable text, with its secrets masked."""
    words = map(printable, mask_words(argv))
    return " ".join(shlex.quote(word) if " " in word and len(argv) > 1 else word for word in words).strip()


def words_of(command: str) -> list[str]:
    """Split what `mask_command` returned, which quotes only the words that have a space."""
    words = re.findall(r"""'[^']*(?:'"'"'[^']*){0,1000}'(?= |$)|[^ ]+""", command)
    return [word[1:-1].replace("'\"'\"'", "'") if " " in word else word for word in words] or [command]


def mask_environment(environment: Mapping[str, str]) -> dict[str, str]:
    """Return the variables as printable text, with their secrets masked."""
    masked = {}
    for name, value in environment.items():
        is_secret = name not in _NOT_SECRETS and names_a_secret(name) and not is_harmless(name, value)
        masked[printable(name)] = MASK if is_secret else printable(_mask(value, is_one_value=True))
    return masked
