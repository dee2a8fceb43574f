"""Read the settings that a job gives to accelerate and DeepSpeed, and not to its own script."""

from collections.abc import Sequence

from gputop.settings.command import read_arguments
from gputop.settings.entry import UNREADABLE, Entry
from gputop.settings.sources import Sources
from gputop.settings.spellings import spelled

LAUNCHER = "accelerate launch"
_DEEPSPEED_CONFIG_KEYS = (
    *("deepspeed", "deepspeed_config", "ds_config", "deepspeed_config_file", "deepspeed_config.deepspeed_config_file"),
    "accelerate_deepspeed_config_file",
)
# Flags of `accelerate launch`, keys of its config file, and the variables that it sets, all in lower case.
ACCELERATE_SPELLINGS = {
    **spelled("precision", "mixed_precision accelerate_mixed_precision", "launcher precision"),
    **spelled("sharding", "zero_stage deepspeed_config.zero_stage accelerate_deepspeed_zero_stage", "ZeRO stage"),
    **spelled("sharding", "use_fsdp accelerate_use_fsdp", "fsdp switch"),
    **spelled("sharding", "fsdp_config.fsdp_version", "FSDP version"),
}
# These take effect whatever the script says, so a script that says otherwise leaves the setting in doubt.
DEEPSPEED_SPELLINGS = {
    **spelled("batch_size", "train_micro_batch_size_per_gpu", "size", "auto"),
    **spelled("global_batch_size", "train_batch_size", "size", "auto"),
    **spelled("accumulation_steps", "gradient_accumulation_steps", "size", "auto"),
    **spelled("accumulation_steps", "deepspeed_config.gradient_accumulation_steps", "size", "auto"),
    **spelled("accumulation_steps", "accelerate_gradient_accumulation_steps", "size", "auto"),
    **spelled("precision", "bf16.enabled bfloat16.enabled", "bf16 switch", "auto"),
    **spelled("precision", "fp16.enabled", "fp16 switch", "auto"),
    **spelled("sharding", "zero_optimization.stage", "ZeRO stage", "auto"),
    **spelled("gradient_checkpointing", "fsdp_activation_checkpointing", "on switch"),
    **spelled("gradient_checkpointing", "fsdp_config.fsdp_activation_checkpointing", "on switch"),
}


def accelerate_entries(sources: Sources) -> tuple[list[Entry], list[Entry], list[Entry]]:
    """Return the entries of accelerate's flags, its config file and its variables, in order of precedence."""
    environment = sources.invocation.environment
    variables = [
        Entry(name, text, f"${name}") for name, text in environment.items() if name.startswith(("ACCELERATE_", "FSDP_"))
    ]
    launches = [command.accelerate_arguments for command in sources.commands]
    arguments = next((launch for launch in launches if launch is not None), None)
    if arguments is None:
        return [], [], variables
    flags = [entry._replace(place=LAUNCHER) for entry in read_arguments(arguments, ACCELERATE_SPELLINGS)]
    path = next((entry.text for entry in flags if entry.key == "config_file"), None)
    config = sources.read_config(path) if path else None
    if config is None and not variables:  # a config that was not read, such as the default one, may set the precision
        config = [Entry("mixed_precision", UNREADABLE, LAUNCHER)]
    return flags, list(config or ()), variables


def deepspeed_entries(sources: Sources, stated: Sequence[Entry]) -> list[Entry]:
    """Return the entries of the DeepSpeed config that one of the `stated` entries names, if it can be read."""
    named = (entry for entry in stated if entry.key in _DEEPSPEED_CONFIG_KEYS and entry.is_set and entry.text != "true")
    path = next((entry.text for entry in named), None)
    return list(sources.read_config(path) or ()) if path else []
