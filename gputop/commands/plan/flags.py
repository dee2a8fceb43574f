"""Declare the flags of `gputop plan`, and read the job and the fixed settings from them."""

import argparse
import re
from pathlib import Path

from gputop.cli.flag_quantities import length_s
from gputop.cli.flag_values import list_options, number
from gputop.cli.training_job import open_choices
from gputop.cli.training_job.flags import (
    AddArgument,
    add_job_arguments,
    add_model_argument,
    add_training_arguments,
    choice_options,
    count_options,
)
from gputop.commands.plan.layout import LINKS
from gputop.commands.plan.search_space import PIPELINE_SHARDINGS, FixedSettings
from gputop.errors import usage_error
from gputop.estimate.memory.job import TrainingJob
from gputop.estimate.memory.recipe import SHARDINGS, Recipe
from gputop.estimate.models.model import Model

DEFAULT_MAX_GPUS = 64
LARGEST_AMOUNT = 1e18
_GPU_COUNT, _SAMPLE_COUNT = count_options(most=2**14), count_options(most=10**7)
_SUFFIX_FACTORS = {"": 1, "k": 1e3, "m": 1e6, "b": 1e9, "g": 1e9, "t": 1e12}
_AMOUNT = re.compile(r"(?P<number>\d{1,3}(?:,\d{3})+|[\d_]*\.?\d+(?:e\+?\d\d?)?) ?(?P<suffix>[kmbgt]?)")
EXAMPLES = """\
  gputop plan 7b --tokens 2B --deadline 3d --budget 2000   what should I rent to finish in time?
  gputop plan 8b --mode lora --samples 50k --gpu l40s      how long will this fine-tune take?
  gputop plan 13b --tokens 10B --inventory nodes.yaml      how do I best use my own machines?
"""
_EPILOG = """MODEL is a Hugging Face id or folder, a config.json, a safetensors file or a size such as 7b.

An inventory lists machines:

  nodes:
    - gpu: a100-sxm4-80gb
      gpus: 8                # in each machine
      count: 2               # such machines
      price: 1.80            # dollars an hour for one GPU; or node_price, for a machine that is paid whole
      network_gbits: 200     # of each machine
"""


def _parse_amount(text: str) -> float:
    """Parse a number of at least 1, such as 50,000, 3e9, 300M or 2B."""
    match = _AMOUNT.fullmatch(text.strip().lower())
    value = float(re.sub("[,_]", "", match["number"])) * _SUFFIX_FACTORS[match["suffix"]] if match else 0
    if not 1 <= value <= LARGEST_AMOUNT:
        raise argparse.ArgumentTypeError(f"{text!r} is not an amount such as 50000, 300M, 2B or 1.5T")
    return value


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = _EPILOG
    add_model_argument(parser)
    work = parser.add_argument_group("the work (default: 1B tokens)")
    add = work.add_mutually_exclusive_group().add_argument
    add("--tokens", metavar="N", type=_parse_amount, help="tokens to train on, as in 300M or 2B")
    add("--samples", metavar="N", type=_parse_amount, help="samples to train on, each of --seq-len tokens")
    add("--steps", metavar="N", type=_parse_amount, help="optimizer steps, each of --global-batch samples")
    add = work.add_argument
    add("--epochs", metavar="N", type=number(float, 0.001, 10**6), help="passes over the tokens or samples")
    add("--budget", metavar="USD", type=lambda text: _parse_amount(text.removeprefix("$")), help="for the whole run")
    add("--deadline", metavar="TIME", type=length_s, help="the longest that the run may take, as in 12h or 3d")

    _add_gpu_arguments(parser.add_argument_group("GPUs (default: those that are widely rented)").add_argument)

    add = parser.add_argument_group("the job").add_argument
    add("--mode", choices=("train", "lora", "qlora"), type=str.lower, help="what is trained (default: train)")
    add("--global-batch", help="samples in an optimizer step (default: about 512)", **_SAMPLE_COUNT)
    add("--calibrate", metavar="SNAPSHOT", type=Path, help="take the speed from a short run, saved by `gputop run`")
    add_job_arguments(add)
    add_training_arguments(add)

    _add_fixed_arguments(parser.add_argument_group("settings to fix (default: the search chooses)").add_argument)

    add = parser.add_argument_group("the answer").add_argument
    add("--all", action="store_true", help="list every layout that no other beats in both time and cost")
    add("--formula", action="store_true", help="never start PyTorch to count a model that the formula does not know")
    add("--check", action="store_true", help="exit with 1 if nothing fits, and with 3 if that is unknown")
    add("--input", help=argparse.SUPPRESS)  # fit's flag for file.py:function, accepted so that the refusal can say why


