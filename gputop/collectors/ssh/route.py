"""The system's ssh, with the user's own config, keys and known hosts."""

import os
import re
import shlex
from functools import partial
from pathlib import Path

from gputop.collectors.ssh.feed import told
from gputop.collectors.ssh.hostlist import address
from gputop.collectors.ssh.link import Failure, Route

OPTIONS = (
    "BatchMode=yes",  # a prompt would tear the screen
    "ControlMaster=no",  # a master that is open is used, but none is left behind
    "ClearAllForwardings=yes",
    "ForwardAgent=no",
    "PermitLocalCommand=no",
    "RemoteCommand=none",
    "LogLevel=INFO",  # the reasons are wanted, whatever the config says
)
AFTER_REFUSAL_S = 600  # fail2ban bans an address for five failures in ten minutes
AFTER_HOST_KEY_S = 60
_PROXY_ENDED = re.compile("UNKNOWN port 65535|_exchange_identification")
# What ssh says, what that means, and how long to leave the host alone. The first that fits counts.
_FAILURES = (
    (
        r"IDENTIFICATION HAS CHANGED|REVOKED HOST KEY",
        "Its host key has changed. Ask its owner why; `{ssh}` shows the new one.",
        AFTER_REFUSAL_S,
    ),
    (
        r"^Host key verification failed",
        "Its host key is not known. Run `{ssh}` once, and check the fingerprint.",
        AFTER_HOST_KEY_S,
    ),
    (
        r"Access denied by pam_slurm_adopt|Access denied: user \S+ .*has no active jobs",
        "It takes logins only from those who have a job on it.",
        AFTER_REFUSAL_S,
    ),
    (
        r"Permission denied \(|Too many authentication failures",
        "The key was refused ({said}). `{ssh}` must work with no prompt: see ssh-add and ssh-copy-id.",
        AFTER_REFUSAL_S,
    ),
    (r"^ssh: |: open failed: |Bad configuration option|Bad owner or permissions|^Unable to negotiate", "{said}.", None),
)


def _explain(by_hand: str, lines: list[str]) -> Failure | None:
    for pattern, meaning, retry_s in _FAILURES:
        if said := next((line for line in reversed(lines) if re.search(pattern, line)), None):
            is_on_the_way = retry_s == AFTER_REFUSAL_S and bool(_PROXY_ENDED.search(lines[-1]))
            return Failure(meaning.format(ssh=by_hand, said=told(said).rstrip(".")), retry_s, is_on_the_way)
    return None


def ssh_route(host: str, config: Path | None, command: str) -> Route:
    destination, port = address(host)
    chosen = [*(("-F", str(config)) if config else ()), *(("-p", port) if port else ())]
    options = [word for option in OPTIONS for word in ("-o", option)]
    return Route(
        "ssh",
        ["ssh", "-T", "-x", *chosen, *options, "--", destination],
        partial(_explain, shlex.join(["ssh", *chosen, destination])),
        os.environ | {"SSH_ASKPASS_REQUIRE": "never"},  # the ssh to a jump host is not told of BatchMode
        command,
    )
