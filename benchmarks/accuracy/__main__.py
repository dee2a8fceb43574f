"""Fit the predictor to published measurements, and score it on what each fit left out.

FOLDER holds the runs as CSV; docs/accuracy.md names the files and their sources. The exit status is 1 if the fit
differs from gputop/estimate/speed/fitted.py.
"""

import argparse
import math
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from benchmarks.accuracy import memory, power, scaling, speed
from gputop.estimate.speed import fitted

TOLERANCE = 0.02  # for rounding, and for other builds of the solvers
LINE_LENGTH = 120
HEADER = '''"""Written by `python -m benchmarks.accuracy FOLDER --write`. The classes explain each value."""

from gputop.estimate.ranges import Estimate
from gputop.estimate.speed.parameters import Fit, MemoryCurve, PowerCurve, Spread
from gputop.estimate.speed.roofline import Constants, Profile

'''


def _parts(value: Any) -> Mapping[str, Any]:
    """Return the fields of a record, or the items of a mapping, by name."""
    return value if isinstance(value, Mapping) else value._asdict()


def _numbers(value: Any, path: str = "FITTED") -> Iterator[tuple[str, float]]:
    """Yield every number in a nested fit, with its dotted path."""
    if isinstance(value, int | float):
        yield path, value
    else:
        for name, part in _parts(value).items():
            yield from _numbers(part, f"{path}.{name}")


def source(value: Any, lead: str) -> str:
    """Return a fit as Python source that follows the text `lead`, laid out as `ruff format` would."""
    if isinstance(value, int | float):
        return f"{lead}{round(float(f'{value:.3g}'), 5):g}"
    is_table, indent = isinstance(value, Mapping), " " * (len(lead) - len(lead.lstrip()))
    opening, closing = ("{", "}") if is_table else (f"{type(value).__name__}(", ")")
    parts = [source(v, indent + (f'    "{k}": ' if is_table else f"    {k}=")) for k, v in _parts(value).items()]
    one_line = f"{lead}{opening}{', '.join(part.strip() for part in parts)}{closing}"
    if len(one_line) < LINE_LENGTH:
        return one_line
    return "".join([f"{lead}{opening}\n", *(f"{part},\n" for part in parts), indent, closing])


def differences(fit: Any, shipped: Any) -> list[str]:
    """Return a line for each number that differs between a new fit and the shipped one."""
    new, old = dict(_numbers(fit)), dict(_numbers(shipped))
    return [
        f"{path} is {old.get(path)}, but fits as {new.get(path)}"
        for path in new | old
        if not math.isclose(new.get(path, math.nan), old.get(path, math.nan), rel_tol=TOLERANCE, abs_tol=1e-3)
    ]


def settle(fit: Any, shipped: Any, header: str, write: bool) -> int:
    """Write the fit to the module `shipped`, or else compare it with that module. Return the exit status."""
    if write:
        Path(shipped.__file__).write_text(f"{header}{source(fit, 'FITTED = ')}\n")
    elif changed := differences(fit, shipped.FITTED):
        print("\nThe fit differs from the shipped one; --write adopts it.", *changed, sep="\n")
        return 1
    return 0


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.accuracy", description=__doc__)
    parser.add_argument("folder", metavar="FOLDER", type=Path)
    parser.add_argument("--write", action="store_true", help="replace fitted.py with this fit")
    args, fit = parser.parse_args(), fitted.FITTED
    for part in (speed, power, scaling, memory):
        fit = part.fit_and_score(args.folder, fit)
    return settle(fit, fitted, HEADER, args.write)


if __name__ == "__main__":
    sys.exit(main())
