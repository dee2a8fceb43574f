"""gputop bench: is this card as fast as it should be?"""

import argparse
import asyncio
import contextlib
import platform
import re
import signal
import socket
import sys
import time
from pathlib import Path

from gputop import units
from gputop.advisor.session.session import Session
from gputop.cli.progress import Progress
from gputop.cli.setup import CommandContext, print_json
from gputop.cli.sources import until_signalled
from gputop.cli.values import listed, number
from gputop.collectors.live import LiveCollector
from gputop.commands.bench import runs
from gputop.commands.bench.card import Target, choose
from gputop.commands.bench.change import compare
from gputop.commands.bench.child import Measuring
from gputop.commands.bench.json_result import Result, bench_json, history_json
from gputop.commands.bench.load import load_of
from gputop.commands.bench.results import TESTS, WHOLE_WEIGHT, BenchResult, share_out
from gputop.commands.bench.text import bench_text, history_text
from gputop.commands.bench.verdict import Subject, judge
from gputop.errors import GputopError, SourceError, refuse
from gputop.privacy.redact import printable
from gputop.render.terminal import print_lines, text_width
from gputop.samples import Gpu, Origin, Sample

SHARED_FLAGS = ()

DURATION_S, QUICK_S = 60, 20
INTERVAL_S = 1  # whatever the config says: the rules need their readings within the run
RAMP_S = 1.5  # power is a mean over the last second, and the load has first to be set up
SECOND_LOOK_S = 1.2  # utilization lingers for a second after a job
_GROUPS = list(dict.fromkeys(test.partition("-")[0] for test in TESTS))


