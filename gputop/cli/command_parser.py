"""Build the argparse parser of one command, from its own flags and the shared ones."""

import argparse
import re
import textwrap
from collections.abc import Callable, Collection, Sequence
from typing import Any, NoReturn

from gputop.cli.command_list import COMMANDS, MONITOR_MODULE, NO_COMMAND, import_command
from gputop.cli.shared_flags import QUERY_GROUP, SHARED_GROUPS, FlagGroup
from gputop.errors import usage_error

HELP_WIDTH = 78  # argparse's own, on a terminal of 80 columns


class Parser(argparse.ArgumentParser):
    """An argument parser that lists what was added to it, and raises its errors as `GputopError`."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.arguments: list[argparse.Action] = []  # argparse has no public list of them
        self.own_flags: set[str] = set()  # those that the command declared, as against the shared ones
        self._track_additions(self)

    def _track_additions(self, container: object) -> None:
        """Make `container`, and each group that is made from it, note its new arguments in `self.arguments`."""

        def tracked(add: Callable[..., object]) -> Callable[..., object]:
            def add_and_track(*names: Any, **options: Any) -> object:
                added = add(*names, **options)
                if isinstance(added, argparse.Action):
                    self.arguments.append(added)
                else:
                    self._track_additions(added)
                return added

            return add_and_track

        for method in ("add_argument", "add_argument_group", "add_mutually_exclusive_group"):
            setattr(container, method, tracked(getattr(container, method)))

    def flags_with_a_value(self) -> set[str]:
        """Return the flags that always take the next word as their value."""
        return {flag for argument in self.arguments if argument.nargs is None for flag in argument.option_strings}

    def error(self, message: str) -> NoReturn:
        """Raise a usage error, where argparse would print the usage and exit."""
        sentences = [message[0].upper() + message[1:], self._hint_for(message), f"See `{self.prog} --help`."]
        raise usage_error(". ".join(filter(None, sentences)))

    def _hint_for(self, message: str) -> str | None:
        """Return a hint if argparse's message shows a common mistake with -p or -o."""
        if re.match(r"unrecognized arguments: [\d ]+$", message):
            return "-p takes one pid, and -o takes a list with commas, as in -o 0,1"
        if re.match(r"argument -p/--pid: '\d+[, ]", message):
            return "-p takes one pid. -u shows all of a user's jobs"
        if "--output" in self.own_flags and re.match(r"argument -o/--only: '.*[^\d, -].*' is", message):
            return "-o chooses GPUs by index; for a file, give --output"
        return None


def parser_for(name: str | None, full_help: bool = False) -> Parser:
    """Return the parser of the named command, or for None that of plain `gputop`.

    Its help lists the command's own flags and the common shared ones. With `full_help`, it lists all that it uses.
    """
    command = COMMANDS[name] if name else NO_COMMAND
    module = import_command(name or MONITOR_MODULE)
    parser = Parser(
        prog=f"gputop {name}" if name else "gputop",
        usage=f"%(prog)s {command.operands} [options]" if command.operands else "%(prog)s [options]",
        description=_description(command.summary, getattr(module, "EXAMPLES", "")),
        epilog=None if name else _command_listing(),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
        add_help=False,
    )
    parser.set_defaults(command=name, file=None, files=[], prints_advice=False)
    module.add_arguments(parser)
    parser.own_flags = {flag for argument in parser.arguments for flag in argument.option_strings}
    groups = SHARED_GROUPS if name else [*SHARED_GROUPS, QUERY_GROUP]
    _add_shared_flags(parser, groups, module.SHARED_FLAGS, full_help)
    if not full_help:
        parser.epilog = "\n\n".join(filter(None, [parser.epilog, _pointer_to_full_help(groups, module.SHARED_FLAGS)]))
    return parser


def _description(summary: str, examples: str) -> str:
    """Return the text that opens a command's help: its summary, and its examples if it has any."""
    if not examples:
        return summary
    return f"{summary}\n\nexamples:\n" + examples.strip("\n")


def _add_shared_flags(parser: Parser, groups: Sequence[FlagGroup], used_keys: Collection[str], full_help: bool) -> None:
    """Add each shared flag that the command has not declared itself.

    A flag that the command does not use is hidden but accepted, so that a shell alias with it works for any command.
    """
    common_section = parser.add_argument_group("common flags")
    for group in groups:
        own_section = parser.add_argument_group(group.title)
        for flag in group.flags:
            if flag.names[-1] in parser.own_flags:
                continue
            is_listed = _is_used(group, used_keys) and (flag.is_common or full_help)
            options = flag.options if is_listed else flag.options | {"help": argparse.SUPPRESS}
            section = common_section if flag.is_common else own_section
            section.add_argument(*flag.names, **options)


def _is_used(group: FlagGroup, used_keys: Collection[str]) -> bool:
    """Return whether a command uses this group of shared flags. `used_keys` are the groups that the command lists.

    A group without a key is used by every command.
    """
    return group.key is None or group.key in used_keys


def _pointer_to_full_help(groups: Sequence[FlagGroup], used_keys: Collection[str]) -> str:
    """Return the sentence that ends the short help, which names the groups that it leaves out."""
    used = [group for group in groups if _is_used(group, used_keys)]
    titles = [group.title for group in used if not all(flag.is_common for flag in group.flags)]
    return textwrap.fill(f"--help-all has more flags, for: {'; '.join(titles)}.", HELP_WIDTH, break_on_hyphens=False)


def _command_listing() -> str:
    """Return the section of `gputop --help` that lists the commands."""
    lines = [f"  {name:<12}{command.summary}" for name, command in COMMANDS.items()]
    return "\n".join(["commands (each has its own --help):", *lines])
