"""gputop serve: this machine's readings, phases, advice and cost, for Prometheus to scrape."""

import argparse
import asyncio
import contextlib
import math
import re
import sys
import threading
import time
from collections.abc import AsyncGenerator

from gputop import units
from gputop.cli import garbage
from gputop.cli.arguments import refuse_flags
from gputop.cli.setup import CommandContext, print_json
from gputop.cli.sources import scope_of, until_signalled
from gputop.cli.values import listed, number
from gputop.collectors.files import demo_path, open_recording
from gputop.collectors.live import LiveCollector
from gputop.commands.serve.metrics import Metrics
from gputop.commands.serve.metrics_server import MetricsServer
from gputop.recording.recording import Recording
from gputop.samples import Sample

SHARED_FLAGS = ("know",)

LOOPBACK, PORT = "127.0.0.1", 9400  # dcgm-exporter's port, so that a scrape config for it fits
LATE_S = 5  # a sample that is overdue by this long no longer stands for the present
_ADDRESS = re.compile(r"(?:(?P<host>\[[^\]]+\]|[^:]*):)?(?P<port>[0-9]{1,5})|(?P<bare>\[[^\]]+\]|[^:]+)")
_OF_OTHER_COMMANDS = ("pid", "export", "since", "until", "at", "fail_on")


def _address(text: str) -> tuple[str, int]:
    """A bare port stays on loopback. :PORT is every interface, as with other exporters."""
    if not (found := _ADDRESS.fullmatch(text)) or (port := int(found["port"] or PORT)) > 65535:
        raise argparse.ArgumentTypeError(f"{text!r} is not HOST:PORT, such as 0.0.0.0:{PORT} or [::1]:{PORT}")
    host = found["bare"] or found["host"]
    return LOOPBACK if host is None else host.strip("[]") or "0.0.0.0", port


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "`gputop --prometheus URL` reads back what Prometheus has scraped."
    add = parser.add_argument_group("serving").add_argument
    add("--listen", metavar="HOST:PORT", type=_address, default=(LOOPBACK, PORT), help=f"default: {LOOPBACK}:{PORT}")
    add("--interval", metavar="S", type=number(float, 0.1, 3600), help="seconds between readings (default: 1)")
    add("--duration", metavar="S", type=number(float, 0), help="stop after this long")
    add("-o", "--only", metavar="INDEX,...", help="only these GPUs", **listed(number(int, 0)))
    add("--demo", metavar="NAME", nargs="?", const="", help="serve a simulated session: node, starved, fp32 or leak")


def run(args: argparse.Namespace) -> int:
    refuse_flags(args, _OF_OTHER_COMMANDS, "shows this machine as it is now")
    setup = CommandContext.of(args)
    with MetricsServer(*args.listen) as server:
        asyncio.run(until_signalled(_serve(setup, server)))
    return 0


async def _serve(setup: CommandContext, server: MetricsServer) -> None:
    """A scrape waits for no more than the folding of one sample, and never for the driver."""
    args, scope, lock = setup.args, scope_of(setup), threading.Lock()
    duration_s = math.inf if args.duration is None else args.duration
    if args.demo is None:
        collector = await LiveCollector.start()
        metrics = Metrics(setup.session(), lambda index: collector.gpus.readers[index].hears_xids)
        source = _live(collector, setup.config.interval, duration_s)
    else:
        demo = open_recording(demo_path(args.demo))
        metrics, source = Metrics(setup.session(demo.origin)), _played(demo)

    def page() -> bytes:
        with lock:
            return metrics.as_text(time.monotonic() < sampled + setup.config.interval + LATE_S)

    async with contextlib.aclosing(source) as samples:
        metrics.add(scope.narrow(await anext(samples)))
        began = sampled = time.monotonic()
        server.start(page)
        try:
            _announce(setup, server, metrics)
            garbage.for_the_long_run()
            async for sample in samples:
                with lock:
                    metrics.add(scope.narrow(sample))
                    sampled = time.monotonic()
                if sampled - began >= duration_s:
                    return
        finally:
            server.shutdown()


def _announce(setup: CommandContext, server: MetricsServer, metrics: Metrics) -> None:
    simulated, gpus = metrics.session.origin.simulated, len(metrics.session.tracks)
    if setup.args.json:
        print_json({"url": server.url, "gpus": gpus, "simulated": simulated}, one_line=True)
    else:
        print(f"gputop: Serving {units.count(gpus, 'simulated ' * simulated + 'GPU')} at {server.url}", file=sys.stderr)
    if not server.is_loopback:
        risk = "anyone who reaches the port can read the figures, user names and pids, with no password"
        print(f"gputop: This is open to other machines: {risk}.", file=sys.stderr)


async def _live(collector: LiveCollector, interval_s: float, duration_s: float) -> AsyncGenerator[Sample, None]:
    yield await collector.sample()
    async with contextlib.aclosing(collector.samples(interval_s, duration_s)) as samples:
        async for sample in samples:
            yield sample


async def _played(demo: Recording) -> AsyncGenerator[Sample, None]:
    """As if it were now, over and over. Each round has jobs of its own."""
    while True:
        later_s = None
        for sample in demo.samples():
            later_s = later_s or round(time.time() + 1 - sample.time_s)
            await asyncio.sleep(sample.time_s + later_s - time.time())
            processes = tuple(
                each._replace(job=f"{each.job}+{later_s}", started_s=each.started_s and each.started_s + later_s)
                for each in sample.processes
            )
            yield sample._replace(time_s=sample.time_s + later_s, processes=processes)
