"""gputop completion: a script that completes commands, flags and their values, made from the parsers themselves."""

import argparse
import re
from pathlib import Path

import shtab

from gputop.catalog import Catalog
from gputop.cli.command_list import COMMANDS
from gputop.cli.command_parser import Parser, parser_for
from gputop.config import config_folder

SHARED_FLAGS = ()
EXAMPLES = """\
  gputop completion bash > ~/.local/share/bash-completion/completions/gputop
  gputop completion zsh > ~/.zfunc/_gputop          # a folder in your fpath
  gputop completion fish > ~/.config/fish/completions/gputop.fish"""

SHELLS = ("bash", "zsh", "fish", "tcsh")
_FILE_METAVARS = {"FILE", "MODEL", "PATH", "OUT", "SNAPSHOT"}  # arguments that are completed with file names
_CARD_DESTS = {"gpu", "to", "names", "cards"}  # arguments that are completed with the catalog's ids


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the SHELL operand."""
    parser.add_argument("shell", metavar="SHELL", choices=SHELLS, help="%(choices)s")
    parser.epilog = "Write the script again after you upgrade gputop."


def run(args: argparse.Namespace) -> int:
    """Print the completion script for `args.shell`."""
    # The user's catalog may hold any id, so only those that need no quoting in any shell are offered.
    card_ids = [card_id for card_id in Catalog(config_folder()).cards if re.fullmatch(r"[\w.-]+", card_id)]
    root = _parser_with_completions(None, card_ids)
    subparsers = root.add_subparsers()
    for name, command in COMMANDS.items():
        parser = _parser_with_completions(name, card_ids)
        subparsers.add_parser(name, parents=[parser], add_help=False, help=command.summary)
    print(shtab.complete(root, args.shell))
    return 0


def _parser_with_completions(name: str | None, card_ids: list[str]) -> Parser:
    """Return a command's parser, marked so that shtab completes GPU ids, files and folders where they belong."""
    parser = parser_for(name, full_help=True)
    for argument in parser.arguments:
        if argument.dest in _CARD_DESTS:
            argument.choices = card_ids
        elif argument.type is Path or argument.metavar in _FILE_METAVARS:
            completer = shtab.DIRECTORY if argument.metavar == "DIR" else shtab.FILE
            argument.complete = completer  # type: ignore[attr-defined]
    return parser
