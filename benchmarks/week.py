"""Whether a monitor that stays open grows: python -m benchmarks.week [--gpus N] [--interval S]

First a simulated week goes through the session, the spool, the recorder's news and every page, with jobs coming and
going. Then the live collector runs fast on the stand-in driver, through reloads, while real processes come and go.
"""

import argparse
import asyncio
import os
import random
import subprocess
import sys
import tempfile
import threading
from collections import deque
from collections.abc import Iterator
from importlib import import_module
from itertools import count
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple, cast

import psutil

from benchmarks.tables import print_header, print_row
from gputop.advisor.session import history
from gputop.advisor.session.session import Session
from gputop.catalog import Catalog
from gputop.collectors.gpus import poller
from gputop.collectors.live import LiveCollector
from gputop.commands.record.new_events import NewEvents
from gputop.config import Config
from gputop.recording.spool import FILES, Spool
from gputop.render.view import SPANS_S, Row, View
from gputop.samples import Event, Origin, Sample
from gputop.screens.navigation import create_page
from gputop.screens.state import MonitorState
from scripts.simulate import H100, Work, level, simulate, square

RIG = Path(__file__).parent.parent / "tests/rig/rig"
DAY_S, SHIFT_S, DAYS = 86400, 3600, 7
GROWTH_AT_MOST = 0.05
JOB_S, REST_S = (30, 1500), (0, 120)
DRAWN_EVERY_S = 600
PAGES = ("overview", "gpu", "job", "advice", "choice", "events")
LIVE_S, LIVE_PAUSE_S, RELOAD_EVERY_S, LIVE_JOBS = 90, 0.005, 3, 150
FIRST_RELOAD_S = 15  # when even a busy machine has started the collector


class Held(NamedTuple):
    rss_bytes: int
    threads: int
    descriptors: int

    @classmethod
    def now(cls) -> "Held":
        return cls(psutil.Process().memory_info().rss, threading.active_count(), psutil.Process().num_fds())

    def row(self, *first: object) -> None:
        print_row(*first, f"{self.rss_bytes / 1e6:.1f}", self.threads, self.descriptors)


def jobs_of_a_shift(gpus: int, rng: random.Random) -> Iterator[Work]:
    """Healthy, starved, small or leaking, one after another on each GPU, and no two with one command."""
    for gpu in range(gpus):
        start_s = 0.0
        while start_s < SHIFT_S:
            util = rng.choice((level(97), square(95, 4, 0.5), level(rng.uniform(20, 70))))
            memory = rng.choice((level(rng.uniform(2000, 70000)), lambda age_s: 30000 + 30 * age_s))
            command = f"python train.py --batch-size {rng.randrange(1, 512)} --seed {rng.getrandbits(32)}"
            end_s = start_s + rng.uniform(*JOB_S)
            yield Work(command, util, memory, (gpu,), user=f"user{rng.randrange(1000)}", start_s=start_s, end_s=end_s)
            start_s = end_s + rng.uniform(*REST_S)


