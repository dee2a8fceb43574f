"""gputop pick: free GPUs, as CUDA_VISIBLE_DEVICES takes them."""

import argparse
import asyncio
import math
import os
import re
import sys
from collections import defaultdict
from contextlib import aclosing
from functools import partial
from typing import Any, NamedTuple

from gputop import units
from gputop.cli.progress import Progress
from gputop.cli.quantities import size_bytes
from gputop.cli.setup import print_json
from gputop.cli.values import number
from gputop.collectors.live import LiveCollector
from gputop.commands.pick.free import Slot, critical_xids, slots
from gputop.errors import GputopError
from gputop.render.palette import Appearance
from gputop.samples import Gpu, Sample
from gputop.scope import Scope
from gputop.visible_gpus import counts_as_nvml

SHARED_FLAGS = ()

SCHEMA = "gputop.pick/1"
POLL_S = 2
STAYS_FREE_S = 3.9  # once it has been busy: a script that runs one job after another leaves a gap between them


class Picked(NamedTuple):
    slots: list[Slot]  # empty unless there are enough
    names: list[str]
    passed_over: list[tuple[Slot, str]]
    shortfall: str | None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, how_many = parser.add_argument, number(int, 1, 256)
    add("how_many", metavar="N", type=how_many, nargs="?", help="this many, or none (default: all that are free)")
    add("-n", "--count", metavar="N", type=how_many, help="the same")
    add("--memory", metavar="SIZE", type=partial(size_bytes, least=0), help="each with this much free, such as 20G")
    add("--share", action="store_true", help="with --memory: a GPU that is in use will do")
    add("--wait", action="store_true", help="until there are enough")
    add("--timeout", metavar="S", type=number(float, 0), help="wait for this long at most")
    add("--uuid", action="store_true", help="print UUIDs even where indices are safe")
    parser.epilog = (
        "Exits with 1, and prints nothing, if too few are free:\n\n"
        "  gpus=$(gputop pick 2 --wait) && CUDA_VISIBLE_DEVICES=$gpus python train.py"
    )


def run(args: argparse.Namespace) -> int:
    if args.share and args.memory is None:
        raise GputopError("usage", "--share needs --memory SIZE: how much of a shared GPU the job takes.")
    args.count = args.count or args.how_many
    with Progress(Appearance.of_terminal(args.ascii, args.light)) as progress:
        picked = asyncio.run(_await(args, progress))
    if args.json:
        passed_over = [_entry(slot) | {"reason": reason} for slot, reason in picked.passed_over]
        chosen = {"cuda_visible_devices": ",".join(picked.names), "gpus": list(map(_entry, picked.slots))}
        print_json({"schema": SCHEMA, **chosen, "passed_over": passed_over, "problem": picked.shortfall})
    elif picked.shortfall:
        print(f"gputop: {picked.shortfall}{_reasons(picked)}", file=sys.stderr)
    else:
        print(",".join(picked.names))
    return int(bool(picked.shortfall))


async def _await(args: argparse.Namespace, progress: Progress) -> Picked:
    collector, scope = await LiveCollector.start(), Scope(args.only, only_visible=True)
    first = await collector.sample()
    busy_at_s: dict[str | None, float] = {}
    xids = critical_xids(first)
    picked = _pick(args, first, scope, busy_at_s, xids)
    if not picked.shortfall or not (args.wait if args.timeout is None else args.timeout):
        return picked
    if (present := len(scope.narrow(first).gpus)) < (args.count or 1):
        raise GputopError("no-such-gpu", f"There would be no end to the wait: {_among(present)}.")
    sample = first
    async with aclosing(collector.samples(args.interval or POLL_S, args.timeout or math.inf)) as samples:
        while picked.shortfall:
            progress.show(None, f"Waiting, {units.elapsed(sample.time_s - first.time_s)} so far. {picked.shortfall}")
            busy = (slot for slot in slots(sample, xids) if slot.obstacle(args.memory, args.share))
            busy_at_s |= {slot.uuid: sample.time_s for slot in busy}
            if (later := await anext(samples, None)) is None:
                break
            sample = later
            xids |= critical_xids(sample)
            picked = _pick(args, sample, scope, busy_at_s, xids)
    return picked


def _pick(
    args: argparse.Namespace,
    sample: Sample,
    scope: Scope,
    busy_at_s: dict[str | None, float],
    xids: dict[int | None, int | None],
) -> Picked:
    narrowed, free, passed_over = scope.narrow(sample), [], []
    for slot in filter(_is_visible, slots(narrowed, xids)):
        is_fresh = sample.time_s - busy_at_s.get(slot.uuid, -math.inf) < STAYS_FREE_S
        if reason := slot.obstacle(args.memory, args.share) or ("it was in use just now" if is_fresh else None):
            passed_over.append((slot, reason))
        else:
            free.append(slot)
    free = [slot for slot in free if not slot.instance] or free[:1]  # a process can use only one instance
    if len(free) < (args.count or 1):
        found = f"Only {len(free)} of the {args.count} GPUs that you need" if free else "No GPU"
        limited = f": {_among(len(narrowed.gpus))}" if len(narrowed.gpus) < len(sample.gpus) else ""
        return Picked([], [], passed_over, f"{found} {'are' if len(free) > 1 else 'is'} free{limited}.")
    chosen = sorted(free[: args.count], key=lambda slot: slot.gpu.device.index)
    is_plain = not xids and not any(map(_may_be_skipped_by_cuda, sample.gpus))
    by_index = is_plain and not args.uuid and counts_as_nvml(sample.gpus, os.environ.get("CUDA_DEVICE_ORDER"))
    names = [(None if by_index else slot.uuid) or str(slot.gpu.device.index) for slot in chosen]
    return Picked(chosen, names, passed_over, None)


def _may_be_skipped_by_cuda(gpu: Gpu) -> bool:
    """Return whether CUDA may leave this GPU out when it counts, which shifts the indices of those after it."""
    return gpu.status != "ok" or bool(gpu.health.mig_mode or gpu.health.recovery_action)


def _is_visible(slot: Slot) -> bool:
    """Of a GPU that is visible through one of its instances, only that one is."""
    named = re.findall(r"MIG-(?!GPU)[\w-]+", os.environ.get("CUDA_VISIBLE_DEVICES", ""))
    return not (slot.instance and named) or (slot.uuid or "").startswith(tuple(named))


def _among(gpus: int) -> str:
    limit = " within CUDA_VISIBLE_DEVICES" * ("CUDA_VISIBLE_DEVICES" in os.environ)
    return f"there {'is' if gpus == 1 else 'are'} {units.count(gpus, 'GPU')} to choose from{limit}"


def _reasons(picked: Picked) -> str:
    by_gpu = defaultdict(list)
    for slot, reason in sorted(picked.passed_over, key=lambda each: each[0].gpu.device.index):
        by_gpu[slot.gpu.device.index].append(f"{slot.instance.profile}: {reason}" if slot.instance else reason)
    return "".join(f"\n  GPU {index}: {'; '.join(reasons)}" for index, reasons in by_gpu.items())


def _entry(slot: Slot) -> dict[str, Any]:
    return {
        "index": slot.gpu.device.index,
        "uuid": slot.uuid,
        "name": slot.gpu.device.name,
        "mig_profile": slot.instance and slot.instance.profile,
        "memory_free_bytes": slot.free_bytes,
    }
