"""Run the tests of `gputop bench` on one device, and monitor the GPU meanwhile."""

import asyncio
import contextlib
import platform
import re
import socket
import time
from pathlib import Path

from gputop import units
from gputop.advisor.session.session import Session
from gputop.cli.context import CommandContext
from gputop.cli.progress import Progress
from gputop.collectors.live import LiveCollector
from gputop.commands.bench.load import summarize_load
from gputop.commands.bench.results import TESTS, BenchResult
from gputop.commands.bench.runner import BenchRunner
from gputop.commands.bench.target import Target, choose_target
from gputop.commands.bench.verdict import DeviceFacts
from gputop.errors import GputopError, SourceError
from gputop.privacy.redact import printable
from gputop.samples import Gpu, Origin, Sample

INTERVAL_S = 1  # whatever the config says: the rules need their readings within the run
RAMP_S = 1.5  # power is a mean over the last second, and the load has first to be set up
RECHECK_AFTER_S = 1.2  # utilization lingers for a second after a job


class Benchmark:
    """One run of the tests. `plan` has the seconds for each. Await `measure`, and then ask for the `result`."""

    def __init__(self, context: CommandContext, plan: dict[str, float]) -> None:
        self._context, self._began_s = context, time.time()
        self._session = Session(Origin(), context.config._replace(mute=()), context.catalog)
        self._target: Target | None = None  # stays None for the CPU
        self._is_shared = False
        self._under_load: list[Gpu] = []  # the GPU at each sample during the sustained test
        self.runner = BenchRunner(context.args.python, None, plan)
        self.cuda_error: SourceError | None = None
        self.was_stopped = True  # until `measure` reaches its end, which a signal prevents

    async def measure(self) -> None:
        """Run the tests on the device that the flags name."""
        if self._context.args.device == "cpu":
            await self._run_tests()
        else:
            await self._measure_gpu()
        self.was_stopped = False

    async def _run_tests(self) -> None:
        """Run the tests, with a progress line."""
        with Progress(self._context.appearance) as progress:
            await self.runner.run(lambda: self._show_progress(progress))

    def _show_progress(self, progress: Progress) -> None:
        """Show the current test, the time left, and the GPU's power and temperature."""
        total_s, done_s = sum(self.runner.plan.values()), self.runner.progress_s
        text = "Starting torch"
        if test := self.runner.current_test:
            text = f"{TESTS[test].label}, ~{units.duration(max(total_s - done_s, 1))} left"
        reading = self._session.tracks[0].last_reading if self._session.tracks else None
        if reading and reading.power_w and reading.temperature_c:
            text += f"  {units.watts(reading.power_w)}, {units.number(reading.temperature_c, ' °C')}"
        progress.show(done_s / total_s, text)

    async def _measure_gpu(self) -> None:
        """Choose the GPU and run the tests on it while monitoring it. A GPU that is already faulty gets no load."""
        args = self._context.args
        collector = await _start_collector()
        sample = await collector.sample()
        target = self._target = choose_target(sample, args.device, args.only[0] if args.only else None)
        if target.why_busy(sample) and not target.processes(sample):  # the load may be a job's that has just ended
            await asyncio.sleep(RECHECK_AFTER_S)
            sample = await collector.sample(with_processes=True)
        self._add_sample(target, sample)
        if target.gpu.status == "lost" or target.gpu.health.recovery_action:
            return
        _check_usable(target, sample, args.force)
        self._is_shared = bool(target.why_busy(sample))
        self.runner = BenchRunner(args.python, target.uuid, self.runner.plan)
        monitoring = asyncio.ensure_future(self._monitor(collector, target))
        try:
            await self._run_tests()
        except SourceError as error:  # not raised yet: the driver may know of a fault that explains it
            self.cuda_error = error
        finally:
            collector.stop()
            await monitoring

    async def _monitor(self, collector: LiveCollector, target: Target) -> None:
        async for sample in collector.samples(INTERVAL_S):
            self._add_sample(target, sample)

    def _add_sample(self, target: Target, sample: Sample) -> None:
        """Give the tested GPU's part of a sample to the advice rules, and note whether another job is using that GPU.

        Its readings during the sustained test are also kept, once the load has ramped up.
        """
        sample = sample.on_gpus(frozenset({target.gpu_index}))
        self._session.add(sample._replace(gpus=tuple(map(_without_pcie_traffic, sample.gpus))))
        self._is_shared |= target.has_several_processes(sample)
        if self.runner.current_test == "sustained" and time.monotonic() - self.runner.test_began_s >= RAMP_S:
            self._under_load += sample.gpus

    def result(self) -> tuple[BenchResult, DeviceFacts]:
        """Return the measurements, and what else was learnt about the device."""
        session, target, host = self._session, self._target, socket.gethostname()
        setup: dict[str, str | float | None] = {"host": host, "driver": session.host.driver, "cuda": session.host.cuda}
        setup |= {name: self.runner.torch_facts.get(name) for name in ("torch", "torch_cuda", "threads")}
        result = BenchResult(
            time_s=round(self._began_s, 3),
            utc_offset_s=time.localtime().tm_gmtoff,
            device_id=f"cpu-{host}",
            name=_cpu_name(),
            setup=setup,
            measurements=tuple(self.runner.measurements.values()),
        )
        if target is None:
            return result, DeviceFacts()
        track, load = session.tracks[0], summarize_load(self._under_load)
        link = str(load.link) if load and load.link else None
        result = result._replace(
            device_id=target.uuid or f"gpu-{target.gpu_index}",
            name=f"{track.label}, MIG {target.instance.profile or 'instance'}" if target.instance else track.label,
            setup=setup | {"power_limit_w": track.gpu.health.power_limit_w, "link": link},
            shared=self._is_shared,
        )
        return result, DeviceFacts(track.gpu, track.card, load, [finding.advice for finding in session.findings.all])


async def _start_collector() -> LiveCollector:
    """Start reading the GPUs. If that fails, the error suggests --device cpu in place of the monitor's demo."""
    try:
        return await LiveCollector.start()
    except SourceError as error:
        cause = str(error).partition(" `gputop --demo`")[0]
        raise SourceError(error.code, f"{cause} --device cpu measures the CPU.") from None


def _check_usable(target: Target, sample: Sample, force: bool) -> None:
    """Raise an error if the GPU has no UUID to give CUDA, or is in use by another job and `force` is not set."""
    index = target.gpu_index
    if target.uuid is None:
        raise SourceError("driver-hang", f"The driver does not say which card GPU {index} is. See `dmesg`.")
    if not force and (sign_of_use := target.why_busy(sample)):
        raise GputopError(
            "gpu-busy",
            f"GPU {index} is in use ({sign_of_use}). The tests would slow that job, and be slowed by it. "
            "Choose another with -o INDEX, or give --force.",
        )


def _without_pcie_traffic(gpu: Gpu) -> Gpu:
    """Return the GPU without its PCIe traffic readings, so that the advice rules report a degraded link.

    The rules excuse a slow link that carries little traffic, but a later job may need the link's full speed.
    """
    if gpu.reading is None:
        return gpu
    return gpu._replace(reading=gpu.reading._replace(pcie_rx_mibs=None, pcie_tx_mibs=None))


def _cpu_name() -> str:
    """Return the CPU's model name, or its architecture if /proc/cpuinfo has none."""
    with contextlib.suppress(OSError):
        if match := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text(errors="replace")):
            return printable(" ".join(match[1].split()))
    return f"{platform.machine()} CPU"
