"""Hosts as people name them: in lists, in Slurm's ranges, and in files."""

import re
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path

import webencodings

from gputop.errors import GputopError
from gputop.recording.snapshot.fleet import MAX_HOSTS

MAX_FILE_BYTES, MAX_NAME_CHARS = 2**20, 300
MOST_PROCESSES, USUAL_PORTS = 512, (22, 222, 443)  # that a host file may give after a colon
_ITEM = re.compile(r"(?:\[[^\[\]]*\]|[^,\s])+")
_RANGES = re.compile(r"\[(\d{1,18}(?:-\d{1,18})?(?:, *\d{1,18}(?:-\d{1,18})?)*)\]", re.ASCII)
# ssh puts these into a ProxyCommand unquoted, so they hold nothing that a shell reads.
_HOST = re.compile(
    r"(?:ssh://)?(?:(?P<user>\w[\w.@+-]*)@)?"
    r"(?:(?P<name>\w[\w.+-]*)|\[(?P<bracketed>[\da-fA-F:.]+(?:%[\w.-]+)?)\]|(?P<bare>[\da-fA-F.]*:[\da-fA-F.]*:[\da-fA-F:.]*(?:%[\w.-]+)?$))"
    r"(?::(?P<port>\d{1,5}))?"
)
_AS_SPREADSHEETS_SAVE = str.maketrans('";', "  ")


def expand(text: str) -> Iterator[str]:
    """`gpu[01-02,09],login` is gpu01, gpu02, gpu09 and login. There may be very many."""
    for item in _ITEM.findall(text):
        if len(item) > MAX_NAME_CHARS and len(_RANGES.sub("0", item)) > MAX_NAME_CHARS:
            raise GputopError("bad-host", f"{item[:40]!r}... is too long for the name of a host.")
        yield from _expanded(item)


def _expanded(item: str) -> Iterator[str]:
    if not (found := _RANGES.search(item)):
        yield item
        return
    for span in found[1].split(","):
        first, _, last = span.strip().partition("-")
        if int(last or first) < int(first):
            raise GputopError("bad-host", f"The range {span.strip()} in {item!r:.60} runs backwards.")
        for number in range(int(first), int(last or first) + 1):
            yield from _expanded(f"{item[: found.start()]}{number:0{len(first)}}{item[found.end() :]}")


def address(host: str) -> tuple[str, str | None]:
    """The destination for ssh, and the port if it has one."""
    if host.startswith("-"):
        raise GputopError("bad-host", f"{host!r:.60} is not a host: ssh would take a leading - for an option.")
    if not (found := _HOST.fullmatch(host)) or not 0 < int(found["port"] or 1) < 2**16:
        forms = "node1, ml@node1, node1:2222 or gpu[01-04,09]"
        raise GputopError("bad-host", f"{host!r:.60} is not a host. Write an alias of ssh's, or {forms}.")
    name = found["name"] or found["bracketed"] or found["bare"]
    return f"{found['user']}@{name}" if found["user"] else name, found["port"]


def hosts_of(lists: Iterable[str]) -> list[str]:
    """Each once, in the order given."""
    hosts: dict[str, None] = {}
    for text in lists:
        named = list(islice(expand(text), MAX_HOSTS + 1))
        hosts |= dict.fromkeys(named)
        if max(len(named), len(hosts)) > MAX_HOSTS:
            raise GputopError("bad-host", f"That is over {MAX_HOSTS:,} hosts. For so many, use --prometheus.")
        for host in named:
            address(host)
    return list(hosts)


def _without_doubt(host: str) -> str:
    """MPICH's host files have node1:8 for eight processes, where ssh's notation means port 8."""
    name, _, digits = host.rpartition(":")
    is_bare = address(host)[1] and "@" not in host and not host.startswith("ssh://")
    if is_bare and int(digits) <= MOST_PROCESSES and int(digits) not in USUAL_PORTS:
        cure = f"Write {name} for the host, or ssh://{host} for the port"
        raise GputopError("bad-host", f"in {host}, {digits} may be MPICH's count of processes or a port. {cure}.")
    return host


def lists_in(path: Path) -> list[str]:
    """A line's hosts are its words up to the first setting, such as MPI's `slots=8`."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise GputopError("cannot-read", f"Cannot read {path}: {error.strerror}.") from None
    if len(data) > MAX_FILE_BYTES:
        raise GputopError("bad-host", f"{path} is too large to be a list of hosts.")
    lists: list[str] = []
    for number, line in enumerate(webencodings.decode(data, "utf-8")[0].splitlines(), 1):
        text = re.split(r"#|(?:^|\s)[\w-]+\s*=", line)[0].translate(_AS_SPREADSHEETS_SAVE)
        try:
            lists += map(_without_doubt, hosts_of([text]))
        except GputopError as error:
            raise GputopError(error.code, f"{path}, line {number}: {error}") from None
    return lists
