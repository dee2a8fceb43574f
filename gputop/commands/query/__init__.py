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
CPU_LOOK_S = 0.1  # between the two readings that a process's CPU share needs

Printer = Callable[[Sample, Sequence[Gpu]], None]


def run(args: argparse.Namespace) -> int:
    if unknown := [word for word in args.format if word not in FORMATS]:
        raise GputopError("usage", f"--format takes {', '.join(FORMATS)}, and not {unknown[0]!r}.")
    asyncio.run(_follow(args, _print_gpustat if args.gpustat_json else _csv_printer(args)))
    return 0


def _print_gpustat(sample: Sample, gpus: Sequence[Gpu]) -> None:
    print(json.dumps(gpustat_report(sample, gpus), indent=4), flush=True)


def _csv_printer(args: argparse.Namespace) -> Printer:
    query = Query(args.query_gpu or args.query_compute_apps, not args.query_gpu, "nounits" not in args.format)
    header = [query.header] * ("noheader" not in args.format)

    def print_rows(sample: Sample, gpus: Sequence[Gpu]) -> None:
        print("".join(f"{line}\n" for line in (*header, *query.rows(sample, gpus))), end="", flush=True)
        header.clear()

    return print_rows


async def _follow(args: argparse.Namespace, show: Printer) -> None:
    collector = await LiveCollector.start()
    sample = await collector.sample()
    if args.gpustat_json and sample.processes:
        await asyncio.sleep(CPU_LOOK_S)
        sample = await collector.sample(with_processes=True)
    scope = Scope([*args.only, *(_index_of(name, sample) for name in args.id)], args.only_visible)
    show(sample, scope.narrow(sample).gpus)
    if args.loop:
        async with aclosing(collector.samples(args.loop, math.inf if args.duration is None else args.duration)) as rest:
            async for sample in rest:
                show(sample, scope.narrow(sample).gpus)


def _index_of(name: str, sample: Sample) -> int:
    for device in (gpu.device for gpu in sample.gpus):
        if name.lower() in (str(device.index), (device.uuid or "-").lower(), (device.bus_id or "-").lower()):
            return device.index
    raise GputopError("no-such-gpu", f"No GPU has the index, UUID or bus id {name!r}.")