def _device(text: str) -> str:
    if not re.fullmatch(r"cpu|cuda(:[0-9]{1,4})?|(GPU|MIG)-[\w/-]+", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not cpu, cuda:N or a UUID; -o takes nvidia-smi's index")
    return text


def _test(text: str) -> str:
    if text not in (*TESTS, *_GROUPS):
        raise argparse.ArgumentTypeError(f"{text!r} is none of {', '.join(dict.fromkeys([*_GROUPS, *TESTS]))}")
    return text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("what to measure").add_argument
    add("--device", type=_device, default="cuda", help="cuda:N, a GPU's or MIG instance's UUID, or cpu (default: cuda)")
    add("-o", "--only", metavar="INDEX", help="the GPU, by nvidia-smi's index", **listed(number(int, 0)))
    add(
        "--duration", metavar="S", type=number(float, 0.1, 86400), help=f"seconds for the tests (default: {DURATION_S})"
    )
    add("--quick", action="store_true", help=f"{QUICK_S} s: too short to show poor cooling")
    add("--tests", metavar="NAME,...", help=f"only these: {', '.join(_GROUPS)}; or as matmul-bf16", **listed(_test))
    add("--force", action="store_true", help="run even on a GPU that is in use")
    add("--python", metavar="PATH", default=sys.executable, help="whose torch to measure with (default: gputop's own)")
    add = parser.add_argument_group("saved runs").add_argument
    add("--no-save", action="store_true", help="do not keep this run for later ones to be compared with")
    add("--history", action="store_true", help="list the saved runs, and measure nothing")


def run(args: argparse.Namespace) -> int:
    _check(args)
    setup = CommandContext.of(args)
    if args.history:
        return _history(setup)
    tests = [test for test in TESTS if not args.tests or {test, test.partition("-")[0]} & set(args.tests)]
    usual_s = (QUICK_S if args.quick else DURATION_S) * sum(TESTS[test].weight for test in tests) / WHOLE_WEIGHT
    bench = Bench(setup, share_out(tests, args.duration or usual_s))
    asyncio.run(until_signalled(bench.measure()))
    if bench.stopped and not bench.measuring.done:
        return 128 + signal.SIGINT
    result = _kept(setup, bench)
    if args.json:
        print_json(bench_json(result))
    else:
        print_lines(bench_text(result, text_width()), setup.look)
    return 128 + signal.SIGINT if bench.stopped else result.judgement.exit_status


def _check(args: argparse.Namespace) -> None:
    conflicts = {
        "bench measures one GPU at a time. Give -o one index.": len(set(args.only)) > 1,
        "Name the device with -o or with --device, not both.": args.only and args.device != "cuda",
        "Give --quick or --duration, not both.": args.quick and args.duration,
        "bench measures real hardware, and has no --demo.": args.demo is not None,
        "bench records no snapshot. --json prints all that it found.": args.export,
    }
    refuse(conflicts)


def _history(setup: CommandContext) -> int:
    saved, notes = runs.load()
    if setup.args.json:
        print_json(history_json(saved, notes))
    else:
        print_lines(history_text(saved, notes, runs.runs_folder(), text_width()), setup.look)
    return 0


def _kept(setup: CommandContext, bench: "Bench") -> Result:
    """Judged, compared and saved."""
    run, subject = bench.outcome()
    judgement = judge(run, subject, bench.stopped)
    if not run.measured and judgement.verdict != "faulty":
        causes = dict.fromkeys(f"{each.label}: {each.detail}" for each in run.measurements)
        raise bench.refusal or GputopError("nothing-measured", f"Nothing was measured. {'. '.join(list(causes)[:2])}.")
    saved, notes = runs.load(run.key)
    result = Result(run, subject, judgement, compare(run, [each.run for each in saved]), notes)
    if setup.args.no_save or bench.stopped:
        return result
    kept = result._replace(path=runs.new_path(run))
    trouble = kept.path and runs.save(kept.path, bench_json(kept))
    return result._replace(notes=[*notes, trouble]) if trouble else kept


class Bench:
    """The tests, and the watch on the card meanwhile."""

    def __init__(self, setup: CommandContext, plan: dict[str, float]) -> None:
        self._setup, self._began_s = setup, time.time()
        self._session = Session(Origin(), setup.config._replace(mute=()), setup.catalog)
        self._target: Target | None = None
        self._shared = False
        self._under_load: list[Gpu] = []
        self.measuring = Measuring(setup.args.python, None, plan)
        self.refusal: SourceError | None = None
        self.stopped = True

    async def measure(self) -> None:
        if self._setup.args.device == "cpu":
            await self._run_tests()
        else:
            await self._on_gpu()
        self.stopped = False

    async def _run_tests(self) -> None:
        measuring = self.measuring

        def show() -> None:
            test, plan = measuring.test, measuring.plan
            in_test_s = min(time.monotonic() - measuring.test_began, plan[test]) if test else 0
            done_s = sum(plan[each] for each in measuring.done) + in_test_s
            words = TESTS[test].label if test else "Starting torch"
            left = f", ~{units.duration(max(sum(plan.values()) - done_s, 1))} left" * bool(test)
            progress.show(done_s / sum(plan.values()), words + left + self._vitals())

        with Progress(self._setup.look) as progress:
            await measuring.run(show)

    def _vitals(self) -> str:
        reading = self._session.tracks[0].last_reading if self._session.tracks else None
        if not (reading and reading.power_w and reading.temperature_c):
            return ""
        return f"  {units.watts(reading.power_w)}, {units.number(reading.temperature_c, ' °C')}"

    async def _on_gpu(self) -> None:
        args = self._setup.args
        try:
            collector = await LiveCollector.start()
        except SourceError as error:
            cause = str(error).partition(" `gputop --demo`")[0]
            raise SourceError(error.code, f"{cause} --device cpu measures the CPU.") from None
        sample = await collector.sample()
        target = self._target = choose(sample, args.device, next(iter(args.only), None))
        if target.other_use(sample) and not target.jobs(sample):
            await asyncio.sleep(SECOND_LOOK_S)
            sample = await collector.sample(with_processes=True)
        self._fold(target, sample)
        if target.gpu.status == "lost" or target.gpu.health.recovery_action:  # it is faulty, and must get no load
            return
        if target.uuid is None:
            raise SourceError("driver-hang", f"The driver does not say which card GPU {target.index} is. See `dmesg`.")
        if (use := target.other_use(sample)) and not args.force:
            raise GputopError(
                "gpu-busy",
                f"GPU {target.index} is in use ({use}). The tests would slow that job, and be slowed by it. "
                "Choose another with -o INDEX, or give --force.",
            )
        self._shared = bool(use)
        self.measuring = Measuring(args.python, target.uuid, self.measuring.plan)
        watching = asyncio.ensure_future(self._watch(collector, target))
        try:
            await self._run_tests()
        except SourceError as error:  # a card that cannot start CUDA may have told the driver why
            self.refusal = error
        finally:
            collector.stop()
            await watching

    async def _watch(self, collector: LiveCollector, target: Target) -> None:
        async for sample in collector.samples(INTERVAL_S):
            self._fold(target, sample)

    def _fold(self, target: Target, sample: Sample) -> None:
        sample, measuring = sample.on_gpus(frozenset({target.index})), self.measuring
        self._session.add(sample._replace(gpus=tuple(map(_without_pcie_traffic, sample.gpus))))
        self._shared |= target.is_shared(sample)
        if measuring.test == "sustained" and time.monotonic() - measuring.test_began >= RAMP_S:
            self._under_load += sample.gpus

    def outcome(self) -> tuple[BenchResult, Subject]:
        session, target, facts = self._session, self._target, self.measuring.facts
        setup = {"host": socket.gethostname(), "driver": session.host.driver, "cuda": session.host.cuda}
        setup |= {name: facts.get(name) for name in ("torch", "torch_cuda", "threads")}
        measurements = tuple(self.measuring.done.values())
        run = BenchResult(
            round(self._began_s, 3), time.localtime().tm_gmtoff, f"cpu-{setup['host']}", _cpu(), setup, measurements
        )
        if target is None:
            return run, Subject()
        track, load = session.tracks[0], load_of(self._under_load)
        more = {"power_limit_w": track.gpu.health.power_limit_w, "link": str(load.link) if load and load.link else None}
        name = track.label + (f", MIG {target.instance.profile or 'instance'}" if target.instance else "")
        run = run._replace(
            key=target.uuid or f"gpu-{target.index}", name=name, setup={**setup, **more}, shared=self._shared
        )
        return run, Subject(track.gpu, track.card, load, [finding.advice for finding in session.findings.all])


def _without_pcie_traffic(gpu: Gpu) -> Gpu:
    """Hide the tests' own traffic from the rules, which excuse a slow link that is idle. A later job may need it."""
    return gpu._replace(reading=gpu.reading and gpu.reading._replace(pcie_rx_mibs=None, pcie_tx_mibs=None))


def _cpu() -> str:
    with contextlib.suppress(OSError):
        if found := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text(errors="replace")):
            return printable(" ".join(found[1].split()))
    return f"{platform.machine()} CPU"
