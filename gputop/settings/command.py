"""Split a command line into its launcher, its script and the script's arguments, and read those as entries."""

import os
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gputop.samples.settings import COMMAND_LINE
from gputop.settings.entry import UNREADABLE, Entry
from gputop.settings.spellings import FALSE_WORDS, SPELLINGS, TRUE_WORDS, Spelling, meaning_of, spelling_of

POSITIONAL = ""  # the path of an entry that is a bare argument
_PYTHON = r"(?:python|pypy)[\d.]*t?"
_ACCELERATE = r"accelerate(?:-launch|\.commands\.\w+)?"
_LAUNCHER = (
    rf"{_ACCELERATE}|torchrun|torch\.distributed\.(?:run|launch)|deepspeed(?:\.launcher\.\w+)?"
    r"|mpirun|mpiexec|horovodrun|srun|uv"
)
_FLAG = r"--?[A-Za-z][\w.-]*(?:=.*)?"
_OVERRIDE = r"(\+{0,2}([A-Za-z_][\w.]*)=)(.*)"


class Command(NamedTuple):
    """A command line in its parts."""

    script: str  # a path, a module or a program. It is empty if the command runs none, as `python -c` does
    arguments: Sequence[str] = ()
    is_launched: bool = False  # by torchrun or the like
    accelerate_arguments: Sequence[str] | None = None  # those of `accelerate launch` itself, if it is the launcher

    @property
    def title(self) -> str:
        """The script's path and its first arguments, among which are its subcommands: "/venv/bin/trl sft --config"."""
        return " ".join([self.script, *self.arguments[:2]])


def words_in(command: str) -> list[str]:
    """Split a recorded command line, in which only the words that have a space are quoted."""
    return [quoted or plain for quoted, plain in re.findall(r"'([^']*)'(?= |$)|(\S+)", command)]


def split_command(argv: Sequence[str]) -> Command:
    """Return the parts of a command line, looking through any interpreter and launchers at its start."""
    words = words_in(argv[0]) if len(argv) == 1 else list(argv)  # a process that retitles itself has one long word
    command = Command("")
    while words:
        name, arguments = os.path.basename(words[0]), words[1:]
        if re.fullmatch(_PYTHON, name):
            words = arguments[_python_script_position(arguments) :]
        elif re.fullmatch(_LAUNCHER, name):
            position = _launched_script_position(arguments)
            command = command._replace(is_launched=True)
            if re.fullmatch(_ACCELERATE, name):
                command = command._replace(accelerate_arguments=arguments[:position])
            words = arguments[position:]
        else:
            return command._replace(script=words[0], arguments=arguments)
    return command


def _python_script_position(arguments: Sequence[str]) -> int:
    """Return where the script or module is among Python's arguments, or their number if there is none."""
    for position, (previous, word) in enumerate(zip(["", *arguments], arguments)):
        if word == "-c":
            break
        if not word.startswith("-") and previous not in ("-W", "-X"):
            return position
    return len(arguments)


def _launched_script_position(arguments: Sequence[str]) -> int:
    """Return where the program that a launcher starts is among its arguments, or their number if that is unclear."""
    for position, (previous, word) in enumerate(zip(["", *arguments], arguments)):
        is_program = word.endswith(".py") or re.fullmatch(f"{_PYTHON}|{_LAUNCHER}", os.path.basename(word))
        if not word.startswith("-") and (is_program or previous in ("-m", "--module")):
            return position
    return len(arguments)


def read_arguments(arguments: Sequence[str], spellings: Mapping[str, Spelling | None] = SPELLINGS) -> list[Entry]:
    """Return the entries of flags such as `--bs 4`, overrides such as `+data.bs=4`, and bare arguments, in order."""
    entries, position = [], 0
    while position < len(arguments):
        following = arguments[position + 1] if position + 1 < len(arguments) else None
        entry, words_used = _read_argument(arguments[position], following, spellings)
        entries.append(entry)
        position += words_used
    return entries


def _read_argument(word: str, following: str | None, spellings: Mapping[str, Spelling | None]) -> tuple[Entry, int]:
    """Return the entry that begins at `word`, and whether it takes one word or two."""

    def entry(path: str, text: str, form: str) -> Entry:
        return Entry(path, text, COMMAND_LINE, COMMAND_LINE, form)

    if joined := re.fullmatch(r"(-([a-z]))([0-9]+)", word):  # -b32
        return entry(joined[2], joined[3], joined[1] + " {}"), 1
    if assigned := re.fullmatch(r"(--?([A-Za-z][\w.-]*)=)(.*)", word) or re.fullmatch(_OVERRIDE, word):
        return entry(assigned[2], assigned[3].strip("'\""), assigned[1] + "{}"), 1
    if word.startswith("~") and spelling_of(word[1:].partition("=")[0], spellings):  # Hydra deletes the key
        return entry(word[1:].partition("=")[0], UNREADABLE, word), 1
    if not re.fullmatch(_FLAG, word) and not _is_dotted_key(word):
        return Entry(POSITIONAL, word, COMMAND_LINE), 1
    path = word.lstrip("-")
    if following is not None and _is_value(following, spelling_of(path.lower().replace("-", "_"), spellings)):
        return entry(path, following, word + " {}"), 2
    if path.startswith(("no-", "no_")):
        return entry(path[3:], "false", word), 1
    return entry(path, "true", word), 1


def _is_dotted_key(word: str) -> bool:
    """Return whether the word is a key whose value follows it, as in yacs's `DATA.BATCH_SIZE 64`."""
    return word.isupper() and "." in word and spelling_of(word.lower()) is not None


def _is_value(word: str, flag: Spelling | None) -> bool:
    """Return whether a word is the value of the flag before it, of which gputop may know the spelling."""
    if re.fullmatch(_FLAG, word):
        return False
    if flag is None:
        return not re.fullmatch(_OVERRIDE, word) and not _is_dotted_key(word)
    if flag.is_switch:  # what follows is a file or an override, unless it is a plain word such as "false" or "O2"
        return word.lower() in TRUE_WORDS + FALSE_WORDS or bool(re.fullmatch(r"O\d|auto|b?f\w+16|offload\w*", word))
    return True


def is_known_option(text: str) -> bool:
    """Return whether the text is exactly one option that gputop knows, with a number or a known word as its value."""
    entries = read_arguments(text.split(" "))
    if len(entries) != 1:
        return False
    spelling = spelling_of(entries[0].key.rpartition(".")[2])
    if spelling is None or spelling.vocabularies == ("name",) or " " in (entries[0].text or ""):
        return False
    return meaning_of(entries[0], spelling)[0] != UNREADABLE
