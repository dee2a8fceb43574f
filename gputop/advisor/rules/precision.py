"""A saturated job that leaves the tensor cores idle runs faster in mixed precision."""

from collections.abc import Mapping
from math import inf

from gputop.advisor.advice import Advice
from gputop.advisor.observation import SATURATED_PCT, Observation
from gputop.advisor.rules.obstacle import not_python, probed_precision
from gputop.estimate.speed import precision_speedup
from gputop.estimate.speed.speed import TENSOR_IDLE_PCT
from gputop.units import percent

RULE = "precision"
FP32_BUSY_PCT, SMS_BUSY_PCT = 15, 50
FP64_IN_USE_PCT = 5
REDUCED = ("fp16", "bf16", "fp8", "int8", "int4")
WORTHWHILE_GAIN = 1.15
TINY_BATCH = 4
FP8_TENSOR_PCT = 40  # it pays only where large matrix products take most of the time
_AUTOCAST = "Run the forward pass and the loss under autocast"
_ACTIONS = {
    "tf32": (
        "Allow TF32 at the start of the script. Tensors stay in fp32.",
        'torch.set_float32_matmul_precision("high")',
    ),
    "bf16": (
        f"{_AUTOCAST}, and check that the loss curve stays as it was.",
        'with torch.autocast("cuda", dtype=torch.bfloat16):',
    ),
    "fp16": (
        f"{_AUTOCAST}, and scale the loss so that small gradients survive.",
        'with torch.autocast("cuda", dtype=torch.float16):\n'
        "scaler = torch.amp.GradScaler()  # once\n"
        "scaler.scale(loss).backward(); scaler.step(optimizer); scaler.update()",
    ),
    "fp8": (
        "It needs torchao, and changes the numerics: compare the loss curves.",
        "from torchao.float8 import convert_to_float8_training\n"
        "model = torch.compile(convert_to_float8_training(model))",
    ),
}


def precision(seen: Observation, earlier: Mapping[str, Advice]) -> Advice | None:
    measured = seen.probe and seen.probe.precision
    if not seen.tracks or measured == "fp64":
        return probed_precision(measured) if measured else None
    if seen.is_other_program:
        return not_python(RULE)
    advice = _judged(seen)
    return advice._replace(grade="probe") if seen.measured_precision else advice


def _judged(seen: Observation) -> Advice:
    stated, tensor_pct = seen.stated_precision, seen.mean("tensor_pct")
    known = "as the probe sees" if seen.measured_precision else "as stated"
    if tensor_pct is not None and tensor_pct >= TENSOR_IDLE_PCT and stated not in ("fp32", "tf32"):
        return _on_tensor_cores(seen, tensor_pct)
    if stated in REDUCED and (seen.measured_precision or (seen.mean("fp32_pct") or 0) < FP32_BUSY_PCT):
        return Advice(RULE, "info", f"Already in {stated}, {known}")
    if seen.compute_capability is None:
        return Advice(RULE, "info", "The GPU is unknown, and so are its precisions", action="Name it with --gpu ID.")
    if not _has_tensor_cores(seen):
        return Advice(RULE, "info", "This card has no tensor cores, so there is little to gain")
    if (seen.util_pct or 0) < SATURATED_PCT:
        evidence = (seen.load_seen, f"it slowed most published runs that were under {SATURATED_PCT}%")
        return Advice(RULE, "info", "Mixed precision is unlikely to help until the GPU is saturated", evidence)

    if seen.workload.kind == "infer" and (seen.batch or inf) <= TINY_BATCH:
        return Advice(RULE, "info", f"Mixed precision often slows inference at batch {seen.batch}: raise that first")

    target = "bf16" if seen.compute_capability >= 8 else "fp16"
    if stated == "tf32" or (tensor_pct or 0) >= TENSOR_IDLE_PCT:  # PyTorch runs fp32 convolutions in TF32 by itself
        switch = _switch(seen, "tf32", target, f"Use {target}: the job runs in 32 bits, {known}")
        if switch.effect and switch.effect["speedup"].value >= WORTHWHILE_GAIN:
            return switch
        return Advice(RULE, "info", f"Already on the tensor cores in TF32; {target} may add a little")
    switch = _with_tf32(seen, _switch(seen, "fp32", target, f"Use {target}: the job runs in fp32, {known}"))
    if tensor_pct is not None:
        return _by_counters(seen, switch, tensor_pct)
    if stated == "fp32":
        return switch
    unknown = "this GPU's readings cannot tell fp32 from 16-bit; `gputop run` can, or give --precision P"
    title = f"If the job runs in fp32, {target} should be faster"
    return switch._replace(severity="info", title=title, evidence=(seen.load_seen, unknown), confidence="low")


def _switch(seen: Observation, present: str, target: str, title: str) -> Advice:
    work = seen.workload
    gain = precision_speedup(seen.card, work._replace(kind=work.kind or "train", precision=present), target)
    return Advice(
        RULE,
        "suggestion",
        title,
        (seen.load_seen,),
        *_ACTIONS[target],
        confidence="high" if seen.measured_precision else "medium",
        suggest={"precision": target},
        effect={"speedup": gain} if gain else {},
    )


def _with_tf32(seen: Observation, switch: Advice) -> Advice:
    """The smaller step, for a job that cannot take 16 bits."""
    if (seen.compute_capability or 0) < 8:
        return switch
    gain = _switch(seen, "fp32", "tf32", "").effect.get("speedup")
    worth = f" (~{gain.value:.1f}×)" if gain and gain.value >= WORTHWHILE_GAIN else ""
    return switch._replace(paste=f"{switch.paste}\n# or TF32{worth}: {_ACTIONS['tf32'][1]}")


def _on_tensor_cores(seen: Observation, tensor_pct: float) -> Advice:
    stated, evidence = seen.stated_precision, (f"tensor activity {percent(tensor_pct)}",)
    if stated in ("bf16", "fp16") and seen.card and seen.card.fp8_tflops and tensor_pct >= FP8_TENSOR_PCT:
        switch = _switch(seen, stated, "fp8", f"In {stated} already; if it is a large transformer, fp8 may be faster")
        return switch._replace(severity="info", evidence=evidence, confidence="low", grade="counters")
    title = f"The tensor cores are in use{f', in {stated}' if stated else ''}"
    return Advice(RULE, "info", title, evidence, grade="counters")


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
    in_fp32 = (seen.mean("sm_active_pct") or 0) >= SMS_BUSY_PCT if fp32_pct is None else fp32_pct >= FP32_BUSY_PCT
    if in_fp32 and seen.decodes and fp32_pct is None:
        title = f"The tensor cores are idle: unless the job is bound by bandwidth, use {switch.suggest['precision']}"
        return switch._replace(severity="info", title=title, evidence=evidence, confidence="low", grade="counters")
    if not in_fp32 or seen.decodes:
        return Advice(
            RULE, "info", "The tensor cores are idle, but arithmetic is not the limit", evidence, grade="counters"
        )
    title = f"Use {switch.suggest['precision']}: the tensor cores are idle"
    if seen.stated_precision in REDUCED:
        title = f"The job asks for {seen.stated_precision}, but the tensor cores are idle"
    return switch._replace(
        title=title,
        evidence=evidence,
        confidence="high" if fp32_pct and seen.job else "medium",
        grade="counters",
    )
