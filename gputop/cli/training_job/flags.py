"""The flags of gputop fit, and the recipe that they amount to."""

import argparse
import re
from collections.abc import Callable, Iterable
from typing import Any

from gputop.cli.values import listed, number
from gputop.errors import GputopError
from gputop.estimate.memory.quantization import METHODS
from gputop.estimate.memory.recipe import ATTENTIONS, MODES, OPTIMIZERS, SHARDINGS, Recipe
from gputop.estimate.memory.states import LORA_TARGETS
from gputop.estimate.models.config import has_tower
from gputop.estimate.models.model import Model
from gputop.estimate.models.shape import Shape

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
_MODULES = {
    "q": "q q_proj query q_lin",
    "k": "k k_proj key k_lin",
    "v": "v v_proj value v_lin",
    "q k v": "qkv qkv_proj c_attn query_key_value Wqkv W_pack",
    "o": "o o_proj out_proj out_lin dense c_proj",
    "gate": "gate gate_proj w1 wi_0",
    "up": "up up_proj w3 fc1 c_fc dense_h_to_4h wi wi_1",
    "gate up": "gate_up_proj",
    "down": "down down_proj w2 fc2 dense_4h_to_h wo",
    " ".join(LORA_TARGETS): "all all-linear",
}
_PLAIN = (
    "mode",
    "optimizer",
    "batch",
    "accumulation",
    "new_tokens",
    "attention",
    "lora_rank",
    "tensor",
    "pipeline",
    "sharding",
    "images",
)
_SWITCHES = ("checkpointing", "chunked_loss", "fused_optimizer", "optimizer_in_backward")
_HELP = """MODEL is a Hugging Face id or folder, a config.json, a safetensors file or index, a PEFT adapter,
a size such as 7b or 8x7b, or file.py:function. No weights are downloaded. Examples:

  gputop fit 7b --mode qlora --gpu rtx-4090
  gputop fit Qwen/Qwen2.5-7B --mode infer --seq-len 32768
  gputop fit config.json --mixed --batch 4 --gpus 8 --sharding fsdp --gpu h100
  gputop fit net.py:build --input 3,224,224 --batch 64
"""


def _choice(choices: tuple[str, ...]) -> dict[str, Any]:
    def parse(text: str) -> str:
        word = text.lower().replace("_", "-")
        return next((choice for choice in choices if word in (choice, *_SPELLINGS.get(choice, "").split())), text)

    return {"type": parse, "choices": choices}


def _length(text: str) -> int:
    """A context of 32k has 32,768 tokens."""
    found = re.fullmatch(r"([1-9]\d{0,3})k", text.lower())
    return int(found[1]) * 1024 if found else int(number(int, 1, 10**8)(text))


