"""Declare the flags that `gputop fit` and `gputop plan` share."""

import argparse
import re
from collections.abc import Callable
from typing import Any

from gputop.cli.flag_values import list_options, number
from gputop.estimate.memory.recipe import ATTENTIONS, OPTIMIZERS
from gputop.estimate.memory.states import LORA_TARGETS

AddArgument = Callable[..., object]  # the add_argument method of a parser, or of one of its groups
LARGEST_COUNT = 10**8  # of a flag's value: beyond any real job
PRECISIONS = ("fp32", "tf32", "fp16", "bf16", "amp-fp16", "amp-bf16", "fp8", "int8", "int4", "nf4")
# Other spellings, as torch, transformers, Lightning and published tables have them.
_SPELLINGS = {
    "fp32": "float32 32 32-true",
    "fp16": "float16 half 16-true",
    "bf16": "bfloat16 bf16-true",
    "amp-fp16": "16-mixed fp16-mixed",
    "amp-bf16": "bf16-mixed amp",
    "adamw8bit": "adam8bit adamw-8bit adam-8bit adamw-bnb-8bit paged-adamw-8bit",
    "adamw": "adamw-torch",
    "infer": "inference",
    "flash": "flash-attention-2 flash-attention-3 flex flex-attention",
    "ddp": "none",
}


def choice_options(choices: tuple[str, ...]) -> dict[str, Any]:
    """Return the options of add_argument for a flag that takes one of `choices`, or another spelling of one."""

    def canonical_choice(text: str) -> str:
        word = text.lower().replace("_", "-")
        for choice in choices:
            if word == choice or word in _SPELLINGS.get(choice, "").split():
                return choice
        return text  # argparse refuses it, and lists the choices

    return {"type": canonical_choice, "choices": choices}


def count_options(least: int = 1, most: int = LARGEST_COUNT) -> dict[str, Any]:
    """Return the options of add_argument for a flag that takes a whole number."""
    return {"metavar": "N", "type": number(int, least, most)}


def _parse_token_count(text: str) -> int:
    """Parse a sequence length such as 512 or 32k. As is usual for a context length, k means 1,024."""
    match = re.fullmatch(r"([1-9]\d{0,3})k", text.lower())
    return int(match[1]) * 1024 if match else int(number(int, 1, LARGEST_COUNT)(text))


def add_model_argument(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(gpu=None)  # shared code reads `args.gpu` as a log's GPU, so here --gpu is stored in `cards`
    parser.add_argument("model", metavar="MODEL", help="the model; see below")


def add_job_arguments(add: AddArgument) -> None:
    """Add the flags for the model's precision, inputs and outputs."""
    add(
        "--precision",
        metavar="P",
        help="precision of the weights: %(choices)s (default: bf16 for a transformer, else fp32)",
        **choice_options(PRECISIONS),
    )
    add(
        "--mixed",
        action=argparse.BooleanOptionalAction,
        help="keep fp32 weights and optimizer state, and autocast to --precision (default in full training: try both)",
    )
    add(
        "--seq-len",
        metavar="N",
        type=_parse_token_count,
        help="tokens in a sample or a prompt, as in 512 or 32k (default: 2048, or the model's limit)",
    )
    add("--new-tokens", help="tokens that inference generates (default: 0)", **count_options(least=0))
    attention_help = "attention kernel: %(choices)s (default: sdpa, if the model has it)"
    add("--attention", metavar="KIND", help=attention_help, **choice_options(ATTENTIONS))
    add("--images", help="images in each sample of a multimodal model (default: try 0 and 1)", **count_options(least=0))
    add("--image-size", help="pixels a side, for a model that takes images", **count_options())
    add("--labels", help="give the model a classification head with this many labels", **count_options())


def add_training_arguments(add: AddArgument) -> None:
    """Add the flags for the optimizer, the loss and LoRA."""
    add("--optimizer", metavar="NAME", help="%(choices)s (default: adamw)", **choice_options(OPTIMIZERS))
    add("--lora-rank", help="rank of the LoRA adapters (default: 8)", **count_options())
    targets_help = f"matrices that get LoRA adapters: {', '.join(LORA_TARGETS)} or all (default: q,v)"
    add("--lora-targets", metavar="NAME,...", help=targets_help, **list_options(str))
    add("--chunked-loss", action="store_true", help="compute the loss a few tokens at a time, as in Liger or torchtune")
    add("--fused-optimizer", action="store_true", help="use Adam with fused=True, which makes no temporary copy")
    add("--optimizer-in-backward", action="store_true", help="apply and drop each gradient as it arrives")
