"""Parse the names of hosts: in lists, in Slurm's ranges, and in host files."""

import re
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path

import webencodings

from gputop.errors import GputopError
from gputop.recording.snapshot.fleet import MAX_HOSTS

MAX_FILE_BYTES = 2**20
MAX_NAME_CHARS = 300
MAX_PORT = 65535
# In a host file, a number after a colon may be a count of processes, unless it is larger or a usual port of ssh.
MAX_PROCESS_COUNT = 512
USUAL_PORTS = (22, 222, 443)
_ITEM = re.compile(r"(?:\[[^\[\]]*\]|[^,\s])+")
_RANGES = re.compile(r"\[(\d{1,18}(?:-\d{1,18})?(?:, *\d{1,18}(?:-\d{1,18})?)*)\]", re.ASCII)
# ssh puts these into a ProxyCommand unquoted, so they hold nothing that a shell reads.
_HOST = re.compile(
    r"(?:ssh://)?(?:(?P<user>\w[\w.@+-]*)@)?"
    r"(?:(?P<name>\w[\w.+-]*)|\[(?P<bracketed>[\da-fA-F:.]+(?:%[\w.-]+)?)\]|(?P<bare>[\da-fA-F.]*:[\da-fA-F.]*:[\da-fA-F:.]*(?:%[\w.-]+)?$))"
    r"(?::(?P<port>\d{1,5}))?"
)
_BLANK_CSV_MARKS = str.maketrans('";', "  ")  # the quotes and separators with which a spreadsheet saves a list


def expand_hosts(lists: Iterable[str]) -> list[str]:
    """Expand lists of hosts, such as "gpu[01-02],login", into valid names: each once, in the order given."""
    hosts: dict[str, None] = {}
    for text in lists:
        names = list(islice(_expand_list(text), MAX_HOSTS + 1))
        hosts |= dict.fromkeys(names)
        if max(len(names), len(hosts)) > MAX_HOSTS:
            raise GputopError("bad-host", f"That is over {MAX_HOSTS:,} hosts. For so many, use --prometheus.")
        for name in names:
            parse_host(name)  # raises if the name is invalid
    return list(hosts)


def _expand_list(text: str) -> Iterator[str]:
    """Yield the names in a list: `gpu[01-02,09],login` is gpu01, gpu02, gpu09 and login. There may be very many."""
    for item in _ITEM.findall(text):
        if len(item) > MAX_NAME_CHARS and len(_RANGES.sub("0", item)) > MAX_NAME_CHARS:
            raise GputopError("bad-host", f"{item[:40]!r}... is too long for the name of a host.")
        yield from _expand_ranges(item)


def _expand_ranges(item: str) -> Iterator[str]:
    """Yield each name that a pattern such as `rack[1-2]gpu[01-04]` stands for. Leading zeros are kept."""
    match = _RANGES.search(item)
    if not match:
        yield item
        return
    prefix, suffix = item[: match.start()], item[match.end() :]
    for span in match[1].split(","):
        first, _, last = span.strip().partition("-")
        if int(last or first) < int(first):
            raise GputopError("bad-host", f"The range {span.strip()} in {item!r:.60} runs backwards.")
        for number in range(int(first), int(last or first) + 1):
            yield from _expand_ranges(prefix + str(number).zfill(len(first)) + suffix)


def parse_host(host: str) -> tuple[str, str | None]:
    """Split [USER@]HOST[:PORT] into the destination for ssh and the port. Raise a GputopError if it is not valid."""
    if host.startswith("-"):
        raise GputopError("bad-host", f"{host!r:.60} is not a host: ssh would take a leading - for an option.")
    match = _HOST.fullmatch(host)
    if not match or (match["port"] and not 0 < int(match["port"]) <= MAX_PORT):
        forms = "node1, ml@node1, node1:2222 or gpu[01-04,09]"
        raise GputopError("bad-host", f"{host!r:.60} is not a host. Write an alias from your ssh config, or {forms}.")
    name = match["name"] or match["bracketed"] or match["bare"]
    destination = f"{match['user']}@{name}" if match["user"] else name
    return destination, match["port"]


def read_host_file(path: Path) -> list[str]:
    """Return the hosts in a host file. A line's hosts end at a comment or at a setting, such as MPI's `slots=8`."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise GputopError("cannot-read", f"Cannot read {path}: {error.strerror}.") from None
    if len(data) > MAX_FILE_BYTES:
        raise GputopError("bad-host", f"{path} is too large to be a list of hosts.")
    text, _encoding = webencodings.decode(data, "utf-8")  # a byte order mark may select UTF-16
    hosts = []
    for line_number, line in enumerate(text.splitlines(), 1):
        host_list = re.split(r"#|(?:^|\s)[\w-]+\s*=", line)[0].translate(_BLANK_CSV_MARKS)
        try:
            for host in expand_hosts([host_list]):
                _reject_ambiguous_port(host)
                hosts.append(host)
        except GputopError as error:
            raise GputopError(error.code, f"{path}, line {line_number}: {error}") from None
    return hosts


def _reject_ambiguous_port(host: str) -> None:
    """Raise a GputopError for a name such as node1:8, which means port 8 to ssh but eight processes to MPICH."""
    _, port = parse_host(host)
    is_ssh_notation = "@" in host or host.startswith("ssh://")
    if port is None or is_ssh_notation:
        return
    if int(port) <= MAX_PROCESS_COUNT and int(port) not in USUAL_PORTS:
        advice = f"Write {host.removesuffix(f':{port}')} for the host, or ssh://{host} for the port"
        raise GputopError("bad-host", f"in {host}, {port} may be MPICH's count of processes or a port. {advice}.")
