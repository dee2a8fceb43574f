"""A saturated job that leaves the tensor cores idle runs faster in mixed precision."""

from collections.abc import Mapping
from dataclasses import replace

from gputop.advisor.advice import Advice
from gputop.advisor.observation import SATURATED_PCT, Observation
from gputop.advisor.predict import Workload, precision_speedup
from gputop.advisor.rules.sizing import held_back, not_python
from gputop.units import percent

RULE = "precision"
TENSOR_IDLE_PCT = 1.5
FP32_BUSY_PCT = 15
FP64_IN_USE_PCT = 5
BANDWIDTH_BOUND_PCT = 50  # as in LLM decoding, where idle tensor cores are normal
REDUCED = ("fp16", "bf16", "fp8", "int8", "int4")
_ACTIONS = {
    "bf16": (
        "Run the forward pass and the loss under autocast, and check that the loss curve stays as it was.",
        'with torch.autocast("cuda", dtype=torch.bfloat16):',
    ),
    "fp16": (
        "Run the forward pass and the loss under autocast, and scale the loss with torch.amp.GradScaler.",
        'with torch.autocast("cuda", dtype=torch.float16):',
    ),
}


def precision(seen: Observation, earlier: Mapping[str, Advice]) -> Advice | None:
    if abstention := held_back(RULE, seen, earlier) or not_python(RULE, seen):
        return abstention
    stated, tensor_pct = seen.stated_precision, seen.mean("tensor_pct")
    if tensor_pct is not None and tensor_pct >= TENSOR_IDLE_PCT:
        title = f"The tensor cores are in use{f', in {stated}' if stated in REDUCED else ''}"
        return Advice(RULE, "info", title, (f"tensor activity {percent(tensor_pct)}",), grade="counters")
    if stated in REDUCED and (seen.mean("fp32_pct") or 0) < FP32_BUSY_PCT:
        return Advice(RULE, "info", f"Already in {stated}, as stated")
    if seen.compute_capability is None:
        return Advice(RULE, "info", "The GPU is unknown, and so are its precisions", action="Name it with --gpu ID.")
    if not _has_tensor_cores(seen):
        return Advice(RULE, "info", "This card has no tensor cores, so there is little to gain")
    if (seen.util_pct or 0) < SATURATED_PCT:
        evidence = (seen.load_seen, f"it slowed most published runs that were under {SATURATED_PCT}%")
        return Advice(RULE, "info", "Mixed precision is unlikely to help until the GPU is saturated", evidence)

    target = "bf16" if seen.compute_capability >= 8 else "fp16"
    gain = precision_speedup(seen.card, Workload("train", precision="fp32", util_pct=seen.util_pct), target)
    switch = Advice(
        RULE,
        "suggestion",
        f"Use {target}: the job runs in fp32, as stated",
        (seen.load_seen,),
        *_ACTIONS[target],
        confidence="medium",
        suggest={"precision": target},
        effect={"speedup": gain} if gain else {},
    )
    if tensor_pct is not None:
        return _by_counters(seen, switch, tensor_pct)
    if stated == "fp32":
        return switch
    if stated == "tf32":
        return Advice(RULE, "info", "Already on the tensor cores in TF32, as stated; bf16 may add a little")
    unknown = "this GPU's readings cannot tell fp32 from 16-bit; `gputop advise --precision P` tells gputop which it is"
    title = f"If the job runs in fp32, {target} should be faster"
    return replace(switch, severity="info", title=title, evidence=(seen.load_seen, unknown), confidence="low")


def _has_tensor_cores(seen: Observation) -> bool:
    """GTX 16 and T-series workstation cards share Turing's capability without them, so there the catalog decides."""
    capability = seen.compute_capability or 0
    if seen.card and seen.card.fp16_tflops:
        return capability >= 7
    name = seen.tracks[0].gpu.device.name or ""
    return capability >= 8 or (capability >= 7 and ("RTX" in name or "T4G" in name))


def _by_counters(seen: Observation, switch: Advice, tensor_pct: float) -> Advice:
    fp32_pct = seen.mean("fp32_pct")
    counted = f"tensor activity {tensor_pct:.1f}%" + ("" if fp32_pct is None else f", FP32 units {percent(fp32_pct)}")
    evidence = (counted, seen.load_seen)
    if (seen.mean("fp64_pct") or 0) >= FP64_IN_USE_PCT:
        return Advice(RULE, "info", "The job computes in fp64, presumably for a reason", evidence, grade="counters")
    if fp32_pct is None:
        in_fp32 = (seen.mean("sm_active_pct") or 0) >= 50 and (seen.mean("dram_pct") or 0) < BANDWIDTH_BOUND_PCT
    else:
        in_fp32 = fp32_pct >= FP32_BUSY_PCT
    if not in_fp32:
        return Advice(
            RULE, "info", "The tensor cores are idle, but arithmetic is not the limit", evidence, grade="counters"
        )
    title = f"Use {switch.suggest['precision']}: the tensor cores are idle"
    if seen.stated_precision in REDUCED:
        title = f"The job asks for {seen.stated_precision}, but the tensor cores are idle"
    return replace(
        switch,
        title=title,
        evidence=evidence,
        confidence="high" if fp32_pct and seen.job else "medium",
        grade="counters",
    )
