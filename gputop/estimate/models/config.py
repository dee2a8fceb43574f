"""Turn a Hugging Face config into a Shape, and say why if the memory formula cannot count that model."""

import re
from typing import Any

from gputop.errors import GputopError
from gputop.estimate.models import towers
from gputop.estimate.models.dimensions import read_shape
from gputop.estimate.models.families import AUDIO_TYPE, CLASSIC, FAMILIES, FUSED_ATTENTION, LLAMA, WRAPPERS, Family
from gputop.estimate.models.keys import Keys, UnknownArchitectureError, known_types
from gputop.estimate.models.quantization import stored_quantization
from gputop.estimate.models.shape import Shape

Config = dict[str, Any]
_TEXT_PARTS = ("text_config", "llm_config", "language_config")
_TOWER_PARTS = ("vision_config", "audio_config")
_GENERATES = re.compile("CausalLM|LMHead|ConditionalGeneration")
# The ends of the names of the classes that the formula counts. Others have heads that it does not know.
_KNOWN_HEADS = re.compile(
    r"(ForCausalLM|LMHeadModel|ForMaskedLM|ForConditionalGeneration|ForPreTraining|Classification|QuestionAnswering"
    r"|Decoder|(?<!Encoder)Model)$"
)
# These wrappers also have a `ForCausalLM` class, which leaves the towers out.
_WRAPPERS_WITH_TEXT_CLASS = ("gemma3", "gemma4", "llama4", "qwen3_5", "qwen3_5_moe")
_GATE_ACTIVATIONS = ("silu", "swish", "gelu_pytorch_tanh")
COUNT_TOLERANCE = 0.005  # a Llama-like decoder matches a true count of parameters if it is within this share


def text_part(config: Config) -> Config:
    """Return the config of the language model in a model that also sees or hears, or else the config itself."""
    return next((config[key] for key in _TEXT_PARTS if isinstance(config.get(key), dict)), config)


def architecture_of(config: Config) -> str:
    """Return the class that the config names, such as "LlamaForCausalLM", or "" if it names none."""
    names = config.get("architectures")
    return str(names[0]) if isinstance(names, list) and names else ""


def _is_text_only_class(config: Config) -> bool:
    """Say whether the config of a multimodal model names the class that loads its language model alone."""
    return config.get("model_type") in _WRAPPERS_WITH_TEXT_CLASS and architecture_of(config).endswith("ForCausalLM")


def has_tower(config: Config) -> bool:
    """Say whether this is a language model with an image or audio encoder (a "tower")."""
    if _is_text_only_class(config):
        return False
    is_known_wrapper = config.get("model_type") in list(WRAPPERS)  # a list, as a bad config's value may be unhashable
    generates_text = is_known_wrapper or bool(_GENERATES.search(architecture_of(config)))
    return generates_text and any(isinstance(config.get(key), dict) for key in _TOWER_PARTS)


def shape_of(config: Config, name: str, parameters: int | None = None) -> Shape:
    """Return the dimensions of the model that a Hugging Face config describes.

    If gputop's memory formula does not know the architecture, they are a guess, and their `unknown` says why. But if
    `parameters`, the true count, is given and a Llama-like decoder would have that many, the model is taken to be one.
    """
    try:
        shape = _known_shape(config, name)
    except UnknownArchitectureError as error:
        llama_like = _matching_llama_shape(config, name, parameters) if parameters else None
        shape = llama_like or _guessed_shape(config, name)._replace(unknown=str(error))
        shape = shape._replace(parameters=parameters or shape.parameters)
    return shape._replace(quantized=stored_quantization(config))


