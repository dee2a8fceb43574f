"""What a forecast of `gputop whatif` takes for granted."""

from collections.abc import Iterator

from gputop.estimate.speed import Change, Workload, supports
from gputop.estimate.speed.forecast import Setting
from gputop.estimate.speed.power import BUSY_DRAW_SHARE
from gputop.estimate.speed.speed import retunes_batch

MEASURED_BATCH_FACTOR = 4  # the estimates were scored up to here
WAITING_PCT = 90  # below this utilization, what the GPU waits for decides what a change gains


def assumed_for(work: Workload, now: Setting, to: Setting, change: Change) -> Iterator[str]:
    """Each with the flag that would settle it."""
    factor = change.batch_factor or 1
    if change.card or change.precision or change.sevenths or factor != 1:
        if work.kind is None:
            yield "The job trains; --workload says otherwise."
        if work.profile == "unknown":
            yield "The model is of any family; --family narrows the range."
        if work.precision is None and (change.precision or not work.generates):
            yield f"It runs in {'fp32' if change.precision else 'TF32 or 16 bits'} now; --precision says which."
        if work.load_pct is None and not work.generates:
            yield "How busy the GPU is was guessed; --util or --sm-active narrows the range."
    if work.precision == "fp32" and change.precision and work.family != "cnn" and now.card and now.card.tf32_tflops:
        yield "TF32 is off. Convolutions use it by default: for them, give --family cnn or --precision tf32."
    if to.precision == "tf32" and to.card and not supports(to.card, "tf32"):
        yield f"The {to.card.label} has no TF32, and runs it as fp32."
    if change.card and work.load_pct is not None and work.load_pct < WAITING_PCT:
        yield "The new host is no faster. The job waits for its host, so the CPU matters as much as the card."
    if retunes_batch(work, change) and now.card and to.card and now.card.memory_gb != to.card.memory_gb:
        yield "The batch is retuned to the new card's memory; --to-batch or --memory-mib fixes it."
    if change.card and work.kind == "llm-decode":
        yield "It decodes one stream as llama.cpp does. A serving engine gains more from bandwidth: see the range."
    if factor != 1 and work.kind == "llm-decode":
        yield "Sequences share the reading of the weights. No measurement backs this gain."
    elif factor != 1 and work.starved:
        yield "The gaps in its utilization are waits for input, which take as long for each sample as before."
    elif factor > 1 and work.sm_active_pct is None and work.util_pct is not None and work.util_pct < WAITING_PCT:
        yield "Utilization cannot tell a slow loader, where a larger batch gains nothing, from slow launches."
    if not 1 / MEASURED_BATCH_FACTOR <= factor <= MEASURED_BATCH_FACTOR:
        yield f"The trend goes on: batches were checked only up to {MEASURED_BATCH_FACTOR}× apart."
    if to.gpus != now.gpus and work.generates:
        yield "The GPUs split the layers of one stream. Replicas would scale in proportion."
    elif to.gpus < now.gpus:
        yield "Each GPU keeps its batch. The memory is that of a replica, and its bound that of a sharded job."
    elif to.gpus > now.gpus:
        yield "Each GPU keeps its batch, and nothing is sharded."
    if to.power_limit_w and not work.power_w:
        yield f"The job draws {BUSY_DRAW_SHARE:.0%} of the TDP; --power-w narrows the range."
