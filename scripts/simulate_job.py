"""An invented fine-tuning job with all that gputop reads from inside one, for the demo. Nothing here is measured."""

from collections.abc import Iterator

from gputop.estimate.models.config import shape_of
from gputop.estimate.models.stored import to_record
from gputop.samples import Sample
from gputop.samples.progress import OPTIMIZER_STEPS, JobProgress
from gputop.samples.settings import JobSettings
from gputop.samples.stacks import JobStacks, Place
from gputop.settings.resolve import read_settings
from gputop.settings.sources import Invocation
from scripts.simulate import A100, START_S, Work, level, simulate, square

COMMAND, PID = "python -m axolotl.cli.train qlora.yml", 4200
CONFIG = """base_model: meta-llama/Llama-3.1-8B
load_in_4bit: true
adapter: qlora
sequence_len: 512
micro_batch_size: 2
gradient_accumulation_steps: 8
bf16: auto
gradient_checkpointing: true
lora_r: 16
"""
MODEL = {
    "model_type": "llama",
    "num_hidden_layers": 32,
    "hidden_size": 4096,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "intermediate_size": 14336,
    "vocab_size": 128256,
    "tie_word_embeddings": False,
}
STEP_S, WORKING_SHARE = 5, 0.6  # the rest of each step goes to logging
FIRST_STEP, TOTAL_STEPS = 1180, 5000
SAMPLES_PER_STEP = 125
TRAINING = Place("trainer.py", 3749, "training_step", "model", is_library=True)
LOGGING = Place("callbacks.py", 52, "log_samples")


def _settings(job: str) -> JobSettings:
    """Return the job's settings, as gputop reads them from its config."""
    record = read_settings(job, Invocation([COMMAND.split()], read_file={"qlora.yml": CONFIG}.get))
    return record._replace(models=(to_record(shape_of(MODEL, "")),))


def _last_step(job: str, steps: int) -> tuple[JobProgress, JobStacks]:
    """Return the job's progress after that many steps in the session, and where its thread was in the last of them."""
    progress = JobProgress(
        job,
        "train.log",
        FIRST_STEP + steps,
        TOTAL_STEPS,
        OPTIMIZER_STEPS,
        stepped_at_s=START_S + steps * STEP_S,
        steps_per_s=1 / STEP_S,
        rate_error_pct=5,
        is_rate_measured=True,
    )
    working_ms = round(1000 * STEP_S * WORKING_SHARE)
    stacks = JobStacks(
        job,
        PID,
        age_ms=1000 * STEP_S,
        samples=SAMPLES_PER_STEP,
        places=(TRAINING, LOGGING),
        span_places=(0, 1),
        spans_ms=(working_ms, 1000 * STEP_S - working_ms),
        wakeups=steps,  # which also tells each record from the one before
    )
    return progress, stacks


def fine_tuning(seconds: float) -> Iterator[Sample]:
    """Yield the samples of a job that logs too much, and that saves memory which it has no need to save."""
    work = Work(COMMAND, square(96, STEP_S, WORKING_SHARE), level(9800), power=0.7, workers=0, user="nlp")
    for sample in simulate(A100, 1, [work], seconds):
        job, steps = sample.processes[0].job, int(sample.time_s - START_S) // STEP_S
        progress, stacks = _last_step(job, steps)
        yield sample._replace(settings=(_settings(job),), progress=(progress,), stacks=(stacks,) if steps else ())
