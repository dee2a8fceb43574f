"""Declare the flags of `gputop fit`."""

import argparse
import re

from gputop.cli.flag_values import list_options, number
from gputop.cli.training_job.flags import (
    add_job_arguments,
    add_model_argument,
    add_training_arguments,
    choice_options,
    count_options,
)
from gputop.estimate.memory.recipe import MODES, SHARDINGS

EXAMPLES = """\
  gputop fit 7b --mode qlora --gpu rtx-4090               can I fine-tune a 7B model on this card?
  gputop fit Qwen/Qwen2.5-7B --mode infer --seq-len 32k   which GPUs can run it on a long prompt?
  gputop fit net.py:build --input 3,224,224 --batch 64    how much does my own module need?
"""
_EPILOG = """MODEL is a Hugging Face id or folder, a config.json, a safetensors file or index, a PEFT adapter,
a size such as 7b or 8x7b, or file.py:function. No weights are downloaded.
"""


def _parse_input(text: str) -> tuple[tuple[int, ...], str | None]:
    """Parse --input, such as 3,224,224 or 512:int64, into the sizes of one sample and its dtype, if it has one."""
    if not re.fullmatch(r"[1-9]\d{0,8}([,x][1-9]\d{0,8})*(:\w+)?", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not the shape of a sample, such as 3,224,224 or 512:int64")
    sizes, _, dtype = text.partition(":")
    return tuple(map(int, re.split("[,x]", sizes))), dtype or None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = _EPILOG
    add_model_argument(parser)

    add = parser.add_argument_group("GPUs").add_argument
    add(
        "--gpu",
        dest="cards",
        metavar="ID,...",
        help="one GPU, or several to compare (default: all)",
        **list_options(str),
    )
    add("--gpus", help="how many GPUs in all (default: 1)", **count_options())
    add("--sharding", metavar="KIND", help="%(choices)s (default: ddp)", **choice_options(SHARDINGS))
    add("--tensor", help="how many GPUs share each layer", **count_options())
    add("--pipeline", help="how many stages the layers are split into", **count_options())
    add("--price", metavar="USD", type=number(float, 0.001, 10**4), help="what one --gpu costs you an hour")

    add = parser.add_argument_group("the job").add_argument
    add("--mode", metavar="MODE", help="%(choices)s (default: train)", **choice_options(MODES))
    add("--batch", help="samples in one pass on one GPU (default: 1)", **count_options())
    add_job_arguments(add)
    add("--input", metavar="SHAPE[:DTYPE]", type=_parse_input, help="the shape of one sample, for file.py:function")

    add = parser.add_argument_group("training").add_argument
    add("--checkpointing", action=argparse.BooleanOptionalAction, help="recompute each layer's activations")
    add("--accumulation", help="passes in each optimizer step (default: 1)", **count_options())
    add_training_arguments(add)

    add = parser.add_argument_group("the answer").add_argument
    add("--formula", action="store_true", help="answer at once by formula, without tracing the model")
    add("--all", action="store_true", help="list every GPU")
    add("--check", action="store_true", help="exit with 1 if it does not fit, and with 3 if that is unknown")
