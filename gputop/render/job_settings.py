"""A job's settings, with the labels and wording that `diff` and `report` show."""

from gputop.advisor.session.job import Job
from gputop.privacy.redact import printable
from gputop.samples import ProbeFacts

Value = str | float | None
LABELS = {
    "gpu": "GPU",
    "gpu_memory_gib": "GPU memory, GiB",
    "gpu_count": "GPU count",
    "host": "Host",
    "driver": "Driver",
    "cuda": "CUDA",
    "power_limit_w": "Power limit, W",
    "device": "Device",
    "torch": "PyTorch",
    "workload": "Workload",
    "model": "Model",
    "seq_len": "Sequence length",
    "parameters": "Parameters",
    "trainable_parameters": "Parameters trained",
    "sample_shape": "Sample shape",
    "optimizer": "Optimizer",
    "ranks": "Ranks",
    "batch_size": "Batch size",
    "accumulation_steps": "Accumulation",
    "global_batch_size": "Global batch",
    "precision": "Precision",
    "weights_dtype": "Weights",
    "gradient_checkpointing": "Checkpointing",
    "attention": "Attention",
    "quantization": "Quantization",
    "adapter": "Adapter",
    "lora_rank": "LoRA rank",
    "sharding": "Sharding",
    "workers": "Workers",
    "pin_memory": "Pinned memory",
    "persistent_workers": "Persistent workers",
    "threads": "Threads",
    "compiled": "Compiled",
    "cudnn_benchmark": "cudnn.benchmark",
    "git_commit": "Git commit",
    "command": "Command",
}
COMMIT_DIGITS = 12


def measured_settings(facts: ProbeFacts) -> dict[str, Value]:
    """Return the settings that gputop's probe saw inside a PyTorch job, by their names in `LABELS`."""
    settings = {name: value for name, value in facts._asdict().items() if name in LABELS}
    settings["ranks"] = facts.world_size or 1
    settings["sample_shape"] = " × ".join(map(str, facts.batch_shape[1:])) or None  # the first dimension is the batch
    return {name: value for name, value in settings.items() if value is not None}


def read_settings(job: Job) -> dict[str, Value]:
    """Return the settings that were read from a job's command line and files, by their names in `LABELS`."""
    return {setting.name: setting.value for setting in job.settings.known if setting.name in LABELS}


def in_words(name: str, value: Value) -> str:
    """Write the value of the setting with that name for people to read."""
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, int) and name.endswith("parameters"):
        return f"{value:,}"
    if value is None:
        return "not given"
    if (name, value) == ("adapter", "full"):
        return "none"
    return printable(str(value)[:COMMIT_DIGITS] if name == "git_commit" else str(value))