def _known_shape(config: Config, name: str) -> Shape:
    """Return the exact dimensions of a model of a known type. Raise UnknownArchitectureError for any other model.

    WRAPPERS lists the known multimodal types, and FAMILIES the others.
    """
    model_type = str(config.get("model_type", ""))
    if model_type not in FAMILIES and model_type not in WRAPPERS:
        problem = f"does not know the model type {model_type:.40}" if model_type else "needs the config's model_type"
        raise UnknownArchitectureError(f"The formula {problem}.")
    _refuse_other_class(config, model_type)
    if model_type in WRAPPERS:
        return _multimodal_shape(config, Keys(config, model_type, name))
    keys = Keys(config, model_type, name)
    shape = read_shape(keys, FAMILIES[model_type])
    if keys.get("decoder_vocab_size", shape.vocabulary) != shape.vocabulary:
        raise UnknownArchitectureError("The formula does not know a decoder with a vocabulary of its own.")
    is_bart_like = shape.encoder_layers and shape.context and not shape.encoder_tokens  # not T5, and not Whisper
    if is_bart_like and not shape.tied:
        raise UnknownArchitectureError(
            "The formula does not know an encoder and a decoder with embeddings of their own."
        )
    keys.refuse_unread()
    return shape


def _refuse_other_class(config: Config, model_type: str) -> None:
    """Raise UnknownArchitectureError if the config names a class that is not the usual model of its type."""
    if not (architecture := architecture_of(config)):
        return
    is_transformers_class = architecture.lower().startswith(known_types()[model_type]["class_prefix"].lower())
    is_remote_code = "auto_map" in config and not is_transformers_class
    is_encoder_decoder = model_type in FAMILIES and FAMILIES[model_type].encoder_decoder
    is_only_one_half = is_encoder_decoder and not architecture.endswith(("ForConditionalGeneration", "Model"))
    if is_remote_code or is_only_one_half or not _KNOWN_HEADS.search(architecture):
        raise UnknownArchitectureError(f"The formula does not know the class {architecture:.60}.")


def _multimodal_shape(config: Config, outer: Keys) -> Shape:
    """Return the dimensions of a known multimodal model: its language model, with its image and audio encoders.

    `outer` reads the top level of `config`. `refuse_unread` raises UnknownArchitectureError for any key that may change
    the model's size, and that was neither read nor skipped.
    """
    text_config, text_type = _language_model_config(config, outer.type)
    tied = _is_output_tied(config, outer, Keys(text_config, text_type, outer.name))
    head = {key: config[key] for key in ("architectures", "id2label", "num_labels") if key in config}
    text = Keys(text_config | head | {"tie_word_embeddings": tied}, text_type, outer.name)
    shape = read_shape(text, FAMILIES[text_type])
    # The image's place in the prompt, and copies of the language model's keys, change no size.
    for keys in (text, outer):
        keys.skip("vision_config text_config vision_feature_select_strategy image_seq_length mm_tokens_per_image")
    outer.skip("audio_config vocab_size hidden_size head_dim")
    text.refuse_unread()
    if _is_text_only_class(config):
        return shape
    tower = _known_towers(config, outer, shape.hidden)
    outer.refuse_unread()
    return shape._replace(parameters=shape.parameters + (tower.parameters if tower else 0), tower=tower)


def _language_model_config(config: Config, wrapper_type: str) -> tuple[Config, str]:
    """Return the config of a multimodal model's language model, and its type, which must be a known one."""
    usual_type, text_config = WRAPPERS[wrapper_type].text_type, config.get("text_config")
    if text_config is None and wrapper_type in ("qwen2_vl", "qwen2_5_vl"):  # their older configs are not nested
        text_config = config | {"model_type": usual_type}
    if not isinstance(text_config, dict):
        raise UnknownArchitectureError("The config has no text_config, which gives the size of the language model.")
    text_type = str(text_config.get("model_type", usual_type))
    if text_type == wrapper_type:
        text_type = usual_type
    if text_type not in FAMILIES:
        raise UnknownArchitectureError(f"The formula does not know the model type {text_type:.40}.")
    return text_config, text_type


def _is_output_tied(config: Config, outer: Keys, text: Keys) -> Any:
    """Return a multimodal model's tie_word_embeddings.

    `outer` reads the top level of its config, and `text` its language model's part. Which of them decides depends on
    the model type, and is recorded in `tied_by`.
    """
    by_outer, by_text = outer.get("tied"), text.get("tied")
    if _is_text_only_class(config):
        return by_text
    values = {
        "outer": by_outer,
        "text": by_text,
        "either": by_outer or by_text,
        "stated": config.get("tie_word_embeddings", by_text),
    }
    return values[WRAPPERS[outer.type].tied_by]


