"""Parsers for the values of flags that have a unit: sizes, and lengths of time."""

import argparse
import contextlib
import re

from gputop import units
from gputop.errors import GputopError
from gputop.when import parse_when

_BYTES_PER_UNIT = {"k": 2**10, "m": units.MIB, "g": units.GIB, "t": 2**40}


def size_bytes(text: str, least: int = units.MIB) -> int:
    """Parse a size of at least `least` bytes. G, GB and GiB all mean 2**30 bytes, as they do for a GPU's memory."""
    if match := re.fullmatch(r"(\d{1,15}(?:\.\d+)?) ?(?:([kmgt])i?)?b?", text.strip().lower()):
        amount, unit = match.groups()
        size = round(float(amount) * _BYTES_PER_UNIT.get(unit, 1))
        minimum = least if unit else units.MIB  # a small number without a unit is surely not meant as bytes
        if size >= minimum:
            return size
    wanted = "a size of 1 MiB or more" if least else "a size"
    raise argparse.ArgumentTypeError(f"{text!r} is not {wanted} with its unit, such as 20G, 800M or 1.5GiB")


def length_s(text: str, bare_unit: str = "") -> float:
    """Parse a length of time such as 90s or 12h into seconds. A number alone is in `bare_unit`, or is refused."""
    with_unit = text + bare_unit if text[-1:].isdecimal() else text
    points_to_the_past = re.search("^ *-|ago", text)
    with contextlib.suppress(GputopError):
        seconds = parse_when(with_unit, flag="").ago_s
        if seconds and not points_to_the_past:
            return seconds
    raise argparse.ArgumentTypeError(f"{text!r} is not a length of time, such as 90s, 10m, 12h or 3d")
