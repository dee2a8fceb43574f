"""A config as its own class in transformers. No weights are read, and no code that comes with a model is run."""

import inspect
import json
from functools import partial
from typing import Any
from unittest import mock

import torch
import transformers
from transformers.models.auto import modeling_auto

from gputop.estimate.memory.recipe import Recipe
from gputop.pytorch.trace.prepare import autocasts, compute_dtype
from gputop.pytorch.trace.subject import Outcome, Subject, needs_loss, summed, token_loss
from gputop.pytorch.trace.traced import Built, Source, UntraceableError

IMAGE_SIDE = 224  # where the config names none
AUDIO_SAMPLES_PER_FRAME = 320  # so that a length means frames, as the layers see them
# These would load code or kernels, or ask for a GPU.
IGNORED = ("auto_map", "quantization_config", "attn_implementation", "_attn_implementation", "experts_implementation")
HEADS = (
    "SEQ_TO_SEQ_CAUSAL_LM",
    "SPEECH_SEQ_2_SEQ",
    "MASKED_LM",
    "IMAGE_TEXT_TO_TEXT",
    "CAUSAL_LM",
    "IMAGE_CLASSIFICATION",
)


def _class_of(config: Any) -> Any:
    """The one that the config names, or else the usual one of its kind."""
    usual = (getattr(modeling_auto, f"MODEL_FOR_{head}_MAPPING_NAMES", {}).get(config.model_type) for head in HEADS)
    for name in (*(config.architectures or ()), *usual, modeling_auto.MODEL_MAPPING_NAMES.get(config.model_type)):
        name = name[0] if isinstance(name, tuple) else name  # some types list several classes for one head
        found = getattr(transformers, name, None) if isinstance(name, str) else None
        if inspect.isclass(found) and issubclass(found, transformers.PreTrainedModel):
            return found
    raise UntraceableError(f"transformers has no model for {config.model_type}.")


def _inputs(model: Any, source: Source, recipe: Recipe) -> dict[str, Any]:
    config, accepted = model.config, inspect.signature(model.forward).parameters
    floats = partial(torch.zeros, dtype=torch.float32 if autocasts(recipe) else compute_dtype(recipe))
    tokens = torch.zeros(recipe.batch, recipe.seq_len, dtype=torch.long)
    inputs: dict[str, Any] = {}
    if model.main_input_name == "input_features":
        inputs["input_features"] = floats(recipe.batch, config.num_mel_bins, 2 * config.max_source_positions)
    elif model.main_input_name == "input_values":
        inputs["input_values"] = floats(recipe.batch, *source.input_shape or [recipe.seq_len * AUDIO_SAMPLES_PER_FRAME])
    elif model.main_input_name == "pixel_values" or ("pixel_values" in accepted and not model.can_generate()):
        vision = getattr(config, "vision_config", None) or getattr(config, "encoder", config)
        side = getattr(vision, "image_size", IMAGE_SIDE)
        image = (getattr(vision, "num_channels", 3), *([side] * 2 if isinstance(side, int) else side))
        inputs["pixel_values"] = floats(recipe.batch, *source.input_shape or image)
    if model.main_input_name == "input_ids":
        inputs["input_ids"] = tokens
    if "decoder_input_ids" in accepted and config.is_encoder_decoder:
        length = min(recipe.target_length, getattr(config, "max_target_positions", recipe.target_length))
        inputs["decoder_input_ids"] = torch.zeros(recipe.batch, length, dtype=torch.long)
    generating = recipe.mode == "infer" and model.can_generate()
    if "logits_to_keep" in accepted:
        inputs["logits_to_keep"] = int(generating)
    # Some classes take use_cache among their other keyword arguments. Without it the config decides, and most have
    # the cache on in training too.
    if (generating or recipe.checkpointing) and {"use_cache", "cache", "past_key_values"} & set(accepted):
        inputs["use_cache"] = generating
    return inputs


