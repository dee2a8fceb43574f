"""Split a command line into the command's name, gputop's own words, and the words of a program to run."""

from collections.abc import Sequence
from typing import NamedTuple

from gputop.cli.command_list import COMMANDS, NO_COMMAND, Command
from gputop.cli.command_parser import parser_for


class CommandLine(NamedTuple):
    """A command line that is split into its parts, but not yet parsed."""

    name: str | None  # None if no command is named
    own_words: list[str]  # gputop's flags and operands
    program_words: list[str]  # a program to run, with its arguments

    @property
    def command(self) -> Command:
        """The description of the named command, or of plain `gputop` if none is named."""
        return COMMANDS[self.name] if self.name else NO_COMMAND


def split_command_line(argv: Sequence[str]) -> CommandLine:
    """Split `argv` into its parts. Flags may stand on either side of the command's name."""
    name_index = _index_of_command(argv)
    if name_index is None:
        return CommandLine(None, list(argv), [])
    name = argv[name_index]
    before, after = argv[:name_index], with_separator(argv)[name_index + 1 :]
    program_words: Sequence[str] = []
    if COMMANDS[name].takes_program and "--" in after:
        separator_index = after.index("--")
        after, program_words = after[:separator_index], after[separator_index + 1 :]
    # The words before the command go last, where a bare -u cannot take the command's file for a user's name.
    return CommandLine(name, [*after, *before], list(program_words))


def with_separator(argv: Sequence[str]) -> Sequence[str]:
    """Return `argv` with a `--` before the program to run, if the command lets the user leave that out."""
    name_index = _index_of_command(argv)
    if name_index is None or not COMMANDS[argv[name_index]].wraps_program:
        return argv
    flags_with_a_value = parser_for(argv[name_index]).flags_with_a_value()
    for index in range(name_index + 1, len(argv)):
        if argv[index] == "--":
            break
        if not argv[index].startswith("-") and argv[index - 1] not in flags_with_a_value:
            return [*argv[:index], "--", *argv[index:]]
    return argv


def _index_of_command(argv: Sequence[str]) -> int | None:
    """Return the index of the first word that names a command and is not a flag's value, as in `--export run`."""
    for index, word in enumerate(argv):
        if word in COMMANDS and (index == 0 or argv[index - 1] not in parser_for(None).flags_with_a_value()):
            return index
    return None
