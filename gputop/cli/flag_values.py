"""Parsers for the values of flags: numbers within bounds, and lists."""

import argparse
import contextlib
import math
from collections.abc import Callable
from typing import Any


def number(kind: type, low: float, high: float = math.inf) -> Callable[[str], Any]:
    """Return an argparse `type` that accepts a finite `int` or `float` from `low` to `high`."""

    def parse(text: str) -> Any:
        with contextlib.suppress(ValueError):
            value = kind(text)
            if low <= value <= high and value != math.inf:
                return value
        noun = "whole number" if kind is int else "number"
        bounds = f"of at least {low:g}" if high == math.inf else f"from {low:.10g} to {high:.10g}"
        raise argparse.ArgumentTypeError(f"{text!r} is not a {noun} {bounds}")

    return parse


def list_options(parse_item: Callable[[str], Any]) -> dict[str, Any]:
    """Return the `add_argument` options for a flag that takes a list: with commas, or by repeating the flag.

    Items are not separated by spaces, so that the list cannot swallow a file's or a command's name.
    """

    def parse_list(text: str) -> list[Any]:
        return [parse_item(item.strip()) for item in text.split(",")]

    return {"action": "extend", "default": [], "type": parse_list}