def _input(text: str) -> tuple[tuple[int, ...], str | None]:
    if not re.fullmatch(r"[1-9]\d{0,8}([,x][1-9]\d{0,8})*(:\w+)?", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not the shape of a sample, such as 3,224,224 or 512:int64")
    sizes, _, dtype = text.partition(":")
    return tuple(map(int, re.split("[,x]", sizes))), dtype or None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    def whole(add: Callable[..., Any], name: str, help: str, low: int = 1, **options: Any) -> None:
        add(name, metavar="N", type=number(int, low, 10**8), help=help, **options)

    parser.epilog = _HELP
    parser.set_defaults(gpu=None)  # elsewhere it describes a log
    parser.add_argument("model", metavar="MODEL", help="see below")
    add = parser.add_argument_group("the job").add_argument
    add("--mode", metavar="MODE", help="%(choices)s (default: train)", **_choice(MODES))
    add(
        "--precision",
        metavar="P",
        help="of the weights: %(choices)s (default: bf16; for what is no transformer, fp32)",
        **_choice(PRECISIONS),
    )
    add(
        "--mixed",
        action=argparse.BooleanOptionalAction,
        help="fp32 weights and optimizer state, and autocast to --precision (default in full training: both ways)",
    )
    whole(add, "--batch", "what one pass takes on one GPU (default: 1)")
    add(
        "--seq-len",
        metavar="N",
        type=_length,
        help="tokens in a sample or a prompt, as in 512 or 32k (default: 2048, or the model's limit)",
    )
    whole(add, "--new-tokens", "tokens that inference generates (default: 0)", 0)
    add("--attention", metavar="KIND", help="%(choices)s (default: sdpa, if the model has it)", **_choice(ATTENTIONS))
    whole(add, "--images", "in each sample, if a language model takes them (default: both 0 and 1)", 0)
    whole(add, "--image-size", "pixels a side, for a model that takes images")
    whole(add, "--labels", "give the model a classifier's head, with this many labels")
    add("--input", metavar="SHAPE[:DTYPE]", type=_input, help="one sample, for file.py:function")

    add = parser.add_argument_group("training").add_argument
    add("--optimizer", metavar="NAME", help="%(choices)s (default: adamw)", **_choice(OPTIMIZERS))
    add("--checkpointing", action=argparse.BooleanOptionalAction, help="recompute each layer's activations")
    whole(add, "--accumulation", "passes for each optimizer step (default: 1)")
    add("--chunked-loss", action="store_true", help="the loss takes a few tokens at a time, as in Liger or torchtune")
    add("--fused-optimizer", action="store_true", help="Adam with fused=True, which makes no temporary copy")
    add("--optimizer-in-backward", action="store_true", help="each gradient is applied and dropped as it arrives")
    whole(add, "--lora-rank", "(default: 8)")
    add("--lora-targets", metavar="NAME,...", help=f"{', '.join(LORA_TARGETS)} or all (default: q,v)", **listed(str))

    add = parser.add_argument_group("GPUs").add_argument
    add("--gpu", dest="cards", metavar="ID,...", help="one, or some to compare (default: the catalog)", **listed(str))
    whole(add, "--gpus", "how many in all (default: 1)")
    add("--sharding", metavar="KIND", help="%(choices)s (default: ddp)", **_choice(SHARDINGS))
    whole(add, "--tensor", "GPUs that share each layer")
    whole(add, "--pipeline", "stages that the layers are split into")
    add("--price", metavar="USD", type=number(float, 0.001, 10**4), help="what one --gpu costs you an hour")

    add = parser.add_argument_group("the answer").add_argument
    add("--formula", action="store_true", help="answer at once, without tracing the model")
    add("--all", action="store_true", help="list every GPU")
    add("--check", action="store_true", help="exit with 1 if it does not fit, and with 3 if that is unknown")


def lora_targets(names: Iterable[str]) -> tuple[str, ...]:
    """PEFT takes a list of modules or a pattern of them. Any word in either counts."""
    words = {word for name in names for word in re.findall(r"[\w-]+", name)}
    words |= {f"{word}_proj" for word in words}
    found = " ".join(targets for targets, modules in _MODULES.items() if words & set(modules.split())).split()
    return tuple(target for target in LORA_TARGETS if target in found)


def recipe_of(args: argparse.Namespace, model: Model, half: str) -> tuple[Recipe, list[str]]:
    """With notes on what was not taken as given. `half` is the 16-bit precision that the GPU has."""
    recipe, notes = Recipe(), list[str]()
    if model.adapter:
        targets = lora_targets(model.adapter.targets) or recipe.lora_targets
        recipe = recipe._replace(mode="lora", lora_rank=model.adapter.rank, lora_targets=targets)
    recipe = recipe._replace(**{name: getattr(args, name) for name in (*_PLAIN, *_SWITCHES) if getattr(args, name)})
    if model.shape and model.shape.fused_attention != "sdpa" and not args.attention:
        recipe = recipe._replace(attention="eager")
        other = " --attention flash counts flash-attn." * bool(model.shape.fused_attention)
        notes.append(f"transformers has no sdpa for this model, so its attention is eager.{other}")
    if unknown := [name for name in args.lora_targets if not lora_targets([name])]:
        raise GputopError("usage", f"--lora-targets takes {', '.join(LORA_TARGETS)} or all, not {unknown[0]!r}.")
    recipe = recipe._replace(lora_targets=lora_targets(args.lora_targets) or recipe.lora_targets)
    if recipe.mode == "train" and (args.lora_rank or args.lora_targets) and not args.mode:
        recipe = recipe._replace(mode="lora")
    recipe = _with_precision(args, model, recipe, half, notes)
    if args.new_tokens and recipe.mode != "infer" and not (model.shape and model.shape.encoder_layers):
        raise GputopError("usage", "--new-tokens is for --mode infer.")
    if args.images and not has_tower(model.config or {}):
        raise GputopError(
            "usage", f"--images is for a language model that also takes images, which {model.name} is not."
        )
    if recipe.optimizer_in_backward and recipe.accumulation > 1:
        raise GputopError("usage", "--optimizer-in-backward keeps no gradients, so none can be accumulated.")
    if recipe.mode == "infer":
        recipe = recipe._replace(optimizer="none", checkpointing=False, accumulation=1)
    return _with_gpus(args, model.shape, _with_length(args, model.shape, recipe, notes), notes), notes


def _with_precision(args: argparse.Namespace, model: Model, recipe: Recipe, half: str, notes: list[str]) -> Recipe:
    packed, mode = model.shape.quantized if model.shape else None, recipe.mode
    stored = packed.precision if packed else None
    usual = "amp-fp16" if (mode, half) == ("train", "fp16") else half  # fp16 weights are too coarse to learn in
    usual = usual if model.is_transformer_or_language_model or args.mixed else "fp32"
    given = args.precision or (stored if mode == "infer" else None) or usual
    precision, mixed = given.removeprefix("amp-"), given.startswith("amp-") if args.mixed is None else args.mixed
    if mode in ("lora", "qlora") and (args.precision or stored) in ("int4", "nf4"):
        mode, precision = "qlora", half
    elif precision == "fp8" and mode != "infer":
        precision = half
        notes.append(f"Training in fp8 keeps its weights in 16 bits or more, so it is counted as {half}.")
    elif precision in METHODS and mode != "infer":
        hint = "Give --mode infer, or --mode qlora, which is 4-bit by itself."
        raise GputopError("usage", f"Weights in {precision} cannot be trained. {hint}")
    elif stored and precision not in METHODS and mode in ("train", "infer"):
        notes.append(f"The checkpoint is stored in {stored}, and this job unpacks it to {precision}.")
    if mixed and precision not in ("fp16", "bf16"):
        raise GputopError("usage", f"--mixed casts fp32 weights to bf16 or fp16, and not to {precision}.")
    return recipe._replace(mode=mode, precision=precision, mixed=mixed)


def _with_length(args: argparse.Namespace, shape: Shape | None, recipe: Recipe, notes: list[str]) -> Recipe:
    if shape and shape.patch:
        side = args.image_size or args.seq_len or shape.image_size or shape.patch
        if side < shape.patch:
            raise GputopError("usage", f"An image must be at least one patch a side, which is {shape.patch} pixels.")
        return recipe._replace(seq_len=(side // shape.patch) ** 2 + 1)
    if shape and shape.tower and args.image_size:
        recipe = recipe._replace(images=1 if args.images is None else args.images, image_size=args.image_size)
    elif shape and args.image_size:
        raise GputopError("usage", f"--image-size is for image models. {shape.name} takes --seq-len.")
    context = shape.context if shape else None
    usual = min(recipe.seq_len, 2 ** (context.bit_length() - 1) if context else recipe.seq_len)
    length = args.seq_len or usual
    total = max(length, recipe.new_tokens) if shape and shape.encoder_layers else length + recipe.new_tokens
    if context and total > context:
        notes.append(f"{total:,} tokens are more than the {context:,} that the model's config allows.")
    return recipe._replace(seq_len=length)


def _with_gpus(args: argparse.Namespace, shape: Shape | None, recipe: Recipe, notes: list[str]) -> Recipe:
    if args.gpus and args.gpus > 1 and shape and recipe.mode == "infer" and recipe.gpus == 1 and not args.sharding:
        way = "pipeline" if shape.heads % args.gpus else "tensor"
        recipe = recipe._replace(**{way: args.gpus})
        notes.append(
            f"The GPUs split the model as with --{way} {args.gpus}. A replica on each needs what one GPU does."
        )
    data, rest = divmod(args.gpus or recipe.gpus, recipe.gpus)
    if rest:
        raise GputopError("usage", f"--gpus {args.gpus} is no multiple of --tensor times --pipeline, {recipe.gpus}.")
    if shape and shape.heads % recipe.tensor:
        raise GputopError("usage", f"The model's {shape.heads} heads cannot be split by --tensor {recipe.tensor}.")
    if shape and recipe.pipeline > shape.layers:
        raise GputopError("usage", f"The model's {shape.layers} layers are too few for --pipeline {recipe.pipeline}.")
    if data == 1 and recipe.sharding != "ddp":
        notes.append(f"{recipe.sharding} has no replicas to shard across. --gpus gives their number.")
    return recipe._replace(data=data)
