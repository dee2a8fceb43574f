"""Work out which job serves an inference server's URL. Where that is unsure, the server gets no job."""

import contextlib
import ipaddress
import re
import socket
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import psutil

from gputop.commandline import inference_server
from gputop.samples import Sample, ServerFacts

# The names of programs that forward a local port to another machine.
TUNNELS = re.compile(r"ssh|autossh|kubectl|oc$|tailscale|cloudflared|ngrok|frp[cs]|gcloud|session-manager|code")
INIT_PID = 1
_ANY_ADDRESS = {"0.0.0.0", "::"}
_HUB_ID = r"[\w.-]+/[\w.-]+"  # a model on the Hugging Face Hub
_MODEL_ARGUMENT = re.compile(rf"(?: serve | --model(?:-path)?[ =])({_HUB_ID})(?= |$)")


class Listener(NamedTuple):
    """The process that listens on a server's port."""

    port: int
    is_local: bool  # the address is this machine's, and is not known to lead elsewhere
    pid: int | None = None  # unknown if the process is another user's
    is_server: bool = False  # it is an inference server itself, and not a proxy


def find_listener(host: str, port: int) -> Listener:
    """Find the local process that listens at an address. This blocks: it resolves the name, and searches /proc."""
    is_local = False
    with contextlib.suppress(OSError, psutil.Error):
        addresses = {str(address[0]) for *_, address in socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)}
        is_local = _any_is_local(addresses)
        if is_local and (pid := _listening_pid(addresses, port)):
            process = psutil.Process(pid)
            is_server = bool(inference_server(_program(process.cmdline())))
            is_tunnel = TUNNELS.match(process.name())  # such as ssh, which forwards the port to another machine
            return Listener(port, is_local=not is_tunnel, pid=pid, is_server=is_server)
    return Listener(port, is_local)


def _any_is_local(addresses: set[str]) -> bool:
    """Return whether any of the IP addresses is this machine's."""
    interfaces = psutil.net_if_addrs().values()
    own_addresses = {entry.address.partition("%")[0] for interface in interfaces for entry in interface}
    if addresses & own_addresses:
        return True
    return any(ip.is_loopback or ip.is_unspecified for ip in map(ipaddress.ip_address, addresses))


def _listening_pid(addresses: set[str], port: int) -> int | None:
    """Return the lowest pid that listens on the port at one of the addresses, or else at a wildcard such as 0.0.0.0."""
    listening = [
        (connection.laddr.ip, connection.pid)
        for connection in psutil.net_connections("tcp")
        if connection.status == "LISTEN" and connection.laddr and connection.laddr.port == port
    ]
    pids = [pid for ip, pid in listening if ip in addresses] or [pid for ip, pid in listening if ip in _ANY_ADDRESS]
    return min(filter(None, pids), default=None)


def _program(argv: list[str]) -> str:
    """Return the program, or Python and its script, without the arguments: a proxy's may include a server's name."""
    words = [word for word in argv if not word.startswith("-")]
    is_python = bool(words) and "python" in words[0]
    return " ".join(words[:2] if is_python else words[:1])


def jobs_serving(sample: Sample, servers: Sequence[tuple[ServerFacts, Listener]]) -> list[str | None]:
    """Return the id of the job that runs each inference server, or None where that is unsure.

    The process that listens on the server's port decides. Failing that, the commands of the remaining jobs are compared
    with the server's metrics. A job that two servers match goes to neither.
    """
    certain_jobs = [_job_of_listener(sample, listener) for _, listener in servers]
    other_commands: dict[str, list[str]] = defaultdict(list)
    for process in sample.processes:
        if process.command and process.job not in certain_jobs:
            other_commands[process.job].append(process.command)
    jobs = [
        job or _job_by_elimination(sample, other_commands, facts, listener)
        for job, (facts, listener) in zip(certain_jobs, servers)
    ]
    return [job if jobs.count(job) == 1 else None for job in jobs]


def _only_one(jobs: set[str]) -> str | None:
    """Return the job if there is exactly one, or else None."""
    return next(iter(jobs)) if len(jobs) == 1 else None


def _job_of_listener(sample: Sample, listener: Listener) -> str | None:
    """Return the job of the process that listens on a server's port, or else of an inference server that it started."""
    if listener.pid is None or not listener.is_local:
        return None
    own_jobs = {process.job for process in sample.processes if listener.pid in (process.pid, *process.worker_pids)}
    if own_jobs:
        return _only_one(own_jobs)
    if listener.pid == INIT_PID and not listener.is_server:  # being a child of init is no evidence
        return None
    children = (process for process in sample.processes if process.ancestors[:1] == (listener.pid,))
    return _only_one({child.job for child in children if inference_server(child.command or "")})


def _job_by_elimination(
    sample: Sample, commands_by_job: dict[str, list[str]], facts: ServerFacts, listener: Listener
) -> str | None:
    """Return the only job whose commands fit the server's engine, model and port.

    This is for a port that is held by Docker, a proxy or another user, so that the listener does not show the job.
    """
    if not listener.is_local or listener.is_server:
        return None
    candidates = {}
    for job, commands in commands_by_job.items():
        joined = " ".join(commands)
        if facts.engine in map(inference_server, commands) and not _serves_another_model(joined, facts.model):
            candidates[job] = joined
    if listener.pid is None and (job_on_port := _job_with_port_flag(sample, candidates, listener.port)):
        return job_on_port
    naming_model = {job for job, command in candidates.items() if facts.model in re.split("[ =]", command)}
    return _only_one(set(candidates)) or _only_one(naming_model)


def _job_with_port_flag(sample: Sample, commands_by_job: dict[str, str], port: int) -> str | None:
    """Return the only job that was given this --port. Jobs in containers do not count: their ports may be mapped."""
    in_containers = {process.job for process in sample.processes if process.container}
    port_flag = re.compile(rf" --port[ =]{port}(?= |$)")
    return _only_one({job for job, command in commands_by_job.items() if port_flag.search(command)} - in_containers)


def _serves_another_model(command: str, reported_model: str | None) -> bool:
    """Return whether a command names a Hub model other than the one in the metrics, and has no flag to rename it."""
    argument = _MODEL_ARGUMENT.search(command)
    may_be_renamed = re.search("--served[-_]model[-_]name|--config", command)
    if argument is None or may_be_renamed or not re.fullmatch(_HUB_ID, reported_model or ""):
        return False
    return argument[1] != reported_model
