"""Where gputop's words end and the command's begin, if `gputop run` is given no `--`."""

from collections.abc import Sequence

from gputop.cli.parser import COMMANDS, parser_for


def _operands(argv: Sequence[str]) -> list[int]:
    """The places of the words before any `--` that are neither flags nor their values."""
    valued = {name for action in parser_for("run")._actions if action.nargs is None for name in action.option_strings}
    own = argv[: argv.index("--")] if "--" in argv else argv
    return [i for i, word in enumerate(own) if not word.startswith("-") and not (i and own[i - 1] in valued)]


def run_at(argv: Sequence[str]) -> int | None:
    """The place of `run`, if that is the command."""
    first = next((i for i in _operands(argv) if argv[i] in COMMANDS), None) if "run" in argv else None
    return first if first is not None and argv[first] == "run" else None


def with_separator(argv: Sequence[str]) -> Sequence[str]:
    at = run_at(argv)
    start = None if at is None else next((i for i in _operands(argv) if i > at), None)
    return argv if start is None else [*argv[:start], "--", *argv[start:]]
