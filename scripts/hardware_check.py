"""Check gputop on a real GPU: python -m scripts.hardware_check FOLDER [PART...]

machine  always comes first: it saves NVML's raw answers at rest, and runs `gputop doctor`
jobs     compares each field with nvidia-smi, saves NVML's answers under load, and runs four jobs of known diagnosis
bench    runs `gputop bench` on GPU 0, which should be healthy
fit      compares `gputop fit` with what a small model really allocates
probe    compares the probe, `run` and `tune` with what jobs say of themselves

Each part runs in a process of its own and has a time budget. FOLDER's report is rewritten after every result.
"""

import argparse
import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from pathlib import Path

from gputop.children.tree import ProcessTree
from scripts.check_part import PARTS
from scripts.check_report import FINISHED, PartReport, Result, read_reports, tally, write_reports
from scripts.check_target import GPUTOP, job_command

POLL_S = 0.2
LEAST_PART_S = 15  # a slow installation must not leave the first part without any time
FIRST_LOOK_S = 15
FAILED, IN_USE, NOT_JUDGED = 1, 2, 3  # exit statuses


class Stop:
    """Says whether the check should end early, because of a signal to this script or to the `make` that started it."""

    def __init__(self, make_pid: int | None) -> None:
        self._signalled = False
        self._make_pid = make_pid
        self._make_caught_hangups = self._make_catches_hangups()
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                signal.signal(number, self._note_signal)

    def _note_signal(self, *_: object) -> None:
        self._signalled = True

    def _make_catches_hangups(self) -> bool:
        """Make passes on no SIGHUP. It only removes its handler and waits for this script, so that is the sign."""
        with contextlib.suppress(OSError):
            if caught := re.search(r"SigCgt:\s*(\w+)", Path(f"/proc/{self._make_pid}/status").read_text()):
                return bool(int(caught[1], 16) >> (signal.SIGHUP - 1) & 1)
        return False

    def __call__(self) -> bool:
        make_has_ended = self._make_pid not in (None, os.getppid())
        make_is_ending = self._make_caught_hangups and not self._make_catches_hangups()
        return self._signalled or make_has_ended or make_is_ending


def run_part(command: Sequence[str], deadline_s: float, should_stop: Callable[[], bool]) -> Iterator[PartReport]:
    """Run a part, and yield its report whenever there is a new result, and at its end.

    `command` is given one more argument, the file for its results. `deadline_s` is on the monotonic clock.
    """
    began, began_s = time.strftime("%Y-%m-%d %H:%M:%S"), time.monotonic()
    results_file = Path(tempfile.mkdtemp(prefix="gputop-check-")) / "results"  # its reaper removes it after a kill
    results_file.touch()
    process = ProcessTree([*command, str(results_file)], results_file.parent)
    status, size = None, -1
    try:
        while status is None:
            time.sleep(POLL_S)
            status = _why_it_ended(process, deadline_s, should_stop)
            if status or results_file.stat().st_size > size:
                text = results_file.read_bytes()
                size, whole_lines = len(text), text.split(b"\n")[:-1]
                results = [Result(*json.loads(line)) for line in whole_lines]
                yield PartReport(status or "not finished", began, round(time.monotonic() - began_s, 1), results)
    finally:
        process.end()
        shutil.rmtree(results_file.parent, ignore_errors=True)


def _why_it_ended(process: ProcessTree, deadline_s: float, should_stop: Callable[[], bool]) -> str | None:
    """Return the status for the report of a part that is over or must be ended, or None if it may go on."""
    if process.has_ended:
        process.end()
        return FINISHED if process.command_status == 0 else f"crashed with exit status {process.command_status}"
    if should_stop():
        return "stopped by a signal"
    return "ran out of time" if time.monotonic() >= deadline_s else None


def deadlines_s(parts: Sequence[str], used_s: float) -> list[float]:
    """Return the seconds from now at which each part is ended. Time that a part leaves over goes to the next."""
    ends_s = list(accumulate(PARTS[part].budget_s for part in parts))
    return [min(max(end_s - used_s, LEAST_PART_S), ends_s[-1] - used_s) for end_s in ends_s]


def exit_status(reports: Sequence[PartReport], parts_asked_for: int) -> int:
    if any(result.passed is False for report in reports for result in report.results):
        return FAILED
    return 0 if [report.status for report in reports] == [FINISHED] * parts_asked_for else NOT_JUDGED


def _refusal() -> tuple[str, int] | None:
    """Return why the check cannot run here, and the exit status. A crash of gputop is no reason to stop."""
    try:
        first = json.loads(subprocess.run([*GPUTOP, "--json"], stdout=subprocess.PIPE, timeout=FIRST_LOOK_S).stdout)
    except (subprocess.TimeoutExpired, ValueError):
        return None
    if first.get("error", {}).get("code") in ("no-driver", "no-gpu"):
        return first["error"]["message"], NOT_JUDGED
    if any(process["kind"] == "compute" and process["gpu"] == 0 for process in first.get("processes", ())):
        return "GPU 0 is in use. The check would disturb that job, and be misled by it.", IN_USE
    return None


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("parts", nargs="*", help="default: all")
    parser.add_argument("--cpu", action="store_true", help="rehearse: run the jobs on the CPU")
    parser.add_argument("--make-pid", type=int, help="end if this parent is killed")
    parser.add_argument("--since", type=float, default=time.time(), help="the Unix time from which the budget counts")
    args = parser.parse_intermixed_args()
    if unknown := set(args.parts) - set(PARTS):
        parser.error(f"there is no part {unknown.pop()!r}")
    return args


def main() -> int:
    args = _arguments()
    should_stop = Stop(args.make_pid)
    if refusal := None if args.cpu else _refusal():
        print(refusal[0], file=sys.stderr)
        return refusal[1]
    args.folder.mkdir(parents=True, exist_ok=True)
    parts = list(dict.fromkeys(["machine", *(args.parts or PARTS)]))
    earlier, began_s = read_reports(args.folder), time.monotonic()
    reports: dict[str, PartReport] = {}
    for part, deadline_s in zip(parts, deadlines_s(parts, time.time() - args.since)):
        if should_stop():
            break
        command = job_command("check_part", part, str(args.folder), "cpu" if args.cpu else "cuda")
        for report in run_part(command, began_s + deadline_s, should_stop):
            reports[part] = report
            write_reports(args.folder, earlier | reports)
        print(f"{part}: {report.status} after {report.took_s:.0f} s; {tally(report.results)}.", flush=True)
        for result in report.results:
            if result.passed is False:
                print(f"  FAILED {result.check}: {result.detail[-300:]}", flush=True)
    print(f"See {args.folder / 'report.md'}.")
    return exit_status(list(reports.values()), len(parts))


if __name__ == "__main__":
    sys.exit(main())
