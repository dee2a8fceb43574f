"""The route to a host through the system's ssh, with the user's own config, keys and known hosts."""

import os
import re
import shlex
from functools import partial
from pathlib import Path

from gputop.collectors.ssh.feed import safe_sentence
from gputop.collectors.ssh.hostlist import parse_host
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
RETRY_AFTER_REFUSAL_S = 600  # fail2ban bans an address for five failures in ten minutes
RETRY_AFTER_UNKNOWN_KEY_S = 60
_JUMP_HOST_CLOSED = re.compile("UNKNOWN port 65535|_exchange_identification")  # ssh's last line, when a proxy ends
# A pattern in ssh's errors, the message for the user, and how long to leave the host alone. The first match is used.
_FAILURES = (
    (
        r"IDENTIFICATION HAS CHANGED|REVOKED HOST KEY",
        "Its host key has changed. Ask its owner why; `{ssh}` shows the new one.",
        RETRY_AFTER_REFUSAL_S,
    ),
    (
        r"^Host key verification failed",
        "Its host key is not known. Run `{ssh}` once, and check the fingerprint.",
        RETRY_AFTER_UNKNOWN_KEY_S,
    ),
    (
        r"Access denied by pam_slurm_adopt|Access denied: user \S+ .*has no active jobs",
        "It takes logins only from those who have a job on it.",
        RETRY_AFTER_REFUSAL_S,
    ),
    (
        r"Permission denied \(|Too many authentication failures",
        "The key was refused ({line}). `{ssh}` must work with no prompt: see ssh-add and ssh-copy-id.",
        RETRY_AFTER_REFUSAL_S,
    ),
    (r"^ssh: |: open failed: |Bad configuration option|Bad owner or permissions|^Unable to negotiate", "{line}.", None),
)


def ssh_route(host: str, config: Path | None, command: str) -> Route:
    """Return the route to a host by ssh. `command` is how to start gputop there, or "" to search for it."""
    destination, port = parse_host(host)
    user_flags = ["-F", str(config)] if config else []
    if port:
        user_flags += ["-p", port]
    options = [word for option in OPTIONS for word in ("-o", option)]
    return Route(
        via="ssh",
        argv=["ssh", "-T", "-x", *user_flags, *options, "--", destination],
        explain=partial(_explain_failure, shlex.join(["ssh", *user_flags, destination])),
        environment=os.environ | {"SSH_ASKPASS_REQUIRE": "never"},  # BatchMode does not reach the ssh to a jump host
        command=command,
    )


def _explain_failure(manual_command: str, error_lines: list[str]) -> Failure | None:
    """Return why ssh could not log in, if its errors are recognised. The message may suggest `manual_command`."""
    for pattern, message, retry_s in _FAILURES:
        if line := next((line for line in reversed(error_lines) if re.search(pattern, line)), None):
            reason = message.format(ssh=manual_command, line=safe_sentence(line).rstrip("."))
            is_refusal = retry_s == RETRY_AFTER_REFUSAL_S  # only a refused login or a changed host key has this delay
            came_from_jump_host = bool(_JUMP_HOST_CLOSED.search(error_lines[-1]))
            return Failure(reason, retry_s, refused_by_jump_host=is_refusal and came_from_jump_host)
    return None
