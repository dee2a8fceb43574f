"""A saturated job that leaves the tensor cores idle runs faster in mixed precision."""

from collections.abc import Mapping
from math import inf

from gputop.advisor.advice import Advice
from gputop.advisor.observation import SATURATED_PCT, Observation
from gputop.advisor.rules.obstacle import not_python, probed_precision
from gputop.estimate.ranges import Estimate
from gputop.estimate.speed import precision_speedup
from gputop.estimate.speed.speed import TENSOR_IDLE_PCT
from gputop.units import percent

RULE = "precision"
FP32_BUSY_PCT = 15  # activity of the FP32 units from which a job computes in fp32
SMS_BUSY_PCT = 50  # SM activity that stands in for it, where the FP32 units are not counted
FP64_IN_USE_PCT = 5
REDUCED = ("fp16", "bf16", "fp8", "int8", "int4")
WORTHWHILE_GAIN = 1.15
TINY_BATCH = 4  # up to this, mixed precision often slows inference
FP8_TENSOR_PCT = 40  # fp8 pays only where large matrix products take most of the time
_AUTOCAST = "Run the forward pass and the loss under autocast"
_ALLOW_TF32 = 'torch.set_float32_matmul_precision("high")'
_ACTION_AND_CODE = {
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


def precision(observation: Observation, earlier: Mapping[str, Advice]) -> Advice | None:
    """Advise a lower precision if it would be faster. Otherwise say what the job runs in, or why nothing is advised."""
    seen_in_job = observation.probe.precision if observation.probe else None
    if not observation.tracks or seen_in_job == "fp64":
        return probed_precision(seen_in_job) if seen_in_job else None
    if observation.is_not_python:
        return not_python(RULE)
    advice = _already_reduced(observation) or _would_not_help(observation) or _advise_16_bits(observation)
    return advice._replace(grade="probe") if observation.measured_precision else advice


def _how_known(observation: Observation) -> str:
    """Return a few words on how the precision is known: from gputop's probe inside the job, a default, or a setting."""
    if observation.measured_precision:
        return "as the probe sees"
    setting = None if observation.origin.precision else observation.settings.get("precision")
    if setting is None:
        return "as stated"
    return f"the {setting.source}" if setting.source.startswith("default") else f"by its settings ({setting.source})"


def _uses_tensor_cores(observation: Observation) -> bool:
    return (observation.mean("tensor_pct") or 0) >= TENSOR_IDLE_PCT


def _already_reduced(observation: Observation) -> Advice | None:
    """Return a remark if the job already runs in 16 bits or fewer, or else None.

    Busy tensor cores show that, unless the job is stated to be in fp32 or TF32. A stated low precision is believed if
    it was measured inside the job, or if the FP32 units are not busy.
    """
    stated = observation.stated_precision
    if _uses_tensor_cores(observation) and stated not in ("fp32", "tf32"):
        return _on_tensor_cores(observation)
    if stated in REDUCED and (observation.measured_precision or (observation.mean("fp32_pct") or 0) < FP32_BUSY_PCT):
        return Advice(RULE, "info", f"Already in {stated}, {_how_known(observation)}")
    return None


def _on_tensor_cores(observation: Observation) -> Advice:
    """Return a remark that the tensor cores are in use, which mentions fp8 if the job keeps them busy in 16 bits."""
    stated, card, tensor_pct = observation.stated_precision, observation.card, observation.mean("tensor_pct") or 0
    evidence = (f"tensor activity {percent(tensor_pct)}",)
    card_has_fp8 = bool(card and card.fp8_tflops)
    if stated in ("bf16", "fp16") and card_has_fp8 and tensor_pct >= FP8_TENSOR_PCT:
        title = f"In {stated} already; if it is a large transformer, fp8 may be faster"
        advice = _suggest(observation, stated, "fp8", title)
        return advice._replace(severity="info", evidence=evidence, confidence="low", grade="counters")
    title = f"The tensor cores are in use, in {stated}" if stated else "The tensor cores are in use"
    return Advice(RULE, "info", title, evidence, grade="counters")


def _would_not_help(observation: Observation) -> Advice | None:
    """Return a remark if mixed precision is not known to help on this GPU or at this load."""
    if not observation.capabilities.is_known:
        return Advice(RULE, "info", "The GPU is unknown, and so are its precisions", action="Name it with --gpu ID.")
    if not observation.capabilities.has_tensor_cores:
        return Advice(RULE, "info", "This card has no tensor cores, so there is little to gain")
    if (observation.util_pct or 0) < SATURATED_PCT:
        evidence = (observation.load_summary, f"it slowed most published runs that were under {SATURATED_PCT}%")
        return Advice(RULE, "info", "Mixed precision is unlikely to help until the GPU is saturated", evidence)
    if observation.workload.kind == "infer" and (observation.batch or inf) <= TINY_BATCH:
        title = f"Mixed precision often slows inference at batch {observation.batch}: raise that first"
        return Advice(RULE, "info", title)
    return None


def _advise_16_bits(observation: Observation) -> Advice:
    """Return the advice for a saturated job that may run in 32 bits. It is only a remark if nothing shows that."""
    target = "bf16" if observation.capabilities.has_bf16 else "fp16"
    stated = observation.stated_precision
    if stated == "tf32" or _uses_tensor_cores(observation):  # PyTorch runs fp32 convolutions in TF32 by itself
        speedup = _speedup(observation, "tf32", target)
        if speedup and speedup.value >= WORTHWHILE_GAIN:
            return _suggest(
                observation, "tf32", target, f"Use {target}: the job runs in 32 bits, {_how_known(observation)}"
            )
        return Advice(RULE, "info", f"Already on the tensor cores in TF32; {target} may add a little")
    advice = _suggest(observation, "fp32", target, f"Use {target}: the job runs in fp32, {_how_known(observation)}")
    if observation.capabilities.has_tf32 and not observation.settings.paste({"precision": target}):
        advice = advice._replace(paste=f"{advice.paste}\n{_tf32_alternative(observation)}")
    if (tensor_pct := observation.mean("tensor_pct")) is not None:
        return _check_against_counters(observation, advice, target, tensor_pct)
    if stated == "fp32":
        return advice
    unknown = "this GPU's readings cannot tell fp32 from 16-bit; `gputop run` can, or give --precision P"
    title = f"If the job runs in fp32, {target} should be faster"
    return advice._replace(severity="info", title=title, evidence=(observation.load_summary, unknown), confidence="low")


def _speedup(observation: Observation, present: str, target: str) -> Estimate | None:
    """Predict the speedup from the precision `present` to `target`. A job of unknown kind is taken to be training."""
    workload = observation.workload._replace(kind=observation.workload.kind or "train", precision=present)
    return precision_speedup(observation.card, workload, target)


def _suggest(observation: Observation, present: str, target: str, title: str) -> Advice:
    """Return a suggestion to go from the precision `present` to `target`, with its code and its speedup."""
    action, code = _ACTION_AND_CODE[target]
    if target != "fp8" and (paste := observation.settings.paste({"precision": target})):
        action, code = "Turn on mixed precision, and check that the loss curve stays as it was.", paste
    speedup = _speedup(observation, present, target)
    return Advice(
        RULE,
        "suggestion",
        title,
        (observation.load_summary,),
        action,
        code,
        confidence="high" if observation.measured_precision else "medium",
        suggest={"precision": target},
        effect={"speedup": speedup} if speedup else {},
    )


def _tf32_alternative(observation: Observation) -> str:
    """Return a comment with the code that allows TF32, the smaller step for a job that cannot use 16 bits."""
    speedup = _speedup(observation, "fp32", "tf32")
    gain = f" (~{speedup.value:.1f}×)" if speedup and speedup.value >= WORTHWHILE_GAIN else ""
    return f"# or TF32{gain}: {_ALLOW_TF32}"


def _check_against_counters(observation: Observation, advice: Advice, target: str, tensor_pct: float) -> Advice:
    """Confirm the advice to use `target` if the counters show fp32 arithmetic. If not, turn it into a remark."""
    fp32_pct = observation.mean("fp32_pct")
    counters = f"tensor activity {tensor_pct:.1f}%"
    if fp32_pct is None:
        is_busy_in_fp32 = (observation.mean("sm_active_pct") or 0) >= SMS_BUSY_PCT
    else:
        is_busy_in_fp32 = fp32_pct >= FP32_BUSY_PCT
        counters += f", FP32 units {percent(fp32_pct)}"
    advice = advice._replace(evidence=(counters, observation.load_summary), grade="counters")
    if (observation.mean("fp64_pct") or 0) >= FP64_IN_USE_PCT:
        title = "The job computes in fp64, presumably for a reason"
        return Advice(RULE, "info", title, advice.evidence, grade="counters")
    if is_busy_in_fp32 and not observation.looks_like_decoding:
        title = f"Use {target}: the tensor cores are idle"
        if observation.stated_precision in REDUCED:
            title = f"The job asks for {observation.stated_precision}, but the tensor cores are idle"
        return advice._replace(title=title, confidence="high" if fp32_pct and observation.job else "medium")
    if is_busy_in_fp32 and fp32_pct is None:  # it looks bound by memory, but the FP32 units may be busy unseen
        title = f"The tensor cores are idle: unless the job is bound by bandwidth, use {target}"
        return advice._replace(severity="info", title=title, confidence="low")
    title = "The tensor cores are idle, but arithmetic is not the limit"
    return Advice(RULE, "info", title, advice.evidence, grade="counters")
