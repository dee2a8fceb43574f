"""python -m benchmarks.diff [--pairs N] [--seed N] [--no-rules] [--probed] [--logs FOLDER]"""

import argparse
import sys
import tempfile
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TypeVar
from unittest import mock

from benchmarks.diff import probed, real
from benchmarks.diff.pairs import HARSH, KINDS, job_of
from benchmarks.diff.score import score
from benchmarks.tables import print_header

K = TypeVar("K")
MAX_FALSE, MIN_FOUND = 0.05, 0.9
COLUMNS = {  # by their keys in the counts that a score returns
    "pairs": "Cases",
    "false": "Unchanged, but called changed",
    "same": "Unchanged, and called `same`",
    "found": "Change found",
    "misjudged": "Changed, with a wrong verdict",
}


def _row(name: str, counts: Counter[str]) -> str:
    cells = " | ".join(str(counts[key]) for key in COLUMNS)
    return f"| {name} | {cells} | {counts['covered'] / max(counts['intervals'], 1):.1%} |"


def _scores(kinds: Mapping[str, K], seeds: range, scored: Callable[[K, int], Counter[str]]) -> Counter[str]:
    by_kind: dict[str, Counter[str]] = defaultdict(Counter)
    for seed in seeds:
        name = list(kinds)[seed // 4 % len(kinds)]  # each kind meets all four changes
        by_kind[name] += scored(kinds[name], seed)
    print(*(_row(name, by_kind[name]) for name in kinds if name in by_kind), sep="\n", flush=True)
    return sum(by_kind.values(), Counter())


def _table(
    kinds: Mapping[str, K], harsh: Mapping[str, K], seeds: range, scored: Callable[[K, int], Counter[str]]
) -> Counter[str]:
    total = _scores(kinds, seeds, scored)
    print(_row("All ordinary kinds of noise", total))
    _scores(harsh, range(seeds.stop, seeds.stop + len(seeds) * len(harsh) // 10), scored)
    return total


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=200)
    parser.add_argument("--seed", type=int, default=100_000, help="the first; those under 10,000 were tuned on")
    parser.add_argument("--logs", type=Path, help="score the real logs in this folder instead")
    parser.add_argument("--no-rules", action="store_true", help="give no advice, which takes most of the time")
    parser.add_argument("--probed", action="store_true", help="runs with a probe, and changes in throughput")
    args = parser.parse_args()
    if args.no_rules:
        mock.patch("gputop.advisor.session.session.Session._advise", lambda _: None).start()
    with tempfile.TemporaryDirectory() as scratch:
        if args.logs:
            print(*real.known_pairs(args.logs / "known"), "", *real.halves(args.logs, Path(scratch)), sep="\n")
            return 0
        print_header("Simulated runs", *COLUMNS.values(), "98.5% intervals that hold")
        seeds = range(args.seed, args.seed + args.pairs)
        folder = Path(scratch)
        if args.probed:
            total = _table(probed.KINDS, probed.HARSH, seeds, lambda kind, seed: probed.score(kind, seed, folder))
        else:
            total = _table(KINDS, HARSH, seeds, lambda kind, seed: score(job_of(seed, kind), seed, folder))
    print(f"\nWith ordinary noise, {total['judged']} changes were given the right verdict, `better` or `worse`.")
    return int(total["false"] > MAX_FALSE * args.pairs or total["found"] < MIN_FOUND * args.pairs)


if __name__ == "__main__":
    sys.exit(main())
