"""The flags of gputop plan, and the job that they amount to. Those that describe the job are `fit`'s own."""

import argparse
import re
from pathlib import Path

from gputop.cli.quantities import length_s
from gputop.cli.training_job import flags as fit_flags
from gputop.cli.training_job import open_choices as fit_job
from gputop.cli.values import listed, number
from gputop.commands.plan.nodes import LINKS
from gputop.commands.plan.space import PIPELINE_SHARDINGS, Pins
from gputop.errors import GputopError
from gputop.estimate.memory.job import TrainingJob
from gputop.estimate.memory.recipe import SHARDINGS
from gputop.estimate.models.model import Model

OF_FIT = (
    "--precision --mixed --seq-len --new-tokens --attention --images --image-size --labels --optimizer --chunked-loss"
    " --fused-optimizer --optimizer-in-backward --lora-rank --lora-targets"
)
MOST_GPUS = 64
MOST_COUNTED = 1e18
_FACTORS = {"": 1, "k": 1e3, "m": 1e6, "b": 1e9, "g": 1e9, "t": 1e12}
_HELP = """MODEL is a Hugging Face id or folder, a config.json, a safetensors file or a size such as 7b. Examples:

  gputop plan 7b --tokens 2B --deadline 3d --budget 2000
  gputop plan Qwen/Qwen2.5-7B --mode lora --samples 50k --epochs 3 --gpu l40s,h100-sxm5-80gb
  gputop plan 13b --tokens 10B --inventory nodes.yaml --calibrate run.jsonl.gz
  gputop plan 7b --gpu a100-sxm4-80gb --gpus 8 --batch 4 --sharding fsdp --json

An inventory lists machines:

  nodes:
    - gpu: a100-sxm4-80gb
      gpus: 8                # in each machine
      count: 2               # such machines
      price: 1.80            # dollars an hour for one GPU; or node_price, for a machine that is paid whole
      network_gbits: 200     # of each machine
"""


def amount(text: str) -> float:
    found = re.fullmatch(r"(\d{1,3}(?:,\d{3})+|[\d_]*\.?\d+(?:e\+?\d\d?)?) ?([kmbgt]?)", text.strip().lower())
    value = float(re.sub("[,_]", "", found[1])) * _FACTORS[found[2]] if found else 0
    if not 1 <= value <= MOST_COUNTED:
        raise argparse.ArgumentTypeError(f"{text!r} is not an amount such as 50000, 300M, 2B or 1.5T")
    return value


def _fit_parser() -> argparse.ArgumentParser:
    fit_flags.add_arguments(parser := argparse.ArgumentParser())
    return parser


