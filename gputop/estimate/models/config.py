"""Turn a Hugging Face config into a Shape, and say so where the formula cannot vouch for it."""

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
SAME_COUNT = 0.005  # a plain transformer explains a count of parameters if it is within this share of it


def text_part(config: Config) -> Config:
    """Return the config of the language model in a model that also sees or hears, or else the config itself."""
    return next((config[key] for key in _TEXT_PARTS if isinstance(config.get(key), dict)), config)


def architecture_of(config: Config) -> str:
    names = config.get("architectures")
    return str(names[0]) if isinstance(names, list) and names else ""


def has_tower(config: Config) -> bool:
    """Say whether this is a language model that takes images or sound beside its text, and may get none."""
    architecture = architecture_of(config)
    if config.get("model_type") in _WRAPPERS_WITH_TEXT_CLASS and architecture.endswith("ForCausalLM"):
        return False
    generates = bool(_GENERATES.search(architecture)) or config.get("model_type") in list(WRAPPERS)
    return generates and any(isinstance(config.get(key), dict) for key in _TOWER_PARTS)


def shape_of(config: Config, name: str, parameters: int | None = None) -> Shape:
    """Return the dimensions of a model. Where the formula cannot count it, they are a guess and `unknown` says why.

    `parameters` is the true count, if there is one. A model of an unknown type is then taken as the Llama-like
    decoder that has so many, if there is such a decoder.
    """
    try:
        shape = _known_shape(config, name)
    except UnknownArchitectureError as error:
        plain = _plain_decoder(config, name, parameters) if parameters else None
        shape = plain or _guessed_shape(config, name)._replace(unknown=str(error))
        shape = shape._replace(parameters=parameters or shape.parameters)
    return shape._replace(quantized=stored_quantization(config))


def _known_shape(config: Config, name: str) -> Shape:
    model_type = str(config.get("model_type", ""))
    if model_type not in FAMILIES and model_type not in WRAPPERS:
        problem = f"does not know the model type {model_type:.40}" if model_type else "needs the config's model_type"
        raise UnknownArchitectureError(f"The formula {problem}.")
    _refuse_other_class(config, model_type)
    if model_type in WRAPPERS:
        return _wrapped_shape(config, Keys(config, model_type, name))
    keys = Keys(config, model_type, name)
    shape = read_shape(keys, FAMILIES[model_type])
    if keys.get("decoder_vocab_size", shape.vocabulary) != shape.vocabulary:
        raise UnknownArchitectureError("The formula does not know a decoder with a vocabulary of its own.")
    if shape.encoder_layers and shape.context and not (shape.tied or shape.encoder_tokens):
        raise UnknownArchitectureError(
            "The formula does not know an encoder and a decoder with embeddings of their own."
        )
    keys.refuse_unread()
    return shape


def _refuse_other_class(config: Config, model_type: str) -> None:
    """Raise UnknownArchitectureError if the config names a class that is not the usual model of its type."""
    architecture = architecture_of(config)
    is_own = architecture.lower().startswith(known_types()[model_type]["class_prefix"].lower())
    is_other_code = "auto_map" in config and not is_own
    has_two_halves = model_type in FAMILIES and FAMILIES[model_type].encoder_decoder
    lacks_a_half = has_two_halves and not architecture.endswith(("ForConditionalGeneration", "Model"))
    if architecture and (is_other_code or lacks_a_half or not _KNOWN_HEADS.search(architecture)):
        raise UnknownArchitectureError(f"The formula does not know the class {architecture:.60}.")


def _wrapped_shape(config: Config, outer: Keys) -> Shape:
    """Return the language model of a known wrapper, with its towers."""
    wrapper, text = WRAPPERS[outer.type], config.get("text_config")
    is_flat = text is None and outer.type in ("qwen2_vl", "qwen2_5_vl")  # their older configs have no text_config
    if not (is_flat or isinstance(text, dict)):
        raise UnknownArchitectureError("The config has no text_config, which gives the size of the language model.")
    text = text if isinstance(text, dict) else config | {"model_type": wrapper.text_type}
    text_type = str(text.get("model_type", wrapper.text_type))
    text_type = wrapper.text_type if text_type == outer.type else text_type
    if text_type not in FAMILIES:
        raise UnknownArchitectureError(f"The formula does not know the model type {text_type:.40}.")
    is_text_alone = outer.type in _WRAPPERS_WITH_TEXT_CLASS and architecture_of(config).endswith("ForCausalLM")
    by_outer, by_text = outer.get("tied"), Keys(text, text_type, outer.name).get("tied")
    stated = config.get("tie_word_embeddings", by_text)
    ties = {"outer": by_outer, "text": by_text, "either": by_outer or by_text, "stated": stated}
    tied = by_text if is_text_alone else ties[wrapper.tied_by]
    head = {key: config[key] for key in ("architectures", "id2label", "num_labels") if key in config}
    keys = Keys(text | head | {"tie_word_embeddings": tied}, text_type, outer.name)
    shape = read_shape(keys, FAMILIES[text_type])
    # The image's place in the prompt, and copies of the language model's keys, change nothing.
    for each in (keys, outer):
        each.skip("vision_config text_config vision_feature_select_strategy image_seq_length mm_tokens_per_image")
    outer.skip("audio_config vocab_size hidden_size head_dim")
    keys.refuse_unread()
    if is_text_alone:
        return shape
    tower = _known_towers(config, outer, shape.hidden)
    outer.refuse_unread()
    return shape._replace(parameters=shape.parameters + (tower.parameters if tower else 0), tower=tower)


def _known_towers(config: Config, outer: Keys, text_hidden: int) -> Shape | None:
    """Return the image tower, whose `parameters` include those of an audio tower."""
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


def _generic_keys(config: Config, name: str, **changed: Any) -> tuple[Keys, Family]:
    """Return the keys of the language model as they are written, and the family that they suggest."""
    text = text_part(config)
    outer = {key: config[key] for key in ("tie_word_embeddings", "architectures") if key in config}
    model_type = str(text.get("model_type", ""))
    usual = LLAMA if any("rms" in key or "rope" in key for key in text) else CLASSIC
    family = FAMILIES.get(model_type, usual._replace(encoder_decoder=bool(text.get("is_encoder_decoder"))))
    return Keys(outer | text | changed, model_type if model_type in FAMILIES else "", name), family


def _guessed_shape(config: Config, name: str) -> Shape:
    """Return dimensions that are good enough to choose a trace's defaults and to guide its search."""
    keys, family = _generic_keys(config, name, layer_types=None, per_layer_config=None, use_sliding_window=False)
    shape = read_shape(keys, family)._replace(
        fused_attention=FUSED_ATTENTION.get(str(text_part(config).get("model_type")), "sdpa")
    )
    parts = [config[key] for key in _TOWER_PARTS if isinstance(config.get(key), dict)] if has_tower(config) else []
    return shape._replace(tower=towers.tower_shape(Keys(parts[0], "", name)) if parts else None)


def _plain_decoder(config: Config, name: str, parameters: int) -> Shape | None:
    """Return the Llama-like decoder that has this config's dimensions and so many parameters, if there is one.

    Older decoders, with two matrices in the MLP, differ too much in what else they keep for a count to identify them.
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
        if keys.get("activation") in _GATE_ACTIVATIONS and abs(shape.parameters / parameters - 1) < SAME_COUNT:
            return shape
    return None
