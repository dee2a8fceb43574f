"""Hosts' names in little room."""

import re
from collections.abc import Collection, Iterable, Sequence

from gputop import units
from gputop.render.lines import cells, cut

PLACE_WIDTH = 26
_NUMBERED = re.compile(r"(.*?)(\d{1,9})")
_DOMAIN = re.compile(r"(?:\.[\w-]+)*\.[^\W\d][\w-]*(?=$|[:@/])")  # it ends in a word, as an address does not


def host_list(names: Iterable[str]) -> str:
    """node[1-3,7], as Slurm writes it."""
    numbers: dict[str, dict[int, str]] = {}
    for name in sorted(set(names), key=units.natural_order):
        if found := _NUMBERED.fullmatch(name):
            numbers.setdefault(found[1], {})[int(found[2])] = found[2]
        else:
            numbers.setdefault(name + "\0", {})[0] = ""
    return ",".join(_numbered(stem.rstrip("\0"), digits) for stem, digits in numbers.items())


def _numbered(stem: str, digits: dict[int, str]) -> str:
    ranges = re.sub(r"\d+", lambda number: digits[int(number[0])], units.index_ranges(list(digits)))
    return f"{stem}[{ranges}]" if len(digits) > 1 else stem + ranges


def short_list(names: Sequence[str], width: int = PLACE_WIDTH) -> str:
    text = host_list(names)
    return text if len(text) <= width or len(set(names)) == 1 else units.count(len(set(names)), "host")


def short_names(names: Collection[str], width: int) -> dict[str, str]:
    """By name. They lose their domain, or else one end, in the first way that leaves the most of them apart."""

    def end(name: str) -> str:
        return cut(name[::-1], width)[::-1]

    ways = (
        {name: name if cells(name) <= width else end(_DOMAIN.sub("", name)) for name in names},
        {name: cut(name, width) for name in names},
        {name: end(name) for name in names},
    )
    return max(ways, key=lambda short: len(set(short.values())))
