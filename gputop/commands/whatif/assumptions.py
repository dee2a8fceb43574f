"""List what a forecast of `gputop whatif` takes for granted."""

from collections.abc import Iterator

from gputop.estimate.speed import Change, Workload, supports
from gputop.estimate.speed.forecast import Setting
from gputop.estimate.speed.power import BUSY_DRAW_SHARE
from gputop.estimate.speed.speed import retunes_batch

MEASURED_BATCH_FACTOR = 4  # the estimates were scored up to here
WAITING_PCT = 90  # below this utilization, what the GPU waits for decides what a change gains


def assumptions_of(workload: Workload, current: Setting, proposed: Setting, change: Change) -> Iterator[str]:
    """Yield a sentence for each assumption of the forecast. Where a flag would settle it, the sentence names it."""
    batch_factor = change.batch_factor or 1
    if change.card or change.precision or change.sevenths or batch_factor != 1:
        yield from _about_missing_facts(workload, change)
    yield from _about_tf32(workload, current, proposed, change)
    yield from _about_the_new_card(workload, current, proposed, change)
    if batch_factor != 1:
        yield from _about_the_batch(workload, batch_factor)
    if proposed.gpus != current.gpus:
        yield _about_the_gpu_count(workload, has_fewer=proposed.gpus < current.gpus)
    if proposed.power_limit_w and not workload.power_w:
        yield f"The job draws {BUSY_DRAW_SHARE:.0%} of the TDP. Give --power-w to narrow the range."


def _about_missing_facts(workload: Workload, change: Change) -> Iterator[str]:
    """Yield what is assumed about the job where neither the flags nor a file describe it."""
    if workload.kind is None:
        yield "The job is training. If not, give --workload."
    if workload.profile == "unknown":
        yield "The model may be of any family. Give --family to narrow the range."
    if workload.precision is None and (change.precision or not workload.generates):
        yield f"It runs in {'fp32' if change.precision else 'TF32 or 16 bits'} now. Give --precision to be exact."
    if workload.load_pct is None and not workload.generates:
        yield "How busy the GPU is was guessed. Give --util or --sm-active to narrow the range."


def _about_tf32(workload: Workload, current: Setting, proposed: Setting, change: Change) -> Iterator[str]:
    """Yield what is assumed about TF32: that an fp32 job does not use it, and that a card without it runs fp32."""
    leaves_fp32 = workload.precision == "fp32" and change.precision
    current_card_has_tf32 = current.card and current.card.tf32_tflops
    if leaves_fp32 and current_card_has_tf32 and workload.family != "cnn":
        yield "TF32 is off. Convolutions use it by default: for them, give --family cnn or --precision tf32."
    if proposed.precision == "tf32" and proposed.card and not supports(proposed.card, "tf32"):
        yield f"The {proposed.card.label} has no TF32, and runs it as fp32."


def _about_the_new_card(workload: Workload, current: Setting, proposed: Setting, change: Change) -> Iterator[str]:
    """Yield what is assumed about a move to another card: its host, the batch there, and how an LLM decodes."""
    waits_for_cpu = workload.load_pct is not None and workload.load_pct < WAITING_PCT
    if change.card and waits_for_cpu:
        yield "The new host is no faster. The job waits for its host, so the CPU matters as much as the card."
    memory_differs = current.card and proposed.card and current.card.memory_gb != proposed.card.memory_gb
    if memory_differs and retunes_batch(workload, change):
        yield "The batch is retuned to the new card's memory. To keep or set it, give --memory-mib or --to-batch."
    if change.card and workload.kind == "llm-decode":
        yield "It decodes one stream as llama.cpp does. A serving engine gains more from bandwidth: see the range."


def _about_the_batch(workload: Workload, factor: float) -> Iterator[str]:
    """Yield what is assumed when the batch becomes `factor` times as large."""
    has_low_utilization = workload.util_pct is not None and workload.util_pct < WAITING_PCT
    if workload.kind == "llm-decode":
        yield "The weights are read once for all the sequences of a batch. This gain was not measured."
    elif workload.starved:
        yield "The gaps in its utilization are waits for input, which take as long for each sample as before."
    elif factor > 1 and has_low_utilization and workload.sm_active_pct is None:
        yield "Utilization cannot tell a slow loader, where a larger batch gains nothing, from slow launches."
    if not 1 / MEASURED_BATCH_FACTOR <= factor <= MEASURED_BATCH_FACTOR:
        yield f"The trend continues. It was measured only for batches up to {MEASURED_BATCH_FACTOR}× apart."


def _about_the_gpu_count(workload: Workload, has_fewer: bool) -> str:
    """Return how the job is assumed to use a different number of GPUs."""
    if workload.generates:
        return "The GPUs split the layers of one stream. Replicas would scale in proportion."
    if has_fewer:
        return "Each GPU keeps its batch. The memory is for a replica, and its upper bound for a sharded job."
    return "Each GPU keeps its batch, and nothing is sharded."
