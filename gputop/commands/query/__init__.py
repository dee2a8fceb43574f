"""--query-gpu, --query-compute-apps and --gpustat-json: for scripts that were written for other tools."""

import argparse
import asyncio
import json
import math
from collections.abc import Callable, Sequence
from contextlib import aclosing

from gputop.collectors.live import LiveCollector
from gputop.commands.query.gpustat import gpustat_report
from gputop.commands.query.smi_csv import Query
from gputop.errors import GputopError
from gputop.samples import Gpu, Sample
from gputop.scope import Scope

FORMATS = ("csv", "noheader", "nounits")
CPU_INTERVAL_S = 0.1  # between the two readings that a process's CPU share needs

Printer = Callable[[Sample, Sequence[Gpu]], None]


def run(args: argparse.Namespace) -> int:
    """Print this machine's GPUs or processes in the format of nvidia-smi or gpustat."""
    if unknown := [word for word in args.format if word not in FORMATS]:
        raise GputopError("usage", f"--format takes {', '.join(FORMATS)}, and not {unknown[0]!r}.")
    asyncio.run(_print_samples(args, _print_gpustat if args.gpustat_json else _csv_printer(args)))
    return 0


def _print_gpustat(sample: Sample, gpus: Sequence[Gpu]) -> None:
    print(json.dumps(gpustat_report(sample, gpus), indent=4), flush=True)


def _csv_printer(args: argparse.Namespace) -> Printer:
    """Return a function that prints a sample as nvidia-smi's CSV. The header, if wanted, comes only once."""
    names = args.query_gpu or args.query_compute_apps
    query = Query(names, of_apps=not args.query_gpu, with_units="nounits" not in args.format)
    header_is_due = "noheader" not in args.format

    def print_rows(sample: Sample, gpus: Sequence[Gpu]) -> None:
        nonlocal header_is_due
        lines = [query.header] if header_is_due else []
        lines += query.rows(sample, gpus)
        print("".join(f"{line}\n" for line in lines), end="", flush=True)
        header_is_due = False

    return print_rows


async def _print_samples(args: argparse.Namespace, show: Printer) -> None:
    """Take a sample and `show` it with the chosen GPUs. With --loop, keep doing so until --duration has passed."""
    collector = await LiveCollector.start()
    sample = await collector.sample()
    if args.gpustat_json and sample.processes:
        await asyncio.sleep(CPU_INTERVAL_S)
        sample = await collector.sample(with_processes=True)
    scope = Scope([*args.only, *(_index_of(name, sample) for name in args.id)], args.only_visible)
    show(sample, scope.narrow(sample).gpus)
    if args.loop:
        duration_s = math.inf if args.duration is None else args.duration
        async with aclosing(collector.samples(args.loop, duration_s)) as later_samples:
            async for sample in later_samples:
                show(sample, scope.narrow(sample).gpus)


def _index_of(name: str, sample: Sample) -> int:
    """Return the index of the GPU that --id names by its index, UUID or PCI bus id."""
    for device in (gpu.device for gpu in sample.gpus):
        identifiers = filter(None, (str(device.index), device.uuid, device.bus_id))
        if name.lower() in map(str.lower, identifiers):
            return device.index
    raise GputopError("no-such-gpu", f"No GPU has the index, UUID or bus id {name!r}.")
