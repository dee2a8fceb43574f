"""Write the forecast of `gputop whatif` as text."""

from gputop import units
from gputop.commands.whatif.recorded import JobDescription
from gputop.estimate.ranges import Estimate
from gputop.estimate.speed import Workload
from gputop.estimate.speed.forecast import Forecast, Setting
from gputop.render.lines import Line, stack, wrap_beside_label
from gputop.render.terminal import fact_lines, text_width

_FITS = {"yes": "fits in", "likely": "probably fits in", "no": "does not fit in"}
LABEL_WIDTH = 9
NARROW_RANGE = 0.5  # a factor with a narrower range gets two decimals, as a few percent are then the point


def _setting_text(setting: Setting) -> str:
    """Describe the job's GPUs, precision, batch, power limit and total price, as far as they are known."""
    gpus = setting.card.label if setting.card else "an unknown GPU"
    if setting.sevenths:
        gpus += f" {setting.sevenths}g slice"
    parts = [f"{setting.gpus} × {gpus}" if setting.gpus > 1 else gpus]
    if setting.precision:
        parts.append(setting.precision)
    if setting.batch:
        parts.append(f"batch {setting.batch}")
    if setting.power_limit_w:
        parts.append(f"limited to {units.watts(setting.power_limit_w)}")
    if setting.price:
        total = setting.price._replace(usd_per_hour=setting.usd_per_hour or 0)
        parts.append(f"{total} as of {total.date}" if total.date else str(total))
    return ", ".join(parts)


def _workload_text(workload: Workload) -> str:
    """Describe the kind of job and its readings, as far as they are known."""
    parts = [word for word in (workload.kind, workload.family) if word]
    if workload.util_pct is not None:
        parts.append(f"utilization {units.percent(workload.util_pct)}")
    if workload.sm_active_pct is not None:
        parts.append(f"SMs {units.percent(workload.sm_active_pct)} active")
    if workload.memory_bytes:
        parts.append(units.size(workload.memory_bytes))
    if workload.power_w:
        parts.append(units.watts(workload.power_w))
    return ", ".join(parts)


def _factor_text(factor: Estimate | None, suffix: str = "") -> str | None:
    """Write a factor with its range, as in "~1.05× for the same work (0.98 to 1.12)". Return None without one."""
    if factor is None:
        return None
    if factor.high - factor.low >= NARROW_RANGE:
        return factor.as_factor(suffix)
    value = f"~{factor.value:.2f}× {suffix}".rstrip()
    return f"{value} ({factor.low:.2f} to {factor.high:.2f})"


def _memory_text(result: Forecast) -> str | None:
    """Give one GPU's memory after the change, and whether that fits. Return None if the memory is unknown."""
    if (memory := result.memory_bytes) is None:
        return None
    text = f"~{units.size(memory.value)} (at most {units.size(memory.high)})"
    return f"{text}: {_FITS[result.fits]} the ~{units.size(result.usable_bytes)} usable" if result.fits else text


def whatif_lines(
    job: JobDescription,
    workload: Workload,
    current: Setting,
    proposed: Setting,
    result: Forecast,
    assumptions: list[str],
) -> list[Line]:
    """Return the whole text: the job and the change, the forecast, and what it assumes."""
    width = text_width()
    question = {
        "File": job.label,
        "Job": _workload_text(workload),
        "Now": _setting_text(current),
        "To": _setting_text(proposed),
    }
    answer = {
        "Speed": _factor_text(result.speedup),
        "Memory": _memory_text(result),
        "Cost": _factor_text(result.cost_factor, "for the same work"),
        "Energy": _factor_text(result.energy_factor, "for the same work"),
    }
    remarks = [("Assumed" if index == 0 else "", text) for index, text in enumerate(assumptions)]
    remarks += [("Note", text) for text in job.notes]
    banner: list[Line] = [[(" SIMULATED ", "banner")]] if job.simulated else []
    return stack(
        [*banner, *fact_lines(question.items(), LABEL_WIDTH, width)],
        fact_lines(answer.items(), LABEL_WIDTH, width, "bold"),
        fact_lines(remarks, LABEL_WIDTH, width),
        wrap_beside_label([], "Estimates, not measurements. A range holds about 80% of outcomes.", width, "dim"),
    ).lines
