"""`gputop record --print-unit`: a systemd user unit that keeps the recorder running."""

import os
import re
import sys
from collections.abc import Mapping, Sequence

from gputop.cli.context import CommandContext, print_json
from gputop.cli.from_recording import history_folder

UNIT = """\
# Save as ~/.config/systemd/user/gputop-record.service, then:
#   systemctl --user enable --now gputop-record
#   loginctl enable-linger    # so that it starts at boot and outlives your login

[Unit]
Description=gputop flight recorder

[Service]
ExecStart={command}
{environment}WorkingDirectory=/
# Retry if the driver is not loaded yet, but not if the config is wrong.
Restart=on-failure
RestartSec=30
RestartPreventExitStatus=2

[Install]
WantedBy=default.target
"""
_FOLDER_VARIABLES = ("XDG_STATE_HOME", "XDG_CONFIG_HOME")  # a shell's settings do not reach systemd's services


def print_unit(context: CommandContext) -> None:
    """Print a unit that records with the flags and folders of this call."""
    environment = {name: os.environ[name] for name in _FOLDER_VARIABLES if os.environ.get(name)}
    text = unit_text(_record_command(context), environment)
    if context.args.json:
        print_json({"unit": text})
    else:
        print(text, end="")


def _record_command(context: CommandContext) -> list[str]:
    """Return the command line that records with the flags of this call, with absolute paths."""
    args = context.args
    values = {
        "--folder": history_folder(context) if args.folder else None,
        "--config": args.config.absolute() if args.config else None,
        "--disk-mb": args.disk_mb,
        "--interval": args.interval,
        "--only": ",".join(map(str, args.only)),
        "--server-metrics": ",".join(args.server_metrics),
        "--price": args.price,
    }
    flags = [f"{flag}={value}" for flag, value in values.items() if value]
    if args.full_commands:
        flags.append("--full-commands")
    return [sys.executable, "-m", "gputop", "record", *flags]


def unit_text(argv: Sequence[str], environment: Mapping[str, str]) -> str:
    """Return a unit file that runs `argv` with these environment variables."""
    if re.search(r"""["'\\$\x00-\x1f\x7f]""", argv[0]):  # systemd takes these in an argument, but not in the program
        argv = ["/usr/bin/env", *argv]
    return UNIT.format(
        command=" ".join(_quoted(word.replace("$", "$$")) for word in argv),
        environment="".join(f"Environment={_quoted(f'{name}={value}')}\n" for name, value in environment.items()),
    )


def _quoted(word: str) -> str:
    """Return the word quoted by the rules of systemd.syntax(7), which are not a shell's."""
    if re.fullmatch(r"[\w/.,=-]+", word, re.ASCII):
        return word
    raw = word.replace("%", "%%").encode(errors="surrogateescape")
    return '"' + "".join(map(_escaped, raw)) + '"'


def _escaped(byte: int) -> str:
    """Return a byte as it is written between double quotes: itself if it is harmless ASCII, and otherwise in hex."""
    char = chr(byte)
    is_harmless = char.isascii() and char.isprintable() and char not in '"\\'
    return char if is_harmless else f"\\x{byte:02x}"
