"""A systemd user unit that keeps the recorder running."""

import re
from collections.abc import Mapping, Sequence

UNIT = """\
# Save as ~/.config/systemd/user/gputop-record.service, then:
#   systemctl --user enable --now gputop-record
#   loginctl enable-linger    # so that it starts at boot and outlives your login

[Unit]
Description=gputop flight recorder

[Service]
ExecStart={command}
{environment}WorkingDirectory=/
# It waits for a driver that is not loaded yet, but not for a config to be mended.
Restart=on-failure
RestartSec=30
RestartPreventExitStatus=2

[Install]
WantedBy=default.target
"""


def unit(argv: Sequence[str], environment: Mapping[str, str]) -> str:
    if re.search(r"""["'\\$\x00-\x1f\x7f]""", argv[0]):  # systemd takes these in an argument, but not in the program
        argv = ["/usr/bin/env", *argv]
    return UNIT.format(
        command=" ".join(_quoted(word.replace("$", "$$")) for word in argv),
        environment="".join(f"Environment={_quoted(f'{name}={value}')}\n" for name, value in environment.items()),
    )


def _quoted(word: str) -> str:
    """By the rules of systemd.syntax(7), which are not a shell's."""
    if re.fullmatch(r"[\w/.,=-]+", word, re.ASCII):
        return word
    raw = word.replace("%", "%%").encode(errors="surrogateescape")
    return '"{}"'.format("".join(chr(b) if 32 <= b < 127 and b not in b'"\\' else f"\\x{b:02x}" for b in raw))
