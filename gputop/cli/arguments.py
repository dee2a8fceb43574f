"""Parse a command line, and refuse the shared flags that do not go together."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from gputop.cli.command_line import CommandLine, split_command_line
from gputop.cli.command_list import COMMANDS, Command
from gputop.cli.command_parser import Parser, parser_for
from gputop.cli.remotes import check_remote_settings, remote_modules
from gputop.errors import GputopError, usage_error


def parse_arguments(argv: Sequence[str]) -> argparse.Namespace:
    """Return the parsed and checked arguments. `command` is the command's name, and `words` the program to run."""
    line = split_command_line(argv)
    parser = parser_for(line.name, full_help="--help-all" in line.own_words)
    if line.name:
        args = parser.parse_intermixed_args(line.own_words)
    else:
        _refuse_unknown_command(line)
        args = parser.parse_args(line.own_words)
        _check_query_flags(args)
    args.words = line.program_words
    _check_output_flags(args)
    _check_remote_flags(args, line.command, parser)
    _check_source_flags(args, line.command)
    _check_log_flags(args, parser)
    check_remote_settings(args)
    return args


def count_queries(args: argparse.Namespace) -> int:
    """Return how many of the flags that ask for nvidia-smi's or gpustat's format were given to plain `gputop`."""
    return sum(map(bool, (args.query_gpu, args.query_compute_apps, args.gpustat_json)))


def refuse_flags(args: argparse.Namespace, names: Sequence[str], because_it: str) -> None:
    """Raise a usage error if one of the named shared flags was given. `because_it` says what the command does."""
    for name in names:
        if getattr(args, name) is not None:
            flag = "--" + name.replace("_", "-")
            raise usage_error(f"`gputop {args.command}` {because_it}, and takes no {flag}.")


def _refuse_unknown_command(line: CommandLine) -> None:
    """Raise a usage error if a line that names no known command starts with a word that is not a flag."""
    if not line.own_words or line.own_words[0].startswith("-"):
        return
    word = line.own_words[0]
    hint = f"`gputop replay {word}` opens a file" if Path(word).exists() else f"The commands are {', '.join(COMMANDS)}"
    raise usage_error(f"There is no command {word!r}. {hint}.")


def _check_query_flags(args: argparse.Namespace) -> None:
    """Refuse misuse of the query flags, such as --query-gpu, which imitate nvidia-smi or gpustat.

    That is two queries at once, a query with the monitor's flags, or a query's settings without a query.
    """
    queries = count_queries(args)
    if queries > 1:
        raise usage_error("Give one of --query-gpu, --query-compute-apps and --gpustat-json.")
    has_monitor_flag = any((args.json, args.export, args.fail_on, args.pid, args.user, args.server_metrics))
    if queries and (has_monitor_flag or not _is_live_here(args)):
        raise usage_error("A query reads this machine as it is now. It takes -o, -ov, --id, --loop and --format.")
    if not queries and (args.format or args.id or args.loop):
        raise usage_error("--format, --id and --loop go with --query-gpu. Otherwise see -o and --interval.")


def _check_output_flags(args: argparse.Namespace) -> None:
    """Refuse flags that ask for two different things on standard output."""
    if args.follow and not args.json:
        raise usage_error("--follow needs --json.")
    if args.follow and args.once:
        raise usage_error("--follow and --once exclude each other.")
    if args.export == "-" and args.json:
        raise usage_error("--export - writes to standard output, so it cannot go with --json.")


def _check_remote_flags(args: argparse.Namespace, command: Command, parser: Parser) -> None:
    """If the flags name other machines, refuse whatever the command cannot do with them."""
    remotes = remote_modules(args)
    if not remotes:
        return
    if len(remotes) > 1:
        raise usage_error("Give one of --ssh, --slurm-job and --prometheus.")
    if _names_a_file(args):
        raise usage_error("Give a file, --demo or other machines: only one of them.")
    reads_prometheus_past = args.prometheus and _names_a_time(args)
    if not reads_prometheus_past:
        if not command.takes_live_hosts:
            raise _no_live_hosts_error(args.command, parser)
        if _names_a_time(args):
            raise usage_error("Only --prometheus keeps a history. With ssh or Slurm, record with --export FILE.")
    if args.pid or args.only_visible:
        raise usage_error("A pid or CUDA_VISIBLE_DEVICES means nothing across machines.")
    if args.host and args.prometheus is None:
        raise usage_error("--host is for a recording or --prometheus. Name the hosts in --ssh.")


def _no_live_hosts_error(name: str, parser: Parser) -> GputopError:
    """Return the error for a command that cannot watch other machines, with a workaround that suits the command."""
    if any(argument.dest in ("file", "files") for argument in parser.arguments):
        instead = "Record them with `gputop --ssh HOSTS --export FILE`, or the like, and give that file."
    else:
        instead = f"Run it there: ssh HOST gputop {name}"
    return usage_error(f"`gputop {name}` does not read other machines live. {instead}")


def _check_source_flags(args: argparse.Namespace, command: Command) -> None:
    """Refuse flags that do not suit the source of the samples: live, a file, or a past period."""
    if args.at and not command.takes_at:
        raise usage_error("--at is for `gputop replay`. Here, give --since and --until.")
    if args.step and not _names_a_time(args):
        raise usage_error("--step is for a past range. Give --since, or --interval to poll less often.")
    if args.server_metrics and not (_is_live_here(args) and command.takes_server_metrics):
        raise usage_error("--server-metrics is for watching this machine live, in the monitor, `advise` or `record`.")
    if args.file is not None and args.demo is not None:
        raise usage_error("Give a file or --demo, not both.")


def _check_log_flags(args: argparse.Namespace, parser: Parser) -> None:
    """Refuse the flags that describe a log file, such as nvidia-smi's output, if no file is named.

    --gpu is allowed if the command declares its own flag of that name, which means something else.
    """
    if _names_a_file(args):
        return
    if args.columns or ("--gpu" not in parser.own_flags and args.gpu):
        raise usage_error("--gpu and --columns describe a log: give its file.")
    if args.date_order:
        raise usage_error("--date-order describes a log: give its file.")


def _is_live_here(args: argparse.Namespace) -> bool:
    """Return whether the arguments name no file, past time or other machine."""
    return not (_names_a_file(args) or _names_a_time(args) or remote_modules(args))


def _names_a_file(args: argparse.Namespace) -> bool:
    """Return whether the arguments name a file to read. A demo is a bundled file."""
    return bool(args.file or args.files) or args.demo is not None


def _names_a_time(args: argparse.Namespace) -> bool:
    """Return whether the flags ask for a period or a moment in the past."""
    return bool(args.since or args.until or args.at)
