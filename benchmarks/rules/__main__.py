"""The rules on simulated sessions: python -m benchmarks.rules [--seed N] [--sessions N] [--kind NAME] [--export DIR]"""

import argparse
import statistics
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

from benchmarks.rules.generate import KIND_NAMES, SESSIONS, generate, name_of, plan
from benchmarks.rules.score import Result, fold, score
from benchmarks.rules.stage import SIMULATED_RULES
from benchmarks.tables import print_header, print_row
from gputop.recording.snapshot.export import Export

LEAST_RECALL, MOST_WARNED, FEWEST_SESSIONS = 0.95, 0.01, 300
SETTLING_S, SETTLING_SAMPLES = 60, 15


class Scored(NamedTuple):
    """The score of one simulated session."""

    number: int
    about: str
    counters: bool
    result: Result


def examine(seed: int, folder: Path | None, skimmed: bool, number: int) -> Scored:
    """Generate session `number`, run the advisor on it and score its advice. With a folder, export it there too."""
    session = generate(seed, number)
    stage, samples = session.stage, list(session.samples())
    about = f"{session.kind}: {session.truth.about}; {stage}"
    if folder:
        path = folder / f"{seed}-{number}-{session.kind}.jsonl.gz"
        export = Export(path, stage.origin._replace(about=about), overwrite=True)
        for sample in samples:
            export.add(sample)
        export.close()
    about += f"; billing: {stage.config.billing}" if stage.config.billing else ""
    settling_s = max(SETTLING_S, SETTLING_SAMPLES * stage.interval_s)
    return Scored(number, about, stage.counters, score(session.truth, *fold(stage, samples, skimmed), settling_s))


def _share(count: int, total: int) -> str:
    return f"{count} of {total} ({count / total:.1%})" if total else "–"


def _print_recall(scored: Sequence[Scored]) -> list[str]:
    """Print how often each rule finds its fault, and return the targets missed. In a full run, no case is a miss."""
    print_header("Rule", "Found with counters", "Found without counters", "Median delay", "Left out")
    is_full_run, missed = len(scored) >= FEWEST_SESSIONS, []
    for rule in SIMULATED_RULES:
        marks = [(each.counters, mark) for each in scored for mark in each.result.marks if mark.expected.rule == rule]
        cells, delays_s = [], []
        for with_counters in (True, False):
            visible = [mark for counters, mark in marks if counters == with_counters and mark.expected.shows]
            found_after_s = [mark.delay_s for mark in visible if mark.delay_s is not None]
            meets_target = len(found_after_s) / len(visible) >= LEAST_RECALL if visible else not is_full_run
            if not meets_target:
                missed.append(f"{rule} {'with' if with_counters else 'without'} counters")
            cells.append(f"{len(found_after_s)} of {len(visible)}")
            delays_s += found_after_s
        delay = f"{statistics.median(delays_s):.0f} s" if delays_s else "–"
        if marks or is_full_run:
            print_row(f"`{rule}`", *cells, delay, sum(not mark.expected.shows for _, mark in marks))
    return missed


def _print_errors(scored: Sequence[Scored]) -> list[str]:
    """Print how often the advice was wrong, and return the targets missed."""
    healthy = [each.result for each in scored if not each.result.marks]
    faulty = [each.result for each in scored if each.result.marks]
    causes = [mark.cause_right for result in faulty for mark in result.marks if mark.cause_right is not None]
    warned = [bool(result.warned) for result in healthy]
    rows = {
        "A healthy session ends with a warning in its report": warned,
        "A healthy session shows a warning that is later withdrawn": [bool(result.retracted) for result in healthy],
        "A healthy session gets wrong advice": [bool(result.wrong) for result in healthy],
        "A faulty session gets wrong advice": [bool(result.wrong) for result in faulty],
        "A job found to be starved of data gets the right cause": causes,
    }
    print_header("Outcome", "Simulated sessions")
    for name, outcomes in rows.items():
        print_row(name, _share(sum(outcomes), len(outcomes)))
    return ["warnings on healthy sessions"] if sum(warned) > MOST_WARNED * len(healthy) else []


def _complaints(result: Result) -> Iterator[str]:
    """Yield a line for each thing that the advisor missed or got wrong in one session."""
    for expected, delay_s, cause_right, instead in result.marks:
        if delay_s is None and expected.shows:
            where = f"GPU {','.join(map(str, expected.gpus))} from {expected.onset_s:.0f} s"
            yield f"MISSED {expected.rule} on {where}; got {instead}"
        if cause_right is False:
            yield f"CAUSE is {expected.cause}; got {instead}"
    if not result.marks:
        yield from (f"WARNED {rule}" for rule in result.warned)
        yield from (f"RETRACTED {rule}" for rule in result.retracted)
    yield from (f"WRONG {advice}" for advice in result.wrong)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.rules", description="Score the rules, in simulation.")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--sessions", type=int, default=SESSIONS)
    parser.add_argument("--kind", action="append", choices=KIND_NAMES, metavar="NAME", help=", ".join(KIND_NAMES))
    parser.add_argument("--case", action="append", type=int, metavar="N", help="only the session with this number")
    parser.add_argument("--export", type=Path, metavar="DIR", help="write each session there, for `gputop replay`")
    parser.add_argument("--skim", action="store_true", help="as each would be within a log of a million rows")
    args = parser.parse_args()
    numbers = [n for n in args.case or range(args.sessions) if not args.kind or name_of(plan(n)[0]) in args.kind]
    if not numbers:
        parser.error("no session is left to score. Give more --sessions.")
    if args.export:
        args.export.mkdir(parents=True, exist_ok=True)
    with ProcessPoolExecutor() as pool:
        scored = list(pool.map(partial(examine, args.seed, args.export, args.skim), numbers))
    print(f"{len(scored)} simulated sessions, seed {args.seed}. None of this was measured on a GPU.")
    missed = _print_recall(scored) + _print_errors(scored)
    print(f"\nTargets: {LEAST_RECALL:.0%} found by each rule; a warning on at most {MOST_WARNED:.0%} of the healthy.")
    print(f"Missed: {', '.join(missed)}.\n" if missed else "Met.\n")
    for each in scored:
        if complaints := list(_complaints(each.result)):
            print(f"- `{parser.prog} --seed {args.seed} --case {each.number}` {each.about}", *complaints, sep="\n  - ")
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
