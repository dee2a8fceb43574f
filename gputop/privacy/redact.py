"""Make other people's text safe to show and store: no terminal controls, and no secrets that can be recognised.

Masking is for the terminal, JSON and snapshots. It cannot find every secret, so what is meant for sharing uses
`command_summary` instead. Every pattern here takes time in proportion to the text: each is bounded, or can start
only at the beginning of a run of characters.
"""

import os
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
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
_RUN = re.compile(r"[A-Za-z0-9]{8,}")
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
    """Control, direction and undecodable characters, spelled out as Python would."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else _spelled(char) for char in text)


def _spelled(char: str) -> str:
    undecodable_byte = ord(char) - 0xDC00
    return f"\\x{undecodable_byte:02x}" if 0x80 <= undecodable_byte <= 0xFF else ascii(char)[1:-1]


def _mask_by_form(text: str) -> str:
    """Mask what is a secret under any name: credentials in URLs, well-known tokens, and what looks random."""
    text = _KNOWN_FORMS.sub(lambda found: (found[found.lastgroup] if found.lastgroup else "") + MASK, text)
    return _RUN.sub(lambda found: MASK if looks_random(found[0]) else found[0], text)


def _mask_assignments(text: str, to_the_end: bool) -> str:
    """Mask the value of each `name=value` or `name: value` whose name says that it is a secret.

    Within one argument nothing shows where such a value ends, so `to_the_end` masks all that follows it.
    """
    pieces, done = [], 0
    for found in _ASSIGNMENT.finditer(text):
        name, is_call = found[1], bool(found[3])
        if found.start() < done or not (ends_like_a_secret(name) if is_call else names_a_secret(name)):
            continue
        start = _VALUE_START.match(text, found.end())
        if start and start[1] and is_harmless(name, start[1]):
            continue
        is_header = found[2] == ":" and _REST_OF_HEADER.match(text, found.end())
        if value := is_header or _WHOLE_VALUE.match(text, found.end()):
            pieces += [text[done : value.start()], MASK]
            done = len(text) if to_the_end else value.end()
    return "".join([*pieces, text[done:]])


def _mask_option_values(words: Sequence[str], is_command: bool) -> Iterator[str]:
    """Yield the words, with a mask for each value of an option whose name says that it is a secret.

    A long option's values go on until the next option. In a command, a secret may also follow a flag such as -p, or a
    name with no dashes. In a sentence, such as "Host key verification failed", it may not.
    """
    name, values_seen, flags, glues = "", 0, set(_PASSWORD_FLAGS), False
    for word in words:
        bare = word.strip("\"',[]()")
        takes_more = not values_seen or (name.startswith("--") and not bare.endswith(".py"))
        if name and takes_more and not _OPTION.match(bare):
            stays = _PORT_OR_PATH.match(bare) if name in flags else is_harmless(name, bare)
            yield word if stays else MASK
            name = "" if stays and not values_seen else name  # it is an option like --max-tokens after all
            values_seen += 1
            continue
        program = os.path.basename(bare)
        flags.update(_PASSWORD_FLAGS_OF.get(program, ()))
        glues |= program.startswith(_GLUES_PASSWORDS)
        if is_command and (_GLUED_PASSWORD.fullmatch(bare) or (glues and bare.startswith("-p") and bare != "-p")):
            word = f"-p{MASK}"
        is_option = bare.startswith("-") and names_a_secret(bare)
        takes_secret = is_option or (is_command and (bare in flags or ends_like_a_secret(bare)))
        name, values_seen = bare if takes_secret else "", 0
        yield word


@lru_cache(maxsize=256)  # the commands of a sweep, or of a job's ranks, differ in a word or two
def _mask(text: str, is_command: bool = True, is_one_value: bool = False) -> str:
    parts = re.split(r"(\s+)", _mask_assignments(text, is_one_value))
    parts[::2] = _mask_option_values(parts[::2], is_command)
    return _mask_by_form("".join(parts))


def mask_text(text: str) -> str:
    """Mask the secrets in a message, such as another program's error."""
    return _mask(text, is_command=False)


def mask_words(argv: Sequence[str]) -> list[str]:
    """Return a command's words with their secrets masked."""
    masked: list[str] = []
    for word in _mask_option_values(argv, is_command=True):
        previous = masked[-1] if masked else ""
        is_script = not masked or bool(_SCRIPT_FLAG.fullmatch(previous))  # a process may put all in its first word
        if previous in ("-u", "--user", "--proxy-user"):
            word = _mask_by_form(f"-u {word}").removeprefix("-u ")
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