def _call(source: Source, model: Any, recipe: Recipe) -> Outcome:
    masks = transformers.masking_utils
    # Unable to see that the positions only count up, it would build a mask for packed sequences.
    with mock.patch.object(masks, "find_packed_sequence_indices", lambda *_: None, create=True):
        if recipe.attention == "flash":  # its kernel takes a window as a number, and needs no mask
            masks.ALL_MASK_ATTENTION_FUNCTIONS["sdpa"] = lambda *_, **__: None
        try:
            output = model(**_inputs(model, source, recipe), return_dict=True)
        finally:
            if recipe.attention == "flash":
                del masks.ALL_MASK_ATTENTION_FUNCTIONS["sdpa"]
    if recipe.mode == "infer":
        return Outcome(cache=[output.get(name) for name in ("cache", "past_key_values", "cache_params")])
    logits = output.get("logits", output.get("prediction_logits"))
    if not isinstance(logits, torch.Tensor) or not needs_loss(recipe):
        return Outcome(summed(dict(output) if logits is None else logits), output=output)
    is_decoder = model.can_generate() and not model.config.is_encoder_decoder
    return Outcome(token_loss(logits, recipe, widened=is_decoder))


def decoded(config: dict[str, Any]) -> Any:
    """Return a copy of a config with its infinities, which transformers writes as {"__float__": "Infinity"}."""
    return json.loads(
        json.dumps(config), object_hook=lambda each: float(each["__float__"]) if "__float__" in each else each
    )


def _config_and_class(source: Source) -> tuple[Any, Any]:
    assert source.config
    transformers.logging.set_verbosity_error()
    settings = decoded({name: value for name, value in source.config.items() if name not in IGNORED})
    if not isinstance(settings["model_type"], str) or settings["model_type"] not in transformers.CONFIG_MAPPING:
        raise UntraceableError(f"transformers {transformers.__version__} does not know {settings['model_type']}.")
    config = transformers.CONFIG_MAPPING[settings["model_type"]].from_dict(settings)
    kind = _class_of(config)
    named = (config.architectures or [kind.__name__])[0]
    if "auto_map" in source.config and str(named).lower() != kind.__name__.lower():
        raise UntraceableError(f"The class {named} is the repository's own code, which is never run.")
    if getattr(config, "use_pretrained_backbone", False):  # its constructor would want the weights
        config.use_pretrained_backbone = False
    is_text_alone = type(getattr(config, "text_config", None)) is kind.config_class
    return config.text_config if is_text_alone else config, kind


def untie_output(model: Any) -> None:
    """Give the output weights of its own. T5 and some others are built tied, and come apart as a checkpoint loads."""
    output = model.get_output_embeddings()
    if output is not None and hasattr(output, "weight"):
        output.weight = torch.nn.Parameter(torch.empty_like(output.weight))


def _on_meta_device(source: Source, kind: Any, config: Any, attention: str | None) -> Any:
    with torch.device("meta"):
        model = kind._from_config(config, attn_implementation=attention, dtype=torch.float32)
    shape, stated = source.shape, (source.config or {}).get("tie_word_embeddings")
    is_tied = shape.tied if shape and not shape.unknown else stated is not False
    if not is_tied:
        untie_output(model)
    return model


def built(source: Source) -> Built:
    config, kind = _config_and_class(source)
    written = json.loads(config.to_json_string(use_diff=False)) | {"architectures": [kind.__name__]}
    model = _on_meta_device(source, kind, config, "eager")
    return Built(written, sum(parameter.numel() for parameter in model.parameters()))


def subject(source: Source, attention: str) -> Subject:
    config, kind = _config_and_class(source)
    if attention != "eager" and getattr(config, "attn_logit_softcapping", None):  # a fused kernel caps inside
        config.attn_logit_softcapping = None
    fused = attention != "eager" and kind._supports_sdpa
    # Left to itself, transformers takes sdpa for each part of the model that has it.
    model = _on_meta_device(source, kind, config, None if fused else "eager")
    if not fused and attention != "eager" and getattr(kind, "_supports_attention_backend", False):
        model.config._attn_implementation, fused = "sdpa", True  # it has flash attention, which keeps the same tensors
    attends = any("Attention" in type(part).__name__ for part in model.modules())
    notes = [f"{kind.__name__} has only eager attention."] * (attends and not fused and attention != "eager")
    return Subject(
        model,
        partial(_call, source),
        kind.__name__,
        "transformers",
        tuple(notes),
        reads_tokens=model.main_input_name != "pixel_values" or config.is_encoder_decoder,
        generates=model.can_generate() and not config.is_encoder_decoder,
        layer_kinds=getattr(config.get_text_config(), "layer_types", None) or (),
    )
