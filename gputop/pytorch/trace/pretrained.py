"""A config as its own class in transformers. No weights are read, and no code that comes with a model is run."""

import inspect
import json
from collections.abc import Collection
from functools import partial
from typing import Any
from unittest import mock

import torch
import transformers
from transformers.models.auto import modeling_auto

from gputop.estimate.memory.recipe import Recipe
from gputop.pytorch.trace.model import ForwardResult, TraceableModel, needs_loss, sum_outputs, token_loss
from gputop.pytorch.trace.prepare import storage_dtype
from gputop.pytorch.trace.traced import BuiltModel, ModelSource, UntraceableError

IMAGE_SIDE = 224  # where the config names none
AUDIO_SAMPLES_PER_FRAME = 320  # so that a length means frames, as the layers see them
# These would load code or kernels, or ask for a GPU.
IGNORED_SETTINGS = (
    "auto_map",
    "quantization_config",
    "attn_implementation",
    "_attn_implementation",
    "experts_implementation",
)
# The task heads to try, in this order, for a config that names no class.
HEADS = (
    "SEQ_TO_SEQ_CAUSAL_LM",
    "SPEECH_SEQ_2_SEQ",
    "MASKED_LM",
    "IMAGE_TEXT_TO_TEXT",
    "CAUSAL_LM",
    "IMAGE_CLASSIFICATION",
)


def _class_of(config: Any) -> Any:
    """Return the model class that the config names, or else the usual class for its model type."""
    usual_names = (
        getattr(modeling_auto, f"MODEL_FOR_{head}_MAPPING_NAMES", {}).get(config.model_type) for head in HEADS
    )
    for name in (*(config.architectures or ()), *usual_names, modeling_auto.MODEL_MAPPING_NAMES.get(config.model_type)):
        name = name[0] if isinstance(name, tuple) else name  # some types list several classes for one head
        model_class = getattr(transformers, name, None) if isinstance(name, str) else None
        if inspect.isclass(model_class) and issubclass(model_class, transformers.PreTrainedModel):
            return model_class
    raise UntraceableError(f"transformers has no model for {config.model_type}.")


def _media_inputs(model: Any, accepted: Collection[str], source: ModelSource, recipe: Recipe) -> dict[str, Any]:
    """Return a dummy batch of audio or images if the model needs one. `accepted` names its `forward`'s parameters."""
    config, main_input = model.config, model.main_input_name
    zeros = partial(torch.zeros, recipe.batch, dtype=storage_dtype(recipe))
    if main_input == "input_features":  # a spectrogram, which the encoder's convolutions shorten by half
        return {main_input: zeros(config.num_mel_bins, 2 * config.max_source_positions)}
    if main_input == "input_values":  # a waveform
        return {main_input: zeros(*source.input_shape or [recipe.seq_len * AUDIO_SAMPLES_PER_FRAME])}
    if main_input == "pixel_values" or ("pixel_values" in accepted and not model.can_generate()):
        image_shape = _image_shape(config)
        return {"pixel_values": zeros(*source.input_shape or image_shape)}
    return {}


def _image_shape(config: Any) -> tuple[int, ...]:
    """Return the channels, height and width of the images that a config describes."""
    vision = getattr(config, "vision_config", None) or getattr(config, "encoder", config)
    size = getattr(vision, "image_size", IMAGE_SIDE)
    sides = (size, size) if isinstance(size, int) else size
    return (getattr(vision, "num_channels", 3), *sides)


def _inputs(model: Any, source: ModelSource, recipe: Recipe) -> dict[str, Any]:
    """Return the keyword arguments for one forward pass of the model, with inputs of zeros."""
    config, accepted = model.config, inspect.signature(model.forward).parameters
    tokens = torch.zeros(recipe.batch, recipe.seq_len, dtype=torch.long)
    inputs = _media_inputs(model, accepted, source, recipe)
    if model.main_input_name == "input_ids":
        inputs["input_ids"] = tokens
    if "decoder_input_ids" in accepted and config.is_encoder_decoder:
        length = min(recipe.target_length, getattr(config, "max_target_positions", recipe.target_length))
        inputs["decoder_input_ids"] = torch.zeros(recipe.batch, length, dtype=torch.long)
    generating = recipe.mode == "infer" and model.can_generate()
    if "logits_to_keep" in accepted:
        inputs["logits_to_keep"] = 1 if generating else 0  # 0 keeps the logits of every token
    # Some classes take use_cache among their other keyword arguments. Without it the config decides, and most have
    # the cache on in training too.
    if (generating or recipe.checkpointing) and {"use_cache", "cache", "past_key_values"} & set(accepted):
        inputs["use_cache"] = generating
    return inputs


def _run_forward(source: ModelSource, model: Any, recipe: Recipe) -> ForwardResult:
    """Run one forward pass of a transformers model on fake tensors. Return the cache in inference, or else a loss."""
    masks = transformers.masking_utils
    # Unable to see that fake positions only count up, transformers would build a mask for packed sequences.
    with mock.patch.object(masks, "find_packed_sequence_indices", lambda *_: None, create=True):
        if recipe.attention == "flash":  # sdpa stands in for flash attention, which builds no mask tensor
            masks.ALL_MASK_ATTENTION_FUNCTIONS["sdpa"] = lambda *_, **__: None
        try:
            output = model(**_inputs(model, source, recipe), return_dict=True)
        finally:
            if recipe.attention == "flash":
                del masks.ALL_MASK_ATTENTION_FUNCTIONS["sdpa"]
    if recipe.mode == "infer":
        return ForwardResult(cache=[output.get(name) for name in ("cache", "past_key_values", "cache_params")])
    logits = output.get("logits", output.get("prediction_logits"))
    if not isinstance(logits, torch.Tensor) or not needs_loss(recipe):
        return ForwardResult(sum_outputs(dict(output) if logits is None else logits), output=output)
    is_decoder = model.can_generate() and not model.config.is_encoder_decoder
    return ForwardResult(token_loss(logits, recipe, in_fp32=is_decoder))


