"""Refuse a question to `gputop whatif` that is contradictory, impossible, or beyond what was measured."""

import argparse

from gputop import units
from gputop.catalog import Card
from gputop.errors import GputopError, usage_error
from gputop.estimate.speed import Workload, supports
from gputop.estimate.speed.forecast import Setting
from gputop.estimate.speed.power import LOWEST_LIMIT_SHARE
from gputop.estimate.speed.speed import precision_is_modelled

SM_OVER_UTIL_PCT = 10  # SM activity and utilization are sampled apart, so the first can exceed the second by a little
HIGHEST_LIMIT_SHARE = 1.5  # of the TDP: an RTX 4090 can be raised from 450 to 600 W


def check_question(args: argparse.Namespace, workload: Workload, current: Setting, proposed: Setting) -> None:
    """Raise GputopError, with the flag to correct, if this change to this job cannot be forecast."""
    if args.to_batch and not current.batch:
        raise usage_error("--to-batch needs the present batch size. Give it with --batch.")
    if args.util is not None and (args.sm_active or 0) > args.util + SM_OVER_UTIL_PCT:
        raise usage_error("--sm-active cannot exceed --util: SMs are active only while a kernel runs.")
    if current.card and proposed.card:
        _check_memory(args.memory_mib, current.card)
        _check_slice(proposed, proposed.card)
        _check_power_limit(proposed.power_limit_w, proposed.card)
    elif any((args.to, args.to_gpus, args.to_slice, args.to_power_limit)):
        raise usage_error("The GPU that the job runs on is unknown. Name it with --gpu ID.")
    is_switch = proposed.precision != current.precision
    _check_precision(workload, current, "--precision", is_switch, allow_tf32_as_fp32=True)
    _check_precision(workload, proposed, "--to-precision", is_switch, allow_tf32_as_fp32=not is_switch)


def _check_memory(memory_mib: float | None, card: Card) -> None:
    """Raise GputopError if --memory-mib is more than the card has, as when it is the total of several GPUs."""
    if memory_mib and memory_mib * units.MIB > card.memory_gb * units.GIB:
        capacity = f"the {card.label} has {card.memory_gb:g} GB"
        raise usage_error(f"--memory-mib is the memory of one GPU, in MiB, and {capacity}.")


def _check_slice(proposed: Setting, card: Card) -> None:
    """Raise GputopError if the job cannot move to the MIG slice that it asks for."""
    if proposed.sevenths and not card.has_seven_slices:
        raise GputopError("unsupported", f"The {card.label} does not divide into seven MIG slices.")
    if proposed.sevenths and proposed.gpus > 1:
        raise GputopError("unsupported", "MIG slices cannot work together. Add --to-gpus 1.")


def _check_power_limit(limit_w: float | None, card: Card) -> None:
    """Raise GputopError if a power limit is higher than the card allows, or lower than any that was measured."""
    if not (limit_w and card.tdp_w):
        return
    if limit_w > HIGHEST_LIMIT_SHARE * card.tdp_w:
        raise usage_error(f"--to-power-limit is in watts, and the {card.label} has {card.tdp_w:g}.")
    lowest_w = LOWEST_LIMIT_SHARE * card.tdp_w
    if limit_w < lowest_w:
        raise GputopError("no-estimate", f"No run was measured below a third of the TDP, here {lowest_w:.0f} W.")


def _check_precision(
    workload: Workload, setting: Setting, flag: str, is_switch: bool, allow_tf32_as_fp32: bool
) -> None:
    """Raise GputopError if the GPU lacks the setting's precision, or if a switch to or from it cannot be predicted.

    `is_switch` says that the precision is to change, and `flag` is the flag that the message suggests. With
    `allow_tf32_as_fp32`, TF32 is accepted on a GPU that lacks it, where such a job simply runs in fp32.
    """
    card, precision = setting.card, setting.precision
    if not precision:
        return
    may_fall_back = precision == "tf32" and allow_tf32_as_fp32
    if card and not supports(card, precision) and not may_fall_back:
        raise GputopError("unsupported", f"The {card.label} has no {precision}. Try {flag} fp16.")
    if is_switch and not precision_is_modelled(workload, precision):
        hint = "Give --workload llm-decode or llm-prefill, if it is one."
        raise GputopError("no-estimate", f"Only an LLM that generates was measured in {precision}. {hint}")
