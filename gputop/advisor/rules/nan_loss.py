"""A job whose logged loss has turned NaN or infinite, so that it learns nothing while it runs on."""

from collections.abc import Mapping

from gputop.advisor.advice import Advice
from gputop.advisor.observation import Observation

RULE = "nan-loss"


def nan_loss(observation: Observation, earlier: Mapping[str, Advice]) -> Advice | None:
    """Warn if the last few losses in the job's output were all NaN or infinite."""
    progress = observation.job.progress if observation.job else None
    if progress is None or progress.record.nan_since_step is None:
        return None
    source = f" in {progress.source}" if progress.source else ""
    uses_fp16 = observation.stated_precision == "fp16"
    remedies = "bf16 in place of fp16, a lower learning rate" if uses_fp16 else "a lower learning rate"
    return Advice(
        RULE,
        "warning",
        "Stop the job: its loss has turned NaN or infinite",
        (f"no loss{source} has been finite since at least step {progress.record.nan_since_step:,}",),
        f"Restart from a checkpoint from before that, with {remedies} or gradient clipping. Check the data there too.",
        confidence="high",
        grade="job",
    )
