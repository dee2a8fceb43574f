"""Evidence from a job's settings."""

import re
from typing import TYPE_CHECKING

from gputop.advisor.evidence.kind import EvidenceKind, Redactor
from gputop.commandline import PRECISIONS, billions_in_name
from gputop.samples import Sample
from gputop.samples.model import ModelDimensions
from gputop.samples.settings import JobSettings, Option, Setting

if TYPE_CHECKING:
    from gputop.advisor.session.state import HostState

_PUBLIC_FIELDS = {
    JobSettings: "program libraries models",
    ModelDimensions: " ".join(ModelDimensions._fields),
    Setting: "name",
    Option: "setting form vocabulary value is_given is_deepspeed",
}
_SIZES = ("batch_size", "accumulation_steps", "global_batch_size", "seq_len", "lora_rank")
_SWITCHES = ("batch_is_global", "tf32", "gradient_checkpointing", "trains")
_PUBLIC_PLACE = (
    r"command line|accelerate launch|the model's config\.json|default of [\w' -]+|\$(?:ACCELERATE|FSDP)_[A-Z_]+"
)
_PUBLIC_OPTIMIZER = r"(?:paged|fused|torch|bnb|[0-9]+bit|adamw?|adafactor|sgd|lion|lamb|muon|rmsprop|_)+"


def _anonymous_place(place: str, redactor: Redactor) -> str:
    """Return a source or a place with an alias for the name of its file, such as "file-1.yml:5"."""
    if re.fullmatch(_PUBLIC_PLACE, place):
        return place
    parts = re.fullmatch(r"(default in )?(.*?)((?:\.(?:ya?ml|json|toml|py))?(?::[0-9]+)?)", place, re.DOTALL)
    assert parts  # every part of the pattern may be empty
    return f"{parts[1] or ''}{redactor.alias('file', parts[2])}{parts[3]}"


def _anonymous_setting(setting: Setting, redactor: Redactor) -> Setting:
    """Return a setting with an alias for its file. Of a model's name only its size is kept."""
    value = setting.value
    if setting.name == "model":
        billions = billions_in_name(str(value))
        value = redactor.alias("model", str(value)) + (f"-{billions:g}B" if billions else "")
    elif setting.name == "optimizer" and not re.fullmatch(_PUBLIC_OPTIMIZER, str(value)):
        value = redactor.alias("optimizer", str(value))
    return redactor.keep_public(setting, value=value, source=_anonymous_place(setting.source, redactor))


def _anonymize(record: JobSettings, redactor: Redactor) -> JobSettings:
    """Return a job's settings with aliases for the job, its files and its model."""
    # An option's form is made of known words, except where it has a YAML anchor or the name of a torchtune model.
    options = [option for option in record.options if "&" not in option.form and "_component_" not in option.form]
    return redactor.keep_public(
        record,
        job=redactor.alias("job", record.job),
        settings=tuple(_anonymous_setting(setting, redactor) for setting in record.settings),
        options=tuple(redactor.keep_public(one, place=_anonymous_place(one.place, redactor)) for one in options),
    )


def _is_possible(setting: Setting) -> bool:
    """Return whether a setting has the kind of value that the rules expect. A snapshot may come from anywhere."""
    if setting.name == "precision":
        return setting.value in PRECISIONS
    if setting.name in _SIZES:
        return type(setting.value) is int and setting.value > 0
    if setting.name == "workers":
        return type(setting.value) is int
    return type(setting.value) is (bool if setting.name in _SWITCHES else str)


def _add_to_session(state: "HostState", sample: Sample) -> bool:
    """Give each job its latest record. The rules need not run at once."""
    for record in sample.settings:
        job = state.jobs.get(record.job)
        if job and job.settings_record != record:
            job.settings_record = record._replace(settings=tuple(filter(_is_possible, record.settings)))
    return False


SETTINGS = EvidenceKind(
    field="settings",
    record_type=JobSettings,
    snapshot_parts={"settings": JobSettings},
    public_fields=_PUBLIC_FIELDS,
    anonymize=_anonymize,
    fold=_add_to_session,
)