def _known_towers(config: Config, outer: Keys, text_hidden: int) -> Shape | None:
    """Return the dimensions of a multimodal model's image encoder, or None if it has no image or audio encoder.

    Their `parameters` include those of any audio encoder. `outer` reads the top level of `config`, and `text_hidden` is
    the width of the language model. Raise UnknownArchitectureError for an encoder that cannot be counted exactly.
    """
    vision, audio = (config.get(key) for key in _TOWER_PARTS)
    vision_type = WRAPPERS[outer.type].vision_type
    if outer.type == "gemma4" and vision is None and audio is None:
        return None
    if not isinstance(vision, dict):
        raise UnknownArchitectureError("The config has no vision_config, which gives the size of the image encoder.")
    stated_type = str(vision.get("model_type", vision_type))
    if outer.type in ("llava", "paligemma", "mistral3"):  # these take a tower of any type
        if stated_type not in ("clip_vision_model", "siglip_vision_model", "pixtral"):
            raise UnknownArchitectureError(f"The formula does not know the image encoder {stated_type:.40}.")
        vision_type = stated_type
    keys = Keys(vision, vision_type, outer.name)
    if (tower := towers.tower_shape(keys)) is None:
        raise UnknownArchitectureError("The config's vision_config lacks a dimension of the image encoder.")
    parameters = towers.image_tower_parameters(outer, keys, tower, text_hidden)
    keys.skip("vision_feature_layer")
    keys.refuse_unread()
    if isinstance(audio, dict):
        keys = Keys(audio, AUDIO_TYPE, outer.name)
        parameters += towers.audio_tower_parameters(keys, text_hidden)
        keys.refuse_unread()
    return tower._replace(parameters=parameters)


def _generic_keys(config: Config, name: str, **overrides: Any) -> tuple[Keys, Family]:
    """Return a reader for the language model's keys in a config of any type, and that model's family.

    An unknown type is taken to be like Llama if a key mentions RMS norm or RoPE, and otherwise like BERT and GPT-2.
    """
    text = text_part(config)
    inherited = {key: config[key] for key in ("tie_word_embeddings", "architectures") if key in config}
    merged, model_type = inherited | text | overrides, str(text.get("model_type", ""))
    if model_type in FAMILIES:
        return Keys(merged, model_type, name), FAMILIES[model_type]
    family = LLAMA if any("rms" in key or "rope" in key for key in text) else CLASSIC
    return Keys(merged, "", name), family._replace(encoder_decoder=bool(text.get("is_encoder_decoder")))


def _guessed_shape(config: Config, name: str) -> Shape:
    """Guess the dimensions of a model whose architecture gputop's memory formula does not know.

    They need only be good enough to set up a trace, which finds the memory by running the model's own code.
    """
    keys, family = _generic_keys(config, name, layer_types=None, per_layer_config=None, use_sliding_window=False)
    fused_attention = FUSED_ATTENTION.get(str(text_part(config).get("model_type")), "sdpa")
    shape = read_shape(keys, family)._replace(fused_attention=fused_attention)
    if not has_tower(config):
        return shape
    tower_config = next(config[key] for key in _TOWER_PARTS if isinstance(config.get(key), dict))
    return shape._replace(tower=towers.tower_shape(Keys(tower_config, "", name)))


def _matching_llama_shape(config: Config, name: str, parameters: int) -> Shape | None:
    """Return the Llama-like decoder with this config's dimensions, if it has about `parameters` parameters.

    Only a gated MLP is tried. Older decoders, without one, differ too much in their activations for a count of
    parameters to identify them.
    """
    architecture = architecture_of(config)
    is_decoder = architecture.endswith("ForCausalLM") or not architecture
    if not is_decoder or text_part(config) is not config or config.get("is_encoder_decoder"):
        return None
    for tied in (False, True):
        keys, _ = _generic_keys(config, name, tie_word_embeddings=tied)
        try:
            shape = read_shape(keys, LLAMA)
            keys.refuse_unread()
        except GputopError:
            return None
        if keys.get("activation") in _GATE_ACTIVATIONS and abs(shape.parameters / parameters - 1) < COUNT_TOLERANCE:
            return shape
    return None
