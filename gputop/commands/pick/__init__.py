"""gputop pick: print free GPUs for CUDA_VISIBLE_DEVICES, or wait for them."""

import argparse
import asyncio
import math
import sys
from collections import defaultdict
from contextlib import aclosing
from functools import partial
from typing import Any

from gputop import units
from gputop.cli.context import print_json
from gputop.cli.flag_quantities import size_bytes
from gputop.cli.flag_values import number
from gputop.cli.progress import Progress
from gputop.collectors.live import LiveCollector
from gputop.commands.pick.picker import Choice, Picker, describe_candidates
from gputop.commands.pick.slots import Slot
from gputop.errors import CHECK_FAILED, GputopError, usage_error
from gputop.render.palette import Appearance

SHARED_FLAGS = ()
EXAMPLES = """\
  gputop pick                           print every free GPU, as in 0,2,3
  gputop pick 1 --memory 20G --share    print one that has 20 GiB free, even if it is in use
  gpus=$(gputop pick 2 --wait) && CUDA_VISIBLE_DEVICES=$gpus python train.py"""

SCHEMA = "gputop.pick/1"
POLL_INTERVAL_S = 2


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the flags that say how many GPUs are wanted, of what kind, and how long to wait."""
    add, gpu_count = parser.add_argument, number(int, 1, 256)
    add("how_many", metavar="N", type=gpu_count, nargs="?", help="pick exactly this many (default: all that are free)")
    add("-n", "--count", metavar="N", type=gpu_count, help="the same as N")
    add("--memory", metavar="SIZE", type=partial(size_bytes, least=0), help="free memory that each needs, such as 20G")
    add("--share", action="store_true", help="with --memory: accept a GPU that is in use")
    add("--wait", action="store_true", help="wait until enough are free")
    add("--timeout", metavar="S", type=number(float, 0), help="wait, but for this long at most")
    add("--uuid", action="store_true", help="print UUIDs even where indices are safe")
    parser.epilog = "If too few are free, it prints none and exits with 1."


def run(args: argparse.Namespace) -> int:
    """Print the chosen GPUs and return 0, or say why too few are free and return 1."""
    if args.share and args.memory is None:
        raise usage_error("--share needs --memory SIZE: how much of a shared GPU the job takes.")
    with Progress(Appearance.of_terminal(args.ascii, args.light)) as progress:
        choice = asyncio.run(_pick_or_wait(args, progress))
    if args.json:
        print_json(_choice_json(choice))
    elif choice.problem:
        print(f"gputop: {choice.problem}", *_rejection_lines(choice), sep="\n", file=sys.stderr)
    else:
        print(",".join(choice.cuda_names))
    return CHECK_FAILED if choice.problem else 0


async def _pick_or_wait(args: argparse.Namespace, progress: Progress) -> Choice:
    """Pick from a first sample. If too few are free and the flags allow a wait, try again with each later sample."""
    collector, picker = await LiveCollector.start(), Picker(args)
    sample = first = await collector.sample()
    choice = picker.pick(first)
    may_wait = args.wait if args.timeout is None else args.timeout > 0
    if not choice.problem or not may_wait:
        return choice
    candidate_count = len(picker.scope.narrow(first).gpus)
    if candidate_count < (picker.wanted_count or 1):
        raise GputopError("no-such-gpu", f"The wait would never end: {describe_candidates(candidate_count)}.")
    async with aclosing(collector.samples(args.interval or POLL_INTERVAL_S, args.timeout or math.inf)) as samples:
        while choice.problem:
            progress.show(None, f"Waiting, {units.elapsed(sample.time_s - first.time_s)} so far. {choice.problem}")
            picker.remember_busy_slots(sample)
            next_sample = await anext(samples, None)
            if next_sample is None:  # the timeout has passed
                break
            sample = next_sample
            choice = picker.pick(sample)
    return choice


def _rejection_lines(choice: Choice) -> list[str]:
    """Return a line for each GPU that was passed over, with the reason, or one for each of its MIG instances."""
    reasons_by_gpu = defaultdict(list)
    for slot, reason in choice.rejections:
        reasons_by_gpu[slot.gpu.device.index].append(f"{slot.instance.profile}: {reason}" if slot.instance else reason)
    return [f"  GPU {index}: {'; '.join(reasons)}" for index, reasons in sorted(reasons_by_gpu.items())]


def _choice_json(choice: Choice) -> dict[str, Any]:
    """Return the document that --json prints."""
    return {
        "schema": SCHEMA,
        "cuda_visible_devices": ",".join(choice.cuda_names),
        "gpus": [_slot_json(slot) for slot in choice.slots],
        "passed_over": [_slot_json(slot) | {"reason": reason} for slot, reason in choice.rejections],
        "problem": choice.problem,
    }


def _slot_json(slot: Slot) -> dict[str, Any]:
    """Return the JSON object for one GPU or MIG instance."""
    return {
        "index": slot.gpu.device.index,
        "uuid": slot.uuid,
        "name": slot.gpu.device.name,
        "mig_profile": slot.instance.profile if slot.instance else None,
        "memory_free_bytes": slot.free_bytes,
    }
