"""gputop completion: a script that completes commands, flags and their values, made from the parsers themselves."""

import argparse
import re
from pathlib import Path

import shtab

from gputop.catalog import Catalog
from gputop.cli.parser import COMMANDS, parser_for
from gputop.config import config_folder

SHARED_FLAGS = ()

SHELLS = ("bash", "zsh", "fish", "tcsh")
_FILES = {"FILE", "MODEL", "PATH", "OUT", "SNAPSHOT"}
_CARDS = {"gpu", "to", "names", "cards"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("shell", metavar="SHELL", choices=SHELLS, help="%(choices)s")
    parser.epilog = """Write it where your shell looks, and again after an upgrade:

  gputop completion bash > ~/.local/share/bash-completion/completions/gputop
  gputop completion zsh > ~/.zfunc/_gputop          # a folder in your fpath
  gputop completion fish > ~/.config/fish/completions/gputop.fish"""


def run(args: argparse.Namespace) -> int:
    cards = [card for card in Catalog(config_folder()).cards if re.fullmatch(r"[\w.-]+", card)]  # safe in any shell
    whole = _hinted(parser_for(None), cards)
    commands = whole.add_subparsers()
    for name, command in COMMANDS.items():
        commands.add_parser(name, parents=[_hinted(parser_for(name), cards)], add_help=False, help=command.about)
    print(shtab.complete(whole, args.shell))
    return 0


def _hinted(parser: argparse.ArgumentParser, cards: list[str]) -> argparse.ArgumentParser:
    for action in parser._actions:
        if action.dest in _CARDS:
            action.choices = cards
        elif action.type is Path or action.metavar in _FILES:
            action.complete = shtab.DIRECTORY if action.metavar == "DIR" else shtab.FILE  # type: ignore[attr-defined]
    return parser
