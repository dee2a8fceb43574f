"""Write changes of a job's settings as lines to paste, in the job's own dialect."""

import json
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gputop.samples.settings import JobSettings, Option, Value
from gputop.settings.entry import NULL
from gputop.settings.spellings import VOCABULARIES

_ALL_SWITCHES_OFF = ("fp32", "none", "full", False)  # the values that a setting has when no switch sets it


class Edit(NamedTuple):
    """One line to paste. It replaces the option of the same name, or is added if there is none."""

    place: str  # "command line", "accelerate launch", "qlora.yml:5", or "qlora.yml" for a new key
    text: str
    is_removal: bool = False  # `text` is not to be pasted, but says which flag to remove


def edits_for(record: JobSettings, changes: Mapping[str, Value]) -> list[Edit] | None:
    """Return the edits that give settings these values, or None if one cannot be written in the job's dialect."""
    if _breaks_global_batch(record, changes):
        return None
    edits = []
    for name, value in _with_companions(record, changes).items():
        options = [option for option in record.options if option.setting == name]
        if record.value(name) == value:
            continue
        if not options and _follows_by_itself(record, name):
            continue
        own = _set(value, [option for option in options if not option.is_deepspeed])
        in_deepspeed = _set(value, [option for option in options if option.is_deepspeed])
        if own is None and in_deepspeed is None:
            return None
        edits += [*(own or ()), *(in_deepspeed or ())]
    return list(dict.fromkeys(edits))


def _breaks_global_batch(record: JobSettings, changes: Mapping[str, Value]) -> bool:
    """Return whether the job states its batch, accumulation and global batch, and the changes make them disagree."""
    batch, steps = record.value("batch_size"), record.value("accumulation_steps")
    if not (record.get("global_batch_size") and batch and steps):
        return False
    new_batch, new_steps = changes.get("batch_size", batch), changes.get("accumulation_steps", steps)
    return int(new_batch) * int(new_steps) != int(batch) * int(steps)


def _follows_by_itself(record: JobSettings, name: str) -> bool:
    """Return whether a setting that has no option of its own follows from the change of another."""
    if name == "accumulation_steps":  # the program works it out from the global batch
        return record.get("global_batch_size") is not None
    has_qlora_option = any(option.value == "qlora" for option in record.options)
    return name == "quantization" and has_qlora_option and record.get("quantization") is not None


def _with_companions(record: JobSettings, changes: Mapping[str, Value]) -> dict[str, Value]:
    """Return the changes as the job's options need them, with those that must go along."""
    changes = dict(changes)
    has_option = {option.setting for option in record.options}
    precision = changes.get("precision")
    if precision == "tf32" and "tf32" in has_option:
        del changes["precision"]
        changes["tf32"] = True
    elif precision in ("fp16", "bf16") and "amp" in has_option and "precision" not in has_option:
        del changes["precision"]
        changes["amp"] = True
        if "amp_dtype" in has_option or precision == "bf16":
            changes["amp_dtype"] = precision
    if changes.get("quantization") == "none" and record.value("quantization") != "none":
        if any(option.value == "qlora" for option in record.options):
            changes["adapter"] = "lora"
        if record.program == "TRL" and record.value("weights_dtype") in (None, "fp32"):  # it would load them in fp32
            changes.setdefault("weights_dtype", "fp16" if record.value("precision") == "fp16" else "bf16")
    return changes


def _set(value: Value, options: Sequence[Option]) -> list[Edit] | None:
    """Return the edits that make these options of one setting give `value`, or None if they cannot."""
    edits, is_reached = [], False
    for option in options:
        if option.value is None:
            continue
        word = _word_for(value, option.vocabulary)
        is_reached |= word is not None or value in _ALL_SWITCHES_OFF
        if word is None and not option.vocabulary.endswith("switch"):
            return None
        if option.value != value:
            edits.append(_edit(option, word or "false"))
    if is_reached:
        return edits
    unused = sorted((option for option in options if option.value is None), key=lambda option: not option.is_given)
    for option in unused:
        word = _word_for(value, option.vocabulary)
        if word is not None and (word != "false" or "{}" in option.form):
            return [*edits, _edit(option, word)]
    return None


def _word_for(value: Value, vocabulary: str) -> str | None:
    """Return the word by which a vocabulary says `value`, or None if it has none."""
    if vocabulary in ("count", "size"):
        return str(value)
    return next((word for word, meaning in VOCABULARIES.get(vocabulary, {}).items() if meaning == value), None)


def _edit(option: Option, word: str) -> Edit:
    """Return the edit that gives an option the value `word`."""
    flag = option.form.removesuffix("{}").rstrip(" =")
    takes_no_value = "{}" not in option.form
    if takes_no_value and word == "true" and not flag.startswith(("--no-", "--no_")):
        return Edit(option.place, flag)
    if takes_no_value or (word == NULL and flag.startswith("-")):
        return Edit(option.place, f"remove {flag}", is_removal=True)
    return Edit(option.place, option.form.replace("{}", _literal(word, option.place)))


def _literal(word: str, place: str) -> str:
    """Return a word as a value in the language of the file at `place`."""
    ending = place.lower().partition(":")[0].rpartition(".")[2]
    if ending not in ("py", "json", "toml"):
        return word
    value = json.loads(word) if word.isdigit() or word in ("true", "false", NULL) else word
    return repr(value) if ending == "py" else json.dumps(value)
