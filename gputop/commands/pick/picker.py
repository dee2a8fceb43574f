"""Choose free GPUs from a sample, and name them as CUDA_VISIBLE_DEVICES needs."""

import argparse
import math
import os
import re
from typing import NamedTuple

from gputop import units
from gputop.commands.pick.slots import Slot, critical_xids, ranked_slots
from gputop.samples import Gpu, Sample
from gputop.scope import Scope
from gputop.visible_gpus import cuda_indices_match_driver

# A slot that was busy must then stay free this long, because a script that runs one job after another leaves gaps.
MIN_FREE_S = 3.9


class Rejection(NamedTuple):
    """A GPU or MIG instance that was not free, and why."""

    slot: Slot
    reason: str


class Choice(NamedTuple):
    """The outcome of one attempt to pick GPUs."""

    slots: list[Slot]  # empty unless there are enough
    cuda_names: list[str]  # an index or a UUID for each of them
    rejections: list[Rejection]
    problem: str | None  # a sentence, if too few are free


class Picker:
    """Picks free GPUs from each sample in turn. It remembers critical Xid errors, and when each GPU was last busy."""

    def __init__(self, args: argparse.Namespace) -> None:
        self._args = args
        self.wanted_count: int | None = args.count or args.how_many  # None for all that are free
        self.scope = Scope(args.only, only_visible=True)
        self._xids: dict[int | None, int | None] = {}
        self._last_busy_s: dict[str | None, float] = {}  # by UUID

    def pick(self, sample: Sample) -> Choice:
        """Return the best free GPUs in this sample, or failing those one MIG instance, or why there are too few."""
        self._xids |= critical_xids(sample)
        candidates = self.scope.narrow(sample)
        free, rejections = [], []
        for slot in filter(_is_visible_to_cuda, ranked_slots(candidates, self._xids)):
            if reason := self._why_rejected(slot, sample.time_s):
                rejections.append(Rejection(slot, reason))
            else:
                free.append(slot)
        whole_gpus = [slot for slot in free if not slot.instance]
        usable = whole_gpus or free[:1]  # a process can use only one MIG instance
        if len(usable) < (self.wanted_count or 1):
            return Choice([], [], rejections, self._describe_shortage(len(usable), candidates, sample))
        chosen = sorted(usable[: self.wanted_count], key=lambda slot: slot.gpu.device.index)
        return Choice(chosen, self._cuda_names(chosen, sample), rejections, None)

    def remember_busy_slots(self, sample: Sample) -> None:
        """Record which GPUs and MIG instances are busy, so that a short gap between jobs is not seen as free."""
        for slot in ranked_slots(sample, self._xids):
            if slot.why_unavailable(self._args.memory, self._args.share):
                self._last_busy_s[slot.uuid] = sample.time_s

    def _why_rejected(self, slot: Slot, now_s: float) -> str | None:
        """Return why this GPU or MIG instance cannot be picked now, or None if it can."""
        if reason := slot.why_unavailable(self._args.memory, self._args.share):
            return reason
        if now_s - self._last_busy_s.get(slot.uuid, -math.inf) < MIN_FREE_S:
            return "it was in use just now"
        return None

    def _describe_shortage(self, free_count: int, candidates: Sample, sample: Sample) -> str:
        """Return a sentence on how few GPUs are free. It says so if `candidates` has only some of the host's GPUs."""
        if free_count == 0:
            sentence = "No GPU is free"
        else:
            verb = "is" if free_count == 1 else "are"
            sentence = f"Only {free_count} of the {self.wanted_count} GPUs that you need {verb} free"
        if len(candidates.gpus) < len(sample.gpus):
            sentence += f": {describe_candidates(len(candidates.gpus))}"
        return f"{sentence}."

    def _cuda_names(self, slots: list[Slot], sample: Sample) -> list[str]:
        """Return the names by which CUDA_VISIBLE_DEVICES should list these GPUs or MIG instances.

        They are indices if CUDA is sure to number GPUs as the driver does, and otherwise, or with --uuid, UUIDs. CUDA
        may skip a faulty GPU, which shifts the indices after it.
        """
        may_skip_a_gpu = bool(self._xids) or any(map(_may_be_skipped_by_cuda, sample.gpus))
        same_order = cuda_indices_match_driver(sample.gpus, os.environ.get("CUDA_DEVICE_ORDER"))
        if self._args.uuid or may_skip_a_gpu or not same_order:
            return [slot.uuid or str(slot.gpu.device.index) for slot in slots]
        return [str(slot.gpu.device.index) for slot in slots]


def describe_candidates(gpu_count: int) -> str:
    """Return a clause such as "there are 2 GPUs to choose from"."""
    clause = f"there {'is' if gpu_count == 1 else 'are'} {units.count(gpu_count, 'GPU')} to choose from"
    return f"{clause} within CUDA_VISIBLE_DEVICES" if "CUDA_VISIBLE_DEVICES" in os.environ else clause


def _may_be_skipped_by_cuda(gpu: Gpu) -> bool:
    """Return whether CUDA may leave this GPU out when it counts, which shifts the indices of those after it."""
    return gpu.status != "ok" or bool(gpu.health.mig_mode or gpu.health.recovery_action)


def _is_visible_to_cuda(slot: Slot) -> bool:
    """Return False for a MIG instance if CUDA_VISIBLE_DEVICES names instances, and not this one."""
    uuid_prefixes = re.findall(r"MIG-(?!GPU)[\w-]+", os.environ.get("CUDA_VISIBLE_DEVICES", ""))
    if not slot.instance or not uuid_prefixes:
        return True
    return (slot.uuid or "").startswith(tuple(uuid_prefixes))