def simulated_week(gpus: int, interval_s: float) -> Iterator[Sample]:
    rng, pids = random.Random(0), 0
    for shift in range(DAYS * DAY_S // SHIFT_S):
        works = list(jobs_of_a_shift(gpus, rng))
        for sample in simulate(H100, gpus, works, SHIFT_S - interval_s, interval_s, shift):
            yield sample._replace(
                time_s=sample.time_s + shift * SHIFT_S,
                processes=tuple(p._replace(pid=p.pid + pids, job=f"{shift}.{p.job}") for p in sample.processes),
                usage=tuple(each._replace(pid=each.pid + pids) for each in sample.usage),
                placements=tuple(each._replace(pid=each.pid + pids) for each in sample.placements),
                events=(Event("xid", 0, 13),) * (rng.random() < interval_s / SHIFT_S),
            )
        pids += 1000 * len(works)


def week(gpus: int, interval_s: int) -> bool:
    """A longer interval gives a quicker run: the history is scaled, to fill its buckets as it would at 1 s."""
    history.READINGS_PER_BUCKET //= interval_s
    history.READINGS_KEPT //= interval_s
    import_module("gputop.cli.screen")  # as the monitor has
    session = Session(Origin(simulated=True), Config(interval=interval_s), Catalog())
    spool, news, view = Spool(session.origin, Config().history_mb * 1e6), NewEvents(session), View()
    state = MonitorState(cast(Any, SimpleNamespace(session=session)), view)
    pages = [create_page(f"host.{name}", state) for name in PAGES]
    rng, jobs, days = random.Random(0), 0, []
    print(f"{gpus} simulated GPUs at {interval_s:g} s")
    print_header("After", "Jobs so far", "Memory, MB", "Threads", "Open files")
    for tick, sample in enumerate(simulated_week(gpus, interval_s), 1):
        spool.add(sample)
        session.add(sample)
        if tick % max(DRAWN_EVERY_S // interval_s, 1) == 0:
            jobs += sum(entry.kind == "job-start" for entry in news.take())
            page, view.span_s = rng.choice(pages), rng.choice(SPANS_S)
            view.selected = Row(job=rng.choice([*session.jobs, None]))
            page.draw(160, 48)
        if tick % (DAY_S // interval_s) == 0:
            days.append(Held.now())
            days[-1].row(f"Day {len(days)}", f"{jobs:,}")
    return has_kept_level(days[0], days[-1], spare_descriptors=FILES)


def has_kept_level(first: Held, last: Held, spare_descriptors: int = 0) -> bool:
    growth = last.rss_bytes / first.rss_bytes - 1
    print(f"\nRSS grew by {growth:.1%}\n", flush=True)
    leaked = last.threads > first.threads or last.descriptors > first.descriptors + spare_descriptors
    return growth < GROWTH_AT_MOST and not leaked


def live_scenario() -> str:
    """Jobs with workers that really start and end, and a driver that is reloaded every few seconds."""
    lines = ["gpus = { h100-sxm = 8 }", "metrics = [{ util = 90, power_w = 500 }]"]
    for n in range(LIVE_JOBS):
        start_s = n * LIVE_S / LIVE_JOBS
        lines += ["[[process]]", f'command = "python job{n}.py"', f"gpu = {n % 8}", "memory_mib = 900", "workers = 1"]
        lines += [f"start = {start_s}", f"exit = {start_s + 5}"]
    for start_s in range(FIRST_RELOAD_S, LIVE_S - RELOAD_EVERY_S, RELOAD_EVERY_S):
        lines += ["[[fault]]", f"from = {start_s}", f"until = {start_s + 0.2}"]
        lines += ['error = "GPU_IS_LOST"', "reload = true"]
    return "\n".join(lines)


async def live() -> bool:
    poller.RESTART_EVERY_S = 0.3
    collector = await LiveCollector.start()
    began_s = (await collector.sample()).time_s
    passers: deque[subprocess.Popen[bytes]] = deque()
    held: list[Held] = []
    reloads, was_lost, jobs = 0, False, set()
    print("The live collector")
    print_header("Ticks", "Jobs so far", "Reloads", "Memory, MB", "Threads", "Open files", text_columns=0)
    for tick in count(1):
        passers.append(subprocess.Popen(["sleep", "0.05"]))
        if len(passers) > 5:
            passers.popleft().wait()
        await asyncio.sleep(LIVE_PAUSE_S)
        sample = await collector.sample(with_processes=True)
        is_lost = all(gpu.status == "lost" for gpu in sample.gpus)
        reloads, was_lost = reloads + (was_lost and not is_lost), is_lost
        jobs |= {process.job for process in sample.processes}
        if sample.time_s - began_s >= (len(held) + 1) * LIVE_S / 3:
            held.append(Held.now())
            held[-1].row(f"{tick:,}", len(jobs), reloads)
            if len(held) == 3:
                break
    return has_kept_level(held[0], held[-1])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpus", type=int, default=8)
    parser.add_argument("--interval", type=int, default=60, choices=(1, 2, 5, 10, 20, 30, 60))
    parser.add_argument("--only", choices=("week", "live"))
    args = parser.parse_args()
    if "NVML_RIG_STATE" in os.environ:
        return int(not asyncio.run(live()))
    is_level = args.only == "live" or week(args.gpus, args.interval)
    if args.only != "week":
        with tempfile.NamedTemporaryFile("w", suffix=".toml") as scenario:
            print(live_scenario(), file=scenario, flush=True)
            in_rig = [sys.executable, str(RIG), scenario.name, "--", sys.executable, "-m", "benchmarks.week"]
            is_level &= not subprocess.call(in_rig)
    return int(not is_level)


if __name__ == "__main__":
    sys.exit(main())
