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
from gputop.cli.arguments import refuse_flags
from gputop.cli.context import CommandContext, print_json
from gputop.cli.flag_values import list_options, number
from gputop.cli.watching import scope_of, until_signalled
from gputop.collectors.files import demo_path, open_recording
from gputop.collectors.live import LiveCollector
from gputop.commands.serve.metrics import Metrics
from gputop.commands.serve.metrics_server import MetricsServer
from gputop.recording.recording import Recording
from gputop.samples import Process, Sample

SHARED_FLAGS = ("know",)
EXAMPLES = """\
  gputop serve                  serve http://127.0.0.1:9400/metrics
  gputop serve --listen :9400   let other machines scrape it
  gputop serve --demo           try it on a simulated machine"""

LOOPBACK, PORT = "127.0.0.1", 9400  # dcgm-exporter's port, so that a scrape config for it fits
MAX_PORT = 65535
LATE_S = 5  # a sample that is overdue by this long no longer stands for the present
_ADDRESS = re.compile(r"(?:(?P<host>\[[^\]]+\]|[^:]*):)?(?P<port>[0-9]{1,5})|(?P<bare>\[[^\]]+\]|[^:]+)")
_UNSUPPORTED_FLAGS = ("pid", "export", "since", "until", "at", "fail_on")


def _listen_address(text: str) -> tuple[str, int]:
    """Parse --listen: HOST:PORT, HOST, PORT (on loopback) or :PORT (on every interface, as with other exporters)."""
    match = _ADDRESS.fullmatch(text)
    port = int(match["port"] or PORT) if match else None
    if match is None or port is None or port > MAX_PORT:
        raise argparse.ArgumentTypeError(f"{text!r} is not HOST:PORT, such as 0.0.0.0:{PORT} or [::1]:{PORT}")
    host = match["bare"] or match["host"]
    if host is None:
        return LOOPBACK, port
    return host.strip("[]") or "0.0.0.0", port


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "`gputop --prometheus URL` reads back what Prometheus has scraped."
    add = parser.add_argument_group("serving").add_argument
    add(
        "--listen",
        metavar="HOST:PORT",
        type=_listen_address,
        default=(LOOPBACK, PORT),
        help=f"default: {LOOPBACK}:{PORT}",
    )
    add("--interval", metavar="S", type=number(float, 0.1, 3600), help="seconds between readings (default: 1)")
    add("--duration", metavar="S", type=number(float, 0), help="stop after this long")
    add("-o", "--only", metavar="INDEX,...", help="only these GPUs", **list_options(number(int, 0)))
    add("--demo", metavar="NAME", nargs="?", const="", help="serve a simulated session: node, starved, fp32 or leak")


def run(args: argparse.Namespace) -> int:
    """Serve the metrics until a signal arrives or --duration has passed."""
    refuse_flags(args, _UNSUPPORTED_FLAGS, "shows this machine as it is now")
    context = CommandContext.of(args)
    with MetricsServer(*args.listen) as server:
        asyncio.run(until_signalled(_serve(context, server)))
    return 0


async def _open_source(context: CommandContext, duration_s: float) -> tuple[Metrics, AsyncGenerator[Sample, None]]:
    """Return empty metrics and the samples to feed them with: this machine's, or a demo's."""
    if context.args.demo is not None:
        demo = open_recording(demo_path(context.args.demo))
        return Metrics(context.new_session(demo.origin)), _demo_samples(demo)
    collector = await LiveCollector.start()
    metrics = Metrics(context.new_session(), reports_xids=lambda index: collector.gpus.readers[index].reports_xids)
    return metrics, _live_samples(collector, context.config.interval, duration_s)


async def _serve(context: CommandContext, server: MetricsServer) -> None:
    """Feed samples into the metrics while the server's threads answer scrapes, until --duration has passed.

    A scrape waits at most for one sample to be added, and never for the driver.
    """
    args, scope, lock = context.args, scope_of(context), threading.Lock()
    duration_s = math.inf if args.duration is None else args.duration
    metrics, source = await _open_source(context, duration_s)

    def page() -> bytes:
        with lock:
            is_current = time.monotonic() < sampled_s + context.config.interval + LATE_S
            return metrics.as_text(is_current)

    async with contextlib.aclosing(source) as samples:
        metrics.add(scope.narrow(await anext(samples)))
        began_s = sampled_s = time.monotonic()
        server.start(page)
        try:
            _announce(context, server, metrics)
            async for sample in samples:
                with lock:
                    metrics.add(scope.narrow(sample))
                    sampled_s = time.monotonic()
                if sampled_s - began_s >= duration_s:
                    return
        finally:
            server.shutdown()


def _announce(context: CommandContext, server: MetricsServer, metrics: Metrics) -> None:
    """Print where the metrics are served, with a warning if other machines can reach them."""
    simulated, gpu_count = metrics.session.origin.simulated, len(metrics.session.tracks)
    if context.args.json:
        print_json({"url": server.url, "gpus": gpu_count, "simulated": simulated}, one_line=True)
    else:
        gpus = units.count(gpu_count, "simulated GPU" if simulated else "GPU")
        print(f"gputop: Serving {gpus} at {server.url}", file=sys.stderr)
    if not server.is_loopback:
        risk = "anyone who reaches the port can read the figures, user names and pids, with no password"
        print(f"gputop: This is open to other machines: {risk}.", file=sys.stderr)


async def _live_samples(collector: LiveCollector, interval_s: float, duration_s: float) -> AsyncGenerator[Sample, None]:
    """Yield a sample of this machine at once, and then one every `interval_s` for `duration_s`."""
    yield await collector.sample()
    async with contextlib.aclosing(collector.samples(interval_s, duration_s)) as samples:
        async for sample in samples:
            yield sample


async def _demo_samples(demo: Recording) -> AsyncGenerator[Sample, None]:
    """Yield a demo's samples in real time, dated as if they were taken now, and start again when it ends."""
    while True:
        shift_s = None
        for sample in demo.samples():
            if shift_s is None:
                shift_s = round(time.time() + 1 - sample.time_s)  # the first sample is due in about a second
            await asyncio.sleep(sample.time_s + shift_s - time.time())
            processes = tuple(_shifted(process, shift_s) for process in sample.processes)
            yield sample._replace(time_s=sample.time_s + shift_s, processes=processes)


def _shifted(process: Process, shift_s: int) -> Process:
    """Return a demo's process as if it had started `shift_s` later, with a new job id each time the demo repeats."""
    started_s = None if process.started_s is None else process.started_s + shift_s
    return process._replace(job=f"{process.job}+{shift_s}", started_s=started_s)
