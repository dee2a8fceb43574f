"""What a flag's value may be."""

import argparse
import math
from collections.abc import Callable
from typing import Any


def number(kind: type, low: float, high: float = math.inf) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        try:
            if low <= (value := kind(text)) <= high and value != math.inf:
                return value
        except ValueError:
            pass
        bounds = f"of at least {low:g}" if high == math.inf else f"from {low:.10g} to {high:.10g}"
        raise argparse.ArgumentTypeError(f"{text!r} is not a {'whole ' * (kind is int)}number {bounds}")

    return parse


def listed(item: Callable[[str], Any]) -> dict[str, Any]:
    """Comma-separated or repeated, so that a list never swallows a file or a command."""
    return {"action": "extend", "default": [], "type": lambda text: [item(part.strip()) for part in text.split(",")]}