def decoded(config: dict[str, Any]) -> Any:
    """Return a copy of a config in which each {"__float__": "Infinity"}, as transformers writes it, is a float."""
    return json.loads(
        json.dumps(config), object_hook=lambda fields: float(fields["__float__"]) if "__float__" in fields else fields
    )


def _config_and_class(source: ModelSource) -> tuple[Any, Any]:
    """Return the transformers config object and the model class for a source.

    A text-only class gets only the text part of a multimodal config. Raise UntraceableError if transformers lacks the
    class.
    """
    assert source.config
    transformers.logging.set_verbosity_error()
    settings = decoded({name: value for name, value in source.config.items() if name not in IGNORED_SETTINGS})
    model_type = settings["model_type"]
    if not isinstance(model_type, str) or model_type not in transformers.CONFIG_MAPPING:
        raise UntraceableError(f"transformers {transformers.__version__} does not know {model_type}.")
    config = transformers.CONFIG_MAPPING[model_type].from_dict(settings)
    model_class = _class_of(config)
    named_class = (config.architectures or [model_class.__name__])[0]
    if "auto_map" in source.config and str(named_class).lower() != model_class.__name__.lower():
        raise UntraceableError(f"The class {named_class} is the repository's own code, which is never run.")
    if getattr(config, "use_pretrained_backbone", False):  # its constructor would want the weights
        config.use_pretrained_backbone = False
    is_text_alone = type(getattr(config, "text_config", None)) is model_class.config_class
    return config.text_config if is_text_alone else config, model_class


def untie_output(model: Any) -> None:
    """Give the output layer a weight of its own, in place of the one that it shares with the embedding.

    T5 and some others are built with the two tied, and are untied only when a checkpoint is loaded.
    """
    output = model.get_output_embeddings()
    if output is not None and hasattr(output, "weight"):
        output.weight = torch.nn.Parameter(torch.empty_like(output.weight))


def _build_on_meta_device(source: ModelSource, model_class: Any, config: Any, attention: str | None) -> Any:
    """Build the model without memory for its weights, and untie its output layer if the real model's is untied."""
    with torch.device("meta"):
        model = model_class._from_config(config, attn_implementation=attention, dtype=torch.float32)
    shape, config_says_tied = source.shape, (source.config or {}).get("tie_word_embeddings")
    # gputop's own reading of the config, `shape`, decides if it knows this architecture.
    is_tied = shape.tied if shape and not shape.unknown else config_says_tied is not False
    if not is_tied:
        untie_output(model)
    return model


def describe_model(source: ModelSource) -> BuiltModel:
    """Build the model without running it, and return its complete config and its number of parameters."""
    config, model_class = _config_and_class(source)
    full_config = json.loads(config.to_json_string(use_diff=False)) | {"architectures": [model_class.__name__]}
    model = _build_on_meta_device(source, model_class, config, "eager")
    return BuiltModel(full_config, sum(parameter.numel() for parameter in model.parameters()))


def _build_with_attention(source: ModelSource, model_class: Any, config: Any, wants_fused: bool) -> tuple[Any, bool]:
    """Build the model with fused attention if that is wanted and it has any. Return it, and whether it is fused."""
    if not wants_fused:
        return _build_on_meta_device(source, model_class, config, "eager"), False
    if getattr(config, "attn_logit_softcapping", None):  # a fused kernel soft-caps scores at no cost in memory
        config.attn_logit_softcapping = None
    if model_class._supports_sdpa:  # left to itself, transformers takes sdpa for each part of the model that has it
        return _build_on_meta_device(source, model_class, config, None), True
    model = _build_on_meta_device(source, model_class, config, "eager")
    has_flash_attention = getattr(model_class, "_supports_attention_backend", False)
    if has_flash_attention:
        model.config._attn_implementation = "sdpa"  # it stands in for flash attention, as it saves the same tensors
    return model, has_flash_attention


def build_model(source: ModelSource, attention: str) -> TraceableModel:
    """Build the config's class in transformers without weights, and wrap it for a memory trace.

    `attention` is "eager", "sdpa" or "flash". A class without fused attention gets eager attention, and a note.
    """
    config, model_class = _config_and_class(source)
    wants_fused = attention != "eager"
    model, is_fused = _build_with_attention(source, model_class, config, wants_fused)
    has_attention = any("Attention" in type(layer).__name__ for layer in model.modules())
    lacks_fused = has_attention and wants_fused and not is_fused
    return TraceableModel(
        model,
        partial(_run_forward, source),
        model_class.__name__,
        kind="transformers",
        notes=(f"{model_class.__name__} has only eager attention.",) if lacks_fused else (),
        reads_tokens=model.main_input_name != "pixel_values" or config.is_encoder_decoder,
        generates=model.can_generate() and not config.is_encoder_decoder,
        layer_kinds=getattr(config.get_text_config(), "layer_types", None) or (),
    )