def _add_gpu_arguments(add: AddArgument) -> None:
    add("--gpu", dest="cards", metavar="ID,...", help="try only these GPUs", **list_options(str))
    add("--inventory", metavar="FILE", type=Path, help="use your own machines, which may be mixed; see below")
    add("--max-gpus", help=f"the most to use (default: {DEFAULT_MAX_GPUS}, or the whole inventory)", **_GPU_COUNT)
    add("--price", metavar="USD", type=number(float, 0.001, 10**4), help="what one --gpu costs you an hour")
    add("--link", choices=LINKS, help="the link between GPUs in a machine; host is PCIe without peer-to-peer")
    add("--network", metavar="GBITS", type=number(float, 0.01, 10**5), help="each machine's network, in Gbit/s")


def _add_fixed_arguments(add: AddArgument) -> None:
    add("--gpus", help="how many GPUs in all", **_GPU_COUNT)
    add("--batch", help="samples in one pass on one GPU", **_SAMPLE_COUNT)
    add("--accumulation", help="passes in each optimizer step", **_SAMPLE_COUNT)
    add("--tensor", help="how many GPUs share each layer", **_GPU_COUNT)
    add("--pipeline", help="how many stages the layers are split into", **_GPU_COUNT)
    add("--sharding", metavar="KIND", help="%(choices)s", **choice_options(SHARDINGS))
    add("--checkpointing", action=argparse.BooleanOptionalAction, help="recompute each layer's activations")


def job_of(args: argparse.Namespace, model: Model, half_precision: str) -> tuple[TrainingJob, list[str]]:
    """Return the job's settings from the flags, by the same code as `gputop fit`, and notes for the user.

    The batch, sharding, checkpointing and parallelism are reset, because the search chooses them. `fit` treats training
    in fp8 as bf16, which takes the same memory. Here fp8 is put back, because it changes the speed.
    """
    is_fp8 = args.precision == "fp8"
    fit_args = argparse.Namespace(**vars(args) | dict.fromkeys(("batch", "sharding", "checkpointing")))
    if is_fp8:
        fit_args.precision, half_precision = None, "bf16"
    job, notes = open_choices.job_of(fit_args, model, half_precision)

    def for_search(recipe: Recipe) -> Recipe:
        precision = "fp8" if is_fp8 else recipe.precision
        return recipe._replace(data=1, tensor=1, pipeline=1, accumulation=1, precision=precision)

    return job._replace(recipe=for_search(job.recipe), heavier=for_search(job.heavier) if job.heavier else None), notes


def fixed_settings_of(args: argparse.Namespace) -> FixedSettings:
    """Return the settings that the flags fix, or raise GputopError if they conflict.

    --gpus, --batch and --sharding together describe one layout, in which every setting that is not given is off.
    """
    fixed = FixedSettings(*(getattr(args, name) for name in FixedSettings._fields))
    if fixed.sharding == "fsdp":
        fixed = fixed._replace(sharding="zero3")
    if fixed.pipeline and fixed.pipeline > 1:
        _refuse_conflicts_with_pipeline(args)
    if args.optimizer_in_backward:  # it keeps no gradients, so a step is one pass
        fixed = fixed._replace(accumulation=1, pipeline=1)
    is_sharding_known = fixed.sharding or fixed.gpus == 1
    if fixed.gpus and fixed.batch and is_sharding_known:
        return fixed._replace(
            tensor=fixed.tensor or 1, pipeline=fixed.pipeline or 1, checkpointing=bool(fixed.checkpointing)
        )
    return fixed


def _refuse_conflicts_with_pipeline(args: argparse.Namespace) -> None:
    """Raise GputopError for a flag that cannot be combined with --pipeline."""
    if args.sharding and args.sharding not in PIPELINE_SHARDINGS:
        raise usage_error(f"A pipeline goes with --sharding ddp or zero1, and not with {args.sharding}.")
    if args.optimizer_in_backward:
        raise usage_error("--optimizer-in-backward keeps no gradients, and a pipeline accumulates them.")
