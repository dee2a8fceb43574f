"""Shorten the names of hosts, and lists of them."""

import re
from collections.abc import Collection, Iterable, Sequence

from gputop import units
from gputop.render.lines import cell_count, truncate

MAX_LIST_WIDTH = 26
_STEM_AND_NUMBER = re.compile(r"(.*?)(\d{1,9})")
_DOMAIN = re.compile(r"(?:\.[\w-]+)*\.[^\W\d][\w-]*(?=$|[:@/])")  # it ends in a word, as an IP address does not


def host_list(names: Iterable[str]) -> str:
    """Return the names as Slurm lists them, such as "login,node[1-3,7]"."""
    groups: dict[tuple[str, bool], list[str]] = {}  # the numbers as written, by stem and by whether there are any
    for name in sorted(set(names), key=units.natural_order):
        if match := _STEM_AND_NUMBER.fullmatch(name):
            stem, number = match.groups()
            groups.setdefault((stem, True), []).append(number)
        else:
            groups[name, False] = []
    return ",".join(stem + _number_ranges(numbers) for (stem, _is_numbered), numbers in groups.items())


def _number_ranges(numbers: Sequence[str]) -> str:
    """Return numbers as ranges that keep their leading zeros, such as "[01,08-10]". One alone has no brackets."""
    as_written = {int(number): number for number in numbers}
    if len(as_written) <= 1:
        return "".join(as_written.values())
    ranges = re.sub(r"\d+", lambda match: as_written[int(match[0])], units.index_ranges(list(as_written)))
    return f"[{ranges}]"


def short_list(names: Sequence[str], width: int = MAX_LIST_WIDTH) -> str:
    """Return the hosts as a list. If there are several and that is too wide, return their number."""
    text, host_count = host_list(names), len(set(names))
    return text if len(text) <= width or host_count == 1 else units.count(host_count, "host")


def _cut_start(name: str, width: int) -> str:
    """Return the end of a name, with an ellipsis in place of what does not fit."""
    return truncate(name[::-1], width)[::-1]


def short_names(names: Collection[str], width: int) -> dict[str, str]:
    """Return each host name's short form, of at most `width` cells.

    Names that are too long are all shortened in the same way: by dropping the domain, the end or the start, whichever
    leaves the most of them distinct.
    """
    without_domain = {
        name: name if cell_count(name) <= width else _cut_start(_DOMAIN.sub("", name), width) for name in names
    }
    without_end = {name: truncate(name, width) for name in names}
    without_start = {name: _cut_start(name, width) for name in names}
    return max(without_domain, without_end, without_start, key=lambda short: len(set(short.values())))
