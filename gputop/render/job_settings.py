"""A job's settings, with the labels and wording that `diff` and `report` show."""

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
    "parameters": "Parameters",
    "trainable_parameters": "Parameters trained",
    "sample_shape": "Sample shape",
    "optimizer": "Optimizer",
    "ranks": "Ranks",
    "batch_size": "Batch size",
    "accumulation_steps": "Accumulation",
    "precision": "Precision",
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


def in_words(name: str, value: Value) -> str:
    """Write the value of the setting with that name for people to read."""
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, int) and name.endswith("parameters"):
        return f"{value:,}"
    if value is None:
        return "not given"
    return printable(str(value)[:COMMIT_DIGITS] if name == "git_commit" else str(value))