def add_arguments(parser: argparse.ArgumentParser) -> None:
    whole = {"metavar": "N", "type": number(int, 1, 10**7)}
    gpus = {"metavar": "N", "type": number(int, 1, 2**14)}
    parser.epilog = _HELP
    parser.set_defaults(gpu=None)  # elsewhere it describes a log
    parser.add_argument("model", metavar="MODEL", help="see below")
    group = parser.add_argument_group("the work (default: 1B tokens)")
    add = group.add_mutually_exclusive_group().add_argument
    add("--tokens", metavar="N", type=amount, help="as in 300M or 2B")
    add("--samples", metavar="N", type=amount, help="each of --seq-len tokens")
    add("--steps", metavar="N", type=amount, help="each of --global-batch samples")
    add = group.add_argument
    add("--epochs", metavar="N", type=number(float, 0.001, 10**6), help="times over the tokens or samples")
    add("--budget", metavar="USD", type=lambda text: amount(text.removeprefix("$")), help="for the whole run")
    add("--deadline", metavar="TIME", type=length_s, help="as in 12h or 3d")

    group = parser.add_argument_group("the job")
    group.add_argument("--mode", choices=("train", "lora", "qlora"), type=str.lower, help="(default: train)")
    group.add_argument("--global-batch", help="samples in an optimizer step (default: about 512)", **whole)  # type: ignore[arg-type]
    of_fit = _fit_parser()._option_string_actions
    for name in OF_FIT.split():
        group._add_action(of_fit[name])
    group.add_argument("--calibrate", metavar="SNAPSHOT", type=Path, help="a short run of it, from `gputop run`")

    add = parser.add_argument_group("GPUs (default: the catalog's that are widely rented)").add_argument
    add("--inventory", metavar="FILE", type=Path, help="your machines, which may be mixed; see below")
    add("--gpu", dest="cards", metavar="ID,...", help="only these", **listed(str))
    add("--max-gpus", help=f"(default: {MOST_GPUS}, or the whole inventory)", **gpus)  # type: ignore[arg-type]
    add("--price", metavar="USD", type=number(float, 0.001, 10**4), help="what one --gpu costs you an hour")
    add("--link", choices=LINKS, help="within a machine; host is PCIe without peer-to-peer")
    add("--network", metavar="GBITS", type=number(float, 0.01, 10**5), help="Gbit/s of each machine")

    add = parser.add_argument_group("what to pin, and so leave out of the search").add_argument
    for name, about, kind in (
        ("--gpus", "how many in all", gpus),
        ("--batch", "what one pass takes on one GPU", whole),
        ("--accumulation", "passes for each optimizer step", whole),
        ("--tensor", "GPUs that share each layer", gpus),
        ("--pipeline", "stages that the layers are split into", gpus),
    ):
        add(name, help=about, **kind)  # type: ignore[arg-type]
    add("--sharding", metavar="KIND", choices=SHARDINGS, type=of_fit["--sharding"].type or str, help="%(choices)s")
    add("--checkpointing", action=argparse.BooleanOptionalAction, help="recompute each layer's activations")
    add = parser.add_argument_group("the answer").add_argument
    add("--all", action="store_true", help="list the whole front, near-duplicates too")
    add("--formula", action="store_true", help="never start PyTorch to count a model that the formula does not know")
    add("--check", action="store_true", help="exit with 1 if nothing fits, and with 3 if that is unknown")
    add("--input", help=argparse.SUPPRESS)  # it goes with file.py:function, which is refused with the cause


def job_of(args: argparse.Namespace, model: Model, half: str) -> tuple[TrainingJob, list[str]]:
    """With notes on what was not taken as given. fp8 is kept, as it changes the speed though not the memory."""
    fp8, asked = args.precision == "fp8", _fit_parser().parse_args(["MODEL"])
    names = (
        name[2:].replace("-", "_") for name in f"{OF_FIT} --mode --gpus --tensor --pipeline --accumulation".split()
    )
    vars(asked).update({name: getattr(args, name) for name in names}, **({"precision": None} if fp8 else {}))
    job, notes = fit_job.job_of(asked, model, "bf16" if fp8 else half)
    recipe, heaviest = (
        each._replace(data=1, tensor=1, pipeline=1, accumulation=1, precision="fp8" if fp8 else each.precision)
        for each in (job.recipe, job.heaviest)
    )
    return job._replace(recipe=recipe, heavier=job.heavier and heaviest), notes


def pins_of(args: argparse.Namespace) -> Pins:
    """The number of GPUs, a micro-batch and a sharding name one layout: what is not said beside them is off."""
    pins = Pins(*(getattr(args, name) for name in Pins._fields))
    pins = pins._replace(sharding="zero3" if pins.sharding == "fsdp" else pins.sharding)
    if (pins.pipeline or 1) > 1 and pins.sharding not in (None, *PIPELINE_SHARDINGS):
        raise GputopError("usage", f"A pipeline goes with --sharding ddp or zero1, and not with {args.sharding}.")
    if args.optimizer_in_backward:  # it keeps no gradients, so a step is one pass
        if (pins.pipeline or 1) > 1:
            raise GputopError("usage", "--optimizer-in-backward keeps no gradients, and a pipeline accumulates them.")
        pins = pins._replace(accumulation=1, pipeline=1)
    if pins.gpus and pins.batch and (pins.sharding or pins.gpus == 1):
        return pins._replace(
            tensor=pins.tensor or 1, pipeline=pins.pipeline or 1, checkpointing=bool(pins.checkpointing)
        )
    return pins
